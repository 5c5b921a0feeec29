"""The encoders and their heads. They skip work that cannot change the loss; their weights are stock `transformers`'."""

from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families.table import build_model, named_config, parse_config
from pretrain.model.inputs import Inputs
from pretrain.model.ops.reference import Ops
from pretrain.model.ops_choice import choose_ops, fastest_precision

__all__ = [
    "Encoder",
    "Inputs",
    "ModelConfig",
    "Ops",
    "build_model",
    "choose_ops",
    "fastest_precision",
    "named_config",
    "parse_config",
]
