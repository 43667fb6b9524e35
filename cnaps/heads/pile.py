"""Unlabelled images shape a regression: the directions along which near neighbours differ are damped.

With K the kernel over the examples and the pile, and L the Laplacian of their nearest-neighbour graph, the
kernel becomes K (I + L K)⁻¹ (Sindhwani et al. 2005). That assumes nothing about the classes' shares of the
pile, and the result is still one linear layer.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cnaps.heads.solver import Solver

_NEIGHBOURS = 4
_STRENGTH = 2.0
# From here on, the examples say more than the graph does, and it lost accuracy on validation domains.
_ENOUGH_SHOTS = 5
# The strength was chosen on piles of this many images a class. More edges must not add up to more.
_IMAGES_A_CLASS = 15
USEFUL_A_CLASS = 10
"""With fewer images a class in the pile, most neighbours are of other classes, so the strength fades."""
MOST_IMAGES = 1024


def has_few_shots(targets: Tensor) -> bool:
    return len(targets) < _ENOUGH_SHOTS * targets.shape[1]


def sample_size(way: int) -> int:
    """How many images of a pile are used."""
    return min(max(256, 30 * way), MOST_IMAGES)


def smoothed_ridge(
    blocks: Callable[[], Iterable[Tensor]], labels: Tensor, targets: Tensor, guesses: Tensor, noise: Tensor
) -> Tensor:
    """The weights [D, way] of ridge regression under the pile's kernel.

    Args:
        blocks: Gives the features [N + P, D] of the examples and then the pile, as blocks of columns. They
            are centred on the examples.
        labels: What to fit, centred, [N, way].
        targets: The one-hot labels [N, way].
        guesses: The pile's columns [P], as predicted without it.
    """
    count, way = targets.shape
    gram: Tensor = sum(block @ block.T for block in blocks())  # type: ignore[assignment]
    columns = torch.cat([targets.argmax(1), guesses])
    edges, agrees = _nearest(gram.detach()), columns[:, None] == columns
    # An example is joined only to images that are taken for its class. Otherwise a class that the pile lacks
    # would be pulled into the others.
    is_example = torch.arange(len(gram), device=gram.device) < count
    edges = edges * (agrees | ~(is_example[:, None] | is_example))
    strength = _STRENGTH * (way / count) ** 2 * min(1, _IMAGES_A_CLASS * way / len(guesses))
    strength *= min(1, len(guesses) / (USEFUL_A_CLASS * way))
    spread = gram.diagonal()[:count].mean().clamp(min=1e-6)
    edges = (edges + edges.T) * (strength / (2 * _NEIGHBOURS * spread))
    identity = torch.eye(len(gram)).to(gram)
    system = identity + (edges.sum(1).diag() - edges) @ gram
    mixing = torch.linalg.solve_ex(system, identity[:, :count]).result
    smoothed = gram[:count] @ mixing
    gain = spread / smoothed.diagonal().mean().clamp(min=1e-6)
    dual = gain * mixing @ Solver(gain * smoothed, noise).solve(labels)
    return torch.cat([block.T @ dual for block in blocks()])


def _nearest(gram: Tensor) -> Tensor:
    """[M, M], 1 where the column is among the row's nearest by the cosine."""
    lengths = gram.diagonal().clamp(min=1e-12).sqrt()
    cosines = (gram / lengths / lengths[:, None]).fill_diagonal_(-2)
    return torch.zeros_like(gram).scatter_(1, cosines.topk(min(_NEIGHBOURS, len(gram) - 1)).indices, 1.0)
