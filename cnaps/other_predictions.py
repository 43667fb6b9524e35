"""The answers of tasks that don't choose among classes: one class, several labels, and numbers."""

import torch
from torch import Tensor

from cnaps.prediction import Answered, Answers
from cnaps.uncertainty.held_out import HeldOut
from cnaps.uncertainty.held_out_scores import HeldOutScores
from episodes.classes import Classes, Label
from episodes.naming import UNKNOWN


class Scored(Answered):
    """Where `Answers` hold a head's scores [Q, k], and not log-probabilities."""

    held_out: HeldOutScores

    def __init__(self, answers: Answers, classes: Classes, held_out: HeldOut) -> None:
        assert isinstance(held_out, HeldOutScores)
        self._scores, self.labelling, self.held_out = answers.log_probs, classes, held_out
        self.novelty = self.plain_novelty = answers.novelty

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} images)"

    def table(self, coverage: float, rate: float | None, probabilities: bool) -> dict[str, list]:
        assert rate is not None
        return {"novelty": self.novelty.tolist(), "unknown": self.unknown(rate).tolist()}


class Inspection(Scored):
    """How far Q images depart from the examples of one class: `novelty` [Q] and `unknown(rate)`.

    Examples:
        >>> from cnaps import CNAPs
        >>> model = CNAPs.pretrained("resnet18")
        >>> model.adapt("examples/0", ["good"] * 3).predict("photos").unknown(0.05).shape
        torch.Size([1])
    """

    def table(self, coverage: float, rate: float | None, probabilities: bool) -> dict[str, list]:
        columns = super().table(coverage, rate, probabilities)
        return {"label": [UNKNOWN if odd else self.classes[0] for odd in columns["unknown"]]} | columns


class Tags(Scored):
    """Any number of labels for each of Q images. Columns follow `classes`.

    Examples:
        >>> from cnaps import CNAPs
        >>> model = CNAPs.pretrained("resnet18")
        >>> model.adapt("examples", [["rust"], [], ["miner", "rust"]] * 4).predict("photos").probs.shape
        torch.Size([1, 2])
    """

    @property
    def probs(self) -> Tensor:
        """Each label's own calibrated probability, [Q, labels]. A row needn't sum to 1."""
        return self.held_out.probabilities(self._scores)

    @property
    def thresholds(self) -> Tensor:
        """The probability [labels] from which each label is given, for its best F1."""
        return self.held_out.thresholds

    @property
    def labels(self) -> list[list[Label]]:
        """Q lists, which may be empty."""
        given, names = (self.probs >= self.thresholds).tolist(), self.classes
        return [[name for name, has in zip(names, row, strict=True) if has] for row in given]

    @property
    def confidence(self) -> Tensor:
        """The probability [Q] that each image's least certain yes or no is right."""
        return torch.where(self.probs >= self.thresholds, self.probs, 1 - self.probs).amin(1)

    def table(self, coverage: float, rate: float | None, probabilities: bool) -> dict[str, list]:
        each = {f"prob_{name}": own for name, own in zip(self.classes, self.probs.T.tolist(), strict=True)}
        own: dict[str, list] = {"label": self.labels, "confidence": self.confidence.tolist()}
        return own | super().table(coverage, rate, probabilities) | each


class Estimate(Scored):
    """A number for each of Q images.

    Examples:
        >>> from cnaps import CNAPs
        >>> model = CNAPs.pretrained("resnet18")
        >>> low, high = model.regress("examples", range(12)).predict("photos").interval(0.9)
        >>> bool(low < high)
        True
    """

    def __init__(
        self, answers: Answers, classes: Classes, held_out: HeldOut, centre: float, unit: float
    ) -> None:
        super().__init__(answers, classes, held_out)
        self._centre, self._unit = centre, unit

    @property
    def mean(self) -> Tensor:
        """[Q], in float64."""
        return self._centre + self._unit * self._scores[:, 0].double()

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Low and high ends [Q], between which about `level` of the true values lie.

        They follow the Gaussian process's deviation, at the multiple that holds the held-out errors.
        """
        half = self._unit * self.held_out.half_width(level) * self.novelty.double()
        return self.mean - half, self.mean + half

    def table(self, coverage: float, rate: float | None, probabilities: bool) -> dict[str, list]:
        numbers = zip(("value", "low", "high"), (self.mean, *self.interval(coverage)), strict=True)
        return {name: each.tolist() for name, each in numbers} | super().table(coverage, rate, probabilities)
