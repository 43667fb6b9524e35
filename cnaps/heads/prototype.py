"""The nearest class mean, and prototypical networks (Snell et al. 2017), which learn its scale."""

import math

import torch
from torch import Tensor, nn

from cnaps.heads.base import Head, Values, class_means


class PrototypeHead(Head):
    """The logit is −‖x − μ_k‖², with μ_k the class's mean."""

    name = "prototype"

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        centre = features.mean(0)
        means = class_means(features, targets) - centre
        return {"centre": centre, "weight": 2 * means, "bias": -means.square().sum(1)}

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        centred = features - values["centre"]
        return Head.logits(values, centred) - centred.square().sum(1, keepdim=True)


class ProtoNetHead(Head):
    """The logit is −s·‖x − μ_k‖², less a term that all classes share. Train it with `unfreeze`.

    The paper has s = 1, and a network that learns its own scale. A pretrained one needs s to be learned.

    Args:
        scale: Where s starts.
    """

    name = "protonet"

    def __init__(self, width: int, scale: float = 0.1) -> None:
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be above 0, not {scale}")
        super().__init__(width)
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        centre = features.mean(0)
        means, scale = class_means(features, targets) - centre, self.log_scale.exp()
        return {"weight": 2 * scale * means, "bias": -scale * (means.square().sum(1) + 2 * means @ centre)}
