"""BERT on unpadded tokens. Parameters have the names and shapes of `transformers.BertForPreTraining`."""

import torch
from torch import Tensor, nn

from pretrain.model.config import BertConfig
from pretrain.model.encoder import Embedding, Encoder, Linear, Tree
from pretrain.model.inputs import Inputs, Layout, Tokens
from pretrain.model.ops import Ops


def _block(inputs: int, config: BertConfig) -> Tree:
    width = config.hidden_size
    return Tree(dense=Linear(inputs, width), LayerNorm=nn.LayerNorm(width, config.layer_norm_eps))


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        projections = Tree(**{name: Linear(width, width) for name in ("query", "key", "value")})
        self.attention = Tree(self=projections, output=_block(width, config))
        self.intermediate = Tree(dense=Linear(width, config.intermediate_size))
        self.output = _block(config.intermediate_size, config)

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
        x = ops.linear_norm(context, mixer.dense, mixer.LayerNorm, x, rate)
        return ops.linear_norm(ops.linear_gelu(x, self.intermediate.dense), output.dense, output.LayerNorm, x, rate)


class Bert(Encoder):
    """RoBERTa and XLM-R are the same encoder, with shifted positions and no sentence head."""

    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        embeddings = Tree(
            word_embeddings=Embedding(config.vocab_size, width),
            position_embeddings=Embedding(config.max_position_embeddings, width),
            token_type_embeddings=Embedding(config.type_vocab_size, width),
            LayerNorm=nn.LayerNorm(width, config.layer_norm_eps),
        )
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.bert = Tree(embeddings=embeddings, encoder=Tree(layer=layers))
        bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.cls = Tree(predictions=Tree(bias=bias, transform=_block(width, config)))
        if config.has_sentence_head:
            self.bert.pooler = Tree(dense=Linear(width, width))
            self.cls.seq_relationship = Linear(width, 2)

    @property
    def decoder(self) -> tuple[Tensor, Tensor]:
        return self.bert.embeddings.word_embeddings.weight, self.cls.predictions.bias

    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        tables = self.bert.embeddings
        x = ops.embed(tokens.input_ids, tables.word_embeddings)
        x = x + ops.embed(tokens.token_type_ids, tables.token_type_embeddings)
        positions = ops.embed(tokens.position_ids + self.config.position_offset, tables.position_embeddings)
        x = ops.dropout(ops.norm(x, tables.LayerNorm, positions), self.config.hidden_dropout_prob * self.training)
        *inner, last = self.bert.encoder.layer
        for layer in inner:
            x = self.through(layer, x, None, tokens.all_layout, ops)
        out: Tensor = last(x, tokens.read, tokens.read_layout, ops)
        return out

    def transform(self, hidden: Tensor, ops: Ops) -> Tensor:
        block = self.cls.predictions.transform
        return ops.norm(ops.linear_gelu(hidden, block.dense), block.LayerNorm)

    def draw_weights(self, generator: torch.Generator) -> None:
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
