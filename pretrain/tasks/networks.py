"""The modules that tag words and embed texts. They need only the `Encoder` interface, so they serve every family."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model import Encoder, Inputs, Ops
from pretrain.model.encoder import WORD_HEAD
from pretrain.tasks.pooling import Pooling

_DROPOUTS = ("classifier_dropout", "hidden_dropout_prob", "dropout")  # the first that a config has is its head's
_TAG_THROUGH_THE_WORD_HEAD = ("modernbert",)  # their stock taggers keep its transform


class _OnEncoder(nn.Module):
    """The pretraining heads, but for those that are `kept`, are neither trained nor saved."""

    def __init__(self, encoder: Encoder, kept: str | None) -> None:
        super().__init__()
        self.encoder = encoder
        dropped = tuple(prefix for prefix, head in encoder.heads.items() if head != kept)
        self._unused = {
            name
            for name, parameter in encoder.named_parameters()
            if name.startswith(dropped) or parameter is encoder.decoder[1]
        }
        for name in self._unused:
            encoder.get_parameter(name).requires_grad_(False)

    def stock_weights(self) -> dict[str, Tensor]:
        weights = self.encoder.state_dict()
        return {self.encoder.config.stock_name(name): weights[name] for name in weights if name not in self._unused}


class Tagger(_OnEncoder):
    """As `transformers`' ...ForTokenClassification, at the targets alone."""

    def __init__(self, encoder: Encoder, tags: int, seed: int) -> None:
        config = encoder.config
        transforms = config.model_type in _TAG_THROUGH_THE_WORD_HEAD
        super().__init__(encoder, WORD_HEAD if transforms else None)
        self._transforms = transforms
        self._dropout = next((rate for name in _DROPOUTS if (rate := getattr(config, name, None)) is not None), 0.0)
        self.out = nn.utils.skip_init(nn.Linear, config.hidden_size, tags)
        nn.init.normal_(self.out.weight, std=config.initializer_range, generator=torch.Generator().manual_seed(seed))
        nn.init.zeros_(self.out.bias)

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[targets, tags]"""
        hidden = self.encoder(inputs, ops).index_select(0, inputs.target_rows)
        if self._transforms:
            hidden = self.encoder.transform(hidden, ops)
        return ops.linear(ops.dropout(hidden, self._dropout * self.training), self.out).float()

    def stock_weights(self) -> dict[str, Tensor]:
        return {**super().stock_weights(), **self.out.state_dict(prefix="classifier.")}


class Embedder(_OnEncoder):
    """A text's vector: the mean of its tokens' or, with the mode "cls", its first token's."""

    def __init__(self, encoder: Encoder, pooling: Pooling) -> None:
        super().__init__(encoder, None)
        self.width, self.pooling = min(filter(None, [pooling.width, encoder.config.hidden_size])), pooling
        # The pooler is saved as it came, since AutoModel would warn of its absence.
        self._unused = {name for name in self._unused if ".pooler." not in name}

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, width], for `Pooling.similarities`. As in the stock library, they are normalized and then cut."""
        if self.pooling.mode == "cls":
            vectors = self.encoder(inputs, ops).index_select(0, inputs.first_rows).float()
        else:
            hidden = self.encoder(dataclasses.replace(inputs, read=None), ops).float()
            vectors = torch.segment_reduce(hidden, "mean", offsets=inputs.all_layout.offsets[0], unsafe=True)
        if self.pooling.similarity == "cosine":
            return F.normalize(vectors[:, : self.width])
        return (F.normalize(vectors) if self.pooling.normalizes else vectors)[:, : self.width]
