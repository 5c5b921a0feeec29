"""An exported ONNX file behind the interface of our networks, so that it is scored and predicts as they do."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.errors import UserError, first_line
from pretrain.model import Inputs, ModelConfig, Ops
from pretrain.model.families.stock.model import padded_by_length
from pretrain.store.files import WEIGHT_FILES

FILE = "model.onnx"
HIDDEN, LOGITS, VECTORS, SPANS = "last_hidden_state", "logits", "sentence_embedding", ("start_logits", "end_logits")
_CALL_COST = 32  # tokens of padding that are worth one more call


def is_onnx_folder(location: str) -> bool:
    return Path(location, FILE).is_file() and not any(Path(location, name).exists() for name in WEIGHT_FILES)


def require_packages(purpose: str, *names: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UserError(f"{purpose} needs more packages: pip install {' '.join(missing)}")


def open_session(path: Path) -> Any:
    require_packages(str(path), "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # left alone, it pins threads to cores outside a Slurm job
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower class
        raise UserError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from None


class OnnxNetwork(nn.Module):
    """It runs on the CPU, on groups of sequences of about one length. `task` is as `Trained` has it."""

    def __init__(self, folder: Path, config: ModelConfig, task: str) -> None:
        super().__init__()
        self._session, self._config = open_session(folder / FILE), config
        shapes = {each.name: each.shape for each in self._session.get_outputs()}
        self._names = {"answers": SPANS, "search": (VECTORS,)}.get(task, (LOGITS,))
        if task == "search" and VECTORS not in shapes and not (folder / "modules.json").exists():
            self._names = (HIDDEN,)  # of a plain encoder, whose vector is the mean of these
        if absent := [name for name in self._names if name not in shapes]:
            raise UserError(f"{folder / FILE} has no output {absent[0]}: export the model again, without --no-head")
        self._is_per_token, self.width = task in ("tags", "answers"), shapes[self._names[0]][-1]

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[targets, outputs] or [sequences, outputs]"""
        offsets, ids, types = inputs.all_layout.cu_seqlens_k, inputs.input_ids.numpy(), inputs.token_type_ids.numpy()
        lengths, values, places = np.diff(offsets), [], []
        for group, rows, real in padded_by_length(offsets, 0 if self._config.sees_padding else _CALL_COST):
            padded = np.where(real, ids[rows], self._config.pad_token_id), real.astype(np.int64), types[rows] * real
            outputs = self._run(dict(zip(("input_ids", "attention_mask", "token_type_ids"), padded, strict=True)))
            if self._names == (HIDDEN,):
                outputs = (outputs * real[:, :, None]).sum(1) / lengths[group, None].astype(np.float32)
            values.append(outputs[real] if self._is_per_token else outputs)
            places.append(rows[real] if self._is_per_token else group)
        ordered = torch.from_numpy(np.concatenate(values)[np.argsort(np.concatenate(places))])
        return ordered.index_select(0, inputs.targets) if self._is_per_token else ordered

    def _run(self, inputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        outputs = self._session.run(self._names, {each.name: inputs[each.name] for each in self._session.get_inputs()})
        found: NDArray[Any] = np.stack(outputs, -1) if len(outputs) > 1 else outputs[0]
        return found
