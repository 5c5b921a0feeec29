"""The simulated device refuses what CUDA refuses, and computes what Triton's own interpreter does."""

import pytest
import torch

from tests.helpers import HAS_GPU, any_gpu, random_batch
from tests.kernels.interpreter import gpu_ops
from tests.model.test_parity import FAMILIES, WORDS, gradients, make_model

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the simulated device runs only where there is no GPU")


@pytest.fixture
def gpu():
    with any_gpu() as gpu:
        yield gpu


def captured(work):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, work()
    finally:
        graph.capture_end()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.ones(3)[x.long()], "same device"),
        (lambda x: x.numpy(), "can't convert"),
        (lambda x: x.normal_(generator=torch.Generator()), "Expected a 'cuda' device type"),
        (lambda x: (torch.cuda.set_device(0), x.to("cuda:1")), "has taken cuda:0"),
        (lambda x: x[None].half() @ x[:, None], "different types"),
        (lambda x: captured(x.sum().item), "error during capture"),
    ],
)
def test_mistakes_are_refused(gpu, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: (x * torch.tensor(2.0)).sum(), 0),
        (lambda x: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: torch.ones(3).to("cuda", non_blocking=True), 1),
        (lambda x: x.new_tensor([1, 2]), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
    ],
)
def test_waits_are_counted(gpu, work, waits):
    work(torch.ones(3, device="cuda"))
    assert gpu.waits.total() == waits


def test_memory_is_counted_and_runs_out(gpu):
    gpu.memory, x = 1000, torch.ones(200, device="cuda")[:5]
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(51, device="cuda")
    assert torch.cuda.memory_allocated() == 800
    del x
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 800)


def test_a_replay_takes_the_captured_numbers_and_the_present_memory_and_generator(gpu):
    x, total, factor = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda"), torch.tensor(2.0)
    graph, noise = captured(lambda: (total.add_(x * factor), torch.rand(3, device="cuda"))[1])  # noqa: F821
    assert total.tolist() == [0] * 3
    x += 4
    factor += 100
    torch.cuda.manual_seed_all(1)
    graph.replay()
    torch.cuda.manual_seed_all(1)
    assert total.tolist() == [10] * 3 and noise.equal(torch.rand(3, device="cuda"))
    del x
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()


def test_a_kernel_that_leaves_its_arguments_is_refused(gpu):
    from pretrain.kernels.gpu import rows

    x = torch.ones(8, 16, device="cuda")
    with pytest.raises(Exception, match="illegal memory access"):
        rows.gelu[(2,)](torch.empty_like(x), x, None, 9, 0, 16, 8, 16)


@pytest.mark.parametrize("family", [FAMILIES[0], pytest.param(FAMILIES[1], marks=pytest.mark.long)])
def test_whole_grids_give_what_tritons_interpreter_does(family):
    model = make_model(family, 0.1, num_hidden_layers=2, num_attention_heads=1, hidden_size=24, intermediate_size=40)
    # The embeddings' dropout is torch's, which differs between the devices. The layers keep theirs.
    model.config = model.config.model_copy(update={"hidden_dropout_prob": 0.0, "embedding_dropout": 0.0})
    batch = random_batch([19, 1, 5], WORDS, pairs=False)
    with gpu_ops() as ops:
        ops.rounds_itself = True
        expected = gradients(model, ops, batch, "fp16", 64)
    with any_gpu() as gpu:
        ops = type(ops)(ops.dtype)  # the first has its copies of the weights on the host
        ops.rounds_itself = True
        for _ in range(2):  # traced, and then repeated
            torch.testing.assert_close(gradients(model.cuda(), ops, batch, "fp16", 64), expected, atol=1e-6, rtol=1e-3)
    assert gpu.counts["kernels"]


def test_transformers_sees_the_device_only_while_it_is_there():
    from transformers.utils import is_torch_cuda_available

    assert not is_torch_cuda_available()
    with any_gpu():
        assert is_torch_cuda_available()
    assert not is_torch_cuda_available()
