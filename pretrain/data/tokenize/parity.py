"""The check that a model will meet the same ids in use as in training."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise, zip_longest

from pretrain.config.data import CorpusSettings
from pretrain.data.arrays import offsets_of
from pretrain.data.read.documents import in_batches, read_fragments
from pretrain.data.read.find_files import File
from pretrain.data.tokenize.encode import encode
from pretrain.data.tokenize.huggingface import open_stock, stock_ids
from pretrain.data.tokenize.source import Source, locate
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_FILES, _CHARACTERS = 8, 1 << 17  # of the sample
_RARE = 0.01  # a share of passages: releases of `transformers` differ among themselves on a few odd characters
_LARGE = 1 << 31  # bytes of input, beside which importing `transformers` costs nothing

Passage = list[str]  # fragments, which stock gets in one piece


def check_ids(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer) -> None:
    """Hold our ids for a sample of the text to stock's, from the tokenizer as we save it and as it was given.

    Importing `transformers` takes longer than tokenizing a small corpus. So there, the pipelines that stock is known
    to run unchanged are spared: those that were trained here, and BERT's own.
    """
    source = None
    if settings.tokenizer:
        with suppress(UserError):  # the hub is out of reach, and the cache has only our copy
            source = locate(settings.tokenizer)
    is_known = not settings.tokenizer or (
        tokenizer.is_plain_bert and (not source or source.kind == "bert" or not source.stock_class)
    )
    if is_known and sum(file.size for file in files) < _LARGE:
        return
    _compare_all(_sample(files, settings, tokenizer), source, settings, tokenizer)


def _compare_all(
    passages: list[Passage], source: Source | None, settings: CorpusSettings, tokenizer: Tokenizer
) -> None:
    if not passages:
        return
    ids, lengths, _ = encode(list(chain.from_iterable(passages)), tokenizer, settings.keep_whitespace, by_word_from=0)
    bounds = offsets_of(lengths)[[0, *accumulate(map(len, passages))]]
    ours, texts = [ids[start:stop].tolist() for start, stop in pairwise(bounds)], list(map("".join, passages))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(folder)
        saved = stock_ids(
            open_stock(replace(locate(folder), name=settings.tokenizer or "")), texts, add_special_tokens=True
        )
    framed = [[tokenizer.cls_id, *each, tokenizer.sep_id] for each in ours]
    _compare(framed, saved, tokenizer, "the tokenizer as it would be saved", "use another --tokenizer")
    # Stock lower-cases any vocab.txt that is not configured, where we go by --cased and by its words.
    if source and source.stock_class and not (tokenizer.is_plain_bert and "do_lower_case" not in source.config):
        advice = "load it with AutoTokenizer, and give the folder that its save_pretrained writes"
        _compare(ours, stock_ids(open_stock(source), texts), tokenizer, source.name, advice)


def _compare(ours: list[list[int]], stock: list[list[int]], tokenizer: Tokenizer, what: str, advice: str) -> None:
    if not (different := [pair for pair in zip(ours, stock, strict=True) if pair[0] != pair[1]]):
        return
    first = next(place for place, (one, other) in enumerate(zip_longest(*different[0])) if one != other)
    mine, theirs = ([tokenizer.token(id) for id in ids[first : first + 4]] for ids in different[0])
    message = (
        f"stock transformers gives other ids from {what} for {len(different)} of {len(ours)} passages of the text, "
        f"such as {theirs} where training would see {mine}"
    )
    if len(different) > _RARE * len(ours):
        raise UserError(f"{message}: {advice}")
    log.warning("%s", message)


def _sample(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer) -> list[Passage]:
    """From the starts of files spread over the list. A literal special token is text to us alone, so none holds one."""
    chosen = files[:: -(-len(files) // _FILES)]
    passages: list[Passage] = []
    for file in chosen:
        is_open = False
        for text, ends in next(in_batches(read_fragments([file], settings), _CHARACTERS // len(chosen)), []):
            if is_open and text[:1].isspace() and len(passages[-1]) == 1:
                passages[-1].append(text)
            else:
                passages.append([text])
            is_open = not ends
    specials = [tokenizer.token(id) for id in tokenizer.special_ids]
    return [each for each in passages if each[0] and not any(name in text for text in each for name in specials)]
