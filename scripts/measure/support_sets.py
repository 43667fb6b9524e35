"""The shipped models on the support sets that people really have: bursts, uneven classes and wrong labels.

python -m scripts.measure.support_sets SUBSET WORK [--characters OMNIGLOT]
"""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from cnaps import CNAPs
from episodes import open_dataset
from scripts.measure.shared import (
    Answered,
    Pile,
    command_line,
    kept,
    piles,
    pooled,
    print_table,
    shipped,
    tasks,
)

Figures = dict[str, str]
_TASKS = 6


def near_copy(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Turned by up to 3°, cropped by up to 12%, 12% brighter or darker, and saved as a JPEG."""
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    side = image.width * rng.uniform(0.88, 1)
    left, top = rng.uniform(0, image.width - side, 2)
    image = image.rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR, fillcolor=image.getpixel((0, 0)))
    image = image.resize(image.size, Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    ImageEnhance.Brightness(image).enhance(rng.uniform(0.88, 1.12)).save(
        file := io.BytesIO(), "JPEG", quality=90
    )
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)


def bursts(model: CNAPs, domains: Sequence[Pile]) -> Figures:
    """One task a domain, of up to five classes: five scenes each, and two near copies of every scene."""
    answers, missed = [], []
    for task in tasks(domains, 5, 5, 25, 1):
        rng = np.random.default_rng(0)
        scenes = torch.as_tensor(task.support)
        frames = [*scenes, *(near_copy(image, rng) for _ in range(2) for image in scenes)]
        classifier = model.adapt(torch.stack(frames), task.support_labels.repeat(3))
        leaders = {position: group[0] for group in classifier.groups for position in group}
        apart = [leaders.get(i, i) != leaders.get(i % len(scenes)) for i in range(len(scenes), len(frames))]
        missed.append(np.mean(apart))
        answers.append(Answered.of(classifier.predict(task.query), task.query_labels))
    return {
        "Bursts: near copies missed": percent(missed),
        "… coverage (worst domain)": with_worst([each.covered.mean() for each in answers]),
        "… known images called unknown": percent([each.unknown.mean() for each in answers]),
    }


def balanced(model: CNAPs, domains: Sequence[Pile]) -> Figures:
    merged, accused, found, claimed, true = [], [], [], [], []
    for task in tasks(domains, 10, 5, 1, _TASKS):
        classifier, labels = model.adapt(task.support, task.support_labels), task.support_labels.clone()
        merged.append(sum(map(len, classifier.groups)) / len(labels))
        accused.append(len(classifier.held_out.suspects()) / len(labels))
        labels[0] = 1
        found.append(0 in model.adapt(task.support, labels).held_out.suspects())
    for task in tasks(domains, 10, 2, 10, _TASKS):
        classifier = model.adapt(task.support, task.support_labels)
        claimed.append(classifier.held_out.accuracy)
        true.append(Answered.of(classifier.predict(task.query), task.query_labels).right.mean())
    one_shot = [
        np.mean([answered(model, pile, [1] * 10, rng).covered.mean() for _ in range(2 * _TASKS)])
        for pile, rng in zip(domains, np.random.default_rng(0).spawn(len(domains)), strict=True)
    ]
    return {
        "5 shots: distinct images put in a group": percent(merged),
        "… right labels called suspect (worst domain)": with_worst(
            np.mean(np.reshape(accused, (-1, _TASKS)), 1), max
        ),
        "… one wrong label found": percent(found),
        "2 shots: held-out / true accuracy": f"{percent(claimed)} / {percent(true)}",
        "1 shot: coverage (worst domain)": with_worst(one_shot),
    }


def answered(model: CNAPs, pile: Pile, shots: Sequence[int], rng: np.random.Generator) -> Answered:
    """A task with these class sizes, as far as the domain allows. Each class keeps five queries."""
    members = pile.shuffled(rng)[1][: len(shots)]
    support = pile.gathered([each[5 : 5 + shot] for each, shot in zip(members, shots, strict=False)])
    query, labels = pile.gathered([each[:5] for each in members])
    return Answered.of(model.adapt(*support).predict(query), labels)


def uneven(model: CNAPs, domains: Sequence[Pile]) -> Figures:
    """The first class is the one that grows. The tasks before and after it grew have the same images."""

    def by_class(
        groups: Sequence[Pile], shots: list[int], figure: str, count: int = _TASKS
    ) -> tuple[str, str]:
        each = [
            answered(model, pile, shots, np.random.default_rng(n)) for pile in groups for n in range(count)
        ]
        every = Answered.joined(each)
        values = getattr(every, figure)
        return percent(values[every.labels == 0]), percent(values[every.labels > 0])

    deep = [each for pile in domains if len((each := pile.with_at_least(55)).classes) > 1]
    rows = {}
    for title, groups, way, most, count in (
        ("2 classes, one grows from 2 to 10–26", domains, 2, 26, 2 * _TASKS),
        ("4 classes, the same", domains, 4, 26, _TASKS),
        ("20 classes, one grows from 2 to 10", [pooled(domains, 15)], 20, 10, 4 * _TASKS),
        ("3 digits, one grows from 2 to 50", deep, 3, 50, 4 * _TASKS),
    ):
        if groups:
            few, many = (by_class(groups, [size] + [2] * (way - 1), "right", count) for size in (2, most))
            rows[f"{title}: its recall; the others'"] = f"{few[0]} → {many[0]}; {few[1]} → {many[1]}"
    for title, groups, shots, count in (
        ("1 example beside 3 classes of 10–26", domains, [1, 26, 26, 26], _TASKS),
        ("1 digit beside 2 classes of 50", deep, [1, 50, 50], 2 * _TASKS),
    ):
        if groups:
            rows[f"{title}: its coverage; the others'"] = "; ".join(by_class(groups, shots, "covered", count))
    return rows


def characters(model: CNAPs, folder: Path) -> Figures:
    """Omniglot's test classes: many of them, and tight ones."""
    dataset, rng = open_dataset(folder, "test"), np.random.default_rng(0)

    def pixels(classes: int, images: int) -> Pile:
        chosen = rng.permutation(len(dataset.classes))[:classes]
        ids = [image for c in chosen for image in dataset.members(c)[:images]]
        labels = torch.arange(classes).repeat_interleave(images)
        return Pile(
            "", dataset.pixels(ids, model.image_size, model.preprocessing.resize), labels, [""] * classes
        )

    many, tight, rows = pixels(300, 5), pixels(20, 20), {}
    for shot in (1, 3):
        task = many.task(300, shot, 2, rng)
        found = Answered.of(
            model.adapt(task.support, task.support_labels).predict(task.query), task.query_labels
        )
        rows[f"300 characters, {shot} each: accuracy / confidence"] = (
            f"{percent(found.right)} / {percent(found.confidence)}"
        )
    grouped = sum(map(len, model.adapt(tight.pixels, tight.labels).groups))
    return rows | {"20 characters, 20 each: put in a group": percent([grouped / len(tight.labels)])}


def percent(values: Sequence | np.ndarray) -> str:
    return f"{100 * np.mean(values):.1f}"


def with_worst(values: Sequence | np.ndarray, worst: Callable = min) -> str:
    return f"{percent(values)} ({100 * worst(values):.0f})"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--characters", type=Path, help="Omniglot, for 300 classes with resnet18")
    given, columns = parser.parse_args(), []
    for name in given.models:
        model, folder = shipped(name, given.work), given.work / "support_sets" / given.role / name
        domains, figures = piles(model, given.subset, given.role), Figures()
        for measure in (balanced, uneven, bursts):
            figures |= kept(folder / measure.__name__, measure, model, domains)
        if given.characters and name == "resnet18":
            figures |= kept(folder / "characters", characters, model, given.characters)
        columns.append(figures)
    titles = dict.fromkeys(title for figures in columns for title in figures)
    rows = ([title, *(figures.get(title, "") for figures in columns)] for title in titles)
    print_table(["support set", *(f"`{name}`" for name in given.models)], rows)


if __name__ == "__main__":
    main()
