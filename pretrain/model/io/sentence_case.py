"""A sentence model's `do_lower_case`, as a step of its tokenizer, which is where the stock library puts it."""

from pathlib import Path

import tokenizers
from tokenizers import normalizers

from pretrain.data import Tokenizer, load_tokenizer
from pretrain.data.cache import build_once
from pretrain.data.tokenize.huggingface import PythonTokenizer
from pretrain.errors import UserError
from pretrain.model.io.sentence_transformers import ENCODER, lowers_case, read_sentence_files
from pretrain.parallel import Group
from pretrain.store.digests import digest


def with_sentence_case(location: str, tokenizer: Tokenizer, cache: Path, group: Group) -> tuple[str, Tokenizer]:
    """Collective. The tokenizer of the model at `location` as its users have it, and the name that opens it."""
    if tokenizer.lowers_case or not group.on_root(lambda: lowers_case(read_sentence_files(location))):
        return location, tokenizer
    if isinstance(tokenizer, PythonTokenizer):
        raise UserError(
            f"{location} sets do_lower_case in its {ENCODER}, and its tokenizer is written in Python, so no step can "
            "be added to it: give a copy of the folder without that setting, and text in lower case"
        )
    folder = cache / "tokenizers" / digest([tokenizer.fingerprint, tokenizer.template(2), "lower case"])
    group.on_root(lambda: build_once(folder, lambda into: _save_lowered(tokenizer, into)))
    return str(folder), group.build(lambda: load_tokenizer(folder))


def _save_lowered(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if isinstance(first := backend.normalizer, normalizers.BertNormalizer):  # so that it stays BERT's own pipeline
        first.lowercase, first.strip_accents = True, bool(first.strip_accents)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([] if first is None else [first])])
    Tokenizer(backend, tokenizer.roles).save(folder)
