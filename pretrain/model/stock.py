"""To and from `transformers` folders."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pretrain.errors import UserError
from pretrain.model.bert import Bert
from pretrain.model.config import ModelConfig

_CLASSES = {"bert": "BertForPreTraining", "roberta": "RobertaForMaskedLM", "xlm-roberta": "XLMRobertaForMaskedLM"}
_ROBERTA_PREFIXES = {
    "bert.": "roberta.",
    "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
    "cls.predictions.transform.": "lm_head.",
    "cls.predictions.": "lm_head.",
}


def stock_name(name: str, config: ModelConfig) -> str:
    if config.model_type == "bert":
        return name
    ours = next(prefix for prefix in _ROBERTA_PREFIXES if name.startswith(prefix))
    return _ROBERTA_PREFIXES[ours] + name.removeprefix(ours)


def save_stock(model: Bert, folder: Path) -> None:
    write_stock(folder, model.config, {name: tensor.cpu() for name, tensor in model.state_dict().items()})


def write_stock(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Write config.json and model.safetensors, without importing `transformers`."""
    values = {"architectures": [_CLASSES[config.model_type]], **config.model_dump(exclude_none=True)}
    (folder / "config.json").write_text(json.dumps(values | {"dtype": "float32"}, indent=2) + "\n")
    renamed = {stock_name(name, config): tensor for name, tensor in weights.items()}
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})


def read_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """What `write_stock` wrote, under our names."""
    stored = load_file(folder / "model.safetensors")
    with torch.device("meta"):
        return {name: stored[stock_name(name, config)] for name in Bert(config).state_dict()}


def read_stock_config(source: str) -> ModelConfig:
    """`source` is a folder or a hub name."""
    if Path(source).is_dir():
        if not Path(source, "config.json").is_file():
            raise UserError(f"{source} holds no config.json, so it is not a transformers model")
        return ModelConfig.named(str(Path(source, "config.json")))
    with _reading(source):
        from transformers import PretrainedConfig

        values, _ = PretrainedConfig.get_config_dict(source)
    return ModelConfig.parse(values, source)


def load_stock(model: Bert, source: str) -> list[str]:
    """Copy in a stock model's weights. Returns the names of the heads' weights that it lacks, which are left alone."""
    with _reading(source):
        import transformers

        stock, report = getattr(transformers, _CLASSES[model.config.model_type]).from_pretrained(
            source, dtype=torch.float32, output_loading_info=True
        )
    weights, ours = stock.state_dict(), model.state_dict()
    missing = [name for name in ours if stock_name(name, model.config) in report["missing_keys"]]
    if lost := [name for name in missing if not name.startswith(("cls.", "bert.pooler."))]:
        raise UserError(f"{source} lacks {len(lost)} of the encoder's weights, such as {lost[0]}")
    for name in ours.keys() - missing:
        tensor = weights[stock_name(name, model.config)]
        ours[name][: len(tensor)] = tensor  # a vocabulary that has been extended has rows to spare
    return missing


@contextmanager
def _reading(source: str) -> Iterator[None]:
    from safetensors import SafetensorError
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"cannot load the model {source}, as a folder or from the hub: {reason}") from error
