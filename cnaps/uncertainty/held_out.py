"""What the examples say about a classifier, when each is answered by a head that never saw it.

The accuracy, the temperature, the prediction sets, the threshold for unknowns and the hints about wrong
labels all read this, so it is the one place that must be right about copies, groups and gradient steps.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cnaps.heads.base import Head
from cnaps.heads.groups import can_be_held_out, class_sizes
from cnaps.heads.novelty import held_out_cosine_novelty

# The scale of novelty's upper tail, in standard deviations: that of a normal distribution near its 95% point.
_TAIL = 0.4
# Variances of log novelty: the usual one within a class, the number of examples that this prior counts as,
# and the least one between classes.
_USUAL_WITHIN, _PRIOR_EXAMPLES, _LEAST_BETWEEN = 0.05, 4, 0.005
# One example lies further from its kin than their mean does. Chosen on validation domains, at this rate.
_LONE_REACH, _USUAL_RATE = 1.2, 0.05
# Calibrated probabilities miss the truth at most at the rate t · way if labels below t are dropped. That
# bound is loose, and this factor kept the coverage of every validation domain above 90%.
_SLACK = 1.5
_SUSPECT_RATE = 0.05
_SUSPECT_ODDS = 4.0
_SUSPECT_DEVIATIONS = 3.5


@dataclass(frozen=True)
class HeldOut:
    """A classifier's answers for its own examples. Copies are left out, and a group leaves as a whole.

    Attributes:
        logits: [n, way], before the temperature. A class's only group is not among the n.
        columns: Their true classes [n].
        positions: Their positions [n] among the images that were given.
        shots: The number of groups in each class, [way].
        examples: The positions [N] of all examples but the copies.
        novelty: Their novelty [N], or None in a classifier file of version 1.
        rival_spread: The deviation of the examples' logits for classes other than their own, or 0 if unknown.
            A head with a closed form knows it even at one shot.
        example_columns: The classes [N] of `examples`. Older files lack them, and pool their novelty.
        shares: The classes' shares [way] of the queries, if they are known.
    """

    logits: Tensor
    columns: Tensor
    positions: Tensor
    shots: Tensor
    examples: Tensor
    novelty: Tensor | None = None
    temperature: float = 1.0
    rival_spread: float = 0.0
    example_columns: Tensor | None = None
    shares: Tensor | None = None

    @classmethod
    @torch.no_grad()
    def of(cls, head: Head, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Self:
        held = can_be_held_out(targets, groups)
        logits = head.held_out_logits(features, targets, groups)
        rivals = logits[targets == 0].view(len(targets), -1)
        examples = torch.arange(len(targets))
        return cls(
            logits[held].cpu(),
            targets.argmax(1)[held].cpu(),
            examples[held.cpu()],
            class_sizes(targets, groups).cpu().long(),
            examples,
            held_out_novelty(head, features, targets, groups),
            rival_spread=float(rivals.var(1, correction=0).mean().sqrt().nan_to_num(0, 0, 0)),
            example_columns=targets.argmax(1).cpu(),
        )

    @classmethod
    def mean(cls, members: Sequence[Self]) -> Self:
        """That of an ensemble, on the examples that all members kept."""
        first, positions, examples = (
            members[0],
            *(
                torch.from_numpy(reduce(np.intersect1d, [getattr(each, name).numpy() for each in members]))
                for name in ("positions", "examples")
            ),
        )
        probs = [each.log_probs[torch.isin(each.positions, positions)] for each in members]
        novelty = [
            each.novelty[torch.isin(each.examples, examples)] for each in members if each.novelty is not None
        ]
        own = first.example_columns
        return cls(
            torch.stack(probs).logsumexp(0),
            first.columns[torch.isin(first.positions, positions)],
            positions,
            first.shots,
            examples,
            torch.stack(novelty).mean(0) if len(novelty) == len(members) else None,
            example_columns=None if own is None else own[torch.isin(first.examples, examples)],
        )

    def among(self, given: Tensor) -> Self:
        """With positions among all the images that were given, where the N examples lie at `given` [N]."""
        return replace(self, positions=given[self.positions], examples=given[self.examples])

    def tensors(self) -> dict[str, Tensor]:
        """What a file keeps."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @property
    def log_probs(self) -> Tensor:
        """Calibrated, [n, way]."""
        return under_shares(self.logits / self.temperature, self.shares)

    @property
    def accuracy(self) -> float | None:
        """None if no example could be held out, as at one shot."""
        return float((self.logits.argmax(1) == self.columns).double().mean()) if len(self.columns) else None

    def set_thresholds(self, coverage: float) -> Tensor:
        """The least probability [way] that puts each label in a prediction set.

        It is a quantile of the true labels' probabilities in classes of a like size, since a class of few
        examples gets less probability than one of many. Where the class has enough examples for a quantile
        of its own, the lower of the two counts, so that easy classes can't hide a hard one.
        """
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage}")
        miss, true = 1 - coverage, self._own(self.log_probs).exp()
        if (len(true) + 1) * miss + 1e-9 < 1:
            warnings.warn(
                f"the support set is too small for sets at {coverage:.4g} coverage: that takes "
                f"{needed_for(coverage)} images in classes of two or more, and it has "
                f"{len(true)}. These sets rest on the model's probabilities alone",
                stacklevel=4,
            )
        thresholds, sizes = _SLACK * miss * self._prior.to(true), self.shots[self.columns]
        # Each example stands for its class's part of the queries.
        weights = torch.ones_like(true) if self.shares is None else (self.shares / self.shots)[self.columns]
        for size in self.shots[self.shots > 1].unique():
            peers = (size <= 2 * sizes) & (sizes <= 2 * size)
            if (least := _lower_quantile(true[peers], weights[peers], miss)) is not None:
                thresholds[self.shots == size] = least
        for column in (self.shots >= needed_for(coverage)).nonzero()[:, 0].tolist():
            if (least := self._class_quantile(true, column, miss)) is not None:
                thresholds[column] = min(float(thresholds[column]), least)
        return thresholds

    def recall_threshold(self, column: int, recall: float) -> float:
        """The probability of a class that `recall` of its images reach.

        With too few examples it lies below them all, and so low that calibrated probabilities keep the
        recall: at most t / share of a class's images can have a probability of t or less.
        """
        if not 0 < recall < 1:
            raise ValueError(f"recall must be between 0 and 1, such as 0.95, not {recall}")
        true = self._own(self.log_probs).exp()
        if (least := self._class_quantile(true, column, 1 - recall)) is not None:
            return least
        return min([(1 - recall) * float(self._prior[column]), *true[self.columns == column].tolist()])

    def _class_quantile(self, true: Tensor, column: int, miss: float) -> float | None:
        """The frames of a burst are no fresh draws, so together they count once."""
        own = true[self.columns == column]
        groups = min(int(self.shots[column]), len(own))
        rank = min(math.floor((groups + 1) * miss + 1e-9), groups)
        return float(own.kthvalue((rank - 1) * len(own) // groups + 1).values) if rank else None

    @property
    def _prior(self) -> Tensor:
        return torch.full(self.shots.shape, 1 / len(self.shots)) if self.shares is None else self.shares

    def unknown_threshold(self, rate: float) -> float:
        """The novelty that at most about `rate` of each class's images exceed.

        It is that of the most varied class. A lower one for a tight class would flag the varied images that
        are mistaken for it.
        """
        if not 0 < rate < 1:
            raise ValueError(f"the rate must be between 0 and 1, such as 0.05, not {rate}")
        if self.novelty is None:
            raise ValueError(
                "this classifier was saved by an earlier release, and has no threshold for unknown images: "
                "adapt it again from its examples, or rank the images by novelty"
            )
        pooled = _upper_quantile(self.novelty, rate)
        if self.example_columns is None or not (held := self.shots[self.example_columns] > 1).any():
            return pooled
        widest = _as_in_widest_class(self.novelty[held], self.example_columns[held], self.shots)
        return max(pooled, _upper_quantile(widest, rate))

    @cached_property
    def allowances(self) -> Tensor:
        """What divides the novelty of each class's images, [way]. It is above 1 only for a lone example.

        Beside larger classes, nothing shows how much its class varies, so it may reach as far as they lie.
        """
        ones = torch.ones(len(self.shots))
        if self.novelty is None or self.example_columns is None or (self.shots == 1).all():
            return ones
        reach = _LONE_REACH * self.novelty.float() / max(self.unknown_threshold(_USUAL_RATE), 1e-12)
        return ones.scatter_reduce(0, self.example_columns, reach, "amax").where(self.shots == 1, 1)

    def suspects(self) -> list[int]:
        """The positions of the examples that look mislabelled, the most suspect first.

        A mistake alone is no sign of that on a hard task. The label must be very improbable, or its margin
        far below those of the other examples.
        """
        if not len(self.columns):
            return []
        log_probs = self.log_probs
        own = self._own(log_probs)
        margins = own - log_probs.scatter(1, self.columns[:, None], -math.inf).amax(1)
        deviation = 1.48 * (margins - margins.median()).abs().median()
        improbable = own.exp() < _SUSPECT_RATE / (len(self.shots) - 1)
        outlying = margins < margins.median() - _SUSPECT_DEVIATIONS * deviation
        suspect, order = (
            (improbable | outlying) & (margins < -math.log(_SUSPECT_ODDS)),
            margins.argsort(stable=True),
        )
        return self.positions[order][suspect[order]].tolist()

    def _own(self, values: Tensor) -> Tensor:
        return values.gather(1, self.columns[:, None])[:, 0]


def under_shares(logits: Tensor, shares: Tensor | None) -> Tensor:
    """Log-probabilities [n, way] by Bayes' rule. Our heads answer as if all classes were equally common."""
    return (logits if shares is None else logits + shares.log().to(logits)).log_softmax(1)


def needed_for(level: float) -> int:
    """The fewest held-out examples whose lowest score a new one reaches with this chance."""
    return math.ceil(level / (1 - level) - 1e-9)


def _lower_quantile(values: Tensor, weights: Tensor, miss: float) -> float | None:
    """What a new value falls below with a chance of at most `miss`, or None if there are too few to tell."""
    values, order = values.sort()
    mass = weights[order].double().cumsum(0)
    reached = values[mass <= miss * mass[-1:] * (1 + 1 / max(len(values), 1)) + 1e-9]
    return float(reached[-1]) if len(reached) else None


def _upper_quantile(novelty: Tensor, rate: float) -> float:
    values = novelty.double().numpy()
    # A new image exceeds the k-th largest of N with a chance of k / (N + 1). Beyond that comes the tail.
    beyond = max(0.0, -math.log((len(values) + 1) * rate))
    return float(np.quantile(values, 1 - rate, method="weibull") + _TAIL * values.std() * beyond)


def _as_in_widest_class(novelty: Tensor, columns: Tensor, shots: Tensor) -> Tensor:
    """Each example's novelty [n], scaled from its class's level to the highest level.

    A level is the mean log novelty, shrunk towards that of all classes by empirical Bayes.
    """
    present, columns, counts = columns.unique(return_inverse=True, return_counts=True)
    logs = novelty.double().clamp(min=1e-6).log()
    centred, degrees = logs - logs.mean(), shots[present] - 1
    means = columns.bincount(centred) / counts
    # Two examples have the same distance from each other, so only a third shows any spread.
    squares = (centred - means[columns]).square().sum() + _PRIOR_EXAMPLES * _USUAL_WITHIN
    within = squares / ((counts - 2).sum() + _PRIOR_EXAMPLES)
    between = (means.square() - within / degrees).mean().clamp(min=_LEAST_BETWEEN)
    trust = degrees / (degrees + within / between)
    others = ((means * counts)[columns] - centred) / (counts[columns] - 1)
    # A level that rests on few distances may well be too low.
    highest = (trust * (means + within.sqrt() / degrees)).max()
    return (logs - trust[columns] * others + highest).exp()


@torch.no_grad()
def held_out_novelty(head: Head, features: Tensor, targets: Tensor, groups: Tensor | None) -> Tensor:
    """[N], by the head's own measure or else by the cosine."""
    own = head.held_out_novelty(features, targets, groups)
    return held_out_cosine_novelty(features, targets, groups) if own is None else own.cpu()
