import contextlib
import json
import os

import pytest
import torch
from hypothesis import settings

from tests.helpers import HAS_GPU, SMALL_MODEL, any_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("real_gpu")) and not HAS_GPU:
        pytest.skip(f"needs a real GPU, for {mark.args[0]}")


@pytest.fixture(autouse=True)
def _device(request):
    with any_gpu() if request.node.get_closest_marker("gpu") else contextlib.nullcontext() as simulated:
        yield simulated


@pytest.fixture
def simulated(_device):
    """The simulated device of a `gpu` test that reads its counts or sets its memory."""
    return _device or pytest.skip("needs the simulated device, which runs only where there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """The tests never touch the user's cache. One thread makes a run here equal a rank's under a launcher."""
    os.environ["PRETRAIN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture
def figure(record_property):
    """Takes what a test has measured, for the table of `make test-gpu`."""
    return lambda text: record_property("figure", text)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Flags for a run on the built-in text whose steps take milliseconds."""
    config = tmp_path_factory.mktemp("small") / "config.json"
    config.write_text(json.dumps(SMALL_MODEL))
    sizes = ["--vocab-size", "400", "--max-seq-length", "32", "--global-batch-size", "10", "--eval-samples", "32"]
    return ["--model", str(config), "--device", "cpu", *sizes]


@pytest.fixture(scope="session")
def gpu_run(small):
    """Flags for the default run on a real GPU, and for a small one on the simulated device."""
    return [*([] if HAS_GPU else small), "--device=cuda"]
