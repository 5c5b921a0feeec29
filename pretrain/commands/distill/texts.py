"""The texts on which a student imitates its teacher."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from pretrain.commands.distill import DistillSettings
from pretrain.data.arrays import Ints, draw, offsets_of, ranges
from pretrain.data.read.labelled import beir_corpus, has_titles
from pretrain.data.sampling.queries import draw_queries, rarity_of
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts, encode_texts, joined, laid_out, special_count
from pretrain.tasks.heads import TagHead
from pretrain.tasks.ranking import Pool, best_by_bm25
from pretrain.tasks.read.beir import titled_text
from pretrain.tasks.read.unlabelled import Reading, UnlabelledRows
from pretrain.tasks.search_heads import SearchHead
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.token_checks import Rows, check_texts
from pretrain.tasks.trained import Trained
from pretrain.tasks.windows import equal_parts

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_CHARACTERS = 400_000, 50_000_000  # since the teacher's answers to all are held in memory
_FEWEST_ROWS, _MOST_HELD_OUT = 20, 1000
_SENTENCES = 0.15  # of the queries; the others are crops
_CANDIDATES, _POOL = 3, 4096  # for a reranker's query, and the passages that they are found among


@dataclass(frozen=True)
class Texts:
    training: Rows
    held_out: Rows
    are_words: bool  # each row is a list of words

    @property
    def are_pairs(self) -> bool:
        return len(self.training[0]) == 2 and not self.are_words


def read_texts(model: Trained, trained_on: Sequence[str], settings: DistillSettings) -> Texts:
    sources = [each for path in settings.data if (each := _open(path, model.task, trained_on, settings)).columns]
    if len({(len(each.columns), each.has_words) for each in sources}) > 1:
        raise UserError("the files of --data hold different kinds of text, such as single texts and pairs: give one")
    rows = _sample(chain.from_iterable(map(_rows, sources)))
    if len(rows) < _FEWEST_ROWS:
        raise UserError(
            f"--data has {len(rows)} different texts, and a student needs thousands: give one a line, row or file"
        )
    held = min(max(2, len(rows) // 20), _MOST_HELD_OUT)
    return Texts(rows[held:], rows[:held], sources[0].has_words)


def _open(path: Path, task: str, trained_on: Sequence[str], settings: DistillSettings) -> UnlabelledRows:
    """--text-column and --no-header may be meant for --test alone: a search has two columns, and plain text none."""
    path = beir_corpus(path.expanduser()) or path
    is_plain = path.is_dir() or ".txt" in path.suffixes
    for_test = settings.test and (is_plain or (task == "search" and len(settings.text_column) > 1))
    columns, no_header = ((), False) if for_test else (settings.text_column, settings.no_header)
    return UnlabelledRows(path, task, trained_on, Reading(columns, no_header, settings.data_format, settings.encoding))


def _rows(source: UnlabelledRows) -> Iterator[tuple[str, ...]]:
    for row, texts in source:
        if source.columns == ("text",) and texts and has_titles(row):
            yield (titled_text(source.path, row),)
        elif texts:
            yield tuple(text.strip() for text in texts)


def _sample(rows: Iterable[tuple[str, ...]]) -> Rows:
    """The different rows in the order of their hashes. Of too many, it keeps those with the lowest."""
    kept: dict[int, tuple[str, ...]] = {}
    limit, size = 1 << 64, 0
    for row in rows:
        if (key := xxhash.xxh3_64_intdigest("\0".join(row).encode())) < limit and key not in kept:
            kept[key], size = row, size + sum(map(len, row))
            while len(kept) > _MOST_ROWS or size > _MOST_CHARACTERS:
                limit = limit * 3 // 4
                kept = {key: row for key, row in kept.items() if key < limit}
                size = sum(map(len, chain.from_iterable(kept.values())))
    if limit < 1 << 64:
        log.info("Sample   %.3g%% of the texts are used, which is as many as are held in memory", 100 * limit / 2**64)
    return [kept[key] for key in sorted(kept)]


def encode(model: Trained, rows: Rows, *, are_words: bool, reranks: bool, seed: int) -> EncodedTexts:
    """An embedder also gets queries that are drawn from the texts, and a reranker gets those with passages."""
    head, setup, texts = model.head, model.setup, [row[0] for row in rows]
    if isinstance(head, TagHead):
        return head.encode(rows, setup) if are_words else head.encode_raw(texts, setup)
    if isinstance(head, SearchHead):
        passages = head.encode_passages(texts, setup)
        plain = encode_texts(setup.tokenizer, setup.config, [texts], setup.max_length)
        queries = [[query] for _, query in _queries(plain, setup, seed, 30)]
        return joined([passages, *([laid_out(setup.tokenizer, setup.config, queries)] if queries else [])])
    if len(rows[0]) == 2:
        return head.encode([[setup.pooling.default_prompt + first, second] for first, second in rows], setup)
    check_texts(rows, setup)
    if not reranks:
        return equal_parts(setup, texts)[0]
    return joined([_pairs(texts[first : first + _POOL], setup, seed) for first in range(0, len(texts), _POOL)])


def _queries(passages: EncodedTexts, setup: TextSetup, seed: int, tokens_apart: int) -> list[tuple[int, Ints]]:
    """Each with its prompt, and the number of its passage."""
    tokenizer, lengths = setup.tokenizer, np.diff(passages.offsets) - 2
    ids, filled = passages.ids[ranges(passages.offsets[:-1] + 1, lengths)], np.flatnonzero(lengths)
    rarity, offsets = rarity_of(np.bincount(ids, minlength=tokenizer.vocab_size)), offsets_of(lengths[filled])
    found = draw_queries(tokenizer, ids, offsets, draw(seed, filled), rarity, tokens_apart, _SENTENCES)
    prompt = tokenizer.as_stock.encode_flat([setup.pooling.query_prompt.rstrip()])[0].astype(np.int64)
    room = (setup.max_length - special_count(tokenizer, 2)) // 2
    spans = zip(filled[found.owners].tolist(), found.starts, found.lengths, strict=True)
    return [(owner, np.append(prompt, ids[start : start + length])[:room]) for owner, start, length in spans]


def _pairs(texts: Sequence[str], setup: TextSetup, seed: int) -> EncodedTexts:
    """A query from each passage, with the passages that BM25 finds for it."""
    tokenizer, config = setup.tokenizer, setup.config
    passages = encode_texts(tokenizer, config, [texts], setup.max_length)
    queries = [query for _, query in _queries(passages, setup, seed, setup.max_length)]
    asked, pool = laid_out(tokenizer, config, [[each] for each in queries]), Pool([(0, passages)], len(texts), 0)
    found = best_by_bm25(asked, pool, _CANDIDATES, config.vocab_size, Group())[:, 0].long().tolist()
    inner, room = [ids[1:-1] for ids in np.split(passages.ids, passages.offsets[1:-1])], setup.max_length
    room -= special_count(tokenizer, 2)
    rows = [[query, inner[n][: room - len(query)]] for query, own in zip(queries, found, strict=True) for n in own]
    return laid_out(tokenizer, config, rows)
