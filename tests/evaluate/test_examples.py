"""Finding the texts and labels in users' tables."""

import pytest

from pretrain.config.commands import FinetuneSettings
from pretrain.errors import UserError
from pretrain.evaluate.examples import read_task


@pytest.fixture
def read(tmp_path):
    def read(text, suffix=".tsv", test=None, **flags):
        paths = tmp_path / f"train{suffix}", tmp_path / f"test{suffix}"
        for path, content in zip(paths, (text, test or text), strict=True):
            path.write_bytes(content.encode())
        return read_task(FinetuneSettings(model="any", train=paths[0], test=paths[1], **flags))

    return read


@pytest.mark.parametrize(
    ("header", "row", "classes"),
    [
        ("sentence|label", "A|{}", "01"),
        ("Quality|#1 ID|#2 ID|#1 String|#2 String", "{}|7|8|A|B", "01"),
        ("id|qid1|qid2|question1|question2|is_duplicate", "5|7|8|A|B|{}", "01"),
        ("index|question|sentence|label", "5|A|B|{}", ["entailment", "not_entailment"]),
        ("index|sentence1_parse|sentence1|sentence2|label1|gold_label", "5|(A)|A|B|x|{}", ["entailment", "neutral"]),
        ("premise|hypothesis|label|idx", "A|B|{}|5", ["2", "10"]),
        ("index|genre|sentence1|sentence2|score", "5|news|A|B|{}.5", None),
        ("id|review|label", "5|A|{}", ["bad", "good"]),
        ("Text|Mood", "A|{}", ["bad", "good"]),
        ("", "gj04|{}|*|A", "01"),
    ],
)
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_the_layouts_of_glue_and_the_hub_need_no_flags(read, header, row, classes, start, end):
    lines = [*[header] * bool(header), *(row.format(label) for label in reversed(classes or "01"))]
    task = read(start + "".join(line.replace("|", "\t") + end for line in lines))
    assert task.train.texts == [[text] * 2 for text in "AB" if text in row.split("|")]
    assert task.classes == (classes and list(classes))
    assert task.train.targets.tolist() == ([1, 0] if classes else [1.5, 0.5])


def test_flags_name_the_columns_and_the_task(read):
    table = "Title,Body,Stars,label\na,b,1,x\nc,d,5,y\n"
    task = read(table, ".csv", text_column=["body", "TITLE"], label_column="stars", task="score")
    assert (task.train.texts, task.train.targets.tolist(), task.classes) == ([["b", "d"], ["a", "c"]], [1, 5], None)


def test_a_class_may_be_spelled_in_several_ways(read):
    labels = ["1", "1.0", '" 1"', "true", '"true"', "0"]
    task = read("".join(f'{{"text": "a", "label": {label}}}\n' for label in labels), ".jsonl", task="classes")
    assert (task.classes, task.train.targets.tolist()) == (["0", "1", "True"], [1, 1, 1, 2, 2, 0])


def test_rows_without_a_label_or_a_text_are_counted(read, caplog):
    task = read("sentence\tgold_label\na\tyes\nb\t\n\tno\nc\t-\n\t\nd\tno\n")
    assert task.train.texts == [["a", "d"]]
    assert "left out 3 of 5 rows" in caplog.text


def test_a_class_with_one_example_is_pointed_out(read, caplog):
    assert read("text\tlabel\na\t1\nb\t0\nc\t1\nd\t0\nTotal\t2\n").classes == ["0", "1", "2"]
    assert "classes with only one example: '2'\n" in caplog.text


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("a\tb\tc\n1\t2\t3\n", None, "'a', 'b', 'c': say which holds the label"),
        ("a\tb\tlabel\n1\t2\t3\n", None, "--text-column"),
        ("text\tlabel\n", None, "has no examples"),
        ("text\tlabel\na\t1\nb\t1\n", None, "nothing to learn"),
        ("text\tlabel\na\t0\nb\t1\n", "index\ttext\n0\ta\n", "has no column 'label'"),
        ("text\tlabel\na\t0\nb\t1\n", "text\tlabel\na\t-1\n", "use the validation split"),
        ("text\tlabel\na\t0,5\nb\t1,5\n", None, "'0,5' is not a number"),
        ("text\tlabel\na\t0.5\nb\t2\nc\tn/a\n", None, "'n/a' is not a number"),
        ("text\tlabel\na\t0\nb\t1\nc\t#DIV/0!\n", None, "are numbers, but one is '#DIV/0!'"),
        ("text1\ttext2\tlabel\n\ta\t0\n\tb\t1\n", None, "the column 'text1' is empty"),
        ("text\tlabel\n" + "".join(f"a\t{n}\n" for n in range(30)), None, "too many for classes"),
    ],
)
def test_what_is_unclear_is_refused(read, train, test, message):
    with pytest.raises(UserError, match=message):
        read(train, test=test)


def test_several_labels_for_one_text_are_refused(read):
    with pytest.raises(UserError, match="not a single text or number"):
        read('{"text": "a", "labels": [1, 2]}\n', ".jsonl")
