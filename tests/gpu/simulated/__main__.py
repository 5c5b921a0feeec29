"""`python -m tests.gpu.simulated -m MODULE ARGUMENT...` runs a module on the simulated device."""

import runpy
import sys

from tests.gpu.simulated import simulated_gpu

if sys.argv[1:2] != ["-m"]:
    sys.exit(__doc__)
del sys.argv[:2]
with simulated_gpu():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
