"""What each kind of task puts around the encoder: its input layout, network, loss, predictions and saved folder.

A head knows the names of its labels but no labelled file, so it can also be made for a model that is already trained.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.io.huggingface import save_stock, save_tokenizer, write_folder
from pretrain.tasks.encoding import EncodedTexts, encode_texts, windows
from pretrain.tasks.networks import Tagger
from pretrain.tasks.runner import Runner
from pretrain.tasks.start import Start
from pretrain.tasks.token_checks import check_texts, check_words


class Head(ABC):
    """The defaults are those of a classifier of texts, or of pairs of texts."""

    labels: Sequence[str]
    rate_at_128 = 3e-4  # the default learning rate of a model of that width
    embeds_texts = False  # so that a sentence-transformers model's pooling, prompts and length apply

    def encode(self, inputs: Sequence[Sequence[str]], start: Start) -> EncodedTexts:
        """The ids that the saved folder will give. It refuses text for which they would be others, or unknown."""
        check_texts(inputs, start)
        return encode_texts(start.tokenizer, start.config, list(zip(*inputs, strict=True)), start.max_length)

    def new_model(self, start: Start, seed: int) -> Any:
        """A copy of the encoder under a new output layer. It is called with `Inputs` and `Ops`."""
        return new_classifier(start.encoder(seed), self.labels, seed + 1)

    def initialize(self, model: Any, targets: NDArray[Any]) -> None:  # noqa: B027
        """Set first weights that depend on the training targets."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the rows of the model's outputs."""
        return F.cross_entropy(outputs, targets, reduction="sum")

    @abstractmethod
    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """Collective."""

    def save(self, model: Any, start: Start, folder: Path) -> None:
        """The model and its tokenizer, for the stock libraries."""
        save_tokenizer(self._tokenizer(start), start.config, folder, start.max_length)
        self._write_model(model, start, folder)

    def _tokenizer(self, start: Start) -> Tokenizer:
        return start.tokenizer

    def _write_model(self, model: Any, start: Start, folder: Path) -> None:
        save_stock(model, folder)


@dataclass
class ClassHead(Head):
    labels: Sequence[str]

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[examples, 2]: the likeliest class and its probability."""
        return run.outputs(texts, 2, lambda logits: torch.stack([logits.argmax(1), logits.softmax(1).amax(1)], 1))


@dataclass
class ScoreHead(Head):
    """The model learns standard scores, so that one learning rate suits any scale."""

    labels: Sequence[str]  # the score's name alone
    mean: float = 0.0
    deviation: float = 1.0

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs[:, 0], ((targets - self.mean) / self.deviation).float(), reduction="sum")

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[examples, 1]. The scale is applied in fp32, since 16 bits cannot hold a price or tell two years apart."""
        return run.outputs(texts, 1, lambda each: each * self.deviation + self.mean)

    def _write_model(self, model: Classifier, start: Start, folder: Path) -> None:
        """This moves the scale into the model's last layer."""
        model.out.weight.data.mul_(self.deviation)
        model.out.bias.data.mul_(self.deviation).add_(self.mean)
        save_stock(model, folder)


@dataclass
class LabelsHead(Head):
    labels: Sequence[str]
    rate_at_128 = 5e-4

    def initialize(self, model: Classifier, targets: NDArray[Any]) -> None:
        """Each label starts at its frequency. Most are rare, and a short job would spend its steps on learning that."""
        model.out.bias.data.copy_(torch.from_numpy((targets.sum(0) + 1) / (len(targets) + 2)).logit())

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="sum")

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[examples, labels]: probabilities."""
        return run.outputs(texts, len(self.labels), torch.sigmoid)

    def _write_model(self, model: Classifier, start: Start, folder: Path) -> None:
        model.problem_type = "multi_label_classification"
        save_stock(model, folder)


@dataclass
class TagHead(Head):
    """A word's first piece stands for it."""

    labels: Sequence[str]
    rate_at_128 = 5e-4

    def encode(self, inputs: Sequence[Sequence[str]], start: Start) -> EncodedTexts:
        check_words(inputs, start)
        if not len(texts := windows(start.tokenizer, inputs, start.max_length - 2)):
            raise UserError(f"the tokenizer of {start.location} drops every word, such as {inputs[0][0]!r}")
        return texts.for_model(start.config)

    def new_model(self, start: Start, seed: int) -> Tagger:
        return Tagger(start.encoder(seed), len(self.labels), seed + 1)

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[words]. One that the tokenizer drops gets the first tag, which is O where there is one."""
        return run.outputs(texts, 1, lambda logits: logits.argmax(1, keepdim=True))[:, 0].int()

    def _tokenizer(self, start: Start) -> Tokenizer:
        return start.tokenizer.for_words

    def _write_model(self, model: Tagger, start: Start, folder: Path) -> None:
        names = {"id2label": dict(enumerate(self.labels)), "label2id": {tag: n for n, tag in enumerate(self.labels)}}
        kind = start.config.stock_class("ForTokenClassification")
        write_folder(folder, start.config, model.stock_weights(), architectures=[kind], **names)
