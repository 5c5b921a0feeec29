"""Compiles every kernel variant that some presets launch, for a GPU that need not be here.

python -m tests.kernels.compile_for CAPABILITY PRESET... prints the count of variants and their most shared memory.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pretrain.model import Inputs, build_model, named_config
from pretrain.model.ops.gpu import GpuOps
from pretrain.objectives.objective import Weighted
from tests.helpers import masked_lm_engine, random_batch

TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
variants = {}


def note(kernel, *arguments, grid, warmup, **options):
    """In place of a launch. Tensors are aligned, as torch's are, which lets Triton pipeline through shared memory."""
    signature, constants, hints = {}, {}, {}
    for number, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], hints[number,] = TYPES[value.dtype], [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    variants[repr((kernel.__name__, signature, constants, options))] = (
        ASTSource(kernel, signature, constants, hints),
        options,
    )


def launch_all(preset, dtype):
    with torch.device("meta"):
        model = build_model(named_config(preset))
    engine = masked_lm_engine(model, "fp32", GpuOps(dtype))
    for lengths in ([128, 100], [9, 5]):
        batch = random_batch(lengths, 100, pairs=False, rate=0.5)
        model.train()
        engine.backward(Weighted(batch, (1.0, 1.0)), 1.0)
        with torch.no_grad():
            model.eval()(Inputs.of(batch, torch.device("meta")), engine.objective.ops)


triton.JITFunction.run = note
for preset in sys.argv[2:]:
    name, _, precision = preset.partition(":")
    launch_all(name, {"fp16": torch.float16, "bf16": torch.bfloat16}[precision])
target = GPUTarget("cuda", int(sys.argv[1]), 32)
shared = np.array([triton.compile(source, target, options).metadata.shared for source, options in variants.values()])
print(json.dumps({"variants": len(shared), "shared": int(shared.max()), "kernel": list(variants)[shared.argmax()]}))
