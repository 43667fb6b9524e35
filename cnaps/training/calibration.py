"""Fitting a model's temperature on validation tasks."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnaps.compute import ranks
from cnaps.config.settings import CalibrationKind
from cnaps.fitted import Fitted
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


class Trial(NamedTuple):
    """A support set, and its queries' uncalibrated logits [Q, way] and true columns [Q]."""

    features: Tensor
    held_out: HeldOut
    logits: Tensor
    columns: Tensor

    @classmethod
    def of(cls, support: Fitted, logits: Tensor, columns: Tensor, width: int) -> "Trial":
        """It keeps the first `width` features, the backbone's own, since a temperature reads no others."""
        features = support.examples.features[:, :width].cpu().clone()
        return cls(features, support.held_out, logits.cpu().double(), columns.cpu())


@torch.no_grad()
def calibrate(
    model: CNAPs, tasks: Sequence[Episode] | Episodes, kind: CalibrationKind, shifted: Preparation | None
) -> Calibration:
    """Fit a temperature on the tasks. `shifted` makes a second version of each, in a new domain."""
    if kind == "none":
        return Calibration()
    trials, model = [], with_cache(model)
    model.calibration = Calibration()
    for index in my_share(len(tasks), "calibrating"):
        versions = [tasks[index], *([shifted(tasks[index], index)] if shifted and kind == "task" else [])]
        for version, episode in enumerate(versions):
            rng = np.random.default_rng([index, version]) if kind == "task" else None
            with seeded(next(model.parameters()).device, version, index, "calibration"):
                trials.append((index, version, _trials(model, episode, rng)))
    ordered = [each for *_, each in sorted(ranks.gathered(trials), key=lambda entry: entry[:2])]
    varied = [trial for each in ordered for trial in each[1:]]
    return fit_calibration([each[0] for each in ordered], varied, model.backbone.width)


def fit_calibration(given: Sequence[Trial], varied: Sequence[Trial], backbone_width: int) -> Calibration:
    """One temperature from the `given` trials and, if the `varied` are enough, a correction for each task."""
    logits, columns = [trial.logits for trial in given], [trial.columns for trial in given]
    log_temperature = float(best_log_temperature(logits, columns))
    if log_temperature < 0 and _mistakes(logits, columns) < _MIN_MISTAKES:
        log_temperature = 0.0
        logger.warning(
            "The validation tasks were answered almost without mistakes, so they can't show how confident "
            "to be. To calibrate, use more or harder ones"
        )
    shared = Calibration(log_temperature, backbone_width=backbone_width)
    by_kind: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for trial in varied:
        name, descriptors = shared.describe(trial.features, trial.held_out)
        by_kind.setdefault(name, []).append(
            (descriptors, trial.logits / math.exp(log_temperature), trial.columns)
        )
    regressions = {}
    for name, rows in by_kind.items():
        described, scaled, true = zip(*rows, strict=True)
        if len(rows) >= _MIN_TASKS_TO_REGRESS and _mistakes(scaled, true) >= _MIN_MISTAKES:
            regressions[name] = fit_regression(described, scaled, true)
    return replace(shared, regressions=regressions or None)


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
    for columns, support, query in _variations(
        pooled.columns, rng, _VARIATIONS if is_reusable else _FRESH_VARIATIONS
    ):
        if is_reusable:
            fitted, features = pooled._replace(columns=columns).fitted(support), pooled.features[query]
            logits = fitted.layer(features)
        else:
            task = model.condition(images[support], columns[support])
            fitted, logits = task.learned("calibration")[0], task.logits(images[query])
        trials.append(Trial.of(fitted, logits, columns[query], width))
    return trials


def _variations(
    columns: Tensor, rng: np.random.Generator, count: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """New columns [N + Q], and the positions of a support set and its queries. A third are one-shot."""
    way = int(columns.max()) + 1
    for variation in range(count):
        classes = torch.from_numpy(rng.permutation(way)[: way if variation % 2 else rng.integers(2, way + 1)])
        kept = torch.isin(columns, classes).nonzero().flatten()
        renumbered = torch.searchsorted(classes.sort().values, columns)
        support, query = resplit(renumbered[kept], rng, shot=1 if variation % 3 == 0 else None)
        if len(query):
            yield renumbered, kept[support], kept[query]
