"""Seeding the global generators, from which other people's transforms and samplers draw."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed `random`, NumPy and torch's CPU generator for a while, and then put them back as they were."""
    with torch.random.fork_rng([]), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        # All three are Mersenne Twisters, so the same seed could give them the same numbers.
        random.seed(f"random {seed}")
        np.random.seed(np.random.SeedSequence(seed).generate_state(4))
        yield
