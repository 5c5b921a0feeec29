"""The shape of a model, in the words of `transformers`' config.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from pretrain.errors import UserError

# Layers, width, and the inner width of the feed-forward block. Heads are 64 wide.
PRESETS = {
    "tiny": (2, 128, 512),
    "mini": (4, 256, 1024),
    "small": (4, 512, 2048),
    "base": (12, 768, 3072),
    "large": (24, 1024, 4096),
    "modern-tiny": (2, 128, 192),
    "modern-mini": (4, 256, 384),
    "modern-small": (4, 512, 768),
    "modern-base": (22, 768, 1152),
    "modern-large": (28, 1024, 2624),
}

_Rate = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(BaseModel):
    """What every family has. A field of one allowed value would otherwise describe a model that ours is not."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt
    initializer_range: PositiveFloat = 0.02
    pad_token_id: int = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    tie_word_embeddings: Literal[True] = True

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def segments(self) -> int:
        """How many kinds of `token_type_ids` the model tells apart."""
        return 1

    @property
    def has_sentence_head(self) -> bool:
        return self.model_type == "bert"

    def with_dropout(self, rate: float | None) -> Self:
        if rate is None:
            return self
        return self.model_copy(update={name: rate for name in type(self).model_fields if "dropout" in name})

    def with_tokens(self, pad_id: int, cls_id: int, sep_id: int) -> Self:
        """For a new model, once its tokenizer is known."""
        return self.model_copy(update={"pad_token_id": pad_id})

    @staticmethod
    def parse(values: Mapping[str, Any], source: str = "config.json") -> "ModelConfig":
        if (family := str(values.get("model_type", "bert"))) not in _FAMILIES:
            raise UserError(f"{source} is a {family} model; pretrain trains {', '.join(_FAMILIES)}")
        try:
            return _FAMILIES[family].model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(": ".join([source, *map(str, problem["loc"]), problem["msg"]])) from None

    @staticmethod
    def named(name: str) -> "ModelConfig":
        """A preset, a config.json, or a folder that holds one."""
        if name in PRESETS:
            shape = dict(zip(("num_hidden_layers", "hidden_size", "intermediate_size"), PRESETS[name], strict=True))
            family = "modernbert" if name.startswith("modern-") else "bert"
            return ModelConfig.parse(shape | {"model_type": family, "num_attention_heads": shape["hidden_size"] // 64})
        path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
        if not path.is_file():
            raise UserError(f"--model {name} is neither a preset ({', '.join(PRESETS)}) nor a config.json")
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold one JSON object, as transformers' config.json does")
        return ModelConfig.parse(values, str(path))


class BertConfig(ModelConfig):
    model_type: Literal["bert", "roberta", "xlm-roberta"] = "bert"
    vocab_size: PositiveInt = 30522
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    hidden_dropout_prob: _Rate = 0.1
    attention_probs_dropout_prob: _Rate = 0.1
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def position_offset(self) -> int:
        """RoBERTa counts positions from just past its padding id."""
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.position_offset

    @property
    def segments(self) -> int:
        return self.type_vocab_size


class ModernBertConfig(ModelConfig):
    model_type: Literal["modernbert"] = "modernbert"
    vocab_size: PositiveInt = 50368
    max_position_embeddings: PositiveInt = 8192
    cls_token_id: int | None = None
    sep_token_id: int | None = None
    local_attention: PositiveInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    global_rope_theta: PositiveFloat = 160_000.0
    local_rope_theta: PositiveFloat = 10_000.0
    embedding_dropout: _Rate = 0.0
    attention_dropout: _Rate = 0.0
    mlp_dropout: _Rate = 0.0
    classifier_dropout: _Rate = 0.0
    classifier_pooling: Literal["cls", "mean"] = "mean"
    norm_eps: PositiveFloat = 1e-5
    initializer_cutoff_factor: PositiveFloat = 2.0
    hidden_activation: Literal["gelu"] = "gelu"
    classifier_activation: Literal["gelu"] = "gelu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    norm_bias: Literal[False] = False
    classifier_bias: Literal[False] = False
    decoder_bias: Literal[True] = True
    rope_scaling: None = None

    @model_validator(mode="before")
    @classmethod
    def _in_the_older_words(cls, values: Any) -> Any:
        """`transformers` 5 writes `rope_parameters`. Both it and version 4 read the two thetas."""
        for kind, name in (("full_attention", "global_rope_theta"), ("sliding_attention", "local_rope_theta")):
            match values:
                case {"rope_parameters": {**kinds}} if isinstance(rope := kinds.get(kind), dict):
                    if rope.get("rope_type", "default") != "default":
                        raise ValueError(f"rope_parameters: only the default rope_type works, not {rope['rope_type']}")
                    values = {**values, name: rope["rope_theta"]} if "rope_theta" in rope else values
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size // self.num_attention_heads % 2:
            raise ValueError("rotary positions need heads of even width")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    def window(self, depth: int) -> int | None:
        """How far to each side a token sees in this layer. None is everywhere."""
        kinds = self.layer_types
        is_local = kinds[depth] == "sliding_attention" if kinds else depth % self.global_attn_every_n_layers
        return self.local_attention // 2 if is_local else None

    def with_tokens(self, pad_id: int, cls_id: int, sep_id: int) -> Self:
        ids = {"pad": pad_id, "cls": cls_id, "bos": cls_id, "sep": sep_id, "eos": sep_id}
        return self.model_copy(update={f"{role}_token_id": id for role, id in ids.items()})


_FAMILIES: dict[str, type[ModelConfig]] = {
    "bert": BertConfig,
    "roberta": BertConfig,
    "xlm-roberta": BertConfig,
    "modernbert": ModernBertConfig,
}
