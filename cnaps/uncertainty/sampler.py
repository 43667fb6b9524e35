"""Monte Carlo sampling of any module. The layers before the noise run once, and are replayed after that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from cnaps.uncertainty.noise import Draws, Layer, Noise, overrides
from cnaps.uncertainty.placement import select
from cnaps.uncertainty.trace import Call, Trace, intercepted, private_copy, shadow, trace


class _Plan(NamedTuple):
    noisy: list[Layer]
    replaced_dropouts: list[str]
    replayed: dict[str, bool]
    overwrites_inputs: bool


class MonteCarlo:
    """Runs a module with noise: each sample is one random network, applied to the whole batch.

    The noise goes into a copy that shares the module's tensors, so other threads may use the module and the
    sampler meanwhile. As with `copy.deepcopy`, a layer that is reached only through a closure isn't copied,
    and so gets no noise. The first use runs one example to learn the order of the layers.

    Args:
        module: Any module. Its train or eval mode is the caller's to set.
        noise: The method, and where it goes.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from cnaps.uncertainty import Dropout, MonteCarlo
        >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> sampler = MonteCarlo(network, Dropout(rate=0.2))
        >>> sampler.sample(torch.ones(5, 4), samples=20, seed=0).shape
        torch.Size([20, 5, 3])
        >>> sampler.layers()
        ['2']
        >>> [output.shape for output in sampler.stream(torch.ones(5, 4), samples=2, seed=0)]
        [torch.Size([5, 3]), torch.Size([5, 3])]
    """

    def __init__(self, module: nn.Module, noise: Noise) -> None:
        self.module = module
        self.noise = noise
        self._plan: _Plan | None = None

    def layers(self, *inputs: Any) -> list[str]:
        """Names of the modules that get noise, in execution order.

        Args:
            inputs: The module's inputs. Only the sampler's first use needs them.

        Raises:
            ValueError: If the placement selects no layer.
        """
        return [layer.name for layer in self._planned(inputs).noisy]

    def stream(self, *inputs: Any, samples: int, seed: int) -> Iterator[Any]:
        """`sample`, one output at a time. Without gradients, memory doesn't grow with their number.

        Layers before the first noisy one run once, so with gradients the samples share that part of the
        graph: combine their losses before calling `backward`.
        """
        if samples < 1:
            raise ValueError(f"samples must be at least 1, not {samples}")
        plan, module = self._planned(inputs), private_copy(self.module)
        outputs: dict[str, list[Any]] = {name: [] for name in plan.replayed if samples > 1}

        def run(sample: int) -> Any:
            with intercepted(module, _Sample(self.noise, seed, sample).wrappers(plan, outputs)):
                return module(*(_copied(inputs) if plan.overwrites_inputs else inputs))

        return map(run, range(samples))

    def sample(self, *inputs: Any, samples: int, seed: int) -> Any:
        """Run the module as several noisy networks.

        Args:
            inputs: The module's inputs, with the batch first.
            samples: How many networks.
            seed: Picks them. A network depends on the seed and its number alone.

        Returns:
            The outputs stacked as [samples, ...]. A tuple or dict of outputs is stacked entry by entry.

        Raises:
            ValueError: If `samples` is below 1, or the placement selects no layer.
        """
        outputs = self.stream(*inputs, samples=samples, seed=seed)
        return tree_map(lambda *xs: torch.stack(xs) if isinstance(xs[0], Tensor) else xs[0], *outputs)

    @contextmanager
    def network(self, seed: int, sample: int = 0) -> Iterator[nn.Module]:
        """Inside, the yielded copy of the module is the network that `stream` draws for this seed and sample.

        Raises:
            ValueError: If this is the sampler's first use: call `layers(*inputs)` before.
        """
        module = private_copy(self.module)
        with intercepted(module, _Sample(self.noise, seed, sample).wrappers(self._planned(()), {})):
            yield module

    def _planned(self, inputs: tuple[Any, ...]) -> _Plan:
        if self._plan is None:
            if not inputs:
                raise ValueError("the order of the layers isn't known yet: call layers(*inputs) first")
            seen = trace(self.module, inputs)
            noisy, replaced = select(self.module, seen, self.noise)
            self._plan = _Plan(noisy, replaced, _replayable(seen, noisy), bool(seen.calls[0].overwritten))
        return self._plan


def _replayable(seen: Trace, noisy: list[Layer]) -> dict[str, bool]:
    """The outermost modules that finish before any noise, each with whether its output is still used.

    An output that only other replayed modules consume, such as a ResNet stem's, is never read again. It
    needs no copy, which is what keeps a replayed pass nearly free.
    """
    first_noise = next(call.start for call in seen.calls if call.name == noisy[0].name)
    must_run = {call.name for call in seen.calls if call.end > first_noise or call.opaque}
    while True:
        skipped: list[Call] = []
        used, unsafe = set(seen.calls[0].outputs), set()
        for call in seen.calls:
            if skipped and call.start < skipped[-1].end:
                # Calls are matched by count, which is off for a module that also runs inside a replayed one.
                unsafe.add(call.name)
            elif call.name in must_run:
                used |= call.reads
            else:
                skipped.append(call)
        # A replay can't reproduce a write to, or a view of, an input that something else still uses.
        unsafe |= {call.name for call in skipped if (call.overwritten | (call.inputs & call.outputs)) & used}
        if not (unsafe := unsafe & {call.name for call in skipped}):
            read_again = {call.name for call in skipped if call.outputs & used}
            return {call.name: call.name in read_again for call in skipped}
        must_run |= unsafe


class _Sample:
    """One sampled network, as wrappers around the modules that it changes."""

    def __init__(self, noise: Noise, seed: int, sample: int) -> None:
        self.noise, self.seed, self.sample = noise, seed, sample
        self.began = False

    def wrappers(self, plan: _Plan, outputs: dict[str, list[Any]]) -> Iterator[tuple[str, Callable]]:
        """The first sample records each replayed module's `outputs`, and the others read them."""
        for name, recorded in outputs.items():
            # Later code may write into what it is given (`x += shortcut`), so it never gets the original.
            yield name, self._replaying(recorded, _copied if plan.replayed[name] else _unchanged)
        for name in plan.replaced_dropouts:
            yield name, lambda module, forward, input: input
        for layer in plan.noisy:
            yield layer.name, partial(self._noisy, layer)

    def _replaying(self, recorded: list[Any], protect: Callable) -> Callable:
        pending = recorded[::-1]

        def replay(module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
            if pending:
                return protect(pending.pop())
            output = forward(*args, **kwargs)
            # A loop can run longer than it did in the trace, and bring a module round again after the noise.
            if not self.began:
                recorded.append(protect(output))
            return output

        return replay

    def _noisy(self, layer: Layer, module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.began = True
        if layer.kind == "branch":
            return self._perturb("on_branch", layer, forward(*args, **kwargs))
        args, kwargs = self._perturb("on_input", layer, (args, kwargs))
        if layer.kind == "dropout":
            return _unchanged(*args, **kwargs)
        with self._noisy_weights(layer, module) if overrides(self.noise, "on_weight") else nullcontext():
            output = forward(*args, **kwargs)
        return self._perturb("on_output", layer, output)

    def _perturb(self, hook: str, layer: Layer, values: Any) -> Any:
        """Apply a hook to the first tensor in `values`: an LSTM's sequence, say, and not its state."""
        if not overrides(self.noise, hook):
            return values
        leaves, structure = tree_flatten(values)
        index, x = next((i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        draws = Draws((self.seed, self.sample, f"{layer.name}:{hook}"), x, _shared_shape(x, layer))
        noisy = getattr(self.noise, hook)(x, layer, draws).to(x.dtype)
        # An unbatched convolution's input has picked up the mask's batch dimension.
        leaves[index] = noisy[0] if noisy.ndim > x.ndim else noisy
        return tree_unflatten(leaves, structure)

    def _noisy_weights(self, layer: Layer, module: Any) -> AbstractContextManager:
        def noisy(name: str, weight: Tensor) -> Tensor:
            draws = Draws((self.seed, self.sample, f"{layer.name}.{name}"), weight, weight.shape)
            return self.noise.on_weight(weight, layer, draws).to(weight.dtype)

        if layer.kind == "recurrent":
            # The kernel reads this list, not the attributes.
            named = zip(module._flat_weights_names, module._flat_weights, strict=True)  # noqa: SLF001
            weights = [noisy(name, w) if name.startswith("weight") else w for name, w in named]
            return shadow(module, "_flat_weights", weights)
        if not isinstance(weight := getattr(module, "weight", None), Tensor):
            return nullcontext()
        masked = noisy("weight", weight)
        # A property can't be hidden by an instance's attribute.
        if parametrize.is_parametrized(module, "weight"):
            return shadow(module.parametrizations["weight"], "forward", lambda: masked)
        if isinstance(getattr(type(module), "weight", None), property):
            raise ValueError(f"cannot swap the weight of {layer.name!r}, which is a property")
        return shadow(module, "weight", masked)


def _copied(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def _unchanged(input: Tensor) -> Tensor:
    return input


def _shared_shape(x: Tensor, layer: Layer) -> tuple[int, ...]:
    """The shape of a mask that is the same for every example, and for every step of a recurrent layer."""
    if layer.kind == "recurrent" or x.ndim < 2:
        return tuple(x.shape[-1:])
    module: Any = layer.module
    unbatched = layer.kind == "conv" and x.ndim == len(module.kernel_size) + 1
    return (1, *(x.shape if unbatched else x.shape[1:]))
