"""Joins the job, sums over it, and prints what each rank knows. An argument asks for a tensor's sum as well."""

import json
import os
import sys

import psutil

from pretrain.parallel import connect, launcher


def listening():
    return {(each.laddr.ip, each.laddr.port) for each in psutil.Process().net_connections() if each.status == "LISTEN"}


inherited = listening()  # MPICH's mpirun leaves its own socket open in the ranks
group = connect()
facts = {"rank": group.rank, "local_rank": group.local_rank, "sum": group.sum([group.rank + 1])[0]}
facts |= {"host": group.hosts[group.rank], "control": launcher.detect().control, "cores": group.cores}
if sys.argv[1:]:
    import torch

    transport, tensor = group.transport(torch.device("cpu")), torch.full((1 << 20,), group.rank + 1.0)
    transport.all_reduce(tensor)()
    facts |= {"transport": transport.name, "tensor": tensor.unique().tolist()}
facts |= {"listening": sorted({address for address, _ in listening() - inherited}), "ucx": os.environ.get("UCX_TLS")}
everyone = group.gather(facts)
if group.rank == 0:
    with open(os.environ["PROBE_FILE"], "w") as file:
        json.dump(everyone, file)
group.close()
