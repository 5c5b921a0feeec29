"""Refusing settings that the given data leaves without effect: whoever states one expects another reading."""

from collections.abc import Collection, Sequence
from pathlib import Path

from pretrain.config.data import CorpusSettings, DataSettings
from pretrain.config.settings import flag
from pretrain.data.layout import check_layout
from pretrain.data.read.find_files import BUILT_IN, File
from pretrain.data.read.formats import COLUMNAR, DELIMITED, JSON, TABLES, named_format, peek_format
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError

READING = ("data_format", "no_header", "text_column", "encoding", "document_break")
_PEEKED = 20  # files whose names do not tell their format


def check_reading(files: Sequence[File], settings: CorpusSettings, stated: Collection[str]) -> None:
    """`files` are all that the command reads. `stated` names the settings that the user has set."""
    given = _changed(settings, READING, stated)
    paths = [Path(file.path) for file in files if not (file.is_prepared or file.is_shard or file.path == BUILT_IN)]
    untold = [path for path in paths if named_format(path) is None]
    if not (given and paths):  # a prepared corpus may be given the flags that `prepare` had
        return

    kinds = {named_format(path, settings.data_format) for path in paths}
    if None in kinds:
        kinds |= {peek_format(path, settings) for path in untold} if len(untold) <= _PEEKED else {"text", "csv"}
    alike = next((each for each in (DELIMITED, JSON) if settings.data_format in each), [settings.data_format])
    if kinds.isdisjoint(alike):
        _refuse(given & {"data_format"}, f"it is for files whose names do not tell, and {paths[0]} tells another")
    if kinds.isdisjoint(DELIMITED):
        _refuse(given & {"no_header"}, "it is for CSV and TSV files, and the data has none")
    if kinds.isdisjoint(TABLES):
        _refuse(given & {"text_column"}, "no file is read as a table; if one is, name its --data-format")
    if "text" not in kinds:
        _refuse(given & {"document_break"}, "no file is plain text, and each row or record is a document")
    if kinds <= {*COLUMNAR}:
        _refuse(given & {"encoding"}, "Parquet and Arrow files are always UTF-8")


def check_sampling(files: Sequence[File], settings: DataSettings, stated: Collection[str]) -> None:
    if settings.eval_data:
        _refuse(_changed(settings, ["held_out_share"], stated), "nothing is held out when there is --eval-data")
    if any(file.is_shard for file in files):
        idle = ["mask_rate", "whole_word_masking", "short_sequence_share", "deduplicate", "keep_whitespace"]
        idle += ["eval_mask_rate"] * (not settings.eval_data)
        _refuse(_changed(settings, idle, stated), "HDF5 shards are already cut and masked")


def check_tokenizer(
    files: Sequence[File], tokenizer: Tokenizer, settings: CorpusSettings, stated: Collection[str]
) -> None:
    check_layout(files, tokenizer, settings, stated)
    if not (settings.tokenizer or any(file.is_prepared for file in files)):
        return
    if (settings.vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:  # a trained one may fall short of it too
        size = f"the tokenizer is given, and has {tokenizer.vocab_size:,} tokens"
        _refuse(_changed(settings, ["vocab_size"], stated), size)
    if tokenizer.lowers_case:
        _refuse(_changed(settings, ["cased"], stated), "the tokenizer is given, and turns text to lower case")


def _changed(settings: CorpusSettings, names: Sequence[str], stated: Collection[str]) -> set[str]:
    fields = type(settings).model_fields
    return {name for name in names if name in stated and getattr(settings, name) != fields[name].default}


def _refuse(names: set[str], reason: str) -> None:
    if names:
        raise UserError(f"{flag(min(names))} has no effect: {reason}")
