"""A head that is fitted to one task's examples."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cnaps.config.parts import part_name
from cnaps.embedder import Embedder
from cnaps.examples import Examples
from cnaps.features.pixels import Pixels
from cnaps.heads.base import Head, HeadLayer, Values
from cnaps.heads.novelty import class_directions
from cnaps.heads.patches import PatchHead, remembering
from cnaps.heads.regression import RegressionHead
from cnaps.storage.container import with_prefix
from cnaps.uncertainty.held_out import HeldOut
from cnaps.uncertainty.held_out_scores import HeldOutScores


@dataclass(frozen=True, eq=False)
class Fitted:
    """The model's head and a task's examples. What follows from them is computed when it is first read."""

    model_head: Head
    examples: Examples

    @staticmethod
    def of(model_head: Head, examples: Examples) -> "Fitted":
        kinds = {RegressionHead: Scores, PatchHead: Patches}
        return kinds.get(type(model_head), Tuned if examples.is_tuned else Fitted)(model_head, examples)

    def with_images(
        self, examples: Examples, embedder: Embedder, new: Pixels, kept: Tensor | None = None
    ) -> Examples:
        """With the features of further images. `kept`, bool, picks among the old examples and the new."""
        features = torch.cat([examples.features, embedder.embed(new)]) if len(new) else examples.features
        return replace(examples, features=features if kept is None else features[kept])

    @cached_property
    def head(self) -> Head:
        """The head with this task's hyperparameters."""
        return self.model_head.for_task(self.examples)

    @property
    def before_steps(self) -> "Fitted":
        """Gradient steps have seen every example, so all held-out figures come from before them."""
        return self

    @cached_property
    def layer(self) -> HeadLayer:
        """From features to scores, without the pile."""
        return self._as_layer(self.values())

    def values(self, pile: Tensor | None = None, temperature: float = 1.0) -> Values:
        given = self.examples.features, self.examples.targets
        return self.head.fit(*given) if pile is None else self.head.fit_with_pile(*given, pile, temperature)

    def layer_with_pile(self, pile: Tensor, temperature: float) -> HeadLayer:
        """It also keeps the values from before the pile, if the head's own novelty reads any."""
        values = self.values(pile, temperature)
        plain = {} if type(self.model_head).novelty is Head.novelty else self.layer.values
        changed = {f"plain_{name}": each for name, each in plain.items() if not each.equal(values[name])}
        return self._as_layer(values | changed)

    @cached_property
    def held_out(self) -> HeldOut:
        """Each example's scores and novelty, from a head that never saw its group."""
        return HeldOut.of(self.head, self.examples.features, self.examples.targets, self.examples.groups)

    @property
    def directions(self) -> Tensor:
        """Each class's direction [way, d], for novelty."""
        return class_directions(self.examples.features.detach(), self.examples.targets)

    def film_score(self) -> float:
        """How well the features suit the task. The amount of FiLM with the highest score is taken."""
        return self.head.film_score(self.examples.features, self.examples.targets, self.examples.groups)

    def _as_layer(self, values: Values) -> HeadLayer:
        return HeadLayer(self.head, values, part_name(type(self.model_head)))


class Tuned(Fitted):
    """Two heads, on the tuned features and on those from before the steps. `HeadLayer` averages their scores.

    The frozen one keeps what steps on a few examples make a backbone forget.
    """

    @cached_property
    def before_steps(self) -> Fitted:  # type: ignore[override]
        untuned = self.examples.features.chunk(2, 1)[1]
        return Fitted(self.model_head, replace(self.examples, features=untuned, pile=None, is_tuned=False))

    @cached_property
    def head(self) -> Head:
        return self.before_steps.head

    @cached_property
    def held_out(self) -> HeldOut:
        return self.before_steps.held_out

    @property
    def directions(self) -> Tensor:
        halves = self.examples.features.detach().chunk(2, 1)
        return torch.cat([class_directions(each, self.examples.targets) for each in halves], 1)

    def values(self, pile: Tensor | None = None, temperature: float = 1.0) -> Values:
        features, targets = self.examples.features.chunk(2, 1)[0], self.examples.targets
        head = self.head.with_features(features)
        if pile is None:
            return self.before_steps.values() | with_prefix("tuned", head.fit(features, targets))
        own = head.fit_with_pile(features, targets, pile.chunk(2, 1)[0], temperature)
        return self.before_steps.values(pile.chunk(2, 1)[1], temperature) | with_prefix("tuned", own)


class Scores(Fitted):
    """Of targets that aren't classes."""

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOutScores.of(
            self.head, self.examples.features, self.examples.targets, self.examples.groups
        )

    @property
    def directions(self) -> Tensor:
        """No head here reads them, but they tell a classifier the features' width and device."""
        return self.examples.features[:1]


class Patches(Scores):
    """Of one class. Its examples keep few of their patches, so the images are embedded a chunk at a time."""

    def with_images(
        self, examples: Examples, embedder: Embedder, new: Pixels, kept: Tensor | None = None
    ) -> Examples:
        new = new if kept is None else new.select(kept[len(examples.features) :].nonzero()[:, 0])
        return remembering(examples, map(embedder.embed, embedder.in_chunks(new)), self.model_head.width)
