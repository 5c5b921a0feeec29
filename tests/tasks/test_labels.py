"""`finetune --task labels`, and its files."""

import json
import random

import numpy as np
import pytest
import sklearn.metrics
import torch
import transformers
from sklearn.preprocessing import MultiLabelBinarizer

from pretrain.errors import UserError
from pretrain.tasks.read.label_sets import read_label_sets
from tests.helpers import DEVICES
from tests.published import printed
from tests.tasks.models import published
from tests.tasks.test_finetune import FILLER, WORDS


def task(folder):
    """The labels are the words that a text has. One test example has a label that training lacks."""
    for name, count in (("train", 160), ("test", 40)):
        rng, rows = random.Random(name), [{"text": "a", "labels": ["rare"]}] * (name == "test")
        for _ in range(count):
            labels = [word for word in WORDS if rng.random() < 0.45]
            rows.append(
                {
                    "text": " ".join([*rng.choices(FILLER, k=1), "the" if name == "train" else "of", *labels]),
                    "labels": labels,
                }
            )
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return ["--train", folder / "train.jsonl", "--test", folder / "test.jsonl", "--learning-rate", 0.004]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "epochs"), [("bert", 25), ("modernbert", 1)])
def test_stock_transformers_gives_the_same_labels_and_sklearn_the_same_scores(family, epochs, device, tmp_path, capsys):
    model, saved = published(tmp_path / "model", family, initializer_range=0.1), tmp_path / "saved"
    flags = ["--epochs", epochs, "--output-dir", saved, "--predictions", tmp_path / "answers.jsonl", "--device", device]
    result = printed(capsys, "finetune", model, *task(tmp_path), *flags)
    rows = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert (result["task"], result["labels"]) == ("labels", sorted(WORDS)) and (epochs == 1 or result["f1"] > 0.95)

    stock, report = transformers.AutoModelForSequenceClassification.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values()) and stock.config.problem_type == "multi_label_classification"
    texts = transformers.AutoTokenizer.from_pretrained(saved)([row["text"] for row in rows], padding=True)
    probabilities = stock(**{name: torch.tensor(each) for name, each in texts.items()}).logits.sigmoid().detach()
    assert np.allclose(probabilities, [row["probabilities"] for row in rows], atol=1e-4 if device == "cpu" else 5e-3)
    guessed = [[stock.config.id2label[n] for n in np.flatnonzero(each > 0.5)] for each in probabilities]
    assert guessed == [row["predictions"] for row in rows] and any(guessed)

    table = MultiLabelBinarizer(classes=list(result["by_label"])).fit([])
    truth, guesses = table.transform([row["labels"] for row in rows]), table.transform(guessed)
    micro, macro, each = (
        sklearn.metrics.precision_recall_fscore_support(truth, guesses, average=average, zero_division=0)
        for average in ("micro", "macro", None)
    )
    ours = [result[name] for name in ("precision", "recall", "f1", "macro_f1", "accuracy")]
    assert ours == pytest.approx([*micro[:3], macro[2], sklearn.metrics.accuracy_score(truth, guesses)], abs=1e-6)
    assert [label["f1"] for label in result["by_label"].values()] == pytest.approx(each[2], abs=1e-6)
    assert result["by_label"]["rare"] == {"f1": 0, "precision": 0, "recall": 0, "support": 1}


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ('text,labels\nA,"red, dark blue"\nB,\nC,RED\n', ".csv"),
        ("\ufeffId;Text;Tags\r\n1;A;red|dark blue\r\n\r\n2;B;\r\n3;C;red|\r\n;;\r\n", ".csv"),
        ("review\tlabel\nA\tred;dark blue;red\nB\t\nC\tred\n", ".tsv"),
        ("text,labels\nA,\"['red', 'dark blue']\"\nB,[]\nC,['red']\n", ".csv"),
        ("text,labels\nA,['red' 'dark blue']\nB,[]\nC,['red']\n", ".csv"),
        ('text\tlabels\nA\t["red","dark\\u0020blue"]\nB\t[]\nC\t["red"]\n', ".tsv"),
        ("id,comment,red,dark blue\n7,A,1,1\n8,B,0,0\n9,C,1,0\n", ".csv"),
        ("text,red,dark blue\nA,1.00e+00,1E+00\nB,0.00e+00,0\nC,1,0\n", ".csv"),
        ("text,source,Red,dark blue\nA,web,TRUE,x\nB,web,,\nC,book,1.0,no\n", ".csv"),
        ('{"text":"A","tags":["red","dark blue"]}\n{"text":"B"}\n{"text":"C","tags":"red"}\n', ".jsonl"),
    ],
)
def test_the_usual_layouts_read_alike(settings, text, suffix):
    table = read_label_sets(settings(text, suffix, task="labels"))
    assert table.labels == ["dark blue", "red"] and table.splits["test"].inputs == [["A"], ["B"], ["C"]]
    assert table.splits["test"].targets == [[0, 1], [], [1]]


@pytest.mark.parametrize("cells", [("[0,1,1]", "[1,0,0]"), ("[1,2]", "[0]"), ("[0. 1. 1.]", "[1. 0. 0.]")])
def test_numbers_are_labels_or_a_mark_for_each(settings, cells):
    table = read_label_sets(settings("text\tlabels\nA\t{}\nB\t{}\n".format(*cells), ".tsv"))
    assert (table.labels, table.splits["train"].targets) == (["0", "1", "2"], [[1, 2], [0]])


@pytest.mark.parametrize(
    ("text", "test", "message"),
    [
        ("text,labels\nA,a|b\n", "text,labels\nA,\n", "no example in .*test.csv has a label"),
        ("text,labels\nA,a\nB,\n", None, "only one label"),
        ("text,a,b\nA,1,0\nB,0,1\n", "text,a,b\nA,-1,-1\n", "test.csv: the column 'a' .* holds '-1'"),
        ("text,a,b,c\n" + "A,1,0,1\n" * 20 + "B,0,1,l\n", None, "the column 'c' .* holds 'l'"),
        ("text,a,b\nA,1,0\nB,0,1\nC,n/a,1\n", None, "the column 'a' .* holds 'n/a'"),
        ("text,labels\nA,1|0|1\nB,0|1|0\n", "text,labels\nA,1|0\n", "must hold 3 zeros and ones"),
    ],
)
def test_bad_labels_are_named(settings, text, test, message):
    with pytest.raises(UserError, match=message):
        read_label_sets(settings(text, test=test, task="labels"))
