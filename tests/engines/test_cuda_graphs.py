"""CUDA graphs, and the filler that gives micro-batches few shapes. tests/kernels shows that it changes no gradient."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain import Trainer, optim
from pretrain.data.sampling.padding import IGNORED, padded_for_graphs
from pretrain.engines import cuda_graphs
from pretrain.model import Inputs
from pretrain.parallel import Group, buffers
from pretrain.parallel.transport import Transport, done
from tests.helpers import SLOW_IF_SIMULATED, masked_lm_engine, random_batch, weigh
from tests.model.test_parity import WORDS, make_model


@pytest.mark.parametrize("coarse", [False, True])
@given(st.lists(st.integers(1, 512), min_size=1, max_size=300), st.sampled_from([0, 0.15, 1]), st.booleans())
def test_a_filled_batch_is_the_batch_and_then_sequences_with_no_label(coarse, lengths, rate, pairs):
    batch = random_batch(lengths, WORDS, pairs=pairs, rate=rate)
    whole = padded_for_graphs(batch, coarse)
    for name, part in vars(batch).items():
        assert np.array_equal(getattr(whole, name)[: len(part)], part)
        assert "labels" not in name or (getattr(whole, name)[len(part) :] == IGNORED).all()
    sequences = len(whole.offsets) - 1
    assert (np.diff(whole.offsets) > 0).all() and whole.offsets[-1] == whole.tokens
    assert len(whole.pair_labels) == sequences * pairs and (np.diff(whole.targets) > 0).all()
    assert len(Inputs.of(whole, torch.device("cpu")).read) == sequences + len(whole.labels)


def test_batches_of_one_size_get_few_shapes_and_little_filler():
    rng, shapes = np.random.default_rng(0), set()
    for seed in range(200):
        batch = random_batch(128 - rng.poisson(0.5, 192), WORDS, seed, rate=0.15)
        whole = padded_for_graphs(batch)
        shapes.add((whole.tokens, len(whole.offsets), len(whole.labels)))
        assert whole.tokens < 1.02 * batch.tokens
    assert len(shapes) <= 8


class Spy(Group, Transport):
    """Keeps what each bucket held at the moment when it would have left for other ranks."""

    overlaps = True

    def __init__(self):
        super().__init__()
        self.sent = []

    def _connect(self, device):
        return self

    def all_reduce(self, tensor):
        self.sent.append(tensor.clone())
        return done


@pytest.mark.gpu
@pytest.mark.parametrize("group", [pytest.param(Group, marks=SLOW_IF_SIMULATED), Spy])
@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=SLOW_IF_SIMULATED)])
def test_replays_give_the_same_bits_through_dropout_overflows_and_changing_shapes(family, group, monkeypatch):
    monkeypatch.setattr(buffers, "BUCKET_ELEMENTS", 30_000)

    def train():
        model = make_model(family, dropout=0.1).cuda()
        engine = cuda_graphs.CudaGraphEngine(masked_lm_engine(model, "fp16").objective)
        scaler, results = optim.DynamicLossScaler(2.0**22, window=2), []
        trainer = Trainer(model, engine, loss_scaler=scaler, reduction="sum", group=group())
        for step in range(30):
            rngs = [np.random.default_rng([step, number]) for number in range(2)]
            lengths = [rng.permutation([[70, 30, 9], [5, 6, 40, 3]][rng.integers(2)]) for rng in rngs]
            batches = [random_batch(each, WORDS, step % 3, pairs=family == "bert") for each in lengths]
            results.append(trainer.step(weigh(batches, trainer.group)))
        tensors = [trainer.buffers.values, *getattr(trainer.group, "sent", [])]
        return engine, [(result.loss, result.skipped) for result in results], tensors

    engine, results, tensors = train()
    monkeypatch.setattr(cuda_graphs, "_MOST_SHAPES", 0)
    plain, expected, expected_tensors = train()
    assert not plain.replayed and len(engine.recordings) > 1 and engine.replayed > 50
    assert all((len(each.pieces) > 3) == (group is Spy) for each in engine.recordings.values())
    assert results == expected and {skipped for _, skipped in results} == {False, True}
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0, equal_nan=True)
