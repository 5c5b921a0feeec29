"""How fast one core builds masked batches, how full they are, and what a billion samples cost.

python benchmarks/data_batches.py speed [--data PATH...]
python benchmarks/data_batches.py billion      # writes an index of 16 GB under $TMPDIR
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import psutil
from xxhash import xxh3_64_intdigest

from pretrain.config.data import DataSettings
from pretrain.data import Tokenizer, load_data
from pretrain.data.arrays import draw
from pretrain.data.corpus.storage import write_manifest
from pretrain.data.tokenize.loading import BERT_ROLES, word_piece
from pretrain.parallel import Group

SAMPLES_A_DOCUMENT = 100


def speed(data: list[str], text_column: str, scratch: Path) -> None:
    print("objective  whole words  batch x length  M tokens/s  least full step  least / most of 4 ranks")
    shapes = [(32, 128), (256, 128), (64, 512)]
    for objective, whole_words, (batch, length) in product(["mlm+nsp", "mlm"], [False, True], shapes):
        settings = {"objective": objective, "whole_word_masking": whole_words, "max_seq_length": length}
        stream = load_data(DataSettings(data=data, text_column=text_column, cache_dir=scratch, **settings), Group())
        ranks = np.array(
            [[stream.batches(step, batch, rank, 4, 1)[0].tokens for rank in range(4)] for step in range(100)]
        )
        started = time.process_time()
        tokens = sum(stream.batches(step, batch, 0, 1, 1)[0].tokens for step in range(100))
        rate = tokens / (time.process_time() - started) / 1e6
        fill, balance = ranks.sum(axis=1).min() / (batch * length), (ranks.min(axis=1) / ranks.max(axis=1)).min()
        print(f"{objective:<11}{whole_words!s:<13}{batch:>5} x {length:<8}{rate:>10.1f}{fill:>17.1%}{balance:>25.1%}")


def write_corpus(folder: Path, samples: int) -> None:
    """A prepared corpus whose tokens are a sparse file of zeros. Token 0 is an ordinary word."""
    folder.mkdir()
    documents, length = samples // SAMPLES_A_DOCUMENT, SAMPLES_A_DOCUMENT * 125
    tokenizer = Tokenizer(word_piece(["word", *BERT_ROLES.values()], True, True), BERT_ROLES)
    (folder / "tokens.bin").write_bytes(bytes(4096))
    (np.arange(documents + 1) * length).tofile(folder / "documents.bin")
    draw(0, np.arange(documents)).tofile(folder / "hashes.bin")
    np.array([documents * length, 0, 0, 0, 0, 0]).tofile(folder / "counts.bin")
    write_manifest(folder, {"dtype": "<u2", "fingerprint": "synthetic", "characters": None}, tokenizer)
    # Hashing 250 GB of zeros would take many minutes. Every whole block has the checksum just written.
    manifest, sums = json.loads((folder / "manifest.json").read_text()), (folder / "checksums.bin").read_bytes()
    blocks = 2 * documents * length // 4096
    manifest["sizes"]["tokens.bin"] = size = 2 * documents * length
    os.truncate(folder / "tokens.bin", size)
    last = xxh3_64_intdigest(bytes(size % 4096)).to_bytes(8, "little")[:4] if size % 4096 else b""
    (folder / "checksums.bin").write_bytes(sums[:-4] + sums[-4:] * blocks + last)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def build_index(settings: DataSettings) -> None:
    started = time.perf_counter()
    samples = load_data(settings, Group()).samples_per_epoch
    print(f"{samples:,} samples indexed in {time.perf_counter() - started:.0f} s ({time.process_time():.0f} CPU s)")


def one_rank(settings: DataSettings, step: int) -> None:
    """A process that starts at `step`, as rank 5 of 64 with 128 samples each."""

    def private() -> float:
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6

    idle, started = private(), time.perf_counter()
    data = load_data(settings, Group())
    opened = time.perf_counter()
    data.batches(step, 64 * 128, 5, 64, 1)
    first, peak = time.perf_counter() - opened, 0.0
    for later in range(step + 1, step + 50):
        data.batches(later, 64 * 128, 5, 64, 1)
        peak = max(peak, private() - idle)
    print(f"step {step:,}: opened in {opened - started:.3f} s, first batch in {first:.3f} s, {peak:.0f} MB above idle")


def billion(samples: int, scratch: Path) -> None:
    write_corpus(scratch / "corpus", samples)
    settings = DataSettings(data=(str(scratch / "corpus"),), cache_dir=scratch / "cache")
    for work, *arguments in [(build_index,), *((one_rank, step) for step in (0, 100_000, 10**9))]:
        for path in scratch.rglob("*.bin"):  # so that every process starts with nothing in the page cache
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        process = multiprocessing.get_context("spawn").Process(target=work, args=(settings, *arguments))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "billion"])
    parser.add_argument("--data", nargs="+", default=[], help="for `speed`; default: the built-in text")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--samples", type=int, default=10**9, help="for `billion`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if options.measure == "speed":
            speed(options.data, options.text_column, Path(temporary))
        else:
            billion(options.samples, Path(temporary))
