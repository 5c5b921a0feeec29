"""Real tokens a second through the whole training loop, against Hugging Face's `Trainer`.

python -m benchmarks.speed --data BOOKS --sentences SENTENCES.tsv [--cases NAME...] [--device cuda] [--plot FILE]

To repeat one case, name it in --cases and give the same --json file: the other cases' figures stay in it.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.turns import Contender
from pretrain import kernels
from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.data import Batch, load_data
from pretrain.model import named_config
from pretrain.model.flops import necessary_flops
from pretrain.model.ops.matmul_rate import matmul_rate
from pretrain.objectives.sampled_softmax import Candidates
from pretrain.parallel import Group
from pretrain.run.micro_batches import tokens_on_cpu

OURS, EAGER, COMPILED = "pretrain", "Trainer, eager", "Trainer, compiled"
SPARSE, FLEX, DDP = "expert", "expert, FlexAttention", "Trainer, DDP on 2 ranks"
FP16, FP8, ONNX = "pretrain, fp16", "pretrain, fp8", "pretrain, ONNX Runtime"
TORCH_PRODUCTS, NO_COMPILER, TWO_RANKS = "pretrain, torch's products", "pretrain, no compiler", "pretrain, 2 ranks"
TWO_THREADS, EARLIER = "pretrain, 2 threads", "pretrain, earlier"
RANKS_OF_OURS = {OURS: 1, TWO_RANKS: 2, "pretrain, 4 ranks": 4, "pretrain, 8 ranks": 8}
PEER_MODES = {EAGER: "eager", COMPILED: "compiled", SPARSE: "sparse", FLEX: "flex", DDP: "eager"}
OUR_FLAGS = {FP16: ["--precision=fp16"], FP8: ["--precision=fp8"], ONNX: ["--engine=onnxruntime"]}
OUR_KERNELS = {TORCH_PRODUCTS: "torch-products", NO_COMPILER: "0"}
CONTENDERS = [*RANKS_OF_OURS, TWO_THREADS, *OUR_FLAGS, *OUR_KERNELS, *PEER_MODES]
WORDS = 30522
WITHOUT_AVX512 = {
    "CC": "cc -mno-avx512f",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "PRETRAIN_KERNELS": "no-bf16-unit",
}
WIDEST_SPREAD = 0.15
USUAL = (OURS, EAGER, SPARSE)  # compiling takes most of the benchmark's time, so only some cases have COMPILED too


@dataclass(frozen=True)
class Case:
    model: str
    batch: int  # samples in a micro-batch of one rank
    length: int
    contenders: tuple[str, ...] = USUAL
    accumulation: int = 1
    sentences: bool = False
    words: int = WORDS
    flags: tuple[str, ...] = ()  # for ours and the peers alike
    bf16: bool = False  # on a CPU; GPUs always use it
    defaults: bool = False  # ours chooses its recipe and precision, and `batch` is shared by the ranks

    def samples(self, ranks: int) -> int:
        return self.batch if self.defaults else self.batch * self.accumulation * ranks

    @property
    def in_bf16(self) -> bool:
        return self.bf16 or (self.defaults and kernels.load().bf16_unit)


_AS_PUBLISHED = {"words": 50368, "flags": ("--mask-rate=0.3",)}  # ModernBERT's
_ON_CORES = (OURS, TWO_THREADS, TWO_RANKS, EAGER)
CASES = {
    "cpu": {
        "tiny-default": Case("tiny", 32, 128, _ON_CORES, defaults=True),
        "mini-default": Case("mini", 32, 128, _ON_CORES, defaults=True),
        "modern-default": Case("modern-mini", 32, 128, _ON_CORES, defaults=True),
        "base-default": Case("base", 32, 128, (OURS, TWO_THREADS, EAGER), defaults=True),  # each takes 4 GB or more
        "tiny": Case("tiny", 32, 128, (*USUAL, COMPILED)),
        "fast": Case("tiny", 32, 128, flags=("--config=fast",)),  # the peers keep AdamW, which costs less than Muon
        "mini": Case("mini", 16, 128, (*USUAL, FP16, NO_COMPILER, ONNX)),
        "mini-512": Case("mini", 4, 512),
        "base": Case("base", 8, 128),
        "packed": Case("mini", 16, 128, sentences=True),
        "modern": Case("modern-mini", 16, 128, (*USUAL, COMPILED)),
        "memory": Case("mini", 64, 128, (OURS, EAGER)),
        "ranks": Case("mini", 16, 128, (OURS, TWO_RANKS, EAGER, DDP), accumulation=2),
        "mini-bf16": Case("mini", 16, 128, bf16=True),
        "base-bf16": Case("base", 8, 128, bf16=True),
    },
    "cuda": {
        "base": Case("base", 192, 128, (*USUAL, COMPILED)),
        "base-512": Case("base", 48, 512, (OURS, COMPILED, SPARSE)),
        "large-512": Case("large", 32, 512, (OURS, COMPILED, SPARSE)),
        "packed": Case("base", 48, 128, (*USUAL, COMPILED), sentences=True),
        "modern": Case("modern-base", 48, 512, (OURS, COMPILED, SPARSE)),
        "modern-1024": Case("modern-base", 24, 1024, (OURS, SPARSE, FLEX), **_AS_PUBLISHED),
        "modern-8192": Case("modern-base", 3, 8192, (OURS, SPARSE, FLEX), **_AS_PUBLISHED),
        "ranks": Case("base", 128, 128, (OURS, TWO_RANKS, EAGER, DDP), accumulation=8),
        "scaling": Case("base", 192, 128, tuple(RANKS_OF_OURS)),
    },
}


def flags_of(case: Case, options: argparse.Namespace, scratch: Path, ranks: int, name: str = EAGER) -> list[str]:
    """Ours and the peer are given `classic`, the recipe that the peers have too. Where ours has its defaults, the
    others get the same masks and precision, and no dropout either."""
    source = ["--data", options.sentences, "--text-column", "sentence", "--objective", "mlm"]
    if not case.sentences:
        source = ["--data", options.data, "--document-break", "file"] if options.data else []
        source += ["--objective", "mlm"] * (case.defaults or not named_config(case.model).takes_pairs)
    values = {
        "model": scratch / "config.json",
        "device": options.device,
        "precision": "bf16" if options.device == "cuda" or case.in_bf16 else "fp32",
        "max-seq-length": case.length,
        "global-batch-size": case.samples(ranks),
        **({"dropout": 0} if case.defaults else {"gradient-accumulation-steps": case.accumulation}),
        "learning-rate": 1e-4,
        "max-steps": 10**6,
        **({"tokenizer": options.tokenizer} if options.tokenizer else {"vocab-size": WORDS}),
    }
    recipe = ["--config=fast-2" if case.defaults else "--config=classic"]
    if name == EARLIER and not case.defaults:  # the releases that lack this recipe have it as their defaults
        recipe = [f"--config={Path(kernels.__file__).parents[1] / 'config/recipes/classic.yaml'}"]
    if case.defaults and name not in (*PEER_MODES, EARLIER):
        recipe = []
        del values["precision"]
    return [*recipe, *source, *case.flags, *(f"--{flag}={value}" for flag, value in values.items())]


def start(name: str, flags: list[str], folder: Path, options: argparse.Namespace) -> Contender:
    launcher, programs = [sys.executable], Path(sys.executable).parent
    if name == DDP:
        launcher = [str(programs / "torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    elif RANKS_OF_OURS.get(name, 1) > 1:
        launcher = [str(programs / "mpirun"), "-np", str(RANKS_OF_OURS[name]), sys.executable]
    program = ["-m", "benchmarks.peer", PEER_MODES[name]] if name in PEER_MODES else ["-m", "pretrain"]
    env = {"OMP_NUM_THREADS": "2" if name == TWO_THREADS else "1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"PYTHONPATH": str(options.earlier), "PYTHONSAFEPATH": "1"} if name == EARLIER else {}
    env |= {"PRETRAIN_KERNELS": OUR_KERNELS[name]} if name in OUR_KERNELS else {}
    command = [*launcher, *program, *flags, *OUR_FLAGS.get(name, []), f"--output-dir={folder}"]
    return Contender(command, env, folder, options.cpu_time)


def best_matmul_rate(device: torch.device, bf16: bool, cpu_time: bool) -> float:
    """The fastest of every matrix product within reach: ours, torch's and, on a CPU, oneDNN's."""
    dtype = torch.bfloat16 if bf16 or device.type == "cuda" else torch.float32
    rates, clock = [matmul_rate(device, dtype, repeats=10)], time.process_time if cpu_time else time.perf_counter
    if device.type == "cpu":
        a = torch.rand(1536, 1536).to(dtype)
        products = [lambda: a @ a]
        if torch.backends.mkldnn.is_available():
            products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], ""))
        for product in products * 2:
            started = clock()
            product()
            rates.append(2 * len(a) ** 3 / (clock() - started))
    return max(rates)


def gpu_memory_freed_by(end: Callable[[], None]) -> int:
    before = torch.cuda.mem_get_info()[0]
    end()
    time.sleep(1)  # the driver clears up after the process has gone
    return torch.cuda.mem_get_info()[0] - before


def warm_up(name: str, contender: Contender, case: Case) -> bool:
    """A peer that fails, as for lack of memory, is reported and left out. Ours must not fail."""
    recompiles = case.sentences and PEER_MODES.get(name, "eager") != "eager"  # for rows of another length
    try:
        contender.take_turn(0, 4 if recompiles else 2 if case.accumulation == 1 else 1)
    except RuntimeError as error:
        if name not in PEER_MODES:
            raise
        print(f"{name} is left out, since {error}", file=sys.stderr, flush=True)
        return False
    return True


def _after_passes(row: dict[str, float]) -> float:
    """The share of a step that is the exchange, the gradient's norm and the optimizer."""
    return 1 - (row["data_seconds"] + row["max_rank_compute_seconds"]) / row["seconds"]


def measure(case: Case, options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    config, device = named_config(case.model), torch.device(options.device)
    config = config.model_copy(update={"vocab_size": case.words})
    (scratch / "config.json").write_text(json.dumps(config.with_tokens(0, 2, 3).stock_values()))
    data = load_data(parse(Settings, flags_of(case, options, scratch, 1)), Group())
    cores = os.cpu_count() if device.type == "cpu" else torch.cuda.device_count()
    absent = {*options.without, *([] if importlib.util.find_spec("onnxruntime") else [ONNX])}
    ranks = {name: (RANKS_OF_OURS | {DDP: 2}).get(name, 1) for name in case.contenders if name not in absent}
    ranks = {name: count for name, count in ranks.items() if max(count, 2 * (name == TWO_THREADS)) <= cores}

    def flops(batch: Batch, name: str) -> float:
        words = case.words
        if case.defaults and name not in PEER_MODES:  # a sampled softmax
            words = Candidates(data.token_counts, words, 512).expected(len(batch.labels))
        return necessary_flops(config.model_copy(update={"vocab_size": words}), batch)

    def rounds(contenders: dict[str, Contender]) -> dict[str, dict[str, float]]:
        """A round measures the limit, and then gives each contender a turn."""
        limits, turns = [], {name: [] for name in contenders}
        for _ in range(options.rounds if contenders else 0):
            limits.append(best_matmul_rate(device, case.in_bf16, options.cpu_time))
            for name, contender in contenders.items():
                turns[name].append(contender.take_turn(options.seconds))
        results = {}
        for name in contenders:
            speeds, shares, used = [], [], 2 if name == TWO_THREADS else ranks[name]
            parts = max(ranks[name], case.batch * case.length // tokens_on_cpu(config)) if case.defaults else 1
            for (steps, seconds), limit in zip(turns[name], limits, strict=True):
                batches = [
                    each for step in steps for each in data.batches(step, case.samples(ranks[name]), 0, 1, parts)
                ]
                speeds.append(sum(batch.tokens for batch in batches) / seconds)
                shares.append(sum(flops(batch, name) for batch in batches) / seconds / used / limit)
            results[name] = {
                "tokens_per_second": statistics.median(speeds),
                "spread": (max(speeds) - min(speeds)) / statistics.median(speeds),
                "of_limit": statistics.median(shares),
                "matmul_gflops": statistics.median(limits) / 1e9,
            }
            if name not in PEER_MODES:
                rows = contenders[name].rows(0, contenders[name].last_step()[0])
                # A turn's first step can include the time for which the program was frozen.
                timed = [rows[n] for steps, seconds in turns[name] for n in steps if rows[n]["seconds"] < seconds + 0.1]
                if timed:
                    results[name]["update"] = statistics.median(map(_after_passes, timed))
        return results

    contenders = {}
    with ThreadPoolExecutor(max(1, len(ranks))) as threads, contextlib.ExitStack() as stack:
        for number, name in enumerate(ranks):
            flags = flags_of(case, options, scratch, ranks[name], name)
            contenders[name] = start(name, flags, scratch / f"run-{number}", options)
            stack.callback(contenders[name].end)
        ready = list(threads.map(lambda each: warm_up(*each, case), contenders.items()))
        contenders = dict(itertools.compress(contenders.items(), ready))
        results = rounds(contenders)
        if any(result["spread"] > WIDEST_SPREAD for result in results.values()):
            results = rounds(contenders)
        for name, contender in contenders.items():
            memory = gpu_memory_freed_by(contender.end) if device.type == "cuda" else contender.peak_memory()
            results[name]["memory_mb"] = memory / 2**20
    return results


def compare(case: Case, options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    """`speed_up` is against the faster stock `Trainer`, and `over_expert` against the faster expert, where those ran.

    A case without peers is compared with our single rank, and runs one contender after another to fit a GPU's memory.
    """
    results: dict[str, dict[str, float]] = {}
    has_peer = not PEER_MODES.keys().isdisjoint(case.contenders)
    everyone = tuple(dict.fromkeys(options.only or (*case.contenders, *options.also)))
    everyone += (EARLIER,) * bool(options.earlier)
    for number, names in enumerate([everyone] if has_peer else [(name,) for name in everyone]):
        (scratch / str(number)).mkdir()
        results |= measure(dataclasses.replace(case, contenders=names), options, scratch / str(number))
    for ratio, peers in {"speed_up": (EAGER, COMPILED) if has_peer else (OURS,), "over_expert": (SPARSE, FLEX)}.items():
        if speeds := [results[name]["tokens_per_second"] for name in peers if name in results]:
            for result in results.values():
                result[ratio] = result["tokens_per_second"] / max(speeds)
    return results


def row(case: str, contender: str, result: dict[str, float]) -> str:
    """A star marks a spread that stayed wide when the rounds were repeated."""
    spread = f"{result['spread']:.0%}{'*' if result['spread'] > WIDEST_SPREAD else ' '}"
    ratios = "".join(f"{result[each]:10.2f}x" if each in result else " " * 11 for each in ("speed_up", "over_expert"))
    rest = f"{result['of_limit']:10.0%}{result['matmul_gflops']:9.0f}{result['memory_mb']:9,.0f}"
    update = f"{result['update']:8.1%}" if "update" in result else ""
    return f"{case:16}{contender:28}{result['tokens_per_second']:10,.0f}{spread:>8}{ratios}{rest}{update}"


def plot(results: dict[str, Any], cases: dict[str, Case], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in results if name not in ("memory", "ranks", "scaling")]
    figure = Figure(figsize=(8, 0.9 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    colours = {OURS: "#1f5fa8", SPARSE: "#333333", COMPILED: "#777777", EAGER: "#c4c4c4"}
    colours = {each: colour for each, colour in colours.items() if any(each in results[name] for name in names)}
    for place, (contender, colour) in enumerate(colours.items()):
        rows = [(row, results[name][contender]) for row, name in enumerate(names) if contender in results[name]]
        heights, shares = (
            [row + 0.21 * (place - (len(colours) - 1) / 2) for row, _ in rows],
            [100 * each["of_limit"] for _, each in rows],
        )
        bars = axes.barh(heights, shares, 0.2, color=colour, label=contender)
        axes.bar_label(
            bars, [f"{each['speed_up']:.1f}x" if "speed_up" in each else "" for _, each in rows], padding=3, fontsize=8
        )
    axes.set_yticks(
        range(len(names)),
        [f"{name}: {cases[name].model}, {cases[name].batch} x {cases[name].length}" for name in names],
    )
    axes.set(
        xlim=(0, 100), ylim=(len(names) - 0.5, -0.5), xlabel="% of the limit; labels compare with the faster Trainer"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder of long texts, one document a file; default: the built-in text")
    parser.add_argument("--sentences", help="a table with a column `sentence`, for the packed case")
    parser.add_argument("--tokenizer", help="default: train one on the text; the model has 30,522 words either way")
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", help="default: all that suit the machine")
    names = {"nargs": "+", "default": [], "choices": CONTENDERS, "metavar": "NAME"}
    parser.add_argument("--without", **names, help=f"contenders to leave out, of: {'; '.join(CONTENDERS)}")
    parser.add_argument("--also", **names, help="contenders to add")
    parser.add_argument("--only", **names, help="contenders to take the place of the case's own")
    parser.add_argument("--batch", type=int, help="samples in a micro-batch, instead of the case's own")
    parser.add_argument("--model", help="a preset or a config.json, instead of the case's own")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, on a machine that has other work")
    parser.add_argument("--earlier", type=Path, help="a checkout of another version, to run beside this one")
    parser.add_argument("--avx2", action="store_true", help="keep every program from AVX-512 and the bf16 unit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="the shortest turn")
    parser.add_argument("--json", type=Path, help="add the figures to this file")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    if options.avx2 and not WITHOUT_AVX512.items() <= os.environ.items():  # torch reads them as it is imported
        os.execve(sys.executable, sys.orig_argv, os.environ | WITHOUT_AVX512)
    torch.set_num_threads(1)
    cases = CASES[options.device]
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    if unknown := set(options.cases or ()) - cases.keys():
        parser.error(f"--cases has no {', '.join(sorted(unknown))} on {options.device}; it has {', '.join(cases)}")
    changes = {name: value for name in ("batch", "model") if (value := getattr(options, name))}
    cases = {name: dataclasses.replace(case, **changes) for name, case in cases.items()}
    has_unit = options.device == "cpu" and kernels.load().bf16_unit
    suited = [n for n, c in cases.items() if (options.sentences or not c.sentences) and (has_unit or not c.bf16)]
    print(f"{'case':16}{'contender':28}  tokens/s spread  v. Trainer  v. expert  of limit  GFLOP/s  peak MB  update")
    for name in options.cases or suited:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = compare(cases[name], options, Path(scratch))
        for contender, result in results[name].items():
            print(row(name, contender, result), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    if options.plot:
        plot(results, cases, options.plot)


if __name__ == "__main__":
    main()
