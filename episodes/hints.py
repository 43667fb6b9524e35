"""What the user says about a source, where its files leave that open."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from episodes.errors import DataError, log

TYPICAL = 32
"""How many images of a pile or a dataset set its range."""


@dataclass(frozen=True)
class Hints:
    """How to read one source, as `open_dataset` describes. It also keeps notices from repeating."""

    path_column: str | None = None
    label_column: str | None = None
    value_range: Any = None  # a pair, or a pair for each channel
    missing_ok: bool = False  # a label file may list images that aren't there
    group_column: str | None = None
    distinct_labels: bool = False  # labels that look alike, such as "a" and "A", are different classes
    channels: Sequence[int] | None = None
    channel_count: int | None = None  # what a task's examples have, as `Samples.count` says
    task: str = "classes"  # or "multi-label" or "regression", for what a label file's cells hold
    # Gives some of the source's images, which set the range for all, and then that range.
    typical: list[Callable] = field(default_factory=list, init=False, repr=False, compare=False)
    fitted: list[Any] = field(default_factory=list, init=False, repr=False, compare=False)
    _told: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.channels is not None:
            chosen = tuple(self.channels) if hasattr(self.channels, "__iter__") else ()
            if not chosen or not all(isinstance(each, Integral) and int(each) >= 0 for each in chosen):
                raise DataError(
                    f"channels takes a list of channels, which count from 0, not {self.channels!r}"
                )
            object.__setattr__(self, "channels", tuple(map(int, chosen)))
        if self.value_range is not None:
            given = list(self.value_range) if hasattr(self.value_range, "__iter__") else []
            is_each = given and all(isinstance(each, list | tuple) for each in given)
            ranges = tuple(map(self._pair, given)) if is_each else (self._pair(given),)
            object.__setattr__(self, "value_range", ranges if len(ranges) > 1 else ranges[0])

    @property
    def ranges(self) -> tuple[tuple[float, float], ...]:
        return self.value_range if isinstance(self.value_range[0], tuple) else (self.value_range,)

    def under(self, task: "Hints | None") -> "Hints":
        """How a task reads this source: with the task's channels, and its range unless the source has one."""
        if task is None or (task.channel_count is None and not task.value_range):
            return self
        if task.channel_count is not None and self.channels not in (None, task.channels):
            raise DataError(f"the examples were read with other channels than {list(self.channels or ())}")
        value_range, channels = self.value_range or task.value_range, self.channels or task.channels
        return replace(task, value_range=value_range, channels=channels)

    def _pair(self, ends: Sequence[Any]) -> tuple[float, float]:
        finite = all(isinstance(end, Real) and math.isfinite(end) for end in ends)
        if not (len(ends) == 2 and finite and ends[0] < ends[1]):
            raise DataError(
                f"value_range takes the value of black and the higher one of white, not {self.value_range!r}"
            )
        return float(ends[0]), float(ends[1])

    def tell_once(self, topic: str, notice: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warning(f"{notice} (said only for the first such image)")
