"""Watching a module run on one example, to learn its execution order and where its tensors flow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cnaps.uncertainty.noise import Kind
from cnaps.uncertainty.patching import private_copy, shadow

_ADDITIONS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_PLAIN = (Tensor, type(None), int, float, str, torch.dtype, torch.device)
_FROM_INPUT = 1


@dataclass(eq=False)
class Call:
    """One call of a submodule. Tensors are known by their memory, so a view counts as its base."""

    name: str
    parent: "Call | None"
    start: int
    end: int = 0
    inputs: set[int] = field(default_factory=set)
    outputs: set[int] = field(default_factory=set)
    overwritten: set[int] = field(default_factory=set)
    opaque: bool = False  # takes or returns objects whose changes can't be followed


@dataclass
class Trace:
    """What a pass did. It holds names and numbers, never tensors."""

    calls: list[Call] = field(default_factory=list)  # by start; the first is the module itself
    layers: list[str] = field(default_factory=list)  # the learnable ones, by first call
    reads: list[tuple[Call, set[int]]] = field(default_factory=list)  # each operation, in its innermost call
    branches: dict[str, set[str]] = field(default_factory=dict)  # a branch's last module: its layers


def layer_kind(module: nn.Module) -> Kind | None:
    """The kind of a learnable layer, or None for any other module."""
    if getattr(module, "counts_as_layer", False):
        return "head"
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "conv"
    return "recurrent" if isinstance(module, nn.RNNBase) else None


def trace(module: nn.Module, inputs: Sequence[Any]) -> Trace:
    """Run `module` in eval mode on the first example of `inputs`, changing neither."""
    try:
        return _trace(module, [x[:1] if isinstance(x, Tensor) and x.ndim > 1 else x for x in inputs])
    except (RuntimeError, ValueError, IndexError, AssertionError):
        pass  # Not every input has the batch first. A real error is raised again below.
    return _trace(module, inputs)


def _trace(module: nn.Module, inputs: Sequence[Any]) -> Trace:
    module = private_copy(module)
    with ExitStack() as stack:
        # In-place writes show in version counters, which inference mode doesn't keep.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # Weights that autocast cached now would have no gradient in the passes that follow.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        inputs = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        watcher = _Watcher(inputs)
        for name, part in module.named_modules():
            vars(part)["training"] = False  # `eval` may be overridden
            stack.enter_context(shadow(part, "forward", partial(watcher.call, name, part, part.forward)))
        with watcher:
            module(*inputs)
    return watcher.trace


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _leaves(item)]
    return _leaves(list(value.values())) if isinstance(value, dict) else [value]


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version  # noqa: SLF001


class _Watcher(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.trace = Trace()
        self._clock = 0
        self._current: Call | None = None
        self._inside_layer = False
        self._watching = False  # off while this class itself looks at tensors
        self._alive: dict[int, object] = {}  # so that no id is used twice
        self._makers: dict[tuple[int, int], str] = {}  # (tensor, version): the first module to return it
        # What each tensor was computed from, as bits: the inputs, then one for each learnable layer.
        self._sources = {self._memory(x): _FROM_INPUT for x in _tensors(inputs)}

    def call(self, name: str, module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._watching = False
        call = Call(name, self._current, self._tick())
        self.trace.calls.append(call)
        was_inside = self._inside_layer
        is_layer = not was_inside and layer_kind(module) is not None
        if is_layer and name not in self.trace.layers:
            self.trace.layers.append(name)
        given = _leaves((args, kwargs))
        versions = [(x, _version(x)) for x in _tensors(given)]

        self._current, self._inside_layer, self._watching = call, was_inside or is_layer, True
        output = forward(*args, **kwargs)
        self._current, self._inside_layer, self._watching = call.parent, was_inside, False

        call.end = self._tick()
        call.inputs = {self._memory(x) for x, _ in versions}
        call.outputs = {self._memory(y) for y in _tensors(output)}
        call.overwritten = {self._memory(x) for x, version in versions if _version(x) != version}
        resized = len(given) != len(_leaves((args, kwargs)))
        call.opaque = resized or not all(isinstance(leaf, _PLAIN) for leaf in given + _leaves(output))
        if is_layer:
            self._derive(call.outputs, 2 << self.trace.layers.index(name))
        for y in _tensors(output)[:1]:
            self._alive[id(y)] = y
            self._makers.setdefault((id(y), _version(y)), name)
        self._watching = True
        return output

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._watching or self._current is None:
            return func(*args, **kwargs)
        operands = _tensors((args, kwargs))
        read = {self._memory(x) for x in operands}
        self.trace.reads.append((self._current, read))
        if getattr(func, "__name__", "") in _ADDITIONS and len(operands) == 2 and not self._inside_layer:
            self._note_branch(*operands)
        result = func(*args, **kwargs)
        sources = 0
        for memory in read:
            sources |= self._sources.get(memory, 0)
        self._derive({self._memory(y) for y in _tensors(result)}, sources)
        return result

    def _note_branch(self, a: Tensor, b: Tensor) -> None:
        """In a sum of two activations, the branch is the one that went through more layers."""
        sources = [self._sources.get(self._memory(x), 0) for x in (a, b)]
        if a.shape != b.shape or not sources[0] & sources[1] & _FROM_INPUT:
            return
        only_a, only_b = sources[0] & ~sources[1], sources[1] & ~sources[0]
        if only_a.bit_count() == only_b.bit_count():
            return
        branch, own = (a, only_a) if only_a.bit_count() > only_b.bit_count() else (b, only_b)
        if (maker := self._makers.get((id(branch), _version(branch)))) is not None:
            self.trace.branches[maker] = {name for i, name in enumerate(self.trace.layers) if own & (2 << i)}

    def _derive(self, memories: set[int], sources: int) -> None:
        for memory in memories:
            self._sources[memory] = self._sources.get(memory, 0) | sources

    def _memory(self, x: Tensor) -> int:
        owner = torch.func.debug_unwrap(x).untyped_storage() if x.layout == torch.strided else x
        self._alive[id(owner)] = owner
        return id(owner)

    def _tick(self) -> int:
        self._clock += 1
        return self._clock
