"""Where PyTorch learns, and how arrays get there without a wait."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kifumill_core.system.allocator import reuse_freed_memory
from kifumill_core.system.cuda import prepare_gpu
from kifumill_core.system.errors import KifumillError
from trainer.backends.splitting import own_share

_AMPERE = (8, 0)
"""The first GPUs with bf16 and TF32."""


class TorchDevice:
    """The CPU for a `gpu` of -1, at the nearest to `learner.precision` that the device offers."""

    def __init__(self, gpu: int, precision: str) -> None:
        self.on_gpu = gpu >= 0
        self.place = torch.device("cuda", gpu) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            self.precision = _open_gpu(gpu, precision)
        else:
            self.precision = "bf16" if precision == "bf16" else "fp32"
            reuse_freed_memory()
        name = f"GPU {gpu}" if self.on_gpu else "the CPU"
        self.description = f"PyTorch on {name}, {self.precision}"

    def mixed_precision(self) -> AbstractContextManager[Any]:
        """Within it, products run in bf16 if that is the precision. Weights stay in float32."""
        return torch.autocast(self.place.type, torch.bfloat16, enabled=self.precision == "bf16")

    @contextmanager
    def within_own_share(self) -> Iterator[None]:
        """Within it, PyTorch takes no more of a GPU than `own_share`."""
        if not self.on_gpu:
            yield
            return
        cuda, gpu = torch.cuda, self.place.index
        free, total = cuda.mem_get_info(gpu)
        users_limit = cuda.get_per_process_memory_fraction(gpu)
        share = own_share(cuda.memory_reserved(gpu) + free) / total
        cuda.set_per_process_memory_fraction(min(share, users_limit), gpu)
        try:
            yield
        finally:
            cuda.set_per_process_memory_fraction(users_limit, gpu)

    def upload(self, array: np.ndarray) -> Tensor:
        """On a GPU this only queues a copy, from pinned memory that PyTorch reuses."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.place, non_blocking=True) if self.on_gpu else tensor

    def weight(self, array: np.ndarray) -> Tensor:
        """A copy. A kernel of (3, 3, in, out) lies in memory as (out, 3, 3, in): channels last."""
        tensor = torch.tensor(array)
        if tensor.ndim == 4:
            tensor = tensor.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
        return tensor.to(self.place)


def to_host(tensor: Tensor) -> np.ndarray:
    """A NumPy copy. On a GPU it waits for the work that makes the tensor."""
    return np.array(tensor.detach().cpu().numpy(), order="C")


def _open_gpu(gpu: int, precision: str) -> str:
    if prepare_gpu(gpu).capability < _AMPERE:
        precision = "fp32"
    if gpu >= torch.cuda.device_count():
        raise KifumillError(
            f"PyTorch {torch.__version__} cannot use GPU {gpu}: run `kifumill setup --gpu --torch`"
        )
    torch.cuda.set_device(gpu)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    return "bf16" if precision == "auto" else precision
