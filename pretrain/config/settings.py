"""The settings of a training run. Each field is a flag, and a key of a --config file."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from pretrain.config.data import DataSettings

_Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class ModelSettings(Section):
    """Model"""

    model: str | None = None
    """tiny (the default), mini, small, base or large; modern-tiny to modern-large for ModernBERT; or a config.json."""
    init_from: str | None = None
    """Start from the weights and tokenizer of a finished run, a checkpoint, a transformers folder or a hub model."""
    extend_vocab: int = Field(default=0, ge=0, le=100_000)
    """With --init-from, add up to this many of the data's frequent words that the tokenizer splits."""
    weight_init: Literal["neighbours", "corpus", "bert"] = "neighbours"
    """How a new model starts: with heads that look at nearby tokens, with counted word vectors too, or as published."""
    dropout: _Share | None = None
    """Default: the model's own, which is 0.1 for BERT's presets and 0 for ModernBERT's."""


class BatchSettings(Section):
    """Batch"""

    global_batch_size: int = Field(default=32, gt=0, le=2**24)
    """Samples in a step, over all ranks and micro-batches."""
    gradient_accumulation_steps: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """Micro-batches in a step on each rank. Default: as few as suit the device's memory."""
    micro_batch_size: PositiveInt | None = None
    """The most samples in a micro-batch."""
    allreduce_post_accumulation: bool = True
    """Sum gradients over ranks once a step, not after every micro-batch."""
    allreduce_16_bit: bool | None = None
    """Send gradients in the 16-bit type of --precision. Default: on GPUs."""
    zero: bool = False
    """Shard the optimizer's state over the ranks (ZeRO stage 1)."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""


class UpdateSettings(Section):
    """Update"""

    optimizer: Literal["adam", "lamb", "muon"] = "adam"
    """muon is for the layers' matrices, with Adam for the rest. Weight decay is decoupled, and spares vectors."""
    learning_rate: Annotated[float, Field(ge=0)] | None = None
    """The peak rate. Default: from the model's width, 2e-3 for tiny to 2e-4 for base; a quarter with --init-from."""
    lr_schedule: Literal["constant", "linear", "cosine", "polynomial"] = "linear"
    """What follows the warmup."""
    lr_power: PositiveFloat = 0.5
    """The power of the polynomial schedule."""
    warmup_proportion: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of the steps over which the rate rises from 0. Default: 0.1."""
    warmup_steps: Annotated[float, Field(ge=0)] | None = None
    """The same, in steps."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Each update shrinks a weight by this times the learning rate."""
    beta1: _Share = 0.9
    """The decay of the gradient's running mean."""
    beta2: _Share = 0.98
    """The decay of its running square."""
    epsilon: PositiveFloat = 1e-6
    """Added to the root of the running square."""
    bias_correction: bool = True
    """Correct the running means for their start at zero."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip the norm of the whole gradient to this; 0 does not clip."""


class ComputeSettings(Section):
    """Compute"""

    precision: Literal["fp16", "bf16", "fp32"] | None = None
    """Of the matrix products; weights stay in fp32. Default: fp16, or fp32 with --engine onnxruntime."""
    loss_scale: float = Field(default=65536.0, ge=1, le=2.0**100)
    """Where fp16's dynamic loss scale starts."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes one GPU for each rank where there are GPUs."""
    deterministic: bool = False
    """Use only repeatable GPU kernels. A CPU run is always repeatable."""
    compile: bool = True
    """Use the fused GPU kernels, which Triton compiles at the start."""
    cuda_graphs: bool = True
    """Record those kernels' launches and replay them, which keeps a fast GPU busy."""
    engine: Literal["torch", "onnxruntime"] = "torch"
    """What runs the forward and backward passes."""


class LengthSettings(Section):
    """Length"""

    max_steps: Annotated[int, Field(gt=0, le=10**10)] | None = None
    """The run's length, in attempted updates. Default: 400, a first trial."""
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    """The run's length, in passes over the data."""
    stop_at_step: PositiveInt | None = None
    """Save and leave after this step, with the schedule unchanged."""
    max_minutes: PositiveFloat | None = None
    """Save and leave after this long, with the schedule unchanged."""


class OutputSettings(Section):
    """Output"""

    output_dir: Path = Path("pretrain-run")
    """The run's folder. A run that is already there is resumed."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. Default: a twentieth of the run, and at least 100."""
    eval_samples: PositiveInt = 1024
    """The most samples of each set to evaluate on."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints, beside those by time."""
    checkpoint_minutes: PositiveFloat = 15.0
    """The most time between checkpoints."""
    keep_last: PositiveInt = 3
    """How many recent checkpoints to keep, beside the best."""
    keep_every: PositiveInt | None = None
    """Also save at multiples of this step, and keep those checkpoints for good."""
    resume_from: PositiveInt | None = None
    """Roll back to the checkpoint of this step. Settings of the update may then change."""
    stall_timeout: float = Field(default=600.0, gt=0, le=86_400)
    """End the job when a rank makes no progress for this many seconds."""


class Settings(
    OutputSettings, LengthSettings, ComputeSettings, UpdateSettings, BatchSettings, ModelSettings, DataSettings
):
    """Pretrain a BERT, or resume the run in --output-dir."""

    # Two ways to say one thing. A flag for either replaces a --config file's value for both.
    alternatives: ClassVar[tuple[tuple[str, str], ...]] = (
        ("gradient_accumulation_steps", "micro_batch_size"),
        ("warmup_proportion", "warmup_steps"),
        ("max_steps", "epochs"),
        ("model", "init_from"),
    )

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for first, second in self.alternatives:
            if first != "model" and getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"give {flag(first)} or {flag(second)}, not both")
        return self


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
