"""How close `check` comes: its predicted time and memory against those of the run itself.

    python benchmarks/check.py [--data BOOKS] [--ranks N] [mini] [base]

With --data the runs have the default settings, and otherwise `classic`'s. `check` begins with an empty cache. The
machine should be otherwise idle. Memory is the peak resident set of the largest rank, as the kernel reports it.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = {
    "mini": ["--max-steps", "30"],
    "base": ["--max-steps", "10", "--global-batch-size", "4", "--micro-batch-size", "2", "--eval-samples", "8"],
}
UNITS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "MiB": 1, "GiB": 1024}


def measure(command: list[str]) -> tuple[str, float, float]:
    """The output, the seconds and the MiB."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return output, time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def predicted(output: str, label: str) -> float:
    number, unit = re.search(rf"^{label} +([\d.]+) (\w+)", output, re.MULTILINE).groups()
    return float(number) * UNITS[unit]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(RUNS), help=" or ".join(RUNS))
    parser.add_argument("--data")
    parser.add_argument("--ranks", type=int, default=1)
    arguments = parser.parse_args()
    launcher = ["mpirun", "-np", str(arguments.ranks)] if arguments.ranks > 1 else []
    command = [*launcher, sys.executable, "-m", "pretrain"]
    print("| Model | Predicted time | Real time | Error | Predicted memory | Real memory | Error | `check` took |")
    print("|---|---|---|---|---|---|---|---|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PRETRAIN_CACHE_DIR"] = str(Path(folder, "cache"))
            source = ["--data", arguments.data, "--document-break=file"] if arguments.data else ["--config=classic"]
            flags = [*source, "--model", model, "--device", "cpu", *RUNS[model]]
            flags += ["--output-dir", str(Path(folder, "run"))]
            output, check_seconds, _ = measure([*command, "check", *flags])
            _, seconds, memory = measure([*command, *flags])
        said_seconds, said_memory = predicted(output, "Time"), predicted(output, "Memory")
        print(
            f"| `{model}` | {said_seconds:.1f} s | {seconds:.1f} s | {said_seconds / seconds - 1:+.0%} "
            f"| {said_memory:,.0f} MiB | {memory:,.0f} MiB | {said_memory / memory - 1:+.0%} | {check_seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
