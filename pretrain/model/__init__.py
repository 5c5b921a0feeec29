"""The encoders and their heads. They skip work that cannot change the loss; their weights are stock `transformers`'."""

from pretrain.model.bert import Bert
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families import build_model
from pretrain.model.inputs import Inputs
from pretrain.model.ops import Ops
from pretrain.model.select import choose_ops, shared_ops

__all__ = ["Bert", "Encoder", "Inputs", "ModelConfig", "Ops", "build_model", "choose_ops", "shared_ops"]
