"""Loading a tokenizer from a folder, a file or the hub. Common kinds are read here, others by `AutoTokenizer`.

Besides taking seconds to import, `AutoTokenizer` reads no bare file, lower-cases a cased vocab.txt that has no
configuration, adds a [PAD] for which the model has no row, and drops steps of a tokenizer.json that its class lacks.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from pretrain.data.read.streams import open_text
from pretrain.data.tokenize.huggingface import PROBES, PythonTokenizer, auto_tokenizer, from_stock, stock_ids
from pretrain.data.tokenize.locate import TokenizerFiles, locate, token_text
from pretrain.data.tokenize.tokenizer import CONFIG, MOST_TOKENS, NORMALIZER_OPTIONS, Tokenizer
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


def load_tokenizer(name_or_path: str | Path, cased: bool = False) -> Tokenizer:
    """`cased` applies to a vocab.txt with no configuration; any other tokenizer knows its own case."""
    given = locate(name_or_path)
    if given.folder and (saved := PythonTokenizer.open_saved(given.folder)):
        return saved
    if given.is_saved_by_us or not given.stock_class:
        return _read(given, cased)
    if given.kind and not given.is_sentence_piece:
        tokenizer = _read(given, cased)
        if _is_as_stock_builds_it(given, tokenizer):
            return tokenizer
    stock = auto_tokenizer(given)
    tokenizer = from_stock(given, stock)
    if given.path.name == "tokenizer.json" and not isinstance(tokenizer, PythonTokenizer):
        # Stock rebuilds the pipeline, differently in each of its releases. The file's own is preferred if they agree.
        own = Tokenizer(_read_pipeline(given.path), tokenizer.roles)
        same = own.template(2) == tokenizer.template(2) and own.vocabulary() == tokenizer.vocabulary()
        same = same and set(own.added_tokens) == set(tokenizer.added_tokens)
        if same and [ids.tolist() for ids in own.encode(PROBES)] == stock_ids(stock, PROBES):
            return own
    return tokenizer


def holds_our_tokenizer(folder: Path) -> bool:
    """Whether `Tokenizer.save` wrote the one in this folder."""
    return (folder / CONFIG).is_file() and (locate(folder).is_saved_by_us or bool(PythonTokenizer.open_saved(folder)))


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


def _is_as_stock_builds_it(given: TokenizerFiles, tokenizer: Tokenizer) -> bool:
    """Whether nothing in the configuration makes stock `transformers` read the files in another way."""
    if "auto_map" in given.config or not given.added_tokens() <= set(tokenizer.added_tokens):
        return False
    match given.kind:
        case "generic":
            return given.path.name == "tokenizer.json"
        case "bert":
            return tokenizer.is_plain_bert
        case "roberta":
            return tokenizer.byte_level_prefix == bool(given.config.get("add_prefix_space"))
    return given.kind == "xlm-roberta" and tokenizer.model_type == "unigram"


def _read(given: TokenizerFiles, cased: bool) -> Tokenizer:
    if given.is_sentence_piece:
        raise UserError(
            f"--tokenizer {given.name}: a SentencePiece model does not say which special tokens a model adds to it: "
            f"give the model's folder, with its config.json or {CONFIG}"
        )
    if given.path.name == CONFIG:
        raise UserError(f"--tokenizer {given.name} has a {CONFIG}, but no tokenizer.json, vocab.txt or vocab.json")
    if given.is_word_list:
        backend = _read_words(given, cased)
    elif given.path.name == "vocab.json":
        backend = _read_merges(given)
    else:
        backend = _read_pipeline(given.path)
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for option, attribute in NORMALIZER_OPTIONS.items():  # as in `transformers`, the configuration wins
            if isinstance(value := given.config.get(option, ""), bool) or (value is None and option == attribute):
                setattr(backend.normalizer, attribute, value)
    return Tokenizer(backend, _roles(given, backend.get_vocab()))


def _read_words(given: TokenizerFiles, cased: bool) -> tokenizers.Tokenizer:
    path, config = given.path, given.config
    with open_text(path, "utf-8", advice="save it as UTF-8") as file:
        # Not splitlines(): it also breaks at U+2028, a token of BERT's Chinese vocabulary, and would shift all ids.
        words = [line.strip(" \t") for line in file.read().rstrip("\n \t").split("\n", MOST_TOKENS)]
    if len(words) > MOST_TOKENS:
        raise UserError(f"{path} has over {MOST_TOKENS:,} lines, too many to be a vocabulary")
    ids = {word: id for id, word in enumerate(words)}
    roles = _roles(given, ids)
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
    is_configured = bool(config or given.stock_class)
    words += [roles["pad_token"]] * (roles["pad_token"] not in ids)
    return word_piece(words, bool(lowercase), bool(lowercase) and (is_configured or not accented), roles)


def _read_merges(given: TokenizerFiles) -> tokenizers.Tokenizer:
    """RoBERTa's vocab.json and merges.txt."""
    if not (merges := given.path.with_name("merges.txt")).is_file():
        raise UserError(f"--tokenizer {given.name} has a vocab.json without its merges.txt")
    try:
        model = models.BPE.from_file(str(given.path), str(merges))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"{given.path} and its merges.txt are not a BPE vocabulary: {error}") from None
    backend = byte_level(model, prefix := bool(given.config.get("add_prefix_space")))
    roles = _roles(given, vocabulary := backend.get_vocab())
    sep, cls = ((roles[role], vocabulary[roles[role]]) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=prefix)
    backend.add_special_tokens([tokenizers.AddedToken(roles["mask_token"], lstrip=True, special=True)])
    return backend


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json: {error}") from None


def _roles(given: TokenizerFiles, vocabulary: Collection[str]) -> dict[str, str]:
    """The special tokens that the configuration names or, where it is silent, those of BERT or RoBERTa."""
    config: Mapping[Any, Any] = given.config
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
                f"--tokenizer {given.name} has no {usual} token, so it cannot serve a masked language model"
            )
    return roles
