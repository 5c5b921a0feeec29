"""Settings of the model that a run starts from."""

from typing import Annotated, Literal

from pydantic import Field

from pretrain.config.resume_rules import Fixed, Free, Tunable
from pretrain.config.section import Section, Share

RopeTheta = Annotated[float, Field(gt=1, le=1e12)]


class ModelSettings(Section):
    """Model"""

    model: Free[str | None] = None
    """tiny (the default), mini, small, base or large; modern-tiny to modern-large for ModernBERT; or a config.json."""
    init_from: Fixed[str | None] = None
    """Start from the weights and tokenizer of a finished run, a checkpoint, a transformers folder or a hub model."""
    resize: Fixed[bool] = False
    """Start a --model of another depth or width from the weights of --init-from, at a new model's learning rate."""
    max_positions: Fixed[Annotated[int, Field(ge=8, le=65_536)] | None] = None
    """The longest sequence that the model will take. With --init-from, its position table is extended."""
    new_tokenizer: Fixed[bool] = False
    """Move --init-from to a tokenizer that is trained on the data, or given by --tokenizer.
    Default: only for a very small model whose own splits many of the text's words."""
    head_steps: Fixed[int] = Field(default=200, ge=0, le=10_000)
    """Steps that fit the heads which --init-from lacks, with all else frozen, before the run begins."""
    extend_vocab: Fixed[int] = Field(default=0, ge=0, le=100_000)
    """With --init-from, add up to this many of the data's frequent words that the tokenizer splits."""
    weight_init: Fixed[Literal["neighbours", "corpus", "bert"]] = "neighbours"
    """How a new model starts: with heads that look at nearby tokens, from corpus statistics too, or as published.
    Default: corpus."""
    dropout: Tunable[Share | None] = None
    """For this run; the saved model keeps its own. Default: chosen by how often the text is repeated."""


class RotarySettings(Section):
    """Rotary positions"""

    global_rope_theta: Fixed[RopeTheta | None] = None
    """The rotary base of ModernBERT's global layers, which is raised for longer text. Default: the model's own."""
    local_rope_theta: Fixed[RopeTheta | None] = None
    """The same for its local layers."""
