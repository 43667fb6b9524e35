"""Features from another model, in the places of images and of their backbone."""

import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone
from cnaps.features.pixels import Pixels
from episodes.preprocessing import Preprocessing

ROWS_AT_ONCE = 1024


def column_names(features: Any) -> list[str] | None:
    """Those of a table from pandas, Polars or Arrow, or None for a plain matrix."""
    names = features.column_names if hasattr(type(features), "column_names") else None
    names = names or getattr(features, "columns", None)
    return None if names is None else list(map(str, names))


def _order(given: list[str] | None, wanted: list[str] | None) -> list[int] | None:
    """Where a table has each of the wanted columns, or None if they are taken as they come."""
    if given is None or wanted is None or given == wanted:
        return None
    have, want = Counter(given), Counter(wanted)
    faults = {"it lacks": want - have, "it also has": have - want}
    if have == want:
        faults = {"it has another order, and several named": have - Counter(have.keys())}
    if told := [f"{fault} {reprlib.repr(list(names))}" for fault, names in faults.items() if names]:
        raise ValueError(f"this table's columns aren't those of the examples: {', and '.join(told)}")
    places = {name: place for place, name in enumerate(given)}
    return [places[name] for name in wanted]


def as_rows(features: Any, width: int | None = None, columns: list[str] | None = None) -> Tensor:
    """A copy of a matrix as float64 [N, d] on the CPU. In float32, a large offset would swamp the signal.

    A table's columns are put in the order of `columns`.
    """
    order = _order(column_names(features), columns)
    if isinstance(features, list | tuple) and any(hasattr(row, "keys") for row in features):
        raise ValueError("these rows name their columns: give them as one table, such as a DataFrame")
    if np.ma.is_masked(features):
        raise ValueError("some of the features are masked: fill them in, or leave their rows out")
    if isinstance(features, list | tuple) and features and all(isinstance(row, Tensor) for row in features):
        features = [row.tolist() for row in features]
    try:
        if isinstance(features, Tensor):
            rows = (
                features.detach().cpu().to(torch.float64, copy=True)
            )  # one call can write nothing (pytorch#197715)
        else:
            rows = torch.from_numpy(np.array(features, dtype=np.float64, order="C"))
    except (TypeError, ValueError):
        raise ValueError("this classifier reads features, not images: give a matrix of numbers") from None
    if rows.shape == (0,) and width:
        return rows.view(0, width)
    if rows.ndim != 2 or not rows.shape[1] or width not in (None, rows.shape[1]):
        raise ValueError(f"the features must be a matrix [N, {width or 'd'}], not {list(rows.shape)}")
    if len(bad := (~rows.isfinite().all(1)).nonzero()):
        raise ValueError(f"row {int(bad[0])} of the features has NaN or infinite values")
    return rows if order is None else rows[:, order]


class Rows(Pixels):
    """Features [N, width] that are read as `Pixels` are."""

    def __init__(self, features: Any, width: int | None = None, columns: list[str] | None = None) -> None:
        self.images, self.preprocessing = as_rows(features, width, columns), Preprocessing()

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        return self.raw(index)

    def joined(self, other: Pixels) -> "Rows":
        return Rows(torch.cat([self[:], other[:]]))

    def _resizing(self, images: Tensor | Sequence[Any]) -> Callable[[], Tensor]:
        return lambda: torch.as_tensor(images)


class NoBackbone(Backbone):
    """Hands features on as they are. `columns` are their names, if they came as a table."""

    name = "none"
    listed = False

    def __init__(self, width: int, columns: list[str] | None = None) -> None:
        net = nn.Identity()
        # A backbone's first parameter tells the device and dtype.
        net.register_parameter("like", nn.Parameter(torch.zeros(1, dtype=torch.float64)))
        super().__init__(net, width)
        self.columns = columns
