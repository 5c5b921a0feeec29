"""What a sentence-transformers folder holds beside its encoder: pooling, normalisation, prompts and a length.

`read_sentence_setup(source)` parses those. The files themselves travel in `ModelConfig.sentence_files`, which
`pretrained.open_config` fills on rank 0, and `write_sentence_files(folder, config.sentence_files)` puts them beside a
saved encoder.
"""

import json
import logging
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.model.config_files import is_cached, parse_json, reading

log = logging.getLogger(__name__)

Files = Mapping[str, bytes]

ARCHIVE = "sentence_transformers.zip"  # how a checkpoint holds the files, since it has no folders inside
_MODULES, _ENCODER, _MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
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
    max_length: int | None


def read_sentence_setup(source: str) -> SentenceSetup | None:
    """Of a folder, a checkpoint or a hub model. None if it is no sentence-transformers model."""
    if not (files := read_sentence_files(source)):
        return None
    modules = _modules(files[_MODULES], source)
    pooling = next((_entries(files, f"{path}/config.json") for kind, path in modules if kind == "Pooling"), {})
    modes = pooling.get("pooling_mode") or [mode for name, mode in _OLD_POOLING.items() if pooling.get(name)]
    prompts = _entries(files, _MODEL).get("prompts") or {}
    return SentenceSetup(
        modules=tuple(kind for kind, _ in modules),
        pooling=(modes,) if isinstance(modes, str) else tuple(modes),
        prompts=prompts,
        default_prompt=prompts.get(_entries(files, _MODEL).get("default_prompt_name"), ""),
        pools_prompt=pooling.get("include_prompt", True),
        max_length=length_in(files),
    )


def read_sentence_files(source: str) -> dict[str, bytes]:
    """Empty if `source` is no sentence-transformers model."""
    with reading(source):
        if (archive := Path(source, ARCHIVE)).is_file():
            with zipfile.ZipFile(archive) as held:
                return {name: held.read(name) for name in held.namelist() if _is_plain(name)}
        folder = Path(source) if Path(source).is_dir() else _download(source)
        if folder is None or not (folder / _MODULES).is_file():
            return {}
        paths = [folder / name for name in (_MODULES, _ENCODER, _MODEL)]
        for _, inner in _modules(paths[0].read_bytes(), source):
            paths += sorted((folder / inner).glob("*")) if inner else []
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}
        # Newer releases keep the length in the tokenizer's configuration alone, which is written anew.
        if length_in(files) is None and (path := folder / "tokenizer_config.json").is_file():
            length = _entries({path.name: path.read_bytes()}, path.name).get("model_max_length")
            return with_length(files, length) if isinstance(length, int) and length < 1 << 30 else files
        return files


def write_sentence_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_archive(folder: Path, files: Files) -> None:
    with zipfile.ZipFile(folder / ARCHIVE, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def length_in(files: Files) -> int | None:
    length: int | None = _entries(files, _ENCODER).get("max_seq_length")
    return length


def with_length(files: Files, length: int) -> dict[str, bytes]:
    entries = _entries(files, _ENCODER) | {"max_seq_length": length}
    return {**files, _ENCODER: json.dumps(entries, indent=2).encode()}


def _entries(files: Files, name: str) -> dict[str, Any]:
    if not isinstance(entries := parse_json(files.get(name, b"{}"), name), dict):
        raise UserError(f"the model's {name} must hold one JSON object")
    return entries


def _modules(text: bytes, source: str) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    try:
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in parse_json(text, f"{source}/{_MODULES}")]
        if all(not path or _is_plain(f"{path}/file") for _, path in modules):
            return modules
    except (TypeError, KeyError, AttributeError):
        pass
    raise UserError(f"{source}/{_MODULES} must list modules, each with a type and a path directly inside the model")


def _is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w .-]*/)?\w[\w .-]*", name))


def _download(source: str) -> Path | None:
    """The hub's cache also remembers that a file does not exist, so the hub is asked only once."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    def fetch(name: str) -> Path | None:
        if (known := hub.try_to_load_from_cache(source, name)) is not None:
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hub.hf_hub_download(source, name))
        except LocalEntryNotFoundError as error:
            # A mirror may answer with a plain 404, which the library takes for a hub that is down.
            if isinstance(cause := error.__cause__, HfHubHTTPError) and cause.response.status_code == 404:
                return None
            if not is_cached(source):
                raise
            log.warning("the hub cannot be reached, so %s is taken to have no %s", source, name)
        except EntryNotFoundError:
            pass
        return None

    if (listing := fetch(_MODULES)) is None:
        return None
    for name in (_ENCODER, _MODEL, "tokenizer_config.json"):
        fetch(name)
    for kind, inner in _modules(listing.read_bytes(), source):
        if inner and kind != "Normalize":
            fetch(f"{inner}/config.json")
        if inner and kind not in ("Normalize", "Pooling") and not fetch(f"{inner}/model.safetensors"):
            fetch(f"{inner}/pytorch_model.bin")
    return listing.parent
