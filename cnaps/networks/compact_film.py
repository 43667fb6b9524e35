"""Small FiLM generators, which start at the unadapted backbone."""

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone, Film, Films, StageInputs
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.networks.generator import FilmGenerator

_HIDDEN = 64


class SharedFilm(FilmGenerator):
    """One learned FiLM for all tasks. With several `amounts`, a task decides only how much of it to use."""

    name = "shared"
    learning_rates = {"offset": "gate"}
    unit: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        weights = backbone.film_weights()
        self.layout = [[len(weight) for weight in stage] for stage in weights]
        # The mean size of a norm's weight is the unit of its shift.
        units = [weight.abs().mean().expand_as(weight) for stage in weights for weight in stage]
        self.register_buffer("unit", torch.cat(units), persistent=False)
        self.offset = nn.Parameter(torch.zeros(2 * len(self.unit)))

    def generate(self, z: Tensor, inputs: StageInputs) -> Films:
        return self(z)

    def forward(self, z: Tensor) -> list[list[Film]]:
        """`z_G` [64] to FiLM values."""
        gamma, beta = self.changes(z).chunk(2)
        channels = [count for stage in self.layout for count in stage]
        films = map(Film, (1 + gamma).split(channels), (beta * self.unit).split(channels))
        return [[next(films) for _ in stage] for stage in self.layout]

    def changes(self, z: Tensor) -> Tensor:
        """Every γ − 1, and then every β in its unit, as one vector."""
        return self.offset


class CompactFilmNetwork(SharedFilm):
    """The default generator: a term for all tasks, plus a small network of `z_G`."""

    name = "compact"

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.hidden = nn.Sequential(nn.Linear(SUMMARY_WIDTH, _HIDDEN), nn.GELU())
        self.output = nn.Linear(_HIDDEN, len(self.offset), bias=False)
        nn.init.zeros_(self.output.weight)

    def changes(self, z: Tensor) -> Tensor:
        return self.offset + self.output(self.hidden(z))

    def penalty(self) -> Tensor:
        """The sum of the squared output weights, which play the part of the gates."""
        return self.output.weight.square().sum()
