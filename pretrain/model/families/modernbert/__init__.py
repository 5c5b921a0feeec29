"""ModernBERT."""

from pretrain.model.families.family import Family
from pretrain.model.families.modernbert.config import ModernBertConfig
from pretrain.model.families.modernbert.model import ModernBert, ModernBertClassifier
from pretrain.model.families.modernbert.weight_init import init_from_corpus

_PRESETS = {
    "modern-tiny": (2, 128, 192),
    "modern-mini": (4, 256, 384),
    "modern-17m": (7, 256, 384),
    "modern-small": (4, 512, 768),
    "modern-base": (22, 768, 1152),
    "modern-large": (28, 1024, 2624),
}
FAMILY = Family(ModernBertConfig, ModernBert, ModernBertClassifier, _PRESETS, {"corpus": init_from_corpus})
