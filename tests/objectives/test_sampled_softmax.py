"""The sampled softmax, against the softmax over all words."""

import numpy as np
import pytest
import torch

from pretrain.model import Ops, choose_ops
from pretrain.objectives.mlm import MaskedLM
from pretrain.objectives.sampled_softmax import Candidates, SampledMaskedLM
from tests.helpers import cli, metrics, weights
from tests.objectives.parts import WORDS, largest_gap, losses_and_gradients, noisy_batch, tiny_model

COUNTS = (10_000 / np.arange(1, WORDS + 1)).astype(np.int64)


@pytest.fixture(params=["plain", "fused"])
def model_and_ops(request):
    model = tiny_model("bert")
    return model, Ops() if request.param == "plain" else choose_ops(model.config, torch.device("cpu"), torch.float32)


def sampled(model, ops, drawn):
    return SampledMaskedLM(model, ops, "fp32", False, Candidates(COUNTS, WORDS, drawn))


def test_with_every_word_drawn_it_is_the_whole_softmax(model_and_ops):
    losses, gradients = losses_and_gradients(MaskedLM(*model_and_ops, "fp32"), noisy_batch())
    ours, our_gradients = losses_and_gradients(sampled(*model_and_ops, 10**6), noisy_batch())
    assert ours == pytest.approx(losses, abs=1e-5) and largest_gap(our_gradients, gradients) < 1e-5


def test_it_draws_as_many_words_as_asked_and_every_label():
    torch.manual_seed(0)
    candidates, labels = Candidates(COUNTS, WORDS, 60), torch.tensor([WORDS - 1])
    draws = [candidates.draw(labels)[0] for _ in range(300)]
    assert all(WORDS - 1 in each for each in draws)
    assert np.mean([len(each) for each in draws]) == pytest.approx(60.8, abs=1)


def test_the_softmax_sum_is_unbiased_whatever_the_frequencies():
    torch.manual_seed(0)
    candidates, logits, labels = Candidates(COUNTS, WORDS, 30), torch.linspace(0, 2, WORDS), torch.arange(0, WORDS, 7)
    sums = [(logits[words] - logs).exp().sum() for words, logs in (candidates.draw(labels) for _ in range(2000))]
    assert np.mean(sums) == pytest.approx(float(logits.exp().sum()), rel=0.02)


def test_it_resumes_to_the_same_bits_and_learns_the_whole_distribution(small, tmp_path):
    flags = [*small, "--config=fast", "--max-steps=60", "--precision=fp32"]
    cli(*flags, "--output-dir", tmp_path / "all")
    cli(*flags, "--sampled-softmax=40", "--output-dir", tmp_path / "whole")
    for more in (["--stop-at-step=7"], []):
        cli(*flags, "--sampled-softmax=40", *more, "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole") != weights(tmp_path / "all")
    ours, theirs = (metrics(tmp_path / name)[-1]["eval_mlm_loss"] for name in ("whole", "all"))
    assert ours == pytest.approx(theirs, abs=0.03)


def test_a_run_that_cannot_use_it_says_so(small, tmp_path, caplog):
    caplog.set_level("INFO")
    cli(*small, "--objective=rtd", "--sampled-softmax=40", "--max-steps=1", "--output-dir", tmp_path)
    assert "--sampled-softmax has no effect with --objective rtd" in caplog.text
