"""The models with BERT's maths: BERT, RoBERTa, XLM-R, CamemBERT, data2vec, DistilBERT and ELECTRA."""

from pretrain.model.families.bert.config import BertConfig, DistilBertConfig, ElectraConfig
from pretrain.model.families.bert.model import Bert, BertClassifier
from pretrain.model.families.bert.weight_init import HEAD_STARTS
from pretrain.model.families.family import Family

_PRESETS = {
    "tiny": (2, 128, 512),
    "mini": (4, 256, 1024),
    "small": (4, 512, 2048),
    "base": (12, 768, 3072),
    "large": (24, 1024, 4096),
}
FAMILY = Family(BertConfig, Bert, BertClassifier, _PRESETS, HEAD_STARTS)
DISTILBERT = Family(DistilBertConfig, Bert, BertClassifier, {}, HEAD_STARTS)
ELECTRA = Family(ElectraConfig, Bert, BertClassifier, {}, HEAD_STARTS)
