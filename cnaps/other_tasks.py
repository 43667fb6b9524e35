"""From a model to the tasks that training never saw: one class, several labels, numbers, and finding."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cnaps.adaptation.amounts import Adaptation
from cnaps.adaptation.names import describe, embed_names
from cnaps.adaptation.support import Groups, Support
from cnaps.compute.chunks import without_autocast
from cnaps.config.limits import LIMITS
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.embedder import Embedder
from cnaps.examples import Examples
from cnaps.features.pixels import Pixels
from cnaps.features.views import views_of
from cnaps.fitted import Fitted
from cnaps.heads import EvidenceHead, Head
from cnaps.heads.patches import PatchHead
from cnaps.heads.regression import RegressionHead
from cnaps.likelihoods import Likelihood
from cnaps.networks.encoder import SupportSet
from cnaps.other_likelihoods import Bernoulli, OneClass
from cnaps.task import Task

_ENLARGED = 1.5  # faults are small, and this gained on the validation tiles


def image_size_for(model: Any, kind: str) -> int:
    """The side at which a task of this kind reads its images."""
    scale = _ENLARGED if kind == OneClass.kind and not model.backbone.fixed_size else 1
    return min(round(scale * model.image_size), LIMITS["image_size"][1])


@torch.no_grad()
@without_autocast()
def other_task(
    model: Any, kind: type[Likelihood], images: Any, labels: Any, groups: Groups | None = None, **options: Any
) -> Task:
    """As `CNAPs.condition`, for a likelihood that the model wasn't trained on."""
    if unusable := sorted(options.keys() - {"seed"} - ({"names"} if kind is Bernoulli else set())):
        raise ValueError(f"{unusable[0]} has no use in a {kind.kind} task")
    model = model.at_size(image_size_for(model, kind.kind))
    frozen = model.frozen_embedder(examples=images)
    support = Support.of(frozen.pixels(images, reused=True), kind.encoded(labels), groups, images)
    support, likelihood = replace(support, by_class=False).distinct(), kind.of(support.labels)
    targets = likelihood.targets(support.labels, next(frozen.frozen.parameters()))
    assert support.pixels is not None
    if kind is OneClass:
        if len(widths := frozen.frozen.map_widths) < 3:
            raise ValueError(
                "a task of one class reads patches, which takes a ResNet or a vision transformer"
            )
        embedder = frozen.changed(views=False, patches=True)
        empty = Fitted.of(PatchHead(widths[-2]), Examples(targets[:0], targets, support.find_groups))
        fitted = replace(empty, examples=empty.with_images(empty.examples, embedder, support.pixels))
        return Task.of(embedder, fitted, likelihood, model.noise, support=support)
    names = describe(likelihood.classes.names, options.get("names"))
    texts = None if names is None else embed_names(model.backbone, names, likelihood.classes.names)
    head = RegressionHead(_width(model), model.backbone).to(targets).eval()
    adaptation = _adaptation(model, frozen, support.pixels, targets, head)
    adaptation = replace(
        adaptation, texts=texts, support=replace(adaptation.support, find_groups=support.find_groups)
    )
    best = max(map(adaptation.under, _amounts(model)), key=lambda adapted: adapted.fitted.film_score())
    fitted, options = Fitted.of(head, best.fitted.examples), {"names": names} if names else {}
    return Task.of(best.embedder, fitted, likelihood, model.noise, support=support, options=options)


@torch.no_grad()
def finder(model: Any, examples: Any) -> tuple[Embedder, EvidenceHead]:
    """What embeds the images that `find` compares, and the head whose priors weigh their views."""
    frozen = model.frozen_embedder(examples=examples)
    like, pixels = next(frozen.frozen.parameters()), frozen.pixels(examples)
    if not len(pixels):
        raise ValueError("finding needs at least one example")
    is_trained = isinstance(model.head, EvidenceHead)
    head = model.head if is_trained else EvidenceHead(_width(model), model.backbone).to(like)
    adaptation = _adaptation(model, frozen, pixels, like.new_ones(len(pixels), 1), head)
    return adaptation.under(_amounts(model)[-1]).embedder, head


def _adaptation(model: Any, frozen: Embedder, pixels: Pixels, targets: Tensor, head: Head) -> Adaptation:
    """An encoder that reads classes has none to read here, and its `z_G` stays at 0."""
    embed, z = frozen.changed(views=True).embed, targets.new_zeros(SUMMARY_WIDTH)
    seen = SupportSet(pixels, targets, frozen.frozen, frozen.chunks, frozen.half_precision, embed)
    encoder, generator = model.parts()[:2]
    if len(_amounts(model)) > 1 and encoder is not None and not encoder.reads_labels:
        z = encoder.summarise(seen).flatten()
    return Adaptation(frozen, seen, z, None, generator, None, nn.ModuleList(), head)


def _amounts(model: Any) -> list[float]:
    """No FiLM, and the most that was trained for the views."""
    has_film = model.head.reads_views and not model.blend_weights and model.parts()[1].adapts
    return [0.0, max(model.architecture.amounts)] if has_film else [0.0]


def _width(model: Any) -> int:
    return sum(view.width for view in views_of(model.backbone))
