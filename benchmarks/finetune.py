"""Fine-tuning against Hugging Face's `Trainer`, and pair scoring against a stock loop, in CPU seconds on one thread.

python -m benchmarks.finetune classes --train TRAIN.tsv --test TEST.tsv [--model NAME] [--turns 2]
python -m benchmarks.finetune tags --train TRAIN.tsv --test TEST.tsv [--model NAME] [--turns 2]
python -m benchmarks.finetune answers --train TRAIN.json --test TEST.json [--model NAME] [--turns 2]
python -m benchmarks.finetune pairs --pairs BLIMP/ [--model NAME] [--samples 1340] [--turns 2]

The two sides take turns, so that changes in the machine's load affect both equally.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
GROUPED = {"train_sampling_strategy": "group_by_length"}
TRAINERS = {"Trainer": {}, "Trainer, grouped by length": GROUPED, "Trainer, grouped, bf16": GROUPED | {"bf16": True}}


def ours(options: argparse.Namespace) -> dict[str, float]:
    """With default settings."""
    from pretrain import finetune

    files = {"train": options.train, "test": options.test}
    result = finetune(options.model, task=options.task, **files, device="cpu", seed=options.seed)
    metric = "accuracy" if options.task == "classes" else "f1"
    score = (result.whole_test or {metric: getattr(result, metric)})[metric]
    return {
        "score": score,
        "steps": result.steps,
        "rate": result.learning_rate,
        "longest": result.max_answer_length or 0,
    }


def stock_trainer(
    model: Any, collator: Any, rows: list[dict[str, Any]], folder: str, options: argparse.Namespace
) -> Any:
    """For the same job: batches of 32 padded to their longest, fused AdamW, no logging, and no saving."""
    from benchmarks.hf_trainer import HfTrainer, training_arguments

    arguments = training_arguments(
        folder,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        learning_rate=options.rate,
        num_train_epochs=3,
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        seed=options.seed,
        use_cpu=True,
        **TRAINERS[options.side],
    )
    return HfTrainer(model, arguments, data_collator=collator, train_dataset=rows)


def stock_answers(options: argparse.Namespace) -> dict[str, float]:
    import transformers

    from benchmarks.stock_answers import best_answers, read_questions, squad_scores, windows_of, with_positions

    train, test = read_questions(options.train), read_questions(options.test)
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.model)
    rows = [with_positions(window, train) for window in windows_of(tokenizer, train)]
    with tempfile.TemporaryDirectory() as scratch:
        collator = transformers.DataCollatorWithPadding(tokenizer)
        steps = stock_trainer(model, collator, rows, scratch, options).train().global_step
    return {"score": squad_scores(test, best_answers(model, tokenizer, test, options.longest))["f1"], "steps": steps}


def stock_tags(options: argparse.Namespace) -> dict[str, float]:
    import seqeval.metrics
    import transformers

    def read(path: Path) -> list[list[list[str]]]:
        return [[line.split("\t") for line in block.splitlines()] for block in path.read_text().strip().split("\n\n")]

    def encode(sentences: list[list[list[str]]]) -> list[dict[str, Any]]:
        words = [[word for word, _ in sentence] for sentence in sentences]
        encoded, rows = tokenizer(words, is_split_into_words=True, truncation=True, max_length=512), []
        for row, sentence in enumerate(sentences):
            owners = encoded.word_ids(row)
            firsts = [None if word == before else word for before, word in zip([None, *owners], owners, strict=False)]
            labels = [-100 if word is None else tags.index(sentence[word][1]) for word in firsts]
            rows.append({name: values[row] for name, values in encoded.items()} | {"labels": labels})
        return rows

    train, test = read(options.train), read(options.test)
    tags = sorted({tag for sentence in train + test for _, tag in sentence})
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForTokenClassification.from_pretrained(options.model, num_labels=len(tags))
    with tempfile.TemporaryDirectory() as scratch:
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
        trainer = stock_trainer(model, collator, encode(train), scratch, options)
        steps = trainer.train().global_step
        logits, labels, _ = trainer.predict(encode(test))
    truth, guesses = (
        [[tags[tag] for tag in row[own != -100]] for row, own in zip(table, labels, strict=True)]
        for table in (labels, logits.argmax(2))
    )
    return {"score": seqeval.metrics.f1_score(truth, guesses), "steps": steps}


def stock_classes(options: argparse.Namespace) -> dict[str, float]:
    import transformers

    def encode(path: Path) -> list[dict[str, Any]]:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        return [dict(tokenizer(row["sentence"], truncation=True)) | {"labels": int(row["label"])} for row in rows]

    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train, test = encode(options.train), encode(options.test)
    classes = 1 + max(row["labels"] for row in train)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=classes)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = stock_trainer(model, transformers.DataCollatorWithPadding(tokenizer), train, scratch, options)
        steps = trainer.train().global_step
        logits, labels, _ = trainer.predict(test)
    return {"score": float((logits.argmax(1) == labels).mean()), "steps": steps}


STOCK = {"classes": stock_classes, "tags": stock_tags, "answers": stock_answers}


def one_side(options: argparse.Namespace) -> None:
    """In a process of its own. The work is all but the imports: reading, tokenizing, loading, training and testing."""
    from transformers import AutoTokenizer, BertForTokenClassification  # noqa: F401

    if options.side == "pretrain":
        from pretrain import finetune  # noqa: F401
    else:
        import seqeval.metrics  # noqa: F401

        from benchmarks import hf_trainer  # noqa: F401
    started = time.process_time()
    result = (ours if options.side == "pretrain" else STOCK[options.task])(options)
    print(json.dumps(result | {"work": time.process_time() - started, "process": time.process_time()}))


def fine_tunes(options: argparse.Namespace) -> None:
    from pretrain.kernels.cpu.library import has_bf16_unit

    peers = [side for side, settings in TRAINERS.items() if has_bf16_unit() or "bf16" not in settings]
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in ("pretrain", *peers)}
    for seed in range(options.turns):
        for side, done in runs.items():
            same = [f"--{name}={run[name]}" for run in runs["pretrain"][:1] for name in ("rate", "longest")]
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side, "--seed", str(seed), *same]
            ended = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
            if ended.returncode:
                sys.exit(ended.stderr)
            done.append(json.loads(ended.stdout.splitlines()[-1]))
            print(side, done[-1], file=sys.stderr)
    means = {side: {key: statistics.fmean(run[key] for run in done) for key in done[0]} for side, done in runs.items()}
    print(f"{'':28}{'score':>6}{'steps':>7}{'work':>18}{'whole process':>18}{'spread':>8}")
    for side, mean in means.items():
        times = (f"{mean[key]:.1f} s ({mean[key] / means['pretrain'][key]:.2f}x)" for key in ("work", "process"))
        spread = (max(run["work"] for run in runs[side]) - min(run["work"] for run in runs[side])) / mean["work"]
        print(
            f"{side:28}{100 * mean['score']:6.1f}{mean['steps']:7.0f}",
            *(f"{each:>17}" for each in times),
            f"{spread:7.0%}",
        )


@torch.inference_mode()
def stock_likelihood(model: Any, tokenizer: Any, sentence: str) -> float:
    """One batch for the sentence: a copy for each token, with that token masked."""
    ids = torch.tensor(tokenizer(sentence)["input_ids"])
    rows, places = torch.arange(len(ids) - 2), torch.arange(1, len(ids) - 1)
    copies = ids.repeat(len(rows), 1)
    copies[rows, places] = tokenizer.mask_token_id
    return model(copies).logits[rows, places].log_softmax(1)[rows, ids[places]].sum().item()


def pairs(options: argparse.Namespace) -> None:
    """Tokenizing and scoring alone, in fp32. Each turn has its own part of the pairs."""
    import transformers

    from pretrain.config.saved_model import SavedModelSettings
    from pretrain.model import choose_ops
    from pretrain.model.io import pretrained
    from pretrain.parallel import Group
    from pretrain.parallel.devices import take_device
    from pretrain.tasks.minimal_pairs import pair_accuracy
    from pretrain.tasks.read.minimal_pairs import read_minimal_pairs

    name, group, every = options.model, Group(), read_minimal_pairs(options.pairs, limit=options.samples)
    device = take_device("cpu", group)
    torch.set_num_threads(1)
    config = pretrained.open_config(name, group)
    model, ops = pretrained.open_model(config, name, group)[0], choose_ops(config, device, torch.float32)
    tokenizer = pretrained.open_tokenizer(config, name, SavedModelSettings(), group)[1]
    stock = [kind.from_pretrained(name) for kind in (transformers.AutoModelForMaskedLM, transformers.AutoTokenizer)]
    sides = {
        "pretrain": lambda part: round(len(part) * pair_accuracy(part, model, ops, tokenizer, group).accuracy),
        "stock loop": lambda part: sum(
            stock_likelihood(*stock, good) > stock_likelihood(*stock, bad)
            for good, bad in zip(part.good, part.bad, strict=True)
        ),
    }
    seconds, right = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0)
    for turn in range(options.turns):
        own = {key: getattr(every, key)[turn :: options.turns] for key in ("good", "bad", "file_of")}
        for side, score in sides.items():
            started = time.process_time()
            right[side] += score(replace(every, **own))
            seconds[side] += time.process_time() - started
    for side, spent in seconds.items():
        print(f"{side:12}{right[side]} of {len(every)} right in {spent:.1f} s ({spent / seconds['pretrain']:.2f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = parser.add_subparsers(required=True)
    for name, measure in (dict.fromkeys(STOCK, fine_tunes) | {"pairs": pairs}).items():
        own = measures.add_parser(name)
        own.set_defaults(measure=measure, task=name, side=None)
        own.add_argument("--model", default=TINY_BERT)
        own.add_argument("--turns", type=int, default=2)
        if measure is pairs:
            own.add_argument("--pairs", nargs="+", required=True)
            own.add_argument("--samples", type=int, default=1340)
            continue
        for flag in ("--train", "--test"):
            own.add_argument(flag, type=Path, required=True, help="as SST-2's, NCBI-disease's or SQuAD's")
        for flag, kind in (("--side", str), ("--seed", int), ("--rate", float), ("--longest", int)):
            own.add_argument(flag, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (one_side if options.side else options.measure)(options)
