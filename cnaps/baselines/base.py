"""The interface of a baseline."""

import inspect
import math
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from cnaps.backbones.opening import BackboneSource
from cnaps.config.parts import Part
from cnaps.likelihoods import one_hot
from cnaps.model import CNAPs
from episodes.batches import Images, is_features
from episodes.classes import Labels

Source = BackboneSource | CNAPs


class Baseline(Part):
    """A method on a frozen backbone that needs no meta-training. Subclasses implement `logits`.

    Args:
        backbone: What `CNAPs` takes as one, or a model, whose backbone, image size and device are then used.
        temperature: What the logits are divided by. Without it, an evaluation fits one.

    Attributes:
        choices: By the name of a setting, the values that `--tune` tries.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import Baseline
        >>> class SummedProducts(Baseline):
        ...     def logits(self, support, targets, query):
        ...         return query @ support.T @ targets
        >>> method = SummedProducts(CNAPs.pretrained("resnet18"), temperature=100)
        >>> method(["examples/0/0.jpg", "examples/1/0.jpg"], ["owl", "wren"], "photos").shape
        torch.Size([1, 2])
    """

    role = "baseline"
    choices: ClassVar[dict[str, tuple]] = {}
    usual_temperature: ClassVar = 1.0  # outside an evaluation

    def __init__(self, backbone: Source, temperature: float | None = None) -> None:
        self.needs_temperature = temperature is None
        self.temperature = self.usual_temperature if temperature is None else temperature
        check_positive(temperature=self.temperature)
        self.extractor = backbone if isinstance(backbone, CNAPs) else CNAPs(backbone, "none", "prototype")

    def grid(self) -> list[dict[str, Any]]:
        """Every combination of the `choices`, after the present one. A setting that was changed stays."""
        defaults = {name: each.default for name, each in inspect.signature(type(self)).parameters.items()}
        own = {name: getattr(self, name) for name in self.choices}
        free = {name: value for name, value in own.items() if defaults.get(name, value) == value}
        values = (dict.fromkeys([value, *self.choices[name]]) for name, value in free.items())
        return [dict(zip(free, each, strict=True)) for each in product(*values)]

    def logits(self, support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
        """Logits [Q, way], from support features [N, d], their one-hot labels [N, way] and queries [Q, d]."""
        raise NotImplementedError(f"{type(self).__name__} needs a logits(support, targets, query) method")

    @torch.no_grad()
    def __call__(self, support: Images, labels: Labels, query: Images) -> Tensor:
        """Classify the queries.

        Args:
            support: N images, in any form that `CNAPs.adapt` takes.
            labels: Their N labels.
            query: Q images.

        Returns:
            Probabilities [Q, way] on the CPU. The columns follow the sorted labels.

        Raises:
            ValueError: If the images and labels differ in number, or there is only one class.
        """
        features = self.embed(support)
        return self.probabilities(self.logits(features, one_hot(labels, features), self.embed(query)))

    def embed(self, images: Images) -> Tensor:
        """The frozen backbone's features [N, d]. A matrix of floats is taken to be those already."""
        if is_features(images):
            return torch.as_tensor(images)
        return self.extractor.embed(images)

    @property
    def is_frozen(self) -> bool:
        """Whether features can stand in for images. A user's own `__call__` or `embed` may need images."""
        return all(each.__module__.startswith(f"{__package__}.") for each in (self.__call__, self.embed))

    def probabilities(self, logits: Tensor) -> Tensor:
        # In float64, so that a confident mistake costs a large NLL and not an infinite one.
        return (logits.cpu().double() / self.temperature).softmax(1)


def check_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}")
