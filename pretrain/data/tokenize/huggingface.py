"""Tokenizers that only stock `transformers` can read or run. It is imported only then, and runs no remote code."""

import json
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from pretrain.data.arrays import Flags, Ints
from pretrain.data.read.streams import read_json_object
from pretrain.data.tokenize.locate import TokenizerFiles, locate
from pretrain.data.tokenize.tokenizer import CONFIG, MOST_TOKENS, Template, Tokenizer
from pretrain.errors import UserError
from pretrain.store.digests import digest, file_digest
from pretrain.store.files import write_json

PROBES = (
    "Dr. Müller's naïve CAFÉ sold 1,024 ``crêpes''—twice; isn't it ﬁne… ½ ™ Ａ？",
    "東京の学生は日本語を勉強する。 今天天气很好 오늘은 좋다 Москва, й किताब مرحبا 🙂",
    "x=f(a_b)+2020; MKTAYIAKQRQ http://example.org/a?b=1 e\u0301 so\u00adft",
)
VERSION = 1
_MARKS = re.compile(r"\s|##|@@")
_RECORD = "pretrain_vocabulary.json"


def auto_tokenizer(given: TokenizerFiles) -> Any:
    import transformers

    named = given.stock_class
    if "auto_map" in given.config and not hasattr(transformers, named):
        raise UserError(
            f"--tokenizer {given.name} needs code of its own ({named}), which is never run: "
            "if its tokenizer.json is all that it needs, give that file"
        )
    try:
        return transformers.AutoTokenizer.from_pretrained(given.folder, trust_remote_code=False)
    except Exception as error:  # each class has its own, and some need another package
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"--tokenizer {given.name} does not load in transformers: {reason}") from None


def stock_ids(stock: Any, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
    return [stock.encode(text, add_special_tokens=add_special_tokens, verbose=False) for text in texts]


def from_stock(given: TokenizerFiles, stock: Any) -> Tokenizer:
    vocabulary: dict[str, int] = stock.get_vocab()
    if max(vocabulary.values()) >= MOST_TOKENS:
        raise UserError(f"--tokenizer {given.name} has ids past the limit of {MOST_TOKENS:,}")
    if len(vocabulary) <= len(stock.all_special_tokens) + 1:  # stock's default when the files are missing
        raise UserError(f"--tokenizer {given.name} lacks the vocabulary of a {type(stock).__name__}")
    roles = {
        "pad_token": stock.pad_token or stock.eos_token,
        "unk_token": stock.unk_token,
        "cls_token": stock.cls_token or stock.bos_token,
        "sep_token": stock.sep_token or stock.eos_token,
        "mask_token": stock.mask_token,
    }
    try:
        (bare,), (whole,) = stock_ids(stock, ["A"]), stock_ids(stock, ["A"], add_special_tokens=True)
    except Exception as error:  # such as TAPAS, which takes tables
        raise UserError(f"--tokenizer {given.name} cannot tokenize plain text: {error}") from None
    if wraps := whole[1:-1] == bare:  # XLM's cls_token, for one, is not the token that begins its texts
        roles["cls_token"], roles["sep_token"] = stock.convert_ids_to_tokens([whole[0], whole[-1]])
    if absent := [role for role, token in roles.items() if not token and role != "unk_token"]:
        raise UserError(f"--tokenizer {given.name} has no {absent[0]}, so it cannot serve a masked language model")
    roles = {role: str(token) for role, token in roles.items() if token}
    try:
        pipeline = stock.backend_tokenizer.to_str()
    except Exception:  # it has no pipeline or, as RoFormer's, one with a step in Python
        if not wraps:
            raise UserError(f"--tokenizer {given.name} does not put one special token at each end of a text") from None
        return PythonTokenizer.around(given, stock, roles)
    return Tokenizer(tokenizers.Tokenizer.from_str(pipeline), roles)


class PythonTokenizer(Tokenizer):
    """One that is written in Python, such as MeCab's or ESM's. Its own class tokenizes, and its own files are saved.

    The pipeline here holds only its vocabulary. That is saved too, so that training on ids needs no `transformers`.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: Mapping[str, str], files: Mapping[str, bytes], fingerprint: str
    ) -> None:
        super().__init__(backend, roles)
        self._files, self._lock = dict(files), threading.Lock()
        self.fingerprint, self.with_unknown = fingerprint, self
        self.is_plain_bert = self.splits_at_spaces = False
        self._is_pipeline = backend.pre_tokenizer is not None  # only ESM's, from `_vocabulary_only`

    @classmethod
    def around(cls, given: TokenizerFiles, stock: Any, roles: Mapping[str, str]) -> Self:
        name, vocabulary = type(stock).__name__, stock.get_vocab()
        config = {key: value for key, value in given.config.items() if not key.endswith(("_file", "name_or_path"))}
        if isinstance(config.get("extra_special_tokens"), list):  # under this name, transformers 4 fails on a list
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        names = [*stock.vocab_files_names.values(), "added_tokens.json"]
        files = {path.name: path.read_bytes() for path in map(given.path.with_name, names) if path.is_file()}
        files[CONFIG] = json.dumps(config | {"tokenizer_class": name}).encode()

        backend = _vocabulary_only(name, vocabulary, roles.get("unk_token", ""))
        backend.add_special_tokens(sorted(map(str, stock.all_special_tokens)))
        tokenizer = cls(backend, roles, files, digest([name, vocabulary, roles, stock_ids(stock, PROBES)]))
        backend.post_processor = tokenizer._post_processor(_pair_template(stock))
        tokenizer._stock = stock
        return tokenizer

    @classmethod
    def open_saved(cls, folder: Path) -> Self | None:
        """None unless `save` wrote this folder, and nothing has changed it since."""
        if not (folder / _RECORD).is_file():
            return None
        record = read_json_object(folder / _RECORD)
        try:
            paths = {folder / Path(name).name: value for name, value in record["files"].items()}
            if record["version"] > VERSION or any(file_digest(path) != value for path, value in paths.items()):
                return None
            backend = tokenizers.Tokenizer.from_str(json.dumps(record["pipeline"]))
            files = {path.name: path.read_bytes() for path in paths}
            return cls(backend, record["roles"], files, record["fingerprint"])
        except Exception:  # the record only saves time: stock can still read the other files
            return None

    def save(self, folder: Path | str, max_length: int | None = None, **options: Any) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
        options |= {"model_max_length": max_length} if max_length else {}
        write_json(folder / CONFIG, json.loads(self._files[CONFIG]) | options)
        files = {name: file_digest(folder / name) for name in self._files}
        record = {"fingerprint": self.fingerprint, "roles": self.roles, "files": files, "pipeline": self._spec()}
        write_json(folder / _RECORD, {"version": VERSION, **record})

    def encode_flat(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], Ints]:
        if self._is_pipeline:
            return super().encode_flat(texts)
        with self._lock:  # MeCab keeps the sentence that it is working on
            rows = [list(chain.from_iterable(stock_ids(self._stock, self._in_parts(text)))) for text in texts]
        return np.fromiter(chain.from_iterable(rows), dtype=np.uint32), np.array([len(row) for row in rows], np.int64)

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[Ints, Ints, Ints]:
        if not self._is_pipeline:
            raise UserError(
                "the model's tokenizer is written in Python, and cannot tell which characters a token stands for: "
                "for tags, give lists of words; for answers, use another model"
            )
        return super().encode_with_offsets(texts)

    def unknown_characters(self, texts: Sequence[str]) -> list[int]:
        if self._is_pipeline:
            return super().unknown_characters(texts)
        # These classes give no offsets, so the known tokens' characters are subtracted from the text's.
        kept = ("".join(self.decode([id]) for id in ids if id != self.unk_id) for ids in self.encode(texts))
        sizes = (len("".join(text.split())) - len(_MARKS.sub("", each)) for text, each in zip(texts, kept, strict=True))
        return [max(size, 0) for size in sizes]

    def lone_tokens(self) -> tuple[Flags, Flags]:
        begins = super().lone_tokens()[0]
        return begins, np.zeros_like(begins)  # it finds words of several ideographs

    def _in_parts(self, text: str) -> list[str]:
        """None of them holds a special token that is taken as text."""
        places = "|".join(f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})" for name in self._as_text)
        return re.split(places, text) if places else [text]

    @cached_property
    def _stock(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            return auto_tokenizer(locate(folder))


def _vocabulary_only(stock_class: str, vocabulary: dict[str, int], unknown: str) -> tokenizers.Tokenizer:
    if any(token.startswith("##") for token in vocabulary) or stock_class == "BertJapaneseTokenizer":
        backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
        backend.decoder = decoders.WordPiece()
        return backend
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=unknown, fuse_unk=True))
    if stock_class == "EsmTokenizer":
        # It is simple enough to be run as a pipeline, many times faster: every token is cut out wherever it stands.
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.add_tokens([token for token in vocabulary if len(token) > 1])
    steps = [decoders.Replace(mark, " ") for mark in ("</w>", "▁")]
    backend.decoder = decoders.Sequence([*steps, decoders.Fuse()])
    return backend


def _pair_template(stock: Any) -> Template:
    length = len(stock_ids(stock, ["A"])[0])
    pair = stock("A", "A", return_token_type_ids=True, return_special_tokens_mask=True)
    template: Template = []
    ordinary = 0
    for id, kind, is_special in zip(pair.input_ids, pair.token_type_ids, pair.special_tokens_mask, strict=False):
        if is_special:
            template.append((None, kind, id))
        elif (ordinary := ordinary + 1) in (1, length + 1):
            template.append((int(ordinary > 1), kind, -1))
    return template
