"""Bringing the header and tensors of an older file up to the present format."""

from typing import Any

import torch
from torch import Tensor

_KNOWN_REVISIONS = {
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1": (  # facebook/dinov2-small
        "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    ),
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612": (  # timm/resnet18.a1_in1k
        "491b427b45c94c7fb0e78b5474cc919aff584bbf"
    ),
}


def upgrade(kind: str, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """In place. A file of the present version stays as it is."""
    for (owner, version), step in _STEPS.items():
        if owner == kind and header["format_version"] < version:
            step(header, tensors)


def drop_fallback_weights(settings: dict[str, Any], tensors: dict[str, Tensor], prefix: str = "") -> None:
    """In place, for a model's file or state dict. A last amount of 0 does the job of its starting weights."""
    for name in [name for name in tensors if name.startswith((f"{prefix}fallback.", "derived.fallback."))]:
        del tensors[name]
        settings["fallback"] = True


def _revision(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Version 1 names its backbone's digest, but no revision on the hub."""
    if revision := _KNOWN_REVISIONS.get(header["backbone"]["sha256"]):
        header["backbone"].setdefault("revision", revision)


def _model(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Version 2 has a second image size for the commands, which is now the only one."""
    if size := header.pop("photo_size", None):
        header["preprocessing"]["image_size"] = size


def _model_amounts(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Before version 4, a last amount of 0 was trained like any other, so it must not stay the last."""
    drop_fallback_weights(header, tensors)
    _without_idle_taps(header["parts"])
    _without_small_merit(header["parts"], header["preprocessing"]["image_size"], tensors)
    # The linear head had to learn the correction for class sizes, and would now make it twice.
    if "head.bias_by_share" in tensors:
        for name in ("head.gain_by_share", "head.bias_by_share"):
            tensors[name].zero_()
    if (amounts := header["parts"].get("amounts")) and amounts[-1] == 0 and any(amounts):
        amounts.append(max(amounts))  # a tie goes to the first, so naming one again changes no answer


def _without_idle_taps(parts: dict[str, Any]) -> None:
    """A model without adaptation had no taps, whatever its settings said."""
    if parts.get("adaptation") == "none":
        parts["taps"] = False


def _without_small_merit(parts: dict[str, Any], image_size: int, tensors: dict[str, Tensor]) -> None:
    """This bonus for FiLM on images below 224 pixels becomes a part of the head's prior."""
    arguments = parts.get("arguments", {})
    bonus = arguments.get("head", {}).pop("small_merit", 0) * min(max(2 - image_size / 112, 0), 1)
    for name in tensors.keys() & {"head.prior", "weights.head.prior", "best.head.prior"} if bonus else ():
        tensors[name][1, -1] += bonus


def _checkpoint(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Version 2 kept the starting weights, for the model to fall back on."""
    header.get("states", {}).pop("start", None)
    for name in [name for name in tensors if name.startswith("states.start.")]:
        del tensors[name]
    # A run that was given a last 0 goes on, and has it as its fallback.
    if (amounts := header["settings"].get("amounts")) and amounts[-1] == 0 and any(amounts):
        amounts.pop()


def _checkpoint_identity(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Version 5 has one record of identity. Settings that are younger than the run get their defaults."""
    settings: dict[str, Any] = {"prior_share": 0.0, "unfreeze": 0, "optimiser": "adam", "patience": 0}
    settings |= {"fallback": True}
    settings |= {"optimiser's arguments": {"weight_decay": 0.0}, "loss's arguments": {"label_smoothing": 0.0}}
    settings |= {"callbacks": [], "amounts": [1.0], "arguments": {}} | header.pop("settings")
    _without_idle_taps(settings)
    _without_small_merit(settings, settings.get("image_size") or 224, tensors)
    settings.setdefault(
        "schedule's arguments", {"warm_up": 0.1} if settings["schedule"] == "one-cycle" else {}
    )
    sizes = {"training": {"the data": settings.pop("data")}} if "data" in settings else {}
    header["identity"] = {"settings": settings} | header.pop("made_from", sizes)
    header |= {"trained_on": header.get("trained_on", {}), "unreadable": header.get("unreadable", False)}
    # Version 1 took a learning rate from the parameter's name, and knew only Adam.
    by_name = header["progress"].pop("rates_by_name", "states" not in header)
    groups = {"gate": "gate", "offset": "gate", "scalars": "scalar", "b": "scalar"} if by_name else {}
    header["rates"] = {
        name.removeprefix("weights."): settings[f"{groups[last]}_learning_rate"]
        for name in tensors
        if name.startswith("weights.") and (last := name.rpartition(".")[2]) in groups
    }
    if "states" not in header:
        adam: dict[str, list] = {}
        for name in [name.removeprefix("adam.") for name in tensors if name.startswith("adam.")]:
            tensors[f"states.optimiser.{name}"] = tensors.pop(f"adam.{name}")
            parameter, _, key = name.rpartition(".")
            adam.setdefault(parameter, []).append([key, {"tensor": name}])
        state = {"dict": [[parameter, {"dict": entries}] for parameter, entries in adam.items()]}
        header["states"] = {"optimiser": {"dict": [["state", state]]}}


def _classifier(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Before version 3, every example was a group of its own, and version 1 has no held-out novelty."""
    shots = tensors["held_out.columns"].bincount(minlength=len(header["classes"]["names"])).clamp(min=1)
    tensors["held_out.shots"], tensors["held_out.examples"] = shots, torch.arange(int(shots.sum()))
    if "held_out_novelty" in tensors:
        tensors["held_out.novelty"] = tensors.pop("held_out_novelty")


# By the kind of file and the version that a step leads to, oldest first.
_STEPS = {
    ("model", 2): _revision,
    ("classifier", 2): _revision,
    ("model", 3): _model,
    ("model", 4): _model_amounts,
    ("classifier", 3): _classifier,
    ("checkpoint", 3): _checkpoint,
    ("checkpoint", 5): _checkpoint_identity,
}
