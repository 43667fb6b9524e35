"""More like these: ridge regression of a few examples against the pile, which stands for everything else."""

from collections.abc import Callable

import torch
from torch import Tensor

from cnaps.features.views import split_views
from cnaps.heads.evidence import EvidenceHead, damped
from cnaps.heads.kernels import LEAST_SPREAD
from cnaps.heads.solver import Ridge

BACKGROUND = 512
"""The most images of a pile that stand for it."""

# Chosen on validation domains. The background weighs as so many examples, whatever its size, as it holds
# what is sought too.
_NOISE, _BACKGROUND_WEIGHT = 7.0, 150


def background_of(count: int, seed: int) -> Tensor:
    """Positions in a pile of so many images."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:BACKGROUND].sort().values


def scorer(
    head: EvidenceHead, wanted: Tensor, unwanted: Tensor, background: Tensor
) -> Callable[[Tensor], Tensor]:
    """From features [n, d] to scores [n], which are 0 on the background's mean. It is given features."""
    pictures, others = wanted.shape[1] // head.width, torch.cat([unwanted, background])
    views, nuisances = head.views * pictures, list(head.nuisances.buffers()) * pictures
    shares, centre = head.prior[:, : len(head.views)].sum(0).tile(pictures).softmax(0), others.mean(0)
    counts = torch.tensor([len(wanted), len(unwanted), len(background)])
    roots = torch.tensor([1, 1, (_BACKGROUND_WEIGHT / len(background)) ** 0.5]).repeat_interleave(counts)
    parts = list(map(damped, split_views(torch.cat([wanted, others]) - centre, views), nuisances))
    gains = (
        shares / torch.stack([part.square().sum(1).mean() for part in parts]).clamp(min=LEAST_SPREAD)
    ).sqrt()
    rows = (
        torch.cat([part * gain for part, gain in zip(parts, gains, strict=True)], 1)
        * roots.to(centre)[:, None]
    )
    targets = (torch.arange(len(rows)) < len(wanted)).to(rows)[:, None]
    solved = split_views(Ridge.of(rows, rows.new_tensor(_NOISE), intercept=False).weights(targets).T, views)
    weight = torch.cat(
        [damped(*each[:2]) * each[2] for each in zip(solved, nuisances, gains, strict=True)], 1
    )[0]
    return lambda features: ((features.to(centre) - centre) @ weight).cpu()
