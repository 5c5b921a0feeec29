"""The exact gradient of a loss that joins the vectors of all texts of a step, on any ranks and micro-batches.

Every text is encoded first. All ranks then compute the same loss, and its gradient for each vector. A micro-batch
takes its part of that gradient through the encoder, which it must run a second time. Only the last to be encoded keeps
its activations, so memory is that of one micro-batch, and a rank with only one repeats nothing.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pretrain.data.arrays import Ints, draw
from pretrain.model.networks import Embedder
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.runner import Runner
from pretrain.tasks.task import MicroBatch
from pretrain.trainer.out_of_memory import on_all_ranks_or_none
from pretrain.trainer.precision import forward_context


def joint_micro_batches(
    run: Runner, texts: EncodedTexts, rows: Ints, loss: Callable[[Tensor], Tensor], key: int
) -> list[MicroBatch]:
    """Collective. `loss` takes [rows, width]. `key` decides dropout, which must be the same in both passes."""
    assert isinstance(run.model, Embedder)
    own = np.arange(run.group.rank, len(rows), run.group.size)  # places in `rows`
    count = len(run.split(texts, rows[own]))
    parts = [np.ascontiguousarray(own[first::count]) for first in range(count)]  # each gets its share of the long texts

    def encode(places: Ints) -> Tensor:
        on_gpu, seed = run.device.type == "cuda", int(draw(key, places[0])[0]) >> 1
        with torch.random.fork_rng([run.device] * on_gpu):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.default_generators[run.device.index].manual_seed(seed)
            return run(texts, rows[places])

    def encode_first(places: Ints) -> Tensor:
        with torch.set_grad_enabled(places is parts[-1]), forward_context(run.precision, run.device):
            return encode(places)

    encoded = on_all_ranks_or_none(lambda: [encode_first(places) for places in parts], run.group)
    vectors = run.gather(zip(parts, encoded, strict=True), (len(rows), run.model.width)).requires_grad_()

    def loss_and_gradient() -> tuple[Tensor, Tensor]:
        total = loss(vectors)
        return total, torch.autograd.grad(total, vectors)[0]

    total, gradient = on_all_ranks_or_none(loss_and_gradient, run.group)

    def micro_batch(places: Ints) -> Tensor:
        outputs = encoded[-1] if places is parts[-1] else encode(places)
        surrogate = (outputs * gradient[run.tensor(places)]).sum()
        # This has the surrogate's gradient, and the value of the micro-batch's share of the loss.
        return surrogate - surrogate.detach() + total.detach() * (len(places) / len(rows))

    return [partial(micro_batch, places) for places in reversed(parts)]
