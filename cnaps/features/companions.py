"""Companions: further frozen backbones that see the same image, and whose views join the first one's."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.compute.chunks import sent
from cnaps.features.views import read_stage, triangles
from episodes.preprocessing import Preprocessing


def companion_pass(companion: Backbone, images: Tensor, given: Preprocessing) -> tuple[Tensor, list[Tensor]]:
    """Its views [N, k] and the outputs of its stem and stages, of images that `given` has normalised."""
    own, size = companion.preprocessing, companion.preprocessing.image_size
    with torch.autocast(images.device.type, enabled=False):
        # ONNX and MPS may lack an antialiased resize. Weights on the left are never rounded to int8.
        rows, columns = (
            sent(triangles(side, size, max(size / side, 1)).to(images.dtype), images.device)
            for side in map(int, images.shape[2:])
        )
        resized = own.normalise(given.restore((columns @ (rows @ images).transpose(2, 3)).transpose(2, 3)))
    outputs, views = [companion.stem(resized)], []
    for stage in range(companion.stages):
        outputs.append(companion.stage(stage, outputs[-1]))
        if companion.map_widths:
            with torch.autocast(images.device.type, enabled=False):
                views.append(read_stage(companion, stage, outputs[-1], images.dtype))
    return torch.cat([F.normalize(companion.pool(outputs[-1]).to(images.dtype)), *views], 1), outputs
