"""Copies of a network that share its weights, so that a task can change a few layers cheaply."""

import copy
from typing import TypeVar

from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def view_of(module: Module) -> Module:
    """A copy of the module tree with the same tensors. Swapping its parts leaves the original alone."""
    view = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(view)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    for name, child in module._modules.items():
        view._modules[name] = None if child is None else view_of(child)
    return view


def swap_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Put a computed tensor in a parameter's place, keeping its gradient history."""
    delattr(module, name)
    module.register_buffer(name, value)
