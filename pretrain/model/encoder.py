"""What the families of masked language model share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.config import ModelConfig
from pretrain.model.inputs import Inputs, Tokens
from pretrain.model.ops import Ops


class Encoder(nn.Module, ABC):
    """An encoder on unpadded tokens, with its pretraining heads. Weights start unset."""

    config: ModelConfig
    activation_checkpointing = False

    @property
    @abstractmethod
    def decoder(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that project onto the vocabulary. The weight is the word table."""

    @abstractmethod
    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        """The last layer's output at the tokens that are read: [read, width]."""

    @abstractmethod
    def transform(self, hidden: Tensor, ops: Ops) -> Tensor:
        """From the encoder's output to what the decoder reads."""

    @abstractmethod
    def draw_weights(self, generator: torch.Generator) -> None:
        """The published initialisation. Call it without autograd."""

    def word_features(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        """[targets, width]"""
        return self.transform(hidden.index_select(0, inputs.target_rows), ops)

    def sentence_logits(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, 2]"""
        raise TypeError(f"a {self.config.model_type} model has no next-sentence head")

    def freeze_sentence_head(self) -> None:
        """Without the sentence task it has no gradient, and weight decay alone would wear it away."""

    def through(self, layer: nn.Module, *arguments: Any) -> Any:
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(layer, *arguments, use_reentrant=False)
        return layer(*arguments)


class Tree(nn.Module):
    """Only gives its children their stock names."""

    def __init__(self, /, **children: nn.Module | nn.Parameter) -> None:
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


# Every weight is set afterwards, by an initialisation or from a file, so torch's own start would be wasted time.
class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass
