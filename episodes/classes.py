"""Labels as users give them, and the sorted classes that they name."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from episodes.errors import DataError

Label = int | str
Labels = Tensor | np.ndarray | Iterable[Label] | Iterable[Iterable[Label]]


@dataclass(frozen=True)
class Classes:
    """A task's sorted labels, and the kind of container that they came in: "tensor", "array" or "list"."""

    names: list[Label]
    container: str

    @classmethod
    def of(cls, labels: Labels) -> Self:
        names = set({_composed(label): label for label in reversed(_plain(labels))}.values())
        if not all(isinstance(name, bool) for name in names):
            names = {int(name) if isinstance(name, bool) else name for name in names}
        if len({type(name) for name in names}) > 1:
            raise ValueError("labels must be all integers or all strings, so that they can be sorted")
        container = "array" if isinstance(labels, np.ndarray) else "list"
        return cls(sorted(names), "tensor" if isinstance(labels, Tensor) else container)

    def columns(self, labels: Labels) -> Tensor:
        """Each label's column, int64 [N]."""
        column = {
            form: index
            for spell in (_composed, plain_label)
            for index, form in enumerate(map(spell, self.names))
        }
        try:
            return torch.tensor(
                [column[label if label in column else _composed(label)] for label in _plain(labels)],
                dtype=torch.int64,
            )
        except KeyError as error:
            raise ValueError(f"the label {error} is not among the support set's classes") from None

    def labels(self, columns: Tensor) -> Any:
        """The labels of columns [N], in the kind of container that was given."""
        chosen = columns.tolist()
        if self.container == "tensor":
            return torch.tensor(self.names)[chosen]
        return np.array(self.names)[chosen] if self.container == "array" else [self.names[n] for n in chosen]


def as_labels(labels: Labels) -> Tensor | np.ndarray | list[Any]:
    """Labels that can be read more than once."""
    if isinstance(labels, Tensor | np.ndarray) and labels.ndim != 1:
        is_binary = labels.ndim == 2 and labels.shape[1] > 1 and ((labels == 0) | (labels == 1)).all()
        if is_binary and (labels.sum(1) == 1).all():  # one-hot
            return (labels * 1).argmax(1)
        raise ValueError(f"labels must have the shape [N], not {list(labels.shape)}")
    if not is_ordered(labels):
        raise ValueError(f"labels must be a list, an array or a tensor, not {type(labels).__name__}")
    return labels if isinstance(labels, Tensor | np.ndarray) else list(labels)


def plain_label(label: Any, where: str = "") -> Label:
    """A label as an integer, a Boolean or a string. An error starts with `where`."""
    if isinstance(label, Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, Integral) or (isinstance(label, float) and label.is_integer()):
        return label if isinstance(label, bool) else int(label)
    if not isinstance(label, str):
        cause = "; this one is missing" if str(label) in ("None", "nan", "<NA>") else ""
        raise DataError(f"{where}a label must be an integer or a string, not {label!r}{cause}")
    return label


def _composed(label: Label) -> Label:
    """macOS spells an umlaut as two characters. Both forms are one class, under the first that was given."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _plain(labels: Labels) -> list[Label]:
    return list(map(plain_label, labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels))


def is_ordered(values: Any) -> bool:
    """Whether iterating gives the values in an order that the user chose, which pairs images with labels."""
    return isinstance(values, Iterable) and not isinstance(values, str | bytes | set | frozenset | Mapping)
