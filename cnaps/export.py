"""A classifier as one plain ONNX file."""

import copy
import json
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cnaps.compute import runtime
from cnaps.heads.base import HeadLayer
from cnaps.heads.novelty import allowed
from cnaps.task import Task
from cnaps.uncertainty.held_out import HeldOut
from episodes.files import atomic_path

FORMAT_VERSION = 1

_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_RECALLS = (0.8, 0.9, 0.95, 0.98, 0.99)
_MAX_BYTES = 2**31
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
        embedder, head, preprocessing = task.embedder.opened(), task.layer, task.embedder.preprocessing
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


def export(path: str | os.PathLike[str], task: Task, directions: Tensor, held_out: HeldOut) -> None:
    """Write the graph from `images` to `probs` and `novelty` with its metadata, all or nothing."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"{target} is a folder: give a file name, such as {target / 'classifier.onnx'}")
    if 4 * sum(value.numel() for value in task.embedder.opened().state_dict().values()) >= _MAX_BYTES:
        raise ValueError("one ONNX file holds at most 2 GB, and this backbone is larger")
    network, preprocessing = _Deployed(task, directions, held_out.allowances), task.embedder.preprocessing
    rates = () if held_out.novelty is None else _RATES
    model = _graph(
        network.eval(), preprocessing.pictures * preprocessing.image_size, preprocessing.image_size
    )
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": task.classes,
        "unknown_thresholds": {rate: held_out.unknown_threshold(rate) for rate in rates},
        "recall_thresholds": {
            recall: [held_out.recall_threshold(k, recall) for k in range(len(task.classes))]
            for recall in _RECALLS
        },
        "preprocessing": {
            "image_size": preprocessing.image_size,
            "resize": _RESIZES[preprocessing.resize],
            "input": "uint8 RGB [batch, 3, pictures * image_size, image_size]",
        }
        | {
            name: getattr(preprocessing, name)
            for name in ("value_range", "channels", "channel_count", "pictures")
        },
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    with atomic_path(target) as file:
        file.write_bytes(model.SerializeToString())


def _graph(network: nn.Module, height: int, side: int) -> Any:
    """The network as an `onnx.ModelProto`."""
    import onnx

    # Enough images to show code that depends on their number.
    images = torch.randint(256, (10, 3, height, side), generator=torch.Generator().manual_seed(0)).byte()
    write = partial(runtime.exported, network, images, {}, ["probs", "novelty"], any_batch=True)
    try:
        try:
            model = onnx.load_from_string(write())
        except ValueError:
            if not find_spec("onnxscript"):
                raise
            model = onnx.load_from_string(write(dynamo=True))
    except ValueError as error:
        advice = "" if find_spec("onnxscript") else '. With `pip install ".[onnx]"`, more operators can be'
        raise ValueError(f"this backbone or head can't be written as ONNX: {error}{advice}") from None
    for each in (model.graph, *model.graph.node):  # these notes hold stack traces, with this machine's paths
        each.ClearField("metadata_props"), each.ClearField("doc_string")
    return model


def _plain(value: Tensor) -> Tensor:
    return value.to("cpu", torch.float32 if value.is_floating_point() else value.dtype)
