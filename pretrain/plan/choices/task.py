"""The objective and its masks."""

from pretrain.config.data import PAIRS
from pretrain.config.phases import Values, phases_of
from pretrain.model import ModelConfig
from pretrain.plan.choices.open_settings import OpenSettings
from pretrain.plan.model_config import Origin

_MORE_TARGETS = "a step then has more words to learn from. Evaluation masks 15%"


def choose_objective(settings: OpenSettings, config: ModelConfig, origin: Origin | None) -> None:
    """For a request that names none. A model that one of our runs made keeps that run's."""
    own = origin and origin.setting("objective")
    objective = own or ("mlm" if settings.are_open("objective") else settings.values["objective"])
    settings.values |= {"objective": objective if config.takes_pairs else objective.removesuffix(PAIRS)}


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
