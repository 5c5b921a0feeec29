"""The flags that all commands which take a saved model share."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from pretrain.config.data import Encoding
from pretrain.config.section import Section
from pretrain.config.settings import Settings


def as_in_training(name: str) -> Any:
    """The default, limits and help of the training flag of this name."""
    return Settings.model_fields[name]


class SavedModelSettings(Section):
    """Model"""

    step: PositiveInt | None = None
    """Take a run's checkpoint of this step. Default: the finished model, or else the newest checkpoint."""
    tokenizer: str | None = None
    """A hub name, a folder or a vocab.txt, for a model that comes without its tokenizer."""
    cased: bool = False
    """Keep capitals and accents, for a vocab.txt with no configuration."""
    cache_dir: Path | None = as_in_training("cache_dir")


class OneModelSettings(SavedModelSettings):
    """Model"""

    model: str
    """A run's folder, a checkpoint, a transformers folder or a hub name."""


class ReadingSettings(SavedModelSettings):
    """Files and hardware"""

    encoding: Encoding = as_in_training("encoding")
    device: Literal["auto", "cpu", "cuda"] = as_in_training("device")
    share_gpus: bool = as_in_training("share_gpus")
    stall_timeout: float = as_in_training("stall_timeout")
