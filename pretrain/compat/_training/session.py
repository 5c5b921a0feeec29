"""What both APIs share: a model, described inputs and outputs, and the one `Trainer` behind them."""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.compat._description import Description, record_dtypes
from pretrain.compat._errors import require, warn
from pretrain.compat._networks.module import LossFunction, ModuleNetwork, parameters_of
from pretrain.compat._networks.network import Network
from pretrain.compat._step_info import TrainStepInfo
from pretrain.compat._training import placement
from pretrain.compat._training.optimizer import ScalerAdapter, make_optimizer
from pretrain.compat._training.seed import dropout_seed
from pretrain.compat.orttrainer_options import ORTTrainerOptions
from pretrain.engines.onnx.packages import require_onnx, require_runtime
from pretrain.store.files import new_file
from pretrain.trainer import Trainer
from pretrain.trainer.engine import Engine
from pretrain.trainer.precision import Precision


class _Calls(Engine):
    """A micro-batch is a function of the loss scale, which adds its own gradient and returns its loss."""

    def backward(self, batch: Callable[[float], Tensor], scale: float) -> Tensor:
        return batch(scale).reshape(1)


class _Trainable(nn.Module):
    """The trainable weights under their own names, whose dots `register_parameter` would refuse.

    A `Trainer` needs at least one, so a frozen model, which can still be loaded and evaluated, gets a placeholder.
    """

    def __init__(self, weights: Mapping[str, Any], device: torch.device) -> None:
        super().__init__()
        self._parameters.update(weights or {"placeholder": nn.Parameter(torch.zeros(1, device=device))})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> None:
        for name, weight in self.named_parameters():
            weight.detach().copy_(state_dict.get(name, weight))


class Session:
    """A graph starts at once and a module at its first step. `network` and `trainer` exist from then on."""

    network: Network
    trainer: Trainer
    device: torch.device

    def __init__(
        self,
        model: Any,
        loss_fn: LossFunction | None,
        description: Description,
        options: ORTTrainerOptions,
        info: TrainStepInfo,
        settings_of: Callable[[str], Mapping[str, Any]],
        scaler: ScalerAdapter | None,
        *,
        legacy: bool = False,
    ) -> None:
        is_graph = isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ()))
        if not is_graph and not isinstance(model, nn.Module):
            raise ValueError(f"'model' must be a torch.nn.Module or an onnx.ModelProto, not {type(model).__name__}")
        if loss_fn is not None and is_graph and legacy:
            warn("loss_fn is not used, because an ONNX model computes its own loss")
        elif loss_fn is not None:
            require(not is_graph, "'loss_fn' must be None for an ONNX model, which computes its own loss")
            require(
                callable(loss_fn) and len(parameters_of(loss_fn)) == 2,
                "'loss_fn' must take exactly two parameters: the prediction and the label",
            )
        self._as_graph = is_graph or options._internal_use.extra_postprocess is not None
        placement.refuse_unsupported(options, self._as_graph)
        self.description, self.options, self.info, self.scaler = description, options, info, scaler
        self._model, self._loss_fn, self._settings_of, self._legacy = model, loss_fn, settings_of, legacy
        self.started = False
        self.pending: list[tuple[Any, Callable[[], None]]] = []  # states given before the start, and how to load each
        self.torch_model = None if is_graph else model
        self.keeps_schedule = info.optimization_step != 0  # a load must not overwrite the program's own `global_step`
        if is_graph:
            self._start({})

    @property
    def window_ended(self) -> bool:
        return self.info.step % self.options.batch.gradient_accumulation_steps == 0

    def train(
        self,
        arguments: Mapping[str, Any],
        fetches: Sequence[str],
        learning_rate: Callable[[], Any],
        loss_scale: float | None = None,
    ) -> list[Tensor]:
        inputs = self._prepare(arguments, fetches)
        if not self.network.trainable:
            raise ValueError("the model has no trainable parameter, so it can only be evaluated")
        names = list(dict.fromkeys([self.description.loss, *fetches]))
        outputs: dict[str, Tensor] = {}

        def run(scale: float) -> Tensor:
            outputs.update(self._present(names, self.network.backward(inputs, scale, names)))
            return outputs[self.description.loss]

        self.info.step += 1
        try:
            rate = float(learning_rate())
            with self._determinism():
                self.accumulate(run, last=self.window_ended, loss_scale=loss_scale)
        except Exception:
            self.info.step -= 1  # a program that catches a bad batch keeps whole windows
            raise
        if self.window_ended:
            skipped = self.trainer.update(learning_rate=rate).skipped
            self.info.all_finite = not skipped
            if self.scaler:
                self.scaler.update(self.scaler.find(), self.info)
            self.info.optimization_step += not skipped
            if skipped and not self.options.mixed_precision.enabled:
                warn("a gradient is not finite, so its update is skipped")
        return [outputs[name] for name in fetches]

    def accumulate(self, run: Callable[[float], Tensor], *, last: bool, loss_scale: float | None) -> None:
        """`loss_scale` applies if the program has no scaler."""
        self.trainer.seed = dropout_seed()
        # Dropout follows the program's own counter, which checkpoints restore.
        self.trainer.steps = (self.info.step - 1) // self.options.batch.gradient_accumulation_steps
        self.trainer.accumulate(run, last=last, loss_scale=self.scaler.loss_scale if self.scaler else loss_scale)

    def evaluate(self, arguments: Mapping[str, Any], fetches: Sequence[str]) -> list[Tensor]:
        inputs = self._prepare(arguments, fetches)
        names = list(dict.fromkeys(fetches))
        with self._determinism():
            outputs = self._present(names, self.network.evaluate(inputs, names))
        return [outputs[name] for name in fetches]

    def save_as_onnx(self, path: str | os.PathLike[str]) -> None:
        if not self.started:
            warn("nothing is saved: run train_step or eval_step once before save_as_onnx")
        elif not Path(path).parent.is_dir():
            warn(f"nothing is saved: the directory {Path(path).parent} does not exist")
        else:
            with new_file(path) as temporary:
                temporary.write_bytes(self.onnx_model().SerializeToString())

    def onnx_model(self) -> Any:
        """The forward pass and the loss with the current weights, or None before the start."""
        if not self.started:
            return None
        return self.network.to_onnx(self.options._internal_use.onnx_opset_version)

    def state_before_start(self) -> Any:
        warn("the trainer has no state of its own yet: run train_step or eval_step once first")
        return self.pending[-1][0] if self.pending else {}

    def _prepare(self, arguments: Mapping[str, Any], fetches: Sequence[str]) -> dict[str, Tensor]:
        if unknown := [name for name in fetches if name not in self.description.output_names]:
            raise RuntimeError(f"cannot fetch {', '.join(unknown)}: the outputs are {self.description.output_names}")
        inputs = {name: torch.as_tensor(value).detach() for name, value in arguments.items()}
        self.description.symbol_sizes(inputs, strict=not self._legacy)
        if not self.started:
            with torch.inference_mode(False):  # the first step may be an evaluation
                self._start(inputs)
        while self.pending:
            self.pending.pop(0)[1]()
        record_dtypes(self.description.inputs, inputs)
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def _present(self, names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        outputs = {}
        for name, tensor in zip(names, tensors, strict=True):
            dtype = tensor.dtype
            if self.options.mixed_precision.enabled and tensor.is_floating_point():
                dtype = torch.float32 if name == self.description.loss else torch.float16
            outputs[name] = tensor.to(self.device, dtype)
        record_dtypes(self.description.outputs, outputs)
        return outputs

    def _start(self, sample: Mapping[str, Tensor]) -> None:
        options, mixed = self.options, self.options.mixed_precision.enabled
        if self.scaler and not mixed:
            raise ValueError("a loss scaler is given, but mixed precision is not enabled")
        loss = self.description.loss
        precision: Precision = "fp16" if mixed else "fp32"
        group = placement.join_ranks(options)
        obstacle = None
        if self._as_graph:
            providers = require_runtime("training an ONNX graph").get_available_providers()
            obstacle = None if "CUDAExecutionProvider" in providers else "onnxruntime-training is the CPU build"
        self.device = placement.choose_device(options, group, obstacle)
        if options.debug.deterministic_compute:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        network = self.network = self._make_network(sample, precision)

        names = {name: [name] for name in network.weights}
        for alias, name in network.aliases.items():
            names[name].append(alias)
        settings = {name: self._settings_for(names[name]) for name in network.trainable}
        optimizer = make_optimizer(self.info.optimizer_config.name, settings, options.utils.grad_norm_clip)
        self.trainer = Trainer(
            _Trainable(network.trainable, self.device),
            _Calls(),
            optimizer,
            precision=precision,
            reduction="mean",
            zero=options.distributed.deepspeed_zero_optimization.stage == 1,
            max_skipped_steps=None,
            group=group,
        )
        paths = options.debug.graph_save_paths
        if any(path for _, path in paths):
            require_onnx("graph_save_paths")
            from pretrain.compat._training.dumps import write_dumps

            write_dumps(paths, network, loss, optimizer)
        self.started = True

    def _settings_for(self, names: Sequence[str]) -> Mapping[str, Any]:
        """A group may name a tied weight by any of its names."""
        grouped = {name for group in self.info.optimizer_config.params for name in group["params"]}
        return self._settings_of(next((name for name in names if name in grouped), names[0]))

    def _make_network(self, sample: Mapping[str, Tensor], precision: Precision) -> Network:
        options, graph, frozen = self.options, self._model, self.options.utils.frozen_weights
        opset = options._internal_use.onnx_opset_version
        aliases: dict[str, str] = {}
        if isinstance(self._model, nn.Module):
            sample = {name: tensor.to(self.device) for name, tensor in sample.items()}
            module = ModuleNetwork(
                self._model, self._loss_fn, self.description, sample, self.device, precision, self._legacy
            )
            module.freeze(frozen)
            if options.debug.check_model_export:
                module.check_export(opset)
            if option := placement.recompute_option(options):
                module.recompute_layers(options.graph_transformer.number_recompute_layers, option)
            if not self._as_graph:
                return module
            graph, aliases = module.to_onnx(opset), module.aliases
            fixed = module.weights.keys() - module.trainable.keys()
            frozen = [weight.name for weight in graph.graph.initializer if weight.name in fixed]

        from pretrain.compat._networks.graph import GraphNetwork
        from pretrain.engines.onnx.sessions import SessionSettings

        if postprocess := options._internal_use.extra_postprocess:
            graph = copy.deepcopy(graph)
            graph = postprocess(graph) or graph  # legacy programs change the graph in place
        providers = options.provider_options
        if self.device.type == "cuda" and options.device.mem_limit and not providers:
            providers = {"CUDAExecutionProvider": {"gpu_mem_limit": options.device.mem_limit}}
        deterministic = options.debug.deterministic_compute
        settings = SessionSettings(self.device, precision, deterministic, options.session_options, providers)
        network = GraphNetwork(graph, self.description, frozen, settings)
        network.aliases = {alias: name for alias, name in aliases.items() if name in network.weights}
        return network

    @contextmanager
    def _determinism(self) -> Iterator[None]:
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error" if self.options.debug.deterministic_compute else before)
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(before)


def one_or_all(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs
