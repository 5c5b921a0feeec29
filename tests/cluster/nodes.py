"""Two nodes on one machine, each with its own network, name and /etc/hosts, and a real Slurm on them.

They reach each other and nothing else. As on Debian, a node's own name points to 127.0.1.1. Home is read-only.
"""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.faults import wait_for
from tests.helpers import ROOT, finish, start

ADDRESSES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


def need(*programs):
    if os.geteuid():
        pytest.skip("needs root, for namespaces")
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


class Nodes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.pids = folder, {}
        self.env = {"HOME": str(folder / "home"), "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        self.env |= {"PATH": _PATH, "XDG_CACHE_HOME": "", "PRETRAIN_CPU_BACKEND": ""}

    def boot(self):
        need("unshare", "nsenter", "ip")
        (self.folder / "home").mkdir()
        for name in ADDRESSES:
            lines = [f"{'127.0.1.1' if other == name else address} {other}" for other, address in ADDRESSES.items()]
            (self.folder / f"{name}.hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
            script = (
                f"hostname {name} && ip link set lo up && mount --bind {name}.hosts /etc/hosts "
                "&& mount -t tmpfs tmpfs /dev/shm "  # MPICH names its files there by the job's number, which repeats
                "&& mount -t tmpfs -o ro tmpfs home && echo ready && exec cat"
            )
            command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", script]
            holder = self.enter_context(start(command, self.env, stdin=subprocess.PIPE, cwd=self.folder))
            if (answer := holder.stdout.readline().strip()) != "ready":
                pytest.skip(f"needs namespaces: {answer}")
            self.pids[name] = holder.pid
        cable = self.start("ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", self.pids["n2"])
        if answer := cable.communicate()[0]:
            pytest.skip(f"needs veth devices: {answer}")
        for name, address in ADDRESSES.items():
            self.run("sh", "-c", f"ip addr add {address}/24 dev eth0 && ip link set eth0 up", node=name)
        # The kernel reports a carrier up to a second later, and MPI ignores a link without one.
        wait_for(lambda: all("state UP" in self.run("ip", "link", "show", "eth0", node=name) for name in ADDRESSES))

    def enter(self, node="n1", cwd=None):
        return ["nsenter", "--net", "--uts", "--ipc", "--mount", f"--target={self.pids[node]}", f"--wd={cwd or '/'}"]

    def start(self, *command, node="n1", env=None, cwd=None, **options):
        return start([*self.enter(node), "env", "-C", cwd or self.folder, *command], self.env | (env or {}), **options)

    def run(self, *command, code=0, **options):
        return finish(self.start(*command, **options), code)

    def bytes_sent(self):
        """From the second node to the first."""
        return int(re.search(r"eth0:\s*(\d+)", Path(f"/proc/{self.pids['n1']}/net/dev").read_text())[1])

    def remote_shell(self):
        """Stands in for ssh, and like it gives the command a bare environment."""
        path = self.folder / "remote-shell"
        lines = ["#!/bin/sh", 'while [ "${1#-}" != "$1" ]; do shift; done', "shift"]
        path.write_text(
            "\n".join([*lines, f'exec env -i PATH="{_PATH}" {shlex.join(self.enter("n2"))} sh -c "$*"', ""])
        )
        path.chmod(0o755)
        return str(path)


class Slurm(ExitStack):
    def __init__(self, nodes):
        super().__init__()
        self.nodes, self.folder = nodes, nodes.folder

    def boot(self, node_lines=("", ""), more_lines=()):
        need("slurmctld", "slurmd", "munged", "mungekey", "sbatch")
        folder, run = self.folder, self.nodes.run
        for name in ("state", *ADDRESSES):
            (folder / name).mkdir()
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"n1({ADDRESSES['n1']})",
            "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job waits for its credential to lapse
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "MessageTimeout": 60,
            "MailProg": "/bin/true",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        for (name, address), own in zip(ADDRESSES.items(), node_lines, strict=True):
            lines.append(f"NodeName={name} NodeAddr={address} CPUs=8 {own}")
        lines += ["PartitionName=test Nodes=ALL Default=YES", *more_lines]
        (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
        self.nodes.env["SLURM_CONF"] = str(folder / "slurm.conf")

        run("mungekey", "--create", "--keyfile", folder / "key")
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        self._daemon("n1", "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists)
        self._daemon("n1", "slurmctld", "-D")
        for name in ADDRESSES:
            self._daemon(name, "slurmd", "-D", "-N", name)
        wait_for(
            lambda: self.nodes.start("sinfo", "-hp", "test", "-o", "%D %t").communicate()[0] == "2 idle\n", pause=0.2
        )
        self.callback(self.clear)

    def _daemon(self, node, *command):
        with (self.folder / f"{command[0]}-{node}.log").open("w") as log:
            daemon = self.enter_context(self.nodes.start(*command, node=node, stdout=log))
        self.callback(daemon.terminate)

    def clear(self):
        self.nodes.run("scancel", "--me")
        wait_for(lambda: not self.nodes.run("squeue", "-h"), pause=0.2)

    def submit(self, *arguments, cwd, ranks_per_node=1, **env):
        env |= {"PRETRAIN_RANKS_PER_NODE": ranks_per_node, "PRETRAIN_GPUS_PER_NODE": 0}
        env = {name: str(value) for name, value in env.items()}
        return Job(
            self.nodes, self.nodes.run(ROOT / "slurm" / "submit", "--parsable", *arguments, env=env, cwd=cwd), cwd
        )


class Job:
    def __init__(self, nodes, answer, folder):
        self.nodes, self.id, self.folder = nodes, answer.split()[-1], folder

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.nodes.run("scontrol", "show", "job", self.id))[1]

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob(f"*-{self.id}.out"))

    def poll(self):
        """As a process's, for `wait_for`."""
        self.returncode = state if (state := self.field("JobState")) in _ENDED else None
        return self.returncode

    def communicate(self):
        return self.log(), None

    def warn(self):
        """Send what Slurm sends before the time limit, and wait until the job is back in the queue."""
        restarts = self.field("Restarts")
        self.nodes.run("scancel", "--batch", "--signal=USR1", self.id)
        wait_for(lambda: self.field("Restarts") != restarts, self, pause=0.2)

    def finish(self, state="COMPLETED"):
        assert wait_for(self.poll, pause=0.2) == state, self.log()
        return self.log()
