"""Loads an export in the library that it is meant for, and compares its outputs with our model's."""

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pretrain.commands.export.onnx_graph import Network, encoder_of, output_names
from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import offsets_of, ranges
from pretrain.data.read.documents import built_in_documents
from pretrain.data.tokenize.huggingface import PROBES
from pretrain.data.tokenize.parity import check_probes
from pretrain.errors import UserError
from pretrain.model import Encoder, Inputs, ModelConfig, Ops
from pretrain.model.classifier import Classifier
from pretrain.model.io.huggingface import CLASSIFYING, input_names, open_stock, run_stock
from pretrain.model.networks import Embedder, Tagger
from pretrain.tasks.encoding import encode_texts
from pretrain.tasks.onnx_network import HIDDEN, LOGITS, SPANS, VECTORS, open_session

Forward = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]  # padded inputs -> outputs, both by name

_TOLERANCE = 2e-4  # of an output's largest value
_LEAST_COSINE = 0.8


def check_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    import transformers

    stock = transformers.AutoTokenizer.from_pretrained(folder)
    check_probes(tokenizer, stock, "the export", "nothing was exported")


def check_stock(model: Network, config: ModelConfig, folder: Path) -> str:
    """An embedder's pooling is in the files that it came with, so its encoder is checked."""
    import transformers

    kinds = {Encoder: "ForMaskedLM", Classifier: CLASSIFYING, Embedder: ""}
    task = model.task if isinstance(model, Tagger) else next(kinds[each] for each in kinds if isinstance(model, each))
    stock, absent, _ = open_stock(f"AutoModel{task}", str(folder))
    if lost := [name for name in absent if task or "pooler" not in name]:
        raise UserError(f"stock transformers misses {min(lost)} in the export, so nothing was exported")

    def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, hidden = run_stock(stock, inputs)
        return {**outputs, HIDDEN: hidden}

    return _compare(model, config, bool(task), run, f"transformers {transformers.__version__}")


def check_onnx(model: Network, config: ModelConfig, path: Path, head: bool) -> str:
    import onnxruntime

    session, names = open_session(path), list(output_names(model, head))

    def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return _compare(model, config, head, run, f"ONNX Runtime {onnxruntime.__version__}")


@torch.no_grad()
def check_int8(model: Network, config: ModelConfig, tokenizer: Tokenizer, path: Path) -> str:
    """It finds a model that rounding has broken. Only a test can tell a smaller loss."""
    session, cosines = open_session(path), []
    texts = encode_texts(tokenizer, config, [[*PROBES, *islice(built_in_documents(), 13)]], min(64, config.max_length))
    for row in range(len(texts)):
        batch = texts.batch(np.array([row]))
        ours = encoder_of(model)(Inputs.of(batch, torch.device("cpu")).at_every_token(), Ops())
        values = batch.input_ids, np.ones_like(batch.input_ids), batch.token_type_ids
        (theirs,) = session.run(
            [HIDDEN], {name: own[None] for name, own in zip(input_names(config), values, strict=False)}
        )
        cosines.append(torch.cosine_similarity(ours, torch.from_numpy(theirs[0])))
    mean = float(torch.cat(cosines).mean())
    found = f"sample texts, its tokens' vectors have a mean cosine of {mean:.3f} with the model's"
    if not mean >= _LEAST_COSINE:
        raise UserError(f"int8 breaks this model, so nothing was exported: leave out --int8. On {found}")
    return f"On {found}"


@torch.no_grad()
def _compare(model: Network, config: ModelConfig, head: bool, run: Forward, library: str) -> str:
    rng, worst = np.random.default_rng(0), 0.0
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
        theirs, outputs = run(padded), _outputs(model, Inputs.of(batch, torch.device("cpu")), head)
        for name, is_per_token in output_names(model, head).items():
            if not (ours := outputs[name]).isfinite().all():
                raise UserError("the model's outputs are not finite, so nothing was exported: try an earlier --step")
            gap = float((ours - (theirs[name][real] if is_per_token else theirs[name])).abs().max())
            if not gap <= _TOLERANCE * max(1.0, float(ours.abs().max())):
                raise UserError(f"in {library} the export's {name} is off by {gap:.2g}, so nothing was exported")
            worst = max(worst, gap)
    return (
        f"Loaded again in {library}: on two shapes of batch, its outputs differ from the model's by at most {worst:.2g}"
    )


def _outputs(model: Network, inputs: Inputs, head: bool) -> dict[str, Tensor]:
    """Every token is a target, so every token's output is there."""
    ops = Ops()
    hidden = encoder_of(model)(inputs, ops)
    if not head:
        return {HIDDEN: hidden}
    own = torch.cat(list(model.word_logits(hidden, inputs, ops))) if isinstance(model, Encoder) else model(inputs, ops)
    return {HIDDEN: hidden, LOGITS: own, VECTORS: own} | dict(zip(SPANS, own.T, strict=False))
