"""Adding a corpus's frequent words to a published tokenizer.

They become entries of its vocabulary. An "added token" would be cut out of the middle of any word that contains it.
"""

import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import tokenizers

from pretrain.config.data import DataSettings
from pretrain.data.cache import build_once, cache_folder, read_record
from pretrain.data.read.documents import reading_key
from pretrain.data.read.find_files import evaluation_files, merged, training_files
from pretrain.data.tokenize.loading import load_tokenizer
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.data.tokenize.train_subwords import count_words, split_words
from pretrain.data.tokenize.train_vocabulary import sample_text
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.digests import digest
from pretrain.store.files import write_json

log = logging.getLogger(__name__)

Pieces = dict[int, list[int]]  # a new word's id -> the ids that it used to be split into
Spec = dict[str, Any]  # tokenizer.json

VERSION = 1
_RECORD = "extension.json"
_LEAST_COUNT = 10  # a rarer word is better served by its pieces, which are trained already
_LONGEST = 40  # characters
_MARGIN = 1e-3  # of a Unigram score


def extend_tokenizer(base: Tokenizer, count: int, settings: DataSettings, group: Group) -> tuple[str, Pieces]:
    """Collective. The folder of `base` with up to `count` more words, the same ones every time for the same text."""
    files = merged(training_files(settings, group))
    if ready := [file for file in files if file.is_prepared or file.is_shard]:
        raise UserError(f"--extend-vocab needs the raw text, but {ready[0].path} is tokenized already")
    if settings.eval_data:  # its words would get rows that training never reaches
        held_out = set(merged(evaluation_files(settings.eval_data, settings, group)))
        files = [file for file in files if file not in held_out] or files
    key = digest(["extended", VERSION, base.fingerprint, reading_key(files, settings), count])
    folder = cache_folder(settings.cache_dir, group) / "tokenizers" / key

    def write(into: Path) -> None:
        base.save(into)
        record = _extend(into / "tokenizer.json", base.vocab_size, count, lambda: sample_text(files, settings))
        load_tokenizer(into).save(into)  # brings vocab.txt up to date
        write_json(into / _RECORD, {"version": VERSION, **record})

    def build() -> dict[str, Any]:
        build_once(folder, write)
        return read_record(folder / _RECORD, VERSION)

    record = group.on_root(build)
    added = len(record["pieces"])
    if added < count:
        log.warning("--extend-vocab %d: only %d split words occur %d times or more", count, added, _LEAST_COUNT)
    if added:
        examples = ", ".join(record["examples"])
        log.info("Added %d words (%s), which shorten the text by %.1f%%", added, examples, 100 * record["saving"])
    return str(folder), dict(enumerate(record["pieces"], base.vocab_size))


def _extend(path: Path, size: int, count: int, sample: Callable[[], list[str]]) -> dict[str, Any]:
    """Rewrite a tokenizer.json that has `size` tokens."""
    base = tokenizers.Tokenizer.from_file(str(path))
    spec: Spec = json.loads(base.to_str())
    _check_kind(spec, base)
    units = count_words(sample(), lambda text: split_words(base, f" {text}"))  # as a word stands in running text
    before = _lengths(base, list(units))
    candidates = _candidates(units, base, spec["model"]["type"])
    while True:
        chosen = dict(islice(candidates.items(), count))
        extended = tokenizers.Tokenizer.from_str(json.dumps(_with_words(spec, chosen, size)))
        after = _lengths(extended, list(units))
        # WordPiece takes the longest entry that begins a word, even where the rest then falls into more pieces.
        worse = [unit for unit, old, new in zip(units, before, after, strict=True) if old and not 0 < new <= old]
        if not (harmful := {word for word in chosen for unit in worse if unit.startswith(word)}):
            break
        candidates = {word: pieces for word, pieces in candidates.items() if word not in harmful}
    for id, word in enumerate(chosen, size):
        if [token.id for token in extended.model.tokenize(word)] != [id]:
            raise UserError(f"--extend-vocab cannot extend this tokenizer: it does not take {word!r} as one token")
    extended.save(str(path))
    known = [(times * old, times * new) for times, old, new in zip(units.values(), before, after, strict=True) if old]
    return {
        "pieces": list(chosen.values()),
        "examples": [extended.decode([id]).strip() for id in range(size, size + min(8, len(chosen)))],
        "saving": 1 - sum(new for _, new in known) / max(1, sum(old for old, _ in known)),
    }


def _check_kind(spec: Spec, base: tokenizers.Tokenizer) -> None:
    kind, splitter = spec["model"]["type"], spec["pre_tokenizer"] or {"type": "no"}
    steps = splitter.get("pretokenizers", [splitter])
    names = [step["type"] for step in steps]
    if kind == "WordPiece" and names != ["no"]:
        return
    if kind == "Unigram" and names[-1] == "Metaspace" and (len(names) > 1 or steps[-1]["split"]):
        return
    if kind == "BPE" and names == ["ByteLevel"] and splitter["use_regex"] and not spec["model"]["end_of_word_suffix"]:
        # Looking whole words up first must change nothing for the entries that are already there.
        for entry in spec["model"]["vocab"]:
            if len(base.model.tokenize(entry)) > 1 and len(split_words(base, base.decoder.decode([entry]))) == 1:
                raise UserError(f"--extend-vocab cannot extend this BPE tokenizer: its merges never make {entry!r}")
        return
    raise UserError(
        f"--extend-vocab cannot extend a {kind} tokenizer with {' + '.join(names)} pre-tokenizer, "
        "only WordPiece, RoBERTa's byte-level BPE and XLM-R's Unigram"
    )


def _lengths(tokenizer: tokenizers.Tokenizer, units: Sequence[str]) -> list[int]:
    """How many tokens each unit has, or 0 where WordPiece cannot finish it and calls it unknown."""
    model = tokenizer.model
    unknown = [model.unk_token] if isinstance(model, tokenizers.models.WordPiece) else None
    splits = ([token.value for token in model.tokenize(unit)] for unit in units)
    return [0 if pieces == unknown else len(pieces) for pieces in splits]


def _candidates(units: Counter[str], base: tokenizers.Tokenizer, kind: str) -> dict[str, list[int]]:
    """Split words and their pieces. Those that would save the most tokens come first."""
    words: Counter[str] = Counter()
    for unit, times in units.items():
        # Unigram's units keep their punctuation.
        words[unit[0] + "".join(takewhile(_is_letter, unit[1:])) if kind == "Unigram" else unit] += times
    specials, found = set(base.get_added_tokens_decoder()), []
    for word, times in words.items():
        if times >= _LEAST_COUNT and base.token_to_id(word) is None:
            pieces = [token.id for token in base.model.tokenize(word)]
            text = base.decoder.decode([word]).strip() if kind != "WordPiece" else word
            if _is_word(text) and len(pieces) > 1 and specials.isdisjoint(pieces):
                found.append((-times * (len(pieces) - 1), word, pieces))
    return {word: pieces for _, word, pieces in sorted(found)}


def _is_word(text: str) -> bool:
    return 1 < len(text) <= _LONGEST and _is_letter(text[0]) and all(_is_letter(c) or c.isdigit() for c in text)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def _with_words(spec: Spec, words: dict[str, list[int]], size: int) -> Spec:
    # Added tokens are numbered on from the vocabulary, so they join it in order to keep their ids.
    model, added = dict(spec["model"]), {token["content"]: token["id"] for token in spec["added_tokens"]}
    if model["type"] == "Unigram":
        beyond = sorted((id, token) for token, id in added.items() if id >= len(model["vocab"]))
        old = model["vocab"] + [[token, 0.0] for _, token in beyond]
        # Just above its pieces' score, a word wins only where those very pieces would have been chosen.
        model["vocab"] = old + [[word, sum(old[id][1] for id in ids) + _MARGIN] for word, ids in words.items()]
    else:
        model["vocab"] = model["vocab"] | added | {word: id for id, word in enumerate(words, size)}
    if model["type"] == "BPE":
        model["ignore_merges"] = True  # a whole word is looked up before any merging, so no merge has to lead to it
    return spec | {"model": model}
