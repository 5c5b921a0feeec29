"""Whether a trained model keeps its vocabulary. A new one has helped only a very small model, on a long enough run."""

from itertools import chain
from pathlib import Path

from pretrain.config.phases import phases_of
from pretrain.config.settings import Settings
from pretrain.data import Tokenizer
from pretrain.data.read.find_files import evaluation_files, merged, training_files
from pretrain.data.tokenize.loading import holds_our_tokenizer
from pretrain.data.tokenize.train_vocabulary import sample_text
from pretrain.model import ModelConfig
from pretrain.model.io import pretrained
from pretrain.parallel import Group
from pretrain.plan.choices.amount import planned_tokens
from pretrain.plan.choices.open_settings import OpenSettings
from pretrain.plan.choices.task import is_masked_words
from pretrain.plan.model_config import Origin

# Whoever gives one of these has a vocabulary in mind.
_OF_A_VOCABULARY = ("new_tokenizer", "extend_vocab", "tokenizer", "tokenizer_type", "vocab_size", "keep_whitespace")
_WIDEST = 128
_LEAST_WORDS, _LEAST_TOKENS = 500_000, 1_000_000  # of the text, and of the run
_LEAST_SPLIT = 0.15  # of the tokens continue a word. BERT's vocabulary gives 7% on a novel, and 22% on biomedical text
_BLOCKS = 16  # of the sample, that show that share


def choose_vocabulary(
    settings: OpenSettings, config: ModelConfig, origin: Origin, budget: float | None, group: Group
) -> None:
    """Collective. `budget` is the result of `tokens_in_budget`."""
    if not settings.are_open(*_OF_A_VOCABULARY):
        return
    why = group.on_root(lambda: _tied_to_its_own(settings, config, origin))
    is_new = False
    if not why:
        whole, phases = Settings.model_validate(settings.values), phases_of(settings.values)
        _, own = pretrained.find_model_tokenizer(origin.saved.location, phases[0], group)
        files, *others = (merged(training_files(each, group, [whole.output_dir])) for each in phases)
        others += evaluation_files(whole.eval_data, phases[0], group, [whole.output_dir])
        if own.model_type != "wordpiece" or any(file.is_prepared or file.is_shard for file in chain(files, *others)):
            why = "only a WordPiece is replaced unasked, and only on raw text"
        else:
            words, split = group.on_root(lambda: _fit(own, sample_text(files, phases[0])))
            tokens = budget or planned_tokens(phases, whole, [words] * len(phases))
            is_new, why = _judged(words, split, tokens)
    if is_new:
        why += ". Use the model with its own tokenizer; --no-new-tokenizer keeps the old one"
        settings.choose("vocabulary", "a new vocabulary", why, new_tokenizer=True)
        settings.fill(cased=True)  # an uncased model lost nothing by it
    else:
        settings.choose("vocabulary", "the model's own vocabulary", why)


def _tied_to_its_own(settings: OpenSettings, config: ModelConfig, origin: Origin) -> str | None:
    """A reason that needs no look at the text."""
    if origin.config.hidden_size > _WIDEST:
        return "a new one is known to help only a much smaller model"
    if settings.values["teacher"]:
        return "the teacher must share it"
    if config.sentence_files or settings.values["model"] or not is_masked_words(settings.values):
        return "a new one is known to help only masked-word training of a plain encoder in its own shape"
    if holds_our_tokenizer(Path(origin.saved.location)):
        return "the model is continued from an earlier run"
    return None


def _fit(tokenizer: Tokenizer, sample: list[str]) -> tuple[int, float]:
    """The sample's words, and the share of its tokens that continue a word or are unknown."""
    ids, _ = tokenizer.encode_flat(sample[:_BLOCKS])
    misfits = int((~tokenizer.word_starts(ids.astype(int)) | (ids == tokenizer.unk_id)).sum())
    return sum(block.count(" ") for block in sample), misfits / max(1, len(ids))


def _judged(words: int, split: float, tokens: float) -> tuple[bool, str]:
    """Whether to replace the vocabulary, and why. `tokens` is 0 for a run whose length is still to be chosen."""
    if words < _LEAST_WORDS:
        return False, f"a new one needs {_LEAST_WORDS:,} words of text"
    if 0 < tokens < _LEAST_TOKENS:
        return False, f"a new one needs a run of {_LEAST_TOKENS:,} tokens"
    if split < _LEAST_SPLIT:
        return False, f"it suits the text, of whose tokens only {split:.0%} continue a word or are unknown"
    return True, f"the model is small, and {split:.0%} of its tokens for this text continue a word or are unknown"
