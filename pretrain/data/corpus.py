"""The tokenized corpus on disk.

manifest.json   format, counts and fingerprints
tokens.bin      the ids of all documents end to end, as uint16 or uint32
documents.bin   int64 [documents + 1]: where each document starts
hashes.bin      uint64 [documents]: a hash of each document's ids
counts.bin      int64 [vocabulary]: how often each id occurs
tokenizer/
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pretrain.data.arrays import Flags, Ints, Keys, mapped
from pretrain.data.store import check_sizes, file_sizes, read_record
from pretrain.data.tokenizer import Tokenizer
from pretrain.files import write_json

FORMAT, VERSION = "pretrain-corpus", 1
MANIFEST = "manifest.json"
UNFINISHED = ".partial"  # the folder in which `prepare` works
BLOCK = 1 << 18  # documents handled at a time

Chunk = tuple[NDArray[Any], Ints]  # token ids, and the places among them at which a document ends


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_record(folder / MANIFEST, VERSION)
        check_sizes(folder, self.manifest["sizes"])
        self.fingerprint: str = self.manifest["fingerprint"]
        self.tokens = mapped(folder / "tokens.bin", self.manifest["dtype"], at_random=True)
        self.offsets: Ints = mapped(folder / "documents.bin", "<i8")
        self.hashes: Keys = mapped(folder / "hashes.bin", "<u8")
        self.counts: Ints = mapped(folder / "counts.bin", "<i8")

    def blocks(self) -> Iterator[tuple[Ints, Ints, Keys]]:
        """The start, length and hash of every document, some at a time."""
        for first in range(0, len(self.hashes), BLOCK):
            offsets = self.offsets[first : first + BLOCK + 1]
            yield offsets[:-1], np.diff(offsets), self.hashes[first : first + BLOCK]

    def chunks(self, keep: Flags) -> Iterator[Chunk]:
        """The documents that `keep` marks, in the form that `write_documents` takes."""
        for start in range(0, len(self.tokens), BLOCK):
            stop = min(start + BLOCK, len(self.tokens))
            first, last = np.searchsorted(self.offsets, [start, stop - 1], side="right") - 1
            bounds, kept = self.offsets[first : last + 2], keep[first : last + 1]
            lengths = np.diff(np.clip(bounds, start, stop)).astype(np.int64)
            ends = np.cumsum(lengths * kept)[kept & (bounds[1:] <= stop)]
            yield self.tokens[start:stop][np.repeat(kept, lengths)], ends


def is_corpus(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, KeyError, TypeError):
        return (folder / "tokens.bin").is_file() and (folder / "documents.bin").is_file()


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


def write_documents(folder: Path, chunks: Iterable[Chunk], tokenizer: Tokenizer) -> dict[str, Any]:
    """Write the arrays and return their part of the manifest. A document may span chunks; an empty one is dropped."""
    dtype = np.dtype(token_dtype(tokenizer.vocab_size))
    counts = np.zeros(tokenizer.vocab_size, dtype="<i8")
    unfinished, content = xxhash.xxh3_64(), xxhash.xxh3_128()
    documents = empty = written = last_end = 0
    with (
        (folder / "tokens.bin").open("wb") as token_file,
        (folder / "documents.bin").open("wb") as offset_file,
        (folder / "hashes.bin").open("wb") as hash_file,
    ):
        offset_file.write(bytes(8))
        for ids, all_ends in chunks:
            data = ids.astype(dtype, copy=False).tobytes()
            ends = all_ends[np.diff(all_ends, prepend=last_end - written) > 0]
            hashes, start = [], 0
            for stop in (ends * dtype.itemsize).tolist():
                unfinished.update(data[start:stop])
                hashes.append(unfinished.intdigest())
                unfinished.reset()
                start = stop
            unfinished.update(data[start:])
            hash_bytes = np.array(hashes, dtype="<u8").tobytes()
            content.update(hash_bytes)
            token_file.write(data)
            offset_file.write((ends + written).astype("<i8").tobytes())
            hash_file.write(hash_bytes)
            counts += np.bincount(ids, minlength=len(counts))
            documents, empty = documents + len(ends), empty + len(all_ends) - len(ends)
            last_end = written + int(ends[-1]) if len(ends) else last_end
            written += len(ids)
    (folder / "counts.bin").write_bytes(counts.tobytes())
    return {
        "documents": documents,
        "tokens": written,
        "empty_rows": empty,
        "dtype": dtype.str,
        "fingerprint": content.hexdigest(),
    }


def write_manifest(folder: Path, facts: dict[str, Any], tokenizer: Tokenizer) -> None:
    tokenizer.save(folder / "tokenizer")
    about_tokenizer = {"vocab_size": tokenizer.vocab_size, "tokenizer": tokenizer.fingerprint}
    write_json(
        folder / MANIFEST,
        {"format": FORMAT, "version": VERSION, **facts, **about_tokenizer, "sizes": file_sizes(folder)},
    )
