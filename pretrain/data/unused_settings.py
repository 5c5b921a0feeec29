"""Settings that the given data leaves without effect. Those that the first release accepted only get a warning."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pretrain.config.data import CorpusSettings, DataSettings
from pretrain.data.read.find_files import BUILT_IN, File
from pretrain.data.read.formats import COLUMNAR, DELIMITED, JSON, TABLES, named_format, peek_format
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_PEEKED = 20  # files whose names do not tell their format
_MARKUP = (".html", ".htm", ".xml", ".rtf")
_READING = ("data_format", "no_header", "text_column", "encoding", "document_break")


def check_reading(files: Sequence[File], settings: CorpusSettings) -> None:
    """`files` are all that the command reads, for training and for evaluation."""
    paths = [Path(file.path) for file in files if not (file.is_prepared or file.is_shard or file.path == BUILT_IN)]
    if not paths:
        _warn(settings, _READING, "no file of text or table is read")
        return
    untold = [path for path in paths if named_format(path) is None]
    if markup := [path for path in untold if path.suffix.lower() in _MARKUP and settings.data_format is None]:
        log.warning("%d of the files, such as %s, are read as text with all their markup", len(markup), markup[0])
    if not _given(settings, _READING):
        return

    kinds = {named_format(path, settings.data_format) for path in paths}
    if None in kinds:
        kinds |= (
            {peek_format(path, settings) for path in untold[:_PEEKED]} if len(untold) <= _PEEKED else {"text", "csv"}
        )
    if (asked := settings.data_format) and not any(
        asked in each and kinds & {*each} for each in (DELIMITED, JSON, [asked])
    ):
        raise UserError(
            f"--data-format {asked} is for files whose names do not tell, but {paths[0]} tells another: rename it"
        )
    if settings.no_header and kinds.isdisjoint(DELIMITED):
        raise UserError("--no-header is for CSV and TSV files, and the data has none")
    if kinds.isdisjoint(TABLES):
        _warn(settings, ["text_column"], "no file is read as a table; if one is, name its --data-format")
    if "text" not in kinds and not settings.keep_whitespace:
        _warn(settings, ["document_break"], "no file is plain text, and each row or record is a document")
    if kinds <= {*COLUMNAR}:
        _warn(settings, ["encoding"], "Parquet and Arrow files are always UTF-8")


def check_sampling(files: Sequence[File], settings: DataSettings) -> None:
    if settings.eval_data:
        _warn(settings, ["held_out_share"], "nothing is held out when there is --eval-data")
    if any(file.is_shard for file in files):
        idle = ["mask_rate", "whole_word_masking", "short_sequence_share", "deduplicate", "keep_whitespace"]
        idle += ["eval_mask_rate"] * (not settings.eval_data)
        _warn(settings, idle, "HDF5 shards are already cut and masked")


def _given(settings: CorpusSettings, names: Sequence[str]) -> list[str]:
    """By value, since a stored config.yaml sets everything."""
    given = [name for name in names if getattr(settings, name) != type(settings).model_fields[name].default]
    return [name for name in given if not (name == "document_break" and settings.keep_whitespace)]


def _warn(settings: CorpusSettings, names: Sequence[str], reason: str) -> None:
    for name in _given(settings, names):
        log.warning("--%s has no effect: %s", name.replace("_", "-"), reason)
