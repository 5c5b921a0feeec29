"""`check --gpu`, against the steps that were timed on an H100 and against published runs."""

import json

import pytest
import torch

import pretrain
from pretrain.commands.check.formula import Formula
from pretrain.commands.check.gpus import GPUS
from pretrain.config.settings import ComputeSettings
from pretrain.errors import UserError
from pretrain.model.families.table import parse_config
from pretrain.model.flops import attention_flops, necessary_flops
from pretrain.model.memory import full_sequences
from pretrain.optim.orthogonal import newton_schulz, newton_schulz_flops
from tests.data.corpora import SAMPLES
from tests.helpers import cli, job_of


@pytest.fixture
def estimate(tmp_path):
    return lambda **settings: pretrain.check(**{"gpu": "h100", "output_dir": tmp_path / "run"} | settings)


@pytest.mark.parametrize(
    ("model", "samples", "length", "milliseconds"),
    [("base", 192, 128, 192 * 128 / 651), ("base", 32, 128, 11.6), ("modern-base", 48, 512, 55.7)],
)
def test_the_steps_that_were_timed_on_an_h100(model, samples, length, milliseconds, estimate):
    result = estimate(config="classic", model=model, global_batch_size=samples, max_seq_length=length, precision="bf16")
    assert result.tokens_per_second == pytest.approx(1000 * samples * length / milliseconds, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "hours"),
    [
        ({"config": "modernbert-base"}, 194.2 + 39.9 + 11.5),
        ({"config": "modernbert-base", "model": "modern-large"}, 425.3 + 80.7 + 21.7),
        ({"config": "mosaic-base", "max_seq_length": 512, "gpu": "a100"}, 30),
    ],
)
def test_published_runs(settings, hours, estimate):
    assert 1 / 1.5 < estimate(gpus=8, **settings).seconds / 3600 / hours < 1.5


def test_muon_is_counted_when_the_vocabulary_is_as_large_as_the_width(estimate):
    run = {"model": "small", "vocab_size": 512, "max_steps": 100}
    assert estimate(**run).tokens_per_second < estimate(**run, optimizer="adam").tokens_per_second


def test_it_says_that_it_is_an_estimate_and_writes_no_run(estimate, tmp_path, capsys):
    result = estimate(
        gpu="NVIDIA H100", gpus=8, price_per_hour=2.5, model="base", data=SAMPLES / "prose.txt", epochs=30_000
    )
    text = capsys.readouterr().out
    for label in ("Estimate", "Plan", "Memory", "Speed", "Text", "Time", "Cost", "Size", "Assumes"):
        assert f"\n{label} " in f"\n{text}"
    assert result.cost == pytest.approx(8 * 2.5 * result.seconds / 3600) and f"{result.cost:,.2f}" in text
    assert result.passes == pytest.approx(30_000, rel=0.01) and result.is_estimate and not list(tmp_path.iterdir())


def test_a_larger_budget_suits_a_larger_model(estimate):
    results = [estimate(gpus=8, model="base", budget_minutes=minutes) for minutes in (15, 180, 3000)]
    assert [each.suited_model for each in results] == ["mini", "base", "large"]
    assert [each.seconds for each in results] == pytest.approx([900, 10_800, 180_000], rel=0.01)


def test_more_gpus_are_faster_and_cost_more(estimate):
    flags = {"model": "base", "max_tokens": "20B", "global_batch_size": 2048, "price_per_hour": 1}
    one, node, nodes = (estimate(gpus=count, **flags) for count in (1, 8, 64))
    assert one.seconds > 6 * node.seconds > 12 * nodes.seconds and one.cost < node.cost < nodes.cost


def test_a_micro_batch_that_does_not_fit_is_refused(estimate):
    flags = {"gpu": "l4", "model": "large", "global_batch_size": 512, "max_seq_length": 512}
    with pytest.raises(UserError, match="does not fit"):
        estimate(micro_batch_size=64, **flags)
    assert estimate(micro_batch_size=64, activation_checkpointing=True, **flags).memory < 22 * 2**30
    assert estimate(**flags).micro_batch_size < 64


def test_a_stopped_run_is_estimated_from_its_step(small, tmp_path, estimate):
    cli(*small, "--max-steps=1000", "--stop-at-step=2", "--output-dir", tmp_path / "run")
    assert estimate().steps == 998


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", "h1000"], "choose among"),
        (["--gpus", 8], "name the GPU"),
        (["--gpu", "h100", "--gpus", 0], "--gpus 0"),
        (["--gpu", "h100", "--epochs", 3], "--epochs counts passes"),
        (["--gpu", "h100", "--budget-minutes", 0.5], "leaves no time"),
        (["--gpu", "h100", "--objective", "rtd"], "masked words"),
    ],
)
def test_what_cannot_be_estimated_is_refused(flags, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        cli("check", *flags, "--output-dir", tmp_path)


def test_the_arithmetic_is_what_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        newton_schulz(torch.ones(1, 48, 16))
    assert counter.get_total_flops() == newton_schulz_flops(48, 16)
    config = parse_config(
        {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 1, "intermediate_size": 64}
    )
    long, short = (full_sequences(count, 64 // count, 64) for count in (1, 2))
    beyond = necessary_flops(config, long) - necessary_flops(config, short)
    assert attention_flops(config, long) == 2 * beyond == 3 * 3 * 2 * 2 * 64**3


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_layer_keeps_the_bytes_that_the_formula_counts(family, tmp_path, monkeypatch):
    from pretrain.model import memory

    seen, with_gradients = [], memory.with_gradients
    monkeypatch.setattr(
        memory, "with_gradients", lambda kept, config: seen.append(kept) or with_gradients(kept, config)
    )
    for layers in (2, 3):
        shape = {"hidden_size": 64, "num_hidden_layers": layers, "num_attention_heads": 1, "intermediate_size": 128}
        (tmp_path / "config.json").write_text(json.dumps(shape | {"model_type": family}))
        flags = [
            "--model",
            tmp_path / "config.json",
            "--data",
            SAMPLES / "prose.txt",
            "--max-seq-length=16",
            "--dropout=0",
        ]
        job = job_of(*flags, "--weight-init=bert", "--max-steps=1", "--device=cuda", "--output-dir", tmp_path / "run")
    counted = Formula(job.model.config, ComputeSettings(), GPUS["h100"], 1).layer_bytes
    assert seen[1] - seen[0] == pytest.approx(counted, rel=0.02)
