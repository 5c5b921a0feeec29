"""Loads an export in the library that it is meant for, and compares its outputs with our model's."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import offsets_of, ranges
from pretrain.data.tokenize.parity import check_probes
from pretrain.errors import UserError
from pretrain.model import Encoder, Inputs, Ops
from pretrain.model.classifier import Classifier
from pretrain.model.io.huggingface import input_names, open_stock, run_stock
from pretrain.model.io.onnx_export import output_names

Forward = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]  # padded inputs -> outputs, both by name

_TOLERANCE = 2e-4  # of an output's largest value


def check_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    import transformers

    stock = transformers.AutoTokenizer.from_pretrained(folder)
    check_probes(tokenizer, stock, "the export", "nothing was exported")


def check_stock(model: Encoder | Classifier, folder: Path) -> str:
    import transformers

    task = "SequenceClassification" if isinstance(model, Classifier) else "MaskedLM"
    stock, absent, _ = open_stock(f"AutoModelFor{task}", str(folder))
    if absent:
        raise UserError(f"stock transformers misses {min(absent)} in the export, so nothing was exported")

    def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(output_names(head=True), run_stock(stock, inputs), strict=True))

    return _compare(model, run, f"transformers {transformers.__version__}")


def check_onnx(model: Encoder | Classifier, path: Path, head: bool) -> str:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # left alone, it pins threads to cores outside a Slurm job
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = session.run(output_names(head), {name: tensor.numpy() for name, tensor in inputs.items()})
        return dict(zip(output_names(head), map(torch.from_numpy, outputs), strict=True))

    return _compare(model, run, f"ONNX Runtime {onnxruntime.__version__}")


@torch.no_grad()
def _compare(model: Encoder | Classifier, run: Forward, library: str) -> str:
    config, rng, worst = model.config, np.random.default_rng(0), 0.0
    for wanted in ([24] * 3 if config.sees_padding else [5, 24, 13], [150]):
        lengths = np.minimum(wanted, config.max_length)
        real = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])  # [sequences, length]
        # RoBERTa gives its padding token no position, wherever that stands.
        ids = rng.choice(np.delete(np.arange(config.vocab_size), config.pad_token_id), lengths.sum())
        types, none = rng.integers(config.segments, size=len(ids)), np.empty(0, np.int64)
        batch = Batch(ids, types, ranges(0, lengths), offsets_of(lengths), np.arange(len(ids)), none, none)
        padded = {
            name: torch.full(real.shape, filler).masked_scatter(real, torch.from_numpy(values))
            for name, values, filler in zip(
                input_names(config), (ids, np.ones_like(ids), types), (config.pad_token_id, 0, 0), strict=False
            )
        }
        theirs = run(padded)
        for name, ours in _outputs(model, Inputs.of(batch, torch.device("cpu")), "logits" in theirs).items():
            if not ours.isfinite().all():
                raise UserError("the model's outputs are not finite, so nothing was exported: try an earlier --step")
            gap = float((ours - (theirs[name][real] if theirs[name].ndim == 3 else theirs[name])).abs().max())
            if not gap <= _TOLERANCE * max(1.0, float(ours.abs().max())):
                raise UserError(f"in {library} the export's {name} is off by {gap:.2g}, so nothing was exported")
            worst = max(worst, gap)
    return (
        f"Loaded again in {library}: on two shapes of batch, its outputs differ from the model's by at most {worst:.2g}"
    )


def _outputs(model: Encoder | Classifier, inputs: Inputs, head: bool) -> dict[str, Tensor]:
    """Every token is a target, so every token's output is there."""
    ops = Ops()
    hidden = (model.encoder if isinstance(model, Classifier) else model)(inputs, ops)
    if not head:
        return {"last_hidden_state": hidden}
    if isinstance(model, Classifier):
        logits = model(inputs, ops)
    else:
        logits = torch.cat(list(model.word_logits(hidden, inputs, ops)))
    return {"logits": logits, "last_hidden_state": hidden}
