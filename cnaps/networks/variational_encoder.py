"""A set encoder whose `z_G` is a random variable, as in neural processes (Garnelo et al. 2018)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from cnaps.backbones.base import Backbone
from cnaps.config.parts import build_part
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.networks.encoder import Encoder, SupportSet
from cnaps.uncertainty.posterior import Draw, Stochastic

_LEAST_SPREAD = 0.01


class VariationalEncoder(Stochastic, Encoder):
    """A Gaussian around another encoder's summary. Training samples it, and so does `samples` above 1.

    The loss gains KL(q(z | support and queries) ‖ q(z | support)), so the spread learns how far more images
    would move `z_G`. Samples always come from the support set's Gaussian, so no query's label reaches them.

    Args:
        mean: The name of the encoder that gives the mean.
        kl_weight: Multiplies the KL term, which is divided by the number of queries.
    """

    name = "variational"
    learning_rates = {"spread": "gate"}

    def __init__(self, backbone: Backbone, norm: str, mean: str = "backbone", kl_weight: float = 1.0) -> None:
        super().__init__()
        if not 0 <= kl_weight < math.inf:
            raise ValueError(f"kl_weight must be at least 0, not {kl_weight}")
        self.mean = build_part(Encoder, mean, None, backbone=backbone, norm=norm)
        self.reads_labels, self.kl_weight = self.mean.reads_labels, kl_weight
        self.spread = nn.Linear(SUMMARY_WIDTH + 1, SUMMARY_WIDTH)
        nn.init.zeros_(self.spread.weight)
        nn.init.constant_(self.spread.bias, -2.5)
        self._draw: Draw | None = None

    def posterior(self, support: SupportSet) -> Normal:
        """Over `z_G` [64]. Its spread also knows the number of images."""
        mean = self.mean.summarise(support).flatten()
        inputs = torch.cat([mean, mean.new_tensor([4 / math.sqrt(len(support.targets))])])
        return Normal(mean, _LEAST_SPREAD + self.spread(inputs).sigmoid(), validate_args=False)

    def summarise(self, support: SupportSet) -> Tensor:
        posterior = self.posterior(support)
        if self._draw is not None:
            return posterior.mean + posterior.stddev * self._draw.normal("z", posterior.mean)
        return posterior.rsample() if self.training and torch.is_grad_enabled() else posterior.mean

    def fix(self, model: nn.Module, draw: Draw) -> None:
        self._draw = draw

    def loss_term(self, outcome: Any) -> Tensor:
        """From training's `Outcome`."""
        task, model = outcome.episode, outcome.model
        support = model.support_set(task.support, task.support_labels)
        images, labels = (task.support, task.query), (task.support_labels, task.query_labels)
        whole = model.support_set(torch.cat(images), torch.cat(labels))
        divergence = kl_divergence(self.posterior(whole), self.posterior(support)).sum()
        return self.kl_weight * divergence / len(task.query)
