import tempfile
from pathlib import Path

import pytest

from tests.cluster.nodes import Nodes, Slurm


@pytest.fixture(scope="session")
def nodes():
    # Not under pytest's folder, whose long names do not fit in a socket's address.
    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        nodes.boot()
        yield nodes


@pytest.fixture(scope="session")
def _daemons(nodes):
    with Slurm(nodes) as slurm:
        slurm.boot()
        yield slurm


@pytest.fixture
def slurm(_daemons):
    yield _daemons
    _daemons.clear()
