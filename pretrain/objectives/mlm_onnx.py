"""mlm.py for the ONNX Runtime engine: a plain, padded forward pass over `Bert`'s weights."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.data.sampling.padding import IGNORED
from pretrain.model.families.bert.model import Bert
from pretrain.objectives.objective import Traceable, Weighted

_AXES = {
    **{name: {0: "sequences", 1: "length"} for name in ("input_ids", "token_type_ids", "key_bias")},
    "position_ids": {0: "length"},
    **{name: {0: "targets"} for name in ("target_rows", "labels")},
    **{name: {0: "sequences"} for name in ("first_rows", "pair_labels")},
}


class PaddedMaskedLM(Traceable):
    axes = _AXES

    def __init__(self, model: Bert) -> None:
        super().__init__()
        self.model = model
        self.pairs = model.config.has_sentence_head and model.cls.seq_relationship.weight.requires_grad

    def forward(
        self,
        input_ids: Tensor,  # [sequences, length], as are the next two
        token_type_ids: Tensor,
        key_bias: Tensor,  # 0 at a token, and far below at padding
        position_ids: Tensor,  # [length]
        target_rows: Tensor,  # [targets], indices into sequences * length
        labels: Tensor,
        first_rows: Tensor,  # [sequences]
        pair_labels: Tensor,
        loss_weights: Tensor,  # [2]
    ) -> tuple[Tensor, Tensor]:
        model, config, tables = self.model, self.model.config, self.model.bert.embeddings
        width, heads = config.hidden_size, config.num_attention_heads
        x = tables.word_embeddings(input_ids)
        if config.type_vocab_size:
            x = x + tables.token_type_embeddings(token_type_ids)
        x = _dropout(tables.LayerNorm(x + tables.position_embeddings(position_ids)), config.hidden_dropout_prob)
        x = x.reshape(-1, config.embedding_width)  # two-dimensional products take their bias in the same call
        if config.embedding_width != width:
            x = model.bert.embeddings_project(x)
        split = (*input_ids.shape, heads, width // heads)
        for layer in model.bert.encoder.layer:
            own = layer.attention.self
            q, k, v = (linear(x).reshape(split) for linear in (own.query, own.key, own.value))
            scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) * (width // heads) ** -0.5
            probs = (scores + key_bias[:, None, None]).softmax(-1)
            context = _dropout(probs, config.attention_probs_dropout_prob) @ v.permute(0, 2, 1, 3)
            context = context.permute(0, 2, 1, 3).reshape(-1, width)
            x = _add_block(layer.attention.output, context, x, config.attention_output_dropout)
            x = _add_block(layer.output, F.gelu(layer.intermediate.dense(x)), x, config.hidden_dropout_prob)

        transform = model.cls.predictions.transform
        features = transform.LayerNorm(F.gelu(transform.dense(x.index_select(0, target_rows))))
        mlm = F.cross_entropy(F.linear(features, *model.decoder), labels, reduction="sum")
        nsp = torch.zeros((), device=x.device)
        if self.pairs:
            pooled = model.bert.pooler.dense(x.index_select(0, first_rows)).tanh()
            nsp = F.cross_entropy(model.cls.seq_relationship(pooled), pair_labels, reduction="sum")
        mlm, nsp = mlm * loss_weights[0], nsp * loss_weights[1]
        return mlm + nsp, torch.stack([mlm, nsp])

    def inputs(self, weighted: Weighted) -> dict[str, Tensor]:
        batch = weighted.batch
        lengths = np.diff(batch.offsets)
        real = np.arange(lengths.max()) < lengths[:, None]  # [sequences, length]
        rows = np.flatnonzero(real)  # each token's place among the padded ones
        ids, types = np.zeros((2, *real.shape), np.int64)
        ids[real], types[real] = batch.input_ids, batch.token_type_ids
        # A loss over no rows would end the process with a division by zero, so there is always one, if ignored.
        has_targets = len(batch.labels) > 0
        arrays = {
            "input_ids": ids,
            "token_type_ids": types,
            "key_bias": np.where(real, 0, -1e9).astype(np.float32),
            "position_ids": np.arange(real.shape[1]) + self.model.config.position_offset,
            "target_rows": rows[batch.targets if has_targets else [0]],
            "labels": batch.labels if has_targets else np.array([IGNORED]),
            "first_rows": rows[batch.offsets[:-1]],
            "pair_labels": batch.pair_labels if len(batch.pair_labels) else np.full(len(lengths), IGNORED),
            "loss_weights": np.array(weighted.weights, np.float32),
        }
        return {name: torch.tensor(array, device=self.model.decoder[0].device) for name, array in arrays.items()}


def _add_block(block: nn.Module, inner: Tensor, x: Tensor, rate: float) -> Tensor:
    out: Tensor = block.LayerNorm(x + _dropout(block.dense(inner), rate))  # type: ignore[operator]
    return out


def _dropout(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x
