"""The settings of a training run. Each field is a flag, and a key of a --config file."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from pretrain.config.data import DataSettings
from pretrain.config.model import ModelSettings
from pretrain.config.resume_rules import Fixed, Free, Noted, OnResume, ThisStart, Tunable
from pretrain.config.section import Section, Share

_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def _count(value: Any) -> Any:
    """Such as 10M, 1.7B or 2e9."""
    found = re.fullmatch(r"(\d[\d_]*\.?\d*(?:E\+?\d{1,2})?) ?([KMBGT]?)", str(value).strip().upper())
    if not found:
        raise ValueError("should be a count, such as 5000, 10M or 1.7B")
    return int(Decimal(found[1]).scaleb(_POWERS[found[2]]))


Count = Annotated[int, BeforeValidator(_count), Field(ge=0, le=10**15)]


class MixingSettings(Section):
    """Mixing and masks over time"""

    data_temperature: Fixed[Annotated[float, Field(ge=0.1, le=1000)] | None] = None
    """Draw from each --data argument by its size to the power 1 / this. 1 is by size, and more evens them out."""
    final_mask_rate: Fixed[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """Move in a straight line from --mask-rate to this, over the run or the phase."""


class ObjectiveSettings(Section):
    """Teacher and generator"""

    teacher: Free[str | None] = None
    """Also learn this model's predictions for the masked words. A resume refuses one with other weights."""
    teacher_weight: Tunable[Annotated[float, Field(gt=0, le=1)] | None] = None
    """Its share of the loss on words; the text's own words have the rest. Default: 0.8."""
    teacher_hidden_weight: Fixed[Annotated[float, Field(ge=0, le=1e4)] | None] = None
    """The weight of the loss on its last hidden states. Default: 0, or 10 if it has no masked-word head."""
    generator_width: Fixed[Annotated[int, Field(ge=64, le=4096, multiple_of=64)] | None] = None
    """Of the generator of --objective rtd. Default: a quarter of the model's, rounded up to a multiple of 64."""


class BatchSettings(Section):
    """Batch"""

    global_batch_size: Fixed[int] = Field(default=32, gt=0, le=2**20)
    """Samples in a step, over all ranks and micro-batches."""
    initial_batch_size: Fixed[Annotated[int, Field(gt=0, le=2**20)] | None] = None
    """Start with this many, and move in a straight line to --global-batch-size."""
    batch_ramp_steps: Fixed[PositiveInt | None] = None
    """How long that takes. Default: the whole run, or the whole phase."""
    batch_ramp_tokens: Fixed[Count | None] = None
    """The same, in tokens."""
    gradient_accumulation_steps: Free[Annotated[int, Field(gt=0, le=2**20)] | None] = None
    """Micro-batches in a step on each rank. Default: as few as suit the device's memory."""
    micro_batch_size: Free[PositiveInt | None] = None
    """The most samples in a micro-batch."""
    allreduce_post_accumulation: Free[bool] = True
    """Sum gradients over ranks once a step, not after every micro-batch."""
    allreduce_16_bit: Free[bool | None] = None
    """Send gradients in the 16-bit type of --precision. Default: on GPUs, while the sum stays within 0.5%."""
    zero: Free[bool | None] = None
    """Shard the optimizer's state and its update over the ranks (ZeRO stage 1). Default: on CPUs under MPI."""
    activation_checkpointing: Free[bool] = False
    """Compute each layer again in the backward pass, to save memory."""


class UpdateSettings(Section):
    """Update"""

    optimizer: Fixed[Literal["adam", "stable-adamw", "lamb", "muon"]] = "adam"
    """muon is for the layers' matrices, with Adam for the rest. Weight decay is decoupled, and spares vectors."""
    learning_rate: Tunable[Annotated[float, Field(ge=0)] | None] = None
    """The peak rate. Default: from the model's width, 2e-3 for tiny to 2e-4 for base; a quarter with --init-from."""
    lr_schedule: Tunable[Literal["constant", "linear", "cosine", "polynomial", "wsd"]] = "linear"
    """What follows the warmup. wsd (warmup-stable-decay) holds the peak, and decays at the end."""
    decay_proportion: Tunable[Annotated[float, Field(ge=0, le=1)] | None] = None
    """The share of the steps, at the end, over which wsd decays. Default: 0.2, or all that a branch adds."""
    decay_shape: Tunable[Literal["linear", "1-sqrt"]] = "linear"
    """The shape of wsd's decay."""
    final_lr_ratio: Tunable[float] = Field(default=0.0, ge=0, le=1)
    """The rate at the end of a decay, as a share of the peak."""
    lr_power: Tunable[PositiveFloat] = 0.5
    """The power of the polynomial schedule."""
    warmup_proportion: Tunable[Annotated[float, Field(ge=0, le=1)] | None] = None
    """The share of the steps over which the rate rises from 0. Default: 0.1."""
    warmup_steps: Tunable[Annotated[float, Field(ge=0)] | None] = None
    """The same, in steps."""
    warmup_tokens: Tunable[Count | None] = None
    """The same, in tokens."""
    weight_decay: Tunable[float] = Field(default=0.01, ge=0)
    """Each update shrinks a weight by this times the learning rate."""
    beta1: Tunable[Share] = 0.9
    """The decay of the gradient's running mean."""
    beta2: Tunable[Share] = 0.98
    """The decay of its running square."""
    epsilon: Tunable[PositiveFloat] = 1e-6
    """Added to the root of the running square."""
    bias_correction: Tunable[bool] = True
    """Correct the running means for their start at zero."""
    max_grad_norm: Tunable[float] = Field(default=1.0, ge=0)
    """Clip the norm of the whole gradient to this; 0 does not clip."""


class ComputeSettings(Section):
    """Compute"""

    precision: Noted[Literal["fp16", "bf16", "fp32", "fp8"] | None] = None
    """Of the matrix products; weights stay in fp32. fp8 is bf16 but for the layers' products. Default: fp16."""
    loss_scale: Free[float] = Field(default=65536.0, ge=1, le=2.0**100)
    """Where fp16's dynamic loss scale starts."""
    device: Free[Literal["auto", "cpu", "cuda"]] = "auto"
    """auto takes one GPU for each rank where there are GPUs."""
    share_gpus: Free[bool] = False
    """Let several ranks use one GPU, to rehearse a cluster job. It is for correctness, not for speed."""
    deterministic: Free[bool] = False
    """Use only repeatable GPU kernels. A CPU run is always repeatable."""
    compile: Free[bool] = True
    """Use the fused GPU kernels, which Triton compiles at the start."""
    cuda_graphs: Free[bool] = True
    """Record those kernels' launches and replay them, which keeps a fast GPU busy."""
    sampled_softmax: Noted[int] = Field(default=0, ge=0, le=10**6)
    """On a CPU, predict among the targets' words and this many drawn ones, which is faster. 0 takes all words."""
    engine: Noted[Literal["torch", "onnxruntime"]] = "torch"
    """What runs the forward and backward passes."""


class LengthSettings(Section):
    """Length"""

    max_steps: Free[Annotated[int, Field(gt=0, le=10**10)] | None] = None
    """The run's length, in attempted updates. Default: 400, a first trial."""
    epochs: Free[Annotated[float, Field(gt=0, le=10**6)] | None] = None
    """The run's length, in passes over the data."""
    max_tokens: Free[Annotated[Count, Field(gt=0)] | None] = None
    """The run's length, such as 10M or 1.7B. A sample counts as --max-seq-length tokens."""
    budget_minutes: Free[Annotated[float, Field(gt=0, le=10**6)] | None] = None
    """Fit the whole schedule into this time, over all of the run's jobs."""
    phases: Free[tuple[dict[str, Any], ...]] = Field(default=(), max_length=1000, json_schema_extra={"flag": False})
    """Each has its own length, and the settings in which it differs. See docs/phases.md."""
    earlier_lengths: Free[tuple[Annotated[str, Field(pattern=r"^\d+:[1-9]\d*(,[1-9]\d*)*$")], ...]] = Field(
        default=(), json_schema_extra={"flag": False}
    )
    """What --budget-minutes chose on the way. STEP:A,B says that the phases had A and B steps until that step."""
    stop_at_step: ThisStart[PositiveInt | None] = None
    """Save and leave after this step, with the schedule unchanged."""
    max_minutes: ThisStart[PositiveFloat | None] = None
    """Save and leave after this long, with the schedule unchanged."""


class OutputSettings(Section):
    """Output"""

    output_dir: Free[Path] = Field(default=Path("pretrain-run"), validate_default=True)
    """The run's folder. A run that is already there is resumed."""
    eval_every: Free[PositiveInt | None] = None
    """Steps between evaluations. Default: a twentieth of the run, and at least 100."""
    eval_samples: Free[PositiveInt] = 1024
    """The most samples of each set to evaluate on."""
    eval_pairs: Free[tuple[str, ...]] = ()
    """Files or folders of minimal pairs, as BLiMP's. Each evaluation logs the accuracy on --eval-samples of them."""
    report_to: Free[tuple[Literal["wandb", "mlflow", "tensorboard", "none"], ...]] = ()
    """Also send the metrics to these trackers. TensorBoard's files are always written."""
    checkpoint_every: Free[PositiveInt | None] = None
    """Steps between checkpoints, beside those by time."""
    checkpoint_minutes: Free[PositiveFloat] = 15.0
    """The most time between checkpoints."""
    keep_last: Free[PositiveInt] = 3
    """How many recent checkpoints to keep, beside the best."""
    keep_every: Free[PositiveInt | None] = None
    """Also save at multiples of this step, and keep those checkpoints for good."""
    resume_from: ThisStart[PositiveInt | None] = None
    """Roll back to the checkpoint of this step. Settings of the update may then change."""
    branch_from: Free[str | None] = None
    """Start this folder from another run's checkpoint, with its settings, optimizer and place in the data."""
    stall_timeout: Free[float] = Field(default=600.0, gt=0, le=86_400)
    """End the job when a rank makes no progress for this many seconds."""

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("wandb", "mlflow") if name in self.report_to]


LENGTHS = ("max_steps", "epochs", "max_tokens", "budget_minutes")
SCHEDULE = (
    *("learning_rate", "lr_schedule", "lr_power", "decay_proportion", "decay_shape", "final_lr_ratio"),
    *("warmup_proportion", "warmup_steps", "warmup_tokens"),
)
RAMP = ("initial_batch_size", "batch_ramp_steps", "batch_ramp_tokens")
ROTARY = ("global_rope_theta", "local_rope_theta")
OF_A_PHASE = (
    *("data", "data_weights", "data_temperature", "text_column", "encoding", "document_break", "data_format"),
    *("max_seq_length", "objective", "mask_rate", "final_mask_rate", "whole_word_masking", "short_sequence_share"),
    *("global_batch_size", *RAMP, "gradient_accumulation_steps", "micro_batch_size", *SCHEDULE, *ROTARY),
    *("weight_decay", "beta1", "beta2", "epsilon", "max_grad_norm", *LENGTHS[:3]),
)
_MOST_TOKENS = 1 << 28  # in a step: seven times the largest published one


class Settings(
    OutputSettings,
    LengthSettings,
    ComputeSettings,
    UpdateSettings,
    BatchSettings,
    ModelSettings,
    ObjectiveSettings,
    MixingSettings,
    DataSettings,
):
    """Pretrain a BERT, or resume the run in --output-dir."""

    # Two ways to say one thing. A flag for either replaces a --config file's value for both.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("gradient_accumulation_steps", "micro_batch_size"),
        ("warmup_proportion", "warmup_steps", "warmup_tokens"),
        ("batch_ramp_steps", "batch_ramp_tokens"),
        ("data_weights", "data_temperature"),
        LENGTHS,
        ("model", "init_from"),
    )

    @field_validator(
        "data", "eval_data", "eval_pairs", "tokenizer", "init_from", "teacher", "model", "branch_from", "output_dir"
    )
    @classmethod
    def _from_any_folder(cls, value: Any, info: Any) -> Any:
        """So that the stored settings mean the same from any folder. Hub names and presets stay as they are."""
        if isinstance(value, Path):
            return value.expanduser().absolute()
        if not value or (info.field_name == "model" and re.fullmatch(r"[A-Za-z-]+(-\d+m)?", value)):
            return value
        return tuple(map(_absolute, value)) if isinstance(value, tuple) else _absolute(value)

    @field_validator("phases", mode="before")
    @classmethod
    def _with_field_names(cls, phases: Any) -> Any:
        def named(phase: dict[Any, Any]) -> dict[str, Any]:
            values = {str(name).lower().replace("-", "_").lstrip("_"): value for name, value in phase.items()}
            lists = {
                name for name in ("data", "data_weights") if isinstance(values.get(name), str | Path | float | int)
            }
            values |= {name: [values[name]] for name in lists}
            return values | ({"data": [_absolute(str(each)) for each in values["data"]]} if values.get("data") else {})

        return [named(each) if isinstance(each, dict) else each for each in phases or ()]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for names in self.alternatives:
            given = [flag(name) for name in names if getattr(self, name) not in (None, ())]
            if len(given) > 1 and "model" not in names:
                raise ValueError(f"give {given[0]} or {given[1]}, not both")
        if (self.batch_ramp_steps or self.batch_ramp_tokens) and not self.initial_batch_size:
            raise ValueError("a batch ramp needs --initial-batch-size")
        if max(self.global_batch_size, self.initial_batch_size or 0) * self.max_seq_length > _MOST_TOKENS:
            raise ValueError(f"--global-batch-size x --max-seq-length is over {_MOST_TOKENS:,} tokens a step")
        if self.phases and self.epochs:
            raise ValueError("--epochs cannot scale phases: give it in each phase, or use --max-steps or --max-tokens")
        for number, phase in enumerate(self.phases, 1):
            if wrong := [name for name in phase if name not in OF_A_PHASE or name not in Settings.model_fields]:
                why = "cannot change from phase to phase" if wrong[0] in Settings.model_fields else "is no setting"
                raise ValueError(f"phase {number}: {wrong[0]} {why}")
            if not any(phase.get(name) for name in LENGTHS):
                raise ValueError(f"phase {number} needs a length of its own: max_steps, max_tokens or epochs")
            try:
                self.in_phase(number - 1)
            except ValidationError as error:
                problem = error.errors()[0]
                where = "".join(f"{name} {problem['input']}: " for name in problem["loc"][:1])
                raise ValueError(f"phase {number}: {where}{problem['msg'].removeprefix('Value error, ')}") from None
        return self

    def in_phase(self, index: int) -> "Settings":
        """The settings of one phase, counted from 0. A run without phases has one."""
        if not self.phases:
            return self
        own, inherited = self.phases[index], self.model_dump(exclude_unset=True, exclude={"phases", *LENGTHS})
        dropped = {*RAMP} if index or own.keys() & RAMP else set()  # the run's ramp is the first phase's
        dropped |= {"data_weights"} if "data" in own else set()
        dropped |= {"final_mask_rate"} if "mask_rate" in own else set()
        kept = {name: value for name, value in inherited.items() if name not in dropped}
        rotary = {name: value for phase in self.phases[:index] for name, value in phase.items() if name in ROTARY}
        return Settings.model_validate(overridden(kept | rotary, own))


def overridden(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A value that is given also replaces the other ways to say the same thing."""
    replaced = {name for names in Settings.alternatives if given.keys() & names for name in names}
    return {name: value for name, value in values.items() if name not in replaced} | given


class Plan(Settings):
    """A run's settings once all that was left open is settled. It is built once, and never changed."""

    max_steps: int
    learning_rate: float
    warmup_steps: float
    precision: Literal["fp16", "bf16", "fp32", "fp8"]
    eval_every: int

    @property
    def wide_precision(self) -> Literal["fp16", "bf16", "fp32"]:
        """That of all which is not in fp8."""
        return "bf16" if self.precision == "fp8" else self.precision

    def first_phase(self) -> "Plan":
        return Plan.model_validate(self.in_phase(0).model_dump())

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set(settings_with(OnResume.THIS_START)))


def settings_with(*rules: OnResume) -> list[str]:
    return [name for name, field in Settings.model_fields.items() if any(rule in field.metadata for rule in rules)]


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    is_pattern = not name.startswith("hf:") and any(character in name for character in "*?[")
    return str(path.absolute()) if path.exists() or is_pattern else name


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
