"""Source code must not lose its line breaks and indents by default, if the tokenizer has tokens for them."""

import logging
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.data.read.documents import in_batches, read_fragments
from pretrain.data.read.find_files import BUILT_IN, File
from pretrain.data.read.formats import TABLES, named_format, peek_format
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_FILES, _CHARACTERS = 8, 1 << 15  # of the sample, and from each file


def check_layout(
    files: Sequence[File], tokenizer: Tokenizer, settings: CorpusSettings, stated: Collection[str]
) -> None:
    """Asks for a choice. Without `stated` settings, as in a resumed run, it cannot tell if one was made, and warns."""
    if settings.keep_whitespace or "keep_whitespace" in stated or tokenizer.splits_at_spaces:
        return
    if _is_code(_sample(files, settings)) and tokenizer.sees_newlines:  # which may import `transformers`
        message = (
            "the data looks like source code, and the tokenizer has tokens for its line breaks and indents: pass "
            "--keep-whitespace to train on them, or --no-keep-whitespace to make each run of whitespace one space"
        )
        if stated:
            raise UserError(message)
        log.warning("%s", message)


def _sample(files: Sequence[File], settings: CorpusSettings) -> list[str]:
    raw = [file for file in files if file.size and not (file.is_prepared or file.is_shard or file.path == BUILT_IN)]
    exact, lines = settings.model_copy(update={"keep_whitespace": True}), []
    for file in raw[:: math.ceil(len(raw) / _FILES) or 1]:
        path = Path(file.path)
        if (named_format(path, settings.data_format) or peek_format(path, settings)) in ("text", *TABLES):
            start = next(in_batches(read_fragments([file], exact), _CHARACTERS), [])
            lines += "".join(text + "\n" * ends for text, ends in start).splitlines()
    return [line.rstrip() for line in lines if line.strip()]


def _is_code(lines: list[str]) -> bool:
    """Verse is indented too, but few of its lines have a call, an assignment or a brace.

    Python's manual reaches a share of 0.26 with its examples, and 19 in 20 of its modules are over 0.33.
    """
    indented = sum(line.startswith(("  ", "\t")) for line in lines)
    with_signs = sum(any(sign in line for sign in "(={}") for line in lines)
    return min(indented, with_signs) > max(0.3 * len(lines), 3)
