"""What depends on where the networks run: the size of chunks, transfers, and autocast."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

_CHUNK, _MOST_CHUNKS = 32, 8
# A GPU takes a usual chunk for each so many bytes, which leaves room for training a ViT-B's FiLM.
_BYTES_A_CHUNK = 8e9


def chunk_size_on(device: torch.device) -> int:
    """How many images go through a network at once, unless the user says."""
    if device.type != "cuda":
        return _CHUNK
    room = int(torch.cuda.get_device_properties(device).total_memory / _BYTES_A_CHUNK)
    return _CHUNK * min(max(room, 1), _MOST_CHUNKS)


def sent(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`. From pinned memory, the copy joins a GPU's queue and doesn't wait for it."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def check_full_precision(dtype: torch.dtype) -> None:
    if dtype.itemsize < 4:
        raise ValueError(
            f"these weights are {dtype}, and heads need float32: leave them uncast, and set "
            "model.precision = 'bfloat16' to run the backbone in half precision"
        )


@contextmanager
def outside_transforms() -> Iterator[None]:
    """For work that has no gradient and reads tensors as arrays, which `torch.func` otherwise forbids."""
    with torch._C._DisableFuncTorch():  # noqa: SLF001
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """Heads need float32 to factorise their systems. A backbone follows `precision` alone."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
