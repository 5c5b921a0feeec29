"""slurm/submit's --mem, on real Slurm daemons that count memory. The jobs are held, so none of it is used."""

import tempfile
from pathlib import Path

import pytest

from tests.cluster.nodes import Nodes, Slurm

NODES = ("RealMemory=512000", "RealMemory=64000 MemSpecLimit=4000 Features=old")
MORE = (
    *("SelectType=select/cons_tres", "SelectTypeParameters=CR_Core_Memory"),
    *("PartitionName=small Nodes=n2", "PartitionName=capped Nodes=n1 MaxMemPerNode=100000"),
)


@pytest.fixture(scope="module")
def site():
    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        nodes.boot()
        with Slurm(nodes) as slurm:
            slurm.boot(NODES, MORE)
            yield slurm


@pytest.mark.parametrize(
    ("options", "env", "megabytes"),
    [
        ([], {}, 131_072),
        (["--partition=small"], {}, 60_000),
        (["-psmall"], {"SBATCH_PARTITION": "test"}, 60_000),
        ([], {"SBATCH_PARTITION": "small"}, 60_000),
        (["--nodes=2"], {}, 60_000),
        (["--constraint=old"], {}, 60_000),
        (["--partition=capped"], {}, 100_000),
    ],
)
def test_a_job_asks_for_the_most_memory_that_it_can_get(site, tmp_path, options, env, megabytes):
    job = site.submit("--hold", *options, "one-node", cwd=tmp_path, ranks_per_node=8, PRETRAIN_CPUS_PER_RANK=1, **env)
    assert job.field("MinMemoryNode") == (f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G")
    assert site.nodes.run("squeue", "-ho", "%i").split() == [job.id]
    site.clear()


def test_a_job_for_nodes_that_are_out_of_service_is_queued(site, tmp_path):
    site.nodes.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=repair")
    job = site.submit("--partition=small", "one-node", cwd=tmp_path, ranks_per_node=8, PRETRAIN_CPUS_PER_RANK=1)
    assert (job.field("JobState"), job.field("MinMemoryNode")) == ("PENDING", "60000M")
    site.clear()
    site.nodes.run("scontrol", "update", "NodeName=n2", "State=RESUME")
