"""A support set of features from another model."""

import json
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor

from cnaps.adaptation.copies import group_numbers
from cnaps.adaptation.support import FittedSupport, Origins, one_hot
from cnaps.features.given import Rows
from cnaps.heads.base import Context
from cnaps.heads.given_features import FeatureHead
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.held_out import HeldOut
from episodes.classes import Classes, Labels

# Two values of a one-hot category differ in two columns, so this allows for two categories.
_NEARLY_EQUAL = 4
# The typical widths of the features that the two calibrations were fitted on.
_NARROW, _WIDE = 8, 512


def fitted_features(rows: Rows, labels: Labels, names: list[Hashable]) -> tuple[Classes, FittedSupport]:
    """The classes, and all the examples, in the groups of these names."""
    features = rows[:]
    classes, targets = one_hot(labels, features)
    context = Context(groups=groups_of_rows(features, targets.argmax(1), names))
    origins = Origins(torch.arange(len(rows)), len(rows), 0, names)
    head = FeatureHead(features.shape[1])
    return classes, FittedSupport(features, targets, rows, head, context, _ByWidth(), origins)


def groups_of_rows(features: Tensor, columns: Tensor, names: Sequence[Hashable]) -> Tensor | None:
    """The declared groups and, among the other rows [N, d], each item that a class has several times.

    Where rows are equal by chance, as with yes and no, others are nearly equal, and queries repeat them too.
    A row that repeats and is like no other, as an embedding is, must not answer for its twin.
    """
    distinct, kinds = np.unique(features.numpy(), axis=0, return_inverse=True)
    # Sorting has put each row beside those that start with the same values.
    apart = np.r_[True, (distinct[1:] != distinct[:-1]).sum(1) > _NEARLY_EQUAL, True]
    is_item, numbers = apart[1:] & apart[:-1], dict[Hashable, int]()
    keys = (
        (name,) if name is not None else (kind, column) if is_item[kind] else row
        for row, (name, kind, column) in enumerate(zip(names, kinds.flat, columns.tolist(), strict=True))
    )
    return group_numbers(torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys]), columns)


@cache
def _shipped(kind: str) -> Calibration:
    """Written by scripts/measure/features.py."""
    return Calibration(**json.loads((files("cnaps") / "shipped" / "features.json").read_text())[kind])


@dataclass(frozen=True)
class _ByWidth(Calibration):
    """A temperature that moves with the width, from that of narrow features to that of wide ones."""

    regressions: dict[str, dict[str, list[float]]] | None = field(
        default_factory=lambda: _shipped("wide").regressions
    )

    def temperature(self, features: Tensor, held_out: HeldOut, agreement: float | None = None) -> float:
        narrow, wide = (_shipped(k).temperature(features, held_out, agreement) for k in ("narrow", "wide"))
        share = min(max(math.log(features.shape[1] / _NARROW, _WIDE / _NARROW), 0), 1)
        return narrow ** (1 - share) * wide**share
