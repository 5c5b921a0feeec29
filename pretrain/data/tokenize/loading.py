"""Loading a tokenizer from a folder, a file or the hub. Common kinds are read here, others by `transformers`."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from pretrain.data.read.streams import open_text
from pretrain.data.tokenize.huggingface import PROBES, PythonTokenizer, from_stock, open_stock, stock_ids
from pretrain.data.tokenize.source import Source, locate, token_text
from pretrain.data.tokenize.tokenizer import CONFIG, MOST_TOKENS, Tokenizer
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
_STAND_INS = {"cls_token": "bos_token", "sep_token": "eos_token"}
_NORMALIZER_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_tokenizer(name_or_path: str | Path, cased: bool = False) -> Tokenizer:
    """`cased` applies to a vocab.txt with no configuration; any other tokenizer knows its own case."""
    source = locate(name_or_path)
    if source.folder and (saved := PythonTokenizer.open_saved(source.folder)):
        return saved
    if source.kind or not source.stock_class:
        tokenizer = _read(source, cased)
        if not source.stock_class or _is_as_stock_builds_it(source, tokenizer):
            return tokenizer
    stock = open_stock(source)
    tokenizer = from_stock(source, stock)
    if source.path.name == "tokenizer.json" and not isinstance(tokenizer, PythonTokenizer):
        # Stock rebuilds the pipeline in its own words. The file's own outlasts its releases, so it is preferred.
        own = Tokenizer(_read_pipeline(source.path), tokenizer.roles)
        same = own.template(2) == tokenizer.template(2) and own.vocabulary() == tokenizer.vocabulary()
        if same and [ids.tolist() for ids in own.encode(PROBES)] == stock_ids(stock, PROBES):
            return own
    return tokenizer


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


def byte_level(model: models.Model, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    """GPT-2's and RoBERTa's pipeline around a model."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def _is_as_stock_builds_it(source: Source, tokenizer: Tokenizer) -> bool:
    """Whether nothing in the configuration makes stock `transformers` read the files in another way."""
    if "auto_map" in source.config or not source.added_tokens() <= tokenizer.vocabulary().keys():
        return False
    match source.kind:
        case "generic":
            return source.path.name == "tokenizer.json"
        case "bert":
            return tokenizer.is_plain_bert
        case "roberta":
            return tokenizer.byte_level_prefix == bool(source.config.get("add_prefix_space"))
    return source.kind == "xlm-roberta" and tokenizer.model_type == "unigram"


def _read(source: Source, cased: bool) -> Tokenizer:
    if source.is_word_list:
        backend = _read_words(source, cased)
    elif source.path.name == "vocab.json":
        backend = _read_merges(source)
    elif source.path.suffix == ".json" and source.path.name != CONFIG:
        backend = _read_pipeline(source.path)
    elif source.path.name == CONFIG:
        raise UserError(f"--tokenizer {source.name} has a {CONFIG}, but no tokenizer.json, vocab.txt or vocab.json")
    elif source.stock_class:
        return from_stock(source, open_stock(source))
    else:
        raise UserError(
            f"--tokenizer {source.name}: a SentencePiece model does not say which special tokens a model adds to it: "
            f"give the model's folder, with its config.json or {CONFIG}"
        )
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for option, attribute in _NORMALIZER_OPTIONS.items():  # as in `transformers`, the configuration wins
            if isinstance(value := source.config.get(option, ""), bool) or (value is None and option == attribute):
                setattr(backend.normalizer, attribute, value)
    return Tokenizer(backend, _roles(source, backend.get_vocab()))


def _read_words(source: Source, cased: bool) -> tokenizers.Tokenizer:
    path, config = source.path, source.config
    with open_text(path, "utf-8", advice="save it as UTF-8") as file:
        # Not splitlines(): it also breaks at U+2028, a token of BERT's Chinese vocabulary, and would shift all ids.
        words = [line.strip(" \t") for line in file.read().rstrip("\n \t").split("\n", MOST_TOKENS)]
    if len(words) > MOST_TOKENS:
        raise UserError(f"{path} has over {MOST_TOKENS:,} lines, too many to be a vocabulary")
    ids = {word: id for id, word in enumerate(words)}
    roles = _roles(source, ids)
    if "unk_token" not in roles:
        raise UserError(f"--tokenizer {path} has no [UNK] token")
    if "" in ids:
        log.warning("%s, line %d is empty, and takes up a token id as any line does", path, words.index("") + 1)
    if repeated := next((word for id, word in enumerate(words) if word and ids[word] != id), None):
        log.warning("%s repeats %r: as in transformers, a word gets the id of its last line", path, repeated)
    lowercase = config.get("do_lower_case", not cased)
    text = [word for word in words if not word.startswith(("[", "<"))]
    if lowercase and sum(word != word.lower() for word in text) > len(text) / 20:
        if "do_lower_case" in config:
            log.warning("%s has words with capitals, which its do_lower_case leaves unused", path)
        else:
            log.warning("%s has words with capitals and no do_lower_case, so it is read as with --cased", path)
            lowercase = False
    # Published uncased vocabularies were made without accents. One that has them was made with them.
    joined = " ".join(text)
    accented = normalizers.BertNormalizer(False, False, True, False).normalize_str(joined) != joined
    is_configured = bool(config or source.stock_class)
    words += [roles["pad_token"]] * (roles["pad_token"] not in ids)
    return word_piece(words, bool(lowercase), bool(lowercase) and (is_configured or not accented), roles)


def _read_merges(source: Source) -> tokenizers.Tokenizer:
    """RoBERTa's vocab.json and merges.txt."""
    if not (merges := source.path.with_name("merges.txt")).is_file():
        raise UserError(f"--tokenizer {source.name} has a vocab.json without its merges.txt")
    try:
        model = models.BPE.from_file(str(source.path), str(merges))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"{source.path} and its merges.txt are not a BPE vocabulary: {error}") from None
    backend = byte_level(model, prefix := bool(source.config.get("add_prefix_space")))
    roles = _roles(source, vocabulary := backend.get_vocab())
    sep, cls = ((roles[role], vocabulary[roles[role]]) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=prefix)
    backend.add_special_tokens([tokenizers.AddedToken(roles["mask_token"], lstrip=True, special=True)])
    return backend


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json: {error}") from None


def _roles(source: Source, vocabulary: Collection[str]) -> dict[str, str]:
    """The special tokens that the configuration names or, where it is silent, those of BERT or RoBERTa."""
    config: Mapping[Any, Any] = source.config
    roles = {}
    for role, usual in BERT_ROLES.items():
        candidates = (config.get(role), usual, _ROBERTA_ROLES[role], config.get(_STAND_INS.get(role)))
        if token := next((each for each in map(token_text, candidates) if each in vocabulary), None):
            roles[role] = token
        elif role == "pad_token":
            # SciBERT pads with [unused0]. A new token, which is what stock adds, would have no row in the model.
            unused = sorted((len(word), word) for word in vocabulary if re.fullmatch(r"\[unused\d+\]", word))
            roles[role] = unused[0][1] if unused else usual
        elif role != "unk_token":
            raise UserError(
                f"--tokenizer {source.name} has no {usual} token, so it cannot serve a masked language model"
            )
    return roles
