"""Real tokens a second through the whole training loop, against Hugging Face's `Trainer`.

python -m benchmarks.speed --data BOOKS --sentences SENTENCES.tsv [--cases NAME...] [--device cuda] [--plot FILE]
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.turns import Contender
from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.data import load_data
from pretrain.model import ModelConfig
from pretrain.model.cost import necessary_flops
from pretrain.model.rate import matmul_rate
from pretrain.parallel import Group

OURS, EAGER, COMPILED = "pretrain", "Trainer, eager", "Trainer, compiled"
FP16, TORCH_PRODUCTS, ONNX = "pretrain, fp16", "pretrain, torch's products", "pretrain, ONNX Runtime"
NO_COMPILER, TWO_RANKS, DDP = "pretrain, no compiler", "pretrain, 2 ranks", "Trainer, DDP on 2 ranks"
WORDS = 30522
USUAL = (OURS, TORCH_PRODUCTS, EAGER, COMPILED)


@dataclass(frozen=True)
class Case:
    model: str
    batch: int  # samples in a micro-batch of one rank
    length: int
    contenders: tuple[str, ...] = USUAL
    accumulation: int = 1
    sentences: bool = False


CASES = {
    "cpu": {
        "tiny": Case("tiny", 32, 128),
        "mini": Case("mini", 16, 128, (*USUAL, FP16, NO_COMPILER, ONNX)),
        "mini-512": Case("mini", 4, 512),
        "base": Case("base", 8, 128),
        "packed": Case("mini", 16, 128, sentences=True),
        "modern": Case("modern-mini", 16, 128),
        "memory": Case("mini", 64, 128, (OURS, EAGER, COMPILED)),
        "ranks": Case("mini", 16, 128, (OURS, TWO_RANKS, EAGER, DDP), accumulation=8),
    },
    "cuda": {
        "base": Case("base", 192, 128, (OURS, EAGER, COMPILED)),
        "base-512": Case("base", 48, 512, (OURS, EAGER, COMPILED)),
        "packed": Case("base", 48, 128, (OURS, EAGER, COMPILED), sentences=True),
        "modern": Case("modern-base", 48, 512, (OURS, EAGER, COMPILED)),
        "ranks": Case("base", 128, 128, (OURS, TWO_RANKS, EAGER, DDP), accumulation=8),
    },
}


def flags_of(case: Case, options: argparse.Namespace, scratch: Path, ranks: int) -> list[str]:
    """What ours and the peer are both given."""
    source = ["--data", options.sentences, "--text-column", "sentence", "--objective", "mlm"]
    if not case.sentences:
        source = ["--data", options.data, "--document-break", "file"] if options.data else []
        source += ["--objective", "mlm"] * case.model.startswith("modern")
    values = {
        "model": scratch / "config.json",
        "device": options.device,
        "precision": "bf16" if options.device == "cuda" else "fp32",
        "max-seq-length": case.length,
        "global-batch-size": case.batch * case.accumulation * ranks,
        "gradient-accumulation-steps": case.accumulation,
        "learning-rate": 1e-4,
        "max-steps": 10**6,
        **({"tokenizer": options.tokenizer} if options.tokenizer else {"vocab-size": WORDS}),
    }
    return [*source, *(f"--{name}={value}" for name, value in values.items())]


def start(name: str, flags: list[str], folder: Path) -> Contender:
    python, programs = sys.executable, Path(sys.executable).parent
    ours, peer = [python, "-m", "pretrain"], ["-m", "benchmarks.peer"]
    commands = {
        EAGER: [python, *peer, "eager"],
        COMPILED: [python, *peer, "compiled"],
        DDP: [
            str(programs / "torchrun"),
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            *peer,
            "eager",
        ],
        TWO_RANKS: [str(programs / "mpirun"), "-np", "2", *ours],
    }
    extra = {FP16: ["--precision=fp16"], ONNX: ["--engine=onnxruntime"]}.get(name, [])
    env = {TORCH_PRODUCTS: {"PRETRAIN_KERNELS": "torch-products"}, NO_COMPILER: {"PRETRAIN_KERNELS": "0"}}.get(name, {})
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return Contender([*commands.get(name, ours), *flags, *extra, f"--output-dir={folder}"], env, folder)


def best_matmul_rate(device: torch.device) -> float:
    """The fastest of every matrix product within reach: ours, torch's and, on a CPU, oneDNN's."""
    rates = [matmul_rate(device, torch.bfloat16, repeats=10)]
    if device.type == "cpu":
        a = torch.rand(1536, 1536)
        products = [lambda: a @ a]
        if torch.backends.mkldnn.is_available():
            products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], ""))
        for product in products * 3:
            started = time.perf_counter()
            product()
            rates.append(2 * len(a) ** 3 / (time.perf_counter() - started))
    return max(rates)


def gpu_memory_freed_by(end: Callable[[], None]) -> int:
    before = torch.cuda.mem_get_info()[0]
    end()
    time.sleep(1)  # the driver clears up after the process has gone
    return torch.cuda.mem_get_info()[0] - before


def measure(case: Case, options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    config, device = ModelConfig.named(case.model), torch.device(options.device)
    config = config.model_copy(update={"vocab_size": WORDS})
    (scratch / "config.json").write_text(config.with_tokens(0, 2, 3).model_dump_json(exclude_none=True))
    data = load_data(parse(Settings, flags_of(case, options, scratch, 1)), Group())
    cores = os.cpu_count() if device.type == "cpu" else torch.cuda.device_count()
    absent = {*options.without, *([TWO_RANKS, DDP] * (cores < 2))}
    absent |= set() if importlib.util.find_spec("onnxruntime") else {ONNX}
    ranks = {name: 2 if name in (TWO_RANKS, DDP) else 1 for name in case.contenders if name not in absent}

    contenders, memory, turns, peak = {}, {}, {name: [] for name in ranks}, 0.0
    with contextlib.ExitStack() as stack:
        for number, name in enumerate(ranks):
            contenders[name] = start(name, flags_of(case, options, scratch, ranks[name]), scratch / f"run-{number}")
            stack.callback(contenders[name].end)
        for name, contender in contenders.items():  # warm up
            contender.take_turn(0, 4 if name == COMPILED else 2 if case.accumulation == 1 else 1)
        for _ in range(options.rounds):
            peak = max(peak, best_matmul_rate(device))
            for name, contender in contenders.items():
                turns[name].append(contender.take_turn(options.seconds))
        for name, contender in contenders.items():
            memory[name] = gpu_memory_freed_by(contender.end) if device.type == "cuda" else contender.peak_memory()

    results = {}
    for name, count in ranks.items():
        speeds, rates = [], []
        for steps, seconds in turns[name]:
            batches = [data.batches(step, case.batch * case.accumulation * count, 0, 1, 1)[0] for step in steps]
            speeds.append(sum(batch.tokens for batch in batches) / seconds)
            rates.append(sum(necessary_flops(config, batch) for batch in batches) / seconds / count)
        results[name] = {
            "tokens_per_second": statistics.median(speeds),
            "spread": (max(speeds) - min(speeds)) / statistics.median(speeds),
            "of_limit": statistics.median(rates) / peak,
            "matmul_gflops": peak / 1e9,
            "memory_mb": memory[name] / 2**20,
        }
    peer = max(results[name]["tokens_per_second"] for name in (EAGER, COMPILED) if name in results)
    return {name: result | {"speed_up": result["tokens_per_second"] / peer} for name, result in results.items()}


def plot(results: dict[str, Any], cases: dict[str, Case], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in results if name not in ("memory", "ranks")]
    figure = Figure(figsize=(8, 0.7 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    colours = {OURS: "#1f5fa8", COMPILED: "#777777", EAGER: "#c4c4c4"}
    for place, (contender, colour) in enumerate(colours.items()):
        rows = [(row, results[name][contender]) for row, name in enumerate(names) if contender in results[name]]
        heights, shares = [row + 0.26 * (place - 1) for row, _ in rows], [100 * each["of_limit"] for _, each in rows]
        bars = axes.barh(heights, shares, 0.25, color=colour, label=contender)
        axes.bar_label(bars, [f"{each['speed_up']:.1f}x" for _, each in rows], padding=3, fontsize=8)
    shapes = (cases[name] for name in names)
    axes.set_yticks(
        range(len(names)), [f"{c.model}, {c.batch} x {c.length}{', sentences' * c.sentences}" for c in shapes]
    )
    axes.set(
        xlim=(0, 100), ylim=(len(names) - 0.5, -0.5), xlabel="% of the limit; labels compare with the faster Trainer"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder of long texts, one document a file; default: the built-in text")
    parser.add_argument("--sentences", help="a table with a column `sentence`, for the packed case")
    parser.add_argument("--tokenizer", help="default: train one on the text; the model has 30,522 words either way")
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", help="default: all")
    parser.add_argument("--without", nargs="+", default=[], help="contenders to leave out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="the shortest turn")
    parser.add_argument("--json", type=Path, help="add the figures to this file")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    torch.set_num_threads(1)
    cases = CASES[options.device]
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    print(f"{'case':9}{'contender':28}  tokens/s  spread  speed-up  of limit  GFLOP/s  peak MB")
    for name in options.cases or [name for name, case in cases.items() if options.sentences or not case.sentences]:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = measure(cases[name], options, Path(scratch))
        for contender, r in results[name].items():
            speed = f"{r['tokens_per_second']:10,.0f}{r['spread']:8.0%}{r['speed_up']:9.2f}x{r['of_limit']:10.0%}"
            print(f"{name:9}{contender:28}{speed}{r['matmul_gflops']:9.0f}{r['memory_mb']:9,.0f}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    if options.plot:
        plot(results, cases, options.plot)


if __name__ == "__main__":
    main()
