"""How a text becomes one vector, as a sentence-transformers folder states it."""

from dataclasses import dataclass
from pathlib import Path

from pretrain.errors import UserError
from pretrain.model.io.sentence_transformers import read_sentence_setup
from pretrain.store.files import write_json


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"  # or "cls"
    query_prompt: str = ""
    passage_prompt: str = ""
    max_length: int | None = None


def read_pooling(location: str) -> Pooling:
    if (setup := read_sentence_setup(location)) is None:
        return Pooling()
    query, passage = (
        next((setup.prompts[name] for name in names if setup.prompts.get(name)), setup.default_prompt)
        for names in (["query"], ["document", "passage", "corpus"])
    )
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
    return Pooling(setup.pooling[0], query, passage, setup.max_length)


def write_pooling(folder: Path, pooling: Pooling, width: int, max_length: int) -> None:
    """Under the names that sentence-transformers has read since its version 2."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    modes = {"pooling_mode_cls_token": pooling.mode == "cls", "pooling_mode_mean_tokens": pooling.mode == "mean"}
    prompts = {"query": pooling.query_prompt, "document": pooling.passage_prompt}
    (folder / paths["Pooling"]).mkdir()
    write_json(folder / "modules.json", modules)
    write_json(folder / paths["Pooling"] / "config.json", {"word_embedding_dimension": width} | modes)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})
    write_json(
        folder / "config_sentence_transformers.json",
        {"model_type": "SentenceTransformer", "prompts": prompts, "similarity_fn_name": "cosine"},
    )
