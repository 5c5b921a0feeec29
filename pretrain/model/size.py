"""A model's size, and a floor on its memory, so that one far too large is refused before the process is killed."""

import math
import resource

import psutil

from pretrain.errors import UserError
from pretrain.model.config import ModelConfig
from pretrain.model.families.table import weight_shapes
from pretrain.parallel import Group
from pretrain.parallel.memory_limits import node_limit
from pretrain.units import size


def parameters(config: ModelConfig) -> int:
    """Without a vocabulary, if the data has yet to decide that."""
    is_sized = "vocab_size" in config.model_fields_set
    sized = config if is_sized else config.model_copy(update={"vocab_size": max(64, config.pad_token_id + 1)})
    return sum(map(math.prod, weight_shapes(sized).values()))


def require_room(config: ModelConfig, group: Group, copies: float, more_on_root: float) -> None:
    """Collective. Each rank will hold so many copies of the weights in the host's memory, and rank 0 some more."""

    def compare() -> None:
        more, cap = more_on_root * (group.rank == 0), resource.getrlimit(resource.RLIMIT_AS)[0]
        bounds = [(group.local_size * copies + more, *node_limit(psutil.swap_memory().free))]
        bounds += [(copies + more, cap, "the limit of a process (ulimit -v)")] * (cap != resource.RLIM_INFINITY)
        for count, limit, set_by in bounds:
            if (need := 4 * weights * count) > limit:
                raise UserError(
                    f"the model has {weights / 1e6:,.0f}M parameters: {what} "
                    f"alone need {size(need)} on {group.hosts[group.rank]}, but {set_by} is {size(limit)}: "
                    "ask for more memory, or choose a smaller model"
                )

    what = "the weights and the optimizer" if max(copies, more_on_root) > 1 else "the weights"
    weights = group.on_root(lambda: parameters(config))
    group.each(compare)


def copies_in_training(zero: bool | None, ranks: int) -> float:
    """Of the weights, on each CPU rank at least: themselves, the gradient, and two moments unless those are sharded."""
    return 2 + 2 / (1 if zero is False else ranks)
