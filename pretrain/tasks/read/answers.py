"""Questions with their answers in a context: SQuAD's JSON, or a table with a row for each question."""

import logging
from pathlib import Path
from typing import Any

from pretrain.data import column_key
from pretrain.data.read.labelled import holds_squad, squad_questions
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.columns import Row
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

QUESTIONS, CONTEXTS = ("question", "query"), ("context", "passage", "paragraph", "document", "text")
_ANSWERS = ("answers", "answer", "answer_text", "spans")
_START, _IMPOSSIBLE = "answer_start", "is_impossible"
NOT_FOUND = -1  # in place of an answer's start

Answer = tuple[int, str]  # its start in the context, and its text


def read_answers(settings: TaskSettings) -> Splits:
    """An example is a question and its context. Its target is its right answers, and none if it is unanswerable."""
    if len(settings.text_column) == 1:
        raise UserError("--task answers takes two columns, as in --text-column question context")
    return {name: _read(path, settings, trains=name == "train") for name, path in settings.files.items()}


def _read(path: Path, settings: TaskSettings, trains: bool) -> Examples:
    inputs: list[Any] = []
    targets, groups, contexts, incomplete, unaligned = [], [], dict[str, int](), 0, 0
    for row in _rows(path, settings):
        question, context = columns.cell(path, "question", row["question"]), row["context"]
        context = columns.text_as_written(path, "context", context)
        answers = [] if str(row.get(_IMPOSSIBLE)).casefold() in ("true", "1") else _answers(path, context, row)
        if not (question and context.strip()):
            incomplete += bool(question or context.strip())
            continue
        is_lost = bool(answers) and answers[0][0] == NOT_FOUND
        unaligned += is_lost
        if not (is_lost and trains):  # a test's answer is compared as text
            inputs.append([question, context])
            targets.append(answers)
            groups.append(contexts.setdefault(context, len(contexts)))
    if unaligned > max(2, (total := len(inputs) + unaligned * trains) / 2):
        raise UserError(
            f"{path}: the answers to {unaligned:,} of {total:,} questions are not in their contexts, "
            "and --task answers finds an answer as a part of its context"
        )
    if not any(targets):
        raise UserError(f"{path} has no question with an answer")
    if unaligned:
        fate = "are left out" if trains else "cannot be answered exactly"
        log.warning("%s: %d of %d questions %s, since their contexts lack the answer", path, unaligned, total, fate)
    if incomplete:
        log.warning("%s: left out %d rows, which lack a question or a context", path, incomplete)
    return Examples(inputs, targets, groups, unaligned=unaligned)


def _rows(path: Path, settings: TaskSettings) -> list[Row]:
    head = columns.first_rows(path, settings)
    if holds_squad(head):
        return list(squad_questions(path, columns.rows(path, (), settings)))
    present = columns.names_in(head)
    usual = [next((name for name in names if name in present), "") for names in (QUESTIONS, CONTEXTS, _ANSWERS)]
    texts, answers = [*map(column_key, settings.text_column)] or usual[:2], settings.label_column or usual[2]
    if not all(texts):
        raise columns.unclear(path, present, "name two of them, with --text-column QUESTION CONTEXT")
    if not answers:
        raise columns.unclear(path, present, "say which holds the answers, with --label-column")
    names = dict(zip(("question", "context", "answers"), (*texts, column_key(answers)), strict=True))
    names |= {name: name for name in (_START, _IMPOSSIBLE) if name in present}
    rows = used_rows(path, list(names.values()), settings).values()
    return [{name: row[own] for name, own in names.items()} for row in rows]


def _answers(path: Path, context: str, row: Row) -> list[Answer]:
    """Those that the context has come first. The stated start only chooses among the places that have the text."""
    answers = []
    for item in columns.items(row.get("answers")):
        own = item if isinstance(item, dict) else {"text": item, _START: row.get(_START)}
        if "text" not in own:
            raise UserError(f"{path} has the answer {str(item)[:60]}, which lacks its text")
        if text := columns.cell(path, "an answer", own["text"]):
            stated = int(min(len(context), max(0, columns.number(str(own.get(_START, own.get("start")))) or 0)))
            places = context.find(text, stated), context.rfind(text, 0, stated + len(text))
            answers.append((min(places, key=lambda place: (place == NOT_FOUND, abs(place - stated))), text))
    return sorted(answers, key=lambda answer: answer[0] == NOT_FOUND)
