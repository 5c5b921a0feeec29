"""The legacy `ORTTrainer`: positional settings, and a learning rate or loss scale that may come with the batch."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain.compat._description import Description, Input, Output, bind
from pretrain.compat._errors import require
from pretrain.compat._networks.module import LossFunction
from pretrain.compat._states import flat
from pretrain.compat._states.flat import Folder
from pretrain.compat._step_info import TrainStepInfo
from pretrain.compat._training.optimizer import CONFIGS, ScalerAdapter
from pretrain.compat._training.session import Session, one_or_all
from pretrain.compat.amp.loss_scaler import _next_scale
from pretrain.compat.orttrainer_options import ORTTrainerOptions

__all__ = [
    "IODescription",
    "LossScaler",
    "ModelDescription",
    "ORTTrainer",
    "generate_sample",
    "load_checkpoint",
    "save_checkpoint",
]

_DEFAULT_SCALE_NAME = "default_loss_scale_input_name"


class IODescription:
    """In `shape`, an int is a fixed size and a str a symbolic one."""

    def __init__(
        self, name: str, shape: Sequence[int | str], dtype: torch.dtype | None = None, num_classes: int | None = None
    ) -> None:
        self.name_, self.shape_, self.dtype_, self.num_classes_ = name, shape, dtype, num_classes


class ModelDescription:
    """The first output is the loss."""

    def __init__(self, inputs: Sequence[IODescription], outputs: Sequence[IODescription]) -> None:
        self.inputs_, self.outputs_ = inputs, outputs


def generate_sample(desc: IODescription, device: str | torch.device | None = None) -> Tensor:
    """Random values, with 1 for each symbolic size. They stay on the CPU if `device` is a GPU and there is none."""
    shape = [size if isinstance(size, int) else 1 for size in desc.shape_]
    if desc.num_classes_:
        sample = torch.randint(0, desc.num_classes_, shape, dtype=desc.dtype_ or torch.int64)
    else:
        sample = torch.randn(shape, dtype=desc.dtype_)
    absent = device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available()
    return sample if absent else sample.to(device)


class LossScaler:
    """If dynamic, halves the scale on an overflow, and doubles it after `up_scale_window` updates without one."""

    def __init__(
        self,
        loss_scale_input_name: str,
        is_dynamic_scale: bool,
        loss_scale: float = 65536.0,
        up_scale_window: int = 2000,
        min_loss_scale: float = 1.0,
        max_loss_scale: float = 16777216.0,
    ) -> None:
        self.loss_scale_input_name_, self.is_dynamic_scale_ = loss_scale_input_name, is_dynamic_scale
        self.initial_loss_scale_, self.up_scale_window_ = loss_scale, up_scale_window
        self.min_loss_scale_, self.max_loss_scale_ = min_loss_scale, max_loss_scale
        self.loss_scale_, self.stable_steps_ = loss_scale, 0

    def update_loss_scale(self, is_all_finite: bool) -> None:
        if self.is_dynamic_scale_:
            self.loss_scale_, self.stable_steps_ = _next_scale(
                is_all_finite,
                (self.loss_scale_, self.stable_steps_),
                self.up_scale_window_,
                (self.min_loss_scale_, self.max_loss_scale_),
            )

    def reset(self) -> None:
        self.loss_scale_, self.stable_steps_ = self.initial_loss_scale_, 0


class ORTTrainer:
    """Trains its own copy of `model`, a torch module or an `onnx.ModelProto`.

    `map_optimizer_attributes(weight_name)` gives that weight's optimizer settings. `loss_scaler` is any object with
    `loss_scale_` and `update_loss_scale`.
    """

    def __init__(
        self,
        model: Any,
        loss_fn: LossFunction | None,
        model_desc: ModelDescription,
        training_optimizer_name: str,
        map_optimizer_attributes: Callable[[str], Mapping[str, Any]] | None,
        learning_rate_description: IODescription,
        device: str | torch.device,
        gradient_accumulation_steps: int = 1,
        world_rank: int = 0,
        world_size: int = 1,
        use_mixed_precision: bool = False,
        allreduce_post_accumulation: bool = False,
        global_step: int = 0,
        get_lr_this_step: Callable[[int], float] | None = None,
        loss_scaler: Any = None,
        deepspeed_zero_stage: int = 0,
        enable_grad_norm_clip: bool = True,
        frozen_weights: Sequence[str] = (),
        _opset_version: int = 14,
        _enable_internal_postprocess: bool = True,
        _extra_postprocess: Callable[[Any], Any] | None = None,
        _use_deterministic_compute: bool = False,
        use_memory_efficient_gradient: bool = False,
        run_symbolic_shape_infer: bool = False,
        enable_adasum: bool = False,
        optimized_model_filepath: str = "",
    ) -> None:
        if training_optimizer_name not in CONFIGS:
            raise ValueError(f"the optimizer must be one of {', '.join(CONFIGS)}, not {training_optimizer_name!r}")
        options = {
            "batch": {"gradient_accumulation_steps": gradient_accumulation_steps},
            "device": {"id": str(device)},
            "distributed": {
                "world_rank": max(0, world_rank),  # programs pass a local rank of -1 to mean one process
                "world_size": world_size,
                "allreduce_post_accumulation": bool(allreduce_post_accumulation),
                "enable_adasum": bool(enable_adasum),
                "deepspeed_zero_optimization": {"stage": int(deepspeed_zero_stage)},
            },
            "mixed_precision": {"enabled": bool(use_mixed_precision)},
            "utils": {"frozen_weights": list(frozen_weights), "grad_norm_clip": bool(enable_grad_norm_clip)},
            "debug": {
                "deterministic_compute": bool(_use_deterministic_compute),
                "graph_save_paths": {"model_with_training_graph_after_optimization_path": optimized_model_filepath},
            },
            "_internal_use": {"extra_postprocess": _extra_postprocess},
        }
        checked = ORTTrainerOptions(options)
        # This API never limited the opset, so it skips the validation.
        checked.internal_use = checked.internal_use.model_copy(update={"onnx_opset_version": _opset_version})
        description = Description(
            [Input(entry.name_, list(entry.shape_)) for entry in model_desc.inputs_],
            [Output(entry.name_, list(entry.shape_), not number) for number, entry in enumerate(model_desc.outputs_)],
        )
        self.model_desc_, self.learning_rate_description_ = model_desc, learning_rate_description
        self.get_lr_this_step_, self.loss_scaler_ = get_lr_this_step, loss_scaler
        self.use_mixed_precision = use_mixed_precision
        self.world_rank, self.world_size = world_rank, world_size
        self.device_, self.loss_fn_, self.opset_version_ = device, loss_fn, _opset_version
        self.training_optimizer_name_ = training_optimizer_name
        self.map_optimizer_attributes_ = map_optimizer_attributes
        self.allreduce_post_accumulation_ = allreduce_post_accumulation
        self.deepspeed_zero_stage_ = deepspeed_zero_stage
        self.enable_grad_norm_clip_, self.frozen_weights_ = enable_grad_norm_clip, checked.utils.frozen_weights
        self.input_desc_with_lr = [*model_desc.inputs_, learning_rate_description]
        self.loss_scale_input_name = _DEFAULT_SCALE_NAME
        self.is_train = True

        adapter = None
        if loss_scaler is not None and use_mixed_precision:
            adapter = ScalerAdapter(
                find=lambda: self.loss_scaler_,
                update=lambda scaler, info: scaler.update_loss_scale(info.all_finite),
                scale="loss_scale_",
                stable_steps="stable_steps_",
                is_dynamic="is_dynamic_scale_",
            )
        self._session = Session(
            model,
            loss_fn,
            description,
            checked,
            TrainStepInfo(CONFIGS[training_optimizer_name](), optimization_step=global_step),
            lambda name: (map_optimizer_attributes and map_optimizer_attributes(name)) or {},
            adapter,
            legacy=True,
        )
        self.torch_model_ = self._session.torch_model

    @property
    def onnx_model_(self) -> Any:
        """What `save_as_onnx` would write, or None before a module's first step."""
        return self._session.onnx_model()

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._session.options.batch.gradient_accumulation_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, count: int) -> None:
        self._session.options.batch.gradient_accumulation_steps = count

    @property
    def global_step_(self) -> int:
        """The number of applied updates."""
        return self._session.info.optimization_step

    @global_step_.setter
    def global_step_(self, count: int) -> None:
        self._session.info.optimization_step = count

    @property
    def current_step(self) -> int:
        """The number of calls of `train_step`."""
        return self._session.info.step

    @current_step.setter
    def current_step(self, count: int) -> None:
        self._session.info.step = count

    def train(self) -> None:
        self.is_train = True

    def eval(self) -> None:
        self.is_train = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.train_step(*args, **kwargs) if self.is_train else self.eval_step(*args, **kwargs)

    def train_step(self, *args: Any, fetches: Sequence[str] | None = None, **kwargs: Any) -> Any:
        """After the inputs come the learning rate and the loss scale, each unless the trainer has its own source.

        A program that passes the scale gets one more output when a window ends: whether the gradient was finite.
        """
        session, schedule = self._session, self.get_lr_this_step_
        rate_name = [] if schedule else [self.learning_rate_description_.name_]
        scale_name = [self.loss_scale_input_name] if self.use_mixed_precision and not session.scaler else []
        if _DEFAULT_SCALE_NAME in kwargs:
            kwargs.setdefault(self.loss_scale_input_name, kwargs[_DEFAULT_SCALE_NAME])
        if schedule:
            name = getattr(self.learning_rate_description_, "name_", None)
            require(name not in kwargs, f"the batch has {name}, but get_lr_this_step sets the learning rate")
        inputs = bind([*session.description.input_names, *rate_name, *scale_name], args, kwargs, complete=True)
        rate = inputs.pop(rate_name[0]) if rate_name else None
        scale = float(inputs.pop(scale_name[0])) if scale_name else None
        outputs = session.train(
            inputs,
            fetches or session.description.output_names,
            lambda: schedule(self.global_step_) if schedule else rate,
            scale,
        )
        if scale_name and session.window_ended and not fetches:
            outputs.append(torch.tensor([session.info.all_finite], device=session.device))
        return one_or_all(outputs)

    def eval_step(self, *args: Any, fetches: Sequence[str] | None = None, **kwargs: Any) -> Any:
        """A forward pass without dropout, which changes nothing. A trailing rate and loss scale are ignored."""
        description = self._session.description
        inputs = bind(description.input_names, args, kwargs, complete=not fetches, spare=2)
        return one_or_all(self._session.evaluate(inputs, fetches or description.output_names))

    def state_dict(self, include_optimizer_state: bool = True) -> dict[str, Tensor]:
        return flat.capture(self._session, include_optimizer_state)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = False) -> None:
        """Before a module's first step, the weights and the optimizer's state wait for that step."""
        flat.load(self._session, state_dict, strict)

    def save_as_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the forward pass and the loss, with the current weights."""
        self._session.save_as_onnx(path)


def save_checkpoint(
    model: ORTTrainer,
    checkpoint_dir: Folder,
    checkpoint_prefix: str = "ORT_checkpoint",
    checkpoint_state_dict: Mapping[str, Any] | None = None,
    include_optimizer_state: bool = True,
) -> None:
    """Write `<prefix>.ort.pt`, or under ZeRO this rank's `<prefix>.ZeRO.<rank>.<highest rank>.ort.pt`."""
    flat.save_checkpoint(
        model._session, checkpoint_dir, checkpoint_prefix, checkpoint_state_dict, include_optimizer_state
    )


def load_checkpoint(
    model: ORTTrainer, checkpoint_dir: Folder, checkpoint_prefix: str = "ORT_checkpoint", strict: bool = False
) -> dict[str, Any]:
    """Load a checkpoint, merging its shards if need be, and return the entries that the program saved with it."""
    return flat.load_checkpoint(model._session, checkpoint_dir, checkpoint_prefix, strict)
