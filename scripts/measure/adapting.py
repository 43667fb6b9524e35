"""What gradient steps and an unlabelled pile add to the shipped models, on paired tasks.

python -m scripts.measure.adapting SUBSET WORK --parts pile steps seconds fine-tuning
"""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnaps import CNAPs
from cnaps.baselines import FineTuning
from cnaps.evaluation.metrics import interval
from episodes import Episode
from scripts.measure.shared import (
    Answered,
    Pile,
    Ridge,
    command_line,
    kept,
    piles,
    print_table,
    shipped,
    tasks,
)
from scripts.measure.support_sets import near_copy

Pairs = list[tuple[Answered, Answered]]
_TASKS, _QUERIES = 10, 15
# The steps, the most classes and the tasks a domain that two cores have time for.
_STEPS = {"resnet18": (10, 10, 5), "dinov2-small": (10, 5, 2), "siglip-base": (10, 5, 1)}
# How many of a class's images are in the pile, by the class's place from 0 to 1.
_SHAPES: dict[str, Callable[[Tensor], Tensor | int]] = {
    "1 a class": lambda _: 1,
    "3 a class": lambda _: 3,
    "10 a class": lambda _: 10,
    "up to 30 a class": lambda _: 30,
    "long-tailed": lambda place: 15 * 0.1**place,
    "one class": lambda place: 30 * (place == 0),
    "bursts": lambda _: 1,
    "one burst": lambda place: 1 * (place == 0),
    "strangers": lambda _: 1,
}
_PILES = [(1, shape) for shape in _SHAPES] + [(2, "10 a class"), (4, "10 a class")]


def piled(model: CNAPs, pile: Pile, others: Tensor, shot: int, shape: str) -> Pairs:
    """The pile is the queries. Bursts and strangers fill it up to ten images a class."""
    pairs, rng = [], np.random.default_rng(0)
    for task in tasks([pile], 10, shot, 30, 1 if "burst" in shape else _TASKS):
        labels, sizes = task.query_labels, task.query_labels.bincount()
        wanted = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels] < _SHAPES[shape](
            labels / (len(sizes) - 1)
        )
        query, labels, full = torch.as_tensor(task.query)[wanted], labels[wanted], 10 * len(sizes)
        if "burst" in shape:
            frames = torch.arange(full) % len(query)
            query, labels = torch.stack([near_copy(image, rng) for image in query[frames]]), labels[frames]
        strangers = others[rng.permutation(len(others))[: (full - len(query)) * (shape == "strangers")]]
        plain = model.adapt(task.support, task.support_labels)
        shaped = plain.with_pile(torch.cat([query, strangers]))
        pairs.append((Answered.of(plain.predict(query), labels), Answered.of(shaped.predict(query), labels)))
    return pairs


def stepped(model: CNAPs, task: Episode, steps: int) -> tuple[tuple[Answered, Answered], float | None]:
    """Both answers, and the processor seconds of the steps if any were taken."""
    plain = model.adapt(task.support, task.support_labels)
    started = time.process_time()
    tuned = model.adapt(task.support, task.support_labels, steps=steps)
    seconds = None if tuned.task.embedder.untuned is None else time.process_time() - started
    tuned.task.embedder.cache = None if seconds else model.cache  # tuned features serve no other task
    before, after = (Answered.of(each.predict(task.query), task.query_labels) for each in (plain, tuned))
    return (before, after), seconds


def cells(domains: Sequence[Pairs]) -> list[str]:
    gains = 100 * np.array(
        [[after.right.mean() - before.right.mean() for before, after in each] for each in domains]
    )
    before, after = ([Answered.joined(pair[side] for pair in each) for each in domains] for side in (0, 1))
    coverage = [100 * each.covered.mean() for each in after]
    return [
        f"{100 * np.mean([each.right.mean() for each in before]):.1f}",
        f"{gains.mean():+.1f} ± {interval(gains.flatten()):.1f}",
        f"{gains.mean(1).min():+.1f}",
        " → ".join(f"{100 * np.mean([each.ece for each in side]):.1f}" for side in (before, after)),
        f"{np.mean(coverage):.0f} ({min(coverage):.0f})",
        " → ".join(
            f"{100 * np.mean([each.unknown.mean() for each in side]):.1f}" for side in (before, after)
        ),
    ]


def pile_rows(name: str, model: CNAPs, domains: list[Pile], folder: Path) -> list[list[str]]:
    rows = []
    for shot, shape in _PILES:
        results = []
        for pile in domains:
            others = torch.cat([each.pixels[:20] for each in domains if each is not pile])
            results.append(
                kept(folder / f"{pile.name} {shot} {shape}", piled, model, pile, others, shot, shape)
            )
        rows.append([f"`{name}`", f"{shot} shot{'s' * (shot > 1)}, {shape}", *cells(results)])
    return rows


def step_results(name: str, model: CNAPs, domains: list[Pile], folder: Path) -> Iterator[list[Any]]:
    steps, way, count = _STEPS[name]
    for pile in domains:
        numbered = enumerate(tasks([pile], way, 5, _QUERIES, count))
        yield [kept(folder / f"{pile.name} steps {n}", stepped, model, task, steps) for n, task in numbered]


def step_rows(name: str, model: CNAPs, domains: list[Pile], folder: Path) -> list[list[str]]:
    results = list(step_results(name, model, domains, folder))
    for pile, domain in zip(domains, results, strict=True):
        print(name, pile.name, *cells([[pair for pair, _ in domain]] * 2), flush=True)
    taken = [each is not None for domain in results for _, each in domain]
    title = f"{_STEPS[name][0]} steps, taken in {sum(taken)} of {len(taken)} tasks"
    return [[f"`{name}`", title, *cells([[pair for pair, _ in domain] for domain in results])]]


def accuracy_of(method: Callable[..., Tensor], task: Episode) -> float:
    probs = method(task.support, task.support_labels, task.query)
    return float((probs.argmax(1) == task.query_labels).double().mean())


def print_costs(name: str, model: CNAPs, domains: list[Pile], folder: Path, fine_tuning: bool) -> None:
    """Accuracy on the steps' tasks, beside the processor seconds that the largest takes to adapt."""
    steps, way, count = _STEPS[name]
    every = list(tasks(domains, way, 5, _QUERIES, count))
    results = [each for domain in step_results(name, model, domains, folder) for each in domain]
    before, after = (np.mean([pair[side].right.mean() for pair, _ in results]) for side in (0, 1))
    frozen = np.mean([accuracy_of(Ridge(model), task) for task in every])
    model.cache, task, started = None, max(every, key=lambda each: len(each.support)), time.process_time()
    model.embed(task.support)
    embedded = time.process_time()
    model.adapt(task.support, task.support_labels)
    plain, one_pass = embedded - started, time.process_time() - embedded
    longest = one_pass + max(seconds or 0 for _, seconds in results)
    rows = [
        ("frozen, ridge", frozen, plain),
        ("one pass", before, one_pass),
        (f"{steps} steps", after, longest),
    ]
    if fine_tuning:
        # It sees every example in a step, and the steps see 40, so it gets at least as many crops.
        method = FineTuning(model, steps)
        runs = [kept(folder / f"fine-tuning {n}", accuracy_of, method, task) for n, task in enumerate(every)]
        rows.append((f"`fine-tuning`, {steps} steps", np.mean(runs), np.nan))
    print_table(
        [f"`{name}`", "accuracy", "seconds"],
        ([title, f"{100 * a:.1f}", "" if np.isnan(s) else f"{s:.1f}"] for title, a, s in rows),
    )


def main() -> None:
    parser = command_line(__doc__)
    parts = ("pile", "steps", "seconds", "fine-tuning")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:3])
    given, rows = parser.parse_args(), []
    for name in given.models:
        model, folder = shipped(name, given.work), given.work / "adapting" / given.role / name
        domains = piles(model, given.subset, given.role)
        for part, measure in (("pile", pile_rows), ("steps", step_rows)):
            rows += measure(name, model, domains, folder) if part in given.parts else []
        if "seconds" in given.parts:
            print_costs(name, model, domains, folder, "fine-tuning" in given.parts)
    print_table(
        ["model", "task", "without", "gain", "worst domain", "ECE", "coverage (worst)", "called unknown"],
        rows,
    )


if __name__ == "__main__":
    main()
