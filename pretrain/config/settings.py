"""The settings of a training run, in sections. Each field is a flag, and a key of a --config file.

A default here applies to new runs only. Where the help says that a value is chosen, plan/choices/ replaces it, and the
one here serves a recipe that leaves it out.
"""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pretrain.config.data import DataSettings
from pretrain.config.duration import Count, Duration
from pretrain.config.model import ModelSettings, RotarySettings
from pretrain.config.resume_rules import Fixed, Free, Noted, OnResume, ThisStart, Tunable
from pretrain.config.section import FILE_ONLY, Section, Share


class MixingSettings(Section):
    """Mixing and masks over time"""

    data_temperature: Fixed[Annotated[float, Field(ge=0.1, le=1000)] | None] = None
    """Draw from each --data argument by its size to the power 1 / this. 1 is by size, and more evens them out."""
    final_mask_rate: Fixed[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """Move in a straight line from --mask-rate to this, over the run or the phase. Default: see --mask-rate."""
    interleave_sources: Fixed[bool] = Field(default=True, json_schema_extra=FILE_ONLY)
    """Sources take turns. Otherwise the first phase shuffles them as one, and a later phase starts each anew."""
    new_sample_order: Fixed[bool] = Field(default=True, json_schema_extra=FILE_ONLY)
    """With --init-from another run, do not repeat the order of samples that the same --seed gave that run."""


class ObjectiveSettings(Section):
    """Teacher and generator"""

    teacher: Free[str | None] = None
    """Also learn this model's predictions for the masked words or, for an embedder, this cross-encoder's scores.
    A resume refuses one with other weights."""
    teacher_weight: Tunable[float] = Field(default=0.8, gt=0, le=1)
    """Its share of the loss on words, or on pairs. Default: 0.8, or 0.5 for a cross-encoder."""
    teacher_hidden_weight: Fixed[Annotated[float, Field(ge=0, le=1e4)] | None] = None
    """The weight of the loss on its last hidden states. Default: 0, or 10 if it has no masked-word head."""
    generator_width: Fixed[Annotated[int, Field(ge=64, le=4096, multiple_of=64)] | None] = None
    """Of the generator of --objective rtd. Default: a quarter of the model's, rounded up to a multiple of 64."""


class BatchSettings(Section):
    """Batch"""

    global_batch_size: Fixed[int] = Field(default=32, gt=0, le=2**20)
    """Samples in a step, over all ranks and micro-batches. Default: 32 with --max-steps, and else chosen by length."""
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

    @property
    def ramp(self) -> Duration | None:
        return Duration.of(steps=self.batch_ramp_steps, tokens=self.batch_ramp_tokens or None)


class ScheduleSettings(Section):
    """Learning rate"""

    learning_rate: Tunable[Annotated[float, Field(ge=0)] | None] = None
    """The peak rate. Default: chosen by the optimizer and the model's width, and lower with --init-from."""
    lr_schedule: Tunable[Literal["constant", "linear", "cosine", "polynomial", "polynomial-from-start", "wsd"]] = (
        "linear"
    )
    """What follows the warmup. wsd holds the peak, and decays at the end. from-start counts its decay from step 0."""
    decay_proportion: Tunable[float] = Field(default=0.2, ge=0, le=1)
    """The share of the steps, at the end, over which wsd decays. In a branch, it is all the steps that are added."""
    decay_shape: Tunable[Literal["linear", "1-sqrt"]] = "linear"
    """The shape of wsd's decay."""
    final_lr_ratio: Tunable[float] = Field(default=0.0, ge=0, le=1)
    """The rate at the end of a decay, as a share of the peak."""
    lr_power: Tunable[PositiveFloat] = 0.5
    """The power of the polynomial schedules."""
    warmup_proportion: Tunable[Annotated[float, Field(ge=0, le=1)] | None] = 0.1
    """The share of the steps over which the rate rises from 0. Default: 0.1, or 0.02 with Muon."""
    warmup_steps: Tunable[Annotated[float, Field(ge=0)] | None] = None
    """The same, in steps."""
    warmup_tokens: Tunable[Count | None] = None
    """The same, in tokens."""

    @property
    def warmup(self) -> Duration | None:
        return Duration.of(steps=self.warmup_steps, tokens=self.warmup_tokens, proportion=self.warmup_proportion)


class OptimizerSettings(Section):
    """Optimizer"""

    optimizer: Fixed[Literal["adam", "stable-adamw", "lamb", "apex-lamb", "muon"]] = "adam"
    """muon is for the layers' matrices, with Adam for the rest. Default: muon, but adam to adapt most models."""
    weight_decay: Tunable[float] = Field(default=0.01, ge=0)
    """Each update shrinks a weight by this times the learning rate. Vectors are spared."""
    beta1: Tunable[Share] = 0.9
    """The decay of the gradient's running mean. Default: 0.9, or 0.8 with Muon."""
    beta2: Tunable[Share] = 0.98
    """The decay of its running square. Default: 0.98, or 0.995 with Muon."""
    epsilon: Tunable[PositiveFloat] = 1e-6
    """Added to the root of the running square. Default: 1e-6, or 1e-5 with Muon."""
    bias_correction: Tunable[bool] = True
    """Correct the running means for their start at zero."""
    max_grad_norm: Tunable[float] = Field(default=1.0, ge=0)
    """Clip the norm of the whole gradient to this; 0 does not clip."""
    rational_muon: Tunable[bool] = Field(default=False, json_schema_extra=FILE_ONLY)
    """On a CPU, Muon uses a rational function in place of Newton-Schulz iteration. Default: in a new run there."""


class ComputeSettings(Section):
    """Compute"""

    precision: Noted[Literal["fp16", "bf16", "fp32", "fp8"]] = "fp16"
    """Of the matrix products; weights stay in fp32. fp8 is bf16 but for the layers' products.
    Default: fp16, but a run on a CPU with --data chooses the faster of bf16 and fp32."""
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
    allreduce_post_accumulation: Free[bool] = True
    """Sum gradients over ranks once a step, not after every micro-batch."""
    allreduce_16_bit: Free[bool | None] = None
    """Send gradients in the 16-bit type of --precision. Default: on GPUs, while the sum stays within 0.5%."""
    zero: Free[bool | None] = None
    """Shard the optimizer's state and its update over the ranks (ZeRO stage 1). Default: on CPUs under MPI."""
    activation_checkpointing: Free[bool] = False
    """Compute each layer again in the backward pass, to save memory."""
    sampled_softmax: Noted[int] = Field(default=0, ge=0, le=10**6)
    """On a CPU, predict among the targets' words and this many drawn ones, which is faster. 0 takes all words.
    Default: 512, with a vocabulary of 4,096 or more."""
    engine: Noted[Literal["torch", "onnxruntime"]] = "torch"
    """What runs the forward and backward passes."""

    @property
    def wide_precision(self) -> Literal["fp16", "bf16", "fp32"]:
        """That of everything that is not in fp8."""
        return "bf16" if self.precision == "fp8" else self.precision


class LengthSettings(Section):
    """Length"""

    max_steps: Free[Annotated[int, Field(gt=0, le=10**10)] | None] = None
    """The run's length, in attempted updates. Default: chosen from the sizes of the text and the model."""
    epochs: Free[Annotated[float, Field(gt=0, le=10**6)] | None] = None
    """The run's length, in passes over the data."""
    max_tokens: Free[Annotated[Count, Field(gt=0)] | None] = None
    """The run's length, such as 10M or 1.7B. A sample counts as --max-seq-length tokens."""
    budget_minutes: Free[Annotated[float, Field(gt=0, le=10**6)] | None] = None
    """Fit the whole schedule into this time, over all of the run's jobs."""
    phases: Free[tuple[dict[str, Any], ...]] = Field(default=(), max_length=1000, json_schema_extra=FILE_ONLY)
    """Each has its own length, and the settings in which it differs. See docs/phases.md."""
    earlier_lengths: Free[tuple[Annotated[str, Field(pattern=r"^\d+:[1-9]\d*(,[1-9]\d*)*$")], ...]] = Field(
        default=(), json_schema_extra=FILE_ONLY
    )
    """What --budget-minutes chose on the way. STEP:A,B says that the phases had A and B steps until that step."""

    @property
    def length(self) -> Duration | None:
        """None under a time budget."""
        return Duration.of(steps=self.max_steps, tokens=self.max_tokens, epochs=self.epochs)


class JobSettings(Section):
    """This job"""

    stop_at_step: ThisStart[PositiveInt | None] = None
    """Save and leave after this step, with the schedule unchanged."""
    max_minutes: ThisStart[PositiveFloat | None] = None
    """Save and leave after this long, with the schedule unchanged."""
    resume_from: ThisStart[PositiveInt | None] = None
    """Roll back to the checkpoint of this step. The learning rate and the optimizer's settings may then change."""


class OutputSettings(Section):
    """Output"""

    output_dir: Free[Path] = Path("pretrain-run")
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
    branch_from: Free[str | None] = None
    """Start this folder from another run's checkpoint, with its settings, optimizer and place in the data."""
    stall_timeout: Free[float] = Field(default=600.0, gt=0, le=86_400)
    """End the job when a rank makes no progress for this many seconds."""


LENGTHS = ("max_steps", "epochs", "max_tokens", "budget_minutes")
SCHEDULE, ROTARY = tuple(ScheduleSettings.model_fields), tuple(RotarySettings.model_fields)
RAMP = ("initial_batch_size", "batch_ramp_steps", "batch_ramp_tokens")
_MOST_TOKENS = 1 << 28  # in a step: seven times the largest published one


class Settings(
    OutputSettings,
    JobSettings,
    LengthSettings,
    ComputeSettings,
    OptimizerSettings,
    ScheduleSettings,
    BatchSettings,
    RotarySettings,
    ModelSettings,
    ObjectiveSettings,
    MixingSettings,
    DataSettings,
):
    """Pretrain a BERT, or resume the run in --output-dir."""

    # Ways to say one thing. A value for one of them replaces a --config file's, a stored run's or a default for all.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("gradient_accumulation_steps", "micro_batch_size"),
        ("warmup_proportion", "warmup_steps", "warmup_tokens"),
        ("batch_ramp_steps", "batch_ramp_tokens"),
        ("data_weights", "data_temperature"),
        LENGTHS,
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for names in self.alternatives:
            given = [name for name in names if name in self.model_fields_set and getattr(self, name) not in (None, ())]
            if len(given) > 1:
                raise ValueError(f"give {flag(given[0])} or {flag(given[1])}, not both")
        if self.ramp and not self.initial_batch_size:
            raise ValueError("a batch ramp needs --initial-batch-size")
        if max(self.global_batch_size, self.initial_batch_size or 0) * self.max_seq_length > _MOST_TOKENS:
            raise ValueError(f"--global-batch-size x --max-seq-length is over {_MOST_TOKENS:,} tokens a step")
        if self.phases and self.epochs:
            raise ValueError("--epochs cannot scale phases: give it in each phase, or use --max-steps or --max-tokens")
        if self.extend_vocab and self.new_tokenizer:
            raise ValueError("give --extend-vocab or --new-tokenizer, not both")
        if (self.extend_vocab or self.new_tokenizer) and not self.init_from:
            name = "--extend-vocab" if self.extend_vocab else "--new-tokenizer"
            raise ValueError(f"{name} needs --init-from: a new model's vocabulary is made for its data already")
        if self.resize and not (self.init_from and self.model):
            raise ValueError("--resize needs --init-from, the trained model, and --model, the new shape")
        return self


def settings_with(*rules: OnResume) -> list[str]:
    return [name for name, field in Settings.model_fields.items() if any(rule in field.metadata for rule in rules)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
