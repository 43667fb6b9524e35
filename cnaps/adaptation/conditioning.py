"""The flow from a support set to a task's adapted backbone and head."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.adaptation.copies import Origins
from cnaps.adaptation.early_exit import exit_side
from cnaps.adaptation.support import FittedSupport
from cnaps.backbones.base import Backbone, Film, StageInputs
from cnaps.config.settings import Architecture
from cnaps.embedder import Embedder
from cnaps.features.cache import FeatureCache
from cnaps.features.pixels import Pixels
from cnaps.features.views import views_of
from cnaps.heads import Head
from cnaps.heads.base import Context
from cnaps.heads.evidence import EvidenceHead
from cnaps.heads.ridge import RidgeHead
from cnaps.networks import FilmGenerator, SupportSet
from cnaps.networks.taps import TapNetwork
from cnaps.uncertainty.calibration import Calibration

# On validation domains, FiLM seldom wins at the full size when its merit at the small one is this far behind.
_HOPELESS = 1.0
# On its own domain, FiLM leaves images at least as far apart as they were. These bound the fall of the log
# variance that passes for that: a constant, and the noise of an estimate from two images.
_SHRINKAGE, _SHRINKAGE_NOISE = 0.15, 0.35


class Candidate(NamedTuple):
    """The backbone under one amount of FiLM, and the support set as it sees it."""

    embedder: Embedder
    support: FittedSupport


class MostFilm(NamedTuple):
    """The backbone under the largest amount. Small images need it even where full ones are better without.

    `features` [N, d] are the examples' under this embedder, if they are known.
    """

    embedder: Embedder
    amount: float
    features: Tensor | None = None


@dataclass(frozen=True)
class Conditioning:
    """One support set, its summary, and the parts that adapt to it."""

    examples: SupportSet
    pixels: Pixels
    origins: Origins | None
    context: Context
    generator: FilmGenerator
    taps: TapNetwork | None
    blend_weights: nn.ModuleList
    head: Head
    calibration: Calibration
    cache: FeatureCache | None

    def chosen(self, architecture: Architecture) -> tuple[Candidate, MostFilm | None]:
        """The best of the trained amounts, or the fallback where there is one and that FiLM does harm."""
        best, most_film = self.best(architecture.with_fallback(False).amounts)
        if architecture.has_fallback:
            frozen = self._untrained().under(0.0)
            if _does_harm(best.support, frozen.support, self.examples.backbone.width):
                return frozen, None
        return best, most_film

    def best(self, amounts: Sequence[float]) -> tuple[Candidate, MostFilm | None]:
        """The amount of the generator's FiLM that suits the support set best. A tie goes to the first."""
        if len(amounts) == 1:
            return self.under(amounts[0]), None
        first, most, small = self.under(amounts[0]), max(amounts), None
        if amounts[0] == 0 and (side := exit_side(self.examples.backbone, self.context.image_size)):
            # The early exit needs this small pass anyway, and it often spares the full ones.
            embedder, support = self.under(most, side)
            small = MostFilm(embedder, most, support.features)
            if support.merit() < first.support.merit() - _HOPELESS:
                return first, small
        candidates = {amounts[0]: first} | {amount: self.under(amount) for amount in amounts[1:]}
        best = max(candidates.values(), key=lambda candidate: candidate.support.merit())
        return best, small or MostFilm(candidates[most].embedder, most)

    def under(self, amount: float, side: int | None = None) -> Candidate:
        """With `side`, the images are averaged down, and are judged as if they had their full size."""
        examples, z = self.examples, self.context.z
        backbone, head = self.head.tune(examples.backbone, self.pixels, examples.targets)
        embedder = self._embedder(backbone)
        embedder.side = side

        def generate(inputs: StageInputs) -> Iterator[list[Film]]:
            for stage in () if z is None else self.generator.generate(z, inputs):
                yield [_scaled(Film(*pair), amount) for pair in stage]

        is_frozen = backbone is examples.backbone and not self.blend_weights and side is None
        if is_frozen and head.reads_views and (amount == 0 or z is None or not self.generator.adapts):
            features = examples.views  # the set encoder may have computed them already
        else:
            cache = self.cache if backbone is examples.backbone else None
            features = embedder.embed_support(self.pixels, examples.chunks, generate, cache)
        context = self.context._replace(amount=amount)
        parts = (head, context, self.calibration, self.origins)
        return Candidate(embedder, FittedSupport(features, examples.targets, self.pixels, *parts))

    def _untrained(self) -> "Conditioning":
        """The trained head, taps and temperature have only seen FiLM, so a fallback takes none of them."""
        backbone = self.examples.backbone
        head: Head = RidgeHead(backbone.width)
        if self.head.reads_views or self.head.reads_names:
            head = EvidenceHead(sum(view.width for view in views_of(backbone)), backbone)
        return replace(
            self,
            context=self.context._replace(z=None),
            taps=None,
            blend_weights=nn.ModuleList(),
            head=head.to(self.examples.targets).eval(),
            calibration=Calibration(),
        )

    def _embedder(self, backbone: Backbone) -> Embedder:
        taps = self.taps(self.context.z) if self.taps else ()
        embedder = Embedder(backbone, taps, self.examples.half, self.head.reads_views)
        if self.blend_weights:
            embedder.use_task_norm([blend(len(self.pixels)) for blend in self.blend_weights])
        return embedder


@torch.no_grad()
def _does_harm(adapted: FittedSupport, frozen: FittedSupport, width: int) -> bool:
    """Whether FiLM is clearly worse on held-out examples, or no better while it draws all images together.

    FiLM of another domain mutes the channels that tell these images apart, which shows even at one shot.
    """
    right = [(each.held_out.logits.argmax(1) == each.held_out.columns).float() for each in (adapted, frozen)]
    gains = right[0] - right[1]
    if gains.sum() < -2 * gains.abs().sum().sqrt():  # a sign test
        return True
    after, before = (F.normalize(each.features[:, :width]).var(0).sum() for each in (adapted, frozen))
    allowed = _SHRINKAGE + _SHRINKAGE_NOISE / math.sqrt(len(frozen.features) - 1)
    return bool(gains.sum() <= 0 and after < before * math.exp(-allowed))


def _scaled(film: Film, amount: float) -> Film:
    return film if amount == 1 else Film(1 + amount * (film.gamma - 1), amount * film.beta)
