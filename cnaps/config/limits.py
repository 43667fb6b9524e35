"""The limit of each size and count. No torch here, so that a flag past its limit is refused at once."""

import errno
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

_SEEDS = (-(2**63), 2**64 - 1)

# The least and the most, by the name of the flag or argument. A setting may ask for more than the least.
LIMITS: dict[str, tuple[int, int]] = {
    "image_size": (1, 1024),
    "image_sizes": (1, 1024),
    "frozen_size": (1, 1024),
    "channels": (0, 1000),
    "way": (1, 100_000),
    "max_way": (1, 100_000),
    "shot": (0, 1_000_000),
    "query": (0, 1_000_000),
    "max_support": (1, 1_000_000),
    "min_images": (0, 1_000_000),
    "outsiders": (0, 1_000_000),
    "count": (1, 1_000_000),
    "audit": (1, 1_000_000),
    "heat_maps": (0, 1_000_000),
    "tasks": (1, 1_000_000),
    "valid_tasks": (0, 100_000),
    "samples": (1, 10_000),
    "chunk_size": (1, 1_000_000),
    "cache_gb": (0, 1_000_000),
    "workers": (0, 256),
    "steps": (0, 100_000_000),
    "tasks_per_step": (1, 10_000),
    "resplits": (0, 1000),
    "lite_images": (1, 1_000_000),
    "validate_every": (1, 10**18),
    "checkpoint_every": (1, 10**18),
    "patience": (0, 1_000_000),
    "unfreeze": (0, 1000),
    "inducing": (2, 4096),
    "softening": (0, 2),
    "random_features": (1, 8192),
    "mean_field": (0, 1000),
    "every": (1, 100_000_000),
    "rank": (1, 1000),
    "seed": _SEEDS,
    "split_seed": _SEEDS,
}

CONFIG_BYTES = 1_000_000
CONFIG_DEPTH = 16
CONFIG_VALUES = 20_000
CONFIG_VALUE_LENGTH = 5000

# torch raises a plain RuntimeError on the CPU and on MPS, and oneDNN doesn't even say why it failed.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|out of memory|not enough memory|bad_alloc|ALLOC_FAILED|failed to allocate"
    r"|could not create a primitive$|storage size calculation overflowed|is killed by signal: (Killed|Bus)"
    r"|unable to allocate shared memory",
    re.IGNORECASE,
)


def check_limits(settings: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse a number, alone or in a list, that is past the limit of its name. Anything else passes.

    Args:
        settings: Values by name, such as `{"samples": samples}` or `vars(self)`.
        prefix: What stands before the name in the message: "--" for flags.
    """
    for name in filter(LIMITS.__contains__, settings):
        least, most = LIMITS[name]
        given = settings[name]
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, Real) and not least <= value <= most:  # type: ignore[operator]
                bound = f"at least {least:,}" if value < least else f"at most {most:,}"
                raise ValueError(f"{prefix}{name} must be {bound}, not {value}")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, is a library's way to say that memory ran out."""
    if error is None:
        return False
    if isinstance(error, OSError | ValueError):  # their text may hold a user's own words
        said = getattr(error, "errno", None) == errno.ENOMEM
    else:
        said = isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))
    return said or is_out_of_memory(error.__context__)
