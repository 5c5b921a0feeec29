import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from pretrain.model import Ops, named_config
from pretrain.model.families.bert.model import Bert
from pretrain.model.families.bert.weight_init import init_neighbours
from pretrain.model.flops import necessary_flops
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io.huggingface import save_stock
from tests.helpers import random_batch
from tests.model.test_parity import WORDS, gradients, make_model


@pytest.mark.parametrize("preset", ["tiny", "mini"])
def test_in_stock_transformers_new_heads_look_at_their_neighbours(preset, tmp_path):
    model, counts = Bert(named_config(preset).model_copy(update={"vocab_size": 50})), np.arange(50) ** 2
    init_as_published(model, 0)
    init_neighbours(model, counts)
    save_stock(model, tmp_path)
    stock = transformers.BertModel.from_pretrained(tmp_path, attn_implementation="eager")
    ids = torch.randint(5, 50, (1, 512), generator=torch.Generator().manual_seed(0))
    weights = torch.cat(stock(ids, output_attentions=True).attentions, dim=1)[0, :4]
    offsets = (weights.argmax(2) - torch.arange(512))[:, 2:-2]
    assert ((offsets == torch.tensor([[-1], [1], [-2], [2]])).float().mean(1) > 0.9).all()
    assert model.decoder[1].softmax(0).tolist() == pytest.approx((counts + 1) / (counts + 1).sum(), rel=1e-5)


def test_the_count_of_flops_is_torchs_own():
    model, batch = make_model(dropout=0.1), random_batch([32], WORDS)
    with FlopCounterMode(display=False) as counter:
        gradients(model, Ops(), batch)
    spare_words = 6 * len(batch.labels) * model.config.hidden_size * (-WORDS % 64)
    assert necessary_flops(model.config, batch) == counter.get_total_flops() - spare_words


def test_a_window_counts_only_the_keys_that_it_shows():
    batch = random_batch([40, 7], WORDS, pairs=False)
    kinds = (["full_attention"] * 3, ["full_attention", "sliding_attention", "full_attention"])
    far, near = (necessary_flops(make_model("modernbert", layer_types=each).config, batch) for each in kinds)
    hidden_pairs = sum(abs(i - j) > 10 for i in range(40) for j in range(40))
    assert far - near == pytest.approx(6 * 2 * 72 * hidden_pairs)
