"""What a new run chooses for the settings that are left open."""

import json
import random

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.errors import UserError
from pretrain.kernels.cpu import library
from pretrain.model import fastest_precision, named_config, parse_config
from pretrain.parallel import Group
from pretrain.plan.choices import amount, vocabulary
from pretrain.plan.resolve import resolve
from tests.data.corpora import prose, write_documents
from tests.helpers import SMALL_MODEL, cli, hub_model, launch, metrics, request, shared, weights
from tests.model.tiny_configs import tiny_config
from tests.published import TINY_BERT, publish


def resolved(*flags):
    return resolve(request("--device", "cpu", *flags), None, Group())


def chosen(*flags):
    return resolved(*flags).plan().settings


def differing(first, second):
    return {name: (first[name], second[name]) for name in first if first[name] != second[name]}


@pytest.fixture(scope="module")
def shape(small):
    """`small` without its batch."""
    return [*small[:2], "--vocab-size", 400, "--max-seq-length", 32, "--eval-samples", 32]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Flags for a very small and for a wider model that were not trained here."""
    folder = tmp_path_factory.mktemp("published")
    wide = publish(folder / "wide", hidden_size=192)
    return [["--init-from", each, "--max-seq-length", 32] for each in (publish(folder / "narrow"), wide)]


@pytest.mark.parametrize("model", ["tiny", "mini", "modern-tiny"])
def test_a_new_model_trains_as_fast_2_does(model, tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=6)) for _ in range(5000)]
    text = write_documents(tmp_path / "a.jsonl", [" ".join(rng.choices(words, k=200)) for _ in range(300)])
    flags = ["--data", text, "--model", model, "--vocab-size", 4500, "--max-steps", 40]
    faster = differing(chosen(*flags), chosen("--config", "fast-2", *flags, "--precision", "fp8"))
    assert faster.keys() == {"precision", "rational_muon"} and faster["rational_muon"] == (True, False)


@pytest.mark.parametrize(
    ("kernels", "flags", "expected"),
    [
        ("bf16-unit", "", "bf16"),
        ("no-bf16-unit", "", "fp32"),
        ("0", "", "fp32"),
        ("bf16-unit", "--config classic", "fp16"),
        ("bf16-unit", "--precision fp16", "fp16"),
        ("bf16-unit", "--loss-scale 1024", "fp16"),
        ("bf16-unit", "--engine onnxruntime", "fp32"),
        ("bf16-unit", "demo", "fp16"),
    ],
)
def test_a_cpu_trains_on_a_users_text_in_its_fastest_precision(kernels, flags, expected, tmp_path, monkeypatch):
    built = library.load() or pytest.skip("needs a C compiler")
    monkeypatch.setenv("PRETRAIN_KERNELS", kernels)
    monkeypatch.setattr(built, "bf16_unit", kernels == "bf16-unit")
    text = write_documents(tmp_path / "a.jsonl", prose(60))
    flags = [] if flags == "demo" else ["--data", text, *flags.split()]
    assert chosen(*flags, "--vocab-size", 400, "--max-steps", 10)["precision"] == expected


def test_a_stock_module_is_not_given_bf16_which_it_would_emulate(monkeypatch):
    monkeypatch.setattr(library.load() or pytest.skip("needs a C compiler"), "bf16_unit", True)
    configs = [parse_config(tiny_config(case) | {"hidden_size": 128}, case) for case in ("bert", "albert")]
    assert [fastest_precision(each, torch.device("cpu"), Group()) for each in configs] == ["bf16", "fp32"]


@pytest.mark.parametrize("start", ["new", "modern", "bert", "roberta"])
def test_classic_has_the_values_of_version_0_2(start, tmp_path):
    flags = {"new": [], "modern": ["--model", "modern-tiny"]}.get(start)
    flags = ["--init-from", publish(tmp_path, start), "--max-seq-length", 32] if flags is None else flags
    expected = {
        "objective": "mlm+nsp" if start in ("new", "bert") else "mlm",
        "learning_rate": 2e-3 if start in ("new", "modern") else 5e-4,
        "weight_init": "neighbours",
        "mask_rate": 0.15,
        "final_mask_rate": None,
        "eval_mask_rate": None,
        "global_batch_size": 32,
        "max_steps": 400,
        "warmup_steps": 40,
        "dropout": None,
        "sampled_softmax": 0,
        "optimizer": "adam",
        "beta1": 0.9,
        "beta2": 0.98,
        "epsilon": 1e-6,
        "new_tokenizer": False,
    }
    run = resolved("--config", "classic", *flags)
    assert expected.items() <= run.plan().settings.items() and not run.inputs.reasons


def test_the_first_lines_give_each_choice_and_a_resume_gives_none(shape, tmp_path, caplog):
    caplog.set_level("INFO")
    cli(*shape, "--stop-at-step", 1, "--output-dir", tmp_path)
    said = caplog.text.partition("step 1")[0]
    assert all(each in said for each in ("10 epochs: no length was given", "muon: ", "dropout 0.1: ", "40% masks"))
    caplog.clear()
    cli("--stop-at-step", 2, "--output-dir", tmp_path)
    assert "Chosen" not in caplog.text and "(10 epochs)" in caplog.text


def test_a_run_with_every_choice_open_resumes_and_repeats_exactly(shape, tmp_path):
    flags = [*shape, "--data", write_documents(tmp_path / "a.jsonl", prose(12)), "--output-dir"]
    cli(*flags, whole := tmp_path / "whole")
    for more in (["--stop-at-step", 7], []):
        cli(*flags, tmp_path / "broken", *more)
    cli("--config", whole / "config.yaml", "--output-dir", tmp_path / "again")
    assert weights(whole) == weights(tmp_path / "broken") == weights(tmp_path / "again")
    assert len(metrics(whole)) >= 40


def test_a_run_that_is_made_longer_says_that_its_masks_rise_again(shape, tmp_path, caplog):
    cli(*shape, "--max-steps", 5, "--output-dir", tmp_path)
    cli("--max-steps", 500, "--stop-at-step", 6, "--output-dir", tmp_path)
    rates = metrics(tmp_path, "mask_rate")
    assert rates[4:] == pytest.approx([0.15, 0.4], abs=0.01) and "The mask rate is redrawn" in caplog.text


def test_the_length_is_in_epochs_until_the_text_outgrows_the_model(shape, published, monkeypatch):
    for flags, epochs in ((shape, 10), (published[1], 4)):
        plan = resolved(*flags).plan()
        assert plan.first.ramp.samples(plan.max_steps) / plan.corpus.samples == pytest.approx(epochs, abs=0.02)
    monkeypatch.setattr(amount, "TOKENS_A_PARAMETER", 5)
    plan = resolved(*shape).plan()
    count = 400 * 32 + 512 * 32 + 2 * (4 * 32 * 32 + 2 * 32 * 48) + 2 * 32 * 32  # the matrices alone
    assert plan.first.ramp.samples(plan.max_steps) * 32 == pytest.approx(5 * count, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "batch"),
    [
        ("--max-tokens 1000", 4),
        ("--max-tokens 100K", 16),
        ("--max-tokens 2M", 32),
        ("--max-tokens 60M", 32),
        ("--max-tokens 10B", 512),
        ("--max-tokens 10B --max-seq-length 512", 128),
        ("--max-tokens 100T", 32768),
        ("--max-steps 100000000", 32),
        ("--max-tokens 10B --initial-batch-size 8", 32),
        ("--max-tokens 10B --config fast", 32),
        ("--max-tokens 1000 --gradient-accumulation-steps 12", 12),
    ],
)
def test_the_batch_grows_with_the_tokens(flags, batch):
    assert resolved("--vocab-size", 400, *flags.split()).values["global_batch_size"] == batch


def test_a_time_budget_counts_as_its_tokens(shape):
    short, long = (resolved(*shape, "--budget-minutes", minutes).values for minutes in (0.01, 600))
    assert (short["dropout"], short["global_batch_size"]) == (0, 32)
    assert long["dropout"] > 0 and long["global_batch_size"] > 1000 and long["budget_minutes"] == 600


@pytest.mark.parametrize(("model", "measured"), [("tiny", 30_000), ("base", 260)])
def test_a_budgets_guess_is_near_what_a_core_trains(model, measured):
    guess = (
        amount.tokens_in_budget(1, named_config(model), amount.Hardware(torch.device("cpu"), 1), Group())
        / torch.get_num_threads()
    )
    assert 0.4 < guess / (60 * measured) < 2


def test_dropout_in_a_models_own_file_is_kept(shape, tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps(SMALL_MODEL | {"hidden_dropout_prob": 0.3}))
    run = resolved(*shape, "--model", file, "--epochs", 1)
    assert run.inputs.config.hidden_dropout_prob == 0.3 and "dropout" not in run.inputs.reasons


def test_dropout_follows_how_often_the_text_is_seen(shape, tmp_path):
    assert [chosen(*shape, "--epochs", epochs)["dropout"] for epochs in (1, 4, 6)] == [0, 0, 0.1]
    texts = [write_documents(tmp_path / f"{size}.jsonl", prose(size, size)) for size in (400, 10)]
    flags = [*shape, "--data", *texts, "--epochs", 1]
    assert chosen(*flags)["dropout"] == 0 and chosen(*flags, "--data-weights", 1, 1)["dropout"] == 0.1


def test_a_saved_model_keeps_its_own_dropout_for_fine_tuning(tmp_path):
    model = publish(tmp_path / "model", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.05)
    flags = ["--init-from", model, "--max-seq-length", 32, "--max-steps", 4, "--eval-samples", 8]
    for more in (["--stop-at-step", 2], []):
        cli(*flags, *more, "--output-dir", run := tmp_path / "run")
    for folder in (run / "model", *(run / "checkpoints").iterdir()):
        config = json.loads((folder / "config.json").read_text())
        assert (config["hidden_dropout_prob"], config["attention_probs_dropout_prob"]) == (0.2, 0.05)
    plain = publish(tmp_path / "plain", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    cli(*flags, "--init-from", plain, "--output-dir", tmp_path / "without")
    assert weights(run) == weights(tmp_path / "without")


STATED = {
    "optimizer": "lamb",
    "mask_rate": 0.2,
    "final_mask_rate": 0.1,
    "eval_mask_rate": 0.25,
    "dropout": 0.3,
    "weight_init": "bert",
    "objective": "mlm+nsp",
    "global_batch_size": 7,
    "learning_rate": 1e-5,
    "beta1": 0.5,
    "epsilon": 1e-8,
    "warmup_steps": 3,
    "sampled_softmax": 0,
    "max_steps": 9,
}


@settings(max_examples=25)
@given(names=st.sets(st.sampled_from(sorted(STATED))))
def test_no_choice_replaces_what_was_given(shape, names):
    values = chosen(*shape, *(f"--{name}={STATED[name]}" for name in names))
    assert {name: values[name] for name in names} == {name: STATED[name] for name in names}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mask-rate 0.2", {"final_mask_rate": None, "eval_mask_rate": None}),
        ("--optimizer adam", {"beta1": 0.9, "beta2": 0.98, "warmup_steps": 10, "learning_rate": 2e-3}),
        ("--objective rtd", {"mask_rate": 0.15, "final_mask_rate": None}),
        ("--lr-schedule constant", {"mask_rate": 0.3, "final_mask_rate": None}),
        ("--lr-schedule wsd", {"mask_rate": 0.3, "final_mask_rate": None}),
    ],
)
def test_a_flag_takes_the_values_that_go_with_it(shape, flags, expected):
    assert expected.items() <= chosen(*shape, "--max-steps", 100, *flags.split()).items()


def test_phases_are_counted_together(shape, tmp_path):
    (file := tmp_path / "a.yaml").write_text(yaml.safe_dump({"phases": [{"epochs": 3}, {"epochs": 3}]}))
    values = chosen(*shape, "--config", file)
    assert (values["dropout"], values["mask_rate"], values["final_mask_rate"]) == (0.1, 0.3, None)


def test_what_phases_state_is_not_chosen(shape, tmp_path):
    def of(*phases):
        (file := tmp_path / "a.yaml").write_text(yaml.safe_dump({"phases": [{"epochs": 1} | each for each in phases]}))
        return resolved(*shape, "--config", file)

    assert of({"initial_batch_size": 16}, {}).plan().first.ramp.final == 32
    stated = of({"global_batch_size": 64, "mask_rate": 0.2, "learning_rate": 1e-4})
    assert stated.inputs.reasons.keys() == {"dropout", "start", "optimizer"}
    assert of({"objective": "rtd"}).plan().first.data.mask_rate == 0.15


def test_adapt_needs_its_model_only_to_begin(published, tmp_path):
    flags = ["--config", "adapt", "--output-dir", tmp_path]
    with pytest.raises(UserError, match="--config adapt needs --init-from"):
        resolved(*flags)
    cli(*flags, *published[1], "--max-steps", 2, "--stop-at-step", 1, "--eval-samples", 8)
    cli(*flags)
    assert metrics(tmp_path, "step") == [1, 2]


def test_a_trained_model_of_some_size_gets_adam_at_a_low_rate_and_keeps_its_words(published):
    short, long = (chosen(*published[1], "--max-steps", steps) for steps in (50, 5000))
    assert (short["optimizer"], short["new_tokenizer"], short["objective"]) == ("adam", False, "mlm")
    assert (short["learning_rate"], long["learning_rate"], long["mask_rate"]) == (3e-4, 6e-4, 0.3)
    assert not differing(short, chosen("--config", "adapt", *published[1], "--max-steps", 50))


def test_a_model_of_ours_goes_on_with_its_optimizer_and_vocabulary(shape, tmp_path, any_text_is_enough):
    (config := tmp_path / "wide.json").write_text(json.dumps(SMALL_MODEL | {"hidden_size": 192}))
    for model in (config, shape[1]):
        cli(*shape, "--model", model, "--max-steps", 1, "--output-dir", run := tmp_path / str(len(str(model))))
        values = chosen("--init-from", run, "--max-seq-length", 32)
        assert (values["optimizer"], values["new_tokenizer"]) == ("muon", False)


@pytest.fixture
def any_text_is_enough(monkeypatch):
    monkeypatch.setattr(vocabulary, "_LEAST_WORDS", 1000)
    monkeypatch.setattr(vocabulary, "_LEAST_TOKENS", 10_000)


def test_a_very_small_model_gets_a_vocabulary_for_text_that_its_own_splits(published, tmp_path, any_text_is_enough):
    flags = [*published[0], "--max-steps", 10, "--eval-samples", 8]
    cli(*flags, "--output-dir", tmp_path / "chosen")
    cli(*flags, "--new-tokenizer", "--cased", "--output-dir", tmp_path / "asked")
    assert weights(tmp_path / "chosen") == weights(tmp_path / "asked")
    for more in (["--stop-at-step", 3], []):
        cli(*flags, *more, "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "chosen") == weights(tmp_path / "broken")


def test_any_doubt_keeps_the_vocabulary(published, tmp_path, any_text_is_enough):
    narrow, wide = published
    known = write_documents(
        tmp_path / "known.jsonl", [f"the name of the object is {n % 10} " * 9 + "a " * n for n in range(60)]
    )
    cli("prepare", "--tokenizer", narrow[1], "--output-dir", corpus := tmp_path / "corpus")
    cases = {
        "much smaller model": wide,
        "needs a run of": [*narrow, "--max-steps", 5],
        "words of text": [*narrow, "--data", write_documents(tmp_path / "few.jsonl", prose(8))],
        "suits the text": [*narrow, "--data", known],
        "only on raw text": [*narrow, "--data", corpus],
        "on raw text": [*narrow, "--data", write_documents(tmp_path / "raw.jsonl", prose(60)), "--eval-data", corpus],
        "only a WordPiece": [*narrow, "--init-from", publish(tmp_path / "roberta", "roberta")],
        "teacher": [*narrow, "--teacher", wide[1]],
        "masked-word training": [*narrow, "--objective", "rtd"],
    }
    for why, flags in cases.items():
        run = resolved(*flags)
        assert not run.values["new_tokenizer"] and why in run.inputs.reasons["vocabulary"], why
    for flags in (["--no-new-tokenizer"], ["--extend-vocab", 20], ["--config", "fast"]):
        assert not chosen(*narrow, *flags)["new_tokenizer"]


def test_unknown_words_do_not_count_as_fitting(published, tmp_path, any_text_is_enough):
    text = write_documents(tmp_path / "a.jsonl", [f"the name of ሰላም is ውሃ {n % 10} " * 9 + "a " * n for n in range(20)])
    assert chosen(*published[0], "--data", text)["new_tokenizer"]


@pytest.mark.long
@pytest.mark.parametrize(("text", "is_new"), [("biomedical", True), ("novels/train/train-0.jsonl.bz2", False)])
def test_the_tiny_bert_changes_its_vocabulary_for_biomedical_text_and_not_for_novels(text, is_new):
    values = chosen("--init-from", hub_model(TINY_BERT), "--max-steps", 1000, "--data", shared(f"data/{text}"))
    assert values["new_tokenizer"] == is_new


def test_the_demo_shows_accumulation_a_loss_scale_and_a_warmup(tmp_path):
    said = launch("-m", "pretrain", "--device", "cpu", "--stop-at-step", 3, "--output-dir", tmp_path, ranks=2)
    first, second, third = metrics(tmp_path, "learning_rate")
    assert "accumulation 2" in said and "fp16" in said and first < second < third
    assert metrics(tmp_path, "loss_scale") == [65536] * 3


def test_ranks_choose_alike_and_as_one_process_does(published, tmp_path):
    flags = [*published[0], "--data", write_documents(tmp_path / "a.jsonl", prose(30)), "--device", "cpu"]
    launch("-m", "pretrain", *flags, "--stop-at-step", 2, "--output-dir", tmp_path / "run", ranks=2)
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert differing(chosen(*flags), stored).keys() == {"output_dir"}
