"""Fetch BERT's usual corpus, English Wikipedia and books, as Parquet files for `python -m pretrain prepare`.

    python data/build_corpus.py /scratch/text
    python -m pretrain prepare --data /scratch/text --output-dir /scratch/corpus

The original BookCorpus is no longer distributed, so the books are Project Gutenberg's. Running the command again
carries on after the last finished file.
"""

import argparse
import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow
import pyarrow.parquet

_END_MATTER = re.compile(r"^\s*(References|External links|See also|Further reading)\s*$", re.MULTILINE)
_BOOK_START = re.compile(r"\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG[^*]*\*\*\*", re.IGNORECASE)
_BOOK_END = re.compile(
    r"\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG|^End of (the )?Project Gutenberg", re.IGNORECASE | re.MULTILINE
)


def clean_article(text: str) -> str:
    """Prose only: as in BERT, no headings, lists or references."""
    lines = _END_MATTER.split(text, maxsplit=1)[0].splitlines()
    return "\n".join(line for line in lines if len(line.split()) > 20 or line.rstrip(' ")').endswith((".", "!", "?")))


def clean_book(text: str) -> str:
    """Without the licence that stands before and after every book."""
    if start := _BOOK_START.search(text):
        text = text[start.end() :]
    return _BOOK_END.split(text, maxsplit=1)[0].strip()


class Source(NamedTuple):
    dataset: str
    config: str | None
    split: str
    clean: Callable[[str], str]


SOURCES = {
    "wikipedia": Source("wikimedia/wikipedia", "20231101.en", "train", clean_article),
    "books": Source("manu/project_gutenberg", None, "en", clean_book),
}


def fetch(source: Source, folder: Path, limit: int | None = None) -> None:
    """Write one file for each of the dataset's own, or only the first `limit` rows of each."""
    folder.mkdir(parents=True, exist_ok=True)
    dataset = datasets.load_dataset(source.dataset, source.config, split=source.split, streaming=True)
    for number in range(dataset.num_shards):
        if not (path := folder / f"{number:05d}.parquet").exists():
            rows = islice(dataset.shard(dataset.num_shards, number), limit)
            write(path, (source.clean(row["text"] or "") for row in rows))
            print(f"{path} ({number + 1} of {dataset.num_shards})", flush=True)


def write(path: Path, texts: Iterable[str]) -> None:
    schema, kept = pyarrow.schema({"text": pyarrow.string()}), filter(None, texts)
    temporary = path.with_name(f".{path.name}")  # `prepare` does not read hidden files
    with pyarrow.parquet.ParquetWriter(temporary, schema, compression="zstd") as writer:
        while batch := list(islice(kept, 200)):
            writer.write_table(pyarrow.table({"text": batch}, schema))
    temporary.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=SOURCES, help="fetch one of the two")
    parser.add_argument("--limit", type=int, help="rows to take from each file of a dataset, for a trial")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else SOURCES:
        fetch(SOURCES[name], arguments.folder / name, arguments.limit)


if __name__ == "__main__":
    main()
