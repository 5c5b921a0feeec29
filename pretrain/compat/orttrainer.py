"""The experimental `ORTTrainer`: a model description as a dict, an optimizer config, and options."""

import os
import pickle
from collections.abc import Mapping
from typing import Any

from pretrain.compat._description import Description, bind
from pretrain.compat._errors import require, warn
from pretrain.compat._files import PathOrStream, unpickle_hex, write_hdf5
from pretrain.compat._networks.module import LossFunction
from pretrain.compat._states import common, nested
from pretrain.compat._step_info import TrainStepInfo
from pretrain.compat._training.optimizer import ScalerAdapter
from pretrain.compat._training.session import Session, one_or_all
from pretrain.compat.amp import DynamicLossScaler
from pretrain.compat.optim import _OptimizerConfig
from pretrain.compat.orttrainer_options import ORTTrainerOptions
from pretrain.errors import UserError

__all__ = ["ORTTrainer", "ORTTrainerOptions", "TrainStepInfo"]


class ORTTrainer:
    """Trains its own copy of `model`, a torch module or an `onnx.ModelProto`.

    With a `loss_fn(prediction, label)`, the last described input is the label, and the outputs are the loss and then
    the prediction. Without one, the model returns its loss among its outputs.
    """

    def __init__(
        self,
        model: Any,
        model_desc: dict[str, Any],
        optim_config: _OptimizerConfig,
        loss_fn: LossFunction | None = None,
        options: ORTTrainerOptions | None = None,
    ) -> None:
        require(model is not None, "'model' is required, as a torch.nn.Module or an onnx.ModelProto")
        require(isinstance(model_desc, dict), "'model_desc' must be a dict")
        require(isinstance(optim_config, _OptimizerConfig), "'optim_config' must be an optimizer config")
        require(options is None or isinstance(options, ORTTrainerOptions), "'options' must be an ORTTrainerOptions")
        self.model_desc = Description.from_dict(model_desc)
        self.optim_config = optim_config
        self.loss_fn = loss_fn
        self.options = options or ORTTrainerOptions()
        self._train_step_info = TrainStepInfo(optim_config)

        mixed, adapter = self.options.mixed_precision, None
        if mixed.enabled and mixed.loss_scaler is None:
            mixed.loss_scaler = DynamicLossScaler()
        if mixed.loss_scaler:
            adapter = ScalerAdapter(
                find=lambda: mixed.loss_scaler,
                update=lambda scaler, info: scaler.update(info),
                scale="loss_scale",
                stable_steps="_stable_steps_count",
                is_dynamic="automatic_update",
            )
        self._session = Session(
            model, loss_fn, self.model_desc, self.options, self._train_step_info, optim_config._settings_of, adapter
        )
        self._torch_model = self._session.torch_model

    @property
    def _onnx_model(self) -> Any:
        """What `save_as_onnx` would write, or None before a module's first step."""
        return self._session.onnx_model()

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """One micro-batch, and the update if it ends an accumulation window. Returns one output, or a list."""
        inputs = bind(self.model_desc.input_names, args, kwargs, complete=True)
        fetches = self._train_step_info.fetches or self.model_desc.output_names
        return one_or_all(self._session.train(inputs, fetches, self._learning_rate))

    def eval_step(self, *args: Any, **kwargs: Any) -> Any:
        """A forward pass without dropout, which changes nothing."""
        names, wanted = self.model_desc.output_names, self._train_step_info.fetches
        inputs = bind(self.model_desc.input_names, args, kwargs, complete=not wanted)
        order = {name: number for number, name in enumerate(names)}
        fetches = sorted(set(wanted), key=lambda name: order.get(name, -1))
        return one_or_all(self._session.evaluate(inputs, fetches or names))

    def save_as_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the forward pass and the loss, with the current weights."""
        self._session.save_as_onnx(path)

    def state_dict(self, pytorch_format: bool = False) -> dict[str, Any]:
        """Nested numpy arrays, or with `pytorch_format` the weights alone, as `Module.load_state_dict` takes them."""
        if not self._session.started:
            return self._session.state_before_start()  # type: ignore[no-any-return]
        return common.weights_of(self._session, aliases=True) if pytorch_format else nested.capture(self._session)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Before a module's first step, the weights and the optimizer's state wait for that step."""
        nested.load(self._session, state_dict, strict)

    def save_checkpoint(
        self,
        path: PathOrStream,
        user_dict: dict[str, Any] = {},  # noqa: B006
        include_optimizer_states: bool = True,
    ) -> None:
        """Write the state as HDF5, to a file that must not exist."""
        state = {common.OURS: {"version": common.VERSION}, **self.state_dict()}
        if self._session.started and (aliases := self._session.network.aliases):
            state[common.OURS] |= {"tied": aliases}
        if not include_optimizer_states:
            state.pop("optimizer", None)
        if user_dict:
            state["user_dict"] = pickle.dumps(user_dict, protocol=4).hex()
            try:
                unpickle_hex(state["user_dict"])
            except UserError as error:
                warn(f"saved, but {error}")
        write_hdf5(path, state)

    def load_checkpoint(self, *paths: PathOrStream, strict: bool = True) -> Any:
        """Load one file, or all the ZeRO shards of one, and return its `user_dict`."""
        state = nested.read(paths)
        user_dict = unpickle_hex(state.pop("user_dict")) if "user_dict" in state else {}
        self.load_state_dict(state, strict)
        return user_dict

    def _learning_rate(self) -> float:
        if (scheduler := self.options.lr_scheduler) is None:
            return float(self.optim_config.lr)
        scheduler._step(self._train_step_info)
        return scheduler.get_last_lr()[0]
