"""A step as one CUDA graph. On a fast GPU, launching its kernels one by one takes longer than running them.

This follows torch's rules for capture, with DDP's stricter ones: eleven eager steps first, on the stream that captures.
"""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from ttn_fast.config.settings import ModelSettings, TrainSettings
from ttn_fast.kernels import cuda, selftest
from ttn_fast.train.optimisers import OPTIMISERS
from ttn_fast.utils.devices import DTYPES
from ttn_fast.utils.streams import background_paused

WARM_UP = 11


class Graphed:
    """Calls `step`, and after the warm-up replays it. The warm-up steps count as training.

    `step` must never wait for the GPU, must keep all its state in tensors that it changes in place, and must take the
    same shapes every time.
    """

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self._step, self._device, self._stream = step, device, torch.cuda.Stream(device)
        self._calls = 0

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._calls += 1
        with torch.cuda.device(self._device):
            if self._calls <= WARM_UP:
                return self._eagerly(inputs)
            if self._calls == WARM_UP + 1:
                self._capture(inputs)
            for kept, given in zip(self._inputs, inputs, strict=True):
                kept.copy_(given)
            self._graph.replay()
            return self._output.clone()  # the next replay writes over it

    def close(self) -> None:
        """NCCL cannot shut down while a graph still holds its all-reduce."""
        if hasattr(self, "_output"):
            self._graph.reset()

    def _eagerly(self, inputs: tuple[Tensor, ...]) -> Tensor:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            output = self._step(*inputs)
        main.wait_stream(self._stream)
        return output

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        gc.collect()  # an earlier graph that was collected during the capture would spoil it
        self._inputs, self._graph = [torch.zeros_like(tensor) for tensor in inputs], torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by NCCL's watchdog or the checkpoints' thread would spoil the capture.
        with background_paused(), torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._output = self._step(*self._inputs)


def why_eager(
    model: ModelSettings, settings: TrainSettings, device: torch.device, dtype: torch.dtype, has_ddp: bool
) -> str:
    """Why the step is not a CUDA graph. Empty if it is."""
    if device.type != "cuda":
        return "there is no GPU in use"
    if not settings.cuda_graph:
        return "as asked"
    if settings.compile:
        return "torch.compile runs the network"
    if model.is_pretrained:
        return "a pretrained backbone's code may wait for the GPU"
    if has_ddp and "nccl" not in torch.distributed.get_backend():
        return "only NCCL's all-reduce can be captured"
    if OPTIMISERS[settings.optimizer].reads_rate:
        return f"{settings.optimizer} takes its rate from the host"
    precision = next(name for name in DTYPES if DTYPES[name] == dtype)
    failed_kernels = [] if cuda.why_unavailable() else list(cuda.failures(device))
    test = [
        "ttn_fast.train.selftests:difference",
        model.backbone,
        bool(model.joint),
        settings.optimizer,
        precision,
        has_ddp,
        failed_kernels,
        *[model.crop_size] * model.is_timm,
    ]
    (result,) = selftest.results("the graphed step", {"graph": test}, device).values()
    return result.problem and f"it failed its self-test: {result.problem}"
