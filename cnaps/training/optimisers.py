"""The optimisers and the schedules of their rates that a recipe can name."""

import math
from typing import Any

import torch

from cnaps.config.parts import Part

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
