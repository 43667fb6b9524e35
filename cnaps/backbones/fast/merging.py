"""Token merging (after Bolya et al. 2023), for the fast classifiers of file version 2 alone.

It saves under a tenth of a pass, so new tasks don't merge. But those files' heads were fitted to merged
features, and would change about one label in a hundred without. Each token adds its group's residual to its
own value, so the views still read a whole map.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.backbones.fast.kernels import QuickKernels
from cnaps.backbones.transformer import STAGES, StagedTransformer

# The share of its patches that the last stage runs on, the fewest that are merged, and the most in a round.
_KEPT, _FEWEST_MERGED, _SHARE_PER_ROUND = 0.6, 196, 0.3


def use_merging(backbone: Backbone) -> None:
    """Switch a `fast_version`, in place."""
    if isinstance(backbone, StagedTransformer):
        backbone.merges_tokens, backbone.shortcut = True, _merging_stage


def _merging_stage(backbone: StagedTransformer, stage: int, tokens: Tensor) -> Tensor:
    prefix = backbone.prefix_tokens
    if stage < STAGES - 1 or (patches := tokens.shape[1] - prefix) < _FEWEST_MERGED:
        with QuickKernels():
            return backbone.run_blocks(stage, tokens)
    groups = merged(tokens, prefix + round(_KEPT * patches), prefix)
    with QuickKernels(groups.sizes):
        return tokens + groups.spread(backbone.run_blocks(stage, groups.tokens) - groups.tokens)


class Groups(NamedTuple):
    """The groups' mean tokens [N, K, C], their sizes [N, K], and the group of each token [N, T]."""

    tokens: Tensor
    sizes: Tensor
    places: Tensor

    def spread(self, values: Tensor) -> Tensor:
        """A value for each group [N, K, C] as one for each token [N, T, C]."""
        return values.gather(1, self.places[..., None].expand(-1, -1, values.shape[2]))


def merged(tokens: Tensor, count: int, prefix: int) -> Groups:
    """Each image's tokens [N, T, C] in `count` groups. The first `prefix` stay alone and in place."""
    sizes = torch.ones_like(tokens[..., 0])
    groups = Groups(tokens, sizes, torch.arange(tokens.shape[1], device=tokens.device).expand_as(sizes))
    while (now := groups.tokens.shape[1]) > count:
        fewer = min(now - count, int(_SHARE_PER_ROUND * (now - prefix)))
        places = _paired(groups.tokens.detach().float(), groups.sizes.float(), fewer, prefix)
        groups = _joined(groups, places, now - fewer)
    return groups


def _paired(tokens: Tensor, sizes: Tensor, fewer: int, prefix: int) -> Tensor:
    """Each group's next place [N, K]. Odd groups join even ones, where that adds least squared error.

    Unlike a cosine, this spares the few huge tokens that most attention goes to.
    """
    odd, even = slice(prefix + 1, None, 2), slice(prefix, None, 2)
    tokens = tokens - tokens.mean(1, keepdim=True)
    squares, inverses = tokens.square().sum(2), sizes.reciprocal()
    with torch.autocast(tokens.device.type, enabled=False):
        products = tokens[:, odd] @ tokens[:, even].mT
    distances = squares[:, odd, None] + squares[:, None, even] - 2 * products
    costs, partners = (distances / (inverses[:, odd, None] + inverses[:, None, even])).min(2)
    leaving = costs.topk(fewer, largest=False).indices
    own = torch.arange(tokens.shape[1], device=tokens.device).expand_as(sizes)
    hosts = own.scatter(1, prefix + 2 * leaving + 1, prefix + 2 * partners.gather(1, leaving))
    return ((hosts == own).long().cumsum(1) - 1).gather(1, hosts)


def _joined(groups: Groups, places: Tensor, count: int) -> Groups:
    tokens, sizes = groups.tokens, groups.sizes
    totals = torch.zeros_like(sizes[:, :count]).scatter_add(1, places, sizes)
    weighted = tokens * (sizes / totals.gather(1, places))[..., None]
    means = torch.zeros_like(tokens[:, :count]).scatter_add(1, places[..., None].expand_as(tokens), weighted)
    return Groups(means, totals, places.gather(1, groups.places))
