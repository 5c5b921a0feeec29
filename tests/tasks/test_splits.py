"""What is scored was not trained on and chose nothing, and rare classes are seen."""

import csv
import json
import random
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest
import sklearn.metrics

import pretrain
from pretrain.cli import UnsavedError
from pretrain.commands.compare import CompareSettings
from pretrain.commands.finetune import FinetuneSettings
from pretrain.data.read.tables import read_table
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.lock import locked
from pretrain.tasks.copies import number_texts
from pretrain.tasks.heads import Head
from pretrain.tasks.kinds.table import open_task
from tests.helpers import shared
from tests.published import publish, stock_tokenizer
from tests.tasks.test_finetune import WORDS, examples

TUNED = {"learning_rates": (1e-3, 2e-3)}


def text(seed, length=40):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(length))


def rows(seeds, length=40):
    return [{"text": text(seed, length), "label": "ab"[seed % 2]} for seed in seeds]


def write(folder, **splits):
    for name, own in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in own))
    return {name: folder / f"{name}.jsonl" for name in splits}


def opened(**settings):
    return open_task(FinetuneSettings(model="any", **settings), Group())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [publish(tmp_path_factory.mktemp("model"), initializer_range=spread) for spread in (0.05, 0.06)]


def replaced(words, *places):
    return " ".join("other" if place in places else word for place, word in enumerate(words.split()))


@pytest.mark.parametrize(
    "change",
    [
        str,
        str.upper,
        lambda words: words.replace(" ", " \u00a0 ") + ".",
        lambda words: replaced(words, 12),
        lambda words: replaced(words, 2, 20, 39),
        lambda words: f"RT someone : {words} sent by phone",
    ],
)
def test_copies_of_training_examples_are_found(change, tmp_path):
    test = [row | {"text": change(row["text"])} for row in rows(range(90, 110))]
    assert opened(**write(tmp_path, train=rows(range(100)), test=test)).splits["test"].seen == list(range(10))


def test_a_changed_word_that_changes_the_label_makes_another_example(tmp_path):
    flipped = [{"text": text(seed), "label": "ba"[seed % 2]} for seed in range(10)]
    test = [*flipped[:5], *(row | {"text": replaced(row["text"], 12)} for row in flipped[5:])]
    assert opened(**write(tmp_path, train=rows(range(100)), test=test)).splits["test"].seen == list(range(5))


def test_an_unused_column_of_a_parquet_file_is_named_and_not_decoded(tmp_path, caplog):
    table = pyarrow.Table.from_pylist(rows(range(20)))
    table = table.append_column("when", pyarrow.array([2**50] * 20, pyarrow.timestamp("s")).cast("timestamp[ms]"))
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    with caplog.at_level("INFO", "pretrain"):
        assert len(opened(train=path, test=path).splits["train"]) == 20
    assert "'when'" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(lambda n: {"text": f"{text(-1, 60)} {text(n, 3)} {text(-2, 30)}"}, id="a template"),
        pytest.param(lambda n: {"text": f"{text(-1, 12)} {text(n % 90, 2)} {text(n + 999, 2)}"}, id="a short one"),
        pytest.param(lambda n: {"text": f"{text(n % 4 + 999, 60)} {text(n, 2)}"}, id="four templates"),
        pytest.param(lambda n: {"premise": text(n % 50, 80), "hypothesis": text(n + 999, 5)}, id="one side shared"),
        pytest.param(lambda n: {"premise": text(n), "hypothesis": "it is so"}, id="one side for all"),
        pytest.param(lambda n: {"text": f"{text(n % 90, 20)} {text(n + 999, 20)}"}, id="a quotation"),
    ],
)
def test_examples_that_only_share_a_part_are_all_scored_and_independent(row, tmp_path):
    every = [row(n) | {"label": "ab"[n % 2]} for n in range(150)]
    splits = opened(**write(tmp_path, train=every[:100], test=every[100:]), **TUNED).splits
    assert not splits["test"].seen and len(set(splits["test"].groups)) == 50 and len(splits["dev"]) == 20


def test_a_sentence_with_other_entities_marked_is_another_example_of_the_same_group(tmp_path):
    def marked(seed, place):
        words = text(seed, 50).split()
        return {"text": " ".join([*words[:place], "<<", words[place], ">>", *words[place + 1 :]]), "label": str(place)}

    train, test = ([marked(seed, place) for seed in range(20) for place in places] for places in ((1, 2, 3), (4, 5)))
    files = write(tmp_path, train=train, test=[row | {"label": "1"} for row in test])
    test = opened(**files).splits["test"]
    assert not test.seen and Counter(Counter(test.groups).values()) == {2: 20}


def test_overlapping_windows_do_not_become_one_group():
    words = text(0, 1000).split()
    numbers = number_texts(" ".join(words[start : start + 40]) for start in range(0, 960, 2)).near
    assert 10 < max(Counter(numbers.values()).values()) <= 50


def test_a_huge_text_costs_no_more_than_its_beginning():
    huge = f"{text(0, 1000)} " * 4000
    tracemalloc.start()
    numbers = number_texts([huge, "short", huge[:-9]]).near
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(numbers.values())) == 2 and peak < 2 * len(huge)


def test_many_texts_take_little_memory_and_copies_are_found_far_apart():
    words = np.random.default_rng(0).integers(200, size=(8000, 60))
    texts = [" ".join(map(str, row)) for row in words.tolist()]
    texts += [replaced(texts[5], 30), f"{texts[6]}."]
    tracemalloc.start()
    numbers = number_texts(texts).near
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [numbers[each] for each in texts] == [*range(8000), 5, 6] and peak < 40 * words.size


def test_a_huge_row_is_parsed_a_few_times_and_kept_whole(tmp_path, monkeypatch):
    huge, parsed, reader = f"{text(0, 1000)} " * 1000, [], csv.reader
    (path := tmp_path / "a.csv").write_text(f'text,label\nshort,a\n"{huge}, too",b\nother,a\n')
    monkeypatch.setattr(
        csv, "reader", lambda lines, **options: reader((parsed.append(len(line)) or line for line in lines), **options)
    )
    assert next(read_table(path))["text"] == "short" and sum(parsed) < 5 * len(huge)
    assert opened(train=path, test=path).splits["train"].inputs[1] == [f"{huge}, too"]


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"text": text(n), "labels": [["a"], ["a", "b"]][n % 2]},
        lambda n: {"text": text(n), "score": n / 7},
        lambda n: {"tokens": text(n, 4).split(), "tags": ["O", "B-X", "O", "O"]},
        lambda n: {"query": text(n, 4), "passage": text(n % 7)},
    ],
    ids=["labels", "score", "tags", "search"],
)
def test_every_task_keeps_its_splits_apart(row, tmp_path):
    parts = {"train": range(40), "dev": range(35, 60), "test": [*range(3), *range(57, 70)]}
    splits = opened(**write(tmp_path, **{name: map(row, own) for name, own in parts.items()}), seeds=2).splits
    assert splits["test"].seen == [0, 1, 2] and splits["dev"].seen == [0, 1, 2, 3, 4, 22, 23, 24]


@pytest.mark.parametrize("choice", [TUNED, {"seeds": 2}])
@pytest.mark.parametrize("twin", ["test", "train"])
def test_a_dev_file_that_would_choose_must_be_neither_test_nor_train(twin, choice, tmp_path):
    parts = {"train": rows(range(30)), "test": rows(range(30, 60))}
    files = write(tmp_path, **parts, dev=parts[twin][::-1])
    with pytest.raises(UserError, match=f"30 of its 30 examples are also in --{twin}"):
        opened(**files, **choice)
    assert opened(**files).splits["dev"].scored.all()


def test_a_query_is_seen_only_if_it_was_trained_on_with_a_passage_of_the_pool(tmp_path):
    def pairs(*numbers):
        return [{"query": text(query, 4), "passage": text(passage)} for query, passage in numbers]

    files = write(tmp_path, train=pairs((1, 10), (2, 22), (3, 23)), test=pairs((1, 21), (2, 23), (4, 22)))
    assert opened(**files).splits["test"].seen == [1]
    assert not opened(**files, epochs=0).splits["test"].seen


@pytest.mark.parametrize(
    "row",
    [
        lambda n, kind: {"text": text(n), "label": kind},
        lambda n, kind: {"text": text(n), "labels": ["usual", kind]},
        lambda n, kind: {"tokens": text(n, 2).split(), "tags": ["B-usual", f"B-{kind}"]},
    ],
    ids=["classes", "labels", "tags"],
)
def test_both_parts_have_every_kind_that_has_two_examples_and_training_has_all(row, tmp_path):
    train = [row(n, kind) for n, kind in enumerate(["lone", *"aabbccdd", *["usual"] * 91])]
    task = opened(**write(tmp_path, train=train, test=train), **TUNED)
    kinds = [set().union(*task.kinds(task.splits[name])) for name in ("train", "dev")]
    assert list(map(len, kinds)) == [6, 5]


def test_with_one_rate_the_dev_file_of_compare_chooses_nothing(tmp_path):
    files = write(tmp_path, train=rows(range(30)), dev=rows(range(30, 60)), test=rows(range(30, 60)))
    assert not open_task(CompareSettings(models=("a", "b"), learning_rate=1e-3, **files), Group()).splits["dev"].seen
    with pytest.raises(UserError, match="would choose"):
        open_task(CompareSettings(models=("a", "b"), **files), Group())


@pytest.mark.parametrize("seed", range(5))
def test_copies_stay_on_one_side_of_the_held_out_part(seed, tmp_path):
    rng = random.Random(seed)
    changes = [str, str.upper, lambda words: replaced(words, rng.randrange(1, 40))]
    train = [
        row | {"text": rng.choice(changes)(f"n{n} {row['text']}")}
        for n, row in enumerate(rows(range(200)))
        for _ in range(3)
    ]
    rng.shuffle(train)
    splits = opened(**write(tmp_path, train=train, test=rows([998, 999])), **TUNED).splits
    train, dev = ({words.lower().split()[0] for (words,) in splits[name].inputs} for name in ("train", "dev"))
    assert len(dev) == 40 and not train & dev


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_is_the_positive_one_and_is_in_both_parts(seed, tmp_path):
    rare = random.Random(seed).sample(range(100), 3)
    train = [{"text": text(n), "label": "fraud" if n in rare else "ok"} for n in range(100)]
    task = opened(**write(tmp_path, train=train, test=train), **TUNED)
    assert [task.splits[name].targets.count(0) for name in ("train", "dev")] == [2, 1]
    finds_none = task.statistics(task.splits["test"], np.ones((100, 2)))
    assert task.description["positive_class"] == "fraud" and task.metric("f1").compute(finds_none) == 0
    assert task.metric(None).compute(finds_none) == 0 and task.metric("accuracy").compute(finds_none) == 0.97


@pytest.mark.parametrize(
    ("sizes", "metric", "positive"),
    [
        ({"bad": 11, "good": 9}, "accuracy", "good"),
        ({"ham": 14, "spam": 6}, "matthews", "spam"),
        ({"defect": 6, "fine": 14}, "matthews", "defect"),
        ({"0": 6, "1": 14}, "matthews", "1"),
        ({"0": 2, "1": 18}, "matthews", "0"),
        ({"a": 7, "b": 6, "c": 5}, "accuracy", None),
        ({"a": 9, "b": 9, "c": 2}, "macro_f1", None),
    ],
)
def test_the_usual_metric_and_the_positive_class(sizes, metric, positive, tmp_path):
    train = [{"text": text(n), "label": label} for n, label in enumerate(Counter(sizes).elements())]
    task = opened(**write(tmp_path, train=train, test=train))
    assert (task.metric(None).name, task.description.get("positive_class")) == (metric, positive)


@pytest.mark.parametrize(
    ("train", "test", "metric", "seen"),
    [
        ("glue/CoLA/train.tsv", "glue/CoLA/dev.tsv", "matthews", 20),
        ("glue/RTE/train.tsv", "glue/RTE/dev.tsv", "accuracy", 0),
        ("chemprot/train.jsonl", "chemprot/test.jsonl", "macro_f1", 7),
    ],
)
def test_published_sets_lose_only_their_copies(train, test, metric, seen):
    columns = {"no_header": True, "text_column": ["4"], "label_column": "2"} if "CoLA" in train else {}
    task = opened(train=shared(f"data/{train}"), test=shared(f"data/{test}"), **columns)
    assert (task.metric(None).name, len(task.splits["test"].seen)) == (metric, seen)
    assert max(Counter(task.splits["train"].groups).values()) <= 40


def test_the_score_is_of_unseen_examples_and_every_example_is_answered(models, tmp_path, caplog):
    train, answers = list(examples(160, "train")), tmp_path / "answers.jsonl"
    files = write(tmp_path, train=train, test=[*train[:20], *examples(20, "test", lambda kind: WORDS[kind - 1])])
    settings = {"learning_rate": 0.004, "epochs": 10, "device": "cpu"}
    result = pretrain.finetune(models[0], **files, **settings, predictions=answers)
    written = [json.loads(line) for line in answers.read_text().splitlines()]
    truth, guesses, seen = ([row[name] for row in written] for name in ("label", "prediction", "seen"))
    assert (result.test_examples, result.test_seen, seen) == (40, 20, [True] * 20 + [False] * 20)
    assert result.accuracy == pytest.approx(sklearn.metrics.accuracy_score(truth[20:], guesses[20:]))
    assert result.whole_test["accuracy"] == pytest.approx(sklearn.metrics.accuracy_score(truth, guesses))
    assert result.accuracy < result.whole_test["accuracy"] - 0.2

    compared = pretrain.compare(*models, **files, **settings, seeds=1, cache_dir=tmp_path)
    assert (compared.test_seen, compared.models[0].mean) == (20, result.accuracy)
    assert compared.models[0].whole_test["accuracy"] == result.whole_test["accuracy"]

    fit = pretrain.finetune(models[0], train=files["train"], test=files["train"], epochs=0.2, device="cpu")
    assert fit.test_seen == 160 and fit.accuracy > 0 and "measure only the fit" in caplog.text


def test_a_test_that_was_trained_on_gives_no_verdict(models, tmp_path, monkeypatch):
    monkeypatch.setattr("pretrain.commands.compare.comparison.interval", lambda *_: (0.1, 0.2))
    files = write(tmp_path, train=examples(40, "train"), test=examples(40, "test"))
    settings = {"train": files["train"], "learning_rate": 0.004, "epochs": 0.1, "seeds": 2, "cache_dir": tmp_path}
    verdicts = [pretrain.compare(*models, test=test, **settings).models[1].verdict for test in files.values()]
    assert verdicts == ["unclear", "better"]


def test_copies_in_the_test_add_no_certainty(models, tmp_path):
    def intervals(copies):
        files = write(tmp_path, train=examples(40, "train"), test=list(examples(40, "test")) * copies)
        result = pretrain.compare(*models, **files, learning_rate=0.004, seeds=1, device="cpu", cache_dir=tmp_path)
        return [*result.models[0].interval, *result.models[1].difference_interval]

    assert intervals(3) == pytest.approx(intervals(1), abs=1e-5)


def test_a_failed_save_loses_neither_scores_nor_predictions(models, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Head, "save", fail)
    files, answers = write(tmp_path, train=examples(40, "train"), test=examples(9, "test")), tmp_path / "answers.jsonl"
    with pytest.raises(UnsavedError, match="No space left") as caught:
        pretrain.finetune(models[0], **files, epochs=1, output_dir=tmp_path / "out", predictions=answers)
    right = [row["label"] == row["prediction"] for row in map(json.loads, answers.read_text().splitlines())]
    assert caught.value.result["accuracy"] == pytest.approx(sum(right) / 9, abs=1e-6)


def test_a_folder_serves_one_comparison_at_a_time(models, tmp_path):
    files = write(tmp_path, train=examples(40, "train"), test=examples(9, "test"))
    with locked(tmp_path / "out", Group()), pytest.raises(UserError, match=r"another job is running in .*out"):
        pretrain.compare(*models, **files, output_dir=tmp_path / "out")


def test_compare_reports_the_test_text_in_a_runs_corpus_and_knows_the_run_as_its_export(models, tmp_path, caplog):
    caplog.set_level("INFO")
    rng, run = random.Random(0), tmp_path / "run"
    words = [word for word in sorted(stock_tokenizer("bert").vocab) if word.isalpha()]
    every = [{"text": " ".join(rng.choices(words, k=20)), "label": "ab"[n % 2]} for n in range(160)]
    files = write(tmp_path, corpus=every[:100], held=every[140:], train=every[120:140], test=every[90:110])
    data = {"data": [files.pop("corpus")], "eval_data": [files.pop("held")], "max_seq_length": 32, "device": "cpu"}
    pretrain.train(init_from=models[0], output_dir=run, max_steps=2, global_batch_size=4, **data)
    settings = {"learning_rate": 0.004, "epochs": 1, "seeds": 1, "device": "cpu", **files}
    first, second = pretrain.compare(models[0], run, **settings).models
    assert (first.in_corpus, second.in_corpus) == (None, 0.5) and "50.0%" in caplog.text
    pretrain.export(run, output_dir=tmp_path / "exported")
    with pytest.raises(UserError, match="exported is the same model as the baseline"):
        pretrain.compare(run, tmp_path / "exported", **settings)
