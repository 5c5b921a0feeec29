"""The pretrained model that fine-tunes start from. It is read once, since a live run may delete its checkpoint."""

import logging
from dataclasses import asdict
from functools import cached_property
from typing import Literal

import torch
import xxhash

from pretrain.errors import UserError
from pretrain.model import Encoder, build_model
from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io import pretrained
from pretrain.model.io.huggingface import count_labels, load_classifier, load_stock
from pretrain.model.io.sentence_transformers import read_sentence_files, tokenizer_length
from pretrain.model.pooling import Pooling, read_pooling
from pretrain.model.size import require_room
from pretrain.parallel import Group
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.text_setup import AnswerLimits, TextSetup

log = logging.getLogger(__name__)

_Ranking = Literal["vectors", "pairs"] | None


class Start(TextSetup):
    """Collective. Only rank 0 holds the weights."""

    def __init__(
        self, location: str, settings: TaskSettings, group: Group, ranks_by: _Ranking = None, usual_length: int = 512
    ) -> None:
        """To rank by vectors, an embedder's pooling, prompts and length apply. A cross-encoder always reads pairs."""
        config = pretrained.open_config(location, group).with_dropout(settings.dropout)
        trains_on_cpu = settings.epochs and (settings.device == "cpu" or not torch.cuda.is_available())
        require_room(config, group, copies=4 if trains_on_cpu else 1, more_on_root=1)  # with gradients and two moments
        has_score = bool(ranks_by) and group.on_root(
            lambda: _has_score(location, bool(config.sentence_files), ranks_by, settings)
        )
        is_cross_encoder = has_score or ranks_by == "pairs"

        def pooling() -> Pooling:
            if has_score and not (files := read_sentence_files(location, cross_encoder=True)):
                return Pooling(max_length=tokenizer_length(location))
            own = read_pooling(files if has_score else config.sentence_files, location)
            own = own if has_score else own.with_prompts(settings.query_prompt, settings.passage_prompt)
            return own.within(settings.max_seq_length or config.max_length)

        own = Pooling(**group.on_root(lambda: asdict(pooling()))) if has_score or ranks_by == "vectors" else Pooling()
        usual = min(own.max_length or usual_length, config.max_length)
        length = pretrained.check_length(config, settings.max_seq_length or usual)
        name, tokenizer = pretrained.open_tokenizer(config, location, settings, group)
        for_inputs = pretrained.with_its_token_types(config, name, group) if has_score else config
        super().__init__(location, for_inputs, tokenizer, length, own, is_cross_encoder)
        self.output_layer: dict[str, torch.Tensor] = {}  # of a head that goes on from the model's own
        self.cross_encoder: Classifier | None = None  # if the model is one already
        self.missing: list[str] = []  # weights of heads, by name
        model: Encoder | Classifier
        if has_score:
            model = self.cross_encoder = group.build(
                lambda: new_classifier(build_model(config), [""]) if group.rank else load_classifier(config, location)
            )
        else:
            model = encoder = build_model(config)
            self.missing = group.on_root(lambda: load_stock(encoder, location))
        weights = {} if group.rank else model.state_dict()
        self._weights = {name: tensor for name, tensor in weights.items() if name not in self.missing}

    def encoder(self, seed: int) -> Encoder:
        """A copy to train. `seed` decides the weights that the saved model lacks."""
        model = build_model(self.config)
        if self._weights and self.missing:
            init_as_published(model, seed)
        model.load_state_dict(self._weights, strict=False)
        return model

    @cached_property
    def fingerprint(self) -> str:
        """On rank 0, a hash of the model's content, wherever it was read from."""
        content = xxhash.xxh3_128(
            f"{self.config.model_dump_json()} {self.tokenizer.fingerprint} {self.max_length}".encode()
        )
        if self.pooling != Pooling():
            content.update(repr(self.pooling).encode())
        if self.answer_limits != AnswerLimits():
            content.update(repr(self.answer_limits).encode())
        for name, tensor in (self._weights | self.output_layer).items():
            content.update(name.encode())
            content.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return content.hexdigest()


def _has_score(location: str, has_pooling: bool, ranks_by: _Ranking, settings: TaskSettings) -> bool:
    """Whether the model gives one score to a pair of texts. Such a model has no useful vectors."""
    labels = 0 if has_pooling else count_labels(location)
    if ranks_by == "pairs":
        if labels != 1 and not settings.epochs:
            raise UserError(f"{location} is not a cross-encoder yet: to make it one, give --train and drop --epochs 0")
        return labels == 1
    if labels == 1 and settings.epochs:
        raise UserError(
            f"{location} is a cross-encoder, which scores a query and a passage together, and --task search trains "
            "models that embed each text alone: pass --task rerank, or start from an encoder or an embedder"
        )
    if labels > 1 and not settings.epochs:
        raise UserError(
            f"{location} is a classifier with {labels} labels, so it gives neither a text's vector nor one score for a "
            "query and a passage: to make an embedder of its encoder, give --train and leave out --epochs 0"
        )
    if labels > 1:
        log.info("The classifier of %s is dropped, and its encoder is trained to embed texts", location)
    return labels == 1
