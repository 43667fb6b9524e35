"""A head that is fitted to one task's examples."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cnaps.config.parts import part_name
from cnaps.examples import Examples
from cnaps.heads.base import Head, HeadLayer, Values
from cnaps.heads.groups import can_be_held_out
from cnaps.uncertainty.held_out import HeldOut, held_out_novelty


@dataclass(frozen=True, eq=False)
class Fitted:
    """The model's head and a task's examples. What follows from them is computed when it is first read."""

    model_head: Head
    examples: Examples

    @cached_property
    def head(self) -> Head:
        """The head with this task's hyperparameters."""
        examples = self.examples
        if examples.untuned is None:
            return self.model_head.for_task(examples)
        return self.before_steps.head.with_features(examples.features)

    @cached_property
    def layer(self) -> HeadLayer:
        """From features to scores, without the pile."""
        return self._as_layer(self.head.fit(self.examples.features, self.examples.targets))

    def layer_with_pile(self, pile: Tensor, temperature: float) -> HeadLayer:
        """It also keeps the values from before the pile, if the head's own novelty reads any."""
        values = self.head.fit_with_pile(self.examples.features, self.examples.targets, pile, temperature)
        plain = {} if type(self.head).novelty is Head.novelty else self.layer.values
        changed = {f"plain_{name}": each for name, each in plain.items() if not each.equal(values[name])}
        return self._as_layer(values | changed)

    @cached_property
    def held_out(self) -> HeldOut:
        """Each example's scores and novelty, from a head that never saw its group."""
        given = self.head, self.examples.features, self.examples.targets, self.examples.groups
        if self.examples.untuned is None:
            return HeldOut.of(*given)
        before = self.before_steps.held_out
        assert before.novelty is not None
        # Steps can stretch the features as a whole, which only the tuned examples show.
        novelty = before.novelty.maximum(held_out_novelty(*given))
        return replace(before, logits=self.stretch * before.logits, novelty=novelty)

    @cached_property
    def before_steps(self) -> "Fitted":
        """For a task that took gradient steps."""
        assert self.examples.untuned is not None
        return Fitted(self.model_head, replace(self.examples, features=self.examples.untuned, untuned=None))

    @cached_property
    @torch.no_grad()
    def stretch(self) -> float:
        """How much further apart the steps have moved the scores. They get no more certain for that."""
        examples = self.examples
        if examples.untuned is None or not len(self.before_steps.held_out.columns):
            return 1.0
        held = can_be_held_out(examples.targets, examples.groups)
        tuned = self.head.held_out_logits(examples.features, examples.targets, examples.groups)[held]
        before, after = (float(each.std(1).mean()) for each in (self.before_steps.held_out.logits, tuned))
        return max(after / before, 1.0) if before else 1.0

    def film_score(self) -> float:
        """How well the features suit the task. The amount of FiLM with the highest score is taken."""
        return self.head.film_score(self.examples.features, self.examples.targets, self.examples.groups)

    def _as_layer(self, values: Values) -> HeadLayer:
        return HeadLayer(self.head, values, part_name(type(self.model_head)))
