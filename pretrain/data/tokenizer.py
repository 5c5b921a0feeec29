"""A tokenizer, and what masking and pairing need to know about its tokens."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from pretrain.data.arrays import Flags, Ints, digest, offsets_of
from pretrain.files import write_json, write_text

# The kinds of place at which text can be cut, from worst to best.
INSIDE_WORD, WORD, SENTENCE = 0, 1, 2

_STOPS = ".!?…。！？｡؟۔।॥።։"
_CLOSERS = "\"')]”’»」』）"
_ABBREVIATIONS = ("mr", "mrs", "ms", "dr", "prof", "st", "vs", "fig", "al", "e", "g")
_IDEOGRAPH = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


class Tokenizer:
    """Wraps a `tokenizers` pipeline. `roles` names its special tokens, as tokenizer_config.json does."""

    def __init__(self, backend: tokenizers.Tokenizer, roles: Mapping[str, str]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens(sorted(set(roles.values()) - _special_tokens(backend).keys()))
        self._backend = backend
        self._roles = dict(roles)
        vocabulary = backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.pad_id: int = vocabulary[roles["pad_token"]]
        self.cls_id: int = vocabulary[roles["cls_token"]]
        self.sep_id: int = vocabulary[roles["sep_token"]]
        self.mask_id: int = vocabulary[roles["mask_token"]]
        self.unk_id: int | None = vocabulary[roles["unk_token"]] if "unk_token" in roles else None
        self.special_ids: tuple[int, ...] = tuple(sorted(_special_tokens(backend).values()))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids, wherever they were loaded from."""
        spec = self._spec()
        model, normalizer = spec["model"], spec["normalizer"]
        if normalizer and normalizer["type"] == "BertNormalizer" and normalizer["strip_accents"] is None:
            normalizer["strip_accents"] = normalizer["lowercase"]
        # Only fields that decide ids, since releases of `tokenizers` add others. Scores lose digits in JSON.
        vocabulary = [piece for piece, _ in model["vocab"]] if model["type"] == "Unigram" else model["vocab"]
        added = [(token["id"], token["content"]) for token in spec["added_tokens"]]
        return digest([normalizer, spec["pre_tokenizer"], vocabulary, model.get("merges"), added, self._roles])

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        """Ids without special tokens. A literal "[MASK]" is text like any other."""
        ids, lengths = self.encode_flat(texts)
        return np.split(ids.astype(np.int64), offsets_of(lengths)[1:])[:-1]

    def encode_flat(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], Ints]:
        """The ids of all texts end to end, and how many each text has."""
        encodings = self._encoder.encode_batch_fast(list(texts), add_special_tokens=False)
        lengths = np.fromiter(map(len, encodings), dtype=np.int64, count=len(encodings))
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return np.fromiter(ids, dtype=np.uint32, count=int(lengths.sum())), lengths

    def decode(self, ids: Sequence[int] | NDArray[Any]) -> str:
        return str(self._backend.decode([int(each) for each in ids], skip_special_tokens=False))

    def token(self, id: int) -> str:
        return self._backend.id_to_token(int(id)) or ""

    def save(self, folder: Path | str, max_length: int | None = None, **options: Any) -> None:
        """Write files that stock `transformers` loads. `max_length` is the model's number of positions."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        spec = self._spec()
        # The generic class takes tokenizer.json as it is; the named ones rebuild the pipeline from their options.
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **self._roles, **options}
        normalizer = spec["normalizer"] or {}
        if spec["model"]["type"] == "WordPiece" and normalizer.get("type") == "BertNormalizer":
            config |= {
                "tokenizer_class": "BertTokenizer",
                "do_lower_case": normalizer["lowercase"],
                "strip_accents": normalizer["strip_accents"],
                "tokenize_chinese_chars": normalizer["handle_chinese_chars"],
            }
            words = range(max(spec["model"]["vocab"].values()) + 1)
            write_text(folder / "vocab.txt", "".join(f"{self.token(each)}\n" for each in words))
        if max_length:
            config["model_max_length"] = max_length
        write_text(folder / "tokenizer.json", self._backend.to_str())
        write_json(folder / "tokenizer_config.json", config)

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether the ids of a text are surely those of its words, each tokenized alone."""
        backend = self._backend
        return (
            isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer)
            and isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer)
            and not any(re.search(r"\s", token.content) for token in backend.get_added_tokens_decoder().values())
        )

    @cached_property
    def ordinary(self) -> Flags:
        """[vocab]: the tokens that may be targets or random replacements."""
        flags = np.ones(self.vocab_size, dtype=bool)
        flags[list(self.special_ids)] = False
        return flags

    @cached_property
    def ordinary_ids(self) -> Ints:
        return np.flatnonzero(self.ordinary)

    def word_starts(self, ids: Ints) -> Flags:
        """Whether each token of running text begins a word."""
        begins, finishes = self._traits[:2]
        starts: Flags = begins[ids]
        starts[1:] |= finishes[ids[:-1]]
        return starts

    def breaks(self, ids: Ints) -> NDArray[np.uint8]:
        """The kind of place just before each token of running text.

        Sentences are found from punctuation, not from lines, so hard-wrapped prose is not cut at its margin.
        """
        ids = ids.astype(np.intp, copy=False)
        starts, (stops, closers, abbreviations) = self.word_starts(ids), self._traits[2:].take(ids, axis=1)
        ended = np.zeros(len(ids), dtype=bool)
        ended[1:] = stops[:-1]
        ended[2:] &= ~abbreviations[:-2]
        ended[2:] |= stops[:-2] & closers[1:-1]
        kinds: NDArray[np.uint8] = starts.astype(np.uint8) + (starts & ended & ~stops & ~closers)
        return kinds

    @cached_property
    def _traits(self) -> Flags:
        """[5, vocab]: always begins a word, always finishes one, is a stop, closes a quotation, is an abbreviation."""
        model, ids = self._backend.model, range(self.vocab_size)
        if isinstance(model, tokenizers.models.WordPiece):
            texts = [self.token(each) for each in ids]
            prefix = model.continuing_subword_prefix
            begins = [not text.startswith(prefix) for text in texts]
            finishes = [False] * len(texts)
        else:
            # These mark the space before a word, and punctuation or an ideograph has none.
            texts = [self._backend.decode([each], skip_special_tokens=False).strip() for each in ids]
            finishes = [_stands_alone(text[-1:]) for text in texts]
            begins = [self.token(each)[:1] in "Ġ▁ " or _stands_alone(texts[each][:1]) for each in ids]
        stops = [text.rstrip(_CLOSERS).endswith(tuple(_STOPS)) for text in texts]
        closers = [bool(text) and not text.strip(_CLOSERS) for text in texts]
        abbreviations = [first and text.lower() in _ABBREVIATIONS for first, text in zip(begins, texts, strict=True)]
        traits = np.array([begins, finishes, stops, closers, abbreviations], dtype=bool)
        traits[:2, [each for each in self.special_ids if each != self.unk_id]] = True
        return traits

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        """A copy that never finds a special token in the text."""
        spec = self._spec()
        if spec["model"]["type"] == "Unigram":
            # Its model matches "<s>" by itself. No text matches a piece with a space, which becomes "▁" first.
            for entry in spec["model"]["vocab"]:
                if entry[0] in self._special_names:
                    entry[0] += " "
            spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
        encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        encoder.encode_special_tokens = True
        return encoder

    @cached_property
    def _special_names(self) -> set[str]:
        return set(_special_tokens(self._backend))

    def _spec(self) -> dict[str, Any]:
        spec: dict[str, Any] = json.loads(self._backend.to_str())
        return spec


def _special_tokens(backend: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: id for id, token in backend.get_added_tokens_decoder().items() if token.special}


def _stands_alone(character: str) -> bool:
    if character in ("", "\ufffd"):  # a bare space, or some of a character's bytes
        return False
    return bool(_IDEOGRAPH.match(character)) or not (character.isalnum() or _is_mark(character))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")
