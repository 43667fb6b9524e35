"""Chooses the ridge of `Classifier.from_features`, fits its temperature, and measures both.

    python -m scripts.measure.features SUBSET WORK [--write]

Choices are made on the `train` and `valid` domains, and the table is of resnet18 on the `test` ones. Narrow
features are the leading principal components. `--write` replaces cnaps/shipped/features.json.
"""

import argparse
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import cnaps
from cnaps import Classifier
from cnaps.evaluation.metrics import ece
from cnaps.examples import Examples
from cnaps.fitted import Fitted
from cnaps.heads.given_features import FeatureHead
from cnaps.training.calibration import Trial, fit_calibration
from cnaps.uncertainty.calibration import Calibration
from episodes.batches import labelled_batch
from episodes.classes import Classes
from scripts.measure.shared import TRANSFER_MODELS, shipped

Domains = Mapping[str, tuple[Tensor, Tensor]]
KINDS = ("wide", "narrow")
QUERIES = 5


class Sample(NamedTuple):
    domain: str
    support: Tensor
    labels: Tensor
    query: Tensor
    truth: Tensor


def samples(domains: Domains, kind: str, count: int, shots: tuple[int, ...]) -> Iterator[Sample]:
    """Tasks of 2 to 20 classes. In a third, the classes have from one example to `shot`."""
    rng = np.random.default_rng(0)
    for name, (features, labels) in domains.items():
        if kind == "narrow":
            torch.manual_seed(0)
            features = features @ torch.pca_lowrank(features, 32)[2]
        members = [np.flatnonzero(labels == c) for c in labels.unique()]
        members = [rows for rows in members if len(rows) > QUERIES]
        for _ in range(count):
            way, shot, is_uneven = rng.choice([2, 3, 5, 10, 20]), rng.choice(shots), rng.random() < 1 / 3
            picks = [rng.permutation(members[c]) for c in rng.permutation(len(members))[:way]]
            own = [rows[QUERIES:][: rng.integers(1, shot + 1) if is_uneven else shot] for rows in picks]
            chosen = features[:, : rng.choice([2, 4, 8, 16, 32]) if kind == "narrow" else None].double()
            columns = torch.arange(len(picks))
            yield Sample(
                name,
                chosen[np.concatenate(own)],
                columns.repeat_interleave(torch.tensor(list(map(len, own)))),
                chosen[np.concatenate([rows[:QUERIES] for rows in picks])],
                columns.repeat_interleave(QUERIES),
            )


def fitted(sample: Sample, head: FeatureHead) -> Fitted:
    return Fitted(head, Examples(sample.support, F.one_hot(sample.labels).double()))


def compare_ridges(domains: Domains) -> None:
    for kind in KINDS:
        tasks = list(samples(domains, kind, 3, (2, 5, 10, 20)))
        for ridge in (0.1, 0.3, 1.0):
            layers = (fitted(task, FeatureHead(task.query.shape[1], ridge)).layer() for task in tasks)
            right = [
                (f(t.query).argmax(1) == t.truth).double().mean() for f, t in zip(layers, tasks, strict=True)
            ]
            print(f"{kind}, ridge {ridge}: {np.mean(right):.1%}", flush=True)


def calibration(domains: Domains, kind: str) -> Calibration:
    trials = []
    for task in samples(domains, kind, 24, (1, 1, 2, 3, 5, 10, 20)):
        support = fitted(task, FeatureHead(task.query.shape[1]))
        trial = Trial.of(support, support.layer(task.query), task.truth, 1)
        # The features' length is arbitrary, so the temperature must learn nothing from it.
        trials.append(trial._replace(features=torch.ones(1, 1)))
    return fit_calibration(trials, trials, 1)


def measure(domains: Domains) -> None:
    print("| features | shots | accuracy | confidence | ECE | in the 90% set | unknown at 5% |")
    for kind, shots in ((kind, shots) for kind in KINDS for shots in (1, 5, 20)):
        rows: dict[str, list[Tensor]] = {}
        for task in samples(domains, kind, 10, (shots,)):
            answer = Classifier.from_features(task.support, task.labels).predict(task.query)
            covered = answer.members(0.9).gather(1, task.truth[:, None])[:, 0]
            values = [answer.labels == task.truth, answer.confidence, covered, answer.unknown(0.05)]
            rows.setdefault(task.domain, []).append(torch.stack(values).double())
        joined = [torch.cat(each, 1) for each in rows.values()]
        error = np.mean([ece(each[1].numpy(), each[0].numpy()) for each in joined])
        right, confidence, covers, unknown = torch.stack([each.mean(1) for each in joined]).mean(0)
        figures = " | ".join(f"{100 * value:.1f}" for value in (right, confidence, error, covers, unknown))
        print(f"| {kind} | {shots} | {figures} |", flush=True)


def write(domains: Domains) -> None:
    fits = {kind: asdict(calibration(domains, kind)) for kind in KINDS}
    (Path(cnaps.__file__).parent / "shipped" / "features.json").write_text(json.dumps(fits, indent=1) + "\n")


def embedded(subset: Path, work: Path, *roles: str) -> dict[str, tuple[Tensor, Tensor]]:
    """The shipped backbones' features at unit length. Only the quickest reads more than the valid domains."""
    domains = {}
    for name in TRANSFER_MODELS:
        model = shipped(name, work)
        for role in (role for role in roles if role == "valid" or name == "resnet18"):
            for folder in sorted((subset / role).iterdir()):
                images, labels, _ = labelled_batch(folder)
                features = F.normalize(model.embed(images))
                domains[f"{name}.{role}.{folder.name}"] = features, Classes.of(labels).columns(labels)
    return dict(sorted(domains.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subset", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--write", action="store_true")
    flags = parser.parse_args()
    if flags.write:
        compare_ridges(seen := embedded(flags.subset, flags.work, "train", "valid"))
        write(seen)
    measure(embedded(flags.subset, flags.work, "test"))
