"""How unlike every class an image is."""

from torch import Tensor
from torch.nn import functional as F

from cnaps.heads.base import class_means


def class_directions(features: Tensor, targets: Tensor) -> Tensor:
    """Unit vectors [way, d], from support features [N, d] and labels [N, way]."""
    return F.normalize(class_means(F.normalize(features), targets))


def novelty(directions: Tensor, features: Tensor) -> Tensor:
    """The cosine distance [Q] from features [Q, d] to the nearest class."""
    return 1 - (F.normalize(features) @ directions.T).amax(1)
