"""The likelihoods of tasks that don't choose among classes. Their held-out scores calibrate them."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from cnaps.likelihoods import Categorical, Likelihood
from cnaps.other_predictions import Estimate, Inspection, Tags
from cnaps.prediction import Answers
from cnaps.uncertainty.held_out import HeldOut
from episodes.classes import Classes, as_labels, is_ordered, plain_label
from episodes.errors import some_of

_SEVERAL = (list, tuple, set, frozenset)


@dataclass(frozen=True)
class OneClass(Likelihood):
    """Every example is of the same class, and only novelty is answered."""

    kind = "one-class"

    @classmethod
    def of(cls, labels: Any, *_: Any) -> Self:
        if len((classes := Classes.of(labels)).names) != 1:
            raise ValueError(
                f"this task has one class, and these are {some_of(list(map(str, classes.names)))}"
            )
        return cls(classes)

    def prediction(self, answers: Answers, held_out: HeldOut, *_: Any) -> Inspection:
        return Inspection(answers.on_cpu(), self.classes, held_out)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """A yes or no for each label. An example's labels are kept as the JSON of their sorted list."""

    kind = "multi-label"

    @staticmethod
    def encoded(labels: Any) -> list[str]:
        texts = []
        for own in as_labels(labels):
            if not isinstance(own, _SEVERAL):
                raise ValueError(f"with several labels, each image needs a list, and one has {own!r}")
            if len(names := Classes.of(list(own)).names) < len(own):
                raise ValueError(f"{own!r} repeats a label: list the labels that an image has, not 0 and 1")
            texts.append(json.dumps(names))
        return texts

    @classmethod
    def of(cls, labels: Any, *_: Any) -> Self:
        if len(set(labels)) < 2:
            raise ValueError("every image has the same labels, which leaves nothing to learn")
        return cls(Classes.of([name for text in labels for name in json.loads(text)]))

    def targets(self, labels: Any, like: Tensor) -> Tensor:
        targets = torch.zeros(len(labels), len(self.classes.names))
        for row, text in zip(targets, labels, strict=True):
            row[self.classes.columns(json.loads(text))] = 1
        return targets.to(like)

    def prediction(self, answers: Answers, held_out: HeldOut, *_: Any) -> Tags:
        return Tags(answers.on_cpu(), self.classes, held_out)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """A number. The head fits (value − centre) / unit, which float32 holds whatever the values' size."""

    kind = "regression"
    centre: float = 0.0
    unit: float = 1.0

    @staticmethod
    def encoded(labels: Any) -> list[str]:
        if not is_ordered(labels):
            raise ValueError(f"values must be a list, an array or a tensor, not {type(labels).__name__}")
        values = [each.tolist() if hasattr(each, "tolist") else each for each in labels]
        for position, value in enumerate(values):
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise ValueError(f"each image needs one finite number, and image {position} has {value!r}")
        return [repr(float(value)) for value in values]

    @classmethod
    def of(cls, labels: Any, *_: Any) -> Self:
        if len(set(values := list(map(float, labels)))) < 2:
            raise ValueError("regression needs at least two different values")
        return cls(Classes(["value"], "list"), centre=statistics.mean(values), unit=statistics.stdev(values))

    def targets(self, labels: Any, like: Tensor) -> Tensor:
        return torch.tensor([[(float(text) - self.centre) / self.unit] for text in labels]).to(like)

    def prediction(self, answers: Answers, held_out: HeldOut, *_: Any) -> Estimate:
        return Estimate(answers.on_cpu(), self.classes, held_out, self.centre, self.unit)


KINDS: dict[str, type[Likelihood]] = {
    each.kind: each for each in (Categorical, OneClass, Bernoulli, Gaussian)
}


def kind_of(labels: Iterable) -> type[Likelihood]:
    """What the labels that `adapt` got are: lists, all the same, or classes."""
    if any(isinstance(each, _SEVERAL) for each in labels):
        return Bernoulli
    return OneClass if len(Classes.of(list(map(plain_label, labels))).names) == 1 else Categorical
