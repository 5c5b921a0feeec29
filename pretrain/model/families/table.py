"""The families of encoders, and the choice among them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pretrain.errors import UserError
from pretrain.model.classifier import Classifier
from pretrain.model.config import ModelConfig
from pretrain.model.config_files import config_in, read_config_file
from pretrain.model.encoder import Encoder
from pretrain.model.families import bert, modernbert, stock
from pretrain.model.families.family import Family
from pretrain.model.families.stock.config import why_unsuited

FAMILIES = (bert.FAMILY, bert.DISTILBERT, bert.ELECTRA, modernbert.FAMILY)  # all others go to `stock`
PRESETS = {name: family for family in FAMILIES for name in family.presets}
_BY_TYPE = {name: family for family in FAMILIES for name in family.config.types}

# These describe a saved file, a task or a way to call the model, or name code to download. They are not kept.
_NOT_OF_THE_MODEL = {
    *("architectures", "transformers_version", "dtype", "torch_dtype", "id2label", "label2id", "num_labels"),
    *("problem_type", "auto_map", "attn_implementation", "experts_implementation", "gradient_checkpointing"),
    *("return_dict", "output_attentions", "output_hidden_states", "torchscript", "sentence_files"),
}
# Published files have these, and no masked language model reads them.
_IDLE = {
    *("use_cache", "add_cross_attention", "output_past", "directionality", "tie_weights_", "reference_compile"),
    *("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head", "pooler_type"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_last_dropout", "tokenizer_class"),
    *("deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad"),
}
# `transformers` has dropped other values of the first for BERT's maths, and the second makes a model causal.
_NOT_EVEN_IN_STOCK = ("position_embedding_type", "is_decoder")


def family_of(config: ModelConfig) -> Family:
    return _BY_TYPE[config.model_type] if config.on_fast_path else stock.FAMILY


def build_model(config: ModelConfig) -> Encoder:
    """Its weights are unset."""
    return family_of(config).encoder(config)


def weight_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """By our names, without building the model in memory."""
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in build_model(config).state_dict().items()}


def new_classifier(encoder: Encoder, labels: Sequence[str], seed: int = 0) -> Classifier:
    return family_of(encoder.config).classifier(encoder, labels, torch.Generator().manual_seed(seed))


def parse_config(values: Mapping[str, Any], source: str = "config.json") -> ModelConfig:
    """A model takes the fast path if a family has its type and its maths. Otherwise its stock module trains."""
    kind = str(values.get("model_type", "bert"))
    if values.get("quantization_config"):
        raise UserError(f"{source} is a quantized model, which cannot be trained: use the one that it was made from")
    kept = {name: value for name, value in values.items() if name not in _NOT_OF_THE_MODEL and name[:1] != "_"}
    try:
        if kind in _BY_TYPE and (config := _on_fast_path(_BY_TYPE[kind], kept)):
            return config
        if reason := "is a decoder" if values.get("is_decoder") else why_unsuited(kind):
            raise UserError(f"{source} is a {kind} model, which {reason}")
        return stock.FAMILY.config.model_validate(kept | {"model_type": kind})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        raise UserError(": ".join([source, *map(str, problem["loc"]), message])) from None


def _on_fast_path(family: Family, values: Mapping[str, Any]) -> ModelConfig | None:
    """None if the values are sound, but ask for maths that the family lacks, such as another activation."""
    try:
        return family.config.model_validate(values)
    except ValidationError as error:
        kinds = ("literal_error", "none_required")
        if all(each["type"] in kinds and each["loc"][0] not in _NOT_EVEN_IN_STOCK for each in error.errors()):
            return None
        raise


def unused_entries(config: ModelConfig, values: Mapping[str, Any]) -> list[str]:
    """Those of a config.json that the model does not read, and that `transformers` would not have written itself."""
    names = {name for name, value in values.items() if value is not None and name[:1] != "_"}
    return sorted(names - config.known_entries() - _NOT_OF_THE_MODEL - _IDLE)


def named_values(name: str) -> dict[str, Any]:
    """What --model says: a preset, a config.json, or a folder that holds one."""
    if name in PRESETS:
        layers, width, inner = PRESETS[name].presets[name]
        shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
        return shape | {"num_attention_heads": width // 64, "model_type": next(iter(PRESETS[name].config.types))}
    path = config_in(Path(name)) or Path(name)
    if not path.is_file():
        raise UserError(f"--model {name} is neither a preset ({', '.join(PRESETS)}) nor a config.json")
    return read_config_file(path)


def named_config(name: str) -> ModelConfig:
    return parse_config(named_values(name), name)
