"""Streams rows through a model in blocks. The ranks take the blocks in turn, and rank 0 writes them in order."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from pretrain.commands.predict import PredictSettings
from pretrain.data import column_key, prefetch
from pretrain.data.read.delimited import Row
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.store.locate import agree_on_source
from pretrain.tasks.answering import Answering
from pretrain.tasks.onnx_network import is_onnx_folder
from pretrain.tasks.predictors import Block, Predictor, predictor
from pretrain.tasks.read.unlabelled import Example, Reading, UnlabelledRows
from pretrain.tasks.record import read_record
from pretrain.tasks.results import check_new
from pretrain.tasks.row_files import RowFormat, new_row_file
from pretrain.tasks.task import listed
from pretrain.tasks.trained import Trained, open_trained
from pretrain.ticker import Ticker
from pretrain.units import counted

log = logging.getLogger(__name__)

_BLOCK = {"cpu": 1 << 15, "cuda": 1 << 21}  # characters
_OF_A_ROW = 32  # characters that each row counts for, beside its text
_HELD = 16  # times the size of a block, which its other columns may fill
_SAMPLE = 200  # rows
_MOST_COLUMNS = 10_000
_NOT_WRITTEN = (".parquet", ".arrow", ".feather", ".xlsx", ".npy", ".npz", ".gz", ".bz2", ".xz", ".zst", ".zip")
_GIVES = {"score": "a score", "answers": "an answer", "search": "a vector"}


@dataclass
class _Survey:
    """What a first pass over the files finds. Bad input fails there, and not after hours of work."""

    rows: int = 0
    empty: int = 0
    blocks: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    sample: list[Sequence[str]] = field(default_factory=list)


def predict_rows(settings: PredictSettings, group: Group) -> dict[str, Any]:
    """Collective."""
    if settings.predictions.suffix.lower() in _NOT_WRITTEN:
        raise UserError(f"--predictions {settings.predictions}: end its name in .jsonl, .csv or .tsv")
    group.on_root(lambda: check_new(settings.predictions, "--predictions"))
    source, group.stall_timeout = agree_on_source(settings.model, settings.step, group), settings.stall_timeout
    device = _device(source.location, settings, group)
    model = open_trained(source.location, settings, group, settings.max_seq_length)
    model.require_one_score()
    trained_on = group.on_root(lambda: record.text_columns if (record := read_record(source.location)) else [])
    sources = group.build(lambda: _open(model, trained_on, settings))
    answers, size = _predictor(model, sources[0], settings), _BLOCK[device.type]
    found = group.build(lambda: _survey(sources, size))
    if len(set(group.gather(found.rows))) > 1:
        raise UserError("the ranks read different numbers of rows from --data: is it still being written?")
    group.on_root(lambda: answers.check(found.sample))
    names = _kept_names(found.columns, answers.columns)
    layout = RowFormat(settings.predictions, [*names.values(), *answers.columns])
    answering = Answering(model, device, settings.precision, settings.micro_batch_size, group)

    blocks = islice(_blocks(islice(chain(*sources), found.rows), size), group.rank, None, group.size)

    def encode(_round: int) -> tuple[list[Example], Block | None]:
        texts = [each.texts for each in examples if each.texts] if (examples := next(blocks, [])) else []
        return examples, answers.encode(texts) if texts else None

    def lines(examples: list[Example], block: Block | None) -> tuple[str, int, int]:
        new = iter(answering.attempt(lambda run: answers.rows(block, run)) if block else ())
        rows = (
            _renamed(row, names) | (next(new) if texts else dict.fromkeys(answers.columns)) for row, texts in examples
        )
        return "".join(map(layout.line, rows)), len(examples), block.truncated if block else 0

    ticker, started, done, truncated = Ticker("row", found.rows), time.perf_counter(), 0, 0
    rounds = range(-(-found.blocks // group.size))
    with ExitStack() as stack, closing(prefetch(encode, rounds)) as encoded:
        file = group.build(lambda: None if group.rank else stack.enter_context(new_row_file(settings.predictions)))

        def write(texts: Iterable[str]) -> None:
            if file:
                file.writelines(texts)

        group.on_root(partial(write, [layout.header()]))
        for _ in rounds:
            texts, counts, cut = zip(*group.each(lambda: lines(*next(encoded))), strict=True)
            group.on_root(partial(write, texts))
            done, truncated = done + sum(counts), truncated + sum(cut)
            ticker.tick(f"{done / (time.perf_counter() - started):,.0f} rows/s", sum(counts))
        if done != found.rows:
            raise UserError(f"--data had {found.rows:,} rows at first, and then {done:,}, so nothing is written")
        group.on_root(stack.close)
    if truncated:
        log.warning("%s of %s were cut to %d tokens", f"{truncated:,}", counted(done, "row"), model.setup.max_length)
    result = source.describe() | {"predictions": str(settings.predictions.expanduser().absolute())}
    result |= {"columns": list(answers.columns), "rows": done, "empty": found.empty, "truncated": truncated}
    return result | {"rows_per_second": round(done / (time.perf_counter() - started), 1)}


def _device(location: str, settings: PredictSettings, group: Group) -> torch.device:
    if not group.on_root(lambda: is_onnx_folder(location)):
        return take_device(settings.device, group, share=settings.share_gpus)
    if settings.device == "cuda" or settings.precision:
        raise UserError(f"{location} is an ONNX export, which runs on the CPU as it is: drop --device and --precision")
    return take_device("cpu", group)


def _open(model: Trained, trained_on: Sequence[str], settings: PredictSettings) -> list[UnlabelledRows]:
    reading = Reading(settings.text_column, settings.no_header, settings.data_format, settings.encoding)
    sources = [UnlabelledRows(path, model.task, trained_on, reading) for path in settings.data]
    if not (filled := [each for each in sources if each.columns]):
        raise UserError(f"--data {settings.data[0]} has no rows")
    first, labels = filled[0], model.head.labels
    for other in filled:
        if (len(other.columns), other.has_words) != (len(first.columns), first.has_words):
            raise UserError(f"{first.path} and {other.path} hold different kinds of text: give each its own command")
    log.info("Task     %s -> %s", " + ".join(first.columns), _GIVES.get(model.task) or listed(labels, model.task))
    return filled


def _predictor(model: Trained, first: UnlabelledRows, settings: PredictSettings) -> Predictor:
    setup, pooling, embeds = model.setup, model.setup.pooling, model.task == "search"
    if settings.prompt_name and not embeds:
        raise UserError(f"--prompt-name is for an embedder, and {setup.location} has a head for {model.task}")
    if settings.allow_no_answer is not None:
        if model.task != "answers":
            raise UserError(f"--allow-no-answer is for a model that answers questions, which {setup.location} does not")
        setup.answer_limits = replace(setup.answer_limits, handle_impossible_answer=settings.allow_no_answer)
    is_split = model.task in ("tags", "answers")
    if settings.windows is not None and (is_split or len(first.columns) > 1) and settings.windows != is_split:
        if is_split:
            raise UserError(f"a model for {model.task} always reads in windows: leave out --no-windows")
        raise UserError("a pair of texts is always cut: leave out --windows")
    prompt, length = {
        "query": (pooling.query_prompt, pooling.query_length),
        "document": (pooling.passage_prompt, pooling.passage_length),
    }.get(settings.prompt_name or "", (pooling.default_prompt, None))
    if not settings.prompt_name and {pooling.query_prompt, pooling.passage_prompt} != {prompt}:
        log.warning("%s has prompts for search: give --prompt-name query or --prompt-name document", setup.location)
    windows = not embeds if settings.windows is None else settings.windows
    setup.max_length = length or setup.max_length
    return predictor(model, takes_words=first.has_words, windows=windows, prompt=prompt)


def _blocks(examples: Iterable[Example], characters: int) -> Iterator[list[Example]]:
    block, size = [], 0
    for example in examples:
        block.append(example)
        held = sum(len(cell) for cell in example.row.values() if isinstance(cell, str | bytes | list))
        if (size := size + _OF_A_ROW + max(sum(map(len, example.texts)), held // _HELD)) >= characters:
            yield block
            block, size = [], 0
    yield from [block] * bool(block)


def _survey(sources: Sequence[UnlabelledRows], characters: int) -> _Survey:
    found = _Survey()
    for block in _blocks(chain(*sources), characters):
        texts = [each.texts for each in block if each.texts]
        found.sample += texts[: _SAMPLE - len(found.sample)]
        found.rows += len(block)
        found.empty += len(block) - len(texts)
        found.blocks += 1
        found.columns.update(dict.fromkeys(name for each in block for name in each.row))
        if len(found.columns) > _MOST_COLUMNS:
            raise UserError(f"the rows of --data have over {_MOST_COLUMNS:,} different columns")
    if not found.sample:
        raise UserError(f"no row of {sources[0].path} has a text under {sources[0].columns[0]!r}: see --text-column")
    if found.empty:
        log.warning("%s of %s lack a text, and get no answer", f"{found.empty:,}", counted(found.rows, "row"))
    return found


def _kept_names(columns: Iterable[str], new: Sequence[str]) -> dict[str, str]:
    """Each input column's name in the output, where the answers have the names that scripts rely on."""
    names, taken = {name: name for name in columns}, {*map(column_key, columns), *new}
    for name in (name for name in names if column_key(name) in new):
        while column_key(names[name]) in taken:
            names[name] = f"input_{names[name]}"
        log.info("Column   %r is kept as %r", name, names[name])
    return names


def _renamed(row: Row, names: dict[str, str]) -> Row:
    return {names.get(name, name): value for name, value in row.items()}
