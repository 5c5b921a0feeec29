"""The generator of replaced-token detection. It has ELECTRA's architecture whatever the model's family, so it
runs on the fused kernels."""

import logging
from pathlib import Path

import torch

from pretrain.errors import UserError
from pretrain.model import Encoder
from pretrain.model.encoder import ATTACHED
from pretrain.model.families.bert.config import ElectraConfig
from pretrain.model.families.bert.model import Bert
from pretrain.model.families.bert.weight_init import init_neighbours
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io.huggingface import read_attached
from pretrain.objectives.objective import Setup

log = logging.getLogger(__name__)

_HEAD = 64
_POSITIONS = "bert.embeddings.position_embeddings.weight"


def generator_config(model: Encoder, width: int | None) -> ElectraConfig:
    """As deep as the model and, without a `width`, as wide."""
    config, (words, narrow) = model.config, model.word_table.shape
    if words != config.vocab_size:
        raise UserError(f"--objective rtd needs a plain table of words, which this {config.title} model lacks")
    width = width or config.hidden_size
    return ElectraConfig(
        vocab_size=words,
        embedding_size=narrow,
        hidden_size=width,
        num_hidden_layers=config.num_hidden_layers,
        num_attention_heads=1 if width % _HEAD else width // _HEAD,
        intermediate_size=4 * width,
        max_position_embeddings=config.max_length,
        type_vocab_size=1,
        pad_token_id=config.pad_token_id,
    ).with_dropout(getattr(config, "hidden_dropout_prob", 0.0))


@torch.no_grad()
def start_generator(generator: Bert, model: Encoder, setup: Setup) -> bool:
    """Sets the first weights. Returns whether they are those of the generator that was saved with `model`."""
    start, table = setup.start, generator.word_table
    device, new = table.device, Bert(generator.config)
    init_as_published(new, setup.sampling.seed + 1)
    new.word_table.copy_(model.word_table)
    if start.weight_init != "bert" or setup.origin:
        _init_around_word_table(new, setup)
    weights, is_kept = new.state_dict(), False
    if setup.origin and Path(setup.origin).is_dir():
        saved = {
            name.removeprefix(f"{ATTACHED}generator."): tensor
            for name, tensor in read_attached(Path(setup.origin)).items()
        }
        if _POSITIONS in saved and saved[_POSITIONS].shape[1] == table.shape[1]:  # --max-positions repeats the rows
            saved[_POSITIONS] = saved[_POSITIONS][torch.arange(len(weights[_POSITIONS])) % len(saved[_POSITIONS])]
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (saved, weights)]
        if is_kept := shapes[0] == shapes[1] and not (start.new_tokenizer or start.resize):
            log.info("The generator of %s is continued too", start.init_from)
            weights = saved
        elif saved:
            log.info("The generator of %s has another shape or other words, so a new one starts", start.init_from)
    generator.load_state_dict({name: tensor.to(device) for name, tensor in weights.items()})
    return is_kept


def _init_around_word_table(generator: Bert, setup: Setup) -> None:
    """Initialises as --weight-init neighbours does, around a word table of any scale, which may be trained already."""
    config, table = generator.config, generator.word_table
    scale = float(table.square().mean().sqrt())
    channels = init_neighbours(generator, setup.data.token_counts, amplitude=2 * scale)
    if config.embedding_width > config.hidden_size:  # all of a word's channels reach the layers, and not only the first
        rest = generator.bert.embeddings_project.weight[channels:, channels:]
        rest.normal_(0, rest.shape[1] ** -0.5, generator=torch.Generator().manual_seed(setup.sampling.seed + 2))
    # Keeps the standard deviation of the first logits at 1 or less.
    generator.cls.predictions.transform.LayerNorm.weight.mul_(min(1, 1 / (scale * config.embedding_width**0.5)))
