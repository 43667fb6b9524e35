"""One class, more like these, several labels and numbers, beside the same backbone's final features.

python -m scripts.measure.other_tasks SUBSET WORK --tables TABLES

Every third row of a table is for choosing settings (--role valid), and the others are for testing.
"""

import csv
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from cnaps import CNAPs, FeatureCache
from cnaps.evaluation.metrics import ece
from scripts.measure.shared import Pile, command_line, kept, piles, print_table, shipped

_SEEDS = 10
Figures = dict[str, float]


def read(folder: Path, column: str, role: str) -> tuple[np.ndarray, list[str]]:
    with (folder / "labels.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for i, row in enumerate(csv.DictReader(file)) if (i % 3 == 0) == (role == "valid")]
    return np.array([str(folder / row["path"]) for row in rows]), [row[column] for row in rows]


def split(among: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples, from the images that `among` marks, and all other images."""
    examples = np.random.default_rng(seed).permutation(np.flatnonzero(among))[:count]
    return examples, np.setdiff1d(np.arange(len(among)), examples)


def final(model: CNAPs, images: Any) -> Tensor:
    return F.normalize(model.embed(images))


def ridge(features: Tensor, targets: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """With the regulariser that is best when each example is left out."""
    return RidgeCV(np.logspace(-4, 1, 11)).fit(features[examples], targets[examples]).predict(features)


def one_class(model: CNAPs, paths: np.ndarray, labels: list[str], count: int, seed: int) -> Figures:
    examples, rest = split(is_good := np.array(labels) == "good", count, seed)
    inspector = model.adapt(paths[examples], ["good"] * count)
    prediction, features = inspector.predict(paths[rest]), final(model, paths)
    nearest = (features[rest] @ features[examples].T).amax(1)
    return {
        "AUROC": roc_auc_score(~is_good[rest], prediction.novelty),
        "AUROC of the nearest example": roc_auc_score(~is_good[rest], -nearest),
        "good ones flagged at 5%": prediction.unknown(0.05).numpy()[is_good[rest]].mean(),
        "faults flagged": prediction.unknown(0.05).numpy()[~is_good[rest]].mean(),
    }


@torch.no_grad()
def last_patches(model: CNAPs, paths: np.ndarray) -> Tensor:
    """[n, patches, C] of the last layer at 448 pixels, as AnomalyDINO takes them."""
    embedder, prefix = model.at_size(448).frozen_embedder().changed(views=False), 1
    each = (embedder.traced(embedder.pixels([path])[:])[1][0][1][-1] for path in paths)
    return F.normalize(torch.cat([tokens[:, prefix:] for tokens in each]), dim=2)


def anomaly_dino(model: CNAPs, paths: np.ndarray, labels: list[str], count: int) -> float:
    """Every patch is kept, and the worst 1% count. Its masks and turned examples are left out."""
    patches, is_good, found = last_patches(model, paths), np.array(labels) == "good", []
    goods = patches[is_good]
    nearest = torch.stack([(goods @ image.T).amax(1) for image in patches])
    for seed in range(_SEEDS):
        examples, rest = split(is_good, count, seed)
        distances = 1 - nearest[rest][:, is_good.cumsum()[examples] - 1].amax(1)
        found.append(roc_auc_score(~is_good[rest], distances.topk(patches.shape[1] // 100).values.mean(1)))
    return float(np.mean(found))


def several_labels(model: CNAPs, paths: np.ndarray, cells: list[str], count: int, seed: int) -> Figures:
    labels = [cell.split("|") if cell else [] for cell in cells]
    examples, rest = split(np.ones(len(paths)), count, seed)
    tags: Any = model.adapt(paths[examples], [labels[i] for i in examples]).predict(paths[rest])
    has, probs = np.array([[name in own for name in tags.classes] for own in labels]), tags.probs.numpy()
    return {
        "mean average precision": average_precision_score(has[rest], probs),
        "that of ridge": average_precision_score(has[rest], ridge(final(model, paths), has, examples)[rest]),
        "ECE of the probabilities": ece(probs.ravel(), has[rest].ravel()),
    }


def numbers(model: CNAPs, paths: np.ndarray, cells: list[str], count: int, seed: int) -> Figures:
    values, (examples, rest) = np.array(cells, float), split(np.ones(len(paths)), count, seed)
    estimate: Any = model.regress(paths[examples], values[examples]).predict(paths[rest])
    low, high = (end.numpy() for end in estimate.interval(0.9))
    return {
        "R²": r2_score(values[rest], estimate.mean),
        "R² of ridge": r2_score(values[rest], ridge(final(model, paths), values, examples)[rest]),
        "coverage of 90% intervals": ((low <= values[rest]) & (values[rest] <= high)).mean(),
    }


def finding(model: CNAPs, pile: Pile, seed: int) -> Figures:
    """The pile has all the class's other images, or three of them."""
    is_sought, found = (pile.labels == seed % len(pile.classes)).numpy(), {}
    (examples, rest), features = split(is_sought, 3, seed), final(model, pile.pixels)
    for kind, rows in (("common", rest), ("rare", rest[~is_sought[rest] | (is_sought[rest].cumsum() <= 3)])):
        ours, cosine = (
            model.find(pile.pixels[examples], pile.pixels[rows]),
            features @ features[examples].mean(0),
        )
        found[f"average precision, {kind}"] = average_precision_score(is_sought[rows], ours)
        found[f"that of the cosine, {kind}"] = average_precision_score(is_sought[rows], cosine[rows])
    return found


def report(title: str, runs: list[Figures]) -> None:
    columns = {name: 100 * np.array([run[name] for run in runs]) for name in runs[0]}
    rows = [
        [name, f"{v.mean():.1f} ± {1.96 * v.std(ddof=1) / len(v) ** 0.5:.1f}"] for name, v in columns.items()
    ]
    print_table([title, "percent"], rows)


def main() -> None:
    parser = command_line(__doc__, ["dinov2-small"])
    parser.add_argument("--tables", type=Path, required=True)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    tables: list[tuple[Callable[..., Figures], str, str, int]] = [
        (several_labels, "whole_leaves", "labels", 50),
        (numbers, "whole_leaves", "severity", 50),
        (numbers, "cell_counts", "count", 20),
        (one_class, "tiles", "label", 30),
    ]
    for name in given.models:
        model, folder = CNAPs.pretrained(name), given.work / "other tasks" / f"{name} {given.role}"
        model.cache = FeatureCache()
        for method, table, column, count in tables:
            data = model, *read(given.tables / table, column, given.role), count
            runs = [kept(folder / f"{table} {column} {seed}", method, *data, seed) for seed in range(_SEEDS)]
            report(f"`{name}`, {table}, {column}", runs)
        every = piles(stored := shipped(name, given.work), given.subset, given.role)
        runs = [kept(folder / f"{p.name} {s}", finding, stored, p, s) for p in every for s in range(_SEEDS)]
        report(f"`{name}`, more like 3 examples", runs)
        if name == "dinov2-small":
            print(f"AnomalyDINO's AUROC on tiles: {100 * kept(folder / 'peer', anomaly_dino, *data):.1f}")


if __name__ == "__main__":
    main()
