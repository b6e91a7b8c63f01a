import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

# Threads are the same on any processor, and without them the kernels compile in under half the time.
SCRIPT = """
import sys, pytest
from ttn_fast.kernels import jit

real = jit.jit
jit.jit = lambda parallel=False, **options: real(**options)
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.skipif(not get_host_cpu_features().get("avx512f"), reason="without AVX-512, tests/kernels is this test")
def test_the_kernels_pass_when_compiled_without_avx512():
    kernels = Path(__file__).parent / "kernels"
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    environment["NUMBA_CACHE_DIR"] = str(kernels / "__pycache__")  # Numba would take these for the threaded kernels
    command = [sys.executable, "-c", SCRIPT, "-qx", "-n0", kernels, "-k", "numba and not fp16"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
