"""`ORTTrainerOptions`: a nested dict, validated and read by dotted attributes."""

import enum
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from pretrain.compat.amp import LossScaler
from pretrain.compat.optim import _LRScheduler


class PropagateCastOpsStrategy(enum.IntEnum):
    NONE = 0
    INSERT_AND_REDUCE = 1
    FLOOD_FILL = 2


class _Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, validate_assignment=True, arbitrary_types_allowed=True, protected_namespaces=()
    )


class _Batch(_Group):
    gradient_accumulation_steps: PositiveInt = 1


class _Device(_Group):
    id: str = "cuda"
    mem_limit: NonNegativeInt = 0


class _Zero(_Group):
    stage: int = Field(default=0, ge=0, le=1)


class _Pipeline(_Group):
    pipeline_parallel_size: PositiveInt = 1
    num_pipeline_micro_batches: PositiveInt = 1
    pipeline_cut_info_string: str = ""
    sliced_schema: dict[str, list[int]] = {}
    sliced_axes: dict[str, int] = {}
    sliced_tensor_names: list[str] = []


class _Distributed(_Group):
    world_rank: NonNegativeInt = 0
    local_rank: NonNegativeInt = 0
    world_size: PositiveInt = 1
    data_parallel_size: PositiveInt = 1
    horizontal_parallel_size: PositiveInt = 1
    allreduce_post_accumulation: bool = False
    enable_adasum: bool = False
    deepspeed_zero_optimization: _Zero = _Zero()
    pipeline_parallel: _Pipeline = _Pipeline()


class _MixedPrecision(_Group):
    enabled: bool = False
    loss_scaler: LossScaler | None = None


class _CastPropagation(_Group):
    strategy: PropagateCastOpsStrategy = PropagateCastOpsStrategy.FLOOD_FILL
    level: int = Field(default=1, ge=-1)
    allow: list[str] = []


class _GraphTransformer(_Group):
    attn_dropout_recompute: bool = False
    gelu_recompute: bool = False
    transformer_layer_recompute: bool = False
    number_recompute_layers: NonNegativeInt = 0
    propagate_cast_ops_config: _CastPropagation = _CastPropagation()


class _Utils(_Group):
    frozen_weights: list[str] = []
    grad_norm_clip: bool = True
    memory_efficient_gradient: bool = False
    run_symbolic_shape_infer: bool = False


class _GraphSavePaths(_Group):
    model_after_graph_transforms_path: str = ""
    model_with_gradient_graph_path: str = ""
    model_with_training_graph_path: str = ""
    model_with_training_graph_after_optimization_path: str = ""


class _Debug(_Group):
    deterministic_compute: bool = False
    check_model_export: bool = False
    graph_save_paths: _GraphSavePaths = _GraphSavePaths()


class _InternalUse(_Group):
    enable_internal_postprocess: bool = True
    extra_postprocess: Callable[[Any], Any] | None = None
    onnx_opset_version: int = Field(default=14, ge=12, le=14)
    enable_onnx_contrib_ops: bool = True


class ORTTrainerOptions(_Group):
    """Raises ValueError for an unknown key, a wrong type or a value out of range."""

    lr_scheduler: _LRScheduler | None = None
    session_options: Any = None
    provider_options: dict[str, Any] = {}
    batch: _Batch = _Batch()
    device: _Device = _Device()
    distributed: _Distributed = _Distributed()
    mixed_precision: _MixedPrecision = _MixedPrecision()
    graph_transformer: _GraphTransformer = _GraphTransformer()
    utils: _Utils = _Utils()
    debug: _Debug = _Debug()
    internal_use: _InternalUse = Field(default=_InternalUse(), alias="_internal_use")

    def __init__(self, options: dict[str, Any] = {}) -> None:  # noqa: B006
        if not isinstance(options, dict):
            raise ValueError(f"Invalid options: expected a dict, not {type(options).__name__}")
        try:
            super().__init__(**options)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            raise ValueError(f"Invalid options: {'; '.join(faults)}") from None
        if self.session_options is not None and type(self.session_options).__name__ != "SessionOptions":
            raise ValueError("Invalid options: session_options: Input should be an onnxruntime.SessionOptions")
        ranks = self.distributed
        ranks.data_parallel_size = max(1, ranks.world_size // ranks.horizontal_parallel_size)

    @property
    def _internal_use(self) -> _InternalUse:
        return self.internal_use

    @property
    def _validated_opts(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)
