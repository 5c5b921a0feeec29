"""All that it takes to turn text into one model's inputs, without its weights."""

import copy
from dataclasses import dataclass, field
from typing import Self

from pretrain.data import Tokenizer
from pretrain.model import ModelConfig
from pretrain.model.pooling import Pooling


@dataclass(frozen=True)
class AnswerLimits:
    """Which answers a model may give. The names are those of the question-answering pipeline of `transformers` 4."""

    max_answer_len: int = 30  # tokens
    handle_impossible_answer: bool = False


@dataclass
class TextSetup:
    location: str
    config: ModelConfig
    tokenizer: Tokenizer
    max_length: int
    pooling: Pooling = field(default_factory=Pooling)
    is_cross_encoder: bool = False
    answer_limits: AnswerLimits = field(default_factory=AnswerLimits)

    def with_length(self, length: int | None) -> Self:
        """The same, for texts that are cut at a length of their own."""
        other = copy.copy(self)
        other.max_length = length or self.max_length
        return other
