"""To and from `transformers` folders."""

import json
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families import build_model

HEADS = {
    "cls.predictions.": "masked-word head",
    "cls.seq_relationship.": "next-sentence head",
    "bert.pooler.": "pooler",
    "head.": "masked-word head",
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "modernbert": "ModernBert"}
_ROBERTA_PREFIXES = {
    "bert.": "roberta.",
    "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
    "cls.predictions.transform.": "lm_head.",
    "cls.predictions.": "lm_head.",
}


def stock_class(config: ModelConfig, task: str = "") -> str:
    return _CLASSES[config.model_type] + (task or ("ForPreTraining" if config.has_sentence_head else "ForMaskedLM"))


def stock_name(name: str, config: ModelConfig) -> str:
    if config.model_type == "bert":
        return name
    if config.model_type == "modernbert":
        return "decoder.bias" if name == "head.bias" else name
    ours = next(prefix for prefix in _ROBERTA_PREFIXES if name.startswith(prefix))
    return _ROBERTA_PREFIXES[ours] + name.removeprefix(ours)


def input_names(config: ModelConfig) -> list[str]:
    """What the stock model takes from its tokenizer."""
    return ["input_ids", "attention_mask", *["token_type_ids"] * (config.segments > 1)]


def save_tokenizer(tokenizer: Tokenizer, config: ModelConfig, folder: Path, max_length: int | None = None) -> None:
    """Stock `transformers` then gives the model just the inputs that it takes."""
    tokenizer.save(folder, max_length or config.max_length, model_input_names=input_names(config))


def save_stock(model: Encoder, folder: Path) -> None:
    write_stock(folder, model.config, {name: tensor.cpu() for name, tensor in model.state_dict().items()})


def write_stock(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Write config.json and model.safetensors, without importing `transformers`."""
    renamed = {stock_name(name, config): tensor for name, tensor in weights.items()}
    write_folder(folder, config, renamed, architectures=[stock_class(config)])


def write_folder(folder: Path, config: ModelConfig, weights: dict[str, Tensor], **entries: Any) -> None:
    """`weights` have their stock names, and `entries` join config.json."""
    values = entries | config.model_dump(exclude_none=True) | {"dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(values, indent=2) + "\n")
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def read_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """What `write_stock` wrote, under our names."""
    stored = load_file(folder / "model.safetensors")
    with torch.device("meta"):
        return {name: stored[stock_name(name, config)] for name in build_model(config).state_dict()}


def read_stock_values(source: str) -> dict[str, Any]:
    """The config.json of a folder or a hub model."""
    path = Path(source, "config.json")
    if Path(source).is_dir() and not path.is_file():
        raise UserError(f"{source} holds no config.json, so it is neither a run nor a transformers model")
    with _reading(source):
        if not path.is_file():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(source, path.name, local_files_only=_is_cached(source)))
        values = json.loads(path.read_bytes())
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one JSON object")
    return values


def read_stock_config(source: str) -> ModelConfig:
    return ModelConfig.parse(read_stock_values(source), source)


def load_stock(model: Encoder, source: str) -> list[str]:
    """Copy in a stock model's weights. Returns the names of the heads' weights that it lacks, which are left alone."""
    stock, absent = open_stock(stock_class(model.config), source)
    decoder = stock.get_output_embeddings()
    bias = stock.get_parameter(stock_name(decoder_bias_name(model), model.config))
    if not (torch.equal(decoder.weight, stock.get_input_embeddings().weight) and torch.equal(decoder.bias, bias)):
        raise UserError(f"{source} has a decoder that is not its word table; pretrain trains tied models only")
    missing = copy_weights(model, stock, absent, lambda name: stock_name(name, model.config))
    if lost := [name for name in missing if not name.startswith(tuple(HEADS))]:
        raise UserError(f"{source} lacks {len(lost)} of the encoder's weights, such as {lost[0]}")
    return missing


def decoder_bias_name(model: Encoder) -> str:
    return next(name for name, parameter in model.named_parameters() if parameter is model.decoder[1])


def heads_of(names: list[str]) -> list[str]:
    """In words, the heads that these weights belong to."""
    return [head for prefix, head in HEADS.items() if any(name.startswith(prefix) for name in names)]


def open_stock(class_name: str, source: str) -> tuple[Any, set[str]]:
    """A model of stock `transformers`, and the names of the weights that `source` lacks."""
    # Given only a pytorch_model.bin, `transformers` would ask the hub to open a pull request that converts it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with _reading(source):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        stock, report = getattr(transformers, class_name).from_pretrained(
            source,
            dtype=torch.float32,
            local_files_only=_is_cached(source),
            weights_only=True,
            ignore_mismatched_sizes=True,  # its own refusal only points to a table that it has logged
            output_loading_info=True,
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise UserError(f"{source}: {name} has shape {list(found)}, but config.json makes it {list(expected)}")
    if extra := sorted(name for name in report["unexpected_keys"] if re.search(r"\.layers?\.\d", name)):
        raise UserError(f"{source} has weights that its config.json has no place for, such as {extra[0]}")
    return stock, set(report["missing_keys"])


def copy_weights(model: torch.nn.Module, stock: Any, absent: set[str], rename: Callable[[str], str]) -> list[str]:
    """Returns our names of the weights that are `absent`."""
    theirs, missing = stock.state_dict(), []
    for name, tensor in model.state_dict().items():
        if (stored := rename(name)) in absent:
            missing.append(name)
        else:
            tensor[: len(theirs[stored])] = theirs[stored]  # a vocabulary that has been extended has rows to spare
    return missing


def _is_cached(source: str) -> bool:
    """A hub model that is here is used as it is, so a node behind a firewall never waits for the hub."""
    from huggingface_hub import try_to_load_from_cache

    if Path(source).is_dir():
        return True
    config, *weights = (isinstance(try_to_load_from_cache(source, n), str) for n in ("config.json", *_WEIGHT_FILES))
    return config and any(weights)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(
            f"cannot load the model {source}: its .bin file is damaged, or holds more than tensors"
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        what = "" if Path(source).is_dir() else ", which is no folder, from the hub"
        raise UserError(f"cannot load the model {source}{what}: {reason}") from error
