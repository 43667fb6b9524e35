"""Judging a model while it trains: its score on validation tasks, and whether it has diverged."""

import logging
import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from cnaps.adaptation.amounts import MOST_SHRINKAGE, shrinkage
from cnaps.compute import ranks
from cnaps.compute.sharing import view_of
from cnaps.features.cache import FeatureCache
from cnaps.model import CNAPs
from cnaps.training.episodic_step import Outcome
from cnaps.training.stream import seeded
from cnaps.training.updater import Updater
from episodes import Dataset, Episode, Episodes
from episodes.tasks import check_finite, count_tasks, each_episode

logger = logging.getLogger("cnaps")

_MAX_FAILED_STEPS = 20
# Both are far above what a healthy run reaches. Larger weights soon overflow when they are squared.
_MAX_WEIGHT = 1e4
_MAX_NLL = 1e4
_SUSPECT_WEIGHT = 20


def finite_tasks(valid: Iterable[Any]) -> Sequence[Episode] | Episodes:
    check_finite(valid, "validation")
    with seeded(torch.device("cpu"), 0, 0, "validation tasks"):  # the same on every rank and resume
        tasks = valid if isinstance(valid, Episodes) else list(each_episode(valid))
    if not len(tasks):
        raise ValueError("there are no validation episodes")
    return tasks


def validation_tasks(datasets: list[Dataset], count: int, model: CNAPs) -> Episodes:
    """Wider in way and shot than the training tasks, since the temperature is fitted on them."""
    images = min(len(dataset.members(c)) for dataset in datasets for c in range(len(dataset.classes)))
    query = max(1, min(5, images // 2))
    shot = (1, max(1, min(8, images - query)))
    size, resize = model.image_size, model.preprocessing.resize
    return Episodes(datasets, (2, 12), shot, query, image_size=size, resize=resize, length=count)


@torch.no_grad()
def validate(model: CNAPs, tasks: Sequence[Episode] | Episodes) -> tuple[float, float | None]:
    """The mean accuracy and NLL over the tasks."""
    figures, model = [], with_cache(model)
    for index in my_share(len(tasks), "validating"):
        with seeded(next(model.parameters()).device, 0, index, "validation"):
            logits, true = answered(model, tasks[index])
        right = (logits.argmax(1) == true).double()
        figures.append((float(right.mean()), float(F.cross_entropy(logits, true))))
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


@torch.no_grad()
def usual_shrinkage(model: CNAPs, tasks: Sequence[Episode] | Episodes, steps: int) -> float:
    """The most that FiLM draws images together in the first few tasks of its own domain."""
    found, view = [], with_cache(model)
    count = count_tasks(tasks)
    for index in range(min(8, steps, steps if count is None else count)):
        task = tasks[index]
        adapted = view.condition(task.support, task.support_labels).embed(task.support)
        found.append(shrinkage(view.embed(task.support), adapted[:, : model.backbone.width]))
    return min(max(0.0, *found), MOST_SHRINKAGE) if found else MOST_SHRINKAGE


def with_cache(model: CNAPs) -> CNAPs:
    """A view in eval mode, in which tasks that share their FiLM embed an image once."""
    view = view_of(model).eval()
    view.cache = model.cache or FeatureCache()
    return view


def my_share(tasks: int, work: str) -> Iterable[int]:
    return progress(list(filter(ranks.is_mine, range(tasks))), work)


def progress(items: Sequence[Any], work: str) -> Iterable[Any]:
    return tqdm(items, desc=work, leave=False, delay=1, disable=ranks.rank() > 0)


class Diverged(ValueError):
    def __init__(self, step: int, sign: str) -> None:
        super().__init__(f"training diverged at step {step}: {sign}. Start again with lower learning rates")


class DivergenceCheck:
    """Raises `Diverged`, in every process alike.

    Attributes:
        finite_task: This process's last task whose loss was finite.
    """

    def __init__(self, model: CNAPs, updater: Updater, steps: int) -> None:
        self._model, self._updater = model, updater
        self._failed, self._most_failed = 0, min(_MAX_FAILED_STEPS, steps)
        self._largest = max(_MAX_WEIGHT, 10 * updater.largest_weight())
        self._losses: list[float] = []
        self.finite_task: Episode | None = None

    def after_step(self, step: int, loss: float | None) -> None:
        self._failed = self._failed + 1 if loss is None else 0
        self._losses += [] if loss is None else [loss]
        if self._failed == self._most_failed:
            raise Diverged(step, f"the loss was not finite in {self._failed} steps in a row")
        if not (largest := self._updater.largest_weight()) <= self._largest:
            raise Diverged(step, f"a weight has become {largest:.3g}")

    def at_end(self, step: int) -> None:
        """The last update has met no task yet, and the steps before it may all have been skipped."""
        signs, task = [], self.finite_task
        if task is not None:
            assert isinstance(task.support, Tensor)
            device = next(self._model.parameters()).device
            with seeded(device, 0, step, "divergence"):
                logits, true = answered(self._model.eval().at_size(task.support.shape[-1]), task)
            is_flat = len(logits) > 1 and float(logits.softmax(1).std(0).max()) < 1e-6
            if not (nll := float(F.cross_entropy(logits, true))) <= _MAX_NLL:
                signs.append(f"the model's cross-entropy has become {nll:.3g}")
            elif is_flat and self._updater.largest_weight() > _SUSPECT_WEIGHT:
                signs.append("the weights have grown, and the model gives every image the same answer")
        for sign in ranks.gathered(signs):
            raise Diverged(step, sign)
        if (quarter := len(self._losses) // 4) > 1:
            first, last = fmean(self._losses[:quarter]), fmean(self._losses[-quarter:])
            if last > 3 * abs(first) + 1:
                logger.warning("the loss rose from %.3g to %.3g: try lower learning rates", first, last)
