"""From an `Architecture` to a model's parts, and from the parts back to the description in its file."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from cnaps.backbones.base import Backbone
from cnaps.config.parts import build_part, find_part, known_parts, part_arguments, part_name
from cnaps.config.settings import Architecture
from cnaps.embedder import STAGES_NEEDED, batch_norm_names
from cnaps.features.views import views_of
from cnaps.heads import Head
from cnaps.networks import Encoder, FilmArAdaptationNetwork, FilmGenerator, NullFeatureAdaptationNetwork
from cnaps.networks.taps import TapNetwork
from cnaps.networks.task_norm import BlendWeight

_BASES: dict[str, type] = {"set_encoder": Encoder, "generator": FilmGenerator, "head": Head}


class Parts(NamedTuple):
    generator: nn.Module
    set_encoder: nn.Module | None
    taps: TapNetwork | None
    head: Head
    blend_weights: nn.ModuleList


def resolved(architecture: Architecture, backbone: Backbone) -> Architecture:
    """With the head that suits the backbone, and the taps that suit the head, where they were left open."""
    head = architecture.head or ("evidence" if backbone.has_text or backbone.companions else "linear")
    is_baseline = architecture.adaptation == "none" and head != "linear"
    return replace(
        architecture, head=head, taps=not is_baseline if architecture.taps is None else architecture.taps
    )


def name_of(role: str, given: Any) -> Any:
    """What an `Architecture` calls a part that was given by name, as a class or as an object."""
    if isinstance(given, str) or (role, given) == ("head", None):
        return given
    base = _BASES[role]
    # A plain module can serve as a generator or a set encoder, but the model can't build one.
    is_built = isinstance(given, Head if role == "head" else nn.Module)
    if not (is_built or (isinstance(given, type) and issubclass(given, base))):
        raise ValueError(
            f"{role} takes a name, a subclass of cnaps.{base.__name__} or an object of one, not {given!r}"
        )
    return part_name(type(given) if is_built else given)


def check_given(architecture: Architecture, given: Mapping[str, Any]) -> None:
    """Refuse a part that is unknown or would go unused, before a backbone is downloaded for it."""
    for role, part in given.items():
        if isinstance(part, str):
            find_part(_BASES[role], part)
        elif role != "head" and architecture.adaptation == "none":
            raise ValueError(f"adaptation='none' has no {role}: leave out one of the two")
        if isinstance(part, nn.Module) and architecture.arguments.get(role):
            raise ValueError(f"the {role} is built already, so it takes no arguments: give its class")


def assemble(architecture: Architecture, backbone: Backbone, seed: int, given: Mapping[str, Any]) -> Parts:
    """`given` holds each role's name, class or object. An object is used as it is."""
    adapts, arguments = architecture.adaptation != "none", architecture.arguments
    encoder, taps = given["set_encoder"] if adapts else None, None
    head: Any = architecture.head if given["head"] is None else given["head"]
    head = find_part(Head, head) if isinstance(head, str) else head
    width = _plain_width(head, backbone)
    has_taps = architecture.taps and backbone.tap_stages and not head.reads_views
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        generator = _generator(architecture, backbone, given["generator"])
        if isinstance(encoder, str | type):
            context = {"backbone": backbone, "norm": architecture.norm}
            encoder = build_part(Encoder, encoder, arguments.get("set_encoder"), **context)
        # A head that was built for the backbone's own features reads those alone.
        if has_taps and (isinstance(head, type) or head.width != width):
            taps = TapNetwork(backbone, reads_z=adapts)
        read = width + (taps.width if taps else 0)
        if isinstance(head, type):
            head = build_part(Head, head, arguments.get("head"), width=read, backbone=backbone)
        elif head.width != read:
            raise ValueError(f"this head reads {head.width} features, and the backbone gives {width}")
    norms = batch_norm_names(backbone) if architecture.norm == "task" else []
    if architecture.norm == "task" and not norms:
        raise ValueError("norm='task' replaces batch norms, and this backbone has none")
    return Parts(generator, encoder, taps, head, nn.ModuleList(BlendWeight() for _ in norms))


def described(architecture: Architecture, modules: dict[str, nn.Module | None]) -> dict[str, Any]:
    """The arguments of `CNAPs` that build these modules, by role, which may have been swapped in since.

    Under "unbuildable" are the roles whose module its name and arguments can't build again.
    """
    description: dict[str, Any] = asdict(architecture) | {"arguments": {}, "unbuildable": []}
    del description["backbone"]
    for role, module in modules.items():
        if module is None or (role == "generator" and modules["set_encoder"] is None):
            continue
        name, arguments = part_name(type(module)), part_arguments(module)
        description[role] = name
        if arguments is None or name not in known_parts(_BASES[role]) or not isinstance(module, _BASES[role]):
            description["unbuildable"].append(role)
        elif arguments:
            description["arguments"][role] = arguments
    if modules["set_encoder"] is None:
        description["adaptation"] = "none"
    elif type(modules["generator"]) is not FilmArAdaptationNetwork:
        description["adaptation"] = "film"
    return description


def differences(saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """The roles in which two descriptions differ, and the amounts. A file of version 1 knows of neither."""
    if "arguments" not in saved:
        return []
    roles = [
        role
        for role in _BASES
        if (saved[role], saved["arguments"].get(role)) != (own[role], own["arguments"].get(role))
    ]
    return roles + ["choice of amounts"] * (set(saved.get("amounts", [1])) != set(own["amounts"]))


def _plain_width(head: Any, backbone: Backbone) -> int:
    """The width of a head's features, without taps."""
    return sum(view.width for view in views_of(backbone)) if head.reads_views else backbone.width


def _generator(architecture: Architecture, backbone: Backbone, given: Any) -> nn.Module:
    name = architecture.generator
    if architecture.adaptation == "none" or (architecture.adaptation, name) == ("film", "none"):
        return NullFeatureAdaptationNetwork()
    layout = [[len(weight) for weight in stage] for stage in backbone.film_weights()]
    if not all(layout):
        raise ValueError(
            "FiLM needs batch, layer or group norms with a scale and a shift, and this backbone has none"
        )
    if architecture.adaptation == "film-ar":
        if not backbone.map_widths:
            raise ValueError(STAGES_NEEDED)
        if given in ("compact", "original"):
            given = "original-ar"
        elif name != "original-ar":
            raise ValueError(f"adaptation='film-ar' has its own generator: use adaptation='film' with {name}")
    if isinstance(given, nn.Module):
        return given
    context = {"backbone": backbone, "layout": layout, "input_widths": backbone.map_widths[:-1]}
    return build_part(FilmGenerator, given, architecture.arguments.get("generator"), **context)
