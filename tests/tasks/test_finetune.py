"""The `finetune` command."""

import csv
import json
import random
import statistics
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.metrics
import torch
import transformers
from safetensors.torch import load_file

from pretrain.data import load_tokenizer
from pretrain.errors import UserError
from pretrain.model import choose_ops
from pretrain.model.io.huggingface import load_classifier, read_stock_config
from pretrain.parallel import Group
from pretrain.tasks.encoding import encode_texts
from pretrain.tasks.heads import ClassHead, ScoreHead
from pretrain.tasks.runner import Runner
from tests.helpers import DEVICES, cli, hub_model, launch, padded, random_batch, shared
from tests.published import FAMILIES, TINY_BERT, printed, publish, stock_tokenizer

WORDS = ["name", "value", "class"]
FILLER = ["the", "is", "of", "in", "and", "a"]


def examples(count, seed, label=WORDS.__getitem__):
    """The label follows from one word of the second text. Rows of different seeds are all but never the same."""
    rng = random.Random(seed)
    for _ in range(count):
        kind, first = rng.randrange(3), " ".join(rng.choices(FILLER, k=rng.randint(5, 8)))
        yield {"sentence1": first, "sentence2": f"{rng.choice(FILLER)} {WORDS[kind]}", "label": label(kind)}


def task(folder, **options):
    for name, count in (("train", 160), ("test", 41)):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in examples(count, name, **options)))
    return ["--train", folder / "train.jsonl", "--test", folder / "test.jsonl", "--learning-rate", 0.004]


@torch.no_grad()
def stock_answers(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    texts = ([row[name] for row in rows] for name in ("sentence1", "sentence2"))
    return model(**tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")).logits, model.config.id2label


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "precision"), [("bert", "fp16"), ("roberta", "fp32"), ("xlm-roberta", "bf16")])
def test_classes_are_learned_and_saved_for_stock_transformers(family, precision, device, tmp_path, capsys):
    model, saved = publish(tmp_path / "model", family, initializer_range=0.05), tmp_path / "saved"
    flags = ["--epochs", 16, "--output-dir", saved, "--precision", precision, "--device", device]
    result = printed(capsys, "finetune", model, *task(tmp_path), *flags)
    assert result["accuracy"] > 0.9 and result["classes"] == sorted(WORDS)
    logits, names = stock_answers(saved, rows := list(examples(41, "test")))
    right = [names[guess] == row["label"] for guess, row in zip(logits.argmax(1).tolist(), rows, strict=True)]
    assert result["accuracy"] == pytest.approx(statistics.fmean(right), abs=1e-6)


def test_a_score_of_any_scale_is_learned_and_saved(tmp_path, capsys):
    def price(kind):
        return 5000.5 + 300 * kind

    model, saved = publish(tmp_path / "model", initializer_range=0.05), tmp_path / "saved"
    flags = [*task(tmp_path, label=price), "--task", "score", "--epochs", 16, "--output-dir", saved]
    result = printed(capsys, "finetune", model, *flags)
    assert result["pearson"] > 0.95 and result["rmse"] < 100 and result["accuracy"] is None
    logits, _ = stock_answers(saved, rows := list(examples(41, "test", price)))
    errors = logits[:, 0].numpy() - [row["label"] for row in rows]
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-2)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_every_gradient_matches_stock(family, labels, tmp_path):
    publish(tmp_path, family, "AutoModelForSequenceClassification", num_labels=labels)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    config, cpu = read_stock_config(str(tmp_path)), torch.device("cpu")
    model, batch = load_classifier(config, str(tmp_path)).eval(), random_batch([9, 40, 3], 400, rate=0, pairs=False)
    targets = torch.tensor([2, 0, 1]) if labels > 1 else torch.tensor([0.5, -1.0, 2.0])
    stock(**padded(batch, config.pad_token_id) | {"labels": targets}).loss.backward()
    head = (ClassHead if labels > 1 else ScoreHead)(model.labels)
    run = Runner(model, choose_ops(config, cpu, torch.float32), "fp32", cpu, Group(), 4096)
    (head.loss(run(SimpleNamespace(batch=lambda _: batch), np.arange(3)), targets) / 3).backward()
    ours = {model.stock_name(name): parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(ours, {name: p.grad for name, p in stock.named_parameters()}, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [12, 13])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_examples_are_laid_out_and_cut_as_by_the_stock_tokenizer(family, parts, length, tmp_path):
    config, stock = read_stock_config(str(publish(tmp_path, family))), stock_tokenizer(family)
    sizes = [(a, b) for a in range(1, 14) for b in range(1, 14)]
    columns = [[" ".join([word] * size[part]) for size in sizes] for part, word in enumerate(["the", "of"][:parts])]
    ours = encode_texts(load_tokenizer(tmp_path), config, columns, length)
    theirs = stock(*columns, truncation=True, max_length=length, return_token_type_ids=True)
    for flat, name in ((ours.ids, "input_ids"), (ours.types, "token_type_ids")):
        assert [each.tolist() for each in np.split(flat, ours.offsets[1:-1])] == theirs[name]
    assert 0 < ours.truncated == sum(len(ids) > length for ids in stock(*columns)["input_ids"])


@pytest.mark.long
def test_ranks_and_micro_batches_only_split_the_work(tmp_path, capsys, caplog):
    flags = ["finetune", publish(tmp_path / "model"), *task(tmp_path), "--dropout", 0, "--device", "cpu"]
    flags += ["--epochs", 0.3, "--global-batch-size", 7, "--max-seq-length", 9]
    alone = printed(capsys, *flags, "--output-dir", tmp_path / "one")
    assert f"{alone['train_truncated']} training and {alone['test_truncated']} test examples are cut" in caplog.text
    flags += ["--micro-batch-size", 3, "--output-dir", tmp_path / "two"]
    assert json.loads(launch("-m", "pretrain", *flags, ranks=2, stderr=subprocess.DEVNULL)) == alone
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(one, two, atol=1e-3, rtol=0)


def test_a_folder_in_use_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match="already exists"):
        cli("finetune", publish(tmp_path / "model"), "--train", "none", "--test", "none", "--output-dir", tmp_path)


def test_seeds_are_averaged_and_the_best_on_dev_is_kept(tmp_path, capsys):
    model, flags = publish(tmp_path / "model", initializer_range=0.05), [*task(tmp_path), "--epochs", 3]
    (dev := tmp_path / "dev.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in examples(30, "dev")))
    flags += ["--dev", dev, "--seed", 4]
    outputs = ["--output-dir", tmp_path / "best", "--predictions", tmp_path / "best" / "answers.jsonl"]
    result = printed(capsys, "finetune", model, *flags, "--seeds", 3, *outputs)
    accuracies = [run["accuracy"] for run in result["seeds"]]
    assert [run["seed"] for run in result["seeds"]] == [4, 5, 6] and len(set(accuracies)) > 1
    assert result["accuracy"] == pytest.approx(statistics.fmean(accuracies), abs=1e-5)
    assert result["std"]["accuracy"] == pytest.approx(statistics.stdev(accuracies), abs=1e-5)

    best = max(result["seeds"], key=lambda run: run["dev"]["accuracy"])
    alone = printed(capsys, "finetune", model, *flags, "--seed", best["seed"], "--output-dir", tmp_path / "alone")
    assert result["seed"] == best["seed"] and best.items() <= alone.items()
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("best", "alone")}) == 1
    rows = [json.loads(line) for line in (tmp_path / "best" / "answers.jsonl").read_text().splitlines()]
    truth, guesses = ([row[name] for row in rows] for name in ("label", "prediction"))
    assert truth == [row["label"] for row in examples(41, "test")]
    assert best["macro_f1"] == pytest.approx(sklearn.metrics.f1_score(truth, guesses, average="macro"), abs=1e-6)


def test_a_rate_is_chosen_without_the_test(tmp_path, capsys):
    model, files = publish(tmp_path / "model", initializer_range=0.05), task(tmp_path)[:4]
    flags = ["finetune", model, *files, "--epochs", 12, "--learning-rates", 1e-6, 0.004]
    honest = printed(capsys, *flags, "--predictions", tmp_path / "answers.csv")
    assert honest["learning_rate"] == 0.004 and honest["accuracy"] > 0.9 and honest["train_examples"] == 128
    with (tmp_path / "answers.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == [row["label"] for row in examples(41, "test")]
    files[3].write_text("".join(f"{json.dumps(r)}\n" for r in examples(41, "test", lambda kind: WORDS[kind - 1])))
    misled = printed(capsys, *flags)
    assert misled["accuracy"] < 0.1 and misled["tuning"] == honest["tuning"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--predictions train.jsonl", "train.jsonl already exists"),
        ("--predictions train.jsonl/answers.jsonl", "is not a folder that you can write to"),
        ("--predictions out --output-dir out", "is the place of --output-dir"),
        ("--epochs 0", "--epochs 0 is for --task search"),
        ("--epochs 0 --task search --seeds 2", "leave out what has no effect: --learning-rate, --seeds$"),
        ("--tag-names O B", "--tag-names is for --task tags"),
        ("--metric f1", "this task has accuracy, macro_f1, matthews"),
        ("--learning-rates 1 2", "not both"),
    ],
)
def test_a_flag_that_cannot_be_applied_is_refused_before_the_model_is_read(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        cli("finetune", tmp_path, *task(tmp_path), *flags.split())


@pytest.mark.long
def test_the_published_tiny_model_reaches_80_percent_on_sst_2(capsys):
    data = shared("data/sst-2")
    files = ["--train", data / "train.tsv", "--test", data / "validation.tsv"]
    assert printed(capsys, "finetune", hub_model(TINY_BERT), *files)["accuracy"] >= 0.8
