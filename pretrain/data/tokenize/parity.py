"""The check that stock `transformers` will give a saved model the same ids as training did."""

import functools
import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise, zip_longest
from pathlib import Path
from typing import Any

from pretrain.config.data import CorpusSettings
from pretrain.data.arrays import offsets_of
from pretrain.data.read.documents import in_batches, read_fragments
from pretrain.data.read.find_files import File
from pretrain.data.tokenize.encode import encode
from pretrain.data.tokenize.huggingface import PROBES, PythonTokenizer, auto_tokenizer, stock_ids
from pretrain.data.tokenize.locate import locate
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.store.files import write_json

log = logging.getLogger(__name__)

_FILES, _CHARACTERS = 8, 1 << 17  # of the sample
_RARE = 0.01  # a share of passages: releases of `transformers` differ among themselves on a few odd characters
_LARGE = 1 << 31  # bytes of input, beside which importing `transformers` costs nothing
AS_SAVED = "the tokenizer as it would be saved"

Passage = list[str]  # fragments, which stock gets in one piece
Rows = Sequence[Sequence[int]]


@functools.lru_cache(1)
def as_saved(tokenizer: Tokenizer, model_type: str = "bert") -> Any:
    """What `AutoTokenizer` will load from the folder of such a model."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(folder)
        write_json(Path(folder, "config.json"), {"model_type": model_type})
        return auto_tokenizer(replace(locate(folder), name=f"as it would be saved with a {model_type} model"))


def hold_to_stock(ours: Rows, stock: Rows, tokenizer: Tokenizer, what: str, advice: str, rare: float = 0.0) -> None:
    """Every command's comparison of ids. It refuses a difference, but only warns of one in a `rare` share of rows."""
    if not (different := [pair for pair in zip(ours, stock, strict=True) if list(pair[0]) != list(pair[1])]):
        return
    first = next(place for place, (one, other) in enumerate(zip_longest(*different[0])) if one != other)
    mine, theirs = ([tokenizer.token(id) for id in ids[first : first + 4]] for ids in different[0])
    message = (
        f"stock transformers gives other ids from {what} for {len(different)} of {len(ours)} passages of the text, "
        f"such as {theirs} where training would see {mine}"
    )
    if len(different) > rare * len(ours):
        raise UserError(f"{message}: {advice}")
    log.warning("%s", message)


def check_probes(tokenizer: Tokenizer, stock: Any, what: str, advice: str) -> None:
    """For a command that has no text: many scripts, the added tokens, and the words that a vocabulary gained last."""
    added = (f"a {token} b{token}c" for token in tokenizer.added_tokens[-1000:])
    texts = [*PROBES, *added, tokenizer.decode(tokenizer.ordinary_ids[-50:])]
    ours = [[tokenizer.cls_id, *ids, tokenizer.sep_id] for ids in tokenizer.as_stock.encode(texts)]
    hold_to_stock(ours, stock_ids(stock, texts, add_special_tokens=True), tokenizer, what, advice)


def check_with_model(tokenizer: Tokenizer, model_type: str) -> None:
    """Beside some models, `AutoTokenizer` ignores the class that a folder names, and looks for a tokenizer.json."""
    if isinstance(tokenizer, PythonTokenizer):
        check_probes(tokenizer, as_saved(tokenizer, model_type), AS_SAVED, "use another --model or --tokenizer")


def check_ids(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer) -> None:
    """Compare our ids for a sample of a corpus with stock's, from the tokenizer as we save it and as it was given.

    Importing `transformers` takes longer than tokenizing a small corpus. So for a small one, the check skips the
    pipelines that stock is known to run unchanged: those that were trained here, and BERT's own without added tokens.
    """
    given = None
    if settings.tokenizer:
        if Path(settings.tokenizer, "checkpoint.json").is_file():
            return  # a resumed run has to go on with the ids that it was trained on
        with suppress(UserError):  # the hub is out of reach, and the cache has only our copy
            given = locate(settings.tokenizer)
    is_bert = tokenizer.is_plain_bert and (not given or given.kind == "bert" or not given.stock_class)
    is_ours = tokenizer.splits_at_spaces and given and given.is_saved_by_us
    is_known = not settings.tokenizer or ((is_bert or is_ours) and len(tokenizer.added_tokens) <= len(tokenizer.roles))
    if is_known and sum(file.size for file in files) < _LARGE:
        return
    if not (passages := _sample(files, settings, tokenizer)):
        return
    ids, lengths, _ = encode(list(chain.from_iterable(passages)), tokenizer, settings.keep_whitespace, by_word_from=0)
    bounds = offsets_of(lengths)[[0, *accumulate(map(len, passages))]]
    ours, texts = [ids[start:stop].tolist() for start, stop in pairwise(bounds)], list(map("".join, passages))
    framed = [[tokenizer.cls_id, *each, tokenizer.sep_id] for each in ours]
    saved = stock_ids(as_saved(tokenizer), texts, add_special_tokens=True)
    hold_to_stock(framed, saved, tokenizer, AS_SAVED, "use another --tokenizer", _RARE)
    if not given or not given.stock_class or given.is_saved_by_us:
        return
    # Stock lower-cases any vocab.txt that is not configured, where we go by --cased and by its words.
    if not tokenizer.is_plain_bert or "do_lower_case" in given.config:
        advice = "load it with AutoTokenizer, and give the folder that its save_pretrained writes"
        hold_to_stock(ours, stock_ids(auto_tokenizer(given), texts), tokenizer, given.name, advice, _RARE)


def _sample(files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer) -> list[Passage]:
    """From the starts of several files. None holds a special token that only we take as text."""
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
    specials = set(map(tokenizer.token, tokenizer.special_ids)).difference(tokenizer.markers)
    return [each for each in passages if each[0] and not any(name in text for text in each for name in specials)]
