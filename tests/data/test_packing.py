import numpy as np
import pytest
import torch
import transformers

from pretrain.model import Ops
from pretrain.model.families.bert.config import BertConfig
from pretrain.model.families.bert.model import Bert
from pretrain.model.io.huggingface import save_stock
from pretrain.parallel import Group
from tests.data.corpora import load, prose, write_documents
from tests.helpers import SMALL_MODEL, masked_lm_engine, padded, weigh


@pytest.mark.parametrize("objective", ["mlm", "mlm+nsp"])
def test_packed_loss_and_gradients_equal_those_of_one_document_a_row(objective, tmp_path):
    sentences = [sentence for text in prose(60) for sentence in text.split(". ")]
    data = load(data=(write_documents(tmp_path / "a.jsonl", sentences),), objective=objective)
    (batch,) = data.batches(0, 4, 0, 1, 1)
    assert len(batch.offsets) > 20

    torch.manual_seed(0)
    model = Bert(BertConfig(vocab_size=data.tokenizer.vocab_size, **SMALL_MODEL).with_dropout(0.0))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    loss = masked_lm_engine(model, "fp32", Ops()).backward(weigh([batch], Group())[0], 1.0).sum().item()

    save_stock(model, tmp_path)
    kind = transformers.BertForMaskedLM if objective == "mlm" else transformers.BertForPreTraining
    stock = kind.from_pretrained(tmp_path)
    expected = stock(**padded(batch)).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    ours = {model.config.stock_name(name): each.grad for name, each in model.named_parameters()}
    for name, parameter in stock.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-5, err_msg=name)
