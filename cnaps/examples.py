"""A support set as a head sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


def no_groups() -> None:
    """Each example stands alone."""


@dataclass(frozen=True, eq=False)
class Examples:
    """The support set's features and labels, with all else that a head may know of the task.

    Attributes:
        features: [N, d], from the adapted backbone.
        targets: One-hot labels [N, way].
        find_groups: Gives `groups`. The search for look-alikes is spared where nothing reads them.
        z: `z_G` [64], if the model has a set encoder.
        amount: The share of the generator's FiLM under which the features were made.
        texts: The class names in the backbone's text tower, [way, backbone width], if they were given.
        pile: Features [P, d] of unlabelled images.
        is_tuned: After gradient steps, the features are the tuned ones and then those from before.
        memory: In a task of one class, the good patches [M, C],
        owners: and the example [M] that each came from.
    """

    features: Tensor
    targets: Tensor
    find_groups: Callable[[], Tensor | None] = no_groups
    z: Tensor | None = None
    amount: float = 1.0
    texts: Tensor | None = None
    pile: Tensor | None = None
    is_tuned: bool = False
    memory: Tensor | None = None
    owners: Tensor | None = None

    @property
    def groups(self) -> Tensor | None:
        """Each example's group number [N], or None if no group has several."""
        groups = self.find_groups()
        return None if groups is None else groups.to(self.targets.device)
