"""Running a per-image function over many images in bounded memory."""

from collections.abc import Callable, Iterator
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

    def map(self, function: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
        """`function(batch)` [N, ...], for a function that treats each image alone."""
        if self.lite is not None and self.lite < len(batch) and torch.is_grad_enabled():
            return self._map_lite(function, batch, self.lite)

        def run(part: slice) -> Tensor:
            return function(batch[part])

        if torch.is_grad_enabled():
            return torch.cat([self.call(run, part) for part in self.slices(len(batch))])
        # One output buffer: small results kept between large temporaries would fragment the heap.
        output = None
        for part in self.slices(len(batch)):
            values = run(part)
            if len(values) == len(batch):
                return values
            if output is None:
                channels_last = torch.channels_last if values.ndim == 4 else torch.contiguous_format
                shape = (len(batch), *values.shape[1:])
                output = torch.empty(
                    shape, dtype=values.dtype, device=values.device, memory_format=channels_last
                )
            output[part] = values
        assert output is not None
        return output

    def _map_lite(self, function: Callable[[Tensor], Tensor], batch: Batch, kept: int) -> Tensor:
        # Each call draws afresh: nested estimates are unbiased only if they are independent.
        order = torch.randperm(len(batch))
        plain = replace(self, lite=None, recompute=kept > self.size)
        chosen = plain.map(function, _Subset(batch, order[:kept]))
        with torch.no_grad():
            others = plain.map(function, _Subset(batch, order[kept:]))
        chosen = chosen.detach() + (chosen - chosen.detach()) * (len(batch) / kept)
        return torch.cat([chosen, others])[order.argsort().to(chosen.device)]


@dataclass(frozen=True)
class _Subset:
    batch: Batch
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: slice) -> Tensor:
        return self.batch[self.indices[index]]
