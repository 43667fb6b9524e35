"""The subset's datasets, their stored features, and Markdown tables, for the recipes and measurements."""

import argparse
import gc
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnaps import CNAPs, FeatureCache, Prediction
from cnaps.baselines import Baseline
from cnaps.compute.chunks import Chunks
from cnaps.config.settings import SHIPPED, SUMMARY_WIDTH
from cnaps.evaluation.metrics import ece
from cnaps.heads import RidgeHead
from episodes import Dataset, Episode, open_dataset

TRANSFER_MODELS = ("dinov2-small", "siglip-base", "resnet18")


class StoredFeatures(FeatureCache):
    """A file for each image in a folder, which all scripts share."""

    def __init__(self, folder: Path) -> None:
        super().__init__(max_bytes=300 << 20)
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> Tensor | None:
        if key not in self.rows and (self.folder / key).exists():
            super().put(key, torch.from_numpy(np.fromfile(self.folder / key, np.float32)))
        return super().get(key)

    def put(self, key: str, features: Tensor) -> None:
        super().put(key, features)
        partial = self.folder / f"{os.getpid()}.partial"
        features.numpy().tofile(partial)
        partial.replace(self.folder / key)


class Ridge(Baseline):
    """The head of `--frozen ridge`, with a chosen regulariser."""

    def __init__(self, backbone: CNAPs, regulariser: float = 0.3) -> None:
        super().__init__(backbone)
        self.head = RidgeHead(backbone.backbone.width)
        self.head.ridge.log_regulariser.data.fill_(np.log(regulariser))

    def logits(self, support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
        return self.head.logits(self.head.fit(support, targets), query)


class Pile(NamedTuple):
    """A dataset in memory: uint8 images [n, 3, S, S], and their labels [n]."""

    name: str
    pixels: Tensor
    labels: Tensor
    classes: list[str]

    @classmethod
    def of(cls, model: CNAPs, dataset: Dataset) -> "Pile":
        ids = range(len(dataset))
        pixels = dataset.pixels(ids, model.image_size, model.preprocessing.resize)
        return cls(dataset.name, pixels, torch.tensor(list(map(dataset.label, ids))), dataset.classes)

    def cut(self, classes: int, images: int) -> "Pile":
        """The first so many images of the first so many classes."""
        kept = self.classes[:classes]
        rows = torch.cat([(self.labels == c).nonzero()[:images, 0] for c in range(len(kept))])
        return Pile(self.name, self.pixels[rows], self.labels[rows], kept)

    def with_at_least(self, images: int) -> "Pile":
        """The classes that have so many images."""
        enough = self.labels.bincount() >= images
        rows, classes = enough[self.labels], list(compress(self.classes, enough))
        return Pile(self.name, self.pixels[rows], (enough.cumsum(0) - 1)[self.labels[rows]], classes)

    def shuffled(self, rng: np.random.Generator) -> tuple[list[int], list[np.ndarray]]:
        """The classes in a random order, and the positions of each one's images in a random order."""
        classes = rng.permutation(len(self.classes)).tolist()
        return classes, [rng.permutation(np.flatnonzero(self.labels == c)) for c in classes]

    def task(self, way: int, shot: int, queries: int, rng: np.random.Generator) -> Episode:
        """With all the classes, or all the other images as queries, where there are too few."""
        classes, members = self.shuffled(rng)
        parts = np.s_[:shot, shot : shot + queries]
        support, query = ([each[part] for each in members[:way]] for part in parts)
        names = tuple(self.classes[c] for c in classes[:way])
        return Episode(*self.gathered(support), *self.gathered(query), names, self.name)

    def gathered(self, members: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """The images at each class's positions, and labels that count those classes from 0."""
        labels = torch.arange(len(members)).repeat_interleave(torch.tensor(list(map(len, members))))
        return self.pixels[np.concatenate(members)], labels


def tasks(piles: Iterable[Pile], way: int, shot: int, queries: int, count: int) -> Iterator[Episode]:
    for pile in piles:
        rng = np.random.default_rng([way, shot, *pile.name.encode()])
        yield from (pile.task(way, shot, queries, rng) for _ in range(count))


def with_stored_features(model: CNAPs, work: Path) -> CNAPs:
    model.cache, model.chunk_size = StoredFeatures(work / "features"), 128
    gc.freeze()  # or thousands of quick tasks spend most of their time in the collector
    return model


def shipped(name: str, work: Path) -> CNAPs:
    return with_stored_features(CNAPs.pretrained(name), work)


def domains(subset: Path, role: str) -> list[Dataset]:
    """The "train", "valid" or "test" datasets of what subset.py wrote."""
    return [open_dataset(folder) for folder in sorted((subset / role).iterdir())]


def piles(model: CNAPs, subset: Path, role: str) -> list[Pile]:
    return [Pile.of(model, dataset) for dataset in domains(subset, role)]


@torch.no_grad()
def views(model: CNAPs, pixels: Tensor, adapted: bool = False) -> Tensor:
    """Features [n, d] from the frozen backbone, or under the whole of a FiLM that all tasks share."""
    embedder = model.frozen_embedder(Chunks(16))
    for film in model.feature_adaptation_network(torch.zeros(SUMMARY_WIDTH)) if adapted else ():
        embedder.add_film(film)
    return embedder.embed(pixels)


def pooled(domains: Iterable[Pile], images: int = 10) -> Pile:
    """All the domains' classes as one dataset, since none of them has many."""
    parts = [pile.cut(len(pile.classes), images) for pile in domains]
    starts = accumulate((len(pile.classes) for pile in parts), initial=0)
    labels = torch.cat([pile.labels + start for pile, start in zip(parts, starts, strict=False)])
    classes = [name for pile in parts for name in pile.classes]
    return Pile("pooled", torch.cat([pile.pixels for pile in parts]), labels, classes)


class Answered(NamedTuple):
    """For each query of a task: its class, whether it is right, covered and unknown, and its confidence."""

    labels: np.ndarray
    right: np.ndarray
    covered: np.ndarray
    unknown: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, prediction: Prediction, labels: Tensor) -> "Answered":
        with warnings.catch_warnings(action="ignore"):
            covered = prediction.members(0.9)[range(len(labels)), labels]
        right = prediction.log_probs.argmax(1) == labels
        return cls(
            *(each.numpy() for each in (labels, right, covered, prediction.unknown(), prediction.confidence))
        )

    @classmethod
    def joined(cls, parts: Iterable["Answered"]) -> "Answered":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def ece(self) -> float:
        return ece(self.confidence, self.right)


def kept(path: Path, compute: Callable[..., Any], *arguments: Any) -> Any:
    """A step's result, which a second run reads back."""
    if not path.exists():
        result = pickle.dumps(compute(*arguments))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(result)
    return pickle.loads(path.read_bytes())


def command_line(description: str | None, models: Sequence[str] = TRANSFER_MODELS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("subset", type=Path, help="what subset.py wrote")
    parser.add_argument("work", type=Path, help="keeps the features, and each finished step")
    parser.add_argument("--models", nargs="+", choices=SHIPPED, default=list(models))
    parser.add_argument("--role", choices=("valid", "test"), default="test")
    return parser


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
