"""The output layer of SNGP (Liu et al. 2020), fitted to each support set in closed form."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.config.limits import check_limits
from cnaps.heads.base import Head, Values
from cnaps.heads.solver import Ridge


class RandomFeatureHead(Head):
    """Bayesian regression on random Fourier features of a Gaussian kernel, with mean-field logits.

    There is no spectral normalisation, since the backbone's weights stay as they were pretrained. Training
    adjusts the length scale, the noise and the logits' scale.

    Args:
        random_features: More of them approximate the kernel better. A saved classifier keeps their square.
        length_scale: Where it starts, in units of the support images' distance from their mean.
        mean_field: The logits are divided by the root of 1 + this times the predictive variance.
    """

    name = "sngp"
    merges_copies = True
    frequencies: Tensor
    phases: Tensor

    def __init__(
        self, width: int, random_features: int = 1024, length_scale: float = 1.5, mean_field: float = 1.0
    ) -> None:
        check_limits({"random_features": random_features, "mean_field": mean_field})
        if not 0 < length_scale < math.inf:
            raise ValueError(f"length_scale must be above 0, not {length_scale}")
        super().__init__(width)
        self.mean_field = mean_field
        self.register_buffer("frequencies", torch.randn(width, random_features))
        self.register_buffer("phases", 2 * math.pi * torch.rand(random_features))
        self.log_length = nn.Parameter(torch.tensor(math.log(length_scale)))
        self.log_noise = nn.Parameter(torch.tensor(math.log(0.1)))
        self.log_scale = nn.Parameter(torch.tensor(math.log(10.0)))

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        values = self._kernel(features)
        mapped = _fourier_features(values, features)
        ridge = Ridge.of(mapped, values["noise"], intercept=False)
        covariance = torch.eye(mapped.shape[1]).to(mapped) - ridge.weights(mapped)
        return values | {"mean": ridge.weights(targets - 1 / targets.shape[1]), "covariance": covariance}

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return _mean_field(values, *_moments(values, features))

    @staticmethod
    def novelty(values: Values, features: Tensor) -> Tensor:
        return _moments(values, features)[1]

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return _mean_field(*self._left_out(features, targets, groups))

    def held_out_novelty(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return self._left_out(features, targets, groups)[2]

    def _left_out(
        self, features: Tensor, targets: Tensor, groups: Tensor | None
    ) -> tuple[Values, Tensor, Tensor]:
        """Held-out means [N, way] and variances [N], with the kernel held as it is for all images."""
        values, labels = self._kernel(features), targets - 1 / targets.shape[1]
        ridge = Ridge.of(_fourier_features(values, features), values["noise"], intercept=False)
        left_out = ridge.left_out(labels, groups)
        return values, labels - left_out.residuals, left_out.variances - values["noise"]

    def _kernel(self, features: Tensor) -> Values:
        """The values that don't depend on the labels."""
        unit = F.normalize(features)
        centre = unit.mean(0)
        # The floor keeps a support set of identical images solvable.
        spread = (unit - centre).square().sum(1).mean().clamp(min=1e-6).sqrt()
        return {
            "centre": centre,
            "length": spread * self.log_length.exp(),
            "noise": self.log_noise.clamp(min=-6).exp(),
            "frequencies": self.frequencies,
            "phases": self.phases,
            "scale": self.log_scale.exp(),
            "factor": unit.new_tensor(self.mean_field),
        }


def _fourier_features(values: Values, features: Tensor) -> Tensor:
    """[N, D], whose dot products approximate exp(−‖x − y‖² / 2 length²) on the unit features."""
    angles = (F.normalize(features) - values["centre"]) / values["length"] @ values["frequencies"]
    return (angles + values["phases"]).cos() * math.sqrt(2 / len(values["phases"]))


def _moments(values: Values, features: Tensor) -> tuple[Tensor, Tensor]:
    """The predictive means [Q, way] and variances [Q]."""
    mapped = _fourier_features(values, features)
    return mapped @ values["mean"], (mapped @ values["covariance"] * mapped).sum(1).clamp(min=0)


def _mean_field(values: Values, means: Tensor, variances: Tensor) -> Tensor:
    return values["scale"] * means / (1 + values["factor"] * variances[:, None]).sqrt()
