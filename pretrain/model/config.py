"""The shape of a model, with the field names of `transformers`' config.json."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from pretrain.errors import UserError

# The stated limits, each several times that of the largest published encoder.
MOST_LAYERS = 256
Layers = Annotated[int, Field(gt=0, le=MOST_LAYERS)]
Width = Annotated[int, Field(gt=0, le=1 << 17)]
Rows = Annotated[int, Field(gt=0, le=1 << 22)]  # of a table of words or positions
Rate = Annotated[float, Field(ge=0, lt=1)]

SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


class ModelConfig(BaseModel):
    """What every family has. A field with one allowed value is an option that the family does not implement.

    To put a head of your own on an encoder and save it for `transformers`, `stock_class("ForTokenClassification")` is
    the class, `stock_name(name)` is that class's name for each weight of the encoder, and
    `io.huggingface.write_folder` writes them with the right config.json.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    types: ClassVar[Mapping[str, tuple[str, str]]]  # each model_type's title, and the prefix of its stock classes
    on_fast_path: ClassVar[bool] = True  # whether the encoder is written in `Ops`, and so runs on our kernels

    model_type: str
    vocab_size: Rows
    hidden_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Width
    intermediate_size: Width
    max_position_embeddings: Rows
    initializer_range: PositiveFloat = 0.02
    pad_token_id: NonNegativeInt = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    tie_word_embeddings: Literal[True] = True
    # What a sentence-transformers folder holds beside the encoder, by relative path. Only rank 0 has it.
    sentence_files: Mapping[str, bytes] = Field(default={}, exclude=True, repr=False)

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.on_fast_path and self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def title(self) -> str:
        return self.types[self.model_type][0]

    @property
    def position_offset(self) -> int:
        """The row of the position table that a sequence's first token takes."""
        return 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.position_offset

    @property
    def embedding_width(self) -> int:
        return self.hidden_size

    @property
    def segments(self) -> int:
        """How many kinds of `token_type_ids` the model tells apart."""
        return 1

    @property
    def sees_padding(self) -> bool:
        """Whether the stock model's outputs change when a sequence is padded."""
        return False

    @property
    def has_sentence_head(self) -> bool:
        return False

    @property
    def takes_pairs(self) -> bool:
        return self.has_sentence_head and self.segments > 1

    @property
    def feed_forward_columns(self) -> int:
        """Of all matrices of a feed-forward block, each of which has `hidden_size` rows."""
        return 2 * self.intermediate_size

    def window(self, depth: int) -> int | None:
        """How far to each side a token sees in this layer. None is everywhere."""
        return None

    def stock_class(self, task: str = "") -> str:
        """The name of the `transformers` class for a task, such as "ForTokenClassification" or "Model".

        The default is the one with all pretraining heads.
        """
        return self.types[self.model_type][1] + (task or "ForPreTraining" * self.has_sentence_head or "ForMaskedLM")

    def stock_name(self, name: str) -> str:
        """What `transformers` calls the weight that has this name here."""
        return name

    def stock_values(self) -> dict[str, Any]:
        """The entries of config.json."""
        return self.model_dump(exclude_none=True)

    def known_entries(self) -> set[str]:
        """The names in a config.json that have an effect."""
        return {*type(self).model_fields, *self.stock_values()}

    @property
    def dropout_rates(self) -> dict[str, float]:
        return {name: value for name, value in self if "dropout" in name and type(value) in (float, int)}

    def with_dropout(self, rate: float | None) -> Self:
        return self if rate is None else self.model_copy(update=dict.fromkeys(self.dropout_rates, rate))

    def with_tokens(self, pad_id: int, cls_id: int, sep_id: int, mask_id: int | None = None) -> Self:
        """For a new tokenizer."""
        return self.model_copy(update={"pad_token_id": pad_id})

    def with_rope_theta(self, global_theta: float | None, local_theta: float | None) -> Self:
        """None keeps a base as it is."""
        if global_theta is None and local_theta is None:
            return self
        raise UserError(
            "--global-rope-theta and --local-rope-theta are for ModernBERT on the fast path, not for this "
            f"{self.title} model: if it has rotary positions, set their base in a --model config.json"
        )

    def with_layers(self, depths: Sequence[int]) -> Self:
        """For a model that keeps only these layers."""
        return self.model_copy(update={"num_hidden_layers": len(depths)})

    def with_max_length(self, length: int) -> Self:
        return self.model_copy(update={"max_position_embeddings": length + self.position_offset})
