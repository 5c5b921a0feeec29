"""Moving a trained model to another tokenizer."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data import Tokenizer, TrainingData
from pretrain.data.tokenize.extend import Pieces
from pretrain.model import Encoder, Inputs, ModelConfig, choose_ops
from pretrain.model.init.cooccurrence import Cooccurrence
from pretrain.model.init.weight_init import unigram_log_probabilities
from pretrain.model.transfer.tables import Tensors, axes_of, with_words

log = logging.getLogger(__name__)

_ROLES = ("pad_id", "unk_id", "cls_id", "sep_id", "mask_id")
_MOST_TOKENS, _DIMENSIONS = 1 << 22, 256  # these bound the time that counting takes
_RIDGE = 0.05
_GAIN = 1.4  # a regression's guesses lie nearer to the mean than real vectors do
_OF_PIECES = 0.3
_CALIBRATION_TOKENS, _CALIBRATION_ROUNDS = 4096, 4


def move_to_tokenizer(
    tensors: Tensors, config: ModelConfig, old: Tokenizer, data: TrainingData, sample_length: int, seed: int
) -> Tensors:
    """Shared tokens keep their vectors. The others get a blend of their pieces' and a guess from their contexts."""
    pieces = old_pieces(old, data.tokenizer)
    shared = torch.tensor([len(pieces.get(word, ())) == 1 for word in range(data.tokenizer.vocab_size)])
    log.info(
        "%s of the new tokenizer's %s tokens, which make up %.0f%% of the text, keep their vectors",
        *(f"{shared.sum():,}", f"{len(shared):,}", 100 * data.token_counts[shared.numpy()].sum() / data.tokens),
    )
    result = dict(with_words(tensors, config, pieces))
    if shared.all():
        return result
    ids, positions = data.text(max(1, _MOST_TOKENS // sample_length))
    counts = torch.from_numpy(ids).bincount(minlength=len(shared)).float()
    counts[list(data.tokenizer.special_ids)] = 0
    contexts = Cooccurrence(ids, positions, len(shared)).word_vectors(_DIMENSIONS, torch.Generator().manual_seed(seed))
    for name, axis in axes_of(config, "vocab_size").items():
        if name in result and result[name].ndim == 2:
            table = result[name].movedim(axis, 0)[: len(shared)]
            table.copy_(_guessed(table, shared, contexts, counts))
    return result


def _guessed(table: Tensor, shared: Tensor, contexts: Tensor, counts: Tensor) -> Tensor:
    """A ridge regression learns, on the shared tokens, how a token's vector follows from its neighbours in the text.

    `table` holds the means of pieces. A rare token stays near its own, and so do all if few tokens are shared.
    """
    weights = (shared * counts / (counts + 50))[:, None]
    if (examples := float(weights.sum())) == 0:
        return table
    weights /= examples
    features = torch.cat([contexts, counts[:, None].log1p()], 1)
    features -= (weights * features).sum(0)
    mean, ridge = (weights * table).sum(0), (_RIDGE + 128 / examples) * torch.eye(features.shape[1])
    slopes = torch.linalg.solve(features.T @ (weights * features) + ridge, features.T @ (weights * (table - mean)))
    guess: Tensor = mean + _GAIN * features @ slopes + _OF_PIECES * (table - mean)
    trust = ~shared * counts / (counts + 3) * examples / (examples + 128)
    return table + trust[:, None] * (guess - table)


def calibrate_output_bias(model: Encoder, data: TrainingData, sample_length: int) -> None:
    """Shift the bias until the model, on average, predicts each token as often as the text has it."""
    cpu = torch.device("cpu")
    (batch,) = data.batches(0, -(-_CALIBRATION_TOKENS // sample_length), 0, 1, 1)
    if not len(batch.labels):
        return
    inputs, ops = Inputs.of(batch, cpu), choose_ops(model.config, cpu, torch.float32)
    logits = next(model.word_logits(model.eval()(inputs, ops), inputs, ops))
    wanted = torch.from_numpy(unigram_log_probabilities(data.token_counts, model.config.vocab_size)).float()
    shift = torch.zeros_like(wanted)
    for _ in range(_CALIBRATION_ROUNDS):
        shift += wanted - F.log_softmax(logits + shift, 1).logsumexp(0).log_softmax(0)
    model.train().decoder[1].add_(shift)


def old_pieces(old: Tokenizer, new: Tokenizer) -> Pieces:
    """For each new token, the old ones that spell the same text. The two may be of different kinds."""
    known = {text: id for id, text in reversed(_spellings(old).items())}
    by_name = {old.token(id): id for id in range(old.vocab_size)}
    spellings, anything = _spellings(new), old.ordinary_ids[:: max(1, old.vocab_size // 256)].tolist()
    pieces = {}
    for id, encoded in zip(spellings, old.encode(list(spellings.values())), strict=True):
        text, usual = spellings[id], [each for each in encoded.tolist() if each != old.unk_id]
        if "\ufffd" in text and new.token(id) in by_name:  # some of a character's bytes
            pieces[id] = [by_name[new.token(id)]]
        elif text in known:
            pieces[id] = [known[text]]
        else:  # a tokenizer takes the end of a word for a word, so only whole words and beginnings are left to it
            pieces[id] = (usual if text.startswith(" ") else _longest_first(text, known) or usual) or anything
    roles = {getattr(new, role): getattr(old, role) for role in _ROLES}
    for id in new.special_ids:
        partner = roles[id] if id in roles else by_name.get(new.token(id))
        pieces[id] = anything if partner is None else [partner]
    return pieces


def _spellings(tokenizer: Tokenizer) -> dict[int, str]:
    """What each ordinary token adds to a text when it follows another: " word" or "ending"."""
    first = tokenizer.mask_id
    before = len(tokenizer.decode([first]))
    return {id: tokenizer.decode([first, id])[before:] for id in tokenizer.ordinary_ids.tolist()}


def _longest_first(text: str, known: dict[str, int]) -> list[int]:
    """Empty if some of the text cannot be spelled."""
    pieces = []
    while text:
        if not (length := next((n for n in range(len(text), 0, -1) if text[:n] in known), 0)):
            return []
        pieces.append(known[text[:length]])
        text = text[length:]
    return pieces
