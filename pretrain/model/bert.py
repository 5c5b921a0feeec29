"""BERT on unpadded tokens. Parameters have the names and shapes of `transformers.BertForPreTraining`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.config import ModelConfig
from pretrain.model.inputs import Inputs, Layout
from pretrain.model.ops import Ops


class _Tree(nn.Module):
    """Only gives its children their stock names."""

    def __init__(self, /, **children: nn.Module | nn.Parameter) -> None:
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


# Every weight is set afterwards, by an initialisation or from a file, so torch's own start would be wasted time.
class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)


class _Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass


def _block(inputs: int, config: ModelConfig) -> _Tree:
    width = config.hidden_size
    return _Tree(dense=_Linear(inputs, width), LayerNorm=nn.LayerNorm(width, config.layer_norm_eps))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        projections = _Tree(**{name: _Linear(width, width) for name in ("query", "key", "value")})
        self.attention = _Tree(self=projections, output=_block(width, config))
        self.intermediate = _Tree(dense=_Linear(width, config.intermediate_size))
        self.output = _block(config.intermediate_size, config)

    def forward(self, x: Tensor, rows: Tensor | None, layout: Layout, ops: Ops) -> Tensor:
        """x is [tokens, width]. With `rows`, only those tokens are carried on; the others still serve as keys."""
        heads = self.attention.self
        if rows is None:
            q, k, v = ops.linears(x, heads.query, heads.key, heads.value)
        else:
            k, v = ops.linears(x, heads.key, heads.value)
            x = x.index_select(0, rows)
            q = ops.linear(x, heads.query)
        rate = self.config.attention_probs_dropout_prob * self.training
        context = ops.attend(q, k, v, layout, self.config.num_attention_heads, rate)
        return ops.fused(_after_attention)(self, context, x, ops, self.config.hidden_dropout_prob * self.training)


def _after_attention(layer: Layer, context: Tensor, x: Tensor, ops: Ops, rate: float) -> Tensor:
    mixer, output = layer.attention.output, layer.output
    x = ops.norm(ops.linear(context, mixer.dense), mixer.LayerNorm, x, rate)
    return ops.norm(ops.linear(ops.linear_gelu(x, layer.intermediate.dense), output.dense), output.LayerNorm, x, rate)


class Bert(nn.Module):
    """RoBERTa and XLM-R are the same encoder, with shifted positions and no sentence head. Weights start unset."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False
        width = config.hidden_size
        embeddings = _Tree(
            word_embeddings=_Embedding(config.vocab_size, width),
            position_embeddings=_Embedding(config.max_position_embeddings, width),
            token_type_embeddings=_Embedding(config.type_vocab_size, width),
            LayerNorm=nn.LayerNorm(width, config.layer_norm_eps),
        )
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.bert = _Tree(embeddings=embeddings, encoder=_Tree(layer=layers))
        bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.cls = _Tree(predictions=_Tree(bias=bias, transform=_block(width, config)))
        if config.has_sentence_head:
            self.bert.pooler = _Tree(dense=_Linear(width, width))
            self.cls.seq_relationship = _Linear(width, 2)

    @property
    def decoder(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that project onto the vocabulary. The weight is the word table."""
        return self.bert.embeddings.word_embeddings.weight, self.cls.predictions.bias

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """The last layer's output at the tokens that are read: [read, width]."""
        tables = self.bert.embeddings
        x = ops.embed(inputs.input_ids, tables.word_embeddings)
        x = x + ops.embed(inputs.token_type_ids, tables.token_type_embeddings)
        positions = ops.embed(inputs.position_ids + self.config.position_offset, tables.position_embeddings)
        x = ops.dropout(ops.norm(x, tables.LayerNorm, positions), self.config.hidden_dropout_prob * self.training)
        *inner, last = self.bert.encoder.layer
        for layer in inner:
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, None, inputs.all_layout, ops, use_reentrant=False)
            else:
                x = layer(x, None, inputs.all_layout, ops)
        out: Tensor = last(x, inputs.read, inputs.read_layout, ops)
        return out

    def word_features(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        """What the decoder reads at the targets: [targets, width]."""
        transform = self.cls.predictions.transform
        targets = hidden.index_select(0, inputs.target_rows)
        return ops.norm(ops.linear_gelu(targets, transform.dense), transform.LayerNorm)

    def sentence_logits(self, hidden: Tensor, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, 2]"""
        pooled = ops.linear(hidden.index_select(0, inputs.first_rows), self.bert.pooler.dense).tanh()
        return ops.linear(pooled, self.cls.seq_relationship).float()

    def freeze_sentence_head(self) -> None:
        """Without the sentence task it has no gradient, and weight decay alone would wear it away."""
        if self.config.has_sentence_head:
            self.bert.pooler.requires_grad_(False)
            self.cls.seq_relationship.requires_grad_(False)
