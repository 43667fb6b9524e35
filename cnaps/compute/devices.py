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


@contextmanager
def without_autocast() -> Iterator[None]:
    """Heads need float32 to factorise their systems. A backbone follows `precision` alone."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
