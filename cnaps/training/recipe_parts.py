"""The optimisers and schedules that a recipe can name, and the building of all its parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import torch

from cnaps.config.parts import Part, build_part, part_arguments, part_name
from cnaps.config.recipe import Recipe
from cnaps.training.callbacks import Callback
from cnaps.training.loss import Loss, as_loss

Groups = list[dict[str, Any]]


class Optimiser(Part):
    """Makes a torch optimiser. Subclasses implement `__call__`.

    Examples:
        >>> import torch
        >>> from cnaps.training import Optimiser, Recipe
        >>> class Rms(Optimiser):
        ...     def __call__(self, groups):
        ...         return torch.optim.RMSprop(groups)
        >>> recipe = Recipe(optimiser=Rms())
    """

    role = "optimiser"

    def __call__(self, groups: Groups) -> torch.optim.Optimizer:
        """A torch optimiser for these parameter groups, each of which has its `params` and its `lr`."""
        raise NotImplementedError(f"{type(self).__name__} needs a __call__(groups) method")


class Adam(Optimiser):
    """Adam.

    Args:
        betas: The decay rates of the gradient's mean and of its square.
        weight_decay: An L2 penalty that is added to the gradient.
    """

    name = "adam"

    def __init__(self, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0.0) -> None:
        first, second = betas
        self.settings: dict[str, Any] = {"betas": (float(first), float(second)), "weight_decay": weight_decay}

    def __call__(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, **self.settings)


class AdamW(Adam):
    """Adam with decoupled weight decay.

    Args:
        betas: The decay rates of the gradient's mean and of its square.
        weight_decay: Each step shrinks the weights by this times their learning rate.
    """

    name = "adamw"

    def __init__(self, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0.01) -> None:
        super().__init__(betas, weight_decay)

    def __call__(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, **self.settings)


class SGD(Optimiser):
    """Stochastic gradient descent.

    Args:
        momentum: The share of the last update that carries on.
        weight_decay: An L2 penalty that is added to the gradient.
    """

    name = "sgd"

    def __init__(self, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay

    def __call__(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.momentum, weight_decay=self.weight_decay)


class Schedule(Part):
    """Subclasses implement `__call__`. A schedule keeps no state, so it resumes by itself.

    Examples:
        >>> from cnaps.training import Schedule
        >>> class Falling(Schedule):
        ...     def __call__(self, step, steps):
        ...         return 1 - step / steps
        >>> Falling()(25, 100)
        0.75
    """

    role = "schedule"

    def __call__(self, step: int, steps: int) -> float:
        """The factor of every learning rate at step number `step`, from 0, of `steps`."""
        raise NotImplementedError(f"{type(self).__name__} needs a __call__(step, steps) method")


class Constant(Schedule):
    """The rates as they are given."""

    name = "constant"

    def __call__(self, step: int, steps: int) -> float:
        return 1.0


class OneCycle(Schedule):
    """A straight rise, then half a cosine.

    Args:
        warm_up: The share of the run that the rise takes.
    """

    name = "one-cycle"

    def __init__(self, warm_up: float = 0.1) -> None:
        if not 0 <= warm_up < 1:
            raise ValueError(f"warm_up is a share of at least 0 and below 1, not {warm_up}")
        self.warm_up = warm_up

    def __call__(self, step: int, steps: int) -> float:
        done = (step + 0.5) / steps
        if done < self.warm_up:
            return done / self.warm_up
        return (1 + math.cos(math.pi * (done - self.warm_up) / (1 - self.warm_up))) / 2


@dataclass(frozen=True)
class RecipeParts:
    """A recipe's parts, built.

    Attributes:
        settings: The recipe as a checkpoint keeps it, to tell whether a resumed run has the same one.
    """

    loss: Loss
    optimiser: Callable
    schedule: Callable[[int, int], float]
    callbacks: dict[str, Callback]
    settings: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, more_callbacks: Sequence[Callback] = ()) -> Self:
        def built(base: type, given: Any, key: str) -> Any:
            return build_part(base, given, recipe.arguments.get(key)) if isinstance(given, str) else given

        settings = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
        del settings["arguments"]
        parts = {}
        for role, base in {"loss": Loss, "optimiser": Optimiser, "schedule": Schedule}.items():
            parts[role] = built(base, getattr(recipe, role), role)
            if not callable(parts[role]) or (isinstance(parts[role], type) and issubclass(parts[role], Part)):
                raise ValueError(f"{role} takes a name, an instance or a function, not {parts[role]!r}")
            settings[role], settings[f"{role}'s arguments"] = _described(parts[role])

        callbacks = [built(Callback, each, f"callbacks.{each}") for each in recipe.callbacks]
        settings["callbacks"] = list(map(_described, callbacks))
        named: dict[str, Callback] = {}
        for callback in (*callbacks, *more_callbacks):
            if not isinstance(callback, Callback):
                raise ValueError(f"callbacks takes instances of cnaps.training.Callback, not {callback!r}")
            name = part_name(type(callback))
            named[f"{name} {sum(key.startswith(f'{name} ') for key in named) + 1}"] = callback
        return cls(as_loss(parts["loss"]), parts["optimiser"], parts["schedule"], named, settings)


def _described(part: Any) -> tuple[str, dict[str, Any]]:
    """A name, and whichever arguments can be told."""
    if isinstance(part, Part):
        return part_name(type(part)), part_arguments(part) or {}
    if isinstance(part, partial):
        return _described(part.func)[0], _simple(part.keywords)
    if hasattr(part, "__name__"):
        return part.__name__, {}
    # torch's own losses list their settings there.
    return type(part).__name__, _simple(
        {key: getattr(part, key) for key in getattr(part, "__constants__", ())}
    )


def _simple(values: dict[str, Any]) -> dict[str, Any]:
    def is_simple(value: Any) -> bool:
        return (
            all(map(is_simple, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
        )

    return {name: value for name, value in values.items() if is_simple(value)}
