"""The CUDA sources, built for the host under AddressSanitizer, behind the real launcher."""

import ctypes
import itertools
import os
import subprocess
from pathlib import Path

import torch

from ttn_fast.kernels import cuda, kl_topk, kl_topk_gpu

TYPES, WIDTHS, SWITCH = list(cuda.TYPES), [8, 1], [False, True]

# source → kernel → the choices for each template parameter. Launching any other variant fails.
KERNELS = {
    "sigmoid_cross_entropy": {"loss_and_gradient": [TYPES, WIDTHS]},
    "dropout": {"mask": [TYPES, WIDTHS]},
    "sgd_update": {"update": [TYPES, TYPES, WIDTHS]},
    "crop_flip_normalise": {"crop": [TYPES]},
    "crop_resize": {"crop": [TYPES]},
    "kl_topk": {"scan": []},
    "resize_planes": {"resize": []},
    "bias_relu_pool_lrn": {
        "forward": [TYPES, WIDTHS, [3, 0], SWITCH],
        "backward_to_maxima": [TYPES, WIDTHS, SWITCH],
        "backward_through_pool": [TYPES, WIDTHS],
        "bias_relu": [TYPES, WIDTHS],
        "bias_relu_backward": [TYPES, WIDTHS],
    },
}
_COMPILER = (
    "g++ -std=c++17 -O1 -fsanitize=address,alignment -fno-sanitize-recover -fno-strict-aliasing -fcf-protection=none"
)


def variants(source):
    choices = KERNELS[source].items()
    return [cuda.instance_name(kernel, one) for kernel, each in choices for one in itertools.product(*each)]


class KernelFault(Exception):
    pass


class HostGpu:
    def __init__(self, folder, source_code=cuda.source_code):
        self._folder, self._source_code, self._servers = folder, source_code, {}
        self.launches = 0

    def install(self, monkeypatch):
        """From here on, the operators take every tensor for a GPU's."""
        monkeypatch.setattr(cuda, "is_gpu", lambda device: True)
        monkeypatch.setattr(cuda, "why_unavailable", lambda: "")
        monkeypatch.setattr(cuda, "_failures", {torch.device("cpu"): {}})
        monkeypatch.setattr(cuda, "run", self.run)
        monkeypatch.setattr(kl_topk, "_gpu_of", lambda *matrices: torch.device("cpu"))
        monkeypatch.setattr(kl_topk_gpu, "has_room", lambda device: True)

    def run(self, source, name, grid, arguments):
        self.launches += 1
        server = self._servers.get(source) or self._servers.setdefault(source, self._start(source))
        server.stdin.write(f"{name}\n{grid} {cuda.BLOCK} {len(arguments)} ".encode())
        for value in arguments:
            server.stdin.write(_encoded(value))
        server.stdin.flush()
        for tensor in (value for value in arguments if isinstance(value, torch.Tensor)):
            if not (is_output := server.stdout.read(1)):
                raise KernelFault(self._servers.pop(source).communicate()[1].decode())
            if is_output[0]:
                server.stdout.readinto(_memory(tensor))

    def close(self):
        for server in self._servers.values():
            server.communicate()

    def _start(self, source):
        if not (program := self._folder / source).exists():
            table = ", ".join(f'{{"{name}", launcher({name})}}' for name in variants(source))
            # The namespace gives shared arrays internal linkage, without which ASan does not guard them.
            code = f'#include "shim.h"\nnamespace {{\n{self._source_code(source)}\n}}\n#include "server.h"\n'
            own = program.with_suffix(f".{os.getpid()}")  # another worker may be building it too
            command = [*_COMPILER.split(), "-I", Path(__file__).parent, "-xc++", "-", "-o", own]
            subprocess.run(command, input=f"{code}int main() {{ serve({{{table}}}); }}".encode(), check=True)
            own.replace(program)
        options = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=512"}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([program], env=os.environ | options, **pipes)


def _memory(tensor):
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _encoded(value):
    if value is None:
        return b"null 0 0\n"
    if isinstance(value, torch.Tensor):
        kind = str(value.dtype).removeprefix("torch.")
        return f"{kind}* {value.nbytes} {value.data_ptr() % 16}\n".encode() + bytes(_memory(value))
    return f"{value.dtype} {value.nbytes} 0\n".encode() + value.tobytes()
