"""The speed benchmark's peers do the work that they are said to do."""

import json
import sys

import pytest
import torch
import transformers

from benchmarks.peer import SparseHead, padded_to_longest, with_targets
from tests.helpers import finish, random_batch, start


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_expert_has_the_stock_models_loss_and_gradients(family):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(family, vocab_size=99, pad_token_id=0, **shape)
    task = transformers.AutoModelForPreTraining if family == "bert" else transformers.AutoModelForMaskedLM
    stock = task.from_config(config).eval()
    batch = random_batch([30, 11, 24], 99, pairs=family == "bert")
    rows = padded_to_longest(batch, 3)
    losses = stock(**rows).loss, SparseHead(stock)(**with_targets(rows, len(batch.labels) + 5, masked=True))["loss"]
    theirs, ours = ((loss, *torch.autograd.grad(loss, list(stock.parameters()))) for loss in losses)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.long
def test_a_repeated_case_leaves_the_others_figures(tmp_path):
    (figures := tmp_path / "figures.json").write_text(json.dumps({"base": {}}))
    flags = ["--cases", "fast", "--batch", "4", "--rounds", "1", "--seconds", "0.5", "--json", figures]
    finish(start([sys.executable, "-m", "benchmarks.speed", "--device", "cpu", *flags]), timeout=900)
    results = json.loads(figures.read_text())
    assert list(results) == ["base", "fast"] and results["fast"].keys() == {"pretrain", "Trainer, eager", "expert"}
    speeds = {name: result["tokens_per_second"] for name, result in results["fast"].items()}
    assert results["fast"]["pretrain"]["over_expert"] == speeds["pretrain"] / speeds["expert"]
