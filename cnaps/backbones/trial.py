"""Trying a network of the user's on a few images, so that one that can't serve is refused by its cause."""

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone, Film, norm_names
from cnaps.compute.chunks import check_full_precision, without_autocast

_THROUGH_NET = (
    "Each task adapts a frozen copy of self.net, so run every layer through self.net, and keep no references "
    "to the network's layers"
)


@without_autocast()
def try_out(backbone: Backbone, side: int, with_film: bool) -> None:
    """Raise `ValueError` unless it gives features [N, width] that depend on each image alone, and on FiLM."""
    weight = next(backbone.parameters(), None)
    if weight is None:
        raise ValueError("this backbone has no weights: for fixed features, use Classifier.from_features")
    check_full_precision(weight.dtype)
    for name, norm in backbone.named_modules():
        if not isinstance(norm, nn.modules.batchnorm._BatchNorm):  # noqa: SLF001
            continue
        if norm.training:  # the trial would spoil its statistics
            raise ValueError(f"the backbone's batch norm {name} is in train mode. {_THROUGH_NET}")
        if norm.running_mean is None:
            raise ValueError(
                f"the backbone's batch norm {name} has no running statistics, so an answer would depend on "
                "the other queries: build it with track_running_stats=True. norm='task' then normalises by "
                "the support set"
            )
    images = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0)).to(weight)
    images[2] += 1
    with torch.no_grad():
        first, second = _features(backbone, images[:2]), _features(backbone, images[::2])
    if (first[0] - second[0]).norm() > 0.01 * first[0].norm():
        raise ValueError(
            "this backbone's features of an image depend on the other images in its batch: normalise by "
            "running statistics, and keep the batch as the first dimension"
        )
    if with_film and all(backbone.film_layers) and not weight.is_inference():
        _check_film(backbone, images[:2])


def _features(backbone: Backbone, images: Tensor) -> Tensor:
    try:
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            output = backbone(images)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"this backbone fails on images {list(images.shape)}: {' '.join(str(error).split())[:300]}. It "
            "must take 3 colour channels, also of grey images. For another size, give it a Preprocessing"
        ) from error
    if not isinstance(output, Tensor):
        raise ValueError(
            f"this backbone gives a {type(output).__name__}, and must give one tensor [N, width]: "
            "pick the features in a module around it, or in the pool method of a subclass"
        )
    if output.shape != (len(images), backbone.width):
        is_flat = output.ndim == 2 and len(output) == len(images)
        remedy = f"give width={output.shape[1]}" if is_flat else "pool and flatten them to [N, width]"
        raise ValueError(
            f"this backbone has a width of {backbone.width}, and its features of {len(images)} images are "
            f"{list(output.shape)}: {remedy}"
        )
    return output


@torch.inference_mode(False)
@torch.enable_grad()
def _check_film(backbone: Backbone, images: Tensor) -> None:
    """A few norms may never run, as in an unused head, unless they seem to run under another name."""
    shifts = [[torch.zeros_like(w, requires_grad=True) for w in stage] for stage in backbone.film_weights()]
    with torch.random.fork_rng([images.device] if images.is_cuda else []):
        output = backbone(images.clone(), [[Film(1 + each, each) for each in stage] for stage in shifts])
    if output.requires_grad:
        output.sum().backward(inputs=[each for stage in shifts for each in stage])
    has_others = any(
        norm_names(child) for name, child in backbone.named_children() if name not in ("net", "companions")
    )
    for names, stage in zip(backbone.film_layers, shifts, strict=True):
        missed = [name for name, shift in zip(names, stage, strict=True) if shift.grad is None]
        if missed and (has_others or missed == names):
            raise ValueError(f"FiLM on the backbone's norm {missed[0]} has no effect. {_THROUGH_NET}")
