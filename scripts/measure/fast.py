"""What `fast` changes in accuracy and ECE on the same tasks, and what reduced JPEG decoding does alone.

python -m scripts.measure.fast SUBSET WORK
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cnaps import CNAPs
from episodes import Episode
from scripts.measure.adapting import Pairs, cells
from scripts.measure.results import QUERIES, SHOTS
from scripts.measure.shared import (
    Answered,
    Pile,
    command_line,
    kept,
    piles,
    print_table,
    shipped,
    tasks,
)

_CLASSES, _IMAGES, _TASKS = 10, 15, 20
# The test images have 128 or 224 pixels, so at this size they are decoded at a half or a quarter.
_DECODED_SIZE = 56


def compared(plain: CNAPs, fast: CNAPs, episodes: Sequence[Episode]) -> tuple[Pairs, float]:
    """Both models' answers, and the share of the queries that stopped at the early exit."""
    pairs, stopped = [], []
    for task in episodes:
        first, second = (model.adapt(task.support, task.support_labels) for model in (plain, fast))
        before, after = (Answered.of(each.predict(task.query), task.query_labels) for each in (first, second))
        pairs.append((before, after))
        if early := second.early_exit:
            features = early.task.embed(task.query)
            stopped.append(float(early.answers(features)[1].double().mean()))
    return pairs, sum(stopped) / len(episodes)


def decoding(folder: Path, work: Path) -> Pairs:
    """The same model and tasks, on JPEGs that are decoded whole and at a reduced scale."""
    model, files, answers = shipped("resnet18", work), sorted(folder.glob("*/*")), []
    classes = sorted({file.parent.name for file in files})
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    for draft in (False, True):
        model.preprocessing = replace(model.preprocessing, image_size=_DECODED_SIZE, draft=draft)
        pile = Pile(folder.name, model.pixels(files).raw(slice(None)), labels, classes)
        answers.append(
            [
                Answered.of(
                    model.adapt(task.support, task.support_labels).predict(task.query), task.query_labels
                )
                for task in tasks([pile], _CLASSES, 5, QUERIES, _TASKS // 2)
            ]
        )
    return list(zip(*answers, strict=True))


def main() -> None:
    parser = command_line(__doc__, ("dinov2-small", "siglip-base"))
    given, rows = parser.parse_args(), []
    folder = given.work / "fast" / given.role
    for name in given.models:
        plain, fast = shipped(name, given.work), shipped(name, given.work)
        fast.fast = True
        cut = [pile.cut(_CLASSES, _IMAGES) for pile in piles(plain, given.subset, given.role)]
        for shot in SHOTS:
            each = [(pile.name, list(tasks([pile], _CLASSES, shot, QUERIES, _TASKS))) for pile in cut]
            results = [kept(folder / f"{name} {shot} {n}", compared, plain, fast, own) for n, own in each]
            shares = 100 * np.array([share for _, share in results])
            stopped = f"{shares.mean():.0f} ({shares.min():.0f} to {shares.max():.0f})"
            rows.append([f"`{name}`", str(shot), *cells([pairs for pairs, _ in results]), stopped])
    columns = [
        "plain",
        "change",
        "worst domain",
        "ECE",
        "coverage (worst)",
        "called unknown",
        "stopped early",
    ]
    print_table(["model", "shots", *columns], rows)
    jpegs = [each for each in sorted((given.subset / given.role).iterdir()) if any(each.glob("*/*.jp*g"))]
    _, change, worst, *_ = cells(
        [kept(folder / f"decoding {each.name}", decoding, each, given.work) for each in jpegs]
    )
    print(f"Reduced decoding: {change} on {len(jpegs)} domains, {worst} at worst")


if __name__ == "__main__":
    main()
