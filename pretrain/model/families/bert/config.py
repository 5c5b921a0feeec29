"""The configurations of the models that have BERT's maths, and what `transformers` calls their weights."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from pretrain.model.config import ModelConfig, Rate, Rows, Width


def _like_roberta(body: str) -> dict[str, str]:
    return {
        "bert.": f"{body}.",
        "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
        "cls.predictions.transform.": "lm_head.",
        "cls.predictions.": "lm_head.",
    }


# For each model_type, parts of BERT's names and what replaces them, in this order.
_NAMES: Mapping[str, Mapping[str, str]] = {
    "bert": {},
    "roberta": _like_roberta("roberta"),
    "xlm-roberta": _like_roberta("roberta"),
    "camembert": _like_roberta("roberta"),
    "data2vec-text": _like_roberta("data2vec_text"),
    "electra": {
        "bert.": "electra.",
        "cls.predictions.transform.": "generator_predictions.",
        "cls.predictions.": "generator_lm_head.",
    },
    "distilbert": {
        "bert.": "distilbert.",
        "encoder.": "transformer.",
        "self.query.": "q_lin.",
        "self.key.": "k_lin.",
        "self.value.": "v_lin.",
        "attention.output.dense.": "attention.out_lin.",
        "attention.output.LayerNorm.": "sa_layer_norm.",
        "intermediate.dense.": "ffn.lin1.",
        "output.dense.": "ffn.lin2.",
        "output.LayerNorm.": "output_layer_norm.",
        "cls.predictions.transform.dense.": "vocab_transform.",
        "cls.predictions.transform.LayerNorm.": "vocab_layer_norm.",
        "cls.predictions.": "vocab_projector.",
    },
}
_NOT_ROBERTA = ("bert", "electra", "distilbert")


class BertConfig(ModelConfig):
    types: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bert": ("BERT", "Bert"),
        "roberta": ("RoBERTa", "Roberta"),
        "xlm-roberta": ("XLM-R", "XLMRoberta"),
        "camembert": ("CamemBERT", "Camembert"),
        "data2vec-text": ("data2vec", "Data2VecText"),
    }

    model_type: str = "bert"
    vocab_size: Rows = 30522
    max_position_embeddings: Rows = 512
    type_vocab_size: Width = 2
    hidden_dropout_prob: Rate = 0.1
    attention_probs_dropout_prob: Rate = 0.1
    classifier_dropout: Rate | None = None
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @model_validator(mode="after")
    def _padding_as_in_stock(self) -> Self:
        if self.model_type not in _NOT_ROBERTA and "pad_token_id" not in self.model_fields_set:
            self.__dict__["pad_token_id"] = 1
        return self

    @property
    def position_offset(self) -> int:
        """RoBERTa counts positions from just past its padding id."""
        return 0 if self.model_type in _NOT_ROBERTA else self.pad_token_id + 1

    @property
    def segments(self) -> int:
        return max(1, self.type_vocab_size)

    @property
    def has_sentence_head(self) -> bool:
        return self.model_type == "bert"

    @property
    def attention_output_dropout(self) -> float:
        return self.hidden_dropout_prob

    def with_tokens(self, pad_id: int, cls_id: int, sep_id: int, mask_id: int | None = None) -> Self:
        """Where RoBERTa's config names no first and last token, `transformers` takes them to be 0 and 2."""
        ends = {"bos_token_id": cls_id, "eos_token_id": sep_id}
        named = self.model_type not in _NOT_ROBERTA or any(getattr(self, name) is not None for name in ends)
        return super().with_tokens(pad_id, cls_id, sep_id).model_copy(update=ends if named else {})

    def stock_name(self, name: str) -> str:
        for ours, theirs in _NAMES[self.model_type].items():
            name = name.replace(ours, theirs)
        return name


class ElectraConfig(BertConfig):
    """The tables may be narrower than the layers, with a projection between them."""

    types: ClassVar = {"electra": ("ELECTRA", "Electra")}

    model_type: str = "electra"
    embedding_size: Width = 128

    @property
    def embedding_width(self) -> int:
        return self.embedding_size


_DISTILBERT_FIELDS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
    "hidden_act": "activation",
}
_NOT_IN_DISTILBERT = ("type_vocab_size", "layer_norm_eps", "position_embedding_type", "is_decoder")


class DistilBertConfig(BertConfig):
    """It has no token types and no dropout after attention's output, and its config.json has other field names."""

    types: ClassVar = {"distilbert": ("DistilBERT", "DistilBert")}

    model_type: str = "distilbert"
    type_vocab_size: Annotated[int, Field(ge=0, le=0)] = 0
    classifier_dropout: Rate | None = 0.2
    qa_dropout: Rate = 0.1
    sinusoidal_pos_embds: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _with_berts_names(cls, values: Any) -> Any:
        renamed = {ours: values[theirs] for ours, theirs in _DISTILBERT_FIELDS.items() if theirs in values}
        return {name: value for name, value in (renamed | values).items() if name not in _NOT_IN_DISTILBERT}

    @property
    def attention_output_dropout(self) -> float:
        return 0.0

    def stock_values(self) -> dict[str, Any]:
        values = super().stock_values().items()
        return {_DISTILBERT_FIELDS.get(name, name): value for name, value in values if name not in _NOT_IN_DISTILBERT}
