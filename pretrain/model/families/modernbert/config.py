"""ModernBERT's configuration."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from pretrain.model.config import ModelConfig, Rate, Rows


class ModernBertConfig(ModelConfig):
    types: ClassVar = {"modernbert": ("ModernBERT", "ModernBert")}

    model_type: Literal["modernbert"] = "modernbert"
    vocab_size: Rows = 50368
    max_position_embeddings: Rows = 8192
    cls_token_id: int | None = None
    sep_token_id: int | None = None
    local_attention: PositiveInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    global_rope_theta: PositiveFloat = 160_000.0
    local_rope_theta: PositiveFloat = 10_000.0
    embedding_dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    mlp_dropout: Rate = 0.0
    classifier_dropout: Rate = 0.0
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
    def _with_two_thetas(cls, values: Any) -> Any:
        """`transformers` 5 writes `rope_parameters`. Both it and version 4 read the two thetas."""
        for kind, name in (("full_attention", "global_rope_theta"), ("sliding_attention", "local_rope_theta")):
            match values:
                case {"rope_parameters": {**kinds}} if isinstance(rope := kinds.get(kind), dict):
                    if rope.get("rope_type", "default") != "default":
                        values = {**values, "rope_scaling": rope}  # which leaves the model to its stock module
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
        kinds = self.layer_types
        is_local = kinds[depth] == "sliding_attention" if kinds else depth % self.global_attn_every_n_layers
        return self.local_attention // 2 if is_local else None

    def with_layers(self, depths: Sequence[int]) -> Self:
        """`transformers` 4 knows only a global layer every so many, so that is chosen to suit most of these."""

        def misfits(every: int) -> int:
            return sum((self.window(depth) is None) != (place % every == 0) for place, depth in enumerate(depths))

        pattern = {"global_attn_every_n_layers": min(range(1, len(depths) + 1), key=misfits), "layer_types": None}
        return super().with_layers(depths).model_copy(update=pattern)

    def with_tokens(self, pad_id: int, cls_id: int, sep_id: int, mask_id: int | None = None) -> Self:
        ids = {"pad": pad_id, "cls": cls_id, "bos": cls_id, "sep": sep_id, "eos": sep_id}
        return self.model_copy(update={f"{role}_token_id": id for role, id in ids.items()})

    def known_entries(self) -> set[str]:
        in_published_files = {"rope_parameters", "layer_norm_eps", "position_embedding_type"}
        return super().known_entries() | in_published_files

    def with_rope_theta(self, global_theta: float | None, local_theta: float | None) -> Self:
        thetas = {"global_rope_theta": global_theta, "local_rope_theta": local_theta}
        return self.model_copy(update={name: float(theta) for name, theta in thetas.items() if theta is not None})

    @property
    def feed_forward_columns(self) -> int:
        return 3 * self.intermediate_size

    def stock_name(self, name: str) -> str:
        return "decoder.bias" if name == "head.bias" else name
