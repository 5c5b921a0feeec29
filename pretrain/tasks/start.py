"""The pretrained model that fine-tunes start from. It is read once, since a live run may delete its checkpoint."""

from dataclasses import asdict
from functools import cached_property

import torch
import xxhash

from pretrain.model import Encoder, build_model
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io import pretrained
from pretrain.model.io.huggingface import load_stock
from pretrain.model.size import require_room
from pretrain.parallel import Group
from pretrain.tasks.pooling import Pooling, read_pooling
from pretrain.tasks.settings import TaskSettings


class Start:
    """Collective. Only rank 0 holds the weights."""

    def __init__(self, location: str, settings: TaskSettings, group: Group, embeds_texts: bool = False) -> None:
        self.location = location
        self.config = config = pretrained.open_config(location, group).with_dropout(settings.dropout)
        trains_on_cpu = settings.epochs and (settings.device == "cpu" or not torch.cuda.is_available())
        require_room(config, group, copies=4 if trains_on_cpu else 1, more_on_root=1)  # with gradients and two moments
        self.pooling = Pooling()
        if embeds_texts and group.on_root(lambda: bool(config.sentence_files)):
            self.pooling = Pooling(**group.on_root(lambda: asdict(read_pooling(location))))
        usual = min(self.pooling.max_length or 512, config.max_length)
        self.max_length = pretrained.check_length(config, settings.max_seq_length or usual)
        _, self.tokenizer = pretrained.open_tokenizer(config, location, settings, group)
        model = build_model(config)
        self.missing = group.on_root(lambda: load_stock(model, location))  # weights of heads, by name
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
        for name, tensor in self._weights.items():
            content.update(name.encode())
            content.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return content.hexdigest()
