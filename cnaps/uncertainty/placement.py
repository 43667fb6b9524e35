"""Which layers of a traced module get noise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from cnaps.config.parts import part_name
from cnaps.uncertainty.noise import Layer, Noise, overrides
from cnaps.uncertainty.trace import Trace

_CHANNEL_DROPOUT = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def select(module: nn.Module, trace: Trace, noise: Noise) -> tuple[list[Layer], list[str]]:
    """The places that `noise` perturbs, in execution order, and the dropout layers that it replaces."""
    modules, names = dict(module.named_modules()), list(trace.layers)
    exempt, placed = _exempt(module, noise), _placed(names, noise)
    if noise.exempt_input:
        exempt.add(names[0])
    layers = {
        name: Layer(name=name, module=modules[name], kind=kind, depth=(i + 1) / len(names))
        for i, (name, kind) in enumerate(trace.layers.items())
    }
    noisy = {name: layers[name] for name in placed - exempt if _takes_noise(layers[name], noise)}

    replaced = []
    for dropout, uses in _own_dropouts(modules, trace) if overrides(noise, "on_input") else ():
        if dropout.name in exempt or not noise.applies_to(dropout):
            continue
        # A dropout that feeds a noisy layer would drop twice. Any other takes the noise's rate.
        if fed := [after for _, after, feeds in uses if feeds and after in noisy]:
            replaced.append(dropout.name)
            for name in fed:
                if dropout.whole_channels and noisy[name].kind == "conv":
                    noisy[name] = replace(noisy[name], whole_channels=True)
        elif all(before in placed and after in placed - exempt for before, after, _ in uses):
            noisy[dropout.name] = dropout

    chosen = list(noisy.values())
    for i, (name, inside) in enumerate(trace.branches.items() if overrides(noise, "on_branch") else ()):
        branch = Layer(name=name, module=modules[name], kind="branch", depth=(i + 1) / len(trace.branches))
        if inside & placed and not (inside | {name}) & exempt and noise.applies_to(branch):
            chosen.append(branch)
    if not chosen:
        raise ValueError(_why_nothing(noise, trace, placed, exempt))
    order = [call.name for call in trace.calls]
    return sorted(chosen, key=lambda layer: order.index(layer.name)), replaced


def _placed(names: list[str], noise: Noise) -> set[str]:
    count = len(names)
    if not count:
        raise ValueError("the module ran no learnable layer (Linear, Conv1d/2d/3d or a recurrent layer)")
    if noise.placement == "all":
        return set(names)
    if noise.placement == "last":
        return {names[-1]}
    if noise.placement == "partial":
        low, high = noise.depth
        return {name for i, name in enumerate(names) if low < (i + 1) / count <= high}
    for index in noise.layers:
        if not -count <= index < count:
            raise ValueError(f"layer {index} is out of range: the module has layers 0 to {count - 1}")
    return {names[index] for index in noise.layers}


def _exempt(module: nn.Module, noise: Noise) -> set[str]:
    # A shared module has several names, and any of them exempts it.
    named = dict(module.named_modules(remove_duplicate=False))
    if unknown := set(noise.exempt) - named.keys():
        raise ValueError(f"cannot exempt {', '.join(sorted(unknown))}: no submodule has that name")
    roots = [named[name] for name in noise.exempt]
    roots += [part for part in named.values() if getattr(part, "noise_exempt", False)]
    inside = {id(part) for root in roots for part in root.modules()}
    return {name for name, part in named.items() if id(part) in inside}


def _takes_noise(layer: Layer, noise: Noise) -> bool:
    has_weight = layer.kind == "recurrent" or isinstance(getattr(layer.module, "weight", None), Tensor)
    on_activations = overrides(noise, "on_input") or overrides(noise, "on_output")
    return (on_activations or (has_weight and overrides(noise, "on_weight"))) and noise.applies_to(layer)


def _own_dropouts(modules: dict[str, nn.Module], trace: Trace) -> Iterator[tuple[Layer, list]]:
    """Each dropout layer, and for each of its calls: the learnable layers before and after, and whether its
    output is the input of the latter."""
    layers, names = [call for call in trace.calls if call.name in trace.layers], list(trace.layers)
    uses = defaultdict(list)
    for call in trace.calls:
        if isinstance(modules[call.name], (nn.Dropout, *_CHANNEL_DROPOUT)):
            earlier = sum(layer.start < call.start for layer in layers)
            before, after = layers[max(earlier - 1, 0)], layers[min(earlier, len(layers) - 1)]
            feeds = earlier < len(layers) and bool(call.outputs & after.inputs)
            uses[call.name].append((before.name, after.name, feeds))
    for name, own in uses.items():
        depth = max(names.index(after) + 1 for _, after, _ in own) / len(names)
        channels = isinstance(modules[name], _CHANNEL_DROPOUT)
        yield (
            Layer(name=name, module=modules[name], kind="dropout", depth=depth, whole_channels=channels),
            own,
        )


def _why_nothing(noise: Noise, trace: Trace, placed: set[str], exempt: set[str]) -> str:
    method = part_name(type(noise))
    names = [repr(name) for name in trace.layers if name in placed - exempt]
    listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    if not any(overrides(noise, hook) for hook in ("on_input", "on_weight", "on_output", "on_branch")):
        reason = f"{method} overrides none of on_input, on_weight, on_output and on_branch"
    elif not placed:
        reason = f"none of the {len(trace.layers)} layers lies at depth {noise.depth}"
    elif not names:
        reason = "every layer in it is exempt (the first layer is, unless exempt_input is false)"
    elif overrides(noise, "on_branch"):
        reason = f"it has no residual branch, only {listed}"
    else:
        summary = (type(noise).__doc__ or "").partition("\n")[0]
        reason = f"the method can't work on {listed}. {method}: {summary}"
    return f"placement {noise.placement!r} selects nothing for {method}: {reason}"
