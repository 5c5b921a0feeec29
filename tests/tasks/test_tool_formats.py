"""Labels as annotation tools save them give the examples of a clean table or CoNLL file."""

import json
import logging
import random

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from pretrain.commands.finetune import FinetuneSettings
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.kinds.table import open_task
from pretrain.tasks.splits import sizes
from pretrain.tasks.words import word_offsets
from tests.helpers import shared

TEXTS = ["Ida Berg left Bergen.", "It rained, again."]
SPANS = [[(0, 8, "PER"), (14, 20, "LOC")], []]
CONLL = "Ida\tB-PER\nBerg\tI-PER\nleft\tO\nBergen\tB-LOC\n.\tO\n\nIt\tO\nrained\tO\n,\tO\nagain\tO\n.\tO\n"
TABLE = "text,label\nwe lost,down\nwe won,up\n"


def read(path, **flags):
    task = open_task(FinetuneSettings(model="any", train=path, test=path, **flags), Group())
    own = task.splits["train"]
    return task.name, list(task.head.labels), list(map(list, own.inputs)), own.targets, own.passages


def saved(folder, name, content):
    """Text, a list of JSON lines, one JSON value in a tuple, or a folder as a mapping."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        for inner, own in content.items():
            saved(path, inner, own)
    else:
        lines = "".join(f"{json.dumps(row)}\n" for row in content)
        path.write_bytes((content if isinstance(content, str) else lines).encode())
    return path


def each_text(make):
    return [make(text, spans) for text, spans in zip(TEXTS, SPANS, strict=True)]


def objects(spans, *names):
    return [dict(zip(names, span, strict=True)) for span in spans]


def studio(text, results, **more):
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": results, **more}]}


def labels_of(text, spans):
    values = ({"start": a, "end": b, "text": text[a:b], "labels": [label]} for a, b, label in spans)
    return [{"type": "labels", "value": value} for value in values]


def choice(*names, source="mood"):
    return {"type": "choices", "from_name": source, "value": {"choices": list(names)}}


def spacy_2(text, spans):
    tags = iter(["B-PER", "I-PER", "O", "B-LOC", "O"] if spans else "OOOOO")
    return {"sentences": [{"tokens": [{"orth": text[a:b], "ner": next(tags)} for a, b in word_offsets(text)]}]}


PAIRS = each_text(lambda text, spans: [text, {"entities": spans}])
WRONG = studio(TEXTS[0], labels_of(TEXTS[0], [(9, 13, "PER")]))
SPAN_FILES = {
    "doccano.jsonl": each_text(lambda text, spans: {"id": 1, "text": text, "label": spans, "Comments": []}),
    "doccano-data.jsonl": each_text(lambda text, spans: {"data": text, "labels": spans}),
    "doccano-relations.jsonl": each_text(
        lambda text, spans: {"text": text, "entities": objects(spans, "start_offset", "end_offset", "label")}
    ),
    "digits.jsonl": each_text(lambda text, spans: {"text": text, "spans": [list(map(str, span)) for span in spans]}),
    "doccano.tsv": f"text\tlabel\n{TEXTS[0]}\t{SPANS[0]}\n{TEXTS[1]}\t[]\n",
    "prodigy.jsonl": [
        {
            "text": TEXTS[0],
            "tokens": [{"text": "Ida", "start": 0, "end": 3, "id": 0}],
            "spans": objects(SPANS[0], "start", "end", "label"),
            "answer": "accept",
        },
        {"text": "Rain left.", "spans": [{"start": 0, "end": 4, "label": "PER"}], "answer": "reject"},
        {"text": TEXTS[1], "answer": "accept"},
    ],
    "spacy-docs.jsonl": each_text(
        lambda text, spans: {
            "text": text,
            "sents": [{"start": 0, "end": len(text)}],
            "ents": objects(spans, "start", "end", "label"),
        }
    ),
    "spacy-pairs.json": json.dumps(PAIRS, indent=1),
    "spacy-pairs.jsonl": PAIRS,
    "spacy-annotator.json": json.dumps({"classes": ["PER", "LOC"], "annotations": [*PAIRS, None]}),
    "spacy-2.json": json.dumps([{"id": 0, "paragraphs": each_text(spacy_2)}]),
    "studio.json": json.dumps(
        [
            *[studio("Skipped here.", [], was_cancelled=True)] * 100,
            {"data": {"text": "Not yet done."}, "annotations": [], "predictions": WRONG["annotations"]},
            *each_text(lambda text, spans: studio(text, labels_of(text, spans))),
        ]
    ),
    "studio-truth.json": json.dumps(
        [
            WRONG
            | {"annotations": [{"result": labels_of(TEXTS[0], SPANS[0]), "ground_truth": True}, *WRONG["annotations"]]},
            studio(TEXTS[1], []),
        ]
    ),
    "studio-min.json": json.dumps(
        each_text(lambda text, spans: {"text": text, "label": [each["value"] for each in labels_of(text, spans)]})
    ),
    "brat": {
        "a.txt": f"\ufeff{TEXTS[0]}\r\n",
        "a.ann": "T1\tPER 0 8\tIda Berg\r\nR1\tLeft Arg1:T1 Arg2:T2\r\nT2\tLOC 14 20\tBergen\r\n#1\tNotes T1\tsure\r\n",
        "b/c.txt": TEXTS[1],
        "b/c.ann": "",
        "not annotated.txt": "Oslo waits.",
        "annotation.conf": "[entities]",
    },
}
CLASS_FILES = {
    "fasttext.txt": "\ufeff__label__down we lost\r\n\r\nwe won __label__up\r\n",
    "fasttext.train": "__label__down , we lost\n__label__up\twe won\n",
    "folders": {
        "up/1.txt": "we won\n",
        "down/deep/2": "we lost",
        "down/.DS_Store": "\0",
        "unsup/3.txt": "a",
        "urls.txt": "b",
    },
    "studio.json": json.dumps([studio("we lost", [choice("down")]), studio("we won", [choice("up")])]),
    "studio-imported.json": json.dumps(
        [
            studio(text, [{"type": "taxonomy", "value": {"taxonomy": [[own]]}}])
            | {"data": {"text": text, "label": "a"}}
            for text, own in [("we lost", "down"), ("we won", "up")]
        ]
    ),
    "highlights.jsonl": [
        {"text": text, "label": own, "spans": [[0, 2, "WHO"]]} for text, own in [("we lost", "down"), ("we won", "up")]
    ],
    "spacy.jsonl": [["we lost", {"cats": {"down": 1, "up": 0}}], ["we won", {"cats": {"down": 0.0, "up": 1.0}}]],
}
LABEL_FILES = {
    "fasttext.txt": "__label__a __label__b we lost\n__label__b we won\n",
    "studio.json": json.dumps([studio("we lost", [choice("a", "b")]), studio("we won", [choice("b")])]),
    "prodigy.jsonl": [
        {"text": text, "options": [{"id": "a"}], "accept": own, "answer": verdict}
        for text, own, verdict in [
            ("we lost", ["a", "b"], "accept"),
            ("we", ["c"], "ignore"),
            ("we won", ["b"], "accept"),
        ]
    ],
}
TWINS = [
    (SPAN_FILES, "twin.conll", CONLL),
    (CLASS_FILES, "twin.csv", TABLE),
    (LABEL_FILES, "twin.jsonl", [{"text": "we lost", "labels": ["a", "b"]}, {"text": "we won", "labels": ["b"]}]),
]


@pytest.mark.parametrize(
    ("name", "content", "twin"),
    [pytest.param(name, own, twin, id=f"{name} as {twin[0]}") for files, *twin in TWINS for name, own in files.items()],
)
def test_a_tools_file_gives_the_examples_of_its_twin(name, content, twin, tmp_path):
    assert read(saved(tmp_path, name, content)) == read(saved(tmp_path, *twin))


def test_the_odd_inputs_give_the_examples_of_their_twins(tmp_path):
    folder = shared("odd-inputs/labelled")
    names = zip(["Ada North", "Ben South", "Cora West", "Dan East"], ["Oslo", "Lima", "Rome", "Cairo"], strict=True)
    sentences = [
        "{}\tB-PER\n{}\tI-PER\nwent\tO\nto\tO\n{}\tB-LOC\n.\tO\n\n".format(*who.split(), to) for who, to in names
    ]
    tagged = read(saved(tmp_path, "all.conll", "".join(sentences)))
    for path in [*folder.glob("spans-*"), *folder.glob("*.conll")]:
        assert read(path) == tagged, path
    assert read(folder / "two-tag-columns.tsv", label_column="3") == tagged
    assert read(folder / "brat") == read(saved(tmp_path, "two.conll", "".join(sentences[:2])))
    good, bad = (
        ["a warm and clever film", "lovely from start to end"],
        ["a dull and noisy film", "tedious from start to end"],
    )
    expected = sorted([([text], int(text in good)) for text in good + bad])
    for name in ("fasttext.txt", "folder-per-class", "verdicts.jsonl"):
        task, classes, inputs, targets, _ = read(folder / name)
        assert (task, classes, sorted(zip(inputs, targets, strict=True))) == ("classes", ["bad", "good"], expected)
    assert read(folder / "codes.csv", task="classes")[1] == ["250.1", "250.10", "0420", "420"]
    graded, triples = (
        read(folder / "graded.tsv", task="search"),
        read(folder / "triples.tsv", task="search", no_header=True, text_column=["1", "2"]),
    )
    assert graded[2] == triples[2] and graded[4] == triples[4]
    for found in (graded, triples):
        assert [[number for number, grade in own if grade] for own in found[3]] == [[0], [1], [2], [3]]


WORDS = ["Oslo", "naïve", "東", "🙂", "x2", ",", "-", "e\u0301"]


@given(st.randoms(use_true_random=False), st.sampled_from(["utf-32-le", "utf-16-le"]))
def test_spans_become_the_entities_that_they_mark(tmp_path_factory, rng, counted_in):
    """Browsers count in UTF-16. Annotators also mark the space after a word."""
    text, spans, expected, count = rng.choice(["", " \n"]), [], [], 0

    def place():
        return len(text.encode(counted_in)) // len("a".encode(counted_in))

    for number in range(rng.randint(2, 8)):
        start, own = place(), rng.choices(WORDS, k=rng.randint(1, 3))
        text += (quoted := " ".join(own))
        end = place()
        text += rng.choice([" ", "  ", "\r\n", "\t"])
        if number == 1 or rng.random() < 0.4:
            spans.append({"start": start, "end": end + (rng.random() < 0.2), "label": f"T{number % 2}", "text": quoted})
            expected.append((f"T{number % 2}", count, count + len(own) - 1))
        count += len(own)
    path = saved(
        tmp_path_factory.mktemp("spans"), "a.jsonl", [{"text": f"{text}end", "spans": rng.sample(spans, len(spans))}]
    )
    assert get_entities(read(path)[3][0]) == expected


@pytest.mark.parametrize(
    ("name", "content", "flags", "task", "last"),
    [
        ("a.csv", "label,text\n" + "__label__a,one text\n__label__b,two\n" * 9, {}, "classes", ["two"]),
        ("a.csv", "id,text,label\n" + '1,"a\nb",up\n2,"c\nd",down\n' * 9, {}, "classes", ["c\nd"]),
        (
            "a.jsonl",
            [{"text": "a b", "label": n // 100, "spans": [[0, 1, "A"]]} for n in range(102)],
            {},
            "classes",
            ["a b"],
        ),
        ("a.jsonl", [{"text": "a b", "tags": ["x", "y"], "entities": [[0, 1, "A"]]}], {}, "labels", ["a b"]),
        ("a.jsonl", [{"text": "a b", "label": [[0, 1, "A"]] * (n // 100)} for n in range(102)], {}, "tags", ["a", "b"]),
        (
            "a.jsonl",
            [{"text": text, "label": list(text[1:])} for text in ("ax", "by", "c")],
            {"task": "classes"},
            "classes",
            ["by"],
        ),
        (
            "a.json",
            json.dumps([studio("", [choice(own)]) | {"data": {"question": "q", "answer": own}} for own in "ab"]),
            {"text_column": ["question", "answer"]},
            "classes",
            ["q", "b"],
        ),
        (
            "a.json",
            json.dumps([WRONG | {"data": {"text": TEXTS[0], "question": "q"}}]),
            {"task": "answers"},
            "answers",
            ["q", TEXTS[0]],
        ),
    ],
    ids=range(8),
)
def test_a_file_that_resembles_another_kind_keeps_its_task(name, content, flags, task, last, tmp_path):
    found = read(saved(tmp_path, name, content), **flags)
    assert (found[0], found[2][-1]) == (task, last)


def test_brat_offsets_hold_whatever_they_count_of_line_ends_and_marks(tmp_path):
    notes = {
        "a.txt": "It\r\nis\r\nIda",
        "a.ann": "T1\tPER 6 9\tIda\n",
        "b.txt": "It\r\nis\r\nIda",
        "b.ann": "T1\tPER 8 11\tIda\n",
    }
    notes |= {"c.txt": "\ufeffIt is Ida", "c.ann": "T1\tPER 7 10\tIda\n"}
    assert read(saved(tmp_path, "notes", notes))[3] == [["O", "O", "B-PER"]] * 3


def test_spans_that_do_not_fit_are_counted(tmp_path, caplog):
    odd = [[0, 3, "LOC"], [15, 20, "LOC"], [40, 45, "LOC"]]
    rows = [{"text": TEXTS[0], "label": [SPANS[0][0], *odd]}, {"text": TEXTS[0], "label": SPANS[0]}]
    path = saved(tmp_path, "a.jsonl", rows)
    task = open_task(FinetuneSettings(model="any", train=path, test=path), Group())
    assert task.splits["train"].targets == [["B-PER", "I-PER", "O", "B-LOC", "O"]] * 2
    assert sizes(task.splits)["train_unaligned"] == 3
    assert all(
        words in caplog.text for words in ("widened to whole words, such as 'ergen' in row 1", "overlap", "do not fit")
    )


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.jsonl", [{"text": TEXTS[0], "label": [[0, 7, "PER"], [14, 19, "LOC"]]}] * 2, {}, "4 of 4 spans cut a word"),
        ("a.jsonl", [{"text": TEXTS[0], "label": [[0, 3, "PER"], [0.5, 3, "PER"]]}], {}, "row 1: label holds"),
        ("a.jsonl", [{"text": "Ida", "ents": [[0, 3, "A"]], "spans": [[0, 3, "B"]]}], {}, "which of 'ents', 'spans'"),
        ("a.jsonl", SPAN_FILES["doccano.jsonl"], {"task": "classes"}, "which are for --task tags"),
        ("a.jsonl", SPAN_FILES["doccano.jsonl"], {"task": "labels"}, "which are for --task tags"),
        ("a.json", json.dumps([WRONG, {"annotations": []}]), {}, "one of its examples lacks 'data'"),
        ("a.ann", "T1\tPER 0 3\tIda\n", {}, "a.txt, is not beside it"),
        ("notes", {"a.ann": "T1 PER\n", "a.txt": "Ida"}, {}, "a.ann, line 1"),
        ("imdb", {"train/up/1.txt": "a", "test/up/2.txt": "b"}, {}, "holds the splits test and train"),
        ("tables", {"2023/a.csv": TABLE, "2024/a.csv": TABLE}, {}, "a.csv is a table"),
        ("flat", {"a.txt": "we won"}, {}, "has neither a folder for each class"),
        ("a.xlsx", TABLE, {}, "as an Excel workbook"),
    ],
)
def test_what_would_be_misread_is_refused(name, content, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, name, content), **flags)


def workbook(path, **sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value == 42):
            cell.number_format = "0000"
    book.save(path)
    return path


def test_a_workbook_is_read_as_its_table(tmp_path):
    rows = [["Our labels"], [], ["Text", "Label", "note"], ['a "b",\tc\nd', 42], [], [1984, 7, "sure"], ["é", "7"]]
    path = workbook(tmp_path / "a.XLSX", notes=[["Read this first"]], data=rows, hidden=rows)
    twin = saved(tmp_path, "a.csv", 'text,label\n"a ""b"",\tc\nd",0042\n1984,7\né,7\n')
    assert read(path, task="classes", encoding="cp1252") == read(twin, task="classes")
    words = [["word", "tag"], *(line.split("\t") if line else [] for line in CONLL.splitlines())]
    assert read(workbook(tmp_path / "b.xlsx", words=words)) == read(saved(tmp_path, "b.conll", CONLL))
    with pytest.raises(UserError, match="sheets 'train' and 'test'"):
        read(workbook(tmp_path / "c.xlsx", train=rows, test=rows))


@pytest.mark.parametrize("flags", [{}, {"learning_rates": [1e-3, 1e-4]}])
def test_without_a_test_file_a_part_is_held_out(flags, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rng = random.Random(0)
    rows = [{"text": f"text {number}", "label": "rare" if number < 20 else "usual"} for number in range(200)] * 2
    path = saved(tmp_path, "a.jsonl", rng.sample(rows, len(rows)))
    splits = open_task(FinetuneSettings(model="any", train=path, **flags), Group()).splits
    texts = [{text for (text,) in each.inputs} for each in splits.values()]
    assert sum(map(len, texts)) == len(set().union(*texts)) == 200 and sum(map(len, splits.values())) == 400
    assert (len(splits["test"]), splits["test"].targets.count(0), splits["test"].seen) == (80, 8, [])
    assert "80 examples held out to test" in caplog.text


def test_too_few_examples_to_hold_out_are_refused(tmp_path):
    with pytest.raises(UserError, match="too few different examples to hold a part out: give --test"):
        open_task(FinetuneSettings(model="any", train=saved(tmp_path, "a.csv", TABLE)), Group())
