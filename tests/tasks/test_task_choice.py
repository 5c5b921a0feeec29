"""A task that was guessed is stated, with the other way to read its file."""

import json
import logging

import pytest

from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.kinds.table import open_task

SQUAD = json.dumps({"data": [{"paragraphs": [{"context": f"c{n}", "qas": [{"question": f"q{n}"}]} for n in range(3)]}]})


@pytest.mark.parametrize(
    ("text", "suffix", "task", "other"),
    [
        (SQUAD, ".json", "search", "pass --task answers"),
        ("text,label\na,1\nb,2\nc,3\n", ".csv", "classes", "pass --task score"),
        ("text,label\na,0.1\nb,0.2\n", ".csv", "score", "pass --task classes"),
        ("text,label\na,good\nb,bad\n", ".csv", "classes", "train.csv"),
        ("Ida\tB-PER\nleft\tO\n", ".tsv", "tags", "train.tsv"),
        ('{"text": "a", "labels": ["x", "y"]}\n', ".jsonl", "labels", "train.jsonl"),
        ('{"text": "a", "label": ["x"]}\n{"text": "b", "label": ["y"]}\n', ".jsonl", "labels", "pass --task classes"),
    ],
)
def test_a_guessed_task_is_stated_with_the_other_reading(settings, caplog, text, suffix, task, other):
    caplog.set_level(logging.INFO)
    assert open_task(settings(text, suffix, task=task), Group()).name == task and "Guessed" not in caplog.text
    assert open_task(settings(text, suffix), Group()).name == task
    [line] = [message for message in caplog.messages if message.startswith(f"Guessed  --task {task}, ")]
    assert line.endswith(other)


def test_ids_are_no_texts_to_classify(settings):
    given = settings("query-id,corpus-id,score\n1,7,1\n2,8,0\n", task="classes", text_column=["query-id", "corpus-id"])
    with pytest.raises(UserError, match="only --task search and rerank read"):
        open_task(given, Group())


def test_graded_pairs_are_offered_as_a_search(settings):
    with pytest.raises(UserError, match="pass --task search"):
        open_task(settings("query,passage,score\np,A,2\np,B,0\n"), Group())
