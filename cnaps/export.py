"""A classifier as one plain ONNX file."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from cnaps.heads.base import HeadLayer
from cnaps.heads.novelty import allowed
from cnaps.networks import task_norm
from cnaps.task import Task
from cnaps.uncertainty.held_out import HeldOut
from episodes.files import atomic_path

FORMAT_VERSION = 1

_OPSET = 18
_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_MAX_BYTES = 2**31
_ANY_BATCH = 10_000
_RESIZES = {
    "antialias": "bilinear, antialiased",
    "meta-dataset": "bilinear, corners aligned, not antialiased",
    "bicubic": "bicubic, antialiased",
    "crop-bilinear": "the central square, bilinear, antialiased",
    "crop-bicubic": "the central square, bicubic, antialiased",
}


class _Deployed(nn.Module):
    """uint8 RGB images [N, 3, S, S] to calibrated probabilities [N, way] and novelty [N]."""

    def __init__(self, task: Task, directions: Tensor, allowances: Tensor) -> None:
        super().__init__()
        embedder, head, preprocessing = task.embedder, task.layer, task.embedder.preprocessing
        # A copy in float32 on the CPU, whatever the classifier runs in.
        plain = embedder.changed(cache=None, half_precision=False).with_values(embedder.task_values())
        self.embedder = copy.deepcopy(plain).to("cpu", torch.float32)
        self.layer = HeadLayer(
            head, {name: _plain(value) for name, value in head.values.items()}, head.head_name
        )
        self.temperature = task.likelihood.temperature
        self.directions, self.allowances = _plain(directions), _plain(allowances)
        self.mean = torch.tensor(preprocessing.mean)[:, None, None]
        self.std = torch.tensor(preprocessing.std)[:, None, None]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.embedder((images.float() / 255 - self.mean) / self.std)
        logits = self.layer(features) / self.temperature
        distance = self.layer.novelty_beside(self.directions, features)
        return logits.softmax(1), allowed(distance, logits, self.allowances)


def check_installed() -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ModuleNotFoundError(
            'ONNX export needs the onnx extra: run `pip install ".[onnx]"` in the cnaps checkout, '
            "or `pip install onnx onnxruntime onnxscript`"
        )


def export(path: str | os.PathLike[str], task: Task, directions: Tensor, held_out: HeldOut) -> None:
    """Write the graph from `images` to `probs` and `novelty` with its metadata, all or nothing."""
    check_installed()
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"{target} is a folder: give a file name, such as {target / 'classifier.onnx'}")
    if 4 * sum(value.numel() for value in task.embedder.state_dict().values()) >= _MAX_BYTES:
        raise ValueError("one ONNX file holds at most 2 GB, and this backbone is larger")
    network, preprocessing = _Deployed(task, directions, held_out.allowances), task.embedder.preprocessing
    rates = () if held_out.novelty is None else _RATES
    model = _graph(network.eval(), preprocessing.image_size)
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": task.classes,
        "unknown_thresholds": {rate: held_out.unknown_threshold(rate) for rate in rates},
        "preprocessing": {
            "image_size": preprocessing.image_size,
            "resize": _RESIZES[preprocessing.resize],
            "input": "uint8 RGB [batch, 3, image_size, image_size]",
        },
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    with atomic_path(target) as partial:
        partial.write_bytes(model.SerializeToString())


def _graph(network: nn.Module, side: int) -> Any:
    """The network as an `onnx.ModelProto`."""
    try:
        # TaskNorm splits a large batch to stay in the cache, and a graph would fix the number of parts.
        with _quiet(), torch.no_grad(), patch.object(task_norm, "_CACHED_VALUES", 1 << 50):
            program = torch.onnx.export(
                network,
                (torch.zeros(2, 3, side, side, dtype=torch.uint8),),
                input_names=["images"],
                output_names=["probs", "novelty"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"this backbone or head can't be written as ONNX: {reason}") from error
    assert program is not None
    graph = program.model.graph
    # The exporter quietly narrows the batch size to the branch that its example took.
    assert program.exported_program is not None
    sizes = program.exported_program.range_constraints.values()
    if not any(size.upper > _ANY_BATCH for size in sizes):
        raise ValueError("this backbone or head can't be written as ONNX: its code depends on the batch size")
    # Its notes hold stack traces, with the paths of this machine.
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
    return program.model_proto


def _plain(value: Tensor) -> Tensor:
    return value.to("cpu", torch.float32 if value.is_floating_point() else value.dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs and warns about its own workings, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
