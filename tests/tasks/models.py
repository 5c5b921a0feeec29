"""A small published model of every family, since a task's head must serve them all."""

from tests.helpers import SMALL_MODEL
from tests.published import publish, stock_tokenizer

EVERY_FAMILY = ["bert", "roberta", "distilbert", "electra", "modernbert"]
_IDS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
_OPTIONS = {
    "distilbert": {"hidden_dim": SMALL_MODEL["intermediate_size"]},
    "electra": {"embedding_size": 16},
    "modernbert": _IDS | {"local_attention": 8},
    "albert": {"embedding_size": 16},
}


def published(folder, family, **options):
    tokenizer = stock_tokenizer("roberta" if family in ("roberta", "modernbert") else "bert")
    publish(folder, family, vocab_size=len(tokenizer), **_OPTIONS.get(family, {}) | options)
    tokenizer.save_pretrained(folder)
    return folder
