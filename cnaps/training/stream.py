"""The tasks of a run, in an order that depends on neither the workers, the ranks nor a resume."""

import logging
import signal
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader

from cnaps.compute import ranks
from cnaps.config.recipe import Recipe
from cnaps.model import CNAPs
from cnaps.training.domains import new_domain
from episodes import Episode, Episodes
from episodes.batches import as_batch, start_resizing
from episodes.files import STOP_SIGNALS
from episodes.preprocessing import Preprocessing
from episodes.sampling.seeding import seeded_globals
from episodes.tasks import count_tasks, each_episode

logger = logging.getLogger("cnaps")


def task_rng(seed: int, index: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, index, *purpose.encode()])


@contextmanager
def seeded(device: torch.device, seed: int, index: int, purpose: str) -> Iterator[None]:
    """Seeds the global generators for a while, since a user's parts may draw from them."""
    number = int(task_rng(seed, index, purpose).integers(2**62))
    # torch.manual_seed would also seed, for good, the devices that aren't forked.
    with seeded_globals(number), ExitStack() as restore:
        if device.type == "cuda":
            restore.enter_context(torch.random.fork_rng([device]))
            torch.cuda.default_generators[device.index].manual_seed(number)
        elif device.type == "mps":
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(number)
        yield


@dataclass(frozen=True)
class Preparation:
    """Turns an episode's images into tensors at one of `sizes`, with a share of them in a new domain."""

    sizes: Sequence[int]
    preprocessing: Preprocessing
    new_domains: float
    seed: int

    @classmethod
    def of(cls, model: CNAPs, recipe: Recipe) -> Self:
        sizes = recipe.image_sizes or (model.image_size,)
        return cls(sizes, model.preprocessing, recipe.new_domains, recipe.seed)

    def __call__(self, episode: Episode, index: int) -> Episode:
        rng = task_rng(self.seed, index, "images")
        settings = replace(self.preprocessing, image_size=int(rng.choice(self.sizes)), draft=False)
        # Floats from 0 to 1 become bytes, and normalised ones stay as they are.
        support, query = (
            start_resizing(as_batch(part), settings)() for part in (episode.support, episode.query)
        )
        if rng.random() < self.new_domains and support.dtype == query.dtype == torch.uint8:
            support, query = new_domain(torch.cat([support, query]), rng).split([len(support), len(query)])
        return replace(episode, support=support, query=query)


def possible_steps(tasks: Iterable[Any], recipe: Recipe) -> int:
    """The recipe's steps, or with a warning the fewer that the tasks are known to last for."""
    count, per_step = count_tasks(tasks), recipe.tasks_per_step
    if count is None or count >= recipe.steps * per_step:
        return recipe.steps
    if count < per_step:
        raise ValueError(f"there are too few episodes for one step of {per_step} tasks")
    logger.warning(
        f"the {count} episodes last for only {count // per_step} of {recipe.steps} steps: give "
        f"{recipe.steps * per_step} of them, or a source without an end"
    )
    return count // per_step


def my_tasks(
    tasks: Iterable[Any], numbers: range, per_step: int, prepare: Preparation, workers: int
) -> Generator[Episode, None, None]:
    """This process's share of the tasks with these numbers. It ends early if `tasks` does."""
    if not isinstance(tasks, Episodes):
        source = each_episode(tasks)
        for index in range(numbers.stop):
            # Other libraries' samplers draw from the global generators, which differ by rank and by resume.
            with seeded(torch.device("cpu"), prepare.seed, index, "source"):
                drawn = next(source, None)
            if drawn is None:
                break
            if index in numbers and ranks.is_mine(index % per_step):
                yield prepare(drawn, index)
        return
    loader: DataLoader = DataLoader(
        range(numbers.stop),  # type: ignore[arg-type]
        collate_fn=partial(_prepared, tasks, prepare),
        batch_size=None,
        sampler=(index for index in numbers if ranks.is_mine(index % per_step)),
        num_workers=workers,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),
    )
    loaded = iter(loader)
    try:
        for task in loaded:
            if isinstance(task, Exception):
                raise task
            yield task
    finally:
        if workers:  # they ignore SIGTERM, so Python couldn't end them at exit
            loaded._shutdown_workers()  # type: ignore[attr-defined]  # noqa: SLF001


def _prepared(episodes: Episodes, prepare: Preparation, index: Any) -> Episode | Exception:
    try:
        return prepare(episodes[index], index)
    except (ValueError, OSError, MemoryError) as error:
        return error  # raised in a worker, it would reach the user inside a traceback


def _leave_signals_to_the_trainer(worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
