import pytest

from pretrain.kernels.cpu.library import has_bf16_unit
from tests.helpers import launch

PROGRAM = """
import os, psutil, torch
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device

for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.pop(name, None)  # an earlier run in the tests' own process has set them
take_device("cpu", Group())
rows, weight, sizes = torch.ones(900, 128).bfloat16(), torch.ones(128, 128).bfloat16(), []
for count in range(100, 900):
    rows[:count] @ weight
    sizes.append(psutil.Process().memory_info().rss)
print((sizes[-1] - sizes[200]) / 2**20)
"""


@pytest.mark.skipif(not has_bf16_unit(), reason="needs AVX512-BF16 or AMX")
def test_bf16_products_of_ever_new_shapes_take_no_more_memory():
    assert float(launch("-c", PROGRAM).split()[-1]) < 30
