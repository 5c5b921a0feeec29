"""Any saved model's loss on masked words of any text."""

import logging
import math
from typing import Any

from pretrain.config.commands import EvaluateSettings
from pretrain.config.data import DataSettings
from pretrain.data import load_eval_set
from pretrain.data.inputs import list_files
from pretrain.errors import UserError
from pretrain.evaluate import saved
from pretrain.evaluate.held_out import score
from pretrain.evaluate.ticker import Ticker
from pretrain.model import Encoder, ModelConfig, shared_ops
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.trainer.masked_lm import MaskedLMEngine
from pretrain.trainer.precision import DTYPES

log = logging.getLogger(__name__)

_LENGTH = 128


def evaluate(source: saved.Source, settings: EvaluateSettings, group: Group) -> dict[str, Any]:
    """Collective. The masks depend on the text and the tokenizer alone, so models that share one can be compared."""
    device = take_device(settings.device, group)
    list_files(settings.data, group)  # a mistyped path does not wait for the model
    config = saved.open_config(source, group)
    length = _length(config, source, settings)
    if settings.objective == "mlm+nsp":
        saved.check_pairs(config)
    # The weights come before the text, since a live run may delete this checkpoint while that is tokenized.
    model, new = saved.open_model(config, source, group)
    if "masked-word head" in new:
        raise UserError(
            f"{source.location} has no masked-word head, so its score would be chance: "
            "train one with --init-from, or use finetune"
        )
    tokenizer, _ = saved.open_tokenizer(config, source, settings, group)
    shared = settings.model_dump(include=set(DataSettings.model_fields))
    shared.update(tokenizer=tokenizer, max_seq_length=length)
    _, eval_set = load_eval_set(DataSettings(**shared), group)

    _spread(model.to(device), group)
    engine = MaskedLMEngine(model, settings.precision, shared_ops(config, device, DTYPES[settings.precision], group))
    samples = min(eval_set.samples, settings.eval_samples or eval_set.samples)
    batch_size = max(1, (16_384 if device.type == "cuda" else 2048) // length)
    log.info("Scoring %s of %s samples of up to %d tokens", f"{samples:,}", f"{eval_set.samples:,}", length)
    ticker = Ticker("batch", math.ceil(samples / group.size / batch_size))
    scores = score(engine, eval_set, group, batch_size, limit=samples, progress=ticker.tick)
    assert scores is not None
    if not scores.targets:
        raise UserError("--data has no token to predict: the tokenizer knows none of its words")
    if not math.isfinite(scores.mlm_loss):
        raise UserError(f"the loss of {source.location} in {settings.precision} is not finite")

    figures = {"eval_mlm_loss": scores.mlm_loss, "eval_mlm_accuracy": scores.mlm_accuracy}
    if scores.nsp_accuracy is not None and not new:
        figures["eval_nsp_accuracy"] = scores.nsp_accuracy
    # Later digits depend on the order of the sums, and so on the number of ranks.
    result = source.describe() | {name: round(value, 6) for name, value in figures.items()}
    task = settings.model_dump(include={"objective", "mask_rate", "whole_word_masking", "precision"})
    return result | {"masked_tokens": scores.targets, "samples": samples, "max_seq_length": length} | task


def _length(config: ModelConfig, source: saved.Source, settings: EvaluateSettings) -> int:
    if settings.max_seq_length:
        return saved.check_length(config, settings.max_seq_length)
    run = source.record["settings"] if source.record else None
    # A model from nothing has never used the positions beyond its run's length.
    return min(_LENGTH, config.max_length, run["max_seq_length"] if run and not run["init_from"] else _LENGTH)


def _spread(model: Encoder, group: Group) -> None:
    transport = group.transport(model.decoder[0].device)
    for tensor in model.state_dict().values():
        transport.broadcast(tensor.view(-1))
