"""The model for a configuration."""

from pretrain.model.bert import Bert
from pretrain.model.config import BertConfig, ModelConfig, ModernBertConfig
from pretrain.model.encoder import Encoder
from pretrain.model.modern_bert import ModernBert


def build_model(config: ModelConfig) -> Encoder:
    """Its weights are unset."""
    if isinstance(config, ModernBertConfig):
        return ModernBert(config)
    assert isinstance(config, BertConfig)
    return Bert(config)
