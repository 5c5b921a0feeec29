"""Opening a saved model with its tokenizer."""

from pretrain.config.data import CorpusSettings
from pretrain.config.saved_model import SavedModelSettings
from pretrain.data import Tokenizer
from pretrain.data.cache import cache_folder
from pretrain.data.tokenize.choose import find_tokenizer
from pretrain.data.tokenize.locate import locate
from pretrain.errors import UserError
from pretrain.model import Encoder, ModelConfig, build_model
from pretrain.model.families.table import parse_config
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io.huggingface import heads_of, load_stock, read_stock_config
from pretrain.model.io.sentence_case import with_sentence_case
from pretrain.model.io.sentence_transformers import read_sentence_files
from pretrain.model.size import require_room
from pretrain.parallel import Group

_WITHOUT_TYPES = ("TokenizersBackend", "DistilBertTokenizer", "RobertaTokenizer", "XLMRobertaTokenizer")


def open_config(location: str, group: Group) -> ModelConfig:
    """Collective."""
    config = parse_config(group.on_root(lambda: read_stock_config(location).model_dump()))
    return with_sentence_files(config, location, group)


def with_sentence_files(config: ModelConfig, location: str, group: Group) -> ModelConfig:
    """Collective. Rank 0, which saves, gets the files that make `location` a sentence-transformers model."""
    files = group.build(lambda: read_sentence_files(location) if group.rank == 0 else {})
    return config.model_copy(update={"sentence_files": files})


def open_model(config: ModelConfig, location: str, group: Group, seed: int = 0) -> tuple[Encoder, list[str]]:
    """Collective. The model, whose weights only rank 0 holds, and the heads that start new."""
    require_room(config, group, copies=1, more_on_root=1)
    model = build_model(config)

    def load() -> list[str]:
        init_as_published(model, seed)
        return heads_of(model, load_stock(model, location))

    return model, group.on_root(load)


def find_model_tokenizer(
    location: str, settings: CorpusSettings | SavedModelSettings, group: Group
) -> tuple[str, Tokenizer]:
    """Collective. The tokenizer and its name. --tokenizer may supply one that a model lacks, but not replace one."""
    cache, given = cache_folder(settings.cache_dir, group), settings.tokenizer

    def load(name: str) -> Tokenizer:
        return find_tokenizer([], CorpusSettings(tokenizer=name, cased=settings.cased), cache, group)

    try:
        own = load(location)
    except UserError as error:
        if given:
            return given, load(given)
        reason = str(error).removeprefix("--tokenizer ")
        raise UserError(f"{reason}; name the model's tokenizer with --tokenizer") from None
    if given and own.fingerprint != load(given).fingerprint:
        raise UserError(
            f"--tokenizer {given} is not the tokenizer of {location}, "
            "whose weights would then stand for other words: drop --tokenizer, "
            "or to train the model on it, add --new-tokenizer"
        )
    return with_sentence_case(location, own, cache, group)


def find_old_tokenizer(location: str, settings: CorpusSettings, group: Group) -> Tokenizer:
    """Collective. That of a model which moves to another, so --tokenizer cannot stand in for it."""
    cache = cache_folder(settings.cache_dir, group)
    try:
        own = find_tokenizer([], CorpusSettings(tokenizer=location), cache, group)
    except UserError as error:
        reason = str(error).removeprefix("--tokenizer ")
        raise UserError(
            f"--new-tokenizer needs the model's own, to know what its vectors stand for: {reason}"
        ) from None
    return with_sentence_case(location, own, cache, group)[1]


def open_tokenizer(
    config: ModelConfig, location: str, settings: CorpusSettings | SavedModelSettings, group: Group
) -> tuple[str, Tokenizer]:
    """Collective."""
    name, tokenizer = find_model_tokenizer(location, settings, group)
    check_vocabulary(config, tokenizer)
    return name, tokenizer


def saved_length(config: ModelConfig, name: str) -> int:
    """Where stock cuts a text with the tokenizer that `name` opens. A fine-tuned model was scored at that length."""
    length = locate(name).config.get("model_max_length")
    return min(length, config.max_length) if isinstance(length, int) and length > 0 else config.max_length


def with_its_token_types(config: ModelConfig, name: str, group: Group) -> ModelConfig:
    """Collective. For a trained model's inputs, which have one token type if its tokenizer `name` gives none."""

    def gives_types() -> bool:
        stated = locate(name).config
        usual = [] if stated.get("tokenizer_class") in _WITHOUT_TYPES else ["token_type_ids"]
        return "token_type_ids" in (stated.get("model_input_names") or usual)

    keeps = config.segments == 1 or group.on_root(gives_types)
    return config if keeps else config.model_copy(update={"type_vocab_size": 1})


def check_vocabulary(config: ModelConfig, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model's vocab_size is {config.vocab_size}"
        )


def check_length(config: ModelConfig, length: int, advice: str = "") -> int:
    if length > config.max_length:
        raise UserError(f"--max-seq-length {length} is beyond the model's {config.max_length} positions{advice}")
    return length


def check_pairs(config: ModelConfig) -> None:
    if not config.takes_pairs:
        raise UserError(f"this {config.model_type} model cannot take sentence pairs: use --objective mlm")
