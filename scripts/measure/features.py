"""Embed the benchmark's test tasks once, for results.py. It can be stopped, and resumed or extended later.

    python scripts/measure/features.py DATA WORK resnet18 5-shot 200

The tasks are those of `cnaps evaluate --seed 0`. WORK belongs to one set of shipped weights.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from shared import SEEN, UNSEEN
from torch import Tensor
from tqdm import trange

from cnaps import CNAPs
from cnaps.evaluation.features import FrozenFeatures
from cnaps.training.validation import embed
from episodes import Dataset, Episodes, open_dataset
from episodes.files import atomic_path

# By name: the shipped model, the image size, and whether only its frozen backbone is used.
MODELS = {
    "resnet18": ("resnet18", 84, False),
    "frozen-resnet18": ("resnet18", 84, True),
    "dinov2-112": ("dinov2-small", 112, False),
    "dinov2-224": ("dinov2-small", 224, False),
    "frozen-dinov2-112": ("dinov2-small", 112, True),
    "frozen-dinov2-224": ("dinov2-small", 224, True),
}
PROTOCOLS: dict[str, dict[str, Any]] = {
    "5-shot": {"way": 10, "shot": 5, "query": 5},
    "1-shot": {"way": 10, "shot": 1, "query": 5},
    "variable": {},
}


def open_model(name: str) -> CNAPs:
    shipped, size, frozen = MODELS[name]
    model = CNAPs.pretrained(shipped).eval()
    model.image_size = size
    return CNAPs(model.backbone, "none", "ridge", image_size=size) if frozen else model


def task_file(work: Path, model: str, protocol: str, dataset: str, index: int) -> Path:
    """It holds "features" [N + Q, d], "columns" [N + Q] and "support" (N)."""
    return work / model / protocol / dataset / f"{index}.safetensors"


def write(path: Path, **tensors: Tensor) -> None:
    with atomic_path(path) as partial:
        save_file(tensors, partial)


def frozen_features(model: CNAPs, dataset: Dataset, ids: np.ndarray, path: Path) -> Tensor:
    """Each task's new images join a file of all that were embedded before."""
    features = FrozenFeatures(model, dataset)
    if path.exists():
        known = load_file(path)
        features.by_id.update(zip(known["ids"].tolist(), known["features"], strict=True))
    features.embed(ids)
    write(path, ids=torch.tensor(list(features.by_id)), features=features[features.by_id])
    return features[ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the ten datasets")
    parser.add_argument("work", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("protocol", choices=PROTOCOLS)
    parser.add_argument("tasks", type=int, help="for each dataset")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args()
    model = open_model(options.model)
    model.precision = options.precision
    datasets = {name: open_dataset(options.data / name, "test") for name in SEEN + UNSEEN}
    shape: dict[str, Any] = PROTOCOLS[options.protocol] | {"image_size": model.image_size}
    episodes = {name: Episodes(dataset, **shape) for name, dataset in datasets.items()}
    for index in trange(options.tasks):
        for name, tasks in episodes.items():
            path = task_file(options.work, options.model, options.protocol, name, index)
            if path.exists():
                continue
            plan = tasks.plan(index)
            if model._is_frozen():
                ids = np.concatenate([plan.support_ids, plan.query_ids])
                cache = options.work / options.model / f"{name}.safetensors"
                features = frozen_features(model, datasets[name], ids, cache)
            else:
                features = embed(model, tasks.load(plan)).features
            columns = torch.from_numpy(np.concatenate([plan.support_labels, plan.query_labels]))
            write(path, features=features, columns=columns, support=torch.tensor(len(plan.support_ids)))


if __name__ == "__main__":
    main()
