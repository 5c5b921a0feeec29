"""The GPU's operations on whatever is here. `python -m tests.kernels.interpreter` trains with them on several ranks."""

import contextlib

import numpy as np
import torch

from pretrain import optim
from pretrain.parallel import buffers, connect
from tests.trainer import scenarios


@contextlib.contextmanager
def gpu_ops():
    """Without a GPU, TRITON_INTERPRET must be set. A CPU lacks the products of 16-bit operands into fp32."""
    from pretrain.model.ops.gpu import GpuOps

    def product(a, b, dtype):
        assert a.dtype == b.dtype == torch.float16 and dtype == torch.float32
        return a.float() @ b.float()

    with torch.library._scoped_library("aten", "IMPL") as library, np.errstate(all="ignore"):
        library.impl("mm.dtype", product, "CPU")
        library.impl("addmm.dtype_out", lambda old, *rest, out, **_: out.copy_(old + product(*rest)), "CPU")
        yield GpuOps(torch.float16)


if __name__ == "__main__":
    group, buffers.BUCKET_ELEMENTS = connect(), 5000
    with gpu_ops() as ops:
        ops.rounds_itself = True  # its tensors have 16 bits, so the CPU's emulation of that is not wanted
        adam = optim.Adam(1e-3, epsilon=1e-3)
        scenarios.ranks_only_split_the_work(group, adam, 5e-3, "fp16", ops, steps=2, allreduce_16_bit=True, zero=True)
        scenarios.buckets_leave_during_the_backward_pass(scenarios.bert_trainer(group, ops=ops, allreduce_16_bit=True))
    group.on_root(lambda: print("passed over", group.transport(torch.device("cpu")).name))
    group.close()
