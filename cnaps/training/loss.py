"""The losses that a recipe can name."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.config.parts import Part


class Loss(Part, nn.Module):
    """Subclasses implement `forward`. Their parameters are trained, and kept in the checkpoint.

    A loss that needs more than logits, like any module of the model, may also define
    `loss_term(self, outcome)`. It gets each task's `Outcome`, and its scalar is added to that task's loss.

    Examples:
        >>> from torch.nn import functional as F
        >>> from cnaps.training import Loss, Recipe
        >>> class Hinge(Loss):
        ...     def forward(self, logits, labels):
        ...         return F.multi_margin_loss(logits, labels)
        >>> recipe = Recipe(loss=Hinge())
    """

    role = "loss"

    sums_queries = False
    """Whether a task's loss is multiplied by its number of queries."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of logits [Q, way] with true columns [Q]. It is called on each resplit too."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(logits, labels) method")


class CrossEntropy(Loss):
    """The mean cross-entropy of the queries.

    Args:
        label_smoothing: The share of each label that is spread over all classes.
    """

    name = "mean"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing is a share between 0 and 1, not {label_smoothing}")
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)


class SummedCrossEntropy(CrossEntropy):
    """The sum of the queries' cross-entropy, as in the original implementation."""

    name = "sum"
    sums_queries = True


class _Plain(Loss):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.function(logits, labels)


def as_loss(function: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    return function if isinstance(function, Loss) else _Plain(function)
