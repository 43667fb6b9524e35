"""A support set as the adapted backbone sees it, and the head that is fitted to it."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional as F

from cnaps.adaptation.copies import Origins
from cnaps.embedder import Embedder
from cnaps.features.pixels import Pixels
from cnaps.heads import Head
from cnaps.heads.base import Context, Values
from cnaps.heads.groups import can_be_held_out
from cnaps.heads.layer import HeadLayer
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.held_out import HeldOut, held_out_novelty
from episodes.classes import Classes, Labels, as_labels


class Untuned(NamedTuple):
    """The embedder from before the gradient steps, and its features [N, d] of the examples."""

    embedder: Embedder
    features: Tensor


@dataclass(eq=False, repr=False)
class FittedSupport:
    """What a task was fitted to, and a saved one lacks.

    Attributes:
        features: [N, d], from the adapted backbone.
        targets: One-hot labels [N, way].
        pixels: The images, unless only features were given.
        general_head: The model's head, of which `head` is this task's own version.
        untuned: Gradient steps have seen every example. So the head's settings and all held-out figures come
            from the features before them.
        pile: Features [P, d] of unlabelled images.
    """

    features: Tensor
    targets: Tensor
    pixels: Pixels | None
    general_head: Head
    context: Context
    calibration: Calibration
    origins: Origins | None = None
    untuned: Untuned | None = None
    pile: Tensor | None = None

    @cached_property
    def head(self) -> Head:
        return self._untuned_head if self.untuned is None else self._untuned_head.moved_to(self.features)

    @cached_property
    def held_out(self) -> HeldOut:
        held_out, groups = self._untuned_held_out, self.context.groups
        if self.untuned is None or held_out.novelty is None:
            return held_out
        # Steps can stretch the features as a whole, which only the tuned examples show.
        tuned = held_out_novelty(self.head, self.features, self.targets, groups)
        novelty = held_out.novelty.maximum(tuned)
        return replace(held_out, logits=self._stretch * held_out.logits, novelty=novelty)

    def with_pile(self, pile: Tensor) -> Self:
        """The same support set beside unlabelled features [P, d], if its head gains from them."""
        piled = copy.copy(self)
        if len(pile) and self.general_head.gains_from_pile(self.targets):
            piled.pile = pile
            vars(piled).pop("_fitted", None)
        return piled

    def layer(self) -> HeadLayer:
        # Laid out as in a file, so that a saved classifier rounds the same way.
        values = {name: value.contiguous() for name, value in self._fitted.items()}
        return HeadLayer(self.head.logits, values, self.head.novelty)

    def temperature(self) -> float:
        """A pile changes labels, and not the mean confidence on that pile: it knows of no mistakes."""
        if self.pile is None:
            return self._temperature
        with torch.no_grad():
            fits = self.head.fit(self.features, self.targets), self._fitted
            plain, piled = (
                self.head.logits(fit, self.pile).cpu().double() / self._temperature for fit in fits
            )

        def excess(factor: float) -> float:
            return float((piled / factor).softmax(1).amax(1).mean() - plain.softmax(1).amax(1).mean())

        return self._temperature * (brentq(excess, 1e-2, 1e2) if excess(1e-2) > 0 > excess(1e2) else 1.0)

    def merit(self) -> float:
        return self.head.merit(self.features, self.targets, self.context.groups)

    @property
    def _untuned_features(self) -> Tensor:
        return self.features if self.untuned is None else self.untuned.features

    @cached_property
    def _untuned_head(self) -> Head:
        return self.general_head.given(self.context, self._untuned_features, self.targets)

    @cached_property
    def _untuned_held_out(self) -> HeldOut:
        groups, positions = self.context.groups, self.origins and self.origins.positions
        return HeldOut.of(self._untuned_head, self._untuned_features, self.targets, groups, positions)

    @cached_property
    def _fitted(self) -> Values:
        if self.pile is None:
            return self.head.fit(self.features, self.targets)
        return self.head.fit_with_pile(self.features, self.targets, self.pile, self._temperature)

    @cached_property
    def _temperature(self) -> float:
        # Without regressions the held-out answers aren't needed, and training is spared them.
        if not self.calibration.regressions:
            return self._stretch * math.exp(self.calibration.log_temperature)
        return self._stretch * self.calibration.temperature(self._untuned_features, self._untuned_held_out)

    @cached_property
    @torch.no_grad()
    def _stretch(self) -> float:
        """How much further apart the steps have moved the logits. They get no more certain for that."""
        if self.untuned is None or not len(self._untuned_held_out.columns):
            return 1.0
        held = can_be_held_out(self.targets, self.context.groups)
        tuned = self.head.held_out_logits(self.features, self.targets, self.context.groups)[held]
        before, after = (float(each.std(1).mean()) for each in (self._untuned_held_out.logits, tuned))
        return max(after / before, 1.0) if before else 1.0


def one_hot(labels: Labels, images: Tensor | Pixels) -> tuple[Classes, Tensor]:
    """A support set's classes, and its labels as [N, way], like the features if those are given."""
    labels = as_labels(labels)
    classes = Classes.of(labels)
    if len(images) != len(labels):
        raise ValueError(f"there are {len(images)} support images but {len(labels)} labels")
    if len(classes.names) < 2:
        raise ValueError(f"a task needs images of at least two classes, and this has {len(classes.names)}")
    targets = F.one_hot(classes.columns(labels))
    return classes, targets.to(images) if isinstance(images, Tensor) else targets
