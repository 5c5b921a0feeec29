"""BERT on unpadded tokens. Parameters have the names and shapes of `transformers.BertForPreTraining`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.classifier import Classifier
from pretrain.model.encoder import WORD_HEAD, Embedding, Encoder, Linear, Tree
from pretrain.model.families.bert.config import BertConfig
from pretrain.model.inputs import Inputs, Layout, Tokens
from pretrain.model.ops.reference import Ops


def _block(inputs: int, width: int, config: BertConfig) -> Tree:
    return Tree(dense=Linear(inputs, width), LayerNorm=nn.LayerNorm(width, config.layer_norm_eps))


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        projections = Tree(**{name: Linear(width, width) for name in ("query", "key", "value")})
        self.attention = Tree(self=projections, output=_block(width, width, config))
        self.intermediate = Tree(dense=Linear(width, config.intermediate_size))
        self.output = _block(config.intermediate_size, width, config)

    def forward(self, x: Tensor, rows: Tensor | None, layout: Layout, ops: Ops) -> Tensor:
        """x is [tokens, width]. With `rows`, only those tokens are carried on; the others still serve as keys."""
        heads = self.attention.self
        if rows is None:
            projected = ops.linears(x, heads.query, heads.key, heads.value)
        else:
            keys_and_values, x = ops.linears(x, heads.key, heads.value), x.index_select(0, rows)
            projected = (ops.linear(x, heads.query), *keys_and_values)
        rate = self.config.attention_probs_dropout_prob * self.training
        context = ops.attend(projected, layout, self.config.num_attention_heads, rate)
        mixer, output, rate = self.attention.output, self.output, self.config.hidden_dropout_prob * self.training
        x = ops.linear_norm(
            context, mixer.dense, mixer.LayerNorm, x, self.config.attention_output_dropout * self.training
        )
        return ops.linear_norm(ops.linear_gelu(x, self.intermediate.dense), output.dense, output.LayerNorm, x, rate)


class Bert(Encoder):
    """Only BERT itself has a sentence head. RoBERTa shifts its positions, and ELECTRA may have narrower tables."""

    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = {
            "cls.predictions.": WORD_HEAD,
            "cls.seq_relationship.": "next-sentence head",
            "bert.pooler.": "pooler",
        }
        width, narrow = config.hidden_size, config.embedding_width
        embeddings = Tree(
            word_embeddings=Embedding(config.vocab_size, narrow),
            position_embeddings=Embedding(config.max_position_embeddings, narrow),
        )
        if config.type_vocab_size:
            embeddings.token_type_embeddings = Embedding(config.type_vocab_size, narrow)
        embeddings.LayerNorm = nn.LayerNorm(narrow, config.layer_norm_eps)
        projection = {"embeddings_project": Linear(narrow, width)} if narrow != width else {}
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.bert = Tree(embeddings=embeddings, **projection, encoder=Tree(layer=layers))
        bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.cls = Tree(predictions=Tree(bias=bias, transform=_block(width, narrow, config)))
        if config.has_sentence_head:
            self.bert.pooler = Tree(dense=Linear(width, width))
            self.cls.seq_relationship = Linear(width, 2)

    @property
    def decoder(self) -> tuple[Tensor, Tensor]:
        return self.bert.embeddings.word_embeddings.weight, self.cls.predictions.bias

    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        config, tables = self.config, self.bert.embeddings
        x = ops.embed(tokens.input_ids, tables.word_embeddings)
        if config.type_vocab_size:
            x = x + ops.embed(tokens.token_type_ids, tables.token_type_embeddings)
        positions = ops.embed(tokens.position_ids + config.position_offset, tables.position_embeddings)
        x = ops.dropout(ops.norm(x, tables.LayerNorm, positions), config.hidden_dropout_prob * self.training)
        if config.embedding_width != config.hidden_size:
            x = ops.linear(x, self.bert.embeddings_project)
        *inner, last = self.bert.encoder.layer
        for layer in inner:
            x = self.through(layer, x, None, tokens.all_layout, ops)
        out: Tensor = last(x, tokens.read, tokens.all_layout if tokens.read is None else tokens.read_layout, ops)
        return out

    def transform(self, hidden: Tensor, ops: Ops) -> Tensor:
        block = self.cls.predictions.transform
        return ops.norm(ops.linear_gelu(hidden, block.dense), block.LayerNorm)

    def init_weights(self, generator: torch.Generator) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(0, self.config.initializer_range, generator=generator)
        self.bert.embeddings.word_embeddings.weight[self.config.pad_token_id] = 0

    def sentence_logits(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        pooled = ops.linear(hidden.index_select(0, inputs.first_rows), self.bert.pooler.dense).tanh()
        return ops.linear(pooled, self.cls.seq_relationship).float()

    def freeze_sentence_head(self) -> None:
        if self.config.has_sentence_head:
            self.bert.pooler.requires_grad_(False)
            self.cls.seq_relationship.requires_grad_(False)


class _Head(NamedTuple):
    """A stock head for classes: a dense layer and its activation, dropout, and the output layer."""

    dense: str  # the stock names of the two layers
    out: str
    activation: Callable[[Tensor], Tensor]
    drops_input: bool


_ROBERTA_HEAD = _Head("classifier.dense.", "classifier.out_proj.", torch.tanh, True)
_HEADS = {
    "bert": _Head("bert.pooler.dense.", "classifier.", torch.tanh, False),
    "distilbert": _Head("pre_classifier.", "classifier.", torch.relu, False),
    "electra": _ROBERTA_HEAD._replace(activation=F.gelu),
}


class BertClassifier(Classifier):
    def __init__(self, encoder: Bert, labels: Sequence[str], generator: torch.Generator) -> None:
        super().__init__(encoder, labels)
        config = encoder.config
        self._dropout = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        self._head = _HEADS.get(config.model_type, _ROBERTA_HEAD)
        self.stock_prefixes = {"pooler": self._head.dense, "out": self._head.out}
        del encoder.cls
        if self.config.has_sentence_head:
            self.pooler = encoder.bert.pooler.dense
            del encoder.bert.pooler
        else:
            self.pooler = self._new_linear(self.config.hidden_size, generator)
        self.out = self._new_linear(len(labels), generator)

    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        rate = self._dropout * self.training
        if self._head.drops_input:
            pooled = ops.dropout(pooled, rate)
        return ops.linear(ops.dropout(self._head.activation(ops.linear(pooled, self.pooler)), rate), self.out).float()
