"""Every other masked language model of `transformers`, which trains through its own module."""

from pretrain.model.families.family import Family
from pretrain.model.families.stock.config import StockConfig
from pretrain.model.families.stock.model import StockClassifier, StockEncoder

FAMILY = Family(StockConfig, StockEncoder, StockClassifier, {})
