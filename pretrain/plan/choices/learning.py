"""How a run learns: its first weights, its optimizer with its rate, its softmax and its precision."""

import math

import torch

from pretrain.config.phases import Values, phases_of
from pretrain.model import ModelConfig, fastest_precision
from pretrain.objectives import objective_named
from pretrain.objectives.sampled_softmax import SampledMaskedLM
from pretrain.optim.schedules import rate_for_width
from pretrain.parallel import Group
from pretrain.plan.choices.open_settings import OpenSettings
from pretrain.plan.model_config import Origin

_WITH_MUON = {"beta1": 0.8, "beta2": 0.995, "epsilon": 1e-5}  # for the weights that it leaves to Adam
_WIDEST_FOR_MUON = 128  # of a model that another optimizer has trained
_STEPS_OF_A_SHORT_RUN = 100
_OF_AN_EMBEDDER = 4.5e-4  # the rate at a width of 128
_DRAWN_WORDS = 512
_FEWEST_TO_DRAW_FROM = 4096  # with fewer words, the sample holds too many of them to save time


def choose_start(settings: OpenSettings) -> None:
    if settings.are_open("weight_init") and not settings.values["init_from"]:
        why = "they skip the first plateau of the loss"
        settings.choose("start", "first weights from the text's statistics", why, weight_init="corpus")


def choose_optimizer(settings: OpenSettings, config: ModelConfig, origin: Origin | None, device: torch.device) -> None:
    if settings.are_open("optimizer"):
        name, why = _optimizer(settings.values, config, origin)
        settings.choose("optimizer", name, why, optimizer=name)
    if settings.values["optimizer"] == "muon":
        settings.fill(**_WITH_MUON, warmup_proportion=0.02, rational_muon=device.type == "cpu")


def _optimizer(values: Values, config: ModelConfig, origin: Origin | None) -> tuple[str, str]:
    if not origin or values["resize"]:
        return "muon", "a new model learns faster with it than with Adam"
    if origin.setting("optimizer") == "muon":
        return "muon", "the run that made the model had it"
    if config.hidden_size <= _WIDEST_FOR_MUON:
        return "muon", "it gave the best adaptation that is known for so small a model"
    return "adam", "it adapts a model of this size as well as Muon does, in less time"


def choose_rate(settings: OpenSettings, width: int, steps: float) -> None:
    """The rate of a trained model under Adam rises with the run's steps, from the usual one to twice that."""
    values, usual = settings.values, usual_learning_rate(settings.values, width)
    if not settings.are_open("learning_rate"):
        return
    rate, why = usual, f"that suits a width of {width}"
    if _is_trained(values) and values["optimizer"] == "adam" and not phases_of(values)[0].embeds:
        rate = float(f"{usual * min(2.0, max(1.0, math.sqrt(steps / _STEPS_OF_A_SHORT_RUN))):.2g}")
        why += f" and about {steps:,.0f} steps"
    why += ", and is low so that the model keeps what it knows" * _is_trained(values)
    settings.choose("rate", f"a peak rate of {rate:g}", why, learning_rate=rate)


def _is_trained(values: Values) -> bool:
    """Unless it has much to learn anew. A new tokenizer at the full rate was measured only with Muon."""
    is_moved = values["new_tokenizer"] and values["optimizer"] == "muon"
    return bool(values["init_from"] and not (values["resize"] or is_moved))


def usual_learning_rate(values: Values, width: int) -> float:
    """It is `at_128` x (128 / width) ** `power`, and no more than `at_128`. A trained model gets a quarter."""
    if phases_of(values)[0].embeds and values["init_from"]:
        return rate_for_width(_OF_AN_EMBEDDER, width, 1.0)
    at_128, power = (3e-3, 1.0) if values["optimizer"] == "muon" else (2e-3, 1.285)
    return rate_for_width(at_128 / (4 if _is_trained(values) else 1), width, power)


def choose_softmax(settings: OpenSettings, config: ModelConfig, device: torch.device) -> None:
    is_worthwhile = config.vocab_size >= _FEWEST_TO_DRAW_FROM and not why_no_sample(settings.values, config, device)
    if settings.are_open("sampled_softmax") and is_worthwhile:
        why = "it is faster on a CPU. Evaluation is over all words"
        settings.choose("softmax", "a sampled softmax", why, sampled_softmax=_DRAWN_WORDS)


def why_no_sample(values: Values, config: ModelConfig, device: torch.device) -> str | None:
    """What keeps this run from sampling its softmax, if anything does."""
    obstacles = {
        "on a GPU, whose CUDA graphs need fixed shapes": device.type == "cuda",
        "with a --teacher": values["teacher"],
        f"with --objective {values['objective']}": not issubclass(
            SampledMaskedLM, objective_named(values["objective"])
        ),
        f"with --engine {values['engine']}": values["engine"] != "torch",
        "on a model that trains through its stock module": not config.on_fast_path,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def choose_precision(settings: OpenSettings, config: ModelConfig, device: torch.device, group: Group) -> None:
    """Collective. The demo keeps fp16 on a CPU too, to show the loss scale, and so does a run that sets that scale."""
    is_open = settings.are_open("precision", "loss_scale") and settings.values["engine"] == "torch"
    if is_open and device.type == "cpu" and any(phase.data for phase in phases_of(settings.values)):
        precision = fastest_precision(config, device, group)
        why = "this CPU has a unit for it" if precision == "bf16" else "16 bits would be no faster here"
        settings.choose("precision", precision, why, precision=precision)
