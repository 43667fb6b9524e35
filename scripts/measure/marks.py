"""Tasks that a small mark on a grey photo decides, and whether the heat map's peak lies on that mark.

python -m scripts.measure.marks SUBSET WORK
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cnaps import CNAPs
from episodes import open_dataset
from scripts.measure.shared import command_line, domains, kept, print_table

SIDE, MARK, SHOT, QUERIES, TASKS = 224, 56, 10, 8, 3


def marked(photos: Tensor, marks: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Each photo in grey with its mark at a random place, and masks [N, S, S] of those places."""
    images = photos.float().mean(1, keepdim=True).expand(-1, 3, -1, -1).byte().clone()
    masks = torch.zeros(len(images), SIDE, SIDE, dtype=torch.bool)
    for image, mask, mark in zip(images, masks, marks, strict=True):
        top, left = rng.integers(SIDE - MARK, size=2)
        image[:, top : top + MARK, left : left + MARK], mask[top : top + MARK, left : left + MARK] = (
            mark,
            True,
        )
    return images, masks


def measured(model: CNAPs, subset: Path, role: str, kind: str) -> tuple[float, float]:
    """The accuracy, and the share of right answers whose peak is on the mark."""
    rng, labels, right, hits = np.random.default_rng(0), torch.arange(2 * (SHOT + QUERIES)) % 2, [], []
    names = ("monkeys", "chess_pieces") if role == "valid" else ("cu_birds", "house_rooms", "clothing")
    sources = [each for each in domains(subset, role) if each.name in names]
    objects = [open_dataset(subset / "train" / name) for name in ("butterflies", "euro_coins")]
    for number in range(TASKS):
        source = sources[number % len(sources)]
        photos = source.pixels(rng.permutation(len(source))[: len(labels)].tolist(), SIDE)
        marks = torch.tensor([[220, 30, 30], [30, 30, 220]]).byte()[labels, :, None, None]
        if kind == "object":
            each = [o.pixels(rng.permutation(len(o))[: len(labels) // 2].tolist(), MARK) for o in objects]
            marks = torch.stack(each, 1).flatten(0, 1)
        images, masks = marked(photos, marks, rng)
        classifier, queries = model.adapt(images[: 2 * SHOT], labels[: 2 * SHOT]), slice(2 * SHOT, None)
        right.append(classifier.predict(images[queries]).labels == labels[queries])
        peaks = torch.as_tensor(classifier.explain(images[queries])).flatten(1).argmax(1, keepdim=True)
        hits.append(masks[queries].flatten(1).gather(1, peaks)[right[-1], 0])
    return 100 * float(torch.cat(right).float().mean()), 100 * float(torch.cat(hits).float().mean())


def main() -> None:
    given, rows = command_line(__doc__).parse_args(), []
    for name in given.models:
        model, folder = CNAPs.pretrained(name), given.work / "marks" / given.role / name
        each = (
            kept(folder / kind, measured, model, given.subset, given.role, kind)
            for kind in ("colour", "object")
        )
        rows.append([f"`{name}`", *(f"{value:.0f}" for pair in each for value in pair)])
    print_table(["model", "red or blue", "peak on it", "butterfly or coin", "peak on it"], rows)


if __name__ == "__main__":
    main()
