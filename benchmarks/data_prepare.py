"""How fast `prepare` is beside the bare tokenizer, and how its time and memory grow.

python benchmarks/data_prepare.py speed --text BOOKS/*.txt
python benchmarks/data_prepare.py growth
"""

import argparse
import json
import re
import resource
import shutil
import string
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import tokenizers


def prepare(output: Path, *flags: object) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak private megabytes of the whole command."""
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, "-m", "pretrain", "prepare", "--output-dir", output, *flags]
    before, started, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode:
        sys.exit(f"failed: {process.args}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak / 1e6


def speed(scratch: Path, paths: list[Path], tokenizer: str, megabytes: int) -> None:
    text = "\n\n".join(path.read_text("utf-8") for path in paths) + "\n\n"
    text *= max(round(megabytes * 1e6 / len(text)), 1)
    (scratch / "text.txt").write_text(text, "utf-8")
    wall, cpu, _ = prepare(scratch / "out", "--data", scratch / "text.txt", "--tokenizer", tokenizer)
    tokens = json.loads((scratch / "out" / "manifest.json").read_text())["tokens"]
    print(f"{len(text) / 1e6:.0f} MB, {tokens:,} tokens")
    print(f"prepare, with start-up  {tokens / wall / 1e6:.2f}M tokens/s, {cpu:.1f} CPU s")

    bare = tokenizers.Tokenizer.from_file(str(scratch / "out" / "tokenizer" / "tokenizer.json"))
    documents = [" ".join(each.split()) for each in re.split(r"\n\s*\n", text)]
    for encode in (bare.encode_batch, bare.encode_batch_fast):
        started, used = time.perf_counter(), time.process_time()
        for start in range(0, len(documents), 1000):
            encode(documents[start : start + 1000], add_special_tokens=False)
        seconds, used = time.perf_counter() - started, time.process_time() - used
        print(f"{encode.__name__:<24}{tokens / seconds / 1e6:.2f}M tokens/s, {used:.1f} CPU s", end="; ")
        print(f"prepare has {seconds / wall:.0%} of its speed by the clock, {used / cpu:.0%} by CPU time")


def write_text(path: Path, megabytes: int, breaks: bool) -> None:
    """Made-up words with Zipf's frequencies, so that new words keep coming as they do in real text."""
    rng, ranks = np.random.default_rng(0), np.arange(1, 1_000_001)
    letters = rng.choice(list(string.ascii_lowercase), (len(ranks), 12), p=(odds := 0.85 ** np.arange(26)) / odds.sum())
    words = np.array(
        ["".join(row[: 2 + int(np.log(rank) * 0.7)]) for rank, row in enumerate(letters.tolist(), 1)], object
    )
    bounds = np.cumsum(ranks**-1.1)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            chosen = words[np.searchsorted(bounds, rng.random(200_000) * bounds[-1])]
            chosen[14::15] += "."
            chosen[149::150] += "\n\n" * breaks
            file.write(" ".join(chosen) + " ")


def growth(scratch: Path, sizes: list[int]) -> None:
    for breaks in (True, False):
        results = []
        for megabytes in sizes:
            write_text(scratch / "text.txt", megabytes, breaks)
            results.append(prepare(scratch / "out", "--data", scratch / "text.txt"))
            shape = "with document breaks" if breaks else "on one line"
            print(
                "{} MB {}: {:.1f} s, {:.1f} CPU s, {:.0f} MB private".format(megabytes, shape, *results[-1]), flush=True
            )
        print(
            "growth: wall {:.1f}x, CPU {:.1f}x, memory {:.2f}x".format(*np.divide(results[-1], results[0])), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "growth"])
    parser.add_argument("--text", type=Path, nargs="+", help="real text for `speed`, repeated to the size")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased", help="for `speed`")
    parser.add_argument("--megabytes", type=int, nargs="+", help="default: 60 for `speed`, 100 1000 for `growth`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.measure == "growth":
            growth(Path(folder), arguments.megabytes or [100, 1000])
        elif arguments.text:
            speed(Path(folder), arguments.text, arguments.tokenizer, (arguments.megabytes or [60])[0])
        else:
            parser.error("`speed` needs --text")
