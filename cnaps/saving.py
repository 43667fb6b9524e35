"""A task as the header and the tensors of a classifier's file."""

from dataclasses import asdict, fields, replace
from itertools import chain

import torch
from torch import Tensor

from cnaps.adaptation.amounts import MostFilm
from cnaps.adaptation.support import Support
from cnaps.backbones import opening
from cnaps.backbones.base import Backbone
from cnaps.compute.chunks import Chunks, chunk_size_on
from cnaps.compute.sharing import snapshot_of
from cnaps.config.parts import build_part, find_part, part_arguments
from cnaps.embedder import Embedder, runs_in_half
from cnaps.examples import Examples
from cnaps.feature_tasks import FeatureCalibration
from cnaps.features.given import ROWS_AT_ONCE, NoBackbone, Rows
from cnaps.fitted import Fitted
from cnaps.heads.base import Head, HeadLayer
from cnaps.heads.given_features import FeatureHead
from cnaps.heads.patches import PatchHead
from cnaps.heads.regression import RegressionHead
from cnaps.other_likelihoods import KINDS
from cnaps.storage.container import Header, Tensors, under, with_prefix
from cnaps.task import Task
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.noise import Noise
from episodes.classes import Classes
from episodes.preprocessing import Preprocessing

_UNLISTED: dict[str, type[Head]] = {each.name: each for each in (FeatureHead, PatchHead, RegressionHead)}


def task_state(task: Task) -> tuple[Header, Tensors]:
    """All that answers queries and, if the task has its examples, all that `update` needs."""
    embedder, likelihood = task.embedder, task.likelihood
    reference, weights = opening.reference(embedder.frozen)
    header = {
        "backbone": reference,
        "head": task.layer.head_name,
        "classes": asdict(likelihood.classes),
        "kind": likelihood.kind,
        "scale": {name: value for name, value in vars(likelihood).items() if name in ("centre", "unit")},
        "temperature": likelihood.temperature,
        "pile_factor": likelihood.pile_factor,
        "preprocessing": asdict(embedder.preprocessing),
        "noise": task.noise.to_dict(),
        "fast": embedder.frozen.is_fast,
        "columns": embedder.frozen.columns if task.reads_features else None,
    }
    groups = {"backbone": weights, "embedder": embedder.task_values(), "head": task.layer.values}
    # A head that a file can't name can still answer, from its values, but it can't be fitted again.
    if task.fitted and task.support and part_arguments(task.fitted.model_head) is not None:
        header["examples"], more = _examples_state(task, task.fitted, task.support)
        groups |= more
    return header, dict(chain.from_iterable(with_prefix(*group).items() for group in groups.items()))


def stored_task(
    header: Header, tensors: Tensors, backbone: opening.BackboneSource | None, like: Tensor
) -> Task:
    """The inverse of `task_state`, on the device and in the dtype of `like`."""
    if reads_features := header["head"] == FeatureHead.name:
        opened: Backbone = NoBackbone(like.shape[1], header.get("columns"))
    else:
        lazy = like.is_cpu and "embedder.norm_alpha.0" not in tensors  # TaskNorm replaces layers
        opened = opening.reopen(header["backbone"], under("backbone", tensors), backbone, lazy)
    frozen = snapshot_of(opened).to(like)  # the caller's backbone stays where it is
    frozen.is_fast = header.get("fast", False)
    chunks = Chunks(ROWS_AT_ONCE if reads_features else chunk_size_on(like.device))
    plain = Embedder(
        frozen, Preprocessing(**header["preprocessing"]), chunks, half=runs_in_half("auto", frozen)
    )
    kind = _UNLISTED.get(header["head"]) or find_part(Head, header["head"])
    task = Task(
        plain.with_values(values_under("embedder", tensors, like)),
        HeadLayer(kind, values_under("head", tensors, like), header["head"]),
        KINDS[header.get("kind", "classes")](
            Classes(**header["classes"]),
            temperature=float(header["temperature"]),
            pile_factor=float(header.get("pile_factor", 1)),
            **header.get("scale", {}),
        ),
        Noise.from_dict(header["noise"]),
    )
    return _with_examples(task, kind, header["examples"], tensors, like) if "examples" in header else task


def values_under(prefix: str, tensors: Tensors, like: Tensor) -> Tensors:
    return {name: value.to(like.device) for name, value in under(prefix, tensors).items()}


def _examples_state(task: Task, fitted: Fitted, support: Support) -> tuple[Header, dict[str, Tensors]]:
    examples, head, most = fitted.examples, fitted.model_head, task.most_film
    header = {
        "head": {"width": head.width, "arguments": part_arguments(head)},
        "calibration": asdict(task.likelihood.calibration),
        "amount": examples.amount,
        "names": list(task.options.get("names", {}).items()),
        "keys": support.keys,
        "declared": list(map(sorted, support.declared)),
        "given": support.given,
        "copies": support.copies,
    } | ({} if task.has_classes else {"labels": support.labels})
    groups = {
        "examples": _tensor_fields(replace(examples, memory=None)),  # the head's values hold it
        "support": _tensor_fields(support),
        "model_head": _held(head),
    }
    if most and most.features is not None:
        header["small"] = {"side": most.embedder.side, "amount": most.amount}
        groups |= {"small_embedder": most.embedder.task_values(), "small": {"features": most.features}}
    return header, groups


def _with_examples(task: Task, kind: type[Head], header: Header, tensors: Tensors, like: Tensor) -> Task:
    embedder, own = task.embedder, values_under("examples", tensors, like)
    with torch.random.fork_rng(devices=[]):
        head = build_part(
            Head, kind, header["head"]["arguments"], width=header["head"]["width"], backbone=embedder.frozen
        )
    for name, value in _held(head.to(like).eval()).items():
        value.data.copy_(tensors[f"model_head.{name}"])
    support = Support(
        Rows(own["features"]) if task.reads_features else None,
        header.get("labels") or [task.classes[column] for column in own["targets"].argmax(1).tolist()],
        header["keys"],
        tensors.get("support.thumbnails"),
        list(map(frozenset, header["declared"])),
        tensors["support.positions"],
        header["given"],
        header["copies"],
        task.has_classes,
    )
    most = None
    own |= {"memory": task.layer.values["memory"]} if kind is PatchHead else {}
    examples = Examples(
        **own, find_groups=support.find_groups, amount=header["amount"], is_tuned=task.layer.is_tuned
    )
    if small := header.get("small"):
        smaller = embedder.with_values(values_under("small_embedder", tensors, like)).changed(
            side=small["side"]
        )
        most = MostFilm(smaller, small["amount"], tensors["small.features"].to(like))
    calibration = FeatureCalibration() if task.reads_features else Calibration(**header["calibration"])
    return replace(
        task,
        likelihood=replace(task.likelihood, calibration=calibration),
        fitted=Fitted.of(head, examples),
        support=support,
        options={"names": dict(header["names"])} if header["names"] else {},
        most_film=most,
    )


def _tensor_fields(value: Examples | Support) -> Tensors:
    return {
        each.name: found for each in fields(value) if isinstance(found := getattr(value, each.name), Tensor)
    }


def _held(head: Head) -> Tensors:
    """Its state dict, with the buffers that that leaves out."""
    return dict(chain(head.named_parameters(), head.named_buffers()))
