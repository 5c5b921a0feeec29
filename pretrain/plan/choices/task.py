"""The objective and its masks."""

from pretrain.config.data import PAIRS
from pretrain.config.phases import Values, phases_of
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.io.huggingface import count_labels
from pretrain.model.pooling import read_pooling
from pretrain.parallel import Group
from pretrain.plan.choices.open_settings import OpenSettings
from pretrain.plan.model_config import Origin
from pretrain.store.locate import find_source

OF_MASKS = ("mask_rate", "final_mask_rate", "eval_mask_rate", "whole_word_masking", "teacher_hidden_weight")
_WITH_WORDS = ("eval_pairs", "new_tokenizer", "resize", "sampled_softmax")
_MORE_TARGETS = "a step then has more words to learn from. Evaluation masks 15%"


def choose_objective(settings: OpenSettings, config: ModelConfig, origin: Origin | None, group: Group) -> None:
    """Collective. For a request that names none. A model that one of our runs made keeps that run's."""
    own = origin and origin.setting("objective")
    objective = own or ("mlm" if settings.are_open("objective") else settings.values["objective"])
    if not own and settings.are_open("objective") and group.on_root(lambda: _is_for_search(settings, config)):
        why = "the model is an embedder. --objective mlm trains masked words"
        settings.choose("objective", "contrastive training", why, objective=(objective := "contrastive"))
    settings.values |= {"objective": objective if config.takes_pairs else objective.removesuffix(PAIRS)}


def _is_for_search(settings: OpenSettings, config: ModelConfig) -> bool:
    """Whoever gives a setting of masked words, or a teacher of them, has those in mind."""
    values = settings.values
    if not (config.sentence_files and settings.are_open(*OF_MASKS)) or any(values[name] for name in _WITH_WORDS):
        return False
    if values["engine"] != "torch" or any("objective" in each or each.keys() & OF_MASKS for each in values["phases"]):
        return False
    try:
        read_pooling(config.sentence_files, values["init_from"], trains=False)
    except UserError:  # masked words need no pooling
        return False
    try:
        return not values["teacher"] or count_labels(find_source(values["teacher"]).location) == 1
    except UserError as error:
        raise UserError(f"--teacher: {error}") from None


def is_masked_words(values: Values) -> bool:
    return all(each.objective.removesuffix(PAIRS) == "mlm" for each in phases_of(values))


def choose_masks(settings: OpenSettings) -> None:
    """Only masked-word training is known to gain from more masks."""
    values = settings.values
    if not (settings.are_open("mask_rate") and is_masked_words(values)):
        return
    settings.fill(eval_mask_rate=0.15)
    # A falling rate depends on the run's length, which phases, and a run that is to be branched, leave open.
    has_one_end = not values["phases"] and values["lr_schedule"] not in ("constant", "wsd")
    if has_one_end and not values["init_from"] and settings.are_open("final_mask_rate"):
        settings.choose("masks", "40% masks that fall to 15%", _MORE_TARGETS, mask_rate=0.4, final_mask_rate=0.15)
    else:
        settings.choose(
            "masks", "30% masks" + " at first" * bool(values["final_mask_rate"]), _MORE_TARGETS, mask_rate=0.3
        )


def leave_masks_to_shards(settings: OpenSettings) -> None:
    """They bring their own, which in NVIDIA's are BERT's 15%."""
    if settings.reasons.pop("masks", None):
        settings.fill(mask_rate=0.15, final_mask_rate=None)
