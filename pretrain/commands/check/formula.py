"""A step's time and memory on GPUs that are not here.

The shares and bytes are fitted to the steps that were timed on one H100. docs/measurements.md has the errors.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from pretrain.commands.check.gpus import Gpu
from pretrain.config.settings import ComputeSettings
from pretrain.model import ModelConfig
from pretrain.model.families.table import weight_shapes
from pretrain.model.flops import attention_flops, necessary_flops
from pretrain.model.memory import ROOM_FOR_GRAPHS, full_sequences, lasting_bytes, tokens_in, with_gradients
from pretrain.optim.muon import owners
from pretrain.optim.orthogonal import newton_schulz_flops
from pretrain.parallel.reducer import sums_well_in
from pretrain.plan.phase import Phase
from pretrain.run.micro_batches import micro_batch_count, stated_limit
from pretrain.trainer.precision import DTYPES

OF_PRODUCTS, OF_ATTENTION, OF_BANDWIDTH = 0.7, 0.2, 0.8  # the shares of a GPU's peaks that are reached
OF_MUON = 0.5  # a guess
FOR_SLOW_RANKS = 0.05  # with several GPUs
NETWORK, GPUS_A_NODE = 150, 8  # GB/s of an allreduce between nodes
_MOVES = 3.7  # bytes that the kernels between the products move, for each that the backward pass keeps
_LOGIT_BYTES, _UPDATE_BYTES = 8, 100  # that are moved for each logit, and for each parameter
_BYTES_A_WORD = 8192 * 2  # of the logits that exist at once. The module of the GPU kernels needs Triton to be imported
_HOST_SECONDS, _HOP_SECONDS = 3e-3, 15e-6  # for each micro-batch, and each level of a collective's tree
_WITHOUT_OUR_KERNELS = 2.5  # times the bytes: a guess
_IN_FP32 = 15  # times the products' time, without tensor cores


@dataclass(frozen=True)
class Formula:
    config: ModelConfig
    compute: ComputeSettings
    gpu: Gpu
    gpus: int

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(each) for each in weight_shapes(self.config).values()]

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self._shapes))

    @property
    def has_our_kernels(self) -> bool:
        compute = self.compute
        return (
            self.config.on_fast_path and compute.compile and compute.precision != "fp32" and compute.engine == "torch"
        )

    @property
    def has_graphs(self) -> bool:
        return self.has_our_kernels and self.compute.cuda_graphs and not self.compute.activation_checkpointing

    @property
    def layer_bytes(self) -> float:
        """What a layer keeps of each token for the backward pass."""
        kept = 16 * self.config.hidden_size + 2 * self.config.feed_forward_columns
        return kept * (1 if self.has_our_kernels else _WITHOUT_OUR_KERNELS)

    def micro_batches(self, phase: Phase, samples: int) -> int:
        """On each GPU, as the run would choose."""
        per_token = with_gradients(self.layer_bytes * self.config.num_hidden_layers, self.config)
        room = self.gpu.gibibytes * 2**30, lasting_bytes(self.parameters), self._logit_bytes
        fitting = max(1, tokens_in(*room, per_token, self.has_graphs) // phase.data.max_seq_length)
        return micro_batch_count(phase.batch, samples, stated_limit(phase, self.gpus) or fitting, self.gpus)

    def memory(self, tokens: int) -> tuple[float, float]:
        """Bytes on each GPU for a micro-batch: those that it needs, and the most that CUDA graphs take if they fit."""
        config, layers = self.config, self.config.num_hidden_layers
        per_token = with_gradients(self.layer_bytes * layers, config)
        if self.compute.activation_checkpointing:
            per_token += 4 * config.hidden_size * layers - self.layer_bytes * (layers - 1)
        passing, lasting = tokens * per_token + self._logit_bytes, lasting_bytes(self.parameters)
        most = min(lasting + passing * ROOM_FOR_GRAPHS, self.gpu.gibibytes * 2**30) if self.has_graphs else 0
        return lasting + passing, max(lasting + passing, most)

    def step_seconds(self, phase: Phase, samples: int, mask_rate: float) -> float:
        """Every sample is taken for one sequence of full length."""
        config, count = self.config, self.micro_batches(phase, samples)
        peak = self.gpu.teraflops * 1e12 / (_IN_FP32 if self.compute.precision == "fp32" else 1)
        bandwidth, length = OF_BANDWIDTH * self.gpu.bandwidth * 1e9, phase.data.max_seq_length
        sample = full_sequences(1, length, targets=max(1, round(mask_rate * length)))
        attention = attention_flops(config, sample)
        moved = _MOVES * length * self.layer_bytes * config.num_hidden_layers
        moved += _LOGIT_BYTES * len(sample.labels) * config.vocab_size
        each = ((necessary_flops(config, sample) - attention) / OF_PRODUCTS + attention / OF_ATTENTION) / peak
        passes = math.ceil(samples / self.gpus) * (each + moved / bandwidth)
        passes *= 4 / 3 if self.compute.activation_checkpointing else 1

        update = _UPDATE_BYTES * self.parameters / bandwidth / (self.gpus if self.compute.zero else 1)
        if phase.optimizer.optimizer == "muon":
            update += self._muon_seconds
        alone = passes + count * _HOST_SECONDS + update
        return alone if self.gpus == 1 else alone * (1 + FOR_SLOW_RANKS) + self._exchange(passes / count, count)

    @cached_property
    def _muon_seconds(self) -> float:
        """Those of the GPU with the largest share, and of the exchanges: fp32 momenta under ZeRO, and bf16 updates."""
        shapes = weight_shapes(self.config).items()
        matrices = [each for name, each in shapes if len(each) == 2 and not re.search("embeddings|decoder", name)]
        shares = Counter[int]()
        for shape, owner in zip(matrices, owners(matrices, self.gpus), strict=True):
            shares[owner] += newton_schulz_flops(*shape)
        sent = sum(map(math.prod, matrices)) * (6 if self.compute.zero else 4)
        return max(shares.values()) / (OF_MUON * self.gpu.teraflops * 1e12) + sent * self._a_byte

    @property
    def _a_byte(self) -> float:
        """The seconds that an all-gather takes for it."""
        link = min(self.gpu.link, NETWORK) if self.gpus > GPUS_A_NODE else self.gpu.link
        return (self.gpus - 1) / self.gpus / (link * 1e9)

    def _exchange(self, micro_batch_seconds: float, micro_batches: int) -> float:
        """The backward pass hides what it can, but the word table's gradient is only complete at its end."""
        compute, a_byte = self.compute, self._a_byte
        is_narrow = compute.allreduce_16_bit
        if is_narrow is None:
            is_narrow = sums_well_in(DTYPES[compute.wide_precision], self.gpus)
        gradient = 2 * a_byte * self.parameters * (2 if is_narrow and compute.precision != "fp32" else 4)
        words = gradient * self.config.vocab_size * self.config.embedding_width / self.parameters
        exposed = max(words, gradient - 2 / 3 * micro_batch_seconds) + 10 * math.log2(self.gpus) * _HOP_SECONDS
        exposed *= 1 if compute.allreduce_post_accumulation else micro_batches
        return exposed + 4 * a_byte * self.parameters * bool(compute.zero)

    @property
    def _logit_bytes(self) -> int:
        return _BYTES_A_WORD * self.config.vocab_size
