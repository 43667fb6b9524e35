"""Running a network over many images: in chunks of bounded memory, on a device, and without autocast."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


class Batch(Protocol):
    """A tensor [N, ...], or something that makes parts of one on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Chunks:
    """How a batch is split, and what is kept for the backward pass.

    Attributes:
        size: Images a chunk.
        recompute: Keep no activations, and run each chunk again in the backward pass. Exact.
        lite: Back-propagate through this many random images of a set (LITE). Unbiased. They are drawn
            from torch's generator.
    """

    size: int = 32
    recompute: bool = False
    lite: int | None = None

    def __post_init__(self) -> None:
        if self.size < 1 or (self.lite is not None and self.lite < 1):
            raise ValueError("the chunk size and LITE's number of images must be at least 1")

    @property
    def exact(self) -> "Chunks":
        """The same memory bound with exact gradients, for work that LITE cannot sample."""
        return replace(self, lite=None, recompute=self.recompute or self.lite is not None)

    def slices(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.size) for start in range(0, count, self.size))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    def map(self, function: Callable[[Tensor], Tensor], batch: Batch, rows: Tensor | None = None) -> Tensor:
        """`function(batch)` [N, ...], for a function that treats each image alone. `rows` picks some."""
        count = len(batch if rows is None else rows)
        parts: Iterable[slice | Tensor] = self.slices(count) if rows is None else rows.split(self.size)
        if torch.is_grad_enabled():
            if rows is None and self.lite is not None and self.lite < count:
                return self._map_lite(function, batch, self.lite)
            return torch.cat([self.call(lambda at: function(batch[at]), part) for part in parts])
        # One output buffer: small results kept between large temporaries would fragment the heap.
        output = None
        for place, part in zip(self.slices(count), parts, strict=True):
            values = function(batch[part])
            if len(values) == count:
                return values
            if output is None:
                layout = torch.channels_last if values.ndim == 4 else torch.contiguous_format
                shape = (count, *values.shape[1:])
                output = torch.empty(shape, dtype=values.dtype, device=values.device, memory_format=layout)
            output[place] = values
        assert output is not None
        return output

    def _map_lite(self, function: Callable[[Tensor], Tensor], batch: Batch, kept: int) -> Tensor:
        # Each call draws afresh: nested estimates are unbiased only if they are independent.
        order = torch.randperm(len(batch))
        plain = replace(self, lite=None, recompute=kept > self.size)
        chosen = plain.map(function, batch, order[:kept])
        with torch.no_grad():
            others = plain.map(function, batch, order[kept:])
        chosen = chosen.detach() + (chosen - chosen.detach()) * (len(batch) / kept)
        return torch.cat([chosen, others])[order.argsort().to(chosen.device)]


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
        if torch.cuda.is_initialized():
            stack.enter_context(_without_tf32())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default CUDA convolves float32 in TF32, which keeps three digits."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # reading this older flag is an error unless it agrees with the newer two
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before
