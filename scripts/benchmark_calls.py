"""The calls of the Python interface that benchmark_predict.py times."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from cnaps import CNAPs
from scripts.benchmark_model import fastest


def time_calls(examples: Path, photos: Path) -> list[list[str]]:
    """With the default model and its graph in memory."""
    model, pile = CNAPs.pretrained(), sorted(photos.iterdir())
    classifier = model.adapt(examples)
    calls: dict[str, Callable] = {
        "`adapt`": partial(model.adapt, examples),
        "`predict`, one photo": partial(classifier.predict, pile[:1]),
        "`predict`, 100 photos": partial(classifier.predict, pile[:100]),
        "`suggest`, 10 of 100": partial(classifier.suggest, pile[:100], 10),
        "`update`, 10 photos": partial(classifier.update, pile[:10], classifier.classes[:10]),
        "`explain`, 10 photos": partial(classifier.explain, pile[:10]),
        "`predict`, 10 photos and 20 samples": partial(classifier.predict, pile[:10], 20),
    }
    return [[name, f"{fastest(2, call)[0]:.2f} s"] for name, call in calls.items()]


def scaling(source: Path) -> list[list[str]]:
    """With the quickest backbone, where the work that grows faster than the images shows most."""
    model, files = CNAPs.pretrained("resnet18"), sorted(source.glob("*/*"), key=lambda file: file.name[::-1])
    pixels, images, labels = model.pixels(files).raw(slice(None)), [], list[str]()
    while len(labels) < 5000:  # turned and shifted, so that none is a copy
        shift = len(labels) // 100
        for turns in range(4):
            images.append(pixels.rot90(turns, (2, 3)).roll(shift, 3))
            labels += [file.parent.name for file in files]
    every = torch.cat(images)
    classifier = model.adapt(every[:500], labels[:500])
    works: dict[str, list[Callable]] = {
        "examples": [partial(model.adapt, every[:count], labels[:count]) for count in (500, 5000)],
        "queries": [partial(classifier.predict, every[:count]) for count in (500, 5000)],
    }
    times = {name: fastest(1, *both) for name, both in works.items()}
    return [[name, f"{a:.1f} s", f"{b:.1f} s", f"{b / a:.1f}×"] for name, (a, b) in times.items()]
