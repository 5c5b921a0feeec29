"""ELECTRA's head, which says of each token whether it was replaced. It fits on an encoder of any family."""

import math

import torch
from torch import Tensor, nn

from pretrain.model.encoder import DETECTION_HEAD, Encoder, Linear
from pretrain.model.ops.reference import Ops

PREFIX = "discriminator_predictions."  # of its weights, here and in `transformers.ElectraForPreTraining`


class DetectionHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense, self.dense_prediction = Linear(width, width), Linear(width, 1)

    def forward(self, hidden: Tensor, ops: Ops) -> Tensor:
        """[tokens, width] -> [tokens]. The last layer is in fp32, since its gradient is a sum over all tokens."""
        out = self.dense_prediction
        return (ops.linear_gelu(hidden, self.dense) * out.weight).sum(1) + out.bias

    @torch.no_grad()
    def start(self, deviation: float, replaced_share: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed + 3)
        for layer in (self.dense, self.dense_prediction):
            layer.weight.copy_(deviation * torch.randn(layer.weight.shape, generator=generator))
        self.dense_prediction.bias.fill_(math.log(replaced_share / (1 - replaced_share)))


def add_detection_head(model: Encoder) -> DetectionHead:
    """Its weights are unset. It is saved with the model's own."""
    model.add_module(PREFIX[:-1], head := DetectionHead(model.config.hidden_size).to(model.word_table.device))
    model.heads = {**model.heads, PREFIX: DETECTION_HEAD}
    return head
