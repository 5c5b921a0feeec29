"""What each kind of task puts around the encoder: its input layout, network, loss, predictions and saved folder.

A head knows the names of its labels but no labelled file, so it can also be made for a model that is already trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data import Tokenizer
from pretrain.data.arrays import Flags
from pretrain.errors import UserError
from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.io.huggingface import save_stock, save_tokenizer
from pretrain.model.networks import Tagger
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts, encode_texts
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.token_checks import check_texts, check_words
from pretrain.tasks.windows import listed_words, words_in_text
from pretrain.tasks.words import word_offsets


class Head:
    """The defaults are those of a classifier of texts, or of pairs of texts."""

    labels: Sequence[str]
    rate_at_128 = 3e-4  # the default learning rate of a model of that width

    def start(self, location: str, settings: TaskSettings, group: Group) -> Start:
        """Collective. The model to fine-tune."""
        return Start(location, settings, group)

    def encode(self, inputs: Sequence[Sequence[str]], setup: TextSetup) -> EncodedTexts:
        """The ids that the saved folder will give. It refuses text for which they would be others, or unknown."""
        check_texts(inputs, setup)
        return encode_texts(setup.tokenizer, setup.config, list(zip(*inputs, strict=True)), setup.max_length)

    def new_model(self, start: Start, seed: int) -> Any:
        """A copy of the encoder under a new output layer. It is called with `Inputs` and `Ops`."""
        return new_classifier(start.encoder(seed), self.labels, seed + 1)

    def initialize(self, model: Any, targets: NDArray[Any]) -> None:
        """Set first weights that depend on the training targets."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the rows of the model's outputs."""
        return F.cross_entropy(outputs, targets, reduction="sum")

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """Collective. Only a head whose task answers text by text has it."""
        raise NotImplementedError

    def save(self, model: Any, setup: TextSetup, folder: Path) -> None:
        """The model and its tokenizer, for the stock libraries."""
        save_tokenizer(self._tokenizer(setup), setup.config, folder, setup.max_length)
        self.write_model(model, setup, folder)

    def write_model(self, model: Any, setup: TextSetup, folder: Path) -> None:
        save_stock(model, folder)

    def _tokenizer(self, setup: TextSetup) -> Tokenizer:
        return setup.tokenizer


@dataclass
class ClassHead(Head):
    labels: Sequence[str]

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[examples, 2]: the likeliest class and its probability."""
        return run.outputs(texts, 2, _likeliest)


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

    def write_model(self, model: Classifier, setup: TextSetup, folder: Path) -> None:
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

    def write_model(self, model: Classifier, setup: TextSetup, folder: Path) -> None:
        model.problem_type = "multi_label_classification"
        save_stock(model, folder)


@dataclass
class TagHead(Head):
    """A word's first piece stands for it."""

    labels: Sequence[str]
    rate_at_128 = 5e-4

    def encode(self, inputs: Sequence[Sequence[str]], setup: TextSetup, in_parts: Flags | None = None) -> EncodedTexts:
        check_words(inputs, setup)
        if not len(texts := listed_words(setup.tokenizer, inputs, setup.max_length - 2, in_parts)):
            raise UserError(f"the tokenizer of {setup.location} drops every word, such as {inputs[0][0]!r}")
        return texts.for_model(setup.config)

    def encode_raw(self, texts: Sequence[str], setup: TextSetup) -> EncodedTexts:
        """Whole texts, as the saved tokenizer will be given them."""
        own = TextSetup(setup.location, setup.config, self._tokenizer(setup), setup.max_length)
        check_texts([[text] for text in texts], own)
        words = [word_offsets(text) for text in texts]
        if not len(encoded := words_in_text(own.tokenizer, texts, words, own.max_length - 2)):
            raise UserError(f"the tokenizer of {setup.location} drops every word, such as those of {texts[0]!r:.40}")
        return encoded.for_model(own.config)

    def new_model(self, start: Start, seed: int) -> Tagger:
        return Tagger(start.encoder(seed), len(self.labels), seed + 1)

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[words, 2]: the likeliest tag and its probability, which is 0 for a word that has no token of its own."""
        return run.outputs(texts, 2, _likeliest)

    def write_model(self, model: Tagger, setup: TextSetup, folder: Path) -> None:
        model.write(
            folder, id2label=dict(enumerate(self.labels)), label2id={tag: n for n, tag in enumerate(self.labels)}
        )

    def _tokenizer(self, setup: TextSetup) -> Tokenizer:
        return setup.tokenizer.for_words


def _likeliest(logits: Tensor) -> Tensor:
    return torch.stack([logits.argmax(1), logits.softmax(1).amax(1)], 1)
