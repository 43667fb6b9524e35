"""The temperature for features from another model."""

import json
import math
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from torch import Tensor

from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.held_out import HeldOut

# The typical widths of the features that the two calibrations were fitted on.
_NARROW, _WIDE = 8, 512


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
