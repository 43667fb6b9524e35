"""Fitting a model's temperature on validation tasks."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional as F

from cnaps.compute import ranks
from cnaps.config.settings import CalibrationKind
from cnaps.fitted import Fitted
from cnaps.heads.base import class_means
from cnaps.model import CNAPs
from cnaps.training.episodic_step import Outcome
from cnaps.training.resplit import Pooled, can_be_resplit, resplit
from cnaps.training.stream import Preparation, seeded
from cnaps.training.validation import my_share, with_cache
from cnaps.uncertainty.calibration import Calibration, best_log_temperature
from cnaps.uncertainty.held_out import HeldOut
from cnaps.uncertainty.regression import fit_regression
from episodes import Episode, Episodes

logger = logging.getLogger("cnaps")

_VARIATIONS = 12
_FRESH_VARIATIONS = 6
_MIN_TASKS_TO_REGRESS = 100
# Only mistakes hold a temperature up. Without them, the best one makes every answer certain.
_MIN_MISTAKES = 3
_MOST_CAUTION = 3.0
# How far the mean confidence stays below the accuracy. At one shot, a few domains say little of others.
_MARGINS = {"one_shot": 0.02, "held_out": 0.0}


class Trial(NamedTuple):
    """A support set, and its queries' uncalibrated logits [Q, way] and true columns [Q]."""

    features: Tensor
    held_out: HeldOut
    logits: Tensor
    columns: Tensor

    @classmethod
    def of(cls, support: Fitted, logits: Tensor, columns: Tensor, width: int) -> "Trial":
        """Past the first `width` features, a temperature reads only their Gram matrix, which QR keeps."""
        whole = support.examples.features.cpu()
        features = torch.cat([whole[:, :width], torch.linalg.qr(whole[:, width:].T, "r").R.T], 1)
        return cls(features, support.held_out, logits.cpu().double(), columns.cpu())


@torch.no_grad()
def calibrate(
    model: CNAPs,
    tasks: Sequence[Episode] | Episodes,
    kind: CalibrationKind,
    shifted: Preparation | None,
    familiar: Sequence[Episode] | Episodes = (),
) -> Calibration:
    """Fit a temperature on the tasks.

    Args:
        shifted: Makes a second version of each, in a new domain.
        familiar: Tasks from the training domains. They show what makes a task hard, though not how hard.
    """
    if kind == "none":
        return Calibration()
    trials, model = [], with_cache(model)
    model.calibration = Calibration()
    for index in my_share(len(tasks) + len(familiar) * (kind == "task"), "calibrating"):
        task = tasks[index] if index < len(tasks) else familiar[index - len(tasks)]
        for version, episode in enumerate(
            [task, *([shifted(task, index)] if shifted and kind == "task" else [])]
        ):
            rng = np.random.default_rng([index, version]) if kind == "task" else None
            with seeded(next(model.parameters()).device, version, index, "calibration"):
                trials.append((index, version, _trials(model, episode, rng)))
    ordered = sorted(ranks.gathered(trials), key=lambda entry: entry[:2])
    own = [each for index, _, each in ordered if index < len(tasks)]
    others = [trial for index, _, each in ordered if index >= len(tasks) for trial in each]
    varied = [trial for each in own for trial in each[1:]]
    return fit_calibration([each[0] for each in own], varied, model.backbone.width, others)


def fit_calibration(
    given: Sequence[Trial], varied: Sequence[Trial], backbone_width: int, familiar: Sequence[Trial] = ()
) -> Calibration:
    """One temperature from the `given` trials and, if the others are enough, a correction for each task."""
    logits, columns = [trial.logits for trial in given], [trial.columns for trial in given]
    log_temperature = float(best_log_temperature(logits, columns))
    if log_temperature < 0 and _mistakes(logits, columns) < _MIN_MISTAKES:
        log_temperature = 0.0
        logger.warning(
            "The validation tasks were answered almost without mistakes, so they can't show how confident "
            "to be. To calibrate, use more or harder ones"
        )
    shared = Calibration(log_temperature, backbone_width=backbone_width)
    by_kind: dict[str, list[tuple[Tensor, Tensor, Tensor, bool]]] = {}
    for number, trial in enumerate([*varied, *familiar]):
        name, descriptors = shared.describe(trial.features, trial.held_out)
        row = descriptors, trial.logits / math.exp(log_temperature), trial.columns, number < len(varied)
        by_kind.setdefault(name, []).append(row)
    regressions = {}
    for name, rows in by_kind.items():
        described, scaled, true, is_new = zip(*rows, strict=True)
        if len(rows) >= _MIN_TASKS_TO_REGRESS and _mistakes(scaled, true) >= _MIN_MISTAKES:
            fit = regressions[name] = fit_regression(described, scaled, true)
            if familiar and any(is_new):
                correction = Calibration(regressions={name: fit}).temperature_of
                new = [(each / correction(name, d), y) for d, each, y, is_kept in rows if is_kept]
                fit["bias"][0] += _caution(_MARGINS[name], *zip(*new, strict=True))
    return replace(shared, regressions=regressions or None)


def _caution(margin: float, logits: Sequence[Tensor], columns: Sequence[Tensor]) -> float:
    """The least rise of log T under which the tasks' mean confidence is `margin` below their accuracy."""

    def excess(rise: float) -> float:
        best = ((each / math.exp(rise)).softmax(1).max(1) for each in logits)
        return margin * len(logits) + sum(
            float((p - (label == true).double()).mean())
            for (p, label), true in zip(best, columns, strict=True)
        )

    return brentq(excess, 0, _MOST_CAUTION) if excess(0) > 0 > excess(_MOST_CAUTION) else 0.0


def _mistakes(logits: Sequence[Tensor], columns: Sequence[Tensor]) -> int:
    return sum(int((each.argmax(1) != true).sum()) for each, true in zip(logits, columns, strict=True))


def _trials(model: CNAPs, episode: Episode, rng: np.random.Generator | None) -> list[Trial]:
    """The episode's own trial and, with `rng`, tasks of other ways and shots from its images."""
    model = model.at_size(episode.support.shape[-1]) if isinstance(episode.support, Tensor) else model
    outcome, width = Outcome(model, episode), model.backbone.width
    pooled = Pooled.of(outcome.task, outcome.features, outcome.labels)
    trials = [Trial.of(pooled.support, outcome.logits, outcome.labels, width)]
    if rng is None:
        return trials
    # If the labels shaped this task, each variation is conditioned afresh.
    is_reusable = can_be_resplit(model)
    parts = outcome.task.support_pixels("calibration"), model.pixels(episode.query)
    images = torch.cat([part.raw(slice(None)) for part in parts])
    count = _VARIATIONS if is_reusable else _FRESH_VARIATIONS
    for columns, support, query in _variations(pooled.features[:, :width].cpu(), pooled.columns, rng, count):
        if is_reusable:
            fitted, features = pooled._replace(columns=columns).fitted(support), pooled.features[query]
            logits = fitted.layer(features)
        else:
            task = model.condition(images[support], columns[support])
            fitted, logits = task.learned("calibration")[0], task.logits(images[query])
        trials.append(Trial.of(fitted, logits, columns[query], width))
    return trials


def _variations(
    features: Tensor, columns: Tensor, rng: np.random.Generator, count: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """New columns [N + Q], and the positions of a support set and its queries. A third are one-shot.

    Half keep some of the classes only, and half of those the most alike, as in fine-grained work.
    """
    way = int(columns.max()) + 1
    means = F.normalize(class_means(features, F.one_hot(columns).to(features)))
    for variation in range(count):
        classes = torch.from_numpy(rng.permutation(way))
        if rng.random() < 0.5:
            classes = (means @ means[classes[0]]).argsort(descending=True)
        classes = classes[: way if variation % 2 else rng.integers(2, way + 1)]
        kept = torch.isin(columns, classes).nonzero().flatten()
        renumbered = torch.searchsorted(classes.sort().values, columns)
        support, query = resplit(renumbered[kept], rng, shot=1 if variation % 3 == 0 else None)
        if len(query):
            yield renumbered, kept[support], kept[query]
