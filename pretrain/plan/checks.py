"""Refusing settings that do not fit the model or each other, before any data is read."""

from collections.abc import Callable, Sequence

from pretrain.config.request import Request
from pretrain.config.settings import Settings, flag
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io import pretrained
from pretrain.objectives import objective_named
from pretrain.objectives.teacher import Distillation
from pretrain.plan.choices.task import OF_MASKS

# When each setting has an effect, and the words for when it has none.
_NEEDS: dict[str, tuple[Callable[[Settings], object], str]] = {
    "lr_power": (lambda s: s.lr_schedule.startswith("polynomial"), "without --lr-schedule polynomial"),
    "decay_proportion": (lambda s: s.lr_schedule == "wsd", "without --lr-schedule wsd"),
    "decay_shape": (lambda s: s.lr_schedule == "wsd", "without --lr-schedule wsd"),
    "final_lr_ratio": (lambda s: s.lr_schedule != "constant", "on a constant rate"),
    "activation_checkpointing": (lambda s: s.engine == "torch", "with --engine onnxruntime"),
    "data_temperature": (lambda s: len(s.data) > 1, "on a single --data argument"),
    "weight_init": (lambda s: not s.init_from, "when the weights come from --init-from"),
    "head_steps": (lambda s: s.init_from or not s.head_steps, "without --init-from: a new model's heads train with it"),
    "teacher_weight": (lambda s: s.teacher, "without --teacher"),
    "teacher_hidden_weight": (lambda s: s.teacher, "without --teacher"),
    "generator_width": (lambda s: s.objective == "rtd", "without --objective rtd"),
}
# Refused in the user's own --config file too: they mean that its `init_from`, `teacher` or `objective` is missing.
_ALSO_IN_A_FILE = {"head_steps", "teacher_weight", "teacher_hidden_weight", "generator_width"}
_MORE_POSITIONS = "; --max-positions gives it more"


def check_phases(phases: Sequence[Settings], config: ModelConfig) -> None:
    first = phases[0]
    pretrained.check_length(config, first.max_seq_length, _MORE_POSITIONS)
    objective, *others = (objective_named(each.objective) for each in phases)
    if any(each is not objective for each in others):
        raise UserError("phases may add or drop sentence pairs, but not train other heads: use --init-from for that")
    if any(each.sentence_pairs for each in phases):
        pretrained.check_pairs(config)
    if first.teacher and not (first.embeds or issubclass(Distillation, objective)):
        raise UserError(
            f"--teacher teaches masked words, which --objective {first.objective} does not train the model on"
        )
    if first.eval_pairs and WORD_HEAD not in objective.heads:
        raise UserError(
            f"--eval-pairs needs a model that predicts words, and --objective {first.objective} trains none"
        )
    for number, phase in enumerate(phases[1:], 2):
        try:
            pretrained.check_length(config, phase.max_seq_length, _MORE_POSITIONS)
            rotated = config.with_rope_theta(phase.global_rope_theta, phase.local_rope_theta)
        except UserError as error:
            raise UserError(f"phase {number}: {error}") from None
        if phase.engine == "onnxruntime" and rotated.model_dump() != config.model_dump():
            raise UserError(f"phase {number}: --engine onnxruntime cannot change the rotary bases of its graph")


def refuse_idle_flags(request: Request, phases: Sequence[Settings], config: ModelConfig) -> None:
    """For a new run: whoever gives a flag that it cannot use expects another run than they would get."""
    flags = request.flags.keys() | (request.handwritten & _ALSO_IN_A_FILE)
    windows = [config.window(depth) for depth in range(config.num_hidden_layers)]
    of_masks = (lambda s: not s.embeds, "with --objective contrastive")
    needs = _NEEDS | {
        "global_rope_theta": (lambda _: None in windows, "on a model with no global layer"),
        "local_rope_theta": (lambda _: any(windows), "on a model with no local layer"),
    }
    for name, (has_effect, when) in [*needs.items(), *((name, of_masks) for name in OF_MASKS)]:
        holders = [each for each in phases if getattr(each, name) != Settings.model_fields[name].default]
        if name in flags and holders and not any(map(has_effect, holders)):
            raise UserError(f"{flag(name)} has no effect {when}")
