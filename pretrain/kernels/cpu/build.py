"""Compile the C sources, once for each kind of CPU."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from pretrain.store.files import default_cache_dir, new_file

SOURCES = Path(__file__).parent
# Named, because an installation from a clone also ships the files that pip copied there for an earlier version.
FILES = [
    "attention",
    "int16",
    "matmul",
    "matmul_bf16",
    "newton_schulz",
    "rational",
    "rows",
    "tiles",
    "updates",
    "word_loss",
]
FLAGS = ["-O2", "-std=gnu11", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-ftree-vectorize"]

seconds_for_cache: list[float] = []  # that each library took to compile, if later processes will find it in the cache


@functools.cache
def processor() -> str:
    """The CPU's vendor, model and feature flags. Nodes that share a home folder may differ in them."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    wanted = ("vendor_id", "model", "flags", "Features", "CPU part")
    return "\n".join([platform.machine(), *(line for line in lines if line.startswith(wanted))])


def compiled(target: str | None = None, *defines: str) -> ctypes.CDLL:
    """Raises OSError or CalledProcessError where there is no working compiler. `target` is a flag such as -mavx2."""
    target = target or ("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
    threads = ["-fopenmp"] if platform.system() == "Linux" else []  # torch's own OpenMP runtime serves both
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *target.split(), *defines, *threads]
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    key = xxhash.xxh3_64_hexdigest("\0".join([*command, processor(), *platform.libc_ver(), *sources]).encode())
    cached = default_cache_dir() / "kernels" / f"{key}.so"
    if cached.exists():
        return ctypes.CDLL(str(cached))
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        files = [str(SOURCES / f"{name}.c") for name in FILES]
        subprocess.run([*command, *files, "-lm", "-o", str(built)], check=True, capture_output=True)
        with suppress(OSError):  # a full or read-only home costs a compilation each run, not the speed
            cached.parent.mkdir(parents=True, exist_ok=True)
            with new_file(cached) as temporary:
                shutil.copy(built, temporary)
            built = cached
            seconds_for_cache.append(time.perf_counter() - started)
        return ctypes.CDLL(str(built))
