"""The paper's classifier adaptation network ψ_w (Requeima et al. 2019), which generates a linear head.

Each class c is represented by z_c, the mean of its adapted support features. One network serves all classes,
so a task may have any number of them:

    w_c = z_c + ψ_w(z_c),    b_c = ψ_b(z_c),    logit_c(x) = w_c · f(x) + b_c
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.heads.base import Head, Values, class_means
from cnaps.heads.ridge import RidgeHead


class LinearClassifierAdaptationNetwork(Head):
    """The original implementation's head, which turns each class's mean into its weights and bias.

    Args:
        width: d, the width of the features.

    Examples:
        >>> import torch
        >>> from cnaps import LinearClassifierAdaptationNetwork
        >>> weight, bias = LinearClassifierAdaptationNetwork(8)(torch.randn(3, 8))
        >>> weight.shape, bias.shape
        (torch.Size([3, 8]), torch.Size([3]))
    """

    name = "linear-original"

    def __init__(self, width: int = 512) -> None:
        super().__init__(width)
        self.weight_block = _block(width, width, width)
        self.bias_block = _block(width, 1, 1)

    def forward(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Class representations [way, d] to weights [way, d] and biases [way]."""
        return means + self.weight_block(means), self.bias_block(means).squeeze(1)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        weight, bias = self(class_means(features, targets))
        return {"weight": weight, "bias": bias}


class WhitenedLinearHead(RidgeHead):
    """Generates the head from whitened class means. Untrained, it equals the ridge head."""

    name = "linear"
    merges_copies = True
    held_out_logits = Head.held_out_logits  # the ridge's closed form knows nothing of the network
    _HIDDEN = 32

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.correction = _block(width, self._HIDDEN, width + 1)
        for parameter in self.correction[-1].parameters():
            nn.init.zeros_(parameter)
        # These learn what the ridge's own correction for class sizes leaves over.
        self.gain_by_share = nn.Parameter(torch.zeros(()))
        self.bias_by_share = nn.Parameter(torch.zeros(()))

    def layer(self, means: Tensor, centre: Tensor, targets: Tensor) -> Values:
        shots = targets.sum(0)
        log_share = (shots / shots.mean()).log()
        lengths = means.norm(dim=1, keepdim=True)
        correction = self.correction(F.normalize(means) * self.width**0.5) / self.width**0.5
        gain = self.ridge.scale(targets) * (self.gain_by_share * log_share).exp()
        weight = gain[:, None] * (means + lengths * correction[:, :-1])
        return {
            "weight": weight,
            "bias": correction[:, -1] + self.bias_by_share * log_share - weight @ centre,
        }


def _block(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ELU(), nn.Linear(hidden, hidden), nn.ELU(), nn.Linear(hidden, outputs)
    )
