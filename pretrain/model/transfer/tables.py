"""Carrying a trained model's weights over to one with other positions or words. Tensors go by their stock names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pretrain.data.tokenize.extend import Pieces
from pretrain.errors import UserError
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families.table import weight_shapes

Tensors = Mapping[str, Tensor]

_TABLES = ("vocab_size", "max_position_embeddings", "type_vocab_size")
_EDGE = 4  # rows at each end of a position table, which are unlike the others because [CLS] and [SEP] stand there
_COMPONENTS = 64


def stock_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    return {config.stock_name(name): shape for name, shape in weight_shapes(config).items()}


def axes_of(config: ModelConfig, field: str) -> dict[str, int]:
    """The weights that grow with this field of the configuration, and along which axis. It holds for any family."""
    now, larger = stock_shapes(config), stock_shapes(config.model_copy(update={field: getattr(config, field) + 1}))
    return {name: axis for name in now for axis, size in enumerate(now[name]) if size != larger[name][axis]}


def check_transfer(old: ModelConfig, new: ModelConfig, problem: str) -> None:
    """Refuses a change that leaves a weight without a value, or a value without a place. Tables may gain rows."""
    same_tables = new.model_copy(update={name: getattr(old, name) for name in _TABLES if hasattr(old, name)})
    before, after = stock_shapes(old), stock_shapes(same_tables)
    names = before.keys() | after.keys() if old.on_fast_path == new.on_fast_path else after.keys()
    for name in sorted(name for name in names if before.get(name) != after.get(name)):
        shapes = (list(each[name]) if name in each else "absent" for each in (after, before))
        raise UserError("{}: it makes {} {}, not {}".format(problem, name, *shapes))


def with_positions(tensors: Tensors, old: ModelConfig, model: Encoder) -> Tensors:
    """The trained positions keep their vectors, so short text gives the outputs that it gave before."""
    new = model.config
    if (old.max_position_embeddings, old.position_offset) == (new.max_position_embeddings, new.position_offset):
        return tensors
    own = {new.stock_name(name): tensor for name, tensor in model.state_dict().items()}
    result = dict(tensors)
    for name in axes_of(new, "max_position_embeddings").keys() & tensors.keys():
        result[name] = own[name].clone()  # what is not learned, such as a table of sinusoids, is made anew
        if name.endswith("position_embeddings.weight"):
            spare = len(own[name]) - new.max_position_embeddings
            start, table = new.position_offset + spare, result[name]
            table[: min(start, old.position_offset + spare)] = tensors[name][: min(start, old.position_offset + spare)]
            table[start:] = _longer(tensors[name][old.position_offset + spare :], len(table) - start)
    return result


def _longer(table: Tensor, length: int) -> Tensor:
    """A trained table is mostly sinusoids: in its principal components, one rotation leads from each row to the next.

    The new rows continue that rotation. Attention then finds a token's neighbours there as in the trained rows,
    and does not confuse them with tokens a table's length away, as it would if the rows were repeated.
    """
    if length <= len(table):
        return table[:length]
    edge = min(_EDGE, len(table) // 8)
    inner = table[edge : len(table) - edge].double()
    rank = max(1, min(_COMPONENTS, len(inner) // 4))
    left, strengths, right = torch.linalg.svd(inner - inner.mean(0), full_matrices=False)
    path = left[:, :rank]  # [rows, components]
    u, _, v = torch.linalg.svd(path[:-1].T @ path[1:])
    rotation, rows = u @ v, [path[-1]]
    for _ in range(edge + length - len(table)):
        rows.append(rows[-1] @ rotation)
    more = inner.mean(0) + torch.stack(rows[edge + 1 :]) * strengths[:rank] @ right[:rank]
    return torch.cat([table, more.to(table.dtype)])


def with_words(tensors: Tensors, config: ModelConfig, words: Pieces) -> Tensors:
    """Each of `words` starts from the mean of its pieces, in every weight that has an entry for each word."""
    result = dict(tensors)
    for name, axis in axes_of(config, "vocab_size").items():
        if name in tensors:
            old = tensors[name].movedim(axis, 0)
            new = torch.cat([old, old.new_zeros(max(0, max(words) + 1 - len(old)), *old.shape[1:])])
            for word, pieces in words.items():
                new[word] = old[pieces].mean(0)
            result[name] = new.movedim(0, axis)
    return result
