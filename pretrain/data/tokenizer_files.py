"""Loading a tokenizer from a folder, a file or the hub."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from pretrain.data.streams import first_line, open_text
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)

BERT_ROLES = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_ROBERTA_ROLES = dict(zip(BERT_ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>"), strict=True))
_VOCABULARIES = ("tokenizer.json", "vocab.txt")
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_NORMALIZER_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_tokenizer(name_or_path: str | Path, cased: bool = False) -> Tokenizer:
    """`cased` applies to a vocab.txt with no configuration; any other tokenizer knows its own case."""
    name, path = str(name_or_path), Path(name_or_path).expanduser()
    config: dict[str, Any] = {}
    if not path.is_file():
        folder = path if path.is_dir() else _download(name)
        # A run keeps its tokenizer in model/, and a prepared corpus in tokenizer/.
        places = (folder / inner / file for inner in ("", "model", "tokenizer") for file in _VOCABULARIES)
        if not (found := next(filter(Path.is_file, places), None)):
            raise UserError(f"--tokenizer {name} holds neither a tokenizer.json nor a vocab.txt")
        path = found
        for file in filter(Path.is_file, (path.with_name(each) for each in _CONFIGS)):
            config |= _read_config(file)
    backend = _read_pipeline(path) if path.suffix == ".json" else _read_words(path, config, cased)
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for option, attribute in _NORMALIZER_OPTIONS.items():  # as in `transformers`, the configuration wins
            if option in config:
                setattr(backend.normalizer, attribute, config[option])
    return Tokenizer(backend, _roles(name, config, backend.get_vocab()))


def word_piece(
    words: Sequence[str], lowercase: bool, strip_accents: bool, roles: Mapping[str, str] = BERT_ROLES
) -> tokenizers.Tokenizer:
    """BERT's pipeline around a vocabulary."""
    vocabulary = {word: id for id, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=roles["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sep, cls = ((roles[role], vocabulary[roles[role]]) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.BertProcessing(sep, cls)
    backend.decoder = decoders.WordPiece()
    return backend


def _read_words(path: Path, config: dict[str, Any], cased: bool) -> tokenizers.Tokenizer:
    with open_text(path, "utf-8", advice="save it as UTF-8") as file:
        # Not splitlines(): it also breaks at U+2028, a token of BERT's Chinese vocabulary, and would shift all ids.
        words = [line.strip(" \t") for line in file.read().rstrip("\n \t").split("\n")]
    roles = _roles(str(path), config, dict.fromkeys(words, 0))
    if "unk_token" not in roles:
        raise UserError(f"--tokenizer {path} has no [UNK] token")
    if "" in words:
        log.warning("%s, line %d is empty, and takes up a token id as any line does", path, words.index("") + 1)
    lowercase = config.get("do_lower_case", not cased)
    text = [word for word in words if not word.startswith(("[", "<"))]
    if lowercase and sum(word != word.lower() for word in text) > len(text) / 20:
        log.warning("%s has words with capitals, which lower-cased text never uses: pass --cased", path)
    # Published uncased vocabularies were made without accents. One that has them was made with them.
    joined = " ".join(text)
    accented = normalizers.BertNormalizer(False, False, True, False).normalize_str(joined) != joined
    return word_piece(words, lowercase, lowercase and (bool(config) or not accented), roles)


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json: {error}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def _roles(name: str, config: dict[str, Any], vocabulary: Mapping[str, int]) -> dict[str, str]:
    """The special tokens that the configuration names or, where it is silent, those of BERT or RoBERTa."""
    roles = {}
    for role, usual in BERT_ROLES.items():
        named = config.get(role)
        candidates = (named["content"] if isinstance(named, dict) else named, usual, _ROBERTA_ROLES[role])
        if token := next((each for each in candidates if each in vocabulary), None):
            roles[role] = token
        elif role != "unk_token":
            raise UserError(f"--tokenizer {name} has no {usual} token, so it cannot serve a masked language model")
    return roles


def _download(name: str) -> Path:
    """The folder that holds a hub model's tokenizer files. Without a network, the hub's cache serves."""
    missing = f"--tokenizer {name}: no such file or folder"
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".txt", ".json")):
        raise UserError(missing)
    import huggingface_hub as hub

    try:
        # With its configuration there, the tokenizer is whole, and a node behind a firewall need not wait to learn so.
        config, *vocabularies = (hub.try_to_load_from_cache(name, file) for file in (_CONFIGS[-1], *_VOCABULARIES))
        if isinstance(config, str) and any(isinstance(each, str) for each in vocabularies):
            return Path(config).parent
        return Path(hub.snapshot_download(name, allow_patterns=[*_VOCABULARIES, *_CONFIGS]))
    except Exception as error:  # the hub's errors share no base class with those of its HTTP library
        raise UserError(f"{missing}, and the hub did not give it ({first_line(error)})") from None
