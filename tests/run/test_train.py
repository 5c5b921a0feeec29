"""Whole runs, from text to a model that stock `transformers` uses."""

import json
import subprocess
import sys

import pytest
import transformers

from pretrain.errors import UserError
from tests.helpers import HAS_GPU, QUICK_LEARNER, ROOT, SLOW_IF_SIMULATED, SMALL_MODEL, cli, launch, metrics, shared
from tests.run.test_resume import board

EXACT = ["--dropout", 0, "--precision", "fp32", "--max-steps", 20, "--learning-rate", 0.01]
COLUMNS = {
    "step",
    "loss",
    "mlm_loss",
    "nsp_loss",
    "loss_scale",
    "learning_rate",
    "grad_norm",
    "skipped",
    "tokens",
    "max_rank_tokens",
    "mask_rate",
    "seconds",
}

# Several runs in one start of the ranks, since starting is most of the cost.
SEVERAL_RUNS = """
import json, sys
from pretrain.cli import dispatch
from pretrain.parallel import connect
for flags in json.loads(sys.argv[1]):
    assert dispatch(flags, connect()) == 0
"""


def assert_learned_and_loads(run, margin):
    rows = metrics(run)
    assert all(row.keys() >= COLUMNS for row in rows)
    assert rows[-1]["eval_mlm_loss"] < rows[-1]["unigram_loss"] - margin
    for name in ("loss", "loss_scale"):
        assert board(run, f"train/{name}") == {
            "steps": metrics(run, "step"),
            "values": pytest.approx(metrics(run, name)),
        }
    _, report = transformers.AutoModelForPreTraining.from_pretrained(run / "model", output_loading_info=True)
    assert not any(report.values())
    guesses = transformers.pipeline("fill-mask", model=str(run / "model"))("This is one of [MASK] best ways.")
    assert "the" in [guess["token_str"] for guess in guesses]
    assert len({path.stat().st_mode for path in (run / "model").iterdir()}) == 1


@pytest.mark.long
def test_the_built_in_text_is_learned(tmp_path):
    output = launch("-m", "pretrain", "--max-steps", 120, ranks=2, cwd=tmp_path)
    assert_learned_and_loads(tmp_path / "pretrain-run", 0.2)
    assert output.count("tensorboard --logdir") == 1 and "ETA" in output


@pytest.mark.long
def test_the_bare_command_on_8_ranks(tmp_path):
    launch("-m", "pretrain", ranks=8, cwd=tmp_path)
    assert_learned_and_loads(tmp_path / "pretrain-run", 0.6)


@pytest.mark.long
@pytest.mark.parametrize(("name", "flags"), [("gutenberg", ["--document-break", "file"]), ("wikitext-2", [])])
def test_real_corpora_are_learned(tmp_path, name, flags):
    flags = ["--data", shared(f"data/{name}"), *flags, "--max-steps", 400]
    launch("-m", "pretrain", *flags, "--output-dir", tmp_path, ranks=2)
    assert_learned_and_loads(tmp_path, 0.6)


@pytest.fixture(scope="module")
def alone(small, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    cli(*small, *EXACT, "--output-dir", run)
    return run


@pytest.mark.parametrize("ranks", [1, 3, *(pytest.param(count, marks=pytest.mark.long) for count in (2, 8))])
def test_ranks_accumulation_and_allreduce_mode_do_not_change_the_losses(small, alone, tmp_path, ranks):
    """The batch of 10 does not divide evenly, and leaves many micro-batches empty."""
    runs = {
        tmp_path / f"{accumulation}{mode}": ["--gradient-accumulation-steps", accumulation, mode]
        for accumulation in (1, 8)
        for mode in ("--allreduce-post-accumulation", "--no-allreduce-post-accumulation")
    }
    commands = [[*map(str, [*small, *EXACT, *flags, "--output-dir", run])] for run, flags in runs.items()]
    launch("-c", SEVERAL_RUNS, json.dumps(commands), ranks=ranks)
    for run in runs:
        assert metrics(run, "loss") == pytest.approx(metrics(alone, "loss"), abs=1e-4)
        assert metrics(run, "tokens") == metrics(alone, "tokens")
        assert metrics(run)[-1]["eval_mlm_loss"] == pytest.approx(metrics(alone)[-1]["eval_mlm_loss"], abs=1e-4)


def test_a_machine_with_no_compiler_trains_the_same(small, alone, tmp_path):
    output = launch("-m", "pretrain", *small, *EXACT, "--output-dir", tmp_path, env={"CC": "no-such-compiler"})
    assert output.count("no working C compiler") == 1
    assert metrics(tmp_path, "loss") == pytest.approx(metrics(alone, "loss"), abs=1e-4)


def test_training_imports_neither_transformers_nor_datasets(small, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pretrain",
        *small,
        "--max-steps",
        "1",
        "--output-dir",
        tmp_path,
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "torch" in imported and not imported & {"transformers", "datasets", "torch._dynamo"}


@pytest.mark.parametrize(
    "flags", [["--precision", "bf16", "--objective", "mlm"], ["--optimizer", "lamb", "--activation-checkpointing"]]
)
def test_other_ways_to_train_lower_the_loss(small, tmp_path, flags):
    cli(
        *small,
        *flags,
        "--epochs",
        0.15,
        "--learning-rate",
        0.02,
        "--weight-init=bert",
        "--output-dir",
        tmp_path,
    )
    losses = metrics(tmp_path, "mlm_loss")
    assert sum(losses[-10:]) / 10 < sum(losses[:5]) / 5 - 0.05


def test_endless_overflow_fails_the_run_and_says_why(small, tmp_path):
    with pytest.raises(UserError, match="updates in a row were skipped"):
        cli(*small, "--learning-rate", 1e6, "--warmup-steps", 0, "--output-dir", tmp_path)
    status = json.loads((tmp_path / "status.json").read_text())
    assert status["state"] == "failed" and "learning rate" in status["reason"]
    assert metrics(tmp_path)[-1]["grad_norm"] is None and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model_type": "gpt2"}, "is a gpt2 model"),
        ({"hidden_act": "unheard-of"}, "unheard-of"),
        ({"num_attention_heads": 5}, "multiple of num_attention_heads"),
        ({"max_position_embeddings": 16}, "--max-seq-length 32 is beyond the model's 16 positions"),
        ({"vocab_size": 100}, "tokenizer has 400 tokens, but the model's vocab_size is 100"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(small, tmp_path, values, cause):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODEL | values))
    with pytest.raises(UserError, match=cause):
        cli(*small, "--model", tmp_path / "config.json", "--output-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@SLOW_IF_SIMULATED
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_on_a_gpu_a_run_learns_and_resumes_exactly(gpu_run, tmp_path, precision):
    flags = ["-m", "pretrain", *gpu_run, *QUICK_LEARNER, "--precision", precision, "--deterministic"]
    launch(*flags, "--output-dir", tmp_path / "whole")
    assert_learned_and_loads(tmp_path / "whole", 0.6 if HAS_GPU else 0.1)
    for extra in (["--stop-at-step", 33], []):
        launch(*flags, "--output-dir", tmp_path / "broken", *extra)
    assert metrics(tmp_path / "broken", "loss") == metrics(tmp_path / "whole", "loss")
