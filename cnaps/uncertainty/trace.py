"""Intercepting a module's calls on a private copy, and tracing their order and where their tensors flow."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cnaps.uncertainty.noise import Kind

_ADDITIONS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_PLAIN = (Tensor, type(None), int, float, str, torch.dtype, torch.device, torch.Size)
_INPUT = None


def private_copy(module: nn.Module) -> nn.Module:
    """A copy of the module tree that shares its tensors.

    Unlike `view_of`, it serves any user's module: one that is used twice stays one, and a list of layers or
    a bound method in an attribute leads to the copies.
    """
    copies = {id(part): object.__new__(type(part)) for part in module.modules()}

    def redirected(value: Any) -> Any:
        if type(value) in (dict, OrderedDict):
            return type(value)(zip(value, map(redirected, value.values()), strict=True))
        if type(value) in (list, tuple):
            return type(value)(map(redirected, value))
        if type(value) is MethodType:
            return MethodType(value.__func__, redirected(value.__self__))
        return copies.get(id(value), value)

    for part in module.modules():
        own = vars(copies[id(part)])
        own.update(redirected(vars(part) | {"_modules": dict(vars(part)["_modules"].items())}))
        # What torch.compile made would run the original.
        own.pop("_compiled_call_impl", None)
        if "_orig_mod" in own["_modules"]:
            own["forward"] = own["_modules"]["_orig_mod"].__call__
        # The fused kernels of torch's transformer would skip its linear layers.
        if isinstance(part, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            own.update(use_nested_tensor=False, activation_relu_or_gelu=0)
    return copies[id(module)]


@contextmanager
def shadow(owner: object, name: str, value: Any) -> Iterator[None]:
    """Inside, the attribute is `value`, even if it names a parameter.

    Patches are undone even on a copy, since their reference cycles would keep activations alive.
    """
    own = vars(owner)
    previous = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(previous)


@contextmanager
def intercepted(root: nn.Module, wrappers: Iterable[tuple[str, Callable]]) -> Iterator[None]:
    """Inside, each named module runs `wrapper(module, forward, *args, **kwargs)` in place of `forward`."""
    parts = dict(root.named_modules())
    with ExitStack() as stack:
        for name, wrapper in wrappers:
            part = parts[name]
            stack.enter_context(shadow(part, "forward", partial(wrapper, part, part.forward)))
        yield


@dataclass
class Call:
    """One call of a submodule. Tensors are known by their memory, so a view counts as its base."""

    name: str
    start: int  # `calls[start:end]` are this call and those inside it
    end: int = 0
    inputs: set[int] = field(default_factory=set)
    outputs: set[int] = field(default_factory=set)
    reads: set[int] = field(default_factory=set)  # by its own operations, and not its submodules'
    overwritten: set[int] = field(default_factory=set)
    opaque: bool = False  # takes or returns objects whose changes can't be followed


@dataclass
class Trace:
    """What a pass did. It holds names and numbers, never tensors."""

    calls: list[Call] = field(default_factory=list)  # the first is the module itself
    layers: dict[str, Kind] = field(default_factory=dict)  # the learnable ones, by first call
    branches: dict[str, set] = field(default_factory=dict)  # a residual branch's last module: its layers


def trace(module: nn.Module, inputs: Sequence[Any]) -> Trace:
    """Run `module` in eval mode on the first example of `inputs`, changing neither."""
    # Not every input has the batch first. A real error is raised again by the whole batch.
    with suppress(RuntimeError, ValueError, IndexError, AssertionError):
        return _trace(module, [x[:1] if isinstance(x, Tensor) and x.ndim > 1 else x for x in inputs])
    return _trace(module, inputs)


def _trace(module: nn.Module, inputs: Sequence[Any]) -> Trace:
    module = private_copy(module)
    for part in module.modules():
        vars(part)["training"] = False  # `eval` may be overridden
    # In-place writes show in version counters, which inference mode doesn't keep.
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        # Weights that autocast cached now would have no gradient in the passes that follow.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        inputs = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        tracer = _Tracer(inputs)
        wrappers = [(name, partial(tracer.call, name)) for name, _ in module.named_modules()]
        with intercepted(module, wrappers), tracer:
            module(*inputs)
    return tracer.trace


def _layer_kind(module: nn.Module) -> Kind | None:
    if getattr(module, "counts_as_layer", False):
        return "head"
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "conv"
    return "recurrent" if isinstance(module, nn.RNNBase) else None


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version  # noqa: SLF001


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.trace = Trace()
        self._open: list[Call] = []
        self._watching = False  # off while this class itself looks at tensors
        self._alive: dict[int, object] = {}  # so that no id is used twice
        self._makers: dict[tuple[int, int], str] = {}  # (tensor, version): the first module to return it
        # What each tensor was computed from: the inputs, and learnable layers by name.
        self._sources: dict[int, set] = defaultdict(
            set, {self._memory(x): {_INPUT} for x in _tensors(inputs)}
        )

    def call(self, name: str, module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._watching = False
        call = Call(name, len(self.trace.calls))
        self.trace.calls.append(call)
        if kind := not self._inside_layer() and _layer_kind(module):
            self.trace.layers[name] = kind
        given = tree_leaves((args, kwargs))
        versions = [(x, _version(x)) for x in _tensors(given)]

        self._open.append(call)
        self._watching = True
        output = forward(*args, **kwargs)
        self._watching = False
        self._open.pop()

        call.end = len(self.trace.calls)
        call.inputs = {self._memory(x) for x, _ in versions}
        call.outputs = {self._memory(y) for y in _tensors(output)}
        call.overwritten = {self._memory(x) for x, version in versions if _version(x) != version}
        resized = len(given) != len(tree_leaves((args, kwargs)))
        call.opaque = resized or not all(isinstance(leaf, _PLAIN) for leaf in given + tree_leaves(output))
        for memory in call.outputs if kind else ():
            self._sources[memory].add(name)
        for y in _tensors(output)[:1]:
            self._alive[id(y)] = y
            self._makers.setdefault((id(y), _version(y)), name)
        self._watching = bool(self._open)
        return output

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._watching:
            return func(*args, **kwargs)
        operands = _tensors((args, kwargs))
        read = {self._memory(x) for x in operands}
        self._open[-1].reads |= read
        if getattr(func, "__name__", "") in _ADDITIONS and len(operands) == 2 and not self._inside_layer():
            self._note_branch(*operands)
        result = func(*args, **kwargs)
        for y in _tensors(result):
            self._sources[self._memory(y)].update(*(self._sources[memory] for memory in read))
        return result

    def _note_branch(self, *terms: Tensor) -> None:
        """In a sum of two activations, the residual branch is the one that went through more layers."""
        shortcut, branch = sorted(terms, key=lambda x: len(self._sources[self._memory(x)]))
        fewer, more = (self._sources[self._memory(x)] for x in (shortcut, branch))
        maker = self._makers.get((id(branch), _version(branch)))
        if shortcut.shape == branch.shape and _INPUT in fewer & more and len(more) > len(fewer) and maker:
            self.trace.branches[maker] = more - fewer

    def _inside_layer(self) -> bool:
        return any(call.name in self.trace.layers for call in self._open)

    def _memory(self, x: Tensor) -> int:
        owner = torch.func.debug_unwrap(x).untyped_storage() if x.layout == torch.strided else x
        self._alive[id(owner)] = owner
        return id(owner)
