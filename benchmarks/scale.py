"""An estimate, not a measurement, of data-parallel efficiency on many GPUs: `python -m benchmarks.scale`.

Bytes, buckets and FLOPs are the product's own. The speeds of GPUs and network are assumptions, and flags.
"""

import argparse
import math

import numpy as np
import torch

from pretrain.data import Batch
from pretrain.model import ModelConfig, build_model, named_config
from pretrain.model.flops import necessary_flops
from pretrain.parallel.buffers import BUCKET_ELEMENTS

GPUS, GPUS_A_NODE, LENGTH = (8, 64, 256, 1024), 8, 128
CONTROL_MESSAGES = 4  # tests/run/test_traffic.py counts them


def efficiency(config: ModelConfig, samples: int, options: argparse.Namespace) -> tuple[int, list[float]]:
    """The parameters, and for each count of GPUs the share of a step that is spent computing."""
    with torch.device("meta"):
        model = build_model(config)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    buckets, last = (math.ceil(count / BUCKET_ELEMENTS) for count in (parameters, model.decoder[0].numel()))
    ids, targets = np.zeros(LENGTH, np.int64), np.arange(1, round(0.15 * LENGTH) + 1)
    sample = Batch(ids, ids, np.arange(LENGTH), np.array([0, LENGTH]), targets, targets, ids[:1])
    compute, shares = samples * necessary_flops(config, sample) / (options.tflops * 1e12), []
    for gpus in GPUS:
        latency = 2 * math.log2(gpus) * options.hop_microseconds / 1e6
        bandwidth = 1e9 * (options.node_gb if gpus <= GPUS_A_NODE else options.network_gb)
        bucket = latency + 2 * (gpus - 1) / gpus * 2 * BUCKET_ELEMENTS / bandwidth
        # The backward pass hides what it can, but the word table's gradient is only complete at its end.
        exposed = max(last * bucket, buckets * bucket - 2 / 3 * compute) + CONTROL_MESSAGES * latency
        shares.append(compute / (compute + exposed))
    return parameters, shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tflops", type=float, default=400, help="that one GPU sustains")
    parser.add_argument("--node-gb", type=float, default=300, help="allreduce bus bandwidth within a node, in GB/s")
    parser.add_argument("--network-gb", type=float, default=150, help="the same between nodes")
    parser.add_argument("--hop-microseconds", type=float, default=15, help="the latency of one level of a tree")
    options = parser.parse_args()
    print("| Model | Gradient | Buckets | Samples a GPU |", " | ".join(f"{gpus:,} GPUs" for gpus in GPUS), "|")
    print("|---" * (4 + len(GPUS)) + "|")
    for name, samples in [("base", 192), ("base", 32), ("large", 64)]:
        parameters, shares = efficiency(named_config(name), samples, options)
        size = f"{2 * parameters / 1e6:.0f} MB | {math.ceil(parameters / BUCKET_ELEMENTS)}"
        print(f"| `{name}` | {size} | {samples} |", " | ".join(f"{share:.0%}" for share in shares), "|")


if __name__ == "__main__":
    main()
