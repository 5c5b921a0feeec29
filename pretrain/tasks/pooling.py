"""How a text becomes one vector, and how two are compared, as a sentence-transformers folder states it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from pretrain.errors import UserError
from pretrain.model.io import sentence_transformers as stock


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"  # or "cls"
    query_prompt: str = ""
    passage_prompt: str = ""
    max_length: int | None = None
    query_length: int | None = None  # in place of `max_length`
    passage_length: int | None = None
    normalizes: bool = True
    width: int | None = None  # how many of a vector's first values are used
    similarity: str = "cosine"
    pools_prompt: bool = True

    @property
    def scale(self) -> float:
        """From similarities to logits: sentence-transformers' default for cosines, and its advice for dot products."""
        return 20.0 if self.normalizes or self.similarity == "cosine" else 1.0

    def within(self, most: int) -> "Pooling":
        """With no query or passage longer than `most`."""
        query, passage = (length and min(length, most) for length in (self.query_length, self.passage_length))
        return replace(self, query_length=query, passage_length=passage)

    def similarities(self, queries: Tensor, passages: Tensor) -> Tensor:
        """[queries, passages], of an `Embedder`'s vectors."""
        if self.similarity in ("cosine", "dot"):
            return queries @ passages.T
        return -torch.cdist(queries, passages, p=2 if self.similarity == "euclidean" else 1)


def read_pooling(files: stock.Files, location: str) -> Pooling:
    if not files:
        return Pooling()
    setup, length = stock.parse_setup(files, location), stock.length_in(files)
    if setup.overrides:
        raise UserError(
            f"{location} sets {setup.overrides[0]} in its {stock.ENCODER}, which --task search cannot follow: "
            "give a copy of the folder without that setting"
        )
    if stock.is_cross_encoder(files):
        if setup.modules != ("Transformer",):
            raise UserError(f"{location} has a {setup.modules[-1]} module after its scores, which --task search lacks")
        return Pooling(query_prompt=setup.default_prompt, max_length=length)
    query, passage = (
        next(filter(None, map(setup.prompts.get, names)), "")
        for names in (["query"], ["document", "passage", "corpus"])
    )
    if not (query or passage):  # such a model is used through `encode`, which gives every text the default prompt
        query = passage = setup.default_prompt
    lacking = [f"a {name} module" for name in setup.modules if name not in ("Transformer", "Pooling", "Normalize")]
    if setup.pooling not in (("mean",), ("cls",)):
        lacking.append(f"{' and '.join(setup.pooling) or 'no'} pooling")
    if (query or passage) and not setup.pools_prompt:
        lacking.append("pooling that leaves its prompt out")
    if lacking:
        raise UserError(
            f"{location} has {lacking[0]}, and --task search pools by the mean or the first token alone: "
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
    )


def write_pooling(folder: Path, pooling: Pooling, width: int, max_length: int, kept: stock.Files | None = None) -> None:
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
    prompts |= {"query": pooling.query_prompt, "document": pooling.passage_prompt}
    model = {"model_type": "SentenceTransformer", "prompts": prompts, "similarity_fn_name": pooling.similarity}
    stock.write_sentence_files(folder, stock.with_entries(files, stock.MODEL, model))
