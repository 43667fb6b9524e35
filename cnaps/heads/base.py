"""The interface of a head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone
from cnaps.compute.chunks import Batch
from cnaps.config.parts import Part
from cnaps.examples import Examples
from cnaps.heads.groups import can_be_held_out, deal_folds
from cnaps.heads.novelty import cosine_novelty
from cnaps.storage.container import under

Values = dict[str, Tensor]
_MAX_FOLDS = 10
_MIN_ROUNDS, _MAX_ROUNDS = 2, 4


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
    """Whether `for_task` makes use of class names."""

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

    def for_task(self, examples: Examples) -> "Head":
        """The head with the hyperparameters that it chooses for one support set."""
        return self

    def with_features(self, features: Tensor) -> "Head":
        """With the same hyperparameters, for new features [N, d] of the same examples."""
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

    def film_score(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> float:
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


class HeadLayer(nn.Module):
    """A head's values for one task as a layer, from features [N, d] to scores [N, way]."""

    counts_as_layer = True
    weight: Tensor | None
    logits: Callable[[Values, Tensor], Tensor]
    novelty: Callable[[Values, Tensor], Tensor | None]

    def __init__(self, kind: "Head | type[Head] | HeadLayer", values: Values, head_name: str) -> None:
        super().__init__()
        self.logits, self.novelty, self.head_name = kind.logits, kind.novelty, head_name
        # Laid out as in a file, so that a saved classifier rounds the same way.
        self.values = {name: value.contiguous() for name, value in values.items()}
        self.is_tuned = bool(under("tuned", values))
        # An attribute, so that a Monte Carlo method can mask it.
        self.register_buffer("weight", self.values.get("weight"))

    def forward(self, features: Tensor) -> Tensor:
        values = self.values if self.weight is None else self.values | {"weight": self.weight}
        return self.scores(values, features)

    def scores(self, values: Values, features: Tensor) -> Tensor:
        """Under these values. After gradient steps, the mean of the tuned head's and the frozen one's."""
        if not self.is_tuned:
            return self.logits(values, features)
        tuned, frozen = features.chunk(2, 1)
        return (self.logits(under("tuned", values), tuned) + self.logits(values, frozen)) / 2

    def novelty_beside(self, directions: Tensor, features: Tensor) -> Tensor:
        """[Q], by the head's own measure or else by the cosine with the classes' directions [way, d]."""
        # The threshold for unknowns was set without the pile, so novelty reads the values from before it.
        plain = {name: self.values.get(f"plain_{name}", value) for name, value in self.values.items()}
        if self.is_tuned:
            directions, features = directions.chunk(2, 1)[1], features.chunk(2, 1)[1]
        own = self.novelty(plain, features)
        return cosine_novelty(directions, features) if own is None else own


def class_means(features: Tensor, targets: Tensor) -> Tensor:
    """[way, d] from features [N, d] and labels [N, way]."""
    return targets.T @ features / targets.sum(0)[:, None]
