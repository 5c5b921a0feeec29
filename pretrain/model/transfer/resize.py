"""Starting a deeper, wider, shallower or narrower model from a trained one."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.transfer.tables import Tensors

_LAYER = re.compile(r"(?<=\.layer\.)\d+|(?<=\.layers\.)\d+")
_BLOCKS = {"Wqkv": 3, "Wi": 2}  # layers that are several matrices side by side
_NOISE = 0.5


def spread_layers(old: int, new: int) -> list[int]:
    """The last, whose output the head knows, and others evenly from the first on."""
    return [*(place * (old - 1) // (new - 1) for place in range(new - 1)), old - 1]


def name_before(name: str, depths: Sequence[int]) -> str:
    """A weight's name in the old model, whose layers `depths` are the new one's."""
    return _LAYER.sub(lambda place: str(depths[int(place[0])]), name, count=1)


def resized(tensors: Tensors, old: ModelConfig, model: Encoder, seed: int) -> Tensors:
    """`tensors` in the depth and the widths of `model`. Tables keep their number of rows."""
    new, generator = model.config, torch.Generator().manual_seed(seed + 1)
    result: dict[str, Tensor] = {}
    # A deeper model repeats the old stack of layers. No other order measured better.
    depths = [depth % old.num_hidden_layers for depth in range(new.num_hidden_layers)]
    for name, own in model.named_parameters():
        stock_name, owner = new.stock_name(name), name.rpartition(".")[0]
        theirs = tensors.get(name_before(stock_name, depths))
        if theirs is None:
            if _LAYER.search(name):  # ModernBERT's first layer has no norm before attention
                result[stock_name] = own
            continue
        module = model.get_submodule(owner)
        if isinstance(module, nn.Embedding):
            theirs = _along(theirs, 1, own.shape[1])
        elif own is not model.decoder[1]:
            blocks = _BLOCKS.get(owner.rpartition(".")[2], 1)
            theirs = torch.cat([_along(part, 0, len(own) // blocks) for part in theirs.chunk(blocks)])
            if own.ndim == 2:
                theirs = _for_inputs(theirs, own.shape[1], generator)
            elif isinstance(module, nn.LayerNorm) and name.startswith(tuple(model.heads)):
                theirs = theirs / _copies(old.embedding_width, len(own))  # the decoder sums over the copies
        result[stock_name] = theirs
    return result


def _channels(old: int, new: int) -> Tensor:
    return torch.arange(new) % old


def _copies(old: int, new: int) -> Tensor:
    """For each new channel, how many stand for its old one."""
    channels = _channels(old, new)
    return channels.bincount()[channels]


def _along(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.index_select(axis, _channels(tensor.shape[axis], size))


def _for_inputs(weight: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """The copies of an input share its weights, unevenly, so that they can learn apart."""
    old, channels = weight.shape[1], _channels(weight.shape[1], size)
    copies = _copies(old, size)
    noise = _NOISE * weight.std() * torch.randn(len(weight), size, generator=generator)
    noise -= torch.zeros_like(weight).index_add_(1, channels, noise)[:, channels] / copies
    return weight[:, channels] / copies + noise
