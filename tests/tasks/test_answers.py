"""Extractive question answering, held to stock `transformers` and to the rules of SQuAD's script."""

import csv
import json
import random

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers

import pretrain
from benchmarks.stock_answers import best_answers, read_questions, squad_scores, windows_of, with_positions
from pretrain.commands.finetune import FinetuneSettings
from pretrain.errors import UserError
from pretrain.model import choose_ops
from pretrain.parallel import Group
from pretrain.tasks.kinds.answers import Answers
from pretrain.tasks.runner import Runner
from tests.helpers import DEVICES, hub_model, launch, shared
from tests.published import publish
from tests.tasks.models import EVERY_FAMILY, published
from tests.tasks.test_finetune import FILLER


def questions(count, seed, longest=40, unanswerable=0.0):
    """The answer is the one word that is no filler, with the word after it."""
    rng = random.Random(seed)
    for number in range(count):
        before, after = (rng.choices(FILLER, k=rng.randint(1, longest // 2)) for _ in range(2))
        answer = f"name {rng.choice(['value', 'class'])}" * (rng.random() >= unanswerable)
        context = " ".join(filter(None, [*before, answer, *after]))
        answers = [{"text": answer, "answer_start": context.index(answer)}] * bool(answer)
        yield {"id": str(number), "question": "the name?", "context": context, "answers": answers}


def squad(path, rows):
    paragraphs = [{"context": row["context"], "qas": [{**row, "is_impossible": not row["answers"]}]} for row in rows]
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "a", "paragraphs": paragraphs}]}))
    return path


def opened(path, **flags):
    return Answers(settings := FinetuneSettings(model="any", train=path, test=path, task="answers", **flags)), settings


@pytest.mark.parametrize("family", [*EVERY_FAMILY, "albert"])
def test_windows_loss_and_saved_model_are_those_of_stock(family, tmp_path):
    rows = list(questions(9, 0, longest=70, unanswerable=0.2))
    task, settings = opened(squad(tmp_path / "a.json", rows), max_seq_length=32, dropout=0)
    start = task.head.start(str(published(tmp_path / "model", family)), settings, Group())
    data, model, cpu = task.tokenize(task.splits["train"], start), task.head.new_model(start, 0), torch.device("cpu")
    task.head.save(model, start, folder := tmp_path / "saved")
    stock, report = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert not any(report.values())

    room = 32 - len(tokenizer("the name?", "a").input_ids) + 1
    windows, expected = windows_of(tokenizer, rows, 32, room // 2), 0
    assert len(windows) == data.rows > len(rows)
    for number, window in enumerate(windows):
        assert data.texts.batch(np.array([number])).input_ids.tolist() == window["inputs"]["input_ids"]
        outputs = stock(**{name: torch.tensor([ids]) for name, ids in window["inputs"].items()})
        places, targets = [0, *window["spans"]], with_positions(window, rows)
        for end in ("start", "end"):
            expected -= (
                outputs[f"{end}_logits"][0, places].log_softmax(0)[places.index(targets[f"{end}_positions"])] / 2
            )
    run = Runner(model, choose_ops(start.config, cpu, torch.float32), "fp32", cpu, Group(), 100)
    loss = sum(part() for part in task.micro_batches(run, data, np.arange(data.rows), 0))
    torch.testing.assert_close(loss, expected / data.rows, atol=1e-5, rtol=1e-4)
    for each in (loss, expected / data.rows):
        each.backward()
    layer = getattr(stock, "qa_outputs", None) or stock.classifier
    torch.testing.assert_close(model.out.weight.grad, layer.weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_answers_in_long_contexts_and_their_absence_are_learned(device, tmp_path):
    model, saved = publish(tmp_path / "model", initializer_range=0.05), tmp_path / "saved"
    rows = list(questions(30, "test", unanswerable=0.3))
    files = {"train": squad(tmp_path / "train.json", questions(90, "train", unanswerable=0.3))}
    files["test"] = squad(tmp_path / "test.json", rows)
    flags = {"task": "answers", "device": device, "max_seq_length": 24, "predictions": tmp_path / "test.jsonl"}
    result = pretrain.finetune(model, **files, **flags, epochs=4, learning_rate=0.005, output_dir=saved)
    guesses = [json.loads(line)["prediction"] for line in flags["predictions"].read_text().splitlines()]
    assert result.exact_match > 0.9 and "" in guesses
    assert {"f1": result.f1, "exact_match": result.exact_match} == pytest.approx(squad_scores(rows, guesses), abs=1e-6)
    assert pretrain.finetune(saved, task="answers", test=files["test"], epochs=0, device="cpu").f1 == result.f1

    def predicted(name, **flags):
        pretrain.predict(saved, data=files["test"], predictions=tmp_path / name, device="cpu", **flags)
        return [json.loads(line)["answer"] for line in (tmp_path / name).read_text().splitlines()]

    assert predicted("own.jsonl") == guesses and all(predicted("always.jsonl", allow_no_answer=False))


def test_scores_follow_the_official_rules(tmp_path):
    context = "The U.S. Army, an army; the 'Red' army army won."
    rng, words = random.Random(0), context.split()
    truths = [[" ".join(words[a : a + rng.randint(1, 4)]) for a in rng.sample(range(8), n % 3)] for n in range(200)]
    rows = [{"question": "Who?", "context": context, "answers": [{"text": text} for text in own]} for own in truths]
    task, _ = opened(squad(tmp_path / "a.json", rows))
    spans = np.sort(np.random.default_rng(0).choice([0, 3, 4, 8, 9, 14, 17, 22, 28, 33, 43], (200, 3)))
    expected = squad_scores(rows, [context[start:end] for start, end, _ in spans])
    assert task.scores(task.statistics(task.splits["test"], spans)) == pytest.approx(expected)
    assert 0 < expected["exact_match"] < expected["f1"] < 1


def test_every_format_gives_the_same_examples(tmp_path):
    rows = list(questions(8, 0, unanswerable=0.3))
    expected = opened(squad(tmp_path / "a.json", rows))[0].splits
    columns = [{name: [each[name] for each in row["answers"]] for name in ("text", "answer_start")} for row in rows]
    flat = [row | {"answers": own} for row, own in zip(rows, columns, strict=True)]
    (tmp_path / "hub.jsonl").write_text("\n".join(map(json.dumps, flat)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(flat), tmp_path / "hub.parquet")
    cells = {
        "hub.csv": [str({name: np.array(each, object) for name, each in own.items()}) for own in columns],
        "plain.csv": ["".join(own["text"]) for own in columns],
    }
    for name, own in cells.items():
        with (tmp_path / name).open("w", newline="") as file:
            lines = ([row["question"], row["context"], cell] for row, cell in zip(rows, own, strict=True))
            csv.writer(file).writerows([["Question", "Context", "Answer"], *lines])
    for name in ("hub.jsonl", "hub.parquet", *cells):
        assert opened(tmp_path / name)[0].splits == expected, name


def test_a_stated_start_chooses_the_nearest_place_and_a_lost_answer_is_counted(tmp_path):
    answers = [{"text": "a b", "answer_start": 9}, {"text": "a b", "answer_start": 1}, {"text": "c", "answer_start": 0}]
    rows = [{"question": "q", "context": "a b and a b", "answers": [each]} for each in answers]
    splits = opened(squad(tmp_path / "a.json", rows))[0].splits
    assert splits["train"].targets == [[(8, "a b")], [(0, "a b")]] and len(splits["test"]) == 3
    assert splits["train"].unaligned == 1
    with pytest.raises(UserError, match="3 of 3 questions are not in their contexts"):
        opened(squad(tmp_path / "b.json", rows[2:] * 3))


def test_a_model_without_the_head_is_not_scored(tmp_path):
    with pytest.raises(UserError, match="no head that answers questions"):
        pretrain.finetune(
            publish(tmp_path / "model"), task="answers", test=squad(tmp_path / "a.json", questions(3, 0)), epochs=0
        )


def test_models_are_compared_on_a_held_out_part(tmp_path):
    models, train = [publish(tmp_path / name, name) for name in ("bert", "roberta")], tmp_path / "a.json"
    flags = {"task": "answers", "epochs": 0.5, "learning_rate": 0.001, "device": "cpu"}
    result = pretrain.compare(models, train=squad(train, questions(60, 0)), seeds=2, **flags)
    assert (result.metric, result.test_examples) == ("f1", 12)
    assert result.models[1].scores[0] == pretrain.finetune(models[1], train=train, **flags).f1


def test_two_ranks_hold_out_and_answer_as_one(tmp_path):
    model, train = publish(tmp_path / "model"), squad(tmp_path / "a.json", questions(40, 0))
    flags = {"task": "answers", "train": train, "epochs": 1, "dropout": 0, "max_seq_length": 24, "device": "cpu"}
    words = [f"--{name}={value}" for name, value in flags.items()]
    launch("-m", "pretrain", "finetune", model, *words, "--predictions", tmp_path / "two.jsonl", ranks=2)
    pretrain.finetune(model, **flags, predictions=tmp_path / "one.jsonl")
    one, two = (list(map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines())) for name in ("one", "two"))
    assert len(one) == 8 and two == [row | {"probability": pytest.approx(row["probability"], abs=1e-4)} for row in one]


@pytest.mark.long
def test_a_published_model_scores_as_in_a_stock_loop(tmp_path):
    name = hub_model("distilbert/distilbert-base-cased-distilled-squad")
    rows = read_questions(shared("data/xquad/xquad.en.json"))[::10]
    stock = (
        kind.from_pretrained(name) for kind in (transformers.AutoModelForQuestionAnswering, transformers.AutoTokenizer)
    )
    ours = pretrain.finetune(name, task="answers", test=squad(tmp_path / "a.json", rows), epochs=0)
    assert ours.f1 == pytest.approx(squad_scores(rows, best_answers(*stock, rows, 30))["f1"], abs=0.01)
