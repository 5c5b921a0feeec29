"""How a text becomes one vector, and how two are compared, as a sentence-transformers folder states it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.errors import UserError
from pretrain.model.io import sentence_transformers as stock

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")  # of `torch.nn`


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"  # or "cls" or "max"
    query_prompt: str = ""
    passage_prompt: str = ""
    max_length: int | None = None
    query_length: int | None = None  # in place of `max_length`
    passage_length: int | None = None
    normalizes: bool = True
    width: int | None = None  # how many of a vector's first values are used
    similarity: str = "cosine"
    pools_prompt: bool = True
    default_prompt: str = ""  # for a text that is named neither a query nor a passage
    dense: Sequence[tuple[int, int, bool, str]] = ()  # layers after the pooling: inputs, outputs, bias, activation

    def __post_init__(self) -> None:
        object.__setattr__(self, "dense", tuple(map(tuple, self.dense)))  # between ranks it travels as JSON

    @property
    def scale(self) -> float:
        """From similarities to logits: sentence-transformers' default for cosines, and its advice for dot products."""
        return 20.0 if self.normalizes or self.similarity == "cosine" else 1.0

    def within(self, most: int) -> "Pooling":
        """With no query or passage longer than `most`."""
        query, passage = (length and min(length, most) for length in (self.query_length, self.passage_length))
        return replace(self, query_length=query, passage_length=passage)

    def with_prompts(self, query: str | None, passage: str | None) -> "Pooling":
        """None keeps the model's own."""
        given = {"query_prompt": query, "passage_prompt": passage}
        if (query or passage) and not self.pools_prompt:
            raise UserError("this model leaves a prompt out of its pooling, which is not supported: give it none")
        return replace(self, **dict[str, Any]({name: text for name, text in given.items() if text is not None}))

    def comparable(self, vectors: Tensor) -> Tensor:
        """An `Embedder`'s vectors, as `similarities` takes them."""
        return F.normalize(vectors) if self.similarity == "cosine" else vectors

    def similarities(self, queries: Tensor, passages: Tensor) -> Tensor:
        """[queries, passages]"""
        if self.similarity in ("cosine", "dot"):
            return queries @ passages.T
        return -torch.cdist(queries, passages, p=2 if self.similarity == "euclidean" else 1)


def read_pooling(files: stock.Files, location: str, trains: bool = True) -> Pooling:
    """A model that only embeds may also pool by the maximum, and have Dense modules."""
    if not files:
        return Pooling()
    setup, length = stock.parse_setup(files, location), stock.length_in(files)
    if setup.overrides:
        raise UserError(
            f"{location} sets {setup.overrides[0]} in its {stock.ENCODER}, which cannot be followed: "
            "give a copy of the folder without that setting"
        )
    if stock.is_cross_encoder(files):
        if setup.modules != ("Transformer",):
            raise UserError(f"{location} has a {setup.modules[-1]} module after its scores, which is not supported")
        return Pooling(query_prompt=setup.default_prompt, default_prompt=setup.default_prompt, max_length=length)
    query, passage = (
        next(filter(None, map(setup.prompts.get, names)), "")
        for names in (["query"], ["document", "passage", "corpus"])
    )
    if not (query or passage):  # such a model is used through `encode`, which gives every text the default prompt
        query = passage = setup.default_prompt
    dense = [] if trains else stock.dense_settings(files, location)
    usual = ("Transformer", "Pooling", *["Dense"] * len(dense), "Normalize")
    lacking = [f"a {name} module" for name, wanted in zip_longest(setup.modules, usual) if name not in (wanted, None)]
    if setup.pooling not in (("mean",), ("cls",), *[("max",)] * (not trains)):
        lacking.append(f"{' and '.join(setup.pooling) or 'no'} pooling")
    if (query or passage) and not setup.pools_prompt:
        lacking.append("pooling that leaves its prompt out")
    if lacking:
        limit = "and --task search pools by the mean or the first token alone" if trains else "which is not supported"
        raise UserError(
            f"{location} has {lacking[0]}, {limit}: "
            "to use its encoder with the mean, give a copy of the folder without modules.json"
        )
    return Pooling(
        mode=setup.pooling[0],
        query_prompt=query,
        passage_prompt=passage,
        max_length=length,
        query_length=setup.query_length,
        passage_length=setup.document_length,
        normalizes="Normalize" in setup.modules,
        width=setup.truncate_dim,
        similarity=setup.similarity,
        pools_prompt=setup.pools_prompt,
        default_prompt=setup.default_prompt,
        dense=tuple(_dense_layer(each, location) for each in dense),
    )


def _dense_layer(settings: dict[str, Any], location: str) -> tuple[int, int, bool, str]:
    sizes = [settings.get(name) for name in ("in_features", "out_features")]
    activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    is_plain = not settings.get("use_residual") and settings.get("module_input_name") in (None, "sentence_embedding")
    inputs, outputs = (size if type(size) is int and 0 < size <= 1 << 15 else 0 for size in sizes)
    if not (inputs and outputs and is_plain and activation in _ACTIVATIONS):
        raise UserError(f"{location} has a Dense module that is not one layer with {', '.join(_ACTIVATIONS)} after it")
    return inputs, outputs, bool(settings.get("bias", True)), activation


def write_pooling(folder: Path, pooling: Pooling, width: int, max_length: int, kept: stock.Files | None = None) -> None:
    stock.write_sentence_files(folder, pooling_files(pooling, width, max_length, kept))


def pooling_files(pooling: Pooling, width: int, max_length: int, kept: stock.Files | None = None) -> stock.Files:
    """Under the names that sentence-transformers has read since its 2.0, with all other settings of `kept`."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if pooling.normalizes else {})
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    modes = {"pooling_mode_cls_token": pooling.mode == "cls", "pooling_mode_mean_tokens": pooling.mode == "mean"}
    modes |= {} if pooling.pools_prompt else {"include_prompt": False}
    files = {name: content for name, content in (kept or {}).items() if name in (stock.ENCODER, stock.MODEL)}
    files = stock.with_length(files, max_length) | {stock.MODULES: json.dumps(modules, indent=2).encode()}
    lengths = {"query_length": pooling.query_length, "document_length": pooling.passage_length}
    files = stock.with_entries(files, stock.ENCODER, {name: length for name, length in lengths.items() if length})
    files = stock.with_entries(files, "1_Pooling/config.json", {"word_embedding_dimension": width} | modes)
    prompts = stock.entries_in(files, stock.MODEL).get("prompts") or {}
    prompts |= {name: "" for name in ("passage", "corpus") if name in prompts and not pooling.passage_prompt}
    prompts |= {"query": pooling.query_prompt, "document": pooling.passage_prompt}
    model = {"model_type": "SentenceTransformer", "prompts": prompts, "similarity_fn_name": pooling.similarity}
    return stock.with_entries(files, stock.MODEL, model)
