"""Distillation: masked words whose targets are partly a frozen model's predictions, and a regression from the
student's last hidden states onto that model's, at every token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.data import Batch
from pretrain.data.sampling.masking import Drawn
from pretrain.errors import UserError
from pretrain.model import Encoder, Inputs, Ops
from pretrain.model.encoder import Linear
from pretrain.model.flops import necessary_flops
from pretrain.model.ops.reference import Loss
from pretrain.objectives.mlm import MaskedLM
from pretrain.objectives.objective import Traceable
from pretrain.objectives.vocabulary import Decoder, LogitsOf, parts, soft_word_loss
from pretrain.trainer.precision import Precision
from pretrain.units import counted


@dataclass(frozen=True)
class Teacher:
    name: str
    model: Encoder  # frozen, and without dropout
    ops: Ops
    words: int  # of the tokenizer. Either model may have spare rows beyond them
    weight: float  # its share of the loss on words; 0 if it has no head for them
    hidden_weight: float

    @torch.no_grad()
    def read(self, inputs: Inputs) -> Tensor:
        """Its last hidden states. A teacher without a word head may not know [MASK], so it gets unmasked text."""
        if self.model.config.segments == 1:
            inputs = replace(inputs, token_type_ids=torch.zeros_like(inputs.token_type_ids))
        if not self.weight:
            inputs = replace(inputs, input_ids=inputs.input_ids.index_copy(0, inputs.targets, inputs.labels.clamp(0)))
        hidden: Tensor = self.model(inputs, self.ops)
        return hidden

    @torch.no_grad()
    def predict(self, hidden: Tensor, inputs: Inputs) -> LogitsOf:
        model, ops, at_targets = self.model, self.ops, hidden.index_select(0, inputs.target_rows)
        if not model.config.on_fast_path:
            return lambda part: model.logits(at_targets[part], ops)[:, : self.words]
        features, decoder = model.transform(at_targets, ops), Decoder(*model.decoder, ops)
        return lambda part: decoder(features[part])[:, : self.words]


class Distillation(MaskedLM):
    loss_names = (*MaskedLM.loss_names, "teacher_loss", "hidden_loss")

    def __init__(self, model: Encoder, ops: Ops, precision: Precision, pairs: bool, teacher: Teacher) -> None:
        super().__init__(model, ops, precision, pairs)
        self.teacher = teacher
        self.others.append((teacher.model, teacher.ops))
        if teacher.hidden_weight:
            # It starts at zero, so that an untrained projection sends no gradient into a trained student.
            self.projection = Linear(model.config.hidden_size, teacher.model.config.hidden_size).to(self.device)
            nn.init.zeros_(self.projection.weight)
            model.attach("projection", self.projection)

    def corrupt(self, drawn: Drawn) -> Batch:
        """The noise is there only to tell tokens from padding."""
        return replace(batch := super().corrupt(drawn), noise=np.zeros(batch.tokens, np.int64))

    def counts(self, batch: Batch) -> Sequence[int]:
        return *super().counts(batch), len(batch.labels), batch.tokens

    def losses(self, inputs: Inputs, scales: Sequence[float] | Tensor) -> Sequence[Loss | None]:
        model, ops, teacher = self.model, self.ops, self.teacher
        if teacher.hidden_weight:
            inputs = inputs.at_every_token()
        theirs = teacher.read(inputs)  # first, so that its activations are freed before the student runs
        hidden, words, divergence, distance = model(inputs, ops), None, None, None
        if len(inputs.labels) and teacher.weight:
            at_targets, predictions = hidden.index_select(0, inputs.target_rows), teacher.predict(theirs, inputs)
            words, divergence = soft_word_loss(
                model, at_targets, inputs.labels, predictions, teacher.weight, ops, scales[0]
            )
        elif len(inputs.labels):
            words = model.word_loss(hidden, inputs, ops, scales[0])
        if teacher.hidden_weight:
            errors = ops.linear(hidden, self.projection).float() - F.layer_norm(theirs.float(), theirs.shape[1:])
            total = (errors.square().mean(1) * (inputs.noise >= 0)).sum()
            distance = Loss.of(total, teacher.hidden_weight * scales[3])
        return words, self.pair_loss(hidden, inputs, scales[1]), divergence, distance

    def evaluation_sums(self, inputs: Inputs) -> dict[str, tuple[float, int]]:
        """The teacher's own loss shows how much is left to learn from it."""
        sums, teacher, labels, total = super().evaluation_sums(inputs), self.teacher, inputs.labels, 0.0
        if not teacher.weight:
            return sums
        if len(labels):
            predictions = teacher.predict(teacher.read(inputs), inputs)
            for part in parts(len(labels), teacher.words, teacher.ops):
                total += F.cross_entropy(predictions(part), labels[part], reduction="sum").item()
        return sums | {"teacher_mlm_loss": (total, len(labels))}

    def charts(self) -> dict[str, str]:
        return super().charts() | ({"teacher_mlm_loss": "The teacher's held-out loss"} if self.teacher.weight else {})

    def describe(self) -> str:
        config, teacher = self.teacher.model.config, self.teacher
        path = "" if config.on_fast_path else ", through its stock module"
        shape = f"{counted(config.num_hidden_layers, 'layer')} x {config.hidden_size}"
        targets = [f"{teacher.weight:.0%} of the loss on words"] * bool(teacher.weight)
        targets += ["its hidden states"] * bool(teacher.hidden_weight)
        return f"the teacher {teacher.name}: {shape}{path}, for {' and '.join(targets)}"

    def flops(self, batch: Batch) -> float:
        teacher, student = self.teacher, self.model.config
        is_all_read, alone = bool(teacher.hidden_weight), replace(batch, pair_labels=batch.pair_labels[:0])
        if not teacher.weight:
            alone = replace(alone, targets=batch.targets[:0], labels=batch.labels[:0])
        projection = 6 * batch.tokens * student.hidden_size * teacher.model.config.hidden_size * is_all_read
        forward = necessary_flops(teacher.model.config, alone, is_all_read) / 3
        return necessary_flops(student, batch, is_all_read) + projection + forward

    def traceable(self) -> Traceable:
        raise UserError("--engine onnxruntime cannot run a --teacher: use --engine torch")
