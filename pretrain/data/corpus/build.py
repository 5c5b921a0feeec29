"""Files to a corpus: shared among ranks, resumable, and the same for any number of workers.

The text is cut into chunks that depend on the files alone. Each is tokenized into a file of its own by one rank, and
rank 0 joins them in order. After a kill, chunks that are already there are not tokenized again.
"""

import logging
import shutil
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from pretrain.config.data import CorpusSettings
from pretrain.data.arrays import Ints
from pretrain.data.cache import build_once, is_built, work_folder, working_on
from pretrain.data.checksums import check_if_small
from pretrain.data.corpus.duplicates import first_copies
from pretrain.data.corpus.storage import Chunk, Corpus, token_dtype, write_documents, write_manifest
from pretrain.data.read.documents import READERS, Fragment, in_batches, in_groups, read_fragments, reading_key
from pretrain.data.read.find_files import File
from pretrain.data.tokenize.encode import encode
from pretrain.data.tokenize.parity import check_ids
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.digests import digest
from pretrain.store.files import new_file

log = logging.getLogger(__name__)

CHUNK = 1 << 22  # characters
READING_RULES = ("leave_out_splits", "leave_out_markup")  # settings without a flag, which the manifest records
_GOLDEN_RATIO = 0.6180339887498949  # its multiples cover [0, 1) evenly, however few are taken


def corpus_key(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer) -> str:
    """A corpus's name in the cache. A resume finds it again, though its tokenizer now comes from the checkpoint."""
    markers = tokenizer.markers or None
    return digest([reading_key(files, settings), tokenizer.fingerprint, markers, settings.deduplicate])


def inputs_key(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer, readers: int = READERS) -> str:
    """The same with the settings that trained the tokenizer. It tells `prepare` whether a folder is up to date."""
    training = None if settings.tokenizer else [settings.vocab_size, settings.cased]
    return digest([reading_key(files, settings, readers), tokenizer.fingerprint, training, settings.deduplicate])


def build_corpus(
    folder: Path, files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer, group: Group
) -> None:
    """Collective. Does nothing if `folder` exists and is undamaged."""
    if group.on_root(lambda: is_built(folder, _check)):
        return
    group.on_root(lambda: check_ids(files, settings, tokenizer))
    work, parts = work_folder(folder), in_groups(files, CHUNK)
    log.info("Tokenizing %s (%.1f MB)", _name(files), sum(file.size for file in files) / 1e6)

    def tokenize() -> list[tuple[int, int]]:
        with working_on(folder):
            return list(_tokenize_share(work, parts, settings, tokenizer, group).items())
        return []

    chunk_counts = sorted(dict(chain.from_iterable(group.each(tokenize))).items())
    paths = [work / f"{part}-{number}" for part, count in chunk_counts for number in range(count)]
    group.on_root(lambda: build_once(folder, lambda into: _join(into, paths, files, settings, tokenizer), _check))


def _check(folder: Path) -> None:
    check_if_small([Corpus(folder).arrays])


def _tokenize_share(
    work: Path, parts: list[list[File]], settings: CorpusSettings, tokenizer: Tokenizer, group: Group
) -> Counter[int]:
    """Tokenize this rank's chunks. Returns the number of chunks in each part that it read.

    Each rank owns an equal range of the input's bytes. Every rank whose range overlaps a part reads the whole part,
    which costs little beside tokenizing, and tokenizes a share of its chunks in proportion to the overlap.
    """
    work.mkdir(parents=True, exist_ok=True)
    bounds = [0, *accumulate(sum(file.size + 1 for file in part) for part in parts)]
    counts: Counter[int] = Counter()
    running: deque[Future[None]] = deque()
    characters, reused, reported = 0, 0, time.monotonic()

    def owner(byte: int) -> int:
        return byte * group.size // bounds[-1]

    # Two chunks at once, so that the tokenizer's threads have work while Python reads or copies ids.
    with ThreadPoolExecutor(2) as pool:
        for part, (start, stop) in enumerate(pairwise(bounds)):
            if not owner(start) <= group.rank <= owner(stop - 1):
                continue
            for number, fragments in enumerate(in_batches(read_fragments(parts[part], settings), CHUNK)):
                counts[part] += 1
                if owner(start + int((0.5 + number * _GOLDEN_RATIO) % 1 * (stop - start))) != group.rank:
                    continue
                if _read_chunk(path := work / f"{part}-{number}"):
                    reused += 1
                    continue
                if len(running) == 2:
                    running.popleft().result()
                running.append(pool.submit(_write_chunk, path, fragments, tokenizer, settings.keep_whitespace))
                characters += sum(len(text) for text, _ in fragments)
                if time.monotonic() > reported + 30:
                    reported = time.monotonic()
                    log.info("Tokenized about %d million characters", characters * group.size // 10**6)
        for future in running:
            future.result()
    if reused:
        log.info("Resumed: %d of this rank's chunks were already tokenized", reused)
    return counts


def _write_chunk(path: Path, fragments: list[Fragment], tokenizer: Tokenizer, exact: bool) -> None:
    texts = [text for text, _ in fragments]
    ids, lengths, lost = encode(texts, tokenizer, exact)
    arrays = {
        "ids": ids.astype(token_dtype(tokenizer.vocab_size)),
        "ends": np.cumsum(lengths)[np.array([ends for _, ends in fragments])],
        "characters": np.array([sum(len(text) - text.count(" ") for text in texts), lost]),
    }
    content = safetensors.numpy.save(arrays)
    with new_file(path) as temporary:
        temporary.write_bytes(xxhash.xxh3_64_digest(content) + content)


def _read_chunk(path: Path) -> dict[str, NDArray[Any]] | None:
    """None for one that is missing or damaged."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.read(8) == xxhash.xxh3_64_digest(content := file.read()):
            return safetensors.numpy.load(content)
    return None


def _read_chunks(paths: list[Path], characters: Ints) -> Iterator[Chunk]:
    """Adds two counts to `characters`: all characters except spaces, and those that became unknown tokens."""
    for path in paths:
        if not (arrays := _read_chunk(path)):
            cause = (
                "damaged: run the command again"
                if path.exists()
                else "missing: all nodes must see the same data and --cache-dir"
            )
            raise UserError(f"{path} is {cause}")
        characters += arrays["characters"]
        yield arrays["ids"], arrays["ends"]


def _join(
    folder: Path, paths: list[Path], files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer
) -> None:
    characters = np.zeros(2, dtype=np.int64)
    facts = write_documents(folder, _read_chunks(paths, characters), tokenizer)
    if not facts["tokens"]:
        raise UserError(f"there is no text in {_name(files)}")
    facts |= {"characters": int(characters[0]), "unknown_characters": int(characters[1])}
    if empty := facts["empty_rows"]:
        level = logging.WARNING if empty > facts["documents"] / 100 else logging.INFO
        log.log(level, "Dropped %d rows without text, of %d", empty, empty + facts["documents"])
    scratch = folder / "scratch"
    scratch.mkdir()
    keep = first_copies(folder / "hashes.bin", scratch)
    facts["duplicates"] = len(keep) - int(np.count_nonzero(keep))
    if settings.deduplicate and facts["duplicates"]:
        for path in list(folder.glob("*.bin")):
            path.rename(scratch / path.name)
        write_manifest(scratch, facts, tokenizer)
        facts |= write_documents(folder, Corpus(scratch).chunks(keep), tokenizer) | {"empty_rows": facts["empty_rows"]}
    del keep  # NFS cannot remove a folder while a file in it is mapped
    shutil.rmtree(scratch)
    facts |= {
        "deduplicated": settings.deduplicate,
        "keep_whitespace": settings.keep_whitespace,
        "files": len(files),
        "first_file": Path(files[0].path).name,
        "readers": READERS,
        **{name: getattr(settings, name) for name in READING_RULES},
        "inputs": inputs_key(files, settings, tokenizer),
    }
    write_manifest(folder, facts, tokenizer)


def _name(files: Sequence[File]) -> str:
    return files[0].path + (f" and {len(files) - 1} more" if len(files) > 1 else "")
