"""Where a tokenizer's files are, and what they say about how to read them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrain.data.read.streams import read_json_object
from pretrain.data.tokenize.tokenizer import CONFIG
from pretrain.errors import UserError, first_line
from pretrain.store.digests import file_digest

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model", "*.spm", CONFIG)  # the first that is there
_CONFIGS = ("special_tokens_map.json", CONFIG)
_FILES: tuple[str, ...] = (*_VOCABULARIES, *_CONFIGS, "config.json", "added_tokens.json", "merges.txt")
_FILES += ("*.codes", "dict.txt", "entity_vocab.json", "word_shape.json", "word_pronunciation.json")  # rarer classes'
_LARGEST = 256 << 20  # bytes; XLM-V's tokenizer.json has 61 MB

# The classes, and the model types that imply them, whose files are read without `transformers`.
_KINDS = {
    "generic": "PreTrainedTokenizer TokenizersBackend modernbert",
    "bert": "BertTokenizer DistilBertTokenizer ElectraTokenizer bert distilbert electra",
    "roberta": "RobertaTokenizer roberta",
    "xlm-roberta": "XLMRobertaTokenizer xlm-roberta",
}
# Every entry that `Tokenizer.save` may write in its configuration. `transformers` writes others too.
_SAVED_ENTRIES = {
    *("tokenizer_class", "pad_token", "unk_token", "cls_token", "sep_token", "mask_token", "bos_token", "eos_token"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
    *("model_max_length", "model_input_names"),
}


@dataclass(frozen=True)
class TokenizerFiles:
    name: str  # as the user gave it
    path: Path  # the vocabulary
    folder: Path | None = None  # None for a file that was named by itself
    config: dict[str, Any] = field(default_factory=dict)
    stock_class: str = ""  # what `AutoTokenizer` goes by: a class or else a model type, if the files name one

    @property
    def kind(self) -> str | None:
        return next((kind for kind, names in _KINDS.items() if self.stock_class in names.split()), None)

    @property
    def is_sentence_piece(self) -> bool:
        return self.path.suffix in (".model", ".spm")

    @property
    def is_word_list(self) -> bool:
        return self.path.suffix != ".json" and not self.is_sentence_piece

    @property
    def is_saved_by_us(self) -> bool:
        """Whether `Tokenizer.save` wrote the folder, so that its tokenizer.json is the pipeline that was trained on."""
        return (
            self.path.name == "tokenizer.json"
            and self.stock_class in ("PreTrainedTokenizer", "BertTokenizer")
            and {"tokenizer_class", "mask_token"} <= self.config.keys() <= _SAVED_ENTRIES
            and not self.added_tokens()
        )

    def added_tokens(self) -> set[str]:
        """Those that the files beside the vocabulary declare."""
        declared = self.config.get("added_tokens_decoder")
        listed = list(declared.values()) if isinstance(declared, dict) else []
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed += self.config[key] if isinstance(self.config.get(key), list) else []
        if self.folder and (self.folder / "added_tokens.json").is_file():
            listed += read_json_object(self.folder / "added_tokens.json")
        return set(filter(None, map(token_text, listed)))

    def digests(self) -> dict[str, str]:
        return {path.name: file_digest(path) for path in (_files_in(self.folder) if self.folder else [self.path])}


def token_text(entry: Any) -> str | None:
    """A configuration gives a token as text, or as an object with its options."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def locate(name_or_path: str | Path) -> TokenizerFiles:
    name, path = str(name_or_path), Path(name_or_path).expanduser()
    if path.is_file() and path.name == "vocab.json":  # its merges.txt is needed too
        path = path.parent
    if path.is_file():
        return TokenizerFiles(name, _within_limit(path))
    return _in_folder(name, path if path.is_dir() else _download(name))


def _in_folder(name: str, folder: Path) -> TokenizerFiles:
    # A run keeps its tokenizer in model/, and a prepared corpus in tokenizer/.
    places = (sorted((folder / inner).glob(file)) for inner in ("", "model", "tokenizer") for file in _VOCABULARIES)
    if not (path := next((each for found in places for each in found if each.is_file()), None)):
        raise UserError(f"--tokenizer {name} holds no tokenizer.json, vocab.txt, vocab.json or SentencePiece model")
    files = {file.name: _within_limit(file) for file in _files_in(path.parent)}
    config: dict[str, Any] = {}
    for each in filter(files.__contains__, _CONFIGS):
        config |= read_json_object(files[each])
    named = config.get("tokenizer_class")
    if not named and "config.json" in files:
        model = read_json_object(files["config.json"])
        named = model.get("tokenizer_class") or model.get("model_type")
    return TokenizerFiles(name, path, path.parent, config, str(named or "").removesuffix("Fast"))


def _files_in(folder: Path) -> list[Path]:
    return sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})


def _within_limit(path: Path) -> Path:
    if path.stat().st_size > _LARGEST:
        raise UserError(f"{path} is over {_LARGEST >> 20} MB, too large to be a tokenizer's file")
    return path


def _download(name: str) -> Path:
    """The folder that holds a hub model's tokenizer files. Without a network, the hub's cache serves."""
    missing = f"--tokenizer {name}: no such file or folder"
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".txt", ".json", ".model")):
        raise UserError(missing)
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    cached = None
    try:
        config, *vocabularies = (hub.try_to_load_from_cache(name, file) for file in (CONFIG, *_VOCABULARIES[:2]))
        if isinstance(config, str) and any(isinstance(each, str) for each in vocabularies):
            cached = Path(config).parent
            # These kinds need no other file, so a node behind a firewall does not have to wait for the hub.
            if _in_folder(name, cached).kind:
                return cached
        return Path(hub.snapshot_download(name, allow_patterns=list(_FILES), ignore_patterns=["*/*"], tqdm_class=NoBar))
    except Exception as error:  # the hub's errors share no base class with those of its HTTP library
        if cached:
            return cached
        raise UserError(f"{missing}, and the hub did not give it ({first_line(error)})") from None
