"""A tokenizer, and what masking and pairing need to know about its tokens."""

import copy
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import models, normalizers, pre_tokenizers, processors

from pretrain.data.arrays import Flags, Ints, offsets_of
from pretrain.errors import UserError
from pretrain.store.digests import digest
from pretrain.store.files import write_json, write_text

# The kinds of place at which text can be cut, from worst to best.
INSIDE_WORD, WORD, SENTENCE = 0, 1, 2

MOST_TOKENS = 2_000_000  # twice the largest published vocabulary
LONGEST_WORD = 100  # characters; WordPiece calls a longer word unknown
JOINERS = "\u200c\u200d"  # invisible, but part of a word's spelling in Persian, Sinhala and other scripts
CONFIG = "tokenizer_config.json"
NORMALIZER_OPTIONS = {  # of that file, and their names in tokenizer.json
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}

Template = list[tuple[int | None, int, int]]  # places: (0 or 1 for a text, None for a special token; type id; its id)

_STOPS = ".!?…。！？｡؟۔।॥።։"
_CLOSERS = "\"')]”’»」』）"
_ABBREVIATIONS = ("mr", "mrs", "ms", "dr", "prof", "st", "vs", "fig", "al", "e", "g")
# Byte-level tokens for the bytes that UTF-8 uses.
_BYTES = frozenset(pre_tokenizers.ByteLevel.alphabet()) - set(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))
_IDEOGRAPH = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


class Tokenizer:
    """Wraps a `tokenizers` pipeline. `roles` names its special tokens, as tokenizer_config.json does.

    It encodes text to pretrain on, in which only training places those tokens: a literal "[MASK]" is text like any
    other. A special token without a role, such as "[DRUG]", is one token. `as_stock` is for all other text.
    """

    def __init__(self, backend: tokenizers.Tokenizer, roles: Mapping[str, str]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens(sorted(set(roles.values()) - _special_tokens(backend).keys()))
        self._backend = backend
        self.roles = dict(roles)
        vocabulary = backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        if self.vocab_size > MOST_TOKENS:
            raise UserError(f"the tokenizer has ids up to {self.vocab_size - 1:,}, past the limit of {MOST_TOKENS:,}")
        self.pad_id: int = vocabulary[roles["pad_token"]]
        self.cls_id: int = vocabulary[roles["cls_token"]]
        self.sep_id: int = vocabulary[roles["sep_token"]]
        self.mask_id: int = vocabulary[roles["mask_token"]]
        self.unk_id: int | None = vocabulary[roles["unk_token"]] if "unk_token" in roles else None
        self.special_ids: tuple[int, ...] = tuple(sorted(_special_tokens(backend).values()))
        self._as_text = frozenset(roles.values())
        if [id for _, _, id in self.template(1)] != [self.cls_id, -1, self.sep_id]:
            # Training puts these two around every text, so the saved tokenizer has to as well.
            backend.post_processor = self._post_processor(self._bert_template())

    @cached_property
    def as_stock(self) -> Self:
        """A copy that finds every special token in a text, as stock `transformers` does."""
        return self._taking_as_text(())

    def without_markers(self) -> Self:
        """A copy that finds none."""
        return self._taking_as_text(_special_tokens(self._backend))

    @property
    def markers(self) -> list[str]:
        """The special tokens that `encode` finds in a text."""
        return sorted(_special_tokens(self._backend).keys() - self._as_text)

    @property
    def added_tokens(self) -> list[str]:
        """All that stock `transformers` cuts out of a text first, special or not."""
        return [token.content for _, token in sorted(self._backend.get_added_tokens_decoder().items())]

    @cached_property
    def for_words(self) -> "Tokenizer":
        """For a list of words. Byte-level vocabularies spell a word in running text with the space before it."""
        spec = self._spec()
        steps = [step for step in _listed(spec["pre_tokenizer"]) if step["type"] == "ByteLevel"]
        if all(step["add_prefix_space"] for step in steps):
            return self
        for step in steps:
            step["add_prefix_space"] = True
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)), self.roles)

    def template(self, texts: int) -> Template:
        """How the saved tokenizer lays out one text or two. A text's id is -1."""
        word = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
        if self._backend.post_processor:
            word.post_processor = self._backend.post_processor
        laid = word.encode("a", "a" if texts == 2 else None)
        places = zip(laid.sequence_ids, laid.type_ids, laid.ids, strict=True)
        return [(text, kind, id if text is None else -1) for text, kind, id in places]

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
        return digest([normalizer, spec["pre_tokenizer"], vocabulary, model.get("merges"), added, self.roles])

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        """Ids without the tokens that `template` puts around them."""
        ids, lengths = self.encode_flat(texts)
        return np.split(ids.astype(np.int64), offsets_of(lengths)[1:])[:-1]

    def encode_flat(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], Ints]:
        """The ids of all texts end to end, and how many each text has."""
        encodings = self._encodings(self._encoder.encode_batch_fast, texts)
        lengths = np.fromiter(map(len, encodings), dtype=np.int64, count=len(encodings))
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return np.fromiter(ids, dtype=np.uint32, count=int(lengths.sum())), lengths

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[Ints, Ints, Ints]:
        """The ids of all texts end to end, the first character and the end of each, and where each text's begin."""
        ids, spans, lengths = [], [], [0]
        for start in range(0, len(texts), 256):
            encodings = self._encodings(self._encoder.encode_batch, texts[start : start + 256])
            ids.append(np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int64))
            spans.append(
                np.fromiter(chain.from_iterable(chain.from_iterable(each.offsets) for each in encodings), np.int64)
            )
            lengths += map(len, encodings)
        return np.concatenate(ids), np.concatenate(spans).reshape(-1, 2), np.cumsum(lengths)

    @staticmethod
    def _encodings(encode: Any, texts: Sequence[str]) -> list[Any]:
        try:
            return list(encode(list(texts), add_special_tokens=False))
        except Exception as error:  # `tokenizers` raises nothing narrower
            if "unk" not in str(error).lower():
                raise
            raise UserError(
                f"the tokenizer cannot spell some of the text, and has no unknown token for it ({error}): "
                "use another --tokenizer"
            ) from None

    def unknown_characters(self, texts: Sequence[str]) -> list[int]:
        """How many characters of each text become unknown tokens. Spaces do not count."""
        counts = []
        for text, encoding in zip(
            texts, self._encoder.encode_batch(list(texts), add_special_tokens=False), strict=True
        ):
            spans = (span for id, span in zip(encoding.ids, encoding.offsets, strict=True) if id == self.unk_id)
            counts.append(sum(stop - start - text.count(" ", start, stop) for start, stop in spans))
        return counts

    @cached_property
    def with_unknown(self) -> "Tokenizer":
        """One that has an unknown token wherever text is lost. A BPE without one drops the letters that it lacks."""
        model = self._backend.model
        if not isinstance(model, models.BPE) or (model.unk_token and model.unk_token == self.roles.get("unk_token")):
            return self
        is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(self._backend.pre_tokenizer))
        if is_byte_level and None not in map(model.token_to_id, _BYTES):
            return self
        spec = self._spec()
        spec["model"]["unk_token"] = unknown = model.unk_token or " unknown "
        spec["model"]["vocab"].setdefault(unknown, self.vocab_size)
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return Tokenizer(backend, self.roles | {"unk_token": unknown})

    @cached_property
    def dropped_joiners(self) -> str:
        normalizer = self._backend.normalizer
        return "".join(each for each in JOINERS if normalizer is not None and not normalizer.normalize_str(each))

    def decode(self, ids: Sequence[int] | NDArray[Any]) -> str:
        return str(self._backend.decode([int(each) for each in ids], skip_special_tokens=False))

    def token(self, id: int) -> str:
        return self._backend.id_to_token(int(id)) or ""

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @cached_property
    def model_type(self) -> str:
        """As --tokenizer-type names it."""
        name = type(self._backend.model).__name__.lower()
        if name == "bpe" and self.byte_level_prefix is None:
            tokens = self._backend.get_vocab(with_added_tokens=False).keys() - {
                token.content for token in self._backend.get_added_tokens_decoder().values()
            }
            return "characters" if all(len(token) == 1 for token in tokens) else name
        return name

    @property
    def byte_level_prefix(self) -> bool | None:
        """Whether RoBERTa's pipeline puts a space before a text, or None for another pipeline."""
        splitter = self._backend.pre_tokenizer
        is_roberta = isinstance(splitter, pre_tokenizers.ByteLevel) and splitter.use_regex
        return bool(splitter.add_prefix_space) if is_roberta else None

    def save(self, folder: Path | str, max_length: int | None = None, **options: Any) -> None:
        """Write files that stock `transformers` loads. `max_length` is the model's number of positions."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        spec = self._spec()
        # The generic class takes tokenizer.json as it is; the named ones rebuild the pipeline from their options.
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **self.roles, **options}
        # A BERT pipeline with further steps keeps that class's options and outputs, since a program may name it.
        for step in _listed(spec["normalizer"]):
            if step["type"] == "BertNormalizer":
                config |= {option: step[name] for option, name in NORMALIZER_OPTIONS.items()}
                config.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
        if self.is_plain_bert:
            config["tokenizer_class"] = "BertTokenizer"
        else:
            config |= {"bos_token": self.roles["cls_token"], "eos_token": self.roles["sep_token"]}
        if any(step.get("add_prefix_space") for step in _listed(spec["pre_tokenizer"])):
            config["add_prefix_space"] = True  # or transformers 4 turns it off
        if spec["model"]["type"] == "WordPiece":
            words = range(max(spec["model"]["vocab"].values()) + 1)
            write_text(folder / "vocab.txt", "".join(f"{self.token(each)}\n" for each in words))
        if max_length:
            config["model_max_length"] = max_length
        write_text(folder / "tokenizer.json", self._backend.to_str())
        write_json(folder / CONFIG, config)

    @cached_property
    def is_plain_bert(self) -> bool:
        """Whether this is the pipeline that stock `BertTokenizer` builds from a vocabulary and three options."""
        backend, model = self._backend, self._backend.model
        return (
            isinstance(model, models.WordPiece)
            and (model.continuing_subword_prefix, model.max_input_chars_per_word) == ("##", LONGEST_WORD)
            and model.unk_token == self.roles.get("unk_token")
            and isinstance(backend.normalizer, normalizers.BertNormalizer)
            and backend.normalizer.clean_text
            and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and self.template(2) == self._bert_template()
        )

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether the ids of a text are surely those of its words, each tokenized alone."""
        local = (_steps(dropping_controls_but(kept)) for kept in (JOINERS, *JOINERS))
        others = [step for step in _steps(self._backend.normalizer) if step["type"] not in ("BertNormalizer", "NFC")]
        return (
            others in ([], *local)
            and _steps(self._backend.pre_tokenizer) in ([{"type": "BertPreTokenizer"}], _steps(cutting_long_words()))
            and not any(re.search(r"\s", token) for token in self.added_tokens)
        )

    @cached_property
    def splits_before_spaces(self) -> bool:
        """The same for words that keep the single space before them, as in RoBERTa's and XLM-R's pipelines."""
        backend = self._backend
        cleaners, splitters = _steps(backend.normalizer), _steps(backend.pre_tokenizer)
        if self.byte_level_prefix is not None:
            local = {"NFC"}
        elif [step["type"] for step in splitters] == ["WhitespaceSplit", "Metaspace"]:
            local = {"NFC", "NFKC", "NFKD", "Lowercase", "StripAccents", "Precompiled"}
        else:
            return False
        added = [token for token in backend.get_added_tokens_decoder().values() if token.content not in self._as_text]
        return (
            {step["type"] for step in cleaners} <= local
            and splitters[-1].get("prepend_scheme") != "first"
            and not getattr(backend.model, "dropout", None)
            and not any(token.rstrip or re.search(r"\S\s", token.content) for token in added)
        )

    @property
    def lowers_case(self) -> bool:
        normalizer = self._backend.normalizer
        return normalizer is not None and "A" not in normalizer.normalize_str("A")

    @cached_property
    def sees_newlines(self) -> bool:
        """Whether a line break has a token, and is not taken for a space."""
        broken, spaced = (list(ids) for ids in self.encode(["a\na", "a a"]))
        return bool(broken != spaced) and broken.count(self.unk_id) <= spaced.count(self.unk_id)

    @cached_property
    def ordinary(self) -> Flags:
        """[vocab]: the tokens that may be targets or random replacements."""
        flags = np.ones(self.vocab_size, dtype=bool)
        flags[list(self.special_ids)] = False
        return flags

    @cached_property
    def ordinary_ids(self) -> Ints:
        return np.flatnonzero(self.ordinary)

    def lone_tokens(self) -> tuple[Flags, Flags]:
        """[vocab] each: the tokens that always begin a word, and those of them that are ideographs."""
        begins = self._traits[0]
        return begins, begins & np.array([bool(_IDEOGRAPH.search(self.decode([id]))) for id in range(self.vocab_size)])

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
        if isinstance(model, models.WordPiece):
            texts = [self.token(each) for each in ids]
            prefix = model.continuing_subword_prefix
            begins = [not text.startswith(prefix) for text in texts]
            finishes = [False] * len(texts)
        else:
            # These mark the space before a word, and punctuation or an ideograph has none.
            whole = [self._backend.decode([each], skip_special_tokens=False) for each in ids]
            texts, layout = [text.strip() for text in whole], ("\n", "\r", "\t")
            finishes = [_stands_alone(texts[each][-1:]) or whole[each].endswith(layout) for each in ids]
            begins = [
                self.token(each)[:1] in "Ġ▁ " or _stands_alone(texts[each][:1]) or whole[each].startswith(layout)
                for each in ids
            ]
        stops = [text.rstrip(_CLOSERS).endswith(tuple(_STOPS)) for text in texts]
        closers = [bool(text) and not text.strip(_CLOSERS) for text in texts]
        abbreviations = [first and text.lower() in _ABBREVIATIONS for first, text in zip(begins, texts, strict=True)]
        traits = np.array([begins, finishes, stops, closers, abbreviations], dtype=bool)
        traits[:2, [each for each in self.special_ids if each != self.unk_id]] = True
        return traits

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        """A copy in which only the tokens that are taken as text are special, and so never found."""
        if not self._as_text:
            return self._backend
        spec = self._spec()
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in self._as_text
        if spec["model"]["type"] == "Unigram":
            # Its model matches "<s>" by itself. No text matches a piece with a space, which becomes "▁" first.
            for entry in spec["model"]["vocab"]:
                entry[0] += " " * (entry[0] in self._as_text)
            for token in spec["added_tokens"]:
                token["content"] += " " * token["special"]
        encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        encoder.encode_special_tokens = True
        return encoder

    def _taking_as_text(self, names: Iterable[str]) -> Self:
        other = copy.copy(self)
        other._as_text = frozenset(names)
        for name in ("_encoder", "splits_before_spaces"):
            vars(other).pop(name, None)
        return other

    def _bert_template(self) -> Template:
        return [(None, 0, self.cls_id), (0, 0, -1), (None, 0, self.sep_id), (1, 1, -1), (None, 1, self.sep_id)]

    def _post_processor(self, pair: Template) -> processors.TemplateProcessing:
        pieces = [f"{self.token(id) if text is None else '$' + 'AB'[text]}:{kind}" for text, kind, id in pair]
        named = {self.token(id): id for text, _, id in pair if text is None}
        return processors.TemplateProcessing(single=pieces[:3], pair=pieces, special_tokens=list(named.items()))

    def _spec(self) -> dict[str, Any]:
        spec: dict[str, Any] = json.loads(self._backend.to_str())
        return spec


def dropping_controls_but(kept: str) -> normalizers.Normalizer:
    """BERT's cleaning, which drops the `JOINERS` with all other control characters."""
    return normalizers.Replace(tokenizers.Regex(rf"[\p{{Cc}}\p{{Cf}}\p{{Co}}\x{{fffd}}&&[^\t\n\r{kept}]]"), "")


def cutting_long_words() -> pre_tokenizers.PreTokenizer:
    """BERT's splitting, and then into parts that WordPiece takes."""
    parts = pre_tokenizers.Split(tokenizers.Regex(f".{{{LONGEST_WORD}}}"), "isolated")
    return pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), parts])


def _steps(part: Any) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer, as a list of its steps."""
    return _listed(None if part is None else json.loads(part.__getstate__()))


def _listed(spec: dict[str, Any] | None) -> list[dict[str, Any]]:
    return list(spec.get("normalizers", spec.get("pretokenizers", [spec]))) if spec else []


def _special_tokens(backend: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: id for id, token in backend.get_added_tokens_decoder().items() if token.special}


def _stands_alone(character: str) -> bool:
    if character in ("", "\ufffd"):  # a bare space, or some of a character's bytes
        return False
    return bool(_IDEOGRAPH.match(character)) or not (character.isalnum() or _is_mark(character))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")
