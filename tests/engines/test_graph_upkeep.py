"""Which shapes have CUDA graphs as a run changes, and what happens when one cannot be recorded."""

import pytest
import torch

from pretrain import Trainer
from pretrain.engines import cuda_graphs
from pretrain.engines.autograd import AutogradEngine
from pretrain.parallel import Group
from tests.helpers import cli, job_of, masked_lm_engine, metrics, random_batch, weigh
from tests.model.test_parity import WORDS, make_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def replayed(simulated, monkeypatch):
    """For each micro-batch, whether the device replayed a graph."""
    found, backward = [], cuda_graphs.CudaGraphEngine.backward

    def watched(*arguments):
        before, losses = simulated.counts["replays"], backward(*arguments)
        found.append(simulated.counts["replays"] > before)
        return losses

    monkeypatch.setattr(cuda_graphs.CudaGraphEngine, "backward", watched)
    return found


@pytest.fixture
def no_passes(monkeypatch):
    """Only the shapes matter, so the passes do nothing."""
    monkeypatch.setattr(AutogradEngine, "passes", lambda self, inputs, factors: factors[: self.parts] * 0)


@pytest.fixture
def feed(no_passes):
    engine = cuda_graphs.CudaGraphEngine(masked_lm_engine(make_model(num_hidden_layers=1).cuda(), "fp16").objective)
    torch.cuda.reset_peak_memory_stats()

    def feed(sizes):
        """Each size has a shape of its own."""
        for size in sizes:
            engine.backward(weigh([random_batch([64] * size, WORDS, rate=0)], Group())[0], 1.0)

    feed.engine = engine
    return feed


@pytest.mark.parametrize(
    "batch",
    ["--initial-batch-size=32 --global-batch-size=256", pytest.param("--global-batch-size=32", marks=pytest.mark.long)],
)
def test_the_shapes_of_2000_steps_with_a_ramp_and_thinning_masks_are_mostly_replayed(batch, small, replayed, no_passes):
    flags = [*small, "--device=cuda", "--config=fast-2", "--max-seq-length=128", "--max-steps=2000", *batch.split()]
    job = job_of(*flags)
    for job.trainer.steps in range(2000):
        (weighted,) = job.weigh(job.batches(job.trainer.steps))
        job.trainer.engine.backward(weighted, 1.0)
    print(f"{sum(replayed)} of {len(replayed)} replayed")
    assert sum(replayed) >= 1800 and sum(replayed[-200:]) >= 180


@pytest.mark.long
def test_a_whole_run_of_2000_steps_with_a_ramp_and_thinning_masks_is_mostly_replayed(small, replayed, tmp_path):
    flags = ["--config=fast-2", "--initial-batch-size=4", "--global-batch-size=32", "--max-steps=2000"]
    cli(*small, *flags, "--device=cuda", "--eval-every=1000", "--output-dir", tmp_path)
    last = metrics(tmp_path)[-1]
    print(f"{sum(replayed)} of {len(replayed)} replayed; {last['eval_mlm_loss']=:.2f}, {last['unigram_loss']=:.2f}")
    assert len(replayed) == 2000 and sum(replayed) >= 1800 and last["eval_mlm_loss"] < last["unigram_loss"] - 1


def test_shapes_that_have_stopped_coming_give_way(feed, replayed, caplog):
    feed(size for size in range(1, 101) for _ in range(8))
    assert sum(replayed) == 700 and len(feed.engine.recordings) == 64 and not caplog.text


def test_too_many_shapes_are_not_recorded_again_and_again_and_the_run_says_so(feed, simulated, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "_MOST_SHAPES", 4)
    feed(1 + number % 10 for number in range(600))
    [warning] = caplog.messages
    assert simulated.counts["captures"] == 4 and "only 76 of the last 200" in warning and "shapes vary" in warning


def test_graphs_wait_for_memory_and_the_run_says_so(feed, simulated, replayed, caplog):
    simulated.peak += 1 << 30
    simulated.memory, whole = 2 << 30, simulated.memory
    feed([3] * 200)
    [warning] = caplog.messages
    assert not any(replayed) and "no memory left" in warning
    simulated.memory = whole
    feed([3] * 10)
    assert replayed[-1]


def test_the_graphs_of_smaller_shapes_make_room_for_a_larger_one(feed, replayed, monkeypatch):
    def free(*_):
        return 0 if feed.engine.recordings else 1 << 40, 1 << 40

    monkeypatch.setattr(torch.cuda, "mem_get_info", free)
    feed([2, 2, 2, 5, 5, 5])
    assert replayed == [False, True, True] * 2 and len(feed.engine.recordings) == 1


@pytest.mark.parametrize("fault", ["a wait", "no memory"])
def test_after_a_failed_capture_the_run_goes_on_to_the_same_bits_and_says_so(fault, monkeypatch, caplog):
    def train(fails):
        model = make_model(dropout=0.1, num_hidden_layers=1).cuda()
        engine = cuda_graphs.CudaGraphEngine(masked_lm_engine(model, "fp16").objective)

        def spoil(_):
            if fails and engine.recordings and torch.cuda.is_current_stream_capturing():
                if fault == "no memory":
                    raise torch.OutOfMemoryError("CUDA out of memory")
                model.word_table.sum().item()

        model.bert.embeddings.LayerNorm.weight.register_hook(spoil)
        trainer = Trainer(model, engine, reduction="sum", group=Group())
        for lengths in [[9]] * 2 + [[70]] * 3 + [[9]]:
            assert not trainer.step(weigh([random_batch(lengths, WORDS)], Group()), loss_scale=16).skipped
        return engine.replayed, trainer.buffers.values

    (replays, ours), (usual_replays, expected) = train(True), train(False)
    [warning] = caplog.messages
    assert (replays, usual_replays) == (1, 4) and "recording a CUDA graph failed" in warning and ours.equal(expected)
