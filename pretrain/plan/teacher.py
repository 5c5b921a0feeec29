"""The model that --teacher names."""

from collections.abc import Sequence
from functools import partial

import torch
import xxhash

from pretrain.config.data import CorpusSettings
from pretrain.config.saved_model import SavedModelSettings
from pretrain.config.settings import ROTARY, ComputeSettings, ObjectiveSettings, Settings
from pretrain.data import Tokenizer
from pretrain.data.cache import cache_folder
from pretrain.data.tokenize.choose import find_tokenizer
from pretrain.errors import UserError
from pretrain.model import Encoder, choose_ops
from pretrain.model.classifier import Classifier
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io import pretrained
from pretrain.objectives.teacher import Teacher
from pretrain.parallel import Group
from pretrain.store.locate import find_source
from pretrain.tasks.answering import Answering
from pretrain.tasks.encoding import encode_texts
from pretrain.tasks.runner import Runner
from pretrain.tasks.trained import open_trained
from pretrain.ticker import Ticker
from pretrain.trainer.precision import DTYPES

_PAIRS_AT_ONCE = 4096


class SavedTeacher:
    """All of it is collective. It is opened before the data is read, so that a mistake costs no tokenizing."""

    def __init__(self, name: str, phases: Sequence[Settings], group: Group) -> None:
        self._name, self._group = name, group
        try:
            self.location = group.on_root(lambda: find_source(name, only_finished=True).location)
            config = pretrained.open_config(self.location, group)
            cache = cache_folder(phases[0].cache_dir, group)
            self._tokenizer = find_tokenizer([], CorpusSettings(tokenizer=self.location), cache, group)
            pretrained.check_vocabulary(config, self._tokenizer)
            pretrained.check_length(config, max(each.max_seq_length for each in phases))
        except UserError as error:
            raise UserError(f"--teacher: {str(error).removeprefix('--tokenizer ')}") from None
        self._model, absent = pretrained.open_model(config, self.location, group)
        self.predicts_words = WORD_HEAD not in absent
        self.fingerprint = group.on_root(lambda: _fingerprint(self._model, absent))

    def check_flags(self, has_weight: bool, hidden_weight: float | None) -> None:
        if not self.predicts_words and (has_weight or hidden_weight == 0):
            raise UserError(
                f"--teacher {self._name} has no masked-word head, so it can teach only its hidden states: "
                "give it no --teacher-weight, and a --teacher-hidden-weight above 0"
            )

    def check_words(self, ours: Tokenizer) -> None:
        """`ours` is the student's tokenizer."""
        theirs, name = self._tokenizer, self._name
        if theirs.vocabulary() == ours.vocabulary():
            return
        difference = f"it has {theirs.vocab_size:,} tokens, and this run {ours.vocab_size:,}"
        for id in range(ours.vocab_size if ours.vocab_size == theirs.vocab_size else 0):
            if theirs.token(id) != ours.token(id):
                difference = f"token {id} is {theirs.token(id)!r} there, and {ours.token(id)!r} here"
                break
        raise UserError(
            f"--teacher {name} has another vocabulary ({difference}), so its predictions would stand for other words. "
            f"Give --tokenizer {name} to a new model or to `prepare`; with --init-from, add --new-tokenizer too"
        )

    def on_device(self, settings: ObjectiveSettings, compute: ComputeSettings, device: torch.device) -> Teacher:
        model, dtype = self._model.requires_grad_(False).eval().to(device), DTYPES[compute.wide_precision]
        self._group.broadcast_weights(list(model.state_dict().values()))
        ops = choose_ops(model.config.with_dropout(0.0), device, dtype, self._group, compile=compute.compile)
        weights = settings.teacher_weight * self.predicts_words, settings.teacher_hidden_weight or 0.0
        return Teacher(self._name, model, ops, self._tokenizer.vocab_size, *weights)


class SavedCrossEncoder:
    """The teacher of an embedder. It reads text, so it may have any tokenizer. All of it is collective."""

    def __init__(self, name: str, settings: Settings, group: Group) -> None:
        self._group = group
        try:
            location = group.on_root(lambda: find_source(name, only_finished=True).location)
            self._model = open_trained(location, SavedModelSettings(cache_dir=settings.cache_dir), group)
        except UserError as error:
            raise UserError(f"--teacher: {error}") from None
        network = self._model.network
        if not (isinstance(network, Classifier) and len(network.labels) == 1):
            raise UserError(
                f"--objective contrastive learns from a cross-encoder, and --teacher {name} does not give one score "
                "to a query and a passage: to learn its masked words, pass --objective mlm"
            )
        self.fingerprint = group.on_root(lambda: _fingerprint(network.encoder, ()))

    def logits(self, device: torch.device, pairs: Sequence[tuple[str, str]]) -> torch.Tensor:
        setup, answering = self._model.setup, Answering(self._model, device, None, None, self._group, together=True)
        ticker, found = Ticker("Teacher: pair", -(-len(pairs) // self._group.size)), []
        for first in range(0, len(pairs), _PAIRS_AT_ONCE):
            queries, passages = zip(*pairs[first : first + _PAIRS_AT_ONCE], strict=True)
            columns = [setup.pooling.default_prompt + query for query in queries], passages
            texts = encode_texts(setup.tokenizer, setup.config, columns, setup.max_length)
            found.append(
                answering.attempt(partial(Runner.outputs, texts=texts, width=1, reduce=torch.clone, ticker=ticker))
            )
        self._model.network.cpu()
        return torch.cat(found)


def _fingerprint(model: Encoder, absent_heads: Sequence[str]) -> str:
    """Of its weights and its attention. Its dropout, and whatever else cannot change a prediction, may differ."""
    config = model.config
    attention = [config.model_type, config.num_attention_heads, config.position_offset]
    attention += [getattr(config, name, None) for name in ROTARY]
    content = xxhash.xxh3_128(repr([*attention, *map(config.window, range(config.num_hidden_layers))]).encode())
    unset = tuple(prefix for prefix, head in model.heads.items() if head in absent_heads)
    for name, tensor in sorted(model.state_dict().items()):
        if not name.startswith(unset):
            content.update(name.encode())
            content.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()
