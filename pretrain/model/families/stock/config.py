"""The configuration of a stock model: its config.json unchanged, and the fields that every family has."""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import ConfigDict, model_validator

from pretrain.errors import UserError, first_line
from pretrain.model.config import MOST_LAYERS, SHAPE, ModelConfig, Rows
from pretrain.model.stock_library import submodule, transformers

PREFIX = "stock."  # of the names of its weights here

_AUTO_CLASSES = {
    "": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "ForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "ForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "ForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "ForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "Model": "MODEL_MAPPING_NAMES",
}
# `transformers` lists these among its masked language models, but none is a plain encoder of text.
_UNSUITED = {
    **dict.fromkeys(("bart", "mbart", "mvp"), "is an encoder-decoder"),
    **dict.fromkeys(("modernvbert", "ultravbert"), "also reads images"),
    "perceiver": "gives no output for each token",
    "reformer": "trains only on sequences of one fixed length",
    "mra": "runs only with a kernel that it downloads",
}
# Convolutions, pooling or Fourier transforms along the sequence, which ignore the attention mask.
_SEE_PADDING = ("big_bird", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso")
# Some classes read these without declaring them.
_READ_IF_GIVEN = {
    *("embedding_size", "position_buckets", "norm_rel_ebd", "share_att_key", "conv_kernel_size", "conv_act"),
    *("attention_head_size", "rope_theta", "rope_scaling", "global_rope_theta", "local_rope_theta"),
    *("global_attn_every_n_layers", "position_embedding_type", "max_position_embeddings"),
}
_OTHER_NAMES = {"intermediate_size": ("hidden_dim", "d_inner"), "initializer_range": ("init_std",)}


class StockConfig(ModelConfig):
    model_config = ConfigDict(extra="allow")

    types: ClassVar = {}
    on_fast_path: ClassVar = False

    vocab_size: Rows = 30522
    tie_word_embeddings: bool = True  # type: ignore[assignment]
    eos_token_id: int | list[int] | None = None  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _completed(cls, values: Any) -> Any:
        """The entries get the stock class's names, and our fields and the dropout rates get its defaults."""
        kind = _config_class(values["model_type"])
        if any("layers" in name and isinstance(value, int) and value > MOST_LAYERS for name, value in values.items()):
            raise ValueError(f"the number of layers should be less than or equal to {MOST_LAYERS}")
        values = values | {kind.attribute_map[name]: values[name] for name in values.keys() & kind.attribute_map}
        try:
            stock = _stock_config({"vocab_size": 30522} | values)
        except Exception as error:  # each class checks its values in its own way
            raise ValueError(first_line(error)) from None
        found = {name: value for name, value in stock.to_dict().items() if "dropout" in name}
        for name in cls.model_fields.keys() - {"vocab_size", "model_type"}:
            options = (getattr(stock, each, None) for each in (name, *_OTHER_NAMES.get(name, ())))
            if (value := next((each for each in options if each is not None), None)) is not None:
                found[name] = value
        usual = {"num_attention_heads": 1, "intermediate_size": 4 * stock.hidden_size, "max_position_embeddings": 512}
        given = {
            name: value
            for name, value in _own_entries(values).items()
            if value is not None or name not in cls.model_fields
        }
        return usual | given | dict(sorted(found.items()))

    @property
    def title(self) -> str:
        return self.stock_class("Model").removesuffix("Model")

    @property
    def position_offset(self) -> int:
        return _position_offset(json.dumps(self.stock_values()))

    @property
    def segments(self) -> int:
        return max(1, getattr(self, "type_vocab_size", None) or getattr(self.stock_config(), "type_vocab_size", 1))

    @property
    def sees_padding(self) -> bool:
        return self.model_type in _SEE_PADDING or bool(getattr(self, "conv_kernel_size", 0))

    def stock_class(self, task: str = "") -> str:
        name = _listed(task).get(self.model_type)
        if name is None:
            raise UserError(f"transformers has no {self.title}{task}, so this model cannot be saved for that task")
        return str(name if isinstance(name, str) else name[0])

    def stock_name(self, name: str) -> str:
        return name.removeprefix(PREFIX)

    def stock_values(self) -> dict[str, Any]:
        # Releases of `transformers` before 5 saved the folder that a model was loaded from.
        return _own_entries(self.model_dump(exclude={"_name_or_path", "name_or_path"}))

    def known_entries(self) -> set[str]:
        kind = _config_class(self.model_type)
        return {*kind().to_dict(), *kind.attribute_map, *self.stock_values().keys() & _READ_IF_GIVEN}

    def stock_config(self) -> Any:
        return _stock_config(self.stock_values())

    def with_tokens(self, pad_id: int, cls_id: int, sep_id: int, mask_id: int | None = None) -> Self:
        ids = {"pad": pad_id, "cls": cls_id, "bos": cls_id, "sep": sep_id, "eos": sep_id, "mask": mask_id}
        stock = self.stock_config()
        names = {f"{role}_{end}": id for role, id in ids.items() for end in ("token_id", "index") if id is not None}
        return self.model_copy(update={name: id for name, id in names.items() if hasattr(stock, name)})

    def with_layers(self, depths: Sequence[int]) -> Self:
        name = _config_class(self.model_type).attribute_map.get("num_hidden_layers", "num_hidden_layers")
        lists = {key: getattr(self, key, None) for key in ("layer_types", "attention_window")}
        kept = {key: [each[depth] for depth in depths] for key, each in lists.items() if isinstance(each, list)}
        return super().with_layers(depths).model_copy(update=kept | {name: len(depths)})

    def with_max_length(self, length: int) -> Self:
        """DeBERTa's relative positions would otherwise be bucketed anew, which changes its outputs on short text."""
        follows = getattr(self.stock_config(), "max_relative_positions", 1) < 1
        pinned = {"max_relative_positions": self.max_position_embeddings} if follows else {}
        return super().with_max_length(length).model_copy(update=pinned)


def why_unsuited(model_type: str) -> str | None:
    """Ends the sentence "It is a ... model, which ..."."""
    if model_type not in transformers().CONFIG_MAPPING:
        return f"transformers {transformers().__version__} does not have (a model's own code is never run)"
    return _UNSUITED.get(model_type, None if model_type in _listed("") else "is no masked language model")


def _listed(task: str) -> Any:
    return getattr(submodule("models.auto.modeling_auto"), _AUTO_CLASSES[task])


def _config_class(model_type: str) -> Any:
    return transformers().CONFIG_MAPPING[model_type]


@functools.cache
def _foreign_fields(model_type: str) -> set[str]:
    """Those of our fields that the stock class calls otherwise, computes or lacks."""
    return {*SHAPE, "initializer_range"} - set(_config_class(model_type)().to_dict())


def _own_entries(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _foreign_fields(values["model_type"])}


def _stock_config(values: dict[str, Any]) -> Any:
    return transformers().AutoConfig.for_model(**copy.deepcopy(_own_entries(values)))


@functools.cache
def _position_offset(values: str) -> int:
    """Models derived from RoBERTa reserve the first rows of their position table, up to that of the padding."""
    config = _stock_config(json.loads(values))
    try:
        with torch.device("meta"):
            model = getattr(transformers(), _listed("")[config.model_type])(config)
    except Exception as error:
        raise UserError(f"transformers cannot build this {config.model_type} model: {first_line(error)}") from None
    tables = (each for name, each in model.named_modules() if name.endswith("embeddings.position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
