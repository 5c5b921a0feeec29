"""The student: its first weights, its loss, and how well it agrees with its teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.errors import UserError
from pretrain.model import build_model
from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.networks import Embedder, Tagger
from pretrain.model.transfer.resize import name_before
from pretrain.tasks.trained import Trained

_TEMPERATURE = 2.0


def shallower(teacher: Trained, depths: Sequence[int]) -> Trained:
    """A copy with only these layers."""
    old, student = teacher.network, nn.Module()
    assert isinstance(old, Classifier | Tagger | Embedder)
    encoder = build_model(old.config.with_layers(depths))
    if isinstance(old, Embedder):
        student = Embedder(encoder, old.pooling)
        student.dense.requires_grad_(False)  # their weights are saved as they came
    elif isinstance(old, Tagger):
        student = Tagger(encoder, old.out.out_features, 0, old.task)
    else:
        student = new_classifier(encoder, old.labels)
        student.problem_type, student.head_entries = old.problem_type, old.head_entries
    weights, own = old.state_dict(), student.state_dict()
    kept = {name: weights.get(name_before(name, depths)) for name in own}
    if any(each is None or each.shape != own[name].shape for name, each in kept.items()):
        raise UserError(f"the layers of a {old.config.title} model differ from each other, so none can be left out")
    student.load_state_dict(kept)
    setup = replace(teacher.setup, config=teacher.setup.config.with_layers(depths))
    return replace(teacher, setup=setup, network=student.eval())


@dataclass(frozen=True)
class Imitation:
    """Each function takes the student's outputs and the teacher's, [rows, width]."""

    loss: Callable[[Tensor, Tensor], Tensor]  # summed over the rows
    agreement: Callable[[Tensor, Tensor], Tensor]
    agreement_by: str


def imitation(task: str, answers: Tensor) -> Imitation:
    """`answers` are the teacher's. A distance is measured in their own scale, so that one rate suits any model."""
    if task in ("classes", "tags"):
        return Imitation(_divergence, lambda a, b: (a.argmax(1) == b.argmax(1)).float().mean(), "same label")
    if task == "labels":
        return Imitation(_of_labels, lambda a, b: ((a > 0) == (b > 0)).all(1).float().mean(), "same labels")
    scale = float(answers.var(correction=0) if task == "score" else answers.norm(dim=1).square().mean()) or 1.0

    def distance(student: Tensor, teacher: Tensor) -> Tensor:
        return F.mse_loss(student, teacher, reduction="sum") / scale

    if task == "score":
        return Imitation(distance, lambda a, b: torch.corrcoef(torch.cat([a, b], 1).T)[0, 1], "correlation")
    return Imitation(distance, lambda a, b: torch.cosine_similarity(a, b).mean(), "cosine")


def _divergence(student: Tensor, teacher: Tensor) -> Tensor:
    ours, theirs = ((each / _TEMPERATURE).log_softmax(1) for each in (student, teacher))
    return F.kl_div(ours, theirs, reduction="sum", log_target=True) * _TEMPERATURE**2


def _of_labels(student: Tensor, teacher: Tensor) -> Tensor:
    """Each label is a choice between two classes."""
    return _divergence(*(F.pad(each.reshape(-1, 1), (1, 0)) for each in (student, teacher)))
