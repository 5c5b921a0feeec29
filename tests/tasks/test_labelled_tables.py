"""Finding the texts and labels in users' tables."""

import pytest

from pretrain.errors import UserError
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.labelled_tables import read_labelled_table


@pytest.fixture
def read(settings):
    return lambda text, suffix=".tsv", **flags: read_labelled_table(settings(text, suffix, **flags))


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
    assert task.splits["train"].inputs == [[text for text in "AB" if text in row.split("|")]] * 2
    assert task.classes == (classes and list(classes))
    assert task.splits["train"].targets == ([1, 0] if classes else [1.5, 0.5])


def test_flags_name_the_columns_and_the_task(read):
    table = "Title,Body,Stars,label\na,b,1,x\nc,d,5,y\n"
    task = read(table, ".csv", text_column=["body", "TITLE"], label_column="stars", task="score")
    assert (task.splits["train"], task.classes) == (Examples([["b", "a"], ["d", "c"]], [1, 5]), None)


def test_a_class_may_be_spelled_in_several_ways(read):
    labels = ["1", "1.0", '" 1"', "true", '"true"', "0"]
    task = read("".join(f'{{"text": "a", "label": {label}}}\n' for label in labels), ".jsonl", task="classes")
    assert (task.classes, task.splits["train"].targets) == (["0", "1", "True"], [1, 1, 1, 2, 2, 0])


def test_an_accent_may_be_stored_in_two_ways(read):
    assert read("text\tlabel\na\tcaf\u00e9\nb\tcafe\u0301\nc\ttea\n").splits["train"].targets == [0, 0, 1]


def test_a_pair_needs_both_texts_but_a_body_needs_no_title(read):
    rows = "a\tb\t1.5\nc\td\t2\nTotal\t\t3.5\n"
    assert read(f"sentence1\tsentence2\tscore\n{rows}").splits["train"].targets == [1.5, 2]
    assert len(read(f"body\ttitle\tscore\n{rows}", text_column=["title", "body"]).splits["train"]) == 3


def test_rows_without_a_label_or_a_text_are_counted(read, caplog):
    task = read("sentence\tgold_label\na\tyes\nb\t\n\tno\nc\t-\n\t\nd\tno\n")
    assert task.splits["train"].inputs == [["a"], ["d"]]
    assert "left out 3 of 5 rows" in caplog.text


def test_a_class_with_one_example_is_pointed_out(read, caplog):
    assert read("text\tlabel\na\t1\nb\t0\nc\t1\nd\t0\ne\t2\n").classes == ["0", "1", "2"]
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
        ("text\tlabel\na\t0,5\nb\t1,5\n", None, "'0,5', which may have a decimal comma: pass --task score"),
        ("text\tlabel\na\t0.5\nb\t2\nc\tn/a\n", None, "'n/a' is not a number"),
        ("text\tlabel\na\t0\nb\t1\nc\t#DIV/0!\n", None, "mostly numbers, but also '#DIV/0!'"),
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


NEWS = '"1","River news","The river rises in the hills."\n"2","Town news","The library opened."\n' * 2


def test_a_table_without_a_header_is_named_as_such_and_read_by_number(read):
    for flags in ({}, {"label_column": "1"}, {"text_column": ["3"], "label_column": "1"}):
        with pytest.raises(UserError, match="--no-header"):
            read(NEWS, ".csv", **flags)
    table = read(NEWS, ".csv", no_header=True)
    assert (table.text_columns, table.label_column, table.splits["train"].targets) == (("2", "3"), "1", [0, 1, 0, 1])
    table = read(NEWS, ".csv", no_header=True, text_column=["3"], label_column="2")
    assert table.classes == ["River news", "Town news"] and len(table.splits["test"]) == 4
