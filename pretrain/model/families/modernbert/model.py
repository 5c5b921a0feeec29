"""ModernBERT on unpadded tokens: pre-norm, rotary positions, a gated GELU, and local and global attention in turn.

Parameters have the names and shapes of `transformers.ModernBertForMaskedLM`, but for the decoder's bias.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.classifier import Classifier
from pretrain.model.encoder import WORD_HEAD, Embedding, Encoder, Linear, Tree
from pretrain.model.families.modernbert.config import ModernBertConfig
from pretrain.model.inputs import Layout, Tokens
from pretrain.model.ops.reference import Ops, Rotation

_LONGEST = 65_536  # the limit of --max-seq-length


def _norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=False)


def _rotations(config: ModernBertConfig) -> Tensor:
    """The angles are in fp32, as in `transformers`. NumPy takes their cosines and sines, because torch's first
    parallel call of those can run a less exact MKL kernel (pytorch#188792), and then no two runs would be alike."""
    size = config.hidden_size // config.num_attention_heads
    exponents = torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size
    positions = np.arange(min(config.max_position_embeddings, _LONGEST), dtype=np.float32)[:, None]
    thetas = config.global_rope_theta, config.local_rope_theta
    angles = np.stack([positions * (1 / theta**exponents).numpy() for theta in thetas]).astype(np.float64)
    return torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32))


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
        """x has yet to be added to the residual stream, which the next norm's kernel does. Both are [tokens, width].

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
    rotations: Tensor  # [global and local, cos and sin, positions, half a head]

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
        self.heads = {"head.": WORD_HEAD}
        self.register_buffer("rotations", _rotations(config).to(bias.device), persistent=False)

    @property
    def decoder(self) -> tuple[Tensor, Tensor]:
        return self.model.embeddings.tok_embeddings.weight, self.head.bias

    def forward(self, tokens: Tokens, ops: Ops) -> Tensor:
        config, tables, last = self.config, self.model.embeddings, self.model.layers[-1]
        x = ops.norm(ops.embed(tokens.input_ids, tables.tok_embeddings), tables.norm)
        x = stream = ops.dropout(x, config.embedding_dropout * self.training)
        far, near = (Rotation(*(F.embedding(tokens.position_ids, each) for each in both)) for both in self.rotations)
        for layer in self.model.layers:
            rows, rotation = tokens.read if layer is last else None, far if layer.window is None else near
            x, stream = self.through(layer, x, stream, rows, tokens.all_layout, rotation, ops)
        return ops.norm(x, self.model.final_norm, stream)

    def transform(self, hidden: Tensor, ops: Ops) -> Tensor:
        return ops.norm(ops.linear_gelu(hidden, self.head.dense), self.head.norm)

    def init_weights(self, generator: torch.Generator) -> None:
        config = self.config
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                joins_stream = name.endswith((".Wo", "head.dense"))
                deviation = config.initializer_range / (2 * config.num_hidden_layers) ** (0.5 * joins_stream)
                bound = deviation * config.initializer_cutoff_factor
                nn.init.trunc_normal_(module.weight, 0, deviation, -bound, bound, generator)

    def set_rope_theta(self, global_theta: float | None, local_theta: float | None) -> None:
        self.config = self.config.with_rope_theta(global_theta, local_theta)
        self.rotations.copy_(_rotations(self.config))  # in place, since CUDA graphs read it where it is


class ModernBertClassifier(Classifier):
    def __init__(self, encoder: ModernBert, labels: Sequence[str], generator: torch.Generator) -> None:
        super().__init__(encoder, labels)
        self._dropout = encoder.config.classifier_dropout
        self.pools_by_mean = encoder.config.classifier_pooling == "mean"
        self.stock_prefixes = {"out": "classifier."}
        del encoder.head.bias
        self.out = self._new_linear(len(labels), generator)

    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        features = ops.dropout(self.encoder.transform(pooled, ops), self._dropout * self.training)
        return ops.linear(features, self.out).float()
