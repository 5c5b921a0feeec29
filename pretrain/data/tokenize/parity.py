"""The check that stock `transformers` will give a saved model the same ids as training did."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise, zip_longest
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.data.arrays import offsets_of
from pretrain.data.read.documents import in_batches, read_fragments
from pretrain.data.read.find_files import File
from pretrain.data.tokenize.encode import encode
from pretrain.data.tokenize.huggingface import auto_tokenizer, stock_ids
from pretrain.data.tokenize.locate import locate
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_FILES, _CHARACTERS = 8, 1 << 17  # of the sample
_RARE = 0.01  # a share of passages: releases of `transformers` differ among themselves on a few odd characters
_LARGE = 1 << 31  # bytes of input, beside which importing `transformers` costs nothing

Passage = list[str]  # fragments, which stock gets in one piece


def check_ids(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer) -> None:
    """Compare our ids for a sample of the text with stock's, from the tokenizer as we save it and as it was given.

    Importing `transformers` takes longer than tokenizing a small corpus. So for a small one, the check skips the
    pipelines that stock is known to run unchanged: those that were trained here, and BERT's own.
    """
    given = None
    if settings.tokenizer:
        if Path(settings.tokenizer, "checkpoint.json").is_file():
            return  # a resumed run has to go on with the ids that it was trained on
        with suppress(UserError):  # the hub is out of reach, and the cache has only our copy
            given = locate(settings.tokenizer)
    is_known = not settings.tokenizer or (
        tokenizer.is_plain_bert and (not given or given.kind == "bert" or not given.stock_class)
    )
    if is_known and sum(file.size for file in files) < _LARGE:
        return
    if not (passages := _sample(files, settings, tokenizer)):
        return
    ids, lengths, _ = encode(list(chain.from_iterable(passages)), tokenizer, settings.keep_whitespace, by_word_from=0)
    bounds = offsets_of(lengths)[[0, *accumulate(map(len, passages))]]
    ours, texts = [ids[start:stop].tolist() for start, stop in pairwise(bounds)], list(map("".join, passages))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(folder)
        stock = auto_tokenizer(replace(locate(folder), name=settings.tokenizer or ""))
        saved = stock_ids(stock, texts, add_special_tokens=True)
    framed = [[tokenizer.cls_id, *each, tokenizer.sep_id] for each in ours]
    _compare(framed, saved, tokenizer, "the tokenizer as it would be saved", "use another --tokenizer")
    if not given or not given.stock_class or given.is_saved_by_us:
        return
    # Stock lower-cases any vocab.txt that is not configured, where we go by --cased and by its words.
    if not tokenizer.is_plain_bert or "do_lower_case" in given.config:
        advice = "load it with AutoTokenizer, and give the folder that its save_pretrained writes"
        _compare(ours, stock_ids(auto_tokenizer(given), texts), tokenizer, given.name, advice)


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
    """From the starts of several files. None holds a literal special token, which only we take as text."""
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
