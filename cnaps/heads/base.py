"""The interface of a head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.compute.chunks import Batch
from cnaps.config.parts import Part
from cnaps.heads.groups import can_be_held_out, deal_folds

Values = dict[str, Tensor]
_MAX_FOLDS = 10
_MIN_ROUNDS, _MAX_ROUNDS = 2, 4


class Context(NamedTuple):
    """What a head may know of a task beside the support features and their labels.

    Attributes:
        z: `z_G` [64], if the model has a set encoder.
        amount: The share of the generator's FiLM under which the features were made.
        texts: The class names in the backbone's text tower, [way, backbone width], if they were given.
        image_size: The side of the images.
        groups: Each example's group number [N], if any group has several.
    """

    z: Tensor | None = None
    amount: float = 1.0
    texts: Tensor | None = None
    image_size: int = 224
    groups: Tensor | None = None


class Head(Part, nn.Module):
    """Turns a task's support features into a classifier.

    A subclass implements `fit`, and `logits` unless it is linear. The other methods have defaults that work
    for any head, and a head with a closed form overrides them.

    Args:
        width: d, the width of the features.

    Examples:
        >>> import torch
        >>> from cnaps import Head
        >>> class Sums(Head):
        ...     def fit(self, features, targets):
        ...         return {"weight": targets.T @ features, "bias": torch.zeros(targets.shape[1])}
        >>> head = Sums(2)
        >>> head.logits(head.fit(torch.eye(2), torch.eye(2)), torch.tensor([[3.0, 1.0]]))
        tensor([[3., 1.]])
    """

    role = "head"

    reads_views = False
    """Whether the features are all of the backbone's views side by side, and not its final ones and taps."""

    reads_names = False
    """Whether `given` makes use of class names."""

    merges_copies = False
    """Whether identical images of a class count once. A published method takes its support set as it is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        """The task's tensors by name, from support features [N, d] and one-hot or soft labels [N, way]."""
        raise NotImplementedError(f"{type(self).__name__} needs a fit(features, targets) method")

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        """Logits [Q, way] of features [Q, d], from `values` alone: a saved classifier has no more."""
        return features @ values["weight"].T + values["bias"]

    @staticmethod
    def novelty(values: Values, features: Tensor) -> Tensor | None:
        """The head's own novelty [Q], 0 or more. With None it is the cosine distance to the nearest class."""
        return None

    def given(self, context: Context, features: Tensor, targets: Tensor) -> "Head":
        """The head for one support set, for heads that choose settings from it before they are fitted."""
        return self

    def moved_to(self, features: Tensor) -> "Head":
        """What `given` gave, with the same settings, for new features [N, d] of the same examples."""
        return self

    def tune(self, backbone: Backbone, images: Batch, targets: Tensor) -> tuple[Backbone, "Head"]:
        """For methods such as MAML, which change the backbone's weights: the task's own backbone and head."""
        return backbone, self

    @property
    def tunes_backbone(self) -> bool:
        return type(self).tune is not Head.tune

    def held_out_logits(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """Logits [N, way] of each example, from a head that was fitted without its group.

        One group of each class leaves at a time (a tenth of a large class), which keeps the classes as
        balanced as they are for the queries. Rows of examples that can't be held out mean nothing.
        """
        # Ordering by the features makes the folds independent of the examples' order.
        folds = deal_folds(targets, groups, features.sum(1).argsort(), _MAX_FOLDS)
        logits = torch.zeros_like(targets)
        for fold in range(int(folds.max()) + 1):
            held = folds == fold
            logits[held] = self.logits(self.fit(features[~held], targets[~held]), features[held])
        return logits

    def held_out_novelty(
        self, features: Tensor, targets: Tensor, groups: Tensor | None = None
    ) -> Tensor | None:
        """Each example's own `novelty` [N], had its group been left out. It sets what counts as unknown."""
        if type(self).novelty is Head.novelty:
            return None
        raise NotImplementedError(f"{type(self).__name__} has its own novelty, so it needs held_out_novelty")

    def held_out_loss(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """The cross-entropy that gradient steps on FiLM lower. The batch may lack some classes."""
        targets = targets[:, targets.any(0)]
        held = can_be_held_out(targets, groups)
        return F.cross_entropy(self.held_out_logits(features, targets, groups)[held], targets[held])

    def merit(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> float:
        """How well these support features [N, d] suit the task. It picks the amount of FiLM."""
        if not can_be_held_out(targets, groups).any():
            return 0.0
        return -float(self.held_out_loss(features, targets, groups).detach())

    def gains_from_pile(self, targets: Tensor) -> bool:
        """Whether a pile is worth embedding for a support set with these labels [N, way]."""
        return True

    def fit_with_pile(self, features: Tensor, targets: Tensor, pile: Tensor, temperature: float) -> Values:
        """`fit` with unlabelled features [P, d].

        By default the pile joins the support set with soft labels, until they settle (Bateni et al. 2022).
        """
        values, together, previous = self.fit(features, targets), torch.cat([features, pile]), None
        for finished in range(_MAX_ROUNDS):
            probs = (self.logits(values, pile) / temperature).softmax(1)
            labels = probs.argmax(1)
            if finished >= _MIN_ROUNDS and previous is not None and torch.equal(labels, previous):
                break
            values, previous = self.fit(together, torch.cat([targets, probs])), labels
        return values


def class_means(features: Tensor, targets: Tensor) -> Tensor:
    """[way, d] from features [N, d] and labels [N, way]."""
    return targets.T @ features / targets.sum(0)[:, None]
