"""`compare --glue`."""

import json
import random
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

import pretrain
from pretrain.errors import UserError
from pretrain.tasks.fine_tuner import FineTuner
from tests.helpers import cli, hub_model, launch, shared
from tests.published import TINY_BERT, printed, publish

QUICK = ["--learning-rate", "3e-3", "--seeds", "1", "--epochs", "2"]
WORDS = ["name", "value", "type", "class", "object", "method", "function", "module"]


def rows(count, seed):
    """Two texts, and a label that mostly follows their first word."""
    rng = random.Random(seed)
    for _ in range(count):
        first, second = (" ".join(rng.choices(WORDS, k=6)) for _ in range(2))
        yield first, second, int((WORDS.index(first.split()[0]) < 5) != (rng.random() < 0.1))


# The header and the rows, as in GLUE's download.
LAYOUTS = {
    "CoLA": ("", "gj04\t{2}\t\t{0}\n"),
    "MRPC": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n", "{2}\t1\t2\t{0}\t{1}\n"),
    "STS-B": ("index\tgenre\tsentence1\tsentence2\tscore\n", "0\tnews\t{0}\t{1}\t{2}.500\n"),
    "MNLI": ("index\tsentence1\tsentence2\tlabel1\tgold_label\n", "0\t{0}\t{1}\tx\tclass{2}\n"),
}


@pytest.fixture
def glue(tmp_path):
    for name, (header, layout) in LAYOUTS.items():
        (folder := tmp_path / "glue" / name).mkdir(parents=True)
        train, dev = list(rows(150, 0)), [*rows(40, 1), *rows(5, 0)]  # five of dev are in train
        for split, own in (("train", train), ("dev_matched" if name == "MNLI" else "dev", dev)):
            (folder / f"{split}.tsv").write_text(header + "".join(layout.format(*row) for row in own))
        (folder / "test.tsv").write_text("index\tsentence\n0\tno label\n")
    (tmp_path / "glue" / "MNLI" / "dev_mismatched.tsv").write_text("not read")
    return tmp_path / "glue"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("model"), initializer_range=0.05)


REFERENCE = {
    "matthews": matthews_corrcoef,
    "accuracy": accuracy_score,
    "f1": lambda truth, guess: f1_score(truth, guess, pos_label="1"),
    "pearson": lambda truth, guess: pearsonr(truth, guess)[0],
    "spearman": lambda truth, guess: spearmanr(truth, guess)[0],
}


def test_each_task_has_its_own_metrics_over_its_whole_dev_split(model, glue, tmp_path, capsys, caplog):
    caplog.set_level("INFO")
    result = printed(capsys, "compare", model, "--glue", glue, *QUICK, "--output-dir", tmp_path / "out")
    (found,), means = result["models"], []
    metrics = {"CoLA": ["matthews"], "MRPC": ["f1", "accuracy"], "STS-B": ["pearson", "spearman"], "MNLI": ["accuracy"]}
    assert list(found["scores"]) == list(metrics)
    for name, own in metrics.items():
        files = ["--train", glue / name / "train.tsv", "--test", min((glue / name).glob("dev*"))]
        cli("finetune", model, *files, *QUICK, "--predictions", answers := tmp_path / f"{name}.jsonl")
        truth, guess = zip(*((row["label"], row["prediction"]) for row in map(json.loads, answers.open())), strict=True)
        expected = {metric: REFERENCE[metric](truth, guess) for metric in own}
        assert len(truth) == 45 and found["scores"][name] == pytest.approx(expected, abs=1e-5)
        means.append(np.mean(list(expected.values())))
    assert found["average"] == pytest.approx(np.mean(means), abs=1e-5)
    assert f"  {100 * found['average']:.1f}\n" in caplog.text and "lacks SST-2, QQP, QNLI, RTE, WNLI" in caplog.text
    assert json.loads((tmp_path / "out" / "glue.json").read_text()) == result
    assert (tmp_path / "out" / "MRPC" / "comparison.png").exists()


def test_the_hubs_layout_and_one_tasks_folder_work_from_python(model, tmp_path):
    (folder := tmp_path / "sst2").mkdir()
    for split, count in (("train", 60), ("validation", 20), ("test", 5)):
        table = [{"sentence": text, "label": label, "idx": 0} for text, _, label in rows(count, count)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), folder / f"{split}-00000-of-00001.parquet")
    other = publish(tmp_path / "other")
    results = [pretrain.compare(model, other, glue=each, learning_rate=1e-3, seeds=2) for each in (tmp_path, folder)]
    assert results[0] == results[1] and isinstance(results[0], pretrain.GlueResult)
    compared = results[0].tasks["SST-2"]
    assert compared.test_examples == 20 and compared.models[1].verdict == "unclear"
    assert [each.average for each in results[0].models] == [each.mean for each in compared.models]


def test_two_ranks_run_it(model, glue):
    output = launch("-m", "pretrain", "compare", model, "--glue", glue / "MRPC", *QUICK, "--device=cpu", ranks=2)
    assert output.count("f1/accuracy") == 1 and '"average"' in output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda glue: (glue / "MNLI" / "dev_matched.tsv").unlink(), "MNLI has no development examples"),
        (lambda glue: (glue / "MNLI" / "train.tsv").write_text("sentence1\tsentence2\n"), "MNLI/train.tsv"),
        (lambda glue: (glue / "MRPC" / "train.csv").touch(), "has train.csv and train.tsv"),
        (lambda glue: (glue / "sts_b").mkdir(), "has STS-B twice"),
        (lambda glue: shutil.rmtree(glue) or glue.mkdir(), "no folder with the name of a task"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_bad_folder_is_refused_before_any_fine_tune(model, glue, monkeypatch, damage, message):
    damage(glue)
    monkeypatch.setattr(FineTuner, "fit", lambda *_: pytest.fail("it began to train"))
    with pytest.raises(UserError, match=message):
        cli("compare", model, "--glue", glue)


@pytest.mark.parametrize("flags", ["--test a.tsv", "--metric f1", "--predictions a.jsonl", "--epochs 0"])
def test_the_flags_of_one_task_are_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        cli("compare", "model", "--glue", "glue", *flags.split())


@pytest.mark.long
def test_the_tiny_bert_scores_about_as_published():
    """Turc et al. (2019) give 81.1/71.1 on MRPC and 57.2 on RTE, for the test splits."""
    for task, published in (("MRPC", {"f1": 0.811, "accuracy": 0.711}), ("RTE", {"accuracy": 0.572})):
        result = pretrain.compare(hub_model(TINY_BERT), glue=shared(f"data/glue/{task}"), learning_rate=3e-4, seeds=1)
        assert result.models[0].scores[task] == pytest.approx(published, abs=0.06)
