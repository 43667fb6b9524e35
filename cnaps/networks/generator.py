"""The interface of a FiLM generator."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Film, Films, StageInputs
from cnaps.config.parts import Part

Layout = Sequence[Sequence[int]]


class FilmGenerator(Part, nn.Module):
    """Turns `z_G` into FiLM values. A subclass implements `generate`.

    A constructor may add typed arguments, and ask for `backbone`, for `layout` (the channels of each norm
    layer, a list for each stage) and for `input_widths` (the channels that enter each stage).

    Examples:
        >>> from cnaps import CNAPs, FilmGenerator
        >>> class Halving(FilmGenerator):
        ...     def __init__(self, layout):
        ...         super().__init__()
        ...         self.layout = layout
        ...     def generate(self, z, inputs):
        ...         return [[(z.new_full([n], 0.5), z.new_zeros(n)) for n in each] for each in self.layout]
        >>> CNAPs(generator="Halving").condition("examples").film[0][0].gamma[0]
        tensor(0.5000)
    """

    role = "generator"
    adapts = True

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        """For each stage in turn, a (γ, β) pair of [channels] for each of its norm layers.

        Args:
            z: `z_G` [64].
            inputs: `inputs(stage)` is the spatial means [N, C] of the support activations that enter a
                stage. They depend on the earlier stages' values, so a generator that reads them yields.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a generate(z, inputs) method")

    def penalty(self) -> Tensor:
        """A term for the loss."""
        return torch.zeros(())


class NullFeatureAdaptationNetwork(FilmGenerator):
    """No FiLM and no penalty.

    Examples:
        >>> import torch
        >>> from cnaps import NullFeatureAdaptationNetwork
        >>> NullFeatureAdaptationNetwork()(torch.zeros(64))
        []
    """

    name = "none"
    adapts = False

    def forward(self, z: Tensor) -> list[list[Film]]:
        return []

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        return self(z)


class _PlainModule(FilmGenerator):
    """A module from `z_G` to all values or, if it is autoregressive, from (z, stage, inputs) to a stage's."""

    def __init__(self, module: nn.Module, autoregressive: bool, stages: int) -> None:
        super().__init__()
        self.module, self.stages = module, stages
        self.autoregressive = getattr(module, "autoregressive", autoregressive)

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        if self.autoregressive:
            return (self.module(z, stage, inputs(stage)) for stage in range(self.stages))
        return self.module(z)


def as_generator(module: nn.Module, autoregressive: bool, stages: int) -> FilmGenerator:
    """`autoregressive` says how to call a plain module that has no attribute of that name."""
    return module if isinstance(module, FilmGenerator) else _PlainModule(module, autoregressive, stages)
