"""Fitting log T as a linear function of each task's descriptors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_WEIGHT_DECAY = 1e-3
_TAILS = 0.01


def fit_regression(
    descriptors: Sequence[Tensor], logits: Sequence[Tensor], columns: Sequence[Tensor]
) -> dict[str, list[float]]:
    """Minimise the tasks' mean NLL, from each one's descriptors [k], logits [Q, way] and columns [Q]."""
    inputs = torch.stack(list(descriptors))
    low, high = inputs.quantile(inputs.new_tensor([_TAILS, 1 - _TAILS]), dim=0)
    inputs = inputs.clamp(low, high)
    centre, spread = inputs.mean(0), inputs.std(0).clamp(min=1e-3)
    standard = (inputs - centre) / spread

    way = max(values.shape[1] for values in logits)
    counts = torch.tensor([len(true) for true in columns])
    shifted = (values - values.amax(1, keepdim=True) for values in logits)
    padded = torch.cat([F.pad(values, (0, way - values.shape[1]), value=-1e9) for values in shifted])
    true, shares = torch.cat(list(columns)), (1 / counts / len(counts)).repeat_interleave(counts)

    coefficients = inputs.new_zeros(inputs.shape[1] + 1, requires_grad=True)
    # The line search accepts only steps that lower the loss, so the fit is never worse than T = 1.
    optimiser = torch.optim.LBFGS([coefficients], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        temperatures = (standard @ coefficients[1:] + coefficients[0]).clamp(-5, 5).exp()
        nll = F.cross_entropy(
            padded / temperatures.repeat_interleave(counts)[:, None], true, reduction="none"
        )
        total = (shares * nll).sum() + _WEIGHT_DECAY * coefficients.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    weights = coefficients.detach()[1:] / spread
    bias = coefficients.detach()[:1] - weights @ centre
    return {"weights": weights.tolist(), "bias": bias.tolist(), "low": low.tolist(), "high": high.tolist()}
