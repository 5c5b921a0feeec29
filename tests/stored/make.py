"""Makes the stopped runs of this folder by running a release, whose source is in the folder RELEASE.

    python tests/stored/make.py v1 RELEASE [NAME...]    # 2721190
    python tests/stored/make.py v2 RELEASE [NAME...]    # 99e7fae; after v1, one of whose runs it continues

Each is made in /srv/stored/NAME, which is the path that its files hold. Delete /srv/stored afterwards.
The commands leave most settings unset, so that a change of a default would show.
"""

import json
import os
import shutil
import string
import sys
from pathlib import Path

HERE, TOP = Path(__file__).resolve().parent, Path("/srv/stored")
MODEL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 32,
}
NOTES = [
    "The ferry crosses at noon. It carries six cars and a goat. Nobody knows who owns the goat.",
    "Snow closed the pass in March. The post came by sledge. It was late, but it was dry.",
    "A clock hangs in the mill. It loses a minute a day. The miller sets it by the church bell.",
    "Plums ripen before the pears. Wasps find them first. We pick what they leave and make jam.",
    "The map shows a road to the lake. There is only a path. It ends at a gate with no fence.",
]
PHASES = """\
phases:
  - max_tokens: 1536
    max_seq_length: 16
    initial_batch_size: 2
    batch_ramp_tokens: 512
    warmup_proportion: 0.4
  - max_steps: 12
    data: [{folder}/notes.jsonl]
    text_column: body
    objective: mlm
    mask_rate: 0.3
  - max_steps: 12
    learning_rate: 0.01
    lr_schedule: cosine
    warmup_proportion: 0.5
"""
SMALL = "--device cpu --precision fp32 --max-seq-length 24 --global-batch-size 6 --learning-rate 0.02"
NEW = f"{SMALL} --model @/config.json"
ANY_VOCABULARY = f"{NEW} --max-steps 12"
USUAL = f"{ANY_VOCABULARY} --vocab-size 100"


class Maker:
    """One stored run. In its commands, @ stands for its folder."""

    def __init__(self, name):
        self.name, self.folder = name, TOP / name
        os.environ["PRETRAIN_CACHE_DIR"] = str(self.folder / "cache")

    def begin(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.write("config.json", json.dumps(MODEL) + "\n")
        shutil.copy(HERE.parents[1] / "data/samples/prose.txt", self.folder)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def write_rows(self, name, column="text"):
        self.write(name, "".join(json.dumps({column: note}) + "\n" for note in NOTES))

    def remove(self, *patterns):
        for pattern in patterns:
            for path in list(self.folder.glob(pattern)):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def words(self, command):
        return command.replace("@", str(self.folder)).split()

    def run(self, command, into):
        from pretrain.cli import dispatch
        from pretrain.parallel import Group

        assert dispatch(self.words(f"{command} --output-dir @/{into}"), Group()) == 0

    def losses(self, run):
        rows = [json.loads(line) for line in (self.folder / run / "metrics.jsonl").read_text().splitlines()]
        held_out = {name: round(rows[-1][name], 6) for name in ("eval_mlm_loss", "eval_rtd_loss") if name in rows[-1]}
        return {"loss": [round(row["loss"], 6) for row in rows], **held_out}

    def record(self, command, run="unbroken"):
        self.write("command.json", json.dumps(self.words(f"{command} --output-dir @/run")) + "\n")
        self.write("unbroken.json", json.dumps(self.losses(run)) + "\n")

    def record_anew(self):
        """For a run whose history its config.yaml does not hold."""
        self.run("--config @/run/config.yaml", "anew")
        self.write("anew.json", json.dumps(self.losses("anew")) + "\n")

    def stop(self, command, step=5):
        self.run(command, "unbroken")
        self.run(f"{command} --stop-at-step {step}", "run")
        self.record(command)

    def store(self, cache=None):
        """`cache` is the part of the cache to keep."""
        self.remove("unbroken", "anew", "*/tensorboard", "*/ranks.json", "run/set-aside")
        for checkpoint in sorted(self.folder.glob("*/checkpoints/step-*")):
            if checkpoint != max(checkpoint.parent.iterdir()):
                shutil.rmtree(checkpoint)
        shutil.rmtree(HERE / self.name, ignore_errors=True)
        shutil.copytree(self.folder, HERE / self.name, ignore=shutil.ignore_patterns("cache"))
        if cache:
            shutil.copytree(self.folder / cache, HERE / self.name / cache, ignore=shutil.ignore_patterns("kernels"))


def v1_raw(it):
    it.write_rows("notes.jsonl")
    it.stop(f"{ANY_VOCABULARY} --data @/prose.txt @/notes.jsonl")
    it.store("cache")


def v1_weighted(it):
    it.write_rows("notes.jsonl")
    it.stop(f"{USUAL} --data @/prose.txt @/notes.jsonl --data-weights 1 2")
    it.store("cache/corpora")


def v1_init_from(it):
    """The parent has no trained head for sentence pairs. This release used pairs all the same, and fitted no head."""
    it.run(f"{USUAL} --data @/prose.txt --objective mlm", "parent")
    it.stop(f"{SMALL} --max-steps 12 --data @/prose.txt --init-from @/parent")
    it.remove("parent/checkpoints")
    it.store()


def v1_json_as_text(it):
    """This release read every .txt file as plain text."""
    it.write_rows("notes.txt")
    it.stop(f"{USUAL} --data @/prose.txt @/notes.txt")
    it.store("cache/corpora")


def v1_other_files(it):
    """This release followed a glob into a prepared corpus, and read that corpus's vocab.txt as more text."""
    it.run("prepare --data @/prose.txt --vocab-size 100", "texts/prepared")
    shutil.move(it.folder / "prose.txt", it.folder / "texts")
    it.stop(f"{USUAL} --data @/texts/**/*.txt")
    it.store("cache/corpora")


def v1_capitals(it):
    """This release turned the text to lower case, although the vocabulary has capitals."""
    pieces = [*string.ascii_letters, *(f"##{letter}" for letter in string.ascii_lowercase), *'.,;"', "The", "the"]
    it.write("vocab.txt", "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, ""]))
    it.stop(f"{ANY_VOCABULARY} --data @/prose.txt --tokenizer @/vocab.txt")
    it.store("cache/corpora")


def v1_continued(it):
    """v2_continued takes it further, and stores it."""
    it.write_rows("notes.txt")
    it.stop(f"{USUAL} --data @/prose.txt @/notes.txt --data-weights 2 1", step=3)


def v2_continued(it):
    it.run(" ".join(json.loads((it.folder / "command.json").read_text())[:-2]) + " --stop-at-step 5", "run")
    it.store("cache/corpora")


def v2_raw(it):
    it.write_rows("notes.txt")
    it.stop(f"{ANY_VOCABULARY} --data @/prose.txt @/notes.txt")
    it.store("cache")


def v2_markup(it):
    """This release trained on a folder's test split, and read labels, markup and a column's header as text."""
    (it.folder / "texts").mkdir()
    shutil.move(it.folder / "prose.txt", it.folder / "texts" / "train.txt")
    it.write("texts/test.txt", f"__label__note {NOTES[0]}\n")
    it.write("texts/page.html", f"<html><p>{NOTES[1]}</p></html>\n")
    it.write("texts/record.xml", f'<?xml version="1.0"?>\n<note>{NOTES[2]}</note>\n')
    it.write("texts/column.txt", f"text\n{NOTES[3]}\n{NOTES[4]}\n")
    it.stop(f"{USUAL} --data @/texts")
    it.store()


def v2_added_tokens(it):
    """This release split an added special token in the text."""
    import transformers

    it.run("prepare --data @/prose.txt --vocab-size 100", "prepared")
    tokenizer = transformers.AutoTokenizer.from_pretrained(it.folder / "prepared/tokenizer")
    tokenizer.add_special_tokens({"additional_special_tokens": ["[DRUG]"]})
    tokenizer.save_pretrained(it.folder / "tokenizer")
    it.remove("prepared")
    it.write("notes.txt", "\n\n".join(note.replace(". ", " [DRUG]. ") for note in NOTES))
    it.stop(f"{ANY_VOCABULARY} --data @/prose.txt @/notes.txt --tokenizer @/tokenizer")
    it.store()


def v2_phases(it):
    it.write_rows("notes.jsonl", "body")
    it.write("phases.yaml", PHASES.format(folder=it.folder))
    it.stop(f"--config @/phases.yaml {USUAL} --data @/prose.txt", step=6)
    it.store()


def v2_teacher(it):
    it.run(f"{USUAL} --data @/prose.txt --seed 1", "parent")
    shutil.move(it.folder / "parent/model", it.folder / "teacher")
    it.remove("parent")
    it.stop(f"{ANY_VOCABULARY} --data @/prose.txt --teacher @/teacher")
    it.store()


def v2_rtd(it):
    it.stop(f"{USUAL} --data @/prose.txt --objective rtd")
    it.store()


def v2_fast_2(it):
    """The recipe's own 512 words would be the whole vocabulary."""
    it.stop(f"--config fast-2 {USUAL} --data @/prose.txt --lr-schedule wsd --sampled-softmax 16")
    it.store()


def v2_init_from(it):
    """It takes its objective from the parent, and its order of samples from the parent's last checkpoint."""
    it.run(f"{USUAL} --data @/prose.txt --objective mlm", "parent")
    it.stop(f"{SMALL} --max-steps 12 --data @/prose.txt --init-from @/parent")
    it.store()


def v2_branch(it):
    it.run(f"{USUAL} --data @/prose.txt --stop-at-step 3", "parent")
    it.stop("--branch-from @/parent --mask-rate 0.4 --data @/prose.txt --model @/config.json")
    it.store()


def v2_rollback(it):
    first = f"{USUAL} --data @/prose.txt --checkpoint-every 3"
    second = first.replace("--learning-rate 0.02", "--learning-rate 0.01") + " --resume-from 3"
    for run in ("unbroken", "run"):
        it.run(f"{first} --stop-at-step 7", run)
    it.stop(second)
    it.record_anew()
    it.store()


def v2_budget(it):
    """Its length depends on the clock, so it is made until it is short and has been revised."""
    from pretrain.errors import UserError

    minutes = 0.01
    for _ in range(100):
        it.remove("run")
        command = f"{NEW} --vocab-size 100 --data @/prose.txt --budget-minutes {minutes:.4f}"
        try:
            it.run(f"{command} --stop-at-step 5", "run")
        except UserError:  # starting took the whole budget
            minutes *= 1.05
            continue
        steps = json.loads((it.folder / "run/status.json").read_text())["max_steps"]
        if 12 <= steps <= 24 and "earlier_lengths: []" not in (it.folder / "run/config.yaml").read_text():
            break
        minutes *= 1.03 if steps < 18 else 0.97
    else:
        sys.exit("no budget gave a short run: try other minutes")
    shutil.copytree(it.folder / "run", it.folder / "unbroken")
    it.run("--config @/run/config.yaml", "unbroken")
    it.record(command)
    it.store()


def main(version, release, *names):
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, release)
    import pretrain

    assert Path(pretrain.__file__).is_relative_to(release)
    for function, make in list(globals().items()):
        name = "v1-continued" if make is v2_continued else function.replace("_", "-")
        if function.startswith(f"{version}_") and (not names or name in names):
            maker = Maker(name)
            if make is not v2_continued:
                maker.begin()
            make(maker)


if __name__ == "__main__":
    main(*sys.argv[1:])
