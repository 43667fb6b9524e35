"""A likelihood says what kind of answer a head's scores stand for, and calibrates them."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.fitted import Fitted
from cnaps.heads.novelty import allowed
from cnaps.prediction import Answers, Prediction
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.held_out import HeldOut
from episodes.classes import Classes, Labels, as_labels


@dataclass(frozen=True)
class Likelihood:
    """From labels to the targets that a head fits, and from its scores to answers.

    Attributes:
        kind: Its name in files, and for `--task`.
        calibration: The model's rule for a task's temperature.
        pile_factor: The part of the temperature that a pile brought, and the held-out scores lack.
    """

    kind: ClassVar[str]
    classes: Classes
    calibration: Calibration = Calibration()
    temperature: float = 1.0
    pile_factor: float = 1.0

    @staticmethod
    def encoded(labels: Any) -> Any:
        """A user's labels as one integer or text for each image, which is what the other methods take."""
        return as_labels(labels)

    @classmethod
    def of(cls, labels: Labels, calibration: Calibration | None = None) -> Self:
        raise NotImplementedError

    def targets(self, labels: Labels, like: Tensor) -> Tensor:
        """What the head fits, [N, way], on the device and in the dtype of `like`: here one-hot labels."""
        return F.one_hot(self.classes.columns(labels), len(self.classes.names)).to(like)

    def calibrated(self, fitted: Fitted) -> Self:
        return self

    def logits(self, scores: Tensor) -> Tensor:
        return scores / self.temperature

    def answers(self, scores: Tensor, novelty: Tensor) -> Answers:
        return Answers(scores, torch.zeros_like(novelty), novelty)

    def judged(self, held_out: HeldOut) -> HeldOut:
        """The held-out scores, calibrated as the queries' are."""
        return replace(held_out, temperature=self.temperature / self.pile_factor)

    def prediction(self, answers: Answers, held_out: HeldOut, plain_novelty: Tensor | None = None) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Categorical(Likelihood):
    """One of several classes: the probabilities are softmax(scores / temperature)."""

    kind = "classes"

    @classmethod
    def of(cls, labels: Labels, calibration: Calibration | None = None) -> Self:
        classes = Classes.of(labels)
        if (way := len(classes.names)) < 2:
            raise ValueError(f"a task needs images of at least two classes, and this has {way}")
        return cls(classes, calibration or Calibration())

    def calibrated(self, fitted: Fitted) -> Self:
        """With the temperature that this task's held-out scores call for."""
        temperature = math.exp(self.calibration.log_temperature)
        # Without regressions the held-out scores aren't needed, and training is spared them.
        if self.calibration.regressions:
            plain = fitted.before_steps
            temperature = self.calibration.temperature(plain.examples.features, plain.held_out)
        return replace(self, temperature=temperature, pile_factor=1.0)

    def as_confident(self, before: Tensor, after: Tensor) -> Self:
        """Under which a pile's scores [P, way] are as confident as before it shaped the head.

        A pile changes labels, but it knows of no mistakes.
        """
        from scipy.optimize import brentq  # slow to import

        before, after = (self.logits(scores.detach().cpu().double()) for scores in (before, after))

        def excess(factor: float) -> float:
            return float((after / factor).softmax(1).amax(1).mean() - before.softmax(1).amax(1).mean())

        factor = brentq(excess, 1e-2, 1e2) if excess(1e-2) > 0 > excess(1e2) else 1.0
        return replace(self, temperature=self.temperature * factor, pile_factor=factor)

    def answers(self, scores: Tensor, novelty: Tensor) -> Answers:
        return Answers.of(scores, novelty)

    @torch.no_grad()
    def prediction(
        self, answers: Answers, held_out: HeldOut, plain_novelty: Tensor | None = None
    ) -> Prediction:
        """`plain_novelty` [Q] is that without noise, where the answers have noise in theirs."""
        answers = answers.on_cpu()
        novelty = answers.novelty if plain_novelty is None else plain_novelty.cpu()
        return Prediction(
            answers, self.classes, held_out, allowed(novelty, answers.log_probs, held_out.allowances)
        )


def one_hot(labels: Labels, features: Tensor) -> Tensor:
    """[N, way], for a method that needs no more of a likelihood than that, beside its features [N, d]."""
    if len(features) != len(labels := as_labels(labels)):
        raise ValueError(f"there are {len(features)} support images but {len(labels)} labels")
    return Categorical.of(labels).targets(labels, features)
