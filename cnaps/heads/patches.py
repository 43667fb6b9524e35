"""One class: an image is as novel as its patches that lie furthest from every good patch.

The score is AnomalyDINO's (Damm et al. 2024), and the memory is bounded by a greedy coreset, as in PatchCore
(Roth et al. 2022). Features are an image's patches, each of unit length, one after another.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from cnaps.examples import Examples
from cnaps.heads.base import Head, Values

MEMORY = 8192
_WORST_SHARE, _FEWEST_WORST = 0.01, 3
# An example keeps so many times the patches that make its score, as later examples may explain some away.
_SPARE = 2
_CANDIDATES, _PICKS = 256, 32


class PatchHead(Head):
    """Its examples' features are only their most unusual patches, and the rest is in their `memory`."""

    name = "patches"
    listed = False
    merges_copies = True

    def __init__(self, width: int, examples: Examples | None = None) -> None:
        super().__init__(width)
        self.examples = examples

    def for_task(self, examples: Examples) -> "PatchHead":
        return PatchHead(self.width, examples)

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        assert self.examples and self.examples.memory is not None
        return {"memory": self.examples.memory}

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return features.new_zeros(len(features), 1)

    @staticmethod
    def novelty(values: Values, features: Tensor) -> Tensor:
        each = distances(values["memory"], features)
        return each.topk(_worst(each.shape[1])).values.mean(1)

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        return self.logits({}, features)

    def held_out_novelty(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        assert self.examples
        each = torch.cat([_from_others(self.examples, row, own) for row, own in enumerate(features)])
        return each.topk(math.ceil(each.shape[1] / _SPARE)).values.mean(1)


def distances(memory: Tensor, features: Tensor) -> Tensor:
    """The cosine distance [Q, patches] to the nearest of the patches [M, C], an image at a time."""
    if features.shape[1] % memory.shape[1]:
        raise ValueError(f"these features aren't patches of {memory.shape[1]} channels")
    patches = features.unflatten(1, (features.shape[1] // memory.shape[1], -1))
    each = [(1 - (image @ memory.T).amax(1)).clamp(min=0) for image in patches]
    return torch.stack(each) if each else patches[:, :, 0]


def remembering(examples: Examples, batches: Iterable[Tensor], channels: int) -> Examples:
    """With the features of further images, which the examples' targets and groups cover already."""
    for features in batches:
        patches, start = features.unflatten(1, (-1, channels)), len(examples.features)
        owners = torch.arange(start, start + len(patches), device=patches.device)
        memory, owners = patches.flatten(0, 1), owners.repeat_interleave(patches.shape[1])
        if examples.memory is not None and examples.owners is not None:
            memory, owners = torch.cat([examples.memory, memory]), torch.cat([examples.owners, owners])
        rows, count = _coreset(memory), min(_SPARE * _worst(patches.shape[1]), patches.shape[1])
        examples = replace(examples, memory=memory[rows], owners=owners[rows])
        unusual = [
            own[_from_others(examples, row, own.flatten())[0].topk(count).indices].flatten()
            for row, own in enumerate(patches, start)
        ]
        examples = replace(examples, features=torch.stack([*examples.features, *unusual]))
    return examples


def _from_others(examples: Examples, row: int, features: Tensor) -> Tensor:
    """`distances` [1, patches] of one example, from a memory without its group."""
    memory, owners, groups = examples.memory, examples.owners, examples.groups
    assert memory is not None and owners is not None
    others = owners != row if groups is None else groups[owners] != groups[row]
    return distances(memory[others] if others.any() else memory, features[None])


def _worst(patches: int) -> int:
    return min(patches, max(_FEWEST_WORST, round(_WORST_SHARE * patches)))


def _coreset(patches: Tensor) -> Tensor:
    """Positions of at most `MEMORY` patches, each the furthest from those before it, within a round."""
    if len(patches) <= MEMORY:
        return torch.arange(len(patches), device=patches.device)
    nearest, chosen = torch.full_like(patches[:, 0], -1), []
    for _ in range(MEMORY // _PICKS):
        own, candidates = nearest.topk(_CANDIDATES, largest=False)
        own, cosines, picks = own.cpu(), (patches[candidates] @ patches[candidates].T).cpu(), []
        for _ in range(_PICKS):
            picks.append(int(own.argmin()))
            own = own.maximum(cosines[picks[-1]].index_fill(0, torch.tensor(picks[-1]), 2))
        chosen.append(candidates[picks])
        nearest = nearest.maximum((patches @ patches[chosen[-1]].T).amax(1)).index_fill(0, chosen[-1], 2)
    return torch.cat(chosen).sort().values
