"""The interface of a head."""

import torch
from torch import Tensor, nn

Values = dict[str, Tensor]
_MAX_FOLDS = 10


class Head(nn.Module):
    """Subclasses implement `fit`, and `logits` unless they are linear. `width` is the features' width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        """The task's values, from support features [N, d] and one-hot or soft labels [N, way]."""
        raise NotImplementedError(f"{type(self).__name__} needs a fit(features, targets) method")

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        """Logits [Q, way] of features [Q, d], from `values` alone: a saved classifier has no more."""
        return features @ values["weight"].T + values["bias"]

    def held_out_logits(self, features: Tensor, targets: Tensor) -> Tensor:
        """Logits [N, way] of each support image, from a head that was fitted without it.

        One image of each class leaves at a time (a tenth of a large class), which keeps the classes as
        balanced as they are for the queries. The row of a class's only image means nothing.
        """
        # Ranking by a sum of features, and not by position, makes the folds ignore the images' order.
        order = features.sum(1).argsort()
        ranks = (targets[order].cumsum(0) * targets[order]).sum(1).long()[order.argsort()] - 1
        folds = (ranks % _MAX_FOLDS).masked_fill(~can_be_held_out(targets), -1)
        logits = torch.zeros_like(targets)
        for fold in range(int(folds.max()) + 1):
            held = folds == fold
            logits[held] = self.logits(self.fit(features[~held], targets[~held]), features[held])
        return logits


def can_be_held_out(targets: Tensor) -> Tensor:
    """Which support images [N] share their class with another."""
    return targets @ targets.sum(0) > 1


def class_means(features: Tensor, targets: Tensor) -> Tensor:
    """[way, d] from features [N, d] and labels [N, way]."""
    return targets.T @ features / targets.sum(0)[:, None]
