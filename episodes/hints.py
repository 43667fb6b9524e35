"""What the user says about a source, where its files leave that open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real

from episodes.errors import DataError, log


@dataclass(frozen=True)
class Hints:
    """How to read one source, as `open_dataset` describes. It also keeps notices from repeating."""

    path_column: str | None = None
    label_column: str | None = None
    value_range: Sequence[float] | None = None
    missing_ok: bool = False  # a label file may list images that aren't there
    group_column: str | None = None
    distinct_labels: bool = False  # labels that look alike, such as "a" and "A", are different classes
    _told: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.value_range is None:
            return
        ends = list(self.value_range) if hasattr(self.value_range, "__iter__") else []
        finite = all(isinstance(end, Real) and math.isfinite(end) for end in ends)
        if not (len(ends) == 2 and finite and ends[0] < ends[1]):
            raise DataError(
                f"value_range takes the value of black and the higher one of white, not {self.value_range!r}"
            )
        object.__setattr__(self, "value_range", (float(ends[0]), float(ends[1])))

    def tell_once(self, topic: str, notice: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warning(f"{notice} (said only for the first such image)")
