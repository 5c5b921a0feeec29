"""To and from `transformers` folders."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model import detection_head
from pretrain.model.classifier import Classifier
from pretrain.model.config import ModelConfig
from pretrain.model.config_files import is_cached, read_stock_values, reading
from pretrain.model.encoder import ATTACHED, DETECTION_HEAD, WORD_HEAD, Encoder
from pretrain.model.families.table import build_model, new_classifier, parse_config, weight_shapes
from pretrain.model.io import sentence_transformers
from pretrain.model.stock_library import transformers

CLASSIFYING = "ForSequenceClassification"
_IDENTITY = "torch.nn.modules.linear.Identity"
# Entries of config.json by which old and new releases of `CrossEncoder` give logits, and not their sigmoid.
RAW_SCORES = {"sbert_ce_default_activation_function": _IDENTITY, "sentence_transformers": {"activation_fn": _IDENTITY}}
_DISCRIMINATOR = "ElectraForPreTraining"
_ATTACHED_FILE = "objective.safetensors"
_ESM_COPY = ".attention.self.rotary_embeddings.inv_freq"  # written for older releases of `transformers` only
# The parts of published models that are no part of the encoder, by a piece of their weights' names.
_HEADS = {
    "pooler": "pooler",
    "seq_relationship": "next-sentence head",
    "sop_classifier": "sentence-order head",
    "discriminator_predictions": DETECTION_HEAD,
    "mask_predictions": f"DeBERTa's own {DETECTION_HEAD}",
    "lm_predictions": f"{WORD_HEAD} (in a layout that transformers does not read)",
    "classifier": "classifier",
    "qa_outputs": "question-answering head",
}


@dataclass(frozen=True)
class StockWeights:
    tensors: Mapping[str, Tensor]  # by stock name; those that the source lacks are left out
    dropped: list[str]  # in words, what the source has and a pretraining model has no place for


def input_names(config: ModelConfig) -> list[str]:
    """What the stock model takes from its tokenizer."""
    return ["input_ids", "attention_mask", *["token_type_ids"] * (config.segments > 1)]


def save_tokenizer(tokenizer: Tokenizer, config: ModelConfig, folder: Path, max_length: int | None = None) -> None:
    """Stock `transformers` then gives the model just the inputs that it takes."""
    tokenizer.save(folder, max_length or config.max_length, model_input_names=input_names(config))


def save_stock(model: Encoder | Classifier, folder: Path, config: ModelConfig | None = None) -> None:
    """An encoder or a cross-encoder that came from a sentence-transformers folder is saved as one.

    `config` takes the place of an encoder's.
    """
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if isinstance(model, Encoder) or sentence_transformers.is_cross_encoder(model.config.sentence_files):
        sentence_transformers.write_sentence_files(folder, model.config.sentence_files)
    if isinstance(model, Encoder):
        _write_encoder(folder, config or model.config, weights)
        return
    write_folder(
        folder,
        model.config,
        {model.stock_name(name): tensor for name, tensor in weights.items()},
        architectures=[model.config.stock_class(CLASSIFYING)],
        problem_type=model.problem_type,
        id2label=dict(enumerate(model.labels)),
        label2id={label: number for number, label in enumerate(model.labels)},
        **model.head_entries,
    )


def write_stock(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """A checkpoint's part of the model: files only, with no folder inside."""
    _write_encoder(folder, config, weights)
    if config.sentence_files:
        sentence_transformers.write_archive(folder, config.sentence_files)


def _write_encoder(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    attached = {name: tensor.contiguous() for name, tensor in weights.items() if name.startswith(ATTACHED)}
    if attached:
        save_file(attached, folder / _ATTACHED_FILE, metadata={"format": "pt"})
    renamed = {config.stock_name(name): tensor for name, tensor in weights.items() if name not in attached}
    stock_class = config.stock_class()
    if any(name.startswith(detection_head.PREFIX) for name in weights):
        stock_class = _DISCRIMINATOR if _is_electra(config) else config.stock_class("Model")
    elif config.sentence_files and not weight_shapes(config).keys() <= weights.keys():  # an embedder, without heads
        stock_class = config.stock_class("Model")
    write_folder(folder, config, renamed, architectures=[stock_class])


def _is_electra(config: ModelConfig) -> bool:
    """Whether `transformers` has a class for this model with our detection head."""
    return config.model_type == "electra" and config.on_fast_path


def write_folder(folder: Path, config: ModelConfig, weights: dict[str, Tensor], **entries: Any) -> None:
    """Write config.json and model.safetensors. `weights` have their stock names, and `entries` join config.json."""
    values = entries | {name: value for name, value in config.stock_values().items() if name not in entries}
    values["dtype"] = "float32"
    (folder / "config.json").write_text(json.dumps(values, indent=2) + "\n")
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    # Older releases of `transformers` look for ESM's rotary frequencies in each layer. Published ones are rounded to
    # fp16, so computing them anew changes the logits.
    if (frequencies := tensors.get("esm.rotary_emb.inv_freq")) is not None:
        for layer in range(config.num_hidden_layers):
            tensors[f"esm.encoder.layer.{layer}{_ESM_COPY}"] = frequencies.clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def read_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """What `write_stock` wrote, under our names."""
    ours = {config.stock_name(name): name for name in weight_shapes(config)}
    stored = load_file(folder / "model.safetensors")
    names = [name for name in stored if name in ours or not name.endswith(_ESM_COPY)]
    return {ours.get(name, name): stored[name] for name in names} | read_attached(folder)


def read_attached(folder: Path) -> dict[str, Tensor]:
    """The weights of the modules that were trained beside the model, if any."""
    with reading(str(folder)):
        return load_file(folder / _ATTACHED_FILE) if (folder / _ATTACHED_FILE).exists() else {}


def load_detection_head(model: Encoder, source: str) -> bool:
    """Copy in that of an ELECTRA discriminator, or of a model of ours. Returns whether `source` has one."""
    names = [name for name in model.state_dict() if name.startswith(detection_head.PREFIX)]
    if _is_electra(model.config):
        stock, absent, _ = open_stock(_DISCRIMINATOR, source)
        found = {name: stock.get_parameter(name) for name in names if name not in absent}
    elif (path := Path(source, "model.safetensors")).is_file():
        with reading(source), safe_open(path, "pt") as file:
            found = {name: file.get_tensor(name) for name in {*file.keys()}.intersection(names)}
    else:
        found = {}
    if len(found) == len(names):
        model.load_state_dict(found, strict=False)
    return len(found) == len(names)


def read_stock_config(source: str) -> ModelConfig:
    return parse_config(read_stock_values(source), source)


def read_stock_weights(config: ModelConfig, source: str) -> StockWeights:
    """The weights of the pretraining model in `source`, whose configuration is `config`."""
    stock, absent, unexpected = open_stock(config.stock_class(), source)
    tensors = {name: tensor for name, tensor in stock.state_dict().items() if name not in absent}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(
                f"{source} has weights that are not finite (NaN or infinite), such as {name}: "
                "it was saved after its training diverged, or the file is damaged"
            )
    # Where a file holds two values for weights that the configuration ties, `transformers` unties them.
    for alias, first in stock.get_expanded_tied_weights_keys(all_submodels=True).items():
        if alias in tensors and first in tensors and not torch.equal(tensors[alias], tensors[first]):
            raise UserError(
                f"{source} has a decoder that is not its word table ({alias} differs from {first}): "
                "set tie_word_embeddings to false in its config.json"
            )
    dropped = (next((head for part, head in _HEADS.items() if part in name), name) for name in sorted(unexpected))
    return StockWeights(tensors, list(dict.fromkeys(dropped)))


def load_stock(model: Encoder, source: str) -> list[str]:
    """Copy in a stock model's weights. Returns the names of the heads' weights that it lacks, which are left alone."""
    return fill_encoder(model, read_stock_weights(model.config, source).tensors, source)


def fill_encoder(model: Encoder, tensors: Mapping[str, Tensor], source: str) -> list[str]:
    """The same, from tensors by stock name."""
    missing = _copy(model, tensors, model.config.stock_name)
    if lost := [name for name in missing if not name.startswith(tuple(model.heads))]:
        raise UserError(f"{source} lacks {len(lost)} of the encoder's weights, such as {lost[0]}")
    return missing


def saved_for(source: str, task: str) -> bool:
    """Whether its stock class is one for this task, such as "ForTokenClassification"."""
    return any(str(name).endswith(task) for name in read_stock_values(source).get("architectures") or ())


def stock_head_names(config: ModelConfig, task: str) -> list[str]:
    """The weights that the stock class for a task has beside its encoder's."""
    with torch.device("meta"):
        stock = getattr(transformers(), config.stock_class(task))(
            transformers().AutoConfig.for_model(**config.stock_values())
        )
    return [name for name, _ in stock.named_parameters() if not name.startswith(f"{stock.base_model_prefix}.")]


def count_labels(source: str) -> int:
    """Of a classifier, and 0 for any other model."""
    values = read_stock_values(source)
    count = int(values.get("num_labels") or len(values.get("id2label") or ()) or 2)
    return count if saved_for(source, CLASSIFYING) else 0


def load_classifier(config: ModelConfig, source: str) -> Classifier:
    stock, absent, _ = open_stock(config.stock_class(CLASSIFYING), source)
    files = sentence_transformers.read_sentence_files(source, cross_encoder=True)
    config = config.model_copy(update={"sentence_files": files})
    model = new_classifier(build_model(config), [label for _, label in sorted(stock.config.id2label.items())])
    model.problem_type = stock.config.problem_type or model.problem_type
    model.head_entries = {name: value for name, value in read_stock_values(source).items() if name in RAW_SCORES}
    tensors = {name: tensor for name, tensor in stock.state_dict().items() if name not in absent}
    if missing := _copy(model, tensors, model.stock_name):
        raise UserError(f"{source} lacks {len(missing)} of a classifier's weights, such as {min(absent)}")
    return model


def heads_of(model: Encoder, names: list[str]) -> list[str]:
    """In words, the heads that these weights belong to."""
    heads = (head for prefix, head in model.heads.items() if any(name.startswith(prefix) for name in names))
    return list(dict.fromkeys(heads))


def run_stock(stock: Any, inputs: Mapping[str, Tensor]) -> tuple[Any, Tensor]:
    """The outputs of a stock model, and that of its body."""
    seen = []
    with stock.base_model.register_forward_hook(lambda _, __, output: seen.append(output[0])):
        return stock(**inputs), seen[0]


def open_stock(class_name: str, source: str) -> tuple[Any, set[str], set[str]]:
    """A model of stock `transformers`, and the names of the weights that `source` lacks and has in excess."""
    values = read_stock_values(source)
    # We pass the configuration, so that nothing in the file can name code or a kernel to download.
    labels = {name: values[name] for name in ("id2label", "num_labels", "problem_type") if values.get(name)}
    entries = parse_config(values, source).stock_values() | labels
    with reading(source):
        stock, report = getattr(transformers(), class_name).from_pretrained(
            source,
            config=transformers().AutoConfig.for_model(**entries),
            dtype=torch.float32,
            local_files_only=is_cached(source),
            weights_only=True,
            ignore_mismatched_sizes=True,  # its own refusal only points to a table that it has logged
            output_loading_info=True,
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise UserError(f"{source}: {name} has shape {list(found)}, but config.json makes it {list(expected)}")
    if extra := sorted(name for name in report["unexpected_keys"] if re.search(r"\.layers?\.\d", name)):
        raise UserError(f"{source} has weights that its config.json has no place for, such as {extra[0]}")
    return stock, set(report["missing_keys"]), set(report["unexpected_keys"])


def _copy(model: torch.nn.Module, tensors: Mapping[str, Tensor], rename: Callable[[str], str]) -> list[str]:
    """Returns our names of the weights that `tensors` lacks. A table that has gained rows keeps its values there."""
    missing = []
    for name, ours in model.state_dict().items():
        if (theirs := tensors.get(rename(name))) is None:
            missing.append(name)
        else:
            both = tuple(slice(min(sizes)) for sizes in zip(ours.shape, theirs.shape, strict=True))
            ours[both] = theirs[both]
    return missing
