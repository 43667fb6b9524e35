"""Heat maps: where in an image the evidence for a class lies.

A position's evidence is g·(a − ā): the first-order fall in the class's score if the position's activation `a`
were replaced by the image's typical one. Each gradient `g` is counted once, at the last map it passes, so
what a class token read is traced back to the patches that it came from. Evidence for the class and against it
is summed apart over the stages of every backbone, and a position shows the larger of the two.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.features.pixels import Pixels
from cnaps.heads.patches import distances
from cnaps.task import Task
from episodes.classes import Label, Labels, is_ordered, plain_label
from episodes.images import read_image

_SIDE = 64
_BLUR = 0.05  # of the image's side
_SMALLEST_MAP = 8  # a coarser map passes its gradient on to a finer one before it
# A transformer gathers evidence in a few tokens that may lie anywhere, and their stage would drown the rest.
# So each stage's map is divided by its norm to this power. Below 1, a stage that goes unused stays faint.
_EVENING = 0.75
_AT_ONCE = 8  # a backward pass keeps every activation
_CELLS = 8


def heat_maps(task: Task, pixels: Pixels, label: Label | Labels | None, size: int | None) -> Iterator[Tensor]:
    """A map [H, W] for each image, as `Classifier.explain` describes it."""
    columns = _columns(None if task.embedder.patches else label, task.classes, len(pixels))
    has_maps = all(each.map_widths for each in (task.embedder.frozen, *task.embedder.frozen.companions))
    method = _by_patches if task.embedder.patches else _by_gradients if has_maps else _by_hiding
    step = min(task.embedder.chunks.size, _AT_ONCE)
    for start in range(0, len(pixels), step):
        part = slice(start, start + step)
        images, wanted = pixels.raw(part).detach(), None if columns is None else columns[part]
        pro, con = _blurred(method(task, images, wanted).cpu()).unbind(1)
        for position, square in enumerate(pro.where(pro >= con, -con), start):
            picture, is_cropped = pixels.picture(position)
            yield _in_frame(square, picture.height, picture.width, is_cropped, size)


def overlay(image: Any, heat: Tensor) -> Image.Image:
    """Draw a heat map on its image: the evidence glows, and the rest is dimmed.

    Args:
        image: A path, a PIL image or 8-bit pixels, of any size with the map's proportions.
        heat: One map [H, W] from `Classifier.explain`. Its colours are scaled to its own peak.

    Returns:
        An RGB picture of the image's size.

    Raises:
        ValueError: If the image can't be read, or `heat` isn't one map.

    Examples:
        >>> from cnaps import CNAPs, overlay
        >>> heat = CNAPs.pretrained("resnet18").adapt("examples").explain("photos/IMG_0100.jpg")[0]
        >>> overlay("photos/IMG_0100.jpg", heat).size
        (24, 24)
    """
    from matplotlib import colormaps

    picture, heat = read_image(image), torch.as_tensor(heat).detach().cpu().float()
    if heat.ndim != 2:
        raise ValueError(f"heat must be one map [H, W], not {list(heat.shape)}")
    levels = (255 * heat.clamp(min=0) / heat.max().clamp(min=1e-12)).byte().numpy()
    colours = Image.fromarray(levels).resize(picture.size, Image.Resampling.BILINEAR)
    table = colormaps["inferno"](np.arange(256), bytes=True)
    table[:, 3] = np.linspace(70, 170, 256)
    colours.putpalette(table.tobytes(), "RGBA")
    return Image.alpha_composite(picture.convert("RGBA"), colours.convert("RGBA")).convert("RGB")


def _columns(label: Label | Labels | None, classes: Sequence[Label], count: int) -> Tensor | None:
    if label is None:
        return None
    labels: Any = label if is_ordered(label) and getattr(label, "ndim", 1) > 0 else [label] * count
    names = list(map(plain_label, labels))
    if len(names) != count:
        raise ValueError(f"there are {count} images but {len(names)} labels")
    for name in names:
        if name not in classes:
            raise ValueError(f"{name!r} is none of the classes: {', '.join(map(repr, classes[:20]))}")
    return torch.tensor([classes.index(name) for name in names], dtype=torch.long)


def _scores(task: Task, logits: Tensor, columns: Tensor) -> Tensor:
    """[Q]: how far each image's class is above the mean of all classes, if they compete."""
    return logits.gather(1, columns.to(logits.device)[:, None])[:, 0] - logits.mean(1) * task.has_classes


@torch.no_grad()
def _by_patches(task: Task, images: Tensor, columns: Tensor | None) -> Tensor:
    """The same of one class: how much further each patch is from the good ones than the image's median."""
    each, pictures = (
        distances(task.layer.values["memory"], task.embed(images)),
        task.embedder.preprocessing.pictures,
    )
    side = math.isqrt(each.shape[1] // pictures)
    excess = (each - each.median(1, keepdim=True).values).clamp(min=0)
    return _for_and_against(excess.view(-1, pictures, side, side).amax(1, keepdim=True))


@torch.inference_mode(False)
@torch.enable_grad()
def _by_gradients(task: Task, images: Tensor, columns: Tensor | None) -> Tensor:
    """Maps [Q, 2, 64, 64] for and against, from one pass forwards and one back."""
    # Copies, since tensors that were made in inference mode can't take part in a backward pass.
    own, head = (
        {name: value.detach().clone() for name, value in values.items()}
        for values in (task.embedder.task_values(), task.layer.values)
    )
    frozen = task.embedder.frozen.opened()
    frozen = copy.deepcopy(frozen) if next(frozen.parameters()).is_inference() else frozen
    embedder = task.embedder.changed(half_precision=False).with_values(own, frozen)
    inputs = task.embedder.pixels(images)[:].clone().requires_grad_()
    maps = inputs.new_zeros(len(images) * embedder.preprocessing.pictures, 2, _SIDE, _SIDE).float()

    def place(backbone: Backbone, finest: int, activations: Tensor, gradient: Tensor) -> Tensor:
        """Adds the evidence of one stage's positions, and lets only the rest of the gradient go on."""
        values, gradient = backbone.positions(activations), gradient.clone()
        if values.shape[3] >= min(_SMALLEST_MAP, finest):
            typical = values.flatten(2).median(2).values[:, :, None, None]
            evidence = (backbone.positions(gradient) * (values - typical)).sum(1, keepdim=True)
            density = _for_and_against(evidence * values.shape[2:].numel())
            maps.add_(
                density / density.flatten(1).norm(dim=1).clamp(min=1e-12)[:, None, None, None] ** _EVENING
            )
            backbone.positions(gradient).zero_()
        return gradient

    features, traces = embedder.traced(inputs)
    for backbone, outputs in traces:
        for activations in outputs if backbone.map_widths else ():
            finest = backbone.positions(outputs[0]).shape[3]
            activations.register_hook(partial(place, backbone, finest, activations.detach()))
    logits = task.layer.scores(head, features) / task.likelihood.temperature
    if not logits.requires_grad:
        return _by_hiding(task, images, columns)
    columns = logits.argmax(1) if columns is None else columns.clone()
    torch.autograd.grad(_scores(task, logits, columns).sum(), inputs)
    return maps.unflatten(0, (len(images), -1)).sum(1)


@torch.no_grad()
def _by_hiding(task: Task, images: Tensor, columns: Tensor | None) -> Tensor:
    """The same of a network that shows no maps: the fall in the score as each part is hidden."""
    logits = task.logits(images)
    columns = logits.argmax(1) if columns is None else columns
    falls, counts = logits.new_zeros(len(images), 1, _CELLS, _CELLS), logits.new_zeros(_CELLS, _CELLS)
    typical = images.flatten(2).median(2).values[:, :, None, None]
    for row, column in product(range(_CELLS - 1), repeat=2):
        window = torch.zeros_like(counts)
        window[row : row + 2, column : column + 2] = 1
        hidden = typical.where(
            F.interpolate(window.repeat(1, 1, task.embedder.preprocessing.pictures, 1), images.shape[2:]).to(
                images
            )
            > 0,
            images,
        )
        fall = _scores(task, logits - task.logits(hidden), columns)
        falls, counts = falls + fall[:, None, None, None] * window * _CELLS**2 / 4, counts + window
    return _for_and_against(falls / counts)


def _for_and_against(evidence: Tensor) -> Tensor:
    """[Q, 1, h, w] as its positive and its negative part, [Q, 2, 64, 64]."""
    resized = F.interpolate(evidence.float(), (_SIDE, _SIDE), mode="bilinear")
    return torch.cat([resized, -resized], 1).clamp(min=0)


def _blurred(maps: Tensor) -> Tensor:
    """A view of each channel's peak puts its evidence on single positions, which would look like noise."""
    places = torch.arange(_SIDE) / _SIDE
    weights = (-(((places[:, None] - places) / _BLUR) ** 2) / 2).exp()
    weights /= weights.sum(1).max()
    return weights @ maps @ weights.T


def _in_frame(square: Tensor, height: int, width: int, is_cropped: bool, size: int | None) -> Tensor:
    """The network's square as the image's [H, W]. What a crop left out holds no evidence."""
    scale = 1 if size is None else min(1, size / max(height, width))
    height, width = max(round(height * scale), 1), max(round(width * scale), 1)
    rows, columns = (min(height, width),) * 2 if is_cropped else (height, width)
    seen = F.interpolate(square[None, None], (rows, columns), mode="bilinear", antialias=True)[0, 0]
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    return F.pad(seen, (left, width - columns - left, top, height - rows - top))
