"""What a sentence-transformers folder holds beside its encoder: pooling, normalisation, prompts and a length.

The files travel in `ModelConfig.sentence_files`, which `pretrained.open_config` fills on rank 0. `parse_setup` reads
them, and `write_sentence_files` puts them beside a saved encoder.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pretrain.errors import UserError
from pretrain.model.config_files import hub_file, parse_json, read_config_file, reading

Files = Mapping[str, bytes]

ARCHIVE = "sentence_transformers.zip"  # how a checkpoint holds the files, since it has no folders inside
MODULES, ENCODER, MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_ENCODER_NAMES = [  # the first that a folder has is read
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_KNOWN_PROMPTS = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": {"query": "query: ", "document": "passage: "},
    r"bge-(small|base|large)-en(-v1\.5)?": {"query": "Represent this sentence for searching relevant passages: "},
    r"bge-(small|base|large)-zh(-v1\.5)?": {"query": "为这个句子生成表示以用于检索相关文章："},
}
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_TOKENIZER_OPTIONS = ("tokenizer_args", "processor_kwargs")  # the old name and the new
_OLD_POOLING = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceSetup:
    modules: tuple[str, ...]  # the classes in order, such as ("Transformer", "Pooling", "Dense", "Normalize")
    pooling: tuple[str, ...]  # such as ("mean",) or ("cls",); the vectors of several are joined end to end
    prompts: Mapping[str, str]  # by name, such as {"query": "query: "}
    default_prompt: str  # the text that is put first when no prompt is named
    pools_prompt: bool  # whether a prompt's tokens count in the pooling
    query_length: int | None  # in place of the model's length, for queries
    document_length: int | None
    similarity: str
    truncate_dim: int | None  # how many of a vector's first values are used
    overrides: tuple[str, ...]  # settings by which the stock library builds or calls the encoder in another way


def parse_setup(files: Files, source: str) -> SentenceSetup:
    modules, encoder, model = _modules(files[MODULES], source), entries_in(files, ENCODER), entries_in(files, MODEL)
    modes: str | list[str] = []
    pooling = {}
    if name := next((f"{path}/config.json" for kind, path in modules if kind == "Pooling"), None):
        if name not in files:
            raise UserError(f"{source} lacks {name}, which says how its vectors are pooled")
        pooling = entries_in(files, name)
        modes = (
            pooling.get("pooling_mode") or [mode for key, mode in _OLD_POOLING.items() if pooling.get(key)] or "mean"
        )
    prompts = {name: text or "" for name, text in _section(model, "prompts").items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise UserError(f"the prompts in {source}/{MODEL} must be texts")
    if (default := model.get("default_prompt_name")) not in (None, "query", "document", *prompts):
        raise UserError(f"{source}/{MODEL} has the default_prompt_name {default!r}, but no prompt of that name")
    calling = _call_options(encoder)
    overrides = [
        *(calling.keys() - {"max_length", "padding", "pad_to_multiple_of"}),
        *(name for key in _TOKENIZER_OPTIONS for name in _section(encoder, key) if name != "model_max_length"),
        *(name for key in ("config_args", "config_kwargs", "query_expansion") for name in _section(encoder, key)),
    ]
    is_free = "max_length" not in calling  # which holds for queries and documents too
    return SentenceSetup(
        modules=tuple(kind for kind, _ in modules),
        pooling=(modes,) if isinstance(modes, str) else tuple(modes),
        prompts=prompts,
        default_prompt=prompts.get(default or "", ""),
        pools_prompt=pooling.get("include_prompt", True),
        query_length=_count(encoder, "query_length") if is_free else None,
        document_length=_count(encoder, "document_length") if is_free else None,
        similarity=next((name for name in _SIMILARITIES if name == model.get("similarity_fn_name")), "cosine"),
        truncate_dim=_count(model, "truncate_dim"),
        overrides=tuple(sorted(set(overrides) - {"trust_remote_code"})),
    )


def dense_settings(files: Files, source: str) -> list[dict[str, Any]]:
    """Of each Dense module."""
    return [
        entries_in(files, f"{path}/config.json") for kind, path in _modules(files[MODULES], source) if kind == "Dense"
    ]


def dense_weights(files: Files, source: str) -> Iterator[dict[str, Tensor]]:
    """Of each Dense module, as `nn.Linear` names them."""
    for path in (path for kind, path in (_modules(files[MODULES], source) if files else ()) if kind == "Dense"):
        with reading(source):
            if content := files.get(f"{path}/model.safetensors"):
                weights = safetensors.torch.load(content)
            else:
                weights = torch.load(io.BytesIO(files.get(f"{path}/pytorch_model.bin", b"")), "cpu", weights_only=True)
        yield {name.removeprefix("linear."): tensor for name, tensor in weights.items()}


def read_sentence_files(source: str, cross_encoder: bool = False) -> dict[str, bytes]:
    """Empty if `source` is no sentence-transformers model.

    A `CrossEncoder`'s files describe its head, so they are read only where that head is kept: with `cross_encoder`.
    """
    files = _read(source)
    return files if is_cross_encoder(files) == cross_encoder else {}


def is_cross_encoder(files: Files) -> bool:
    return entries_in(files, MODEL).get("model_type") == "CrossEncoder"


def _read(source: str) -> dict[str, bytes]:
    with reading(source):
        if (archive := Path(source, ARCHIVE)).is_file():
            with zipfile.ZipFile(archive) as held:
                return {name: held.read(name) for name in held.namelist() if _is_plain(name)}
        folder = Path(source) if Path(source).is_dir() else _download(source)
        if folder is None or not (folder / MODULES).is_file():
            return {}
        paths = [folder / name for name in (MODULES, MODEL)]
        for _, inner in _modules(paths[0].read_bytes(), source):
            paths += sorted((folder / inner).glob("*")) if inner else []
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}
        if encoder := next((folder / name for name in _ENCODER_NAMES if (folder / name).is_file()), None):
            files[ENCODER] = encoder.read_bytes()
        # Newer releases keep the length in the tokenizer's configuration alone, which is written anew.
        length = None if length_in(files) else tokenizer_length(source)
        return _with_known_prompts(with_length(files, length) if length else files, source)


def _with_known_prompts(files: dict[str, bytes], source: str) -> dict[str, bytes]:
    """E5 and BGE were trained with prefixes that only their cards state. A copy is known by its folder's name."""
    name = re.split(r"/|--", re.sub(r"/snapshots/\w+$", "", source.rstrip("/")))[-1].lower()
    known = next((prompts for pattern, prompts in _KNOWN_PROMPTS.items() if re.fullmatch(pattern, name)), None)
    if not known or any(_section(entries_in(files, MODEL), "prompts").values()):
        return files
    return with_entries(files, MODEL, {"prompts": known})


def tokenizer_length(source: str) -> int | None:
    name = "tokenizer_config.json"
    with reading(source):
        path = Path(source, name) if Path(source).is_dir() else hub_file(source, name)
        length = read_config_file(path).get("model_max_length") if path and path.is_file() else None
    return length if isinstance(length, int) and length < 1 << 30 else None


def write_sentence_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_archive(folder: Path, files: Files) -> None:
    with zipfile.ZipFile(folder / ARCHIVE, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def length_in(files: Files) -> int | None:
    """Of the places that can state it, the one that the stock library obeys."""
    encoder = entries_in(files, ENCODER)
    stated = (_count(_section(encoder, key), "model_max_length") for key in _TOKENIZER_OPTIONS)
    return _count(_call_options(encoder), "max_length") or next(filter(None, stated), _count(encoder, "max_seq_length"))


def with_length(files: Files, length: int) -> dict[str, bytes]:
    encoder = entries_in(files, ENCODER) | {"max_seq_length": length}
    for key in _TOKENIZER_OPTIONS:
        _section(encoder, key).pop("model_max_length", None)
    for key in ("text", "common"):
        if "max_length" in (options := _section(_section(encoder, "processing_kwargs"), key)):
            options["max_length"] = length
    for key in ("query_length", "document_length"):
        if (_count(encoder, key) or 0) > length:
            encoder[key] = length
    return with_entries(files, ENCODER, encoder)


def lowers_case(files: Files) -> bool:
    """Whether the stock library lower-cases the text before the model's tokenizer gets it."""
    return bool(entries_in(files, ENCODER).get("do_lower_case"))


def with_case(files: Files, is_lowered: bool) -> Files:
    """For a model that is trained with a tokenizer that `is_lowered`, or else sees capitals."""
    return with_entries(files, ENCODER, {"do_lower_case": False}) if lowers_case(files) and not is_lowered else files


def with_entries(files: Files, name: str, entries: Mapping[str, Any]) -> dict[str, bytes]:
    return {**files, name: json.dumps({**entries_in(files, name), **entries}, indent=2).encode()}


def entries_in(files: Files, name: str) -> dict[str, Any]:
    if not isinstance(entries := parse_json(files.get(name, b"{}"), name), dict):
        raise UserError(f"the model's {name} must hold one JSON object")
    return entries


def _section(entries: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := entries.get(name) or {}, dict):
        raise UserError(f"the sentence model's {name} must be a JSON object, not {str(section)[:40]}")
    return section


def _count(entries: Mapping[str, Any], name: str) -> int | None:
    if (value := entries.get(name)) is not None and not (type(value) is int and value > 0):
        raise UserError(f"the sentence model's {name} must be a whole number above 0, not {str(value)[:40]}")
    return value


def _call_options(encoder: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which the stock library calls the tokenizer, where they are not its defaults."""
    options = _section(encoder, "processing_kwargs")
    stated = _section(options, "text") | _section(options, "common")
    return {
        name: value for name, value in stated.items() if name != "truncation" or value not in (True, "longest_first")
    }


def _modules(text: bytes, source: str) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    try:
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in parse_json(text, f"{source}/{MODULES}")]
        if all(not path or _is_plain(f"{path}/file") for _, path in modules):
            return modules
    except (TypeError, KeyError, AttributeError):
        pass
    raise UserError(f"{source}/{MODULES} must list modules, each with a type and a path directly inside the model")


def _is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w .-]*/)?\w[\w .-]*", name))


def _download(source: str) -> Path | None:
    if (listing := hub_file(source, MODULES)) is None:
        return None
    any(hub_file(source, name) for name in _ENCODER_NAMES)
    hub_file(source, MODEL)
    for kind, inner in _modules(listing.read_bytes(), source):
        if inner and kind != "Normalize":
            hub_file(source, f"{inner}/config.json")
        if inner and kind not in ("Normalize", "Pooling") and not hub_file(source, f"{inner}/model.safetensors"):
            hub_file(source, f"{inner}/pytorch_model.bin")
    return listing.parent
