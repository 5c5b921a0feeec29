"""Opening a saved model with its tokenizer."""

from dataclasses import dataclass
from typing import Any

from pretrain.config.commands import SourceSettings
from pretrain.config.data import CorpusSettings
from pretrain.data import Tokenizer
from pretrain.data.inputs import cache_folder, find_tokenizer
from pretrain.errors import UserError
from pretrain.model import Encoder, ModelConfig, build_model
from pretrain.model.start import start_as_published
from pretrain.model.stock import heads_of, load_stock, read_stock_config
from pretrain.parallel import Group


@dataclass(frozen=True)
class Source:
    location: str  # a transformers folder, or a hub name
    record: dict[str, Any] | None = None  # the checkpoint's, where a run made the model
    run: str | None = None  # that run's folder

    def describe(self) -> dict[str, Any]:
        return {"model": self.location} | ({"step": self.record["step"]} if self.record else {})


def open_config(source: Source, group: Group) -> ModelConfig:
    """Collective."""
    return ModelConfig.parse(group.on_root(lambda: read_stock_config(source.location).model_dump()))


def open_model(config: ModelConfig, source: Source, group: Group, seed: int = 0) -> tuple[Encoder, list[str]]:
    """Collective. The model, whose weights only rank 0 holds, and the heads that start new."""
    model = build_model(config)

    def load() -> list[str]:
        start_as_published(model, seed)
        return heads_of(load_stock(model, source.location))

    return model, group.on_root(load)


def find_model_tokenizer(location: str, settings: CorpusSettings, group: Group) -> tuple[str, Tokenizer]:
    """Collective. The tokenizer and its name. --tokenizer may supply one that a model lacks, but not replace one."""
    cache, given = cache_folder(settings, group), settings.tokenizer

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
            "whose weights would then stand for other words: drop --tokenizer"
        )
    return location, own


def open_tokenizer(
    config: ModelConfig, source: Source, settings: SourceSettings, group: Group
) -> tuple[str, Tokenizer]:
    """Collective."""
    reading = CorpusSettings(**settings.model_dump(include={"tokenizer", "cased", "cache_dir"}))
    name, tokenizer = find_model_tokenizer(source.location, reading, group)
    check_vocabulary(config, tokenizer)
    return name, tokenizer


def check_vocabulary(config: ModelConfig, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model's vocab_size is {config.vocab_size}"
        )


def check_length(config: ModelConfig, length: int) -> int:
    if length > config.max_length:
        raise UserError(f"--max-seq-length {length} is beyond the model's {config.max_length} positions")
    return length


def check_pairs(config: ModelConfig) -> None:
    if not takes_pairs(config):
        raise UserError(f"this {config.model_type} model cannot take sentence pairs: use --objective mlm")


def takes_pairs(config: ModelConfig) -> bool:
    return config.has_sentence_head and config.segments > 1
