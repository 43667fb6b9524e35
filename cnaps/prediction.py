"""What a classifier says about some images, and how far to trust it."""

import copy
import math
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnaps.features.pixels import Pixels
from cnaps.interop.display import prediction_html
from cnaps.uncertainty.counts import Counts
from cnaps.uncertainty.held_out import HeldOut, needed_for, under_shares
from episodes.classes import Classes, Label
from episodes.errors import some_of
from episodes.naming import UNKNOWN

Shares = Mapping[Any, float]

# A random audit is refused as hand-picked this seldom.
_HAND_PICKED = 1e-6


class Answers(NamedTuple):
    """Log-probabilities [Q, way], the mean entropy [Q] of the samples behind them, and novelty [Q]."""

    log_probs: Tensor
    expected_entropy: Tensor
    novelty: Tensor

    @classmethod
    def of(cls, logits: Tensor, novelty: Tensor) -> "Answers":
        log_probs = logits.log_softmax(1)
        return cls(log_probs, _entropy(log_probs), novelty)

    def on_cpu(self) -> "Answers":
        return Answers(*(values.cpu() for values in self))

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


class Answered:
    """What every kind of task says of Q images: their `novelty` [Q], and a table."""

    labelling: Classes
    held_out: HeldOut
    novelty: Tensor
    plain_novelty: Tensor

    shown: Pixels | None = None
    """The first few images, for a notebook. A pickle leaves them out."""

    paths: Sequence[str | None] = ()
    """Each image's file, where it came from one."""

    def __len__(self) -> int:
        return len(self.novelty)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shown": None}

    @property
    def classes(self) -> list[Label]:
        """The sorted labels."""
        return list(self.labelling.names)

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

    def table(self, coverage: float, rate: float | None, probabilities: bool) -> dict[str, list]:
        """The columns of `cnaps predict`. Without a rate, `unknown` stays empty."""
        raise NotImplementedError

    def to_pandas(self, coverage: float = 0.9, unknown_rate: float = 0.05) -> Any:
        """The table of `cnaps predict --probabilities` as a `DataFrame`, with a row for each image."""
        import pandas

        table = self.table(coverage, None if self.held_out.novelty is None else unknown_rate, True)
        return pandas.DataFrame(({"path": self.paths} if any(self.paths) else {}) | table)


class Prediction(Answered):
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
        mixture.shown, mixture.paths = members[0].shown, members[0].paths
        return mixture

    def __repr__(self) -> str:
        return f"Prediction({len(self)} images, {len(self.classes)} classes)"

    def _repr_html_(self) -> str:
        return prediction_html(self, self.shown)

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

    def with_shares(self, shares: Shares | None) -> "Prediction":
        """The answers for a pile in which the classes have these shares or counts, as in `predict`."""
        if shares is None:
            return self
        other, before, now = copy.copy(self), self.held_out.shares, checked_shares(shares, self.labelling)
        other.log_probs = under_shares(self.log_probs, now if before is None else now / before)
        other.expected_entropy = (other.entropy - self.mutual_information).clamp(min=0)
        other.held_out = replace(self.held_out, shares=now)
        return other

    def flagged(self, label: Label, recall: float = 0.95) -> Tensor:
        """The images to look at, so that `recall` of one class's images are among them.

        The threshold comes from that class's held-out examples. A recall of 0.9 takes 9 of them, and 0.95
        takes 19. With fewer, this warns, and flags more.

        Returns:
            bool [Q].

        Raises:
            ValueError: If the label is none of the classes, or `recall` isn't between 0 and 1.
        """
        column, held_out = int(self.labelling.columns([label])), self.held_out
        threshold = held_out.recall_threshold(column, recall)
        if (have := int(held_out.shots[column])) < (needed := needed_for(recall)):
            warnings.warn(
                f"a recall of {recall:.4g} can be promised from {needed} separate examples of {label}, and "
                f"there are {have}: more images are flagged instead",
                stacklevel=2,
            )
        return self.probs[:, column] >= threshold

    def counts(
        self, level: float = 0.9, *, audit: Mapping[int, Label], groups: Iterable[Hashable] | None = None
    ) -> Counts:
        """How many of the images are of each class, with intervals that hold however poor the answers are.

        Args:
            level: At least this share of such intervals hold the truth.
            audit: True labels by position, of a uniform sample such as `random.sample(range(Q), 50)` that
                the classifier hasn't learned from. "_unknown" means none of the classes.
            groups: Q values, such as each image's site, which get counts of their own in `by_group`.

        Returns:
            `{class: (estimate, low, high)}`, with the `accuracy`, `precision` and `recall` as attributes.

        Raises:
            ValueError: If a position or a label is unknown, or the audit was plainly picked by confidence.
        """
        from scipy.stats import mannwhitneyu  # slow to import

        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level}")
        if not hasattr(audit, "items") or not len(audit):
            raise ValueError("counts need an audit: a dict from positions to a random sample's true labels")
        truth, names = np.full(len(self), -1), self.classes
        for position, label in audit.items():
            position = position.item() if isinstance(position, Tensor) else position
            if not isinstance(position, Integral):
                raise ValueError(f"an audit's keys are positions among the images, and not {position!r}")
            if not 0 <= int(position) < len(self):
                raise ValueError(
                    f"the audit is of another pile: these {len(self)} images have no {position!r}"
                )
            is_other = isinstance(label, str) and label == UNKNOWN and UNKNOWN not in names
            truth[position] = len(names) if is_other else int(self.labelling.columns([label]))
        groups = [] if groups is None else [g.item() if hasattr(g, "item") else g for g in groups]
        if len(groups) not in (0, len(self)):
            raise ValueError(f"there are {len(self)} images but {len(groups)} groups")
        sides = [self.confidence.numpy()[side] for side in (truth >= 0, truth < 0)]
        if len(sides[1]) and mannwhitneyu(*sides).pvalue < _HAND_PICKED:
            raise ValueError("the audit is no random sample: its images' confidence is far from the pile's")
        names += [UNKNOWN] * bool(truth.max() == len(names))
        return Counts(names, self.log_probs.argmax(1).numpy(), truth, level, groups)

    def table(self, coverage: float, rate: float | None, probabilities: bool) -> dict[str, list]:
        order = self.log_probs.argsort(dim=1, descending=True, stable=True)[:, :2]
        best, second = ([self.labelling.names[k] for k in ranked] for ranked in order.T.tolist())
        probs = self.probs.gather(1, order).T.tolist()
        each = zip(self.classes, self.probs.T.tolist(), strict=True) if probabilities else ()
        return {
            "label": best,
            "confidence": probs[0],
            "runner_up": second,
            "runner_up_confidence": probs[1],
            "prediction_set": self.sets(coverage),
            "novelty": self.novelty.clamp(min=0).tolist(),
            "mutual_information": self.mutual_information.tolist(),
            "unknown": [None] * len(self) if rate is None else self.unknown(rate).tolist(),
        } | {f"prob_{name}": column for name, column in each}


def checked_shares(shares: Shares, classes: Classes) -> Tensor:
    """[way], which sum to 1."""
    if not hasattr(shares, "items"):
        raise ValueError(
            f"shares must map each class to its share or count, not be a {type(shares).__name__}"
        )
    given, values = dict(shares.items()), torch.zeros(len(classes.names), dtype=torch.float64)
    for column, (name, share) in zip(classes.columns(list(given)), given.items(), strict=True):
        share = share.item() if isinstance(share, Tensor) else share
        if not (isinstance(share, Real) and 0 < share < math.inf):  # type: ignore[operator]
            raise ValueError(f"the share of {name} must be a number above 0, not {share!r}")
        values[column] = float(share)
    if lacking := [str(name) for name, share in zip(classes.names, values, strict=True) if not share]:
        raise ValueError(f"every class needs a share, and there is none for {some_of(lacking)}")
    return (values / values.sum()).float().clamp(min=1e-30)


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp().clamp(max=1)).sum(1)
