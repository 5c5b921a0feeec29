"""NCCL's log, and Triton's cache."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from pretrain.kernels.gpu.cache import use_node_local_cache
from pretrain.parallel.backends import nccl


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {name: v for name, v in os.environ.items() if "TRITON" not in name})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_the_network_is_read_from_nccls_log_and_its_warnings_are_passed_on(capfd, monkeypatch, tmp_path):
    os.environ["NCCL_DEBUG"] = "WARN"
    with nccl.logged() as network:
        assert network() is None and os.environ["NCCL_DEBUG"] == "INFO"
        lines = "n1:7:7 [0] NCCL WARN no device\nn1:7:7 [0] NCCL INFO Using network Socket\n"
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(lines)
        assert network() == "Socket"
    assert capfd.readouterr().err == "n1:7:7 [0] NCCL WARN no device\n"
    assert os.environ["NCCL_DEBUG"] == "WARN" and "NCCL_DEBUG_FILE" not in os.environ

    monkeypatch.setattr(nccl, "_FABRICS", {"InfiniBand": tmp_path})
    assert nccl.unused_fabric("Socket") is None
    (tmp_path / "mlx5_0").mkdir()
    assert (nccl.unused_fabric("Socket"), nccl.unused_fabric("IB")) == ("InfiniBand", None)


def test_tritons_cache_is_this_nodes_and_this_users_alone(tmp_path):
    use_node_local_cache()
    folder = Path(os.environ.pop("TRITON_CACHE_DIR"))
    assert folder.parent == tmp_path and socket.gethostname() in folder.name and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    use_node_local_cache()
    assert os.environ["TRITON_CACHE_DIR"] != str(folder)
    os.environ["TRITON_CACHE_DIR"] = "mine"
    use_node_local_cache()
    assert os.environ["TRITON_CACHE_DIR"] == "mine"
