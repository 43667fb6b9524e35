"""Scoring a model on validation tasks, to choose its best weights."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from cnaps.compute import ranks
from cnaps.compute.sharing import view_of
from cnaps.features.cache import FeatureCache
from cnaps.model import CNAPs
from cnaps.training.episodic_step import Outcome
from cnaps.training.stream import seeded
from episodes import Episode, Episodes
from episodes.tasks import check_finite, each_episode


def finite_tasks(valid: Iterable[Any]) -> Sequence[Episode] | Episodes:
    check_finite(valid, "validation")
    with seeded(torch.device("cpu"), 0, 0, "validation tasks"):  # the same on every rank and resume
        tasks = valid if isinstance(valid, Episodes) else list(each_episode(valid))
    if not len(tasks):
        raise ValueError("there are no validation episodes")
    return tasks


@torch.no_grad()
def validate(model: CNAPs, tasks: Sequence[Episode] | Episodes) -> tuple[float, float | None]:
    """The mean accuracy and NLL over the tasks."""
    figures, model = [], with_cache(model)
    for index in my_share(len(tasks), "validating"):
        with seeded(next(model.parameters()).device, 0, index, "validation"):
            logits, true = answered(model, tasks[index])
        figures.append(
            (float((logits.argmax(1) == true).double().mean()), float(F.cross_entropy(logits, true)))
        )
    accuracy, nll = (math.fsum(column) / len(tasks) for column in zip(*ranks.gathered(figures), strict=True))
    return accuracy, nll if math.isfinite(nll) else None


@torch.no_grad()
def answered(model: CNAPs, task: Episode) -> tuple[Tensor, Tensor]:
    """The queries' logits [Q, way] and true columns [Q], on the CPU."""
    try:
        outcome = Outcome(model, task)
    except torch.linalg.LinAlgError:  # a head's solver met features that aren't finite
        classes = task.support_labels.unique()
        true = torch.searchsorted(classes, task.query_labels).cpu()
        return torch.full((len(true), len(classes)), math.nan), true
    return outcome.logits.cpu(), outcome.labels.cpu()


def with_cache(model: CNAPs) -> CNAPs:
    """A view in eval mode, in which tasks that share their FiLM embed an image once."""
    view = view_of(model).eval()
    view.cache = model.cache or FeatureCache()
    return view


def my_share(tasks: int, work: str) -> Iterable[int]:
    return progress(list(filter(ranks.is_mine, range(tasks))), work)


def progress(items: Sequence[Any], work: str) -> Iterable[Any]:
    return tqdm(items, desc=work, leave=False, delay=1, disable=ranks.rank() > 0)
