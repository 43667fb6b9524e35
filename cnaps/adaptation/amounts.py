"""Adapting the backbone under some amount of the generator's FiLM, and choosing that amount."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone, Film, Films, StageInputs
from cnaps.config.settings import Architecture
from cnaps.embedder import Embedder
from cnaps.examples import Examples
from cnaps.features.views import views_of
from cnaps.fitted import Fitted
from cnaps.heads import EvidenceHead, Head, RidgeHead
from cnaps.networks import FilmGenerator, SupportSet
from cnaps.networks.taps import TapNetwork

_SMALLEST_SIDE = 64
# On validation domains, FiLM seldom wins at the full size when its score at the small one is this far behind.
_FAR_BEHIND = 1.0
# How far past its usual shrinkage FiLM must go to count as harm: a constant, and the noise of two images.
_MARGIN, _MARGIN_NOISE = 0.1, 0.2
MOST_SHRINKAGE = 1.0
"""No more than this counts as usual, and it stands in where training measured none."""


class Adapted(NamedTuple):
    """The backbone under one amount of FiLM, and the head for the examples as it sees them."""

    embedder: Embedder
    fitted: Fitted
    is_trained: bool = True


class MostFilm(NamedTuple):
    """The backbone under the largest amount, which small images need even where full ones are better without.

    `features` [N, d] are the examples', once the embedder is set to the small size.
    """

    embedder: Embedder
    amount: float
    features: Tensor | None = None


@dataclass(frozen=True)
class Adaptation:
    """One support set, its summary `z_G` and its class names' texts, and the parts that adapt to them."""

    frozen: Embedder
    support: SupportSet
    z: Tensor | None
    texts: Tensor | None
    generator: FilmGenerator
    taps: TapNetwork | None
    blend_weights: nn.ModuleList
    head: Head

    def under(self, amount: float, side: int | None = None, film: Films | None = None) -> Adapted:
        """With `side`, the images are averaged down.

        `film` takes the place of the generator's.
        """
        support, z, frozen = self.support, self.z, self.frozen
        backbone, head = self.head.tune(support.backbone, support.images, support.targets)
        is_tuned = backbone is not support.backbone
        embedder = Embedder(
            backbone,
            frozen.preprocessing,
            support.chunks,
            None if is_tuned else frozen.cache,
            taps=self.taps(z) if self.taps else (),
            views=head.reads_views,
            half=frozen.half_precision,
        )
        embedder.side = side
        if self.blend_weights:
            embedder.use_task_norm([blend(len(support.images)) for blend in self.blend_weights])

        def generate(inputs: StageInputs) -> Iterator[list[Film]]:
            for stage in () if z is None else self.generator.generate(z, inputs):
                yield [_scaled(Film(*pair), amount) for pair in stage]

        has_film = film is not None or (amount and z is not None and self.generator.adapts)
        if head.reads_views and not (has_film or is_tuned or self.blend_weights or side):
            features = support.views  # the set encoder may have computed them already
        else:
            features = embedder.adapt(support.images, generate if film is None else lambda _: film)
        embedder.chunks = support.chunks.exact  # LITE samples the support set, and never the queries
        examples = Examples(features, support.targets, support.find_groups, z, amount, self.texts)
        return Adapted(embedder, Fitted(head, examples))

    def under_film(self, film: Films, architecture: Architecture) -> Adapted:
        """Under FiLM that the caller gives. The head takes it for the largest amount, or for none."""
        like, weights = self.support.targets, self.support.backbone.film_weights()
        film = [
            [Film(*(torch.as_tensor(each).to(like) for each in pair)) for pair in stage] for stage in film
        ]
        shapes = [[(gamma.shape, beta.shape) for gamma, beta in stage] for stage in film]
        if shapes != [[(weight.shape, weight.shape) for weight in stage] for stage in weights]:
            layout = [list(map(len, stage)) for stage in weights]
            raise ValueError(f"film needs a (γ, β) for each norm layer, by stage, of the widths {layout}")
        amounts = architecture.with_fallback(False).amounts
        is_none = not any((gamma != 1).any() or beta.any() for stage in film for gamma, beta in stage)
        return self.under(0.0 if is_none and 0 in amounts else max(amounts), film=film)

    def best(self, architecture: Architecture, usual_shrinkage: float) -> tuple[Adapted, MostFilm | None]:
        """Under the amount with the best score, where a tie goes to the first.

        A model with a fallback declines FiLM altogether where it does harm.
        """
        amounts = architecture.with_fallback(False).amounts
        best, most, most_film = self.under(amounts[0]), max(amounts), None
        side = small_side(self.frozen.frozen, self.frozen.preprocessing.image_size)
        if side and most > amounts[0] == 0:
            # The early exit needs this small pass anyway, and it often spares the full ones.
            small = self.under(most, side)
            most_film = MostFilm(small.embedder, most, small.fitted.examples.features)
            if small.fitted.film_score() < best.fitted.film_score() - _FAR_BEHIND:
                amounts = amounts[:1]
        for amount in amounts[1:]:
            other = self.under(amount)
            if other.fitted.film_score() > best.fitted.film_score():
                best, other = other, best
            if other.fitted.examples.amount == most and not most_film:
                most_film = MostFilm(other.embedder, most)
        if architecture.has_fallback:
            fallback = self._untrained().under(0.0)
            if _does_harm(best.fitted, fallback.fitted, self.support.backbone.width, usual_shrinkage):
                return fallback._replace(is_trained=False), None
        return best, most_film

    def _untrained(self) -> "Adaptation":
        """The trained head and taps have only seen FiLM, so a fallback takes neither."""
        backbone = self.support.backbone
        head: Head = RidgeHead(backbone.width)
        if self.head.reads_views or self.head.reads_names:
            head = EvidenceHead(sum(view.width for view in views_of(backbone)), backbone)
        head = head.to(self.support.targets).eval()
        return replace(self, z=None, taps=None, blend_weights=nn.ModuleList(), head=head)


def small_side(backbone: Backbone, image_size: int) -> int | None:
    """The side of the images in a fast model's small pass, or None where there is no such pass."""
    side = round(image_size * backbone.exit_scale)
    return side if backbone.is_fast and not backbone.fixed_size and side >= _SMALLEST_SIDE else None


@torch.no_grad()
def _does_harm(adapted: Fitted, frozen: Fitted, width: int, usual_shrinkage: float) -> bool:
    """Whether FiLM is clearly worse held out, or no better while it draws images closer than usual.

    FiLM of another domain mutes the channels that tell these images apart, which shows even at one shot.
    """
    right = [(each.held_out.logits.argmax(1) == each.held_out.columns).float() for each in (adapted, frozen)]
    gains = right[0] - right[1]
    if gains.sum() < -2 * gains.abs().sum().sqrt():  # a sign test
        return True
    allowed = usual_shrinkage + _MARGIN + _MARGIN_NOISE / math.sqrt(len(frozen.examples.features) - 1)
    features = (each.examples.features[:, :width] for each in (frozen, adapted))
    return bool(gains.sum() <= 0 and shrinkage(*features) > allowed)


def shrinkage(frozen: Tensor, adapted: Tensor) -> float:
    """How far FiLM lowers the log variance of the same images' final features [N, width], at unit length."""
    before, after = (F.normalize(each).var(0).sum() for each in (frozen, adapted))
    return float((before / after).log())


def _scaled(film: Film, amount: float) -> Film:
    return film if amount == 1 else Film(1 + amount * (film.gamma - 1), amount * film.beta)
