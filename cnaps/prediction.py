"""What a classifier says about some images, and how far to trust it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnaps.features.pixels import Pixels
from cnaps.interop.display import prediction_html
from cnaps.uncertainty.held_out import HeldOut
from episodes.classes import Classes, Label


class Answers(NamedTuple):
    """Log-probabilities [Q, way], the mean entropy [Q] of the samples behind them, and novelty [Q]."""

    log_probs: Tensor
    expected_entropy: Tensor
    novelty: Tensor

    @classmethod
    def of(cls, logits: Tensor, novelty: Tensor) -> "Answers":
        log_probs = logits.log_softmax(1)
        return cls(log_probs, _entropy(log_probs), novelty)

    @classmethod
    def joined(cls, chunks: Iterable["Answers"]) -> "Answers":
        return cls(*map(torch.cat, zip(*chunks, strict=True)))

    @classmethod
    def mean(cls, samples: Iterable["Answers"]) -> "Answers":
        """The mixture of the samples, which are read one at a time."""
        rest = iter(samples)
        (log_probs, entropy, novelty), count = next(rest), 1
        for sample in rest:
            log_probs = torch.logaddexp(log_probs, sample.log_probs)
            entropy, novelty, count = entropy + sample.expected_entropy, novelty + sample.novelty, count + 1
        return cls(log_probs - math.log(count), entropy / count, novelty / count)


class Prediction:
    """The answers for Q images. Tensors are on the CPU, and their columns follow `classes`.

    Attributes:
        log_probs: Natural logarithms of the class probabilities, [Q, way].
        expected_entropy: The mean of the samples' entropies, [Q].
        novelty: Higher for an image that belongs to none of the classes, [Q].

    Examples:
        >>> from cnaps import CNAPs
        >>> prediction = CNAPs.pretrained("resnet18").adapt("examples").predict("photos")
        >>> prediction.labels, prediction.probs.shape, prediction.sets(0.9)[0][0]
        (['1'], torch.Size([1, 4]), '1')
    """

    shown: Pixels | None = None
    """The first few images, for a notebook. A pickle leaves them out."""

    def __init__(
        self, answers: Answers, classes: Classes, held_out: HeldOut, plain_novelty: Tensor | None = None
    ) -> None:
        """`plain_novelty` [Q] is what `unknown` judges: that without noise, over its label's allowance."""
        self.log_probs, self.expected_entropy, self.novelty = answers
        self.labelling, self.held_out = classes, held_out
        self.plain_novelty = self.novelty if plain_novelty is None else plain_novelty

    @classmethod
    def mean(cls, members: Sequence["Prediction"]) -> "Prediction":
        """The mixture of what several classifiers with one support set say about the same images."""
        mixture = cls(
            Answers.mean(Answers(each.log_probs, each.expected_entropy, each.novelty) for each in members),
            members[0].labelling,
            HeldOut.mean([each.held_out for each in members]),
            torch.stack([each.plain_novelty for each in members]).mean(0),
        )
        mixture.shown = members[0].shown
        return mixture

    def __len__(self) -> int:
        return len(self.log_probs)

    def __repr__(self) -> str:
        return f"Prediction({len(self)} images, {len(self.classes)} classes)"

    def _repr_html_(self) -> str:
        return prediction_html(self, self.shown)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shown": None}

    @property
    def classes(self) -> list[Label]:
        """The sorted labels."""
        return list(self.labelling.names)

    @property
    def labels(self) -> Any:
        """The likeliest label of each image: a tensor, an array or a list, as the support labels were."""
        return self.labelling.labels(self.log_probs.argmax(1))

    @property
    def probs(self) -> Tensor:
        """Class probabilities [Q, way]: with several samples, their mean."""
        return self.log_probs.exp().clamp(max=1)

    @property
    def confidence(self) -> Tensor:
        """The probability of each label, [Q]."""
        return self.probs.amax(1)

    @property
    def entropy(self) -> Tensor:
        """The entropy of `probs` in nats, [Q]."""
        return _entropy(self.log_probs)

    @property
    def mutual_information(self) -> Tensor:
        """How much the samples disagree, [Q]. It is 0 without sampling."""
        return (self.entropy - self.expected_entropy).clamp(min=0)

    def unknown(self, rate: float = 0.05) -> Tensor:
        """Which images are of none of the classes. The threshold comes from the support set alone.

        Args:
            rate: At most about this share of each class's own images is flagged too.

        Returns:
            bool [Q].

        Raises:
            ValueError: If `rate` isn't between 0 and 1, or the classifier's file is of version 1.
        """
        return self.plain_novelty > self.held_out.unknown_threshold(rate)

    def sets(self, coverage: float = 0.9) -> list[list[Label]]:
        """The plausible labels of each image. A set always holds the likeliest label.

        Another label is in it if it is as likely as the true one was for `coverage` of the held-out examples.
        With too few of those, this warns, and goes by the probabilities alone.

        Args:
            coverage: At least about this share of the sets hold the true label.

        Returns:
            Q lists, each with the likeliest label first.

        Raises:
            ValueError: If `coverage` isn't between 0 and 1.
        """
        members, names = self.members(coverage).tolist(), self.labelling.names
        orders = self.log_probs.argsort(dim=1, descending=True, stable=True).tolist()
        return [[names[k] for k in order if row[k]] for row, order in zip(members, orders, strict=True)]

    def members(self, coverage: float) -> Tensor:
        """The sets as bool [Q, way]."""
        plausible = self.probs >= self.held_out.set_thresholds(coverage)
        return plausible.scatter(1, self.log_probs.argmax(1, keepdim=True), True)


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp().clamp(max=1)).sum(1)
