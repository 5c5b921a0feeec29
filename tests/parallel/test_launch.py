"""Real launchers: one world, sockets on loopback, and one line for bad input."""

import socket
import sys
from pathlib import Path

import pytest

from tests.cluster.faults import errors, probe
from tests.helpers import BIN, finish, launch, python_command, start

LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("launcher", "env", "transport"),
    [
        ("mpich", {}, None),
        ("mpich", {"MPIR_CVAR_CH4_NETMOD": "ofi"}, None),
        ("mpich", {"PRETRAIN_CPU_BACKEND": "gloo"}, "gloo"),
        ("openmpi", {}, None),
        pytest.param("openmpi", {"PRETRAIN_CPU_BACKEND": "gloo"}, "gloo", marks=LONG),
        ("torchrun", {}, "gloo"),
    ],
)
def test_ranks_on_one_node_form_one_world_and_listen_on_loopback_only(tmp_path, launcher, env, transport):
    size = 2 if transport else 3
    ranks = probe(python_command(size, launcher), tmp_path, *["tensor"] * bool(transport), env=env)
    assert [each["local_rank"] for each in ranks] == list(range(size))
    for each in ranks:
        assert each.get("transport") == transport
        assert each["listening"] == ["127.0.0.1"] if transport else set(each["listening"]) <= {"127.0.0.1"}
        assert each["ucx"] is None  # NCCL's plugins would read it


def test_the_users_own_network_settings_stand(tmp_path):
    ranks = probe(python_command(2), tmp_path, env={"UCX_TLS": "self,sm,tcp", "UCX_NET_DEVICES": "lo"})
    assert [(each["ucx"], each["listening"]) for each in ranks] == [("self,sm,tcp", ["127.0.0.1"])] * 2


def test_ranks_started_by_hand(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free.getsockname()[1])}
    second = start([sys.executable, Path(__file__).parent.parent / "cluster" / "probe.py"], env | {"RANK": "1"})
    ranks = probe([sys.executable], tmp_path, env=env | {"RANK": "0"})
    finish(second)
    assert [each["listening"] for each in ranks] == [["127.0.0.1"]] * 2


@pytest.mark.parametrize(
    ("launcher", "library", "words"),
    [
        ("mpich", "libmpi.so.40", "(Open MPI v"),
        ("openmpi", BIN.parent / "lib" / "libmpi.so.12", "(MPICH Version"),
        ("mpich", "libmpi.so.999", "cannot load"),
    ],
)
def test_a_library_that_is_not_the_launchers_is_refused_with_the_fix(tmp_path, launcher, library, words):
    python_command(2, "openmpi")
    env = {"MPI4PY_LIBMPI": str(library)}
    output = launch("-m", "pretrain", ranks=3, launcher=launcher, code=2, env=env, cwd=tmp_path)
    [line] = errors(output)
    assert words in line and "set MPI4PY_LIBMPI" in line
    assert "Traceback" not in output and "Warning" not in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "words", "launcher", "ranks"),
    [
        (["--learning-rat", 1], "unknown flag --learning-rat", "mpich", 8),
        pytest.param(["--data", "latin.txt"], "--encoding", "mpich", 8, marks=LONG),
        (["--data", "absent.txt"], "absent.txt", "torchrun", 2),
        pytest.param(["--data", "absent.txt"], "absent.txt", "mpich", 8, marks=LONG),
        pytest.param(["--data", "empty.txt"], "empty.txt", "mpich", 8, marks=LONG),
        pytest.param(["--max-seq-length", 600], "512 positions", "mpich", 8, marks=LONG),
        pytest.param(["--data", "latin.txt"], "latin.txt", "openmpi", 8, marks=LONG),
    ],
)
def test_bad_input_gives_one_line(tmp_path, flags, words, launcher, ranks):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes("Un café, s'il vous plaît.\n\n".encode("latin-1") * 50)
    code = 1 if launcher == "torchrun" else 2
    output = launch("-m", "pretrain", *flags, ranks=ranks, launcher=launcher, code=code, cwd=tmp_path)
    [line] = errors(output)
    assert words in line
    assert launcher != "mpich" or len(output.splitlines()) <= 2  # one may say what was under way
    assert not (tmp_path / "pretrain-run").exists()


def test_an_exception_in_a_users_own_program_ends_all_ranks():
    program = "from pretrain.parallel import connect\ngroup = connect()\n1 / (group.rank - 1)\ngroup.barrier()"
    assert "ZeroDivisionError" in launch("-c", program, ranks=3, code=1)
    assert launch("-c", "from pretrain.parallel import connect; connect().barrier()", ranks=3) == ""


CLOSING = """
import time
from pathlib import Path

import torch

from pretrain.parallel import connect

def threads():
    return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")].count("pt_gloo_runloop\\n")

group = connect()
default, transport = torch.distributed.group.WORLD, group.transport(torch.device("cpu"))
for _ in range(200):  # each of the three groups has two threads, which name themselves as they start
    if (before := threads()) < 6:
        time.sleep(0.05)
group.close()
assert before == 3 * threads() > 0, (before, threads())  # only those of the idle default group are left
print("joined")
"""


def test_closing_joins_the_gloo_threads_that_could_abort_an_exiting_process(tmp_path):
    (script := tmp_path / "closing.py").write_text(CLOSING)
    assert launch(script, ranks=2, launcher="torchrun").count("joined") == 2
