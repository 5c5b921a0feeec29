"""The kernels, compiled for 64-bit ARM and run by qemu-user, behind the interface of the native ones."""

import os
import struct
import subprocess
from pathlib import Path

import torch

from pretrain.kernels import Kernels
from pretrain.kernels.cpu import build

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_BYTES = 1 << 27


class ArmKernels(Kernels):
    """A call copies its tensors' storages into a file that both processes have mapped, and back."""

    def __init__(self, folder: Path) -> None:
        library, server, shared = folder / "kernels.so", folder / "server", folder / "shared"
        flags = [*build.FLAGS, "-mcpu=neoverse-n1", "-fopenmp"]
        subprocess.run([COMPILER, *flags, *build.SOURCES.glob("*.c"), "-lm", "-o", library], check=True)
        subprocess.run([COMPILER, Path(__file__).with_name("arm_server.c"), "-o", server], check=True)
        self._shared = torch.from_file(str(shared), shared=True, size=_BYTES, dtype=torch.uint8)
        emulator = [EMULATOR, "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
        command = [*emulator, server, library, shared, str(_BYTES)]
        env = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._base = int(self.process.stdout.readline())
        self.lanes, self.is_intel, self.bf16_unit = self.call("vector_lanes"), False, False

    def call(self, name, *arguments):
        copies, end, integers, reals = {}, 0, [], []
        for value in arguments:
            if isinstance(value, torch.Tensor):
                storage = value.untyped_storage()
                if storage.data_ptr() not in copies:
                    whole = torch.empty(0, dtype=torch.uint8).set_(storage)
                    copies[storage.data_ptr()] = end, whole, self._shared[end : end + len(whole)].copy_(whole)
                    end += len(whole) + -len(whole) % 64
                value = self._base + copies[storage.data_ptr()][0] + value.storage_offset() * value.itemsize
            (reals if isinstance(value, float) else integers).append(value or 0)
        integers, reals = integers + [0] * (24 - len(integers)), reals + [0] * (8 - len(reals))
        self.process.stdin.write(struct.pack("64s24q8d", name.encode(), *integers, *reals))
        self.process.stdin.flush()
        result = int(self.process.stdout.readline())
        for _, whole, copy in copies.values():
            whole.copy_(copy)
        return result
