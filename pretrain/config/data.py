"""Settings of the corpus, and of the task made from it."""

import codecs
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class CorpusSettings(BaseModel):
    """What to read and how to turn it into token ids."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    data: tuple[str, ...] = ()
    """Files, folders, globs, prepared folders or hf:NAME hub datasets. Default: the English text inside Python."""
    text_column: str = "text"
    """The column of a table that holds the text, in any letter case."""
    encoding: str = "utf-8"
    """The encoding of text files, such as cp1252 or utf-16. It is never guessed."""
    document_break: Literal["blank-line", "line", "file"] = "blank-line"
    """What ends a document in a plain text file."""
    deduplicate: bool = False
    """Keep only the first of documents that have the same tokens."""
    tokenizer: str | None = None
    """A hub name, a folder or a vocab.txt. Default: train a WordPiece vocabulary on the data."""
    vocab_size: int | None = Field(default=None, ge=64, le=1_000_000)
    """The size of the vocabulary to train. Default: one that suits the corpus, at most 30,522."""
    cased: bool = False
    """Keep capitals and accents, for a trained vocabulary or a bare vocab.txt."""
    cache_dir: Path | None = None
    """Where tokenized corpora are kept; every node must see it. Default: $PRETRAIN_CACHE_DIR or ~/.cache/pretrain."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            codecs.lookup(name)
        except LookupError:
            raise ValueError(f"{name!r} is not a text encoding; try utf-8, utf-16 or cp1252") from None
        return name


class DataSettings(CorpusSettings):
    """The corpus, and how samples are drawn from it."""

    data_weights: tuple[float, ...] = ()
    """The share of samples to draw from each --data argument. Default: in proportion to its size."""
    objective: Literal["mlm+nsp", "mlm"] = "mlm+nsp"
    """Masked words with next-sentence prediction, or masked words alone on packed documents."""
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    """The share of tokens to predict."""
    eval_mask_rate: float | None = Field(default=None, gt=0, lt=1)
    """The same in evaluation, so that runs with different rates can be compared. Default: --mask-rate."""
    whole_word_masking: bool = False
    """Choose all pieces of a word together."""
    short_sequence_share: float = Field(default=0.0, ge=0, le=1)
    """The share of samples cut to a random shorter length, anew each epoch. BERT used 0.1."""
    max_seq_length: int = Field(default=128, ge=8, le=65_536)
    """The most tokens in a sequence, special tokens included."""
    eval_data: tuple[str, ...] = ()
    """Text to evaluate on, one named set for each argument. Default: hold out part of the data."""
    held_out_share: float = Field(default=0.05, gt=0, le=0.5)
    """The share of the data to hold out when there is no --eval-data, up to about a million tokens."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the first weights, the order of samples, their masks and dropout."""

    @model_validator(mode="after")
    def _one_weight_a_source(self) -> Self:
        if self.data_weights and len(self.data_weights) != len(self.data):
            raise ValueError(
                f"--data-weights needs one number for each --data argument: {len(self.data)}, "
                f"not {len(self.data_weights)}"
            )
        if not all(0 < weight < float("inf") for weight in self.data_weights):
            raise ValueError("--data-weights must be positive numbers")
        return self
