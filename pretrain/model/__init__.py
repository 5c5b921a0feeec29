"""The encoder and its heads. They skip work that cannot change the loss; their weights are stock `transformers`'."""

from pretrain.model.bert import Bert
from pretrain.model.config import ModelConfig
from pretrain.model.inputs import Inputs
from pretrain.model.ops import Ops
from pretrain.model.select import choose_ops

__all__ = ["Bert", "Inputs", "ModelConfig", "Ops", "choose_ops"]
