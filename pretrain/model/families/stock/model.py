"""A stock module behind the interface of our encoders.

Its body runs on groups of sequences of about one length, and its head only on the targets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.data.arrays import Flags, Ints
from pretrain.errors import UserError, first_line
from pretrain.model.classifier import Classifier
from pretrain.model.encoder import WORD_HEAD, Encoder
from pretrain.model.families.stock.config import PREFIX, StockConfig
from pretrain.model.inputs import Inputs, Tokens, send
from pretrain.model.ops.reference import Loss, Ops
from pretrain.model.stock_library import submodule, transformers

# What one more call of the module costs, in tokens. These are guesses: a GPU waits for its kernels to be launched.
_CALL_COST = {"cpu": 96, "cuda": 4096}
_OTHER_HEADS = {"pooler": "pooler", "contact_head": "contact head", "entity_predictions": "entity head"}


class StockOps(Ops):
    """The module does its own arithmetic, so these serve only the heads that are put on top of it."""

    def describe(self) -> str:
        return "the stock transformers module, with logits at the targets only; no fused kernels or CUDA graphs"


class StockEncoder(Encoder):
    config: StockConfig
    stock: Any

    def __init__(self, config: StockConfig) -> None:
        super().__init__()
        self.config = config
        with submodule("initialization").no_init_weights():
            self.stock = _build(config.stock_class(), config.stock_config())
        body = self.stock.base_model_prefix
        parts = [name for name, _ in self.stock.named_children() if name != body]
        parts += [f"{body}.{name}" for name, _ in self.body.named_children() if name in _OTHER_HEADS]
        self.heads = {f"{PREFIX}{part}.": _OTHER_HEADS.get(part.rpartition(".")[2], WORD_HEAD) for part in parts}
        self.register_state_dict_post_hook(_drop_aliases)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_add_aliases)  # type: ignore[no-untyped-call]

    @property
    def body(self) -> Any:
        return self.stock.base_model

    @property
    def decoder(self) -> tuple[Tensor, Tensor]:
        """A model without an output bias gets zeros that are not a parameter."""
        layer, words = self.stock.get_output_embeddings(), self.config.vocab_size
        if getattr(layer, "out_features", words) != words:  # DeBERTa's newer head names its hidden layer
            layer = None
        weight = (layer if isinstance(layer, nn.Linear) else self.body.get_input_embeddings()).weight
        own = [each for name, each in self.named_parameters() if name.startswith(tuple(self.heads))]
        biases = [getattr(layer, "bias", None), *(each for each in own if each.shape == (words,))]
        return weight, next((each for each in biases if each is not None), weight.new_zeros(words))

    @property
    def word_table(self) -> Tensor:
        table: Tensor = self.body.get_input_embeddings().weight
        return table

    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        outputs, places, before = [], np.empty(len(tokens.input_ids), np.int64), 0
        with self.recomputing():
            for _, rows, real, arguments in self.padded_groups(tokens):
                outputs.append(self.body(**arguments)[0].flatten(0, 1))
                places[rows[real]] = before + np.flatnonzero(real)
                before += rows.size
        order = send(places, tokens.input_ids.device)
        return torch.cat(outputs).index_select(0, order if tokens.read is None else order[tokens.read])

    def padded_groups(self, tokens: Tokens) -> Iterator[tuple[Ints, Ints, Any, dict[str, Tensor]]]:
        """For each call of the module: its sequences, their tokens' indices, which are real, and its inputs."""
        offsets, device = tokens.all_layout.cu_seqlens_k, tokens.input_ids.device
        cost = 0 if self.config.sees_padding else _CALL_COST[device.type]
        for group, rows, real in padded_by_length(offsets, cost):
            index, mask = send(rows, device), send(real, device)
            ids = tokens.input_ids[index].where(mask, self.config.pad_token_id)
            types = {"token_type_ids": tokens.token_type_ids[index]} if self._takes_types else {}
            yield group, rows, real, {"input_ids": ids, "attention_mask": mask.long(), **types}

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Activation checkpointing, which not every stock class offers. The layers are in the outermost lists."""
        with ExitStack() as stack:
            if self.activation_checkpointing and torch.is_grad_enabled():
                for layer in _layers(self.body):
                    stack.enter_context(_running(layer, partial(checkpoint, layer.forward, use_reentrant=False)))
            yield

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        """Heads differ in every family, so the stock model runs with a body that just hands over `hidden`."""
        with _running(self.body, lambda *_, **__: _BodyOutput(hidden[None])):
            out: Tensor = self.stock(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.long)).logits[0].float()
        return out

    def word_loss(self, hidden: Tensor, inputs: Inputs, ops: Ops, scale: float | Tensor) -> Loss:
        def summed(features: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.logits(features, ops), labels, reduction="sum")

        # All but the last part are computed again in the backward pass, so that only one part's logits ever exist.
        features = hidden.index_select(0, inputs.target_rows)
        *early, last = zip(features.split(ops.logit_rows), inputs.labels.split(ops.logit_rows), strict=True)
        total = sum(checkpoint(summed, *part, use_reentrant=False) for part in early) + summed(*last)
        return Loss.of(total, scale)

    def init_weights(self, generator: torch.Generator) -> None:
        fresh = _build(self.config.stock_class(), self.config.stock_config(), generator)
        self.stock.load_state_dict(fresh.state_dict())

    def freeze_unused(self) -> None:
        ids = torch.arange(min(8, self.config.max_length), device=self.decoder[0].device)[None] % self.config.vocab_size
        trainable = [each for each in self.parameters() if each.requires_grad]
        try:
            with torch.enable_grad():
                logits = self.stock.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
                gradients = torch.autograd.grad(logits.sum(), trainable, allow_unused=True)
        except (ValueError, RuntimeError, IndexError, TypeError, ImportError) as error:
            raise UserError(f"transformers cannot run this {self.config.title} model: {first_line(error)}") from error
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.stock.train(self.training)

    @property
    def _takes_types(self) -> bool:
        return getattr(self.stock.config, "type_vocab_size", 0) > 1


class StockClassifier(Classifier):
    """The stock class for the task takes the place of the masked language model inside the encoder."""

    encoder: StockEncoder

    def __init__(self, encoder: StockEncoder, labels: Sequence[str], generator: torch.Generator) -> None:
        super().__init__(encoder, labels)
        config = encoder.config.stock_config()
        config.num_labels = len(labels)
        stock = _build(encoder.config.stock_class("ForSequenceClassification"), config, generator)
        stock.base_model.load_state_dict(encoder.body.state_dict(), strict=False)  # only one of them may have a pooler
        encoder.stock = stock

    @property
    def out(self) -> nn.Linear:  # type: ignore[override]
        body = set(self.encoder.body.modules())
        return [each for each in self.encoder.stock.modules() if isinstance(each, nn.Linear) and each not in body][-1]

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        groups = list(self.encoder.padded_groups(inputs))
        with self.encoder.recomputing():
            logits = torch.cat([self.encoder.stock(**arguments).logits for *_, arguments in groups]).float()
        order = np.argsort(np.concatenate([sequences for sequences, *_ in groups]))
        return logits.index_select(0, send(order, logits.device))

    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        raise TypeError("a stock classifier pools in its own way: call the whole model")


def _build(class_name: str, config: Any, generator: torch.Generator | None = None) -> Any:
    """Stock initialisation draws from torch's own generator, which is left as it was."""
    with torch.random.fork_rng([]):
        if generator is not None:
            torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        stock = getattr(transformers(), class_name)(config)
    stock.tie_weights()
    # With the body first, a tied weight's first name is the one under which `transformers` looks for it in a file.
    stock._modules = {stock.base_model_prefix: stock.base_model, **stock._modules}
    return stock


def _aliases(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Each further name of a tied weight, with its first."""
    firsts: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if (first := firsts.setdefault(id(parameter), name)) != name:
            yield name, first


def _drop_aliases(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for alias, _first in _aliases(module):
        state.pop(prefix + alias, None)  # an attached encoder has dropped its own


def _add_aliases(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update(
        {prefix + alias: state[prefix + first] for alias, first in _aliases(module) if prefix + first in state}
    )


def padded_by_length(offsets: Ints, cost: int) -> Iterator[tuple[Ints, Ints, Flags]]:
    """Groups of sequences, each with its tokens' indices and with which of those are real, as [sequences, length]."""
    lengths = np.diff(offsets)
    for group in _grouped(lengths, cost):
        steps = np.arange(lengths[group[0]])
        real = steps < lengths[group, None]
        yield group, offsets[group, None] + steps * real, real


def _grouped(lengths: Ints, cost: int) -> list[Ints]:
    """Cuts sequences, the longest first, wherever that saves more tokens of padding than a call costs."""
    groups, waiting = [], [np.argsort(-lengths, kind="stable")]
    while waiting:
        group = waiting.pop()
        saved = (lengths[group[0]] - lengths[group]) * np.arange(len(group), 0, -1)
        if saved.max() > cost:
            waiting += np.split(group, [saved.argmax()])
        else:
            groups.append(group)
    return groups


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_layer else _layers(child)


@contextmanager
def _running(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calls of `module` go to `forward`."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


class _BodyOutput:
    """Stands for any class of output that a stock body may return. All else that is asked of it is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
