"""Each parameter's learning rate, and an optimiser's steps with gradients summed over tasks and processes."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from cnaps.compute import ranks
from cnaps.config.recipe import Recipe
from cnaps.training.recipe_parts import Groups

_FULL_RATE_INPUTS = 16


class Updater:
    """Call `add` with each task's loss, then `step`. `trained` has each parameter and its rate, by name."""

    def __init__(
        self,
        trained: Mapping[str, tuple[nn.Parameter, float]],
        make_optimiser: Callable[[Groups], torch.optim.Optimizer],
        recipe: Recipe,
    ) -> None:
        self.recipe, self._parameters = recipe, [parameter for parameter, _ in trained.values()]
        rates = sorted({rate for _, rate in trained.values()})
        self._optimiser = make_optimiser(
            [{"params": [p for p, own in trained.values() if own == rate], "lr": rate} for rate in rates]
        )
        if not isinstance(self._optimiser, torch.optim.Optimizer):
            raise ValueError(f"the optimiser must make a torch optimiser, not {self._optimiser!r}")
        # An optimiser may regroup what it is given.
        groups, names = self._optimiser.param_groups, {id(p): name for name, (p, _) in trained.items()}
        self._rates = [group["lr"] for group in groups]
        self._names = [names[id(parameter)] for group in groups for parameter in group["params"]]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        # In float64 the sum doesn't depend on how the tasks are shared out. MPS lacks that type.
        device = self._parameters[0].device
        dtype = torch.float32 if device.type == "mps" or recipe.tasks_per_step == 1 else torch.float64
        self._sum = torch.zeros(sum(self._sizes), dtype=dtype, device=device)

    def add(self, loss: Tensor) -> Tensor:
        """Add the loss's gradient, unless either is not finite. Returns whether it was added."""
        if not loss.requires_grad:  # this task chose to use none of the trained parts
            return loss.isfinite()
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        finite = loss.isfinite() & flat.norm().isfinite()
        self._sum += flat.masked_fill_(~finite, 0)
        return finite

    def step(self, factor: float) -> None:
        """Update the parameters, with every rate multiplied by `factor`."""
        if not 0 <= factor < math.inf:
            raise ValueError(f"the schedule must give a factor of at least 0, not {factor}")
        gradients = ranks.summed(self._sum).split(self._sizes)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.view(parameter.shape).to(parameter.dtype)
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self._parameters, self.recipe.clip)
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self._optimiser.step()
        for parameter in self._parameters:
            parameter.grad = None
        self._sum.zero_()

    def largest_weight(self) -> float:
        """NaN if any weight is."""
        return float(
            torch.stack([p.detach().abs().max().float() for p in self._parameters if p.numel()]).max()
        )

    def state_dict(self) -> dict[str, Any]:
        """The optimiser's state by parameter name, and what it keeps in its groups."""
        own = self._optimiser.state_dict()
        return {
            "state": {self._names[number]: state for number, state in own["state"].items()},
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in own["param_groups"]],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        groups = self._optimiser.state_dict()["param_groups"]
        for group, saved in zip(groups, state.get("groups", ()), strict=False):
            group |= saved
        numbered = {self._names.index(name): values for name, values in state["state"].items()}
        self._optimiser.load_state_dict({"state": numbered, "param_groups": groups})


def learning_rates(root: nn.Module, recipe: Recipe) -> dict[str, float]:
    """The rate of every parameter of `root` that needs a gradient.

    A module's `learning_rates` maps names of its parameters or submodules to "weight", "gate", "gated" or
    "scalar", or to a multiple of the weights' rate. The outermost declaration wins. Without any, a parameter
    that has no dimensions is a scalar, and any other a weight.
    """
    groups = {
        "weight": recipe.learning_rate,
        "gate": recipe.gate_learning_rate,
        "gated": recipe.learning_rate,
        "scalar": recipe.scalar_learning_rate,
    }
    declared: dict[int, float] = {}
    for module in root.modules():
        for name, group in getattr(module, "learning_rates", {}).items():
            where = f"{type(module).__name__}.learning_rates"
            if group not in groups and not (isinstance(group, Real) and 0 <= float(group) < math.inf):
                raise ValueError(
                    f"{where} gives {group!r}: choose from {', '.join(groups)}, or give a factor"
                )
            members = [p for own, p in module.named_parameters() if f"{own}.".startswith(f"{name}.")]
            if not members and not hasattr(module, name):
                raise ValueError(f"{where} names {name!r}, which is no parameter or submodule of it")
            for parameter in members:
                rate = groups[group] if group in groups else group * groups["weight"]
                factor = _gated_factor(parameter, recipe) if group == "gated" else 1
                declared.setdefault(id(parameter), rate * factor)
    return {
        name: declared.get(id(parameter), groups["weight" if parameter.ndim else "scalar"])
        for name, parameter in root.named_parameters()
        if parameter.requires_grad
    }


def _gated_factor(parameter: Tensor, recipe: Recipe) -> float:
    """Slows a wide layer whose output goes through gates that learn faster than it does.

    One step of Adam changes a layer's output by about its rate times its inputs, so a stack of wide layers
    grows exponentially, and open gates pass that on to FiLM. Under one rate for all, as published, it is 1.
    """
    if parameter.ndim < 2 or recipe.gate_learning_rate <= recipe.learning_rate:
        return 1.0
    return min(
        1.0, max(_FULL_RATE_INPUTS / parameter.shape[1], recipe.learning_rate / recipe.gate_learning_rate)
    )
