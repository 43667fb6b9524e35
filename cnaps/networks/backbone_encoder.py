"""A set encoder on the frozen backbone's early maps."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.networks.encoder import Encoder, SupportSet
from cnaps.networks.task_norm import image_moments


class BackboneSetEncoder(Encoder):
    """Embeds each image alone, from the statistics of the frozen backbone's early maps, and averages."""

    name = "backbone"
    reads_labels = False
    _STAGES_READ = 2

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        widths = backbone.map_widths[: self._STAGES_READ + 1]
        self.embed = nn.Sequential(
            nn.Linear(2 * sum(widths) or backbone.width, 128), nn.GELU(), nn.Linear(128, SUMMARY_WIDTH)
        )

    def summarise(self, support: SupportSet) -> Tensor:
        with torch.no_grad():
            statistics = support.map(partial(self._statistics, support.backbone))
        with torch.autocast(statistics.device.type, enabled=False):
            embedded = self.embed(statistics)
        # Bounded, so that an unfamiliar domain cannot push FiLM far past what training saw.
        return embedded.mean(0).tanh()

    def _statistics(self, backbone: Backbone, images: Tensor) -> Tensor:
        images = backbone.shrink(images)
        if backbone.map_widths:
            outputs = [backbone.stem(images)]
            for stage in range(min(self._STAGES_READ, backbone.stages)):
                outputs.append(backbone.stage(stage, outputs[-1]))
            moments = [image_moments(backbone.as_map(output)) for output in outputs]
            groups = [values for own in moments for values in (own.mean, own.variance.sqrt())]
        else:
            groups = [backbone(images)]
        return torch.cat([F.layer_norm(values, values.shape[1:]) for values in groups], dim=1)
