"""What many tests share."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pretrain.data.batch import Batch
from pretrain.engines.autograd import AutogradEngine
from pretrain.model import choose_ops
from pretrain.objectives.mlm import MaskedLM
from pretrain.trainer.precision import DTYPES
from tests.gpu.simulated import VARIABLE, simulated_gpu

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
BIN = Path(sys.executable).parent
HAS_GPU = torch.cuda.is_available() and VARIABLE not in os.environ  # a real one
SLOW_IF_SIMULATED = pytest.mark.long  # `make test-gpu` selects by the `gpu` mark alone
QUICK_LEARNER = [] if HAS_GPU else ["--config=fast", "--learning-rate=0.01", "--max-steps=60"]  # with `gpu_run`
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL_MODEL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def any_gpu():
    """A context in which there is a CUDA device. It yields the simulated one, or None for a real one."""
    if HAS_GPU:
        return contextlib.nullcontext()
    pytest.importorskip("triton")
    return simulated_gpu()


def shared(name):
    """A path under ../shared, or a skip."""
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name


def hub_model(name):
    """The name of a hub model that can be fetched, or a skip."""
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"needs the hub model {name}: {type(error).__name__}")
    return name


def python_command(ranks, launcher="mpich"):
    """The words that start `ranks` Python processes."""
    if ranks == 1:
        return [sys.executable]
    if launcher == "torchrun":
        return [
            BIN / "torchrun",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
            "--no-python",
            sys.executable,
        ]
    if launcher == "openmpi":
        if not Path("/usr/bin/mpirun.openmpi").exists():
            pytest.skip("needs Debian's openmpi-bin")
        return ["/usr/bin/mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", ranks, sys.executable]
    return [BIN / "mpirun", "-np", ranks, sys.executable]


def start(command, env=None, **options):
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([str(word) for word in command], env=environment, text=True, **{**pipes, **options})


def finish(process, code=0, timeout=400):
    """The output of a process, which must end with `code`; None asks for any failure."""
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(f"hung:\n{process.communicate(timeout=60)[0]}")
    assert process.returncode != 0 if code is None else process.returncode == code, f"{process.returncode}\n{output}"
    return output


def launch(*arguments, ranks=1, launcher="mpich", code=0, env=None, **options):
    """Run `python ARGUMENTS` on real ranks, and return what they print."""
    simulation = ["-m", "tests.gpu.simulated"] * (VARIABLE in os.environ)
    return finish(start([*python_command(ranks, launcher), *simulation, *arguments], env, **options), code)


def cli(*arguments):
    """`python -m pretrain ARGUMENTS` in this process, which is far quicker. Bad input raises UserError."""
    from pretrain.cli import dispatch
    from pretrain.parallel import Group

    return dispatch([str(word) for word in arguments], Group())


def request(*flags):
    from pretrain.cli.flags import Usage, given_flags
    from pretrain.config.request import Request
    from pretrain.config.settings import Settings

    return Request.of(*given_flags(Settings, [str(word) for word in flags], Usage()))


def job_of(*flags):
    """A new run that is ready to step."""
    from pretrain.parallel import Group
    from pretrain.run.setup import build_job

    return build_job(request(*flags), Group())


def metrics(run, name=None):
    """A run's rows, or one column of them."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return rows if name is None else [row[name] for row in rows]


def weights(run):
    """The bytes of a run's finished model."""
    return (run / "model" / "model.safetensors").read_bytes()


def masked_lm_engine(model, precision, ops=None):
    ops = ops or choose_ops(model.config, model.decoder[0].device, DTYPES[precision])
    return AutogradEngine(MaskedLM(model, ops, precision))


def weigh(batches, group):
    return MaskedLM.weigh(MaskedLM.__new__(MaskedLM), batches, group)[0]


def random_batch(lengths, vocab_size, seed=0, pairs=True, rate=0.2):
    rng = np.random.default_rng(seed)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    positions = np.concatenate([np.arange(length) for length in lengths])
    types = np.concatenate([np.arange(length) >= length // 2 for length in lengths]) * int(pairs)
    targets = np.flatnonzero((rng.random(len(positions)) < rate) & (positions > 0))
    ids, labels = (rng.integers(5, vocab_size, len(x)) for x in (positions, targets))
    return Batch(ids, types, positions, offsets, targets, labels, rng.integers(0, 2, len(lengths) * pairs))


def padded(batch, pad_id=0, device="cpu"):
    """A batch as stock `transformers` takes it."""
    labels = np.full(batch.tokens, -100)
    labels[batch.targets] = batch.labels

    def pad(values, filler):
        rows = torch.tensor(values).split(np.diff(batch.offsets).tolist())
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler).to(device)

    arguments = {
        "input_ids": pad(batch.input_ids, pad_id),
        "token_type_ids": pad(batch.token_type_ids, 0),
        "attention_mask": pad(np.ones(batch.tokens, np.int64), 0),
        "labels": pad(labels, -100),
    }
    if len(batch.pair_labels):
        arguments["next_sentence_label"] = torch.tensor(batch.pair_labels, device=device)
    return arguments
