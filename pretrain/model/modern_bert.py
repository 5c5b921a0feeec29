"""ModernBERT on unpadded tokens: pre-norm, rotary positions, a gated GELU, and local and global attention in turn.

Parameters have the names and shapes of `transformers.ModernBertForMaskedLM`, but for the decoder's bias.
"""

import torch
from torch import Tensor, nn

from pretrain.model.config import ModernBertConfig
from pretrain.model.encoder import Embedding, Encoder, Linear, Tree
from pretrain.model.inputs import Layout, Tokens
from pretrain.model.ops import Ops, Rotation


def _norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=False)


class Layer(nn.Module):
    def __init__(self, config: ModernBertConfig, depth: int) -> None:
        super().__init__()
        self.config, self.window = config, config.window(depth)
        width, inner = config.hidden_size, config.intermediate_size
        self.attn_norm = _norm(config) if depth else None  # the embeddings' norm serves the first layer
        self.attn = Tree(Wqkv=Linear(width, 3 * width, bias=False), Wo=Linear(width, width, bias=False))
        self.mlp_norm = _norm(config)
        self.mlp = Tree(Wi=Linear(width, 2 * inner, bias=False), Wo=Linear(inner, width, bias=False))

    def forward(
        self, x: Tensor, stream: Tensor, rows: Tensor | None, layout: Layout, rotation: Rotation, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        """x has yet to be added to the residual stream, which the next norm does in passing. Both are [tokens, width].

        With `rows`, only those tokens are carried on after attention.
        """
        config, rate = self.config, self.config.attention_dropout * self.training
        if self.attn_norm is not None:
            x, stream = ops.add_norm(x, self.attn_norm, stream)
        projected = ops.rotate(ops.linear(x, self.attn.Wqkv), rotation)
        x = ops.attend(projected, layout, config.num_attention_heads, rate, self.window)
        if rows is not None:
            x, stream = x.index_select(0, rows), stream.index_select(0, rows)
        x, stream = ops.add_norm(ops.linear(x, self.attn.Wo), self.mlp_norm, stream, rate)
        x = ops.dropout(ops.linear_gelu(x, self.mlp.Wi, gated=True), config.mlp_dropout * self.training)
        return ops.linear(x, self.mlp.Wo), stream


class ModernBert(Encoder):
    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.model = Tree(
            embeddings=Tree(tok_embeddings=Embedding(config.vocab_size, width), norm=_norm(config)),
            layers=nn.ModuleList(Layer(config, depth) for depth in range(config.num_hidden_layers)),
            final_norm=_norm(config),
        )
        bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.head = Tree(dense=Linear(width, width, bias=False), norm=_norm(config), bias=bias)

    @property
    def decoder(self) -> tuple[Tensor, Tensor]:
        return self.model.embeddings.tok_embeddings.weight, self.head.bias

    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        config, tables, last = self.config, self.model.embeddings, self.model.layers[-1]
        x = ops.norm(ops.embed(tokens.input_ids, tables.tok_embeddings), tables.norm)
        x = stream = ops.dropout(x, config.embedding_dropout * self.training)
        far, near = (self._rotation(tokens, theta) for theta in (config.global_rope_theta, config.local_rope_theta))
        for layer in self.model.layers:
            rows, rotation = tokens.read if layer is last else None, far if layer.window is None else near
            x, stream = self.through(layer, x, stream, rows, tokens.all_layout, rotation, ops)
        return ops.norm(x, self.model.final_norm, stream)

    def transform(self, hidden: Tensor, ops: Ops) -> Tensor:
        return ops.norm(ops.linear_gelu(hidden, self.head.dense), self.head.norm)

    def draw_weights(self, generator: torch.Generator) -> None:
        config = self.config
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                joins_stream = name.endswith((".Wo", "head.dense"))
                deviation = config.initializer_range / (2 * config.num_hidden_layers) ** (0.5 * joins_stream)
                bound = deviation * config.initializer_cutoff_factor
                nn.init.trunc_normal_(module.weight, 0, deviation, -bound, bound, generator)

    def _rotation(self, tokens: Tokens, theta: float) -> Rotation:
        size, positions = self.config.hidden_size // self.config.num_attention_heads, tokens.position_ids
        frequencies = 1 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size)
        angles = positions[..., None].float() * frequencies
        return Rotation(angles.cos(), angles.sin())
