"""For inference on a CPU: the large linear layers in 16-bit integers, faster than fp32 and finer than fp16."""

import torch
from torch import Tensor, nn

from pretrain.kernels import Kernels
from pretrain.model.ops.cpu import CpuOps

_NARROWEST = 256  # a smaller layer gains too little


class Int16Ops(CpuOps):
    """A layer's weight is converted at its first use, and must not change after that."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._packed: dict[nn.Linear, Tensor] = {}

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        if min(layers[0].weight.shape) < _NARROWEST:
            return super().linears(x, *layers)
        return tuple(self._product(x, layer, layer.bias) for layer in layers)

    def _without_bias(self, x: Tensor, layer: nn.Linear) -> Tensor:
        if min(layer.weight.shape) < _NARROWEST:
            return super()._without_bias(x, layer)
        return self._product(x, layer, None)

    def _product(self, x: Tensor, layer: nn.Linear, bias: Tensor | None) -> Tensor:
        assert not torch.is_grad_enabled() and x.shape[1:] == layer.weight.shape[1:]
        call, shape = self.kernels.call, layer.weight.shape
        if layer not in self._packed:
            self._packed[layer] = torch.zeros(call("int16_room", *shape))
            call("int16_pack", self._packed[layer], layer.weight, *shape)
        call(
            "int16_linear",
            out := x.new_empty(len(x), shape[0]),
            x.contiguous(),
            self._packed[layer],
            bias,
            len(x),
            *shape,
        )
        return out
