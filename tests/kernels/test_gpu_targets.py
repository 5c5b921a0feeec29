"""The GPU kernels compile for the GPUs that people have, within each one's shared memory."""

import json

import pytest

from pretrain.model.families.table import PRESETS
from tests.helpers import ROOT, finish, python_command, start

# Compute capability, and the KiB of shared memory that a block may have.
GPUS = {"A100": (80, 163), "L4": (89, 99), "H100": (90, 227), "B200": (100, 227), "RTX 50": (120, 99)}
CASES = [pytest.param(gpu, preset, marks=pytest.mark.long) for gpu in GPUS for preset in PRESETS]


@pytest.mark.parametrize(("gpu", "preset"), [("L4", "base:fp16"), *CASES])
def test_every_variant_compiles_and_fits(gpu, preset):
    pytest.importorskip("triton")
    (capability, limit), presets = GPUS[gpu], [preset] if ":" in preset else [f"{preset}:fp16", f"{preset}:bf16"]
    command = [*python_command(1), "-m", "tests.kernels.compile_for", capability, *presets]
    found = json.loads(finish(start(command, {"TRITON_INTERPRET": "0"}, cwd=ROOT), timeout=800).splitlines()[-1])
    print(gpu, preset, found["variants"], "variants, at most", found["shared"] // 1024, "KiB")
    assert found["variants"] >= 20 and 8192 < found["shared"] <= 1024 * limit, found
