"""New tasks from the features of one, at no cost in passes through the backbone."""

import numpy as np
import torch
from torch import Tensor


def resplit(columns: Tensor, rng: np.random.Generator, shot: int | None = None) -> tuple[Tensor, Tensor]:
    """Positions of a new support set and its queries among images with these class columns [N].

    Every class keeps a support image, and a query if it has two images. Without `shot`, the shot is random,
    and in one split of three it differs between classes.
    """
    labels = columns.numpy()
    sizes = np.bincount(labels)
    most = np.maximum(sizes - 1, 1)
    if shot is None:
        shots = rng.integers(1, most + 1) if rng.random() < 1 / 3 else rng.integers(1, most.max() + 1)
    else:
        shots = np.full_like(sizes, shot)
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    in_support = ranks < np.minimum(shots, most)[labels[order]]
    return torch.from_numpy(order[in_support]), torch.from_numpy(order[~in_support])
