"""The record that each family of encoders fills in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pretrain.data import TrainingData
from pretrain.model.classifier import Classifier
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder

# What is done to a model after its published initialisation, given the data, the sample length and the seed.
HeadStart = Callable[[Any, TrainingData, int, int], object]


@dataclass(frozen=True)
class Family:
    config: type[ModelConfig]  # which also knows the stock names and the cost
    encoder: Callable[[Any], Encoder]  # from a config
    classifier: Callable[[Any, Sequence[str], torch.Generator], Classifier]  # from an encoder and the labels
    presets: Mapping[str, tuple[int, int, int]]  # layers, width, and the feed-forward block's width; heads are 64 wide
    head_starts: Mapping[str, HeadStart] = field(default_factory=dict)  # by the name that --weight-init takes
