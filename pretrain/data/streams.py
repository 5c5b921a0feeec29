"""Opening users' files, compressed or not, with errors that name the file."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from pretrain.errors import UserError

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".lz4")
BLOCK = 1 << 20  # characters read at a time
_NAME_THE_ENCODING = "name its encoding, such as --encoding cp1252 or --encoding utf-16"


def format_suffix(path: Path) -> str:
    """The suffix that tells the format: .csv for both a.csv and a.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with _decompress(path) as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


@contextmanager
def open_text(path: Path, encoding: str, advice: str = _NAME_THE_ENCODING) -> Iterator[TextIO]:
    """Text without its byte-order mark, in which every line ends with a line feed."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding=codec)
    except UnicodeError:
        raise UserError(f"{path}{_bad_line(path, codec)} is not {encoding} text: {advice}") from None


def _decompress(path: Path) -> Any:
    match path.suffix.lower():
        case ".gz":
            return gzip.open(path)
        case ".bz2":
            return bz2.open(path)
        case ".xz":
            return lzma.open(path)
        case ".zst" | ".lz4" as suffix:
            import pyarrow

            return pyarrow.input_stream(path, compression="zstd" if suffix == ".zst" else "lz4")
    return path.open("rb")


def _bad_line(path: Path, codec: str) -> str:
    line = 1
    with open_bytes(path) as file, suppress(UnicodeError):
        text = io.TextIOWrapper(file, encoding=codec, errors="replace")
        while block := text.read(BLOCK):
            good, bad, _ = block.partition("\ufffd")
            line += good.count("\n")
            if bad:
                return f", line {line}"
    return ""
