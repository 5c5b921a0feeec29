"""Every reader of labelled tables leaves out rejected rows, and names the columns that it does not use."""

import json
import logging

import pyarrow
import pyarrow.parquet
import pytest

from pretrain.errors import UserError
from pretrain.tasks.read.label_sets import read_label_sets
from pretrain.tasks.read.labelled_tables import read_labelled_table
from pretrain.tasks.read.minimal_pairs import read_minimal_pairs
from pretrain.tasks.read.tagged_sentences import read_tagged_sentences
from pretrain.tasks.read.used_rows import used_rows

READERS = {
    "classes": (lambda given: read_labelled_table(given).splits, lambda n: {"text": f"w{n}", "label": "ab"[n % 2]}),
    "score": (lambda given: read_labelled_table(given).splits, lambda n: {"text": f"w{n}", "score": n / 3}),
    "labels": (lambda given: read_label_sets(given).splits, lambda n: {"text": f"w{n}", "labels": ["a", "bc"[n % 2]]}),
    "tags": (
        lambda given: read_tagged_sentences(given)[0],
        lambda n: {"tokens": [f"w{n}"], "tags": [["O", "B-X"][n % 2]]},
    ),
}
REVIEWED = "text,label,Status\na,x,Approved\nb,y,approved\nc,x,REJECTED\n"


@pytest.mark.parametrize("task", READERS)
def test_rejected_rows_are_left_out_and_unused_columns_are_named(settings, caplog, task):
    caplog.set_level(logging.INFO)
    read, example = READERS[task]
    rows = [example(n) | {"id": n, "empty": None} for n in range(154)]
    for row, answer in zip(rows[150:], ("accept", "reject", "ignore", "accept"), strict=True):
        row |= {"answer": answer, "weight": 2}
    splits = read(settings("".join(f"{json.dumps(row)}\n" for row in rows), ".jsonl"))
    for examples in splits.values():
        assert examples.inputs == [[f"w{n}"] for n in range(154) if n not in (151, 152)]
    assert "train.jsonl: 'weight'\n" in caplog.text and "2 of the 154 rows" in caplog.text


def test_minimal_pairs_too_and_their_columns_are_named_once(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("good,bad,field,answer\nI go,I goes,verbs,accept\nx,y,verbs,reject\n")
    assert read_minimal_pairs([str(tmp_path)]).good == ["I go"] * 2
    assert caplog.text.count(": 'field'\n") == 1


def test_unused_columns_are_named_below_a_title_and_in_parquet(settings, caplog, tmp_path):
    caplog.set_level(logging.INFO)
    given = settings("Our,own,reviews\ntext,label,Source\na,x,web\nb,y,web\n")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "label": ["x"], "Year": [0]}), tmp_path / "a.parquet")
    for path in (given.train, tmp_path / "a.parquet"):
        assert used_rows(path, ("text", "label"), given)[1] == {"text": "a", "label": "x"}
    assert "train.csv: 'source'\n" in caplog.text and "a.parquet: 'year'\n" in caplog.text


def test_verdicts_under_another_name_get_a_question(settings):
    with pytest.raises(UserError, match=r"marks rows as 'rejected'.* --verdict-column 'status'"):
        read_labelled_table(settings(REVIEWED))
    for column, count in (("status", 2), ("none", 3)):
        splits = read_labelled_table(settings(REVIEWED, test="text,label\nd,x\n", verdict_column=column)).splits
        assert [len(examples) for examples in splits.values()] == [count, 1]
    with pytest.raises(UserError, match="--verdict-column state: "):
        read_labelled_table(settings(REVIEWED, verdict_column="state"))


def test_a_status_may_have_its_own_word_for_a_good_row(settings):
    text = "text,label,state\na,x,done\nb,y,done\nc,y,done\nd,x,skipped\n"
    with pytest.raises(UserError, match="marks rows as 'skipped'"):
        read_labelled_table(settings(text))
    assert len(read_labelled_table(settings(text, verdict_column="state")).splits["train"]) == 3


def test_an_unknown_verdict_is_named(settings):
    with pytest.raises(UserError, match="row 4: answer is 'maybe'"):
        read_labelled_table(settings(REVIEWED.replace("Status", "answer") + "d,y,maybe\n"))


def test_the_verdict_may_be_the_label(settings):
    text = "text,label,answer\na,rude,accept\nb,rude,reject\nc,rude,ignore\n"
    table = read_labelled_table(settings(text, label_column="answer"))
    assert (table.classes, table.splits["train"].inputs) == (["accept", "reject"], [["a"], ["b"]])


def test_a_verdict_on_what_the_text_is_about_drops_no_row(settings):
    papers = "text,score,verdict\na,8,accept\nb,3,reject\nc,7,accept\n"
    with pytest.raises(UserError, match="--verdict-column none"):
        read_labelled_table(settings(papers))
    assert read_labelled_table(settings(papers, verdict_column="none")).splits["train"].targets == [8, 3, 7]
    moderated = settings("text,verdict\na,approve\nb,ignore\nc,reject\n")
    assert read_labelled_table(moderated).classes == ["approve", "ignore", "reject"]


def test_an_ordinary_answer_is_no_verdict(settings):
    text = "text,label,answer\na,x,Paris\nb,y,ignore\nc,x,42\n"
    assert len(read_labelled_table(settings(text)).splits["train"]) == 3
