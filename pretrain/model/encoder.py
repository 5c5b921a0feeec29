"""What the families of masked language model share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.config import ModelConfig
from pretrain.model.inputs import Inputs, Tokens
from pretrain.model.ops.reference import Loss, Ops

WORD_HEAD = "masked-word head"
DETECTION_HEAD = "replaced-token head"
ATTACHED = "objective."  # the prefix of the weights that train with a model, and are no part of it


class Encoder(nn.Module, ABC):
    """An encoder on unpadded tokens, with its pretraining heads. Weights start unset.

    All that is not under one of the prefixes of `heads` is the body, which every stock class of the family shares.
    """

    config: ModelConfig
    heads: Mapping[str, str]  # the prefix of each head's weights, and its name in words
    activation_checkpointing = False

    @property
    @abstractmethod
    def decoder(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that project onto the vocabulary. On the fast path the weight is the word table."""

    @property
    def word_table(self) -> Tensor:
        """[words, width], which the first layer reads."""
        return self.decoder[0]

    @abstractmethod
    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        """The last layer's output at the tokens that are read, or at every token if `read` is None: [read, width]."""

    @abstractmethod
    def init_weights(self, generator: torch.Generator) -> None:
        """The published initialisation. Call it without autograd."""

    def transform(self, hidden: Tensor, ops: Ops) -> Tensor:
        """From the encoder's output to what the decoder reads. Only families on the fast path implement it."""
        raise TypeError(f"the head of a {self.config.title} model runs as a whole: use `logits`")

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        """[rows, width] -> [rows, words], without autograd."""
        return ops.word_logits(self.transform(hidden, ops), *self.decoder)

    def word_features(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        """[targets, width]"""
        return self.transform(hidden.index_select(0, inputs.target_rows), ops)

    def word_loss(self, hidden: Tensor, inputs: Inputs, ops: Ops, scale: float | Tensor) -> Loss:
        return ops.word_loss(self.word_features(hidden, inputs, ops), *self.decoder, inputs.labels, scale)

    def word_logits(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Iterator[Tensor]:
        """[some targets, words], in order, for evaluation. In fp32 they take much memory, so few exist at once."""
        for rows in inputs.target_rows.split(min(ops.logit_rows, 1024)):
            yield self.logits(hidden.index_select(0, rows), ops)

    def sentence_logits(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, 2]"""
        raise TypeError(f"a {self.config.model_type} model has no next-sentence head")

    def freeze_sentence_head(self) -> None:
        """Without the sentence task it has no gradient, and weight decay would shrink it to zero."""

    def freeze_unused(self) -> None:
        """The same for any other weight that masked words never reach."""

    def attach(self, name: str, module: nn.Module) -> None:
        """Have `module` trained and resumed with the model. It is saved in a file of its own.

        Its weights come first in the flat buffers, which suits a module whose backward pass comes last.
        """
        attached = self._modules.pop(ATTACHED[:-1], None) or nn.ModuleDict()
        attached.add_module(name, module)
        self._modules = {ATTACHED[:-1]: attached, **self._modules}

    def drop_attached(self) -> None:
        self._modules.pop(ATTACHED[:-1], None)

    def drop_head(self, head: str) -> None:
        """Stop training and saving a head, whose weights would no longer match the body's."""
        prefixes = tuple(prefix for prefix, each in self.heads.items() if each == head)
        for name, parameter in self.named_parameters():  # a tied weight has its name in the body
            if name.startswith(prefixes):
                parameter.requires_grad_(False).zero_()

        def leave_out(_: nn.Module, state: dict[str, Tensor], *__: Any) -> None:
            for name in [name for name in state if name.startswith(prefixes)]:
                del state[name]

        def allow_missing(_: nn.Module, keys: Any) -> None:
            keys.missing_keys[:] = [name for name in keys.missing_keys if not name.startswith(prefixes)]

        self.register_state_dict_post_hook(leave_out)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(allow_missing)  # type: ignore[no-untyped-call]

    def set_rope_theta(self, global_theta: float | None, local_theta: float | None) -> None:
        """Change the rotary bases of a live model, on every rank. None keeps one as it is.

        `config` is replaced by one that has them, so whatever saves the model must read that anew.
        """
        self.config.with_rope_theta(global_theta, local_theta)  # refuses, in a family that has none

    def through(self, layer: nn.Module, *arguments: Any) -> Any:
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(layer, *arguments, use_reentrant=False)
        return layer(*arguments)


class Tree(nn.Module):
    """Only gives its children their stock names."""

    def __init__(self, /, **children: nn.Module | nn.Parameter) -> None:
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


# Every weight is set afterwards, by an initialisation or from a file, so torch's own would be wasted time.
class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass
