"""The processes that torchrun starts, and the device that each uses. One process is the plain case."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

# Ranks wait while one of them works alone, and by default NCCL gives up after 10 minutes and gloo after 30.
# A rank that dies is noticed by torchrun, which needs no timeout for that.
_PATIENCE = timedelta(days=1)
_joins = itertools.count()


def pick_device(name: str = "auto") -> torch.device:
    """CUDA, MPS or the CPU, whichever comes first, unless one is named."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind, _, index = (
        next(kind for kind, there in available.items() if there) if name == "auto" else name
    ).partition(":")
    if kind not in available or (index and not index.isdigit()):
        raise ValueError(f"unknown device {name!r}: choose from auto, cpu, cuda, cuda:N and mps")
    if not available[kind]:
        raise ValueError(f"the device {name!r} is not available on this machine")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise ValueError(f"there is no GPU number {number}: this machine has {torch.cuda.device_count()}")
    return torch.device(kind, number)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, if it started this process."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1 or _in_group():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    store, number, size = _rendezvous()
    # A program may join again, and must not find the last group's addresses then.
    own = distributed.PrefixStore(f"cnaps/{next(_joins)}", store)
    distributed.init_process_group(backend, store=own, rank=number, world_size=size, timeout=_PATIENCE)
    yield
    # Not after an error: under NCCL this waits for the other ranks, which wait for this one.
    distributed.destroy_process_group()


@cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(distributed.rendezvous("env://"))


def rank() -> int:
    return distributed.get_rank() if _in_group() else 0


def count() -> int:
    return distributed.get_world_size() if _in_group() else 1


def is_mine(index: int) -> bool:
    """Whether this process takes the item with this number."""
    return index % count() == rank()


def summed(values: Tensor) -> Tensor:
    """The sum over processes, in place."""
    if _in_group():
        # A user's own group may serve one kind of device only, and none serves MPS.
        kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
        reachable = (
            values if values.device.type in kinds else values.to("cpu" if "cpu" in kinds else kinds[0])
        )
        distributed.all_reduce(reachable)
        values.copy_(reachable)
    return values


def gathered(items: list[Any]) -> list[Any]:
    """Every process's items, in the order of the ranks."""
    if not _in_group():
        return items
    lists: list[Any] = [None] * count()
    distributed.all_gather_object(lists, items)
    return [item for each in lists for item in each]


def from_first(function: Any) -> Any:
    """Call `function` on rank 0 alone. Every process gets its result, or its error."""
    outcome: list[Any] = []
    if rank() == 0:
        try:
            outcome.append(function())
        except (ValueError, OSError) as error:
            outcome.append(error)
    (result,) = gathered(outcome)
    if isinstance(result, Exception):
        raise result
    return result


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
