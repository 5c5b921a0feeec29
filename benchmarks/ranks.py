"""Two CPU ranks of one job, against two independent one-rank jobs that run at the same time.

python -m benchmarks.ranks --data BOOKS [--tokenizer google-bert/bert-base-uncased] [--models tiny mini]

Two busy cores slow each other down, so the independent jobs are the most that two ranks could do.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.speed import CASES, OURS, TWO_RANKS, WORDS, flags_of, start
from benchmarks.turns import Contender
from pretrain.model import named_config

Turn = tuple[list[dict[str, float]], float]  # the rows of whole steps, and their seconds


def take_turn(contenders: Sequence[Contender], seconds: float) -> list[Turn]:
    """They run at once. The step that was frozen at the start, and the one that is at the end, do not count."""
    marks = [[each.last_step()] for each in contenders]
    for each in contenders:
        each.resume()
    while any(len(own) < 3 or own[-1][1] - own[1][1] < seconds for own in marks):
        time.sleep(0.1)  # looking more often would take time from the ranks
        for each, own in zip(contenders, marks, strict=True):
            if (mark := each.last_step())[0] != own[-1][0]:
                own.append(mark)
    for each in contenders:
        each.suspend()
    return [
        (each.rows(own[1][0], own[-1][0]), own[-1][1] - own[1][1]) for each, own in zip(contenders, marks, strict=True)
    ]


def tokens_per_second(turns: Sequence[Turn]) -> float:
    return sum(sum(row["tokens"] for row in rows) / seconds for rows, seconds in turns)


def in_lockstep(turns: Sequence[Sequence[Turn]]) -> float:
    """The share of their speed that independent jobs would keep, if they only waited for each other after each step."""
    pairs = [
        (a["seconds"], b["seconds"]) for (first, _), (second, _) in turns for a, b in zip(first, second, strict=False)
    ]
    return sum(map(statistics.fmean, pairs)) / sum(map(max, pairs))


def profile(turns: Sequence[Turn]) -> str:
    """The mean step, in milliseconds."""
    rows = [row for own, _ in turns for row in own]
    names = "compute_seconds", "max_rank_compute_seconds", "seconds"
    passes, slowest, step = (1000 * statistics.fmean(row[name] for row in rows) for name in names)
    whole = 1000 * sum(seconds for _, seconds in turns) / len(rows)
    return (
        f"{whole:.0f} ms a step: passes {passes:.0f}, waiting for the slower rank {slowest - passes:.1f}, "
        f"exchange and update {step - slowest:.1f}, logging {whole - step:.1f}"
    )


def measure(model: str, options: argparse.Namespace, scratch: Path) -> None:
    case = replace(CASES["cpu"][model], accumulation=2, flags=tuple(options.flags))
    config = named_config(case.model).model_copy(update={"vocab_size": WORDS})
    (scratch / "config.json").write_text(json.dumps(config.with_tokens(0, 2, 3).stock_values()))
    with contextlib.ExitStack() as stack:
        programs = []
        for seed, (name, ranks) in enumerate([(TWO_RANKS, 2), (OURS, 1), (OURS, 1)]):
            flags = [*flags_of(case, options, scratch, ranks), f"--seed={seed}", "--checkpoint-minutes=1000"]
            programs.append(program := start(name, flags, scratch / f"run-{seed}", options))
            stack.callback(program.end)
            program.take_turn(0, 2)
        together, apart = [], []
        for number in range(options.rounds):
            sides = [(together, programs[:1]), (apart, programs[1:])]
            for turns, contenders in sides[:: 1 if number % 2 else -1]:  # so that a drift favours neither
                turns.append(take_turn(contenders, options.seconds))
    shares = [tokens_per_second(ours) / tokens_per_second(theirs) for ours, theirs in zip(together, apart, strict=True)]
    error = statistics.stdev(shares) / len(shares) ** 0.5
    print(
        f"{model}: two ranks do {statistics.fmean(shares):.1%} of two jobs, with a standard error of {error:.1%}; "
        f"{len(shares)} rounds from {min(shares):.1%} to {max(shares):.1%}"
    )
    print(f"  waiting for each other after each step would leave the two jobs {in_lockstep(apart):.1%}")
    for name, turns in {"two ranks": together, "two jobs": apart}.items():
        speed = statistics.fmean(map(tokens_per_second, turns))
        print(f"  {name:10}{speed:8,.0f} tokens/s, {profile([each for turn in turns for each in turn])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder of long texts, one document a file; default: the built-in text")
    parser.add_argument("--tokenizer", help="default: train one on the text; the model has 30,522 words either way")
    parser.add_argument("--models", nargs="+", choices=["tiny", "mini", "base"], default=["tiny", "mini"])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=5.0, help="the shortest turn")
    parser.add_argument("flags", nargs="*", help="more flags for all three runs, after --")
    parser.set_defaults(device="cpu", sentences=None, cpu_time=False)
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, options, Path(scratch))


if __name__ == "__main__":
    main()
