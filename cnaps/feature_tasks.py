"""A task of features from another model, which has no backbone, and its temperature."""

import json
import math
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from torch import Tensor

from cnaps.adaptation.support import Groups, Support
from cnaps.compute.chunks import Chunks
from cnaps.embedder import Embedder
from cnaps.examples import Examples
from cnaps.features.given import ROWS_AT_ONCE, NoBackbone, Rows, column_names
from cnaps.fitted import Fitted
from cnaps.heads.given_features import FeatureHead
from cnaps.likelihoods import Categorical
from cnaps.task import Task
from cnaps.uncertainty import Dropout
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.held_out import HeldOut
from episodes.classes import Labels, as_labels

# The typical widths of the features that the two calibrations were fitted on.
_NARROW, _WIDE = 8, 512


def feature_task(features: Any, labels: Labels, groups: Groups | None) -> Task:
    rows, labels = Rows(features), as_labels(labels)
    support, likelihood = Support.of(rows, labels, groups), Categorical.of(labels, FeatureCalibration())
    examples = Examples(rows[:], likelihood.targets(labels, rows[:]), support.find_groups)
    backbone = NoBackbone(rows[:].shape[1], column_names(features))
    return Task.of(
        Embedder(backbone, rows.preprocessing, Chunks(ROWS_AT_ONCE)),
        Fitted(FeatureHead(backbone.width), examples),
        likelihood,
        Dropout(placement="last", exempt_input=False),
        support=support,
    )


@cache
def _shipped(kind: str) -> Calibration:
    """Written by scripts/measure/features.py."""
    return Calibration(**json.loads((files("cnaps") / "shipped" / "features.json").read_text())[kind])


@dataclass(frozen=True)
class FeatureCalibration(Calibration):
    """A temperature that moves with the width, from that of narrow features to that of wide ones."""

    regressions: dict[str, dict[str, list[float]]] | None = field(
        default_factory=lambda: _shipped("wide").regressions
    )

    def temperature(self, features: Tensor, held_out: HeldOut) -> float:
        narrow, wide = (_shipped(k).temperature(features, held_out) for k in ("narrow", "wide"))
        share = min(max(math.log(features.shape[1] / _NARROW, _WIDE / _NARROW), 0), 1)
        return narrow ** (1 - share) * wide**share
