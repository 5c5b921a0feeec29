"""The shape of a model, in the words of `transformers`' config.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from pretrain.errors import UserError

PRESETS = {"tiny": (2, 128), "mini": (4, 256), "small": (4, 512), "base": (12, 768), "large": (24, 1024)}
FAMILIES = ("bert", "roberta", "xlm-roberta")


class ModelConfig(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: Literal["bert", "roberta", "xlm-roberta"] = "bert"
    vocab_size: int = Field(default=30522, gt=0)
    hidden_size: int = Field(gt=0)
    num_hidden_layers: int = Field(gt=0)
    num_attention_heads: int = Field(gt=0)
    intermediate_size: int = Field(gt=0)
    max_position_embeddings: int = Field(default=512, gt=0)
    type_vocab_size: int = Field(default=2, gt=0)
    hidden_dropout_prob: float = Field(default=0.1, ge=0, lt=1)
    attention_probs_dropout_prob: float = Field(default=0.1, ge=0, lt=1)
    layer_norm_eps: float = Field(default=1e-12, gt=0)
    initializer_range: float = Field(default=0.02, gt=0)
    pad_token_id: int = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    # Other values of these describe a model that this encoder is not, so they are refused.
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    tie_word_embeddings: Literal[True] = True
    is_decoder: Literal[False] = False

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def position_offset(self) -> int:
        """RoBERTa counts positions from just past its padding id."""
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.position_offset

    @property
    def has_sentence_head(self) -> bool:
        return self.model_type == "bert"

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        if (family := values.get("model_type", "bert")) not in FAMILIES:
            raise UserError(f"{source} is a {family} model; pretrain trains {', '.join(FAMILIES)}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(": ".join([source, *map(str, problem["loc"]), problem["msg"]])) from None

    @classmethod
    def named(cls, name: str) -> Self:
        """A preset, a config.json, or a folder that holds one."""
        if name in PRESETS:
            layers, hidden = PRESETS[name]
            return cls(
                hidden_size=hidden,
                num_hidden_layers=layers,
                num_attention_heads=hidden // 64,
                intermediate_size=4 * hidden,
            )
        path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
        if not path.is_file():
            raise UserError(f"--model {name} is neither a preset ({', '.join(PRESETS)}) nor a config.json")
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold one JSON object, as transformers' config.json does")
        return cls.parse(values, str(path))

    def with_dropout(self, rate: float | None) -> Self:
        if rate is None:
            return self
        return self.model_copy(update={"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate})
