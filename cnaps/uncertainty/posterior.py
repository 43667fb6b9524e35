"""Gaussian posteriors over `z_G` and over the adaptation networks' weights, and models drawn from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from cnaps.compute.sharing import swap_tensor
from cnaps.uncertainty.noise import Draws


class Draw(NamedTuple):
    """Which sample to take, and what its distance from the mean is multiplied by."""

    seed: int
    sample: int
    scale: float

    def normal(self, name: str, like: Tensor) -> Tensor:
        return self.scale * Draws((self.seed, self.sample, name), like, like.shape).normal().to(like.dtype)


class Stochastic:
    """A module with a posterior over its output or over the model's weights."""

    def fix(self, model: nn.Module, draw: Draw) -> None:
        """Turn `model`, a view that this module belongs to, into that sample."""
        raise NotImplementedError


def has_posterior(model: nn.Module) -> bool:
    return any(isinstance(part, Stochastic) for part in model.children())


class WeightPosterior(Stochastic, nn.Module):
    """SWAG's Gaussian around a model's weights (Maddox et al. 2019), half diagonal and half of low rank.

    Args:
        names: The parameters, whose P values are laid end to end.
        spread: Each value's standard deviation [P].
        deviations: The last K iterates minus the running mean, [K, P].
    """

    spread: Tensor
    deviations: Tensor

    def __init__(self, names: Sequence[str], spread: Tensor, deviations: Tensor) -> None:
        super().__init__()
        self.names = list(names)
        self.register_buffer("spread", spread)
        self.register_buffer("deviations", deviations)

    @classmethod
    def stored(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor], like: Tensor) -> Self | None:
        """From a model's file, if it has one."""
        if not header.get("swag"):
            return None
        return cls(header["swag"], tensors["swag.spread"], tensors["swag.deviations"]).to(like)

    def offset(self, draw: Draw) -> Tensor:
        """A sample minus the mean, [P]."""
        low_rank = draw.normal("rank", self.deviations[:, 0]) @ self.deviations
        diagonal = draw.normal("weights", self.spread) * self.spread
        return (diagonal + low_rank / math.sqrt(max(len(self.deviations) - 1, 1))) / math.sqrt(2)

    def fix(self, model: nn.Module, draw: Draw) -> None:
        means = list(map(model.get_parameter, self.names))
        offsets = self.offset(draw).split([mean.numel() for mean in means])
        for name, mean, offset in zip(self.names, means, offsets, strict=True):
            owner, _, attribute = name.rpartition(".")
            swap_tensor(model.get_submodule(owner), attribute, torch.add(mean, offset.view_as(mean)))
