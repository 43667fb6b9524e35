"""MAML (Finn et al. 2017), and ANIL (Raghu et al. 2020), which runs its inner loop on the last layer."""

import math
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from cnaps.backbones.base import Backbone
from cnaps.backbones.stages import (
    before_last_stages,
    last_stages_weights,
    through_last_stages,
    with_own_leaves,
)
from cnaps.compute.chunks import Batch
from cnaps.compute.sharing import view_of
from cnaps.config.limits import check_limits
from cnaps.heads.base import Head, Values, class_means


class AnilHead(Head):
    """Gradient descent by learn2learn on the support set's cross-entropy. Train it with `unfreeze`.

    The logits are s·W·x + b, for features x of unit length. The scale s is learned, and sets the pace of W.

    Args:
        steps: Steps of the inner loop.
        learning_rate: Their rate.
        scale: Where s starts.
        start: The first layer of a task, whose way isn't known ahead: zeros, or the nearest class mean as in
            Proto-MAML (Triantafillou et al. 2020).
        first_order: Leave the second derivatives out of training.
    """

    name = "anil"

    def __init__(
        self,
        width: int,
        steps: int = 5,
        learning_rate: float = 0.01,
        scale: float = 30.0,
        start: Literal["zeros", "prototypes"] = "prototypes",
        first_order: bool = False,
    ) -> None:
        if find_spec("learn2learn") is None:
            raise ModuleNotFoundError(
                f"{self.name} needs learn2learn. On Python 3.11 and later it has to be compiled again, "
                "which scripts/install_learn2learn.sh in the source of cnaps does"
            )
        check_limits({"steps": steps})
        if not (0 < learning_rate < math.inf and 0 < scale < math.inf):
            raise ValueError(f"learning_rate and scale must be above 0, not {learning_rate} and {scale}")
        if start not in ("zeros", "prototypes"):
            raise ValueError(f"unknown start {start!r}: choose from zeros, prototypes")
        super().__init__(width)
        self.steps, self.learning_rate = steps, learning_rate
        self.start, self.first_order = start, first_order
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        return self.descend(nn.Identity(), features, targets)[1]

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        return Head.logits(values, F.normalize(features))

    def descend(self, body: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Any, Values]:
        """The inner loop. Gives a tuned copy of `body`, which maps `inputs` to features, and the layer."""
        from learn2learn.algorithms import MAML

        first_order = self.first_order or not torch.is_grad_enabled()
        scale = self.log_scale.exp()
        weight, bias = self._first_layer(body, inputs, targets, scale)
        with torch.inference_mode(False), torch.enable_grad():
            # Copies, since a tensor from inference mode can't enter a graph.
            inputs, targets, scale = inputs.clone(), targets.clone(), scale.clone()
            network = _Learner(body, weight.clone(), bias.clone())
            learner = MAML(network, self.learning_rate, first_order, allow_unused=True, allow_nograd=True)
            learner = learner.clone()
            for _ in range(self.steps):
                learner.adapt(F.cross_entropy(learner(inputs, scale), targets))
        return learner.module.body, learner.module.values(scale)

    def _first_layer(
        self, body: nn.Module, inputs: Tensor, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.start == "zeros":
            return targets.new_zeros(targets.shape[1], self.width), targets.new_zeros(targets.shape[1])
        means = class_means(F.normalize(body(inputs)), targets)
        return 2 * means, -scale * means.square().sum(1)


class _Learner(nn.Module):
    """What learn2learn adapts: the parameters that take a gradient."""

    weight: Tensor
    bias: Tensor

    def __init__(self, body: nn.Module, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.body = body
        # Not as `nn.Parameter`, which would cut a computed start off from its history.
        self._parameters.update(weight=weight.requires_grad_(), bias=bias.requires_grad_())  # type: ignore[call-overload]

    def forward(self, inputs: Tensor, scale: Tensor) -> Tensor:
        return AnilHead.logits(self.values(scale), self.body(inputs))

    def values(self, scale: Tensor) -> Values:
        return {"weight": scale * self.weight, "bias": self.bias.clone()}


class MamlHead(AnilHead):
    """ANIL's inner loop, on the backbone's last stages too. Train it with `unfreeze`.

    The whole support set goes through at once, in float32. Batch norms keep their running statistics.

    Args:
        stages: How many of the backbone's last stages the inner loop tunes.
        steps: Steps of the inner loop.
        learning_rate: Their rate.
        scale: Where the learned scale of the logits starts.
        start: The first layer of a task: zeros, or the nearest class mean as in Proto-MAML.
        first_order: Leave the second derivatives out of training.
    """

    name = "maml"

    def __init__(
        self,
        width: int,
        backbone: Backbone,
        stages: int = 1,
        steps: int = 5,
        learning_rate: float = 0.01,
        scale: float = 30.0,
        start: Literal["zeros", "prototypes"] = "prototypes",
        first_order: bool = True,
    ) -> None:
        if not 1 <= stages <= backbone.stages:
            raise ValueError(f"stages must be from 1 to {backbone.stages} on this backbone, not {stages}")
        if width != backbone.width:
            raise ValueError("maml reads the final features alone: use it with --adaptation none")
        super().__init__(width, steps, learning_rate, scale, start, first_order)
        self.stages, self._tuned_names = stages, last_stages_weights(backbone, stages)
        self.tuned: tuple[Tensor, Values] | None = None

    def tune(self, backbone: Backbone, images: Batch, targets: Tensor) -> tuple[Backbone, Head]:
        inputs = before_last_stages(backbone, self.stages, images[:])
        with torch.inference_mode(False):
            body = _LastStages(with_own_leaves(backbone, self._tuned_names), self.stages)
        # Attention's fused kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            body, values = self.descend(body, inputs, targets)
        head = view_of(self)
        head.tuned = targets, values
        return body.backbone, head

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        """The layer that was tuned with the backbone. Other labels, as of a held-out part, get a new one."""
        if self.tuned is not None and torch.equal(self.tuned[0], targets):
            return self.tuned[1]
        return super().fit(features, targets)


class _LastStages(nn.Module):
    def __init__(self, backbone: Backbone, count: int) -> None:
        super().__init__()
        self.backbone, self.count = backbone, count

    def forward(self, activations: Tensor) -> Tensor:
        return through_last_stages(self.backbone, self.count, activations)
