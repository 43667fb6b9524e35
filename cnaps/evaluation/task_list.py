"""Tasks as a JSON file that names each image, so that they can be replayed here or by other code."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from episodes import Dataset, Episodes, Plan
from episodes.errors import log
from episodes.files import atomic_path
from episodes.identity import image_sign
from episodes.sampling.groups import linked
from episodes.sampling.sequence import ListedEpisodes
from episodes.tasks import check_finite

FORMAT_VERSION = 2


def save_tasks(episodes: Episodes | Sequence[Episodes], path: str | os.PathLike[str]) -> None:
    """Write which images each task has, as JSON.

    Args:
        episodes: An `Episodes` with a length, or a list of those.
        path: The file. One that exists is replaced.

    Raises:
        ValueError: If the episodes are augmented or have no end.

    Examples:
        >>> from cnaps.evaluation import save_tasks
        >>> from episodes import Episodes, open_dataset
        >>> save_tasks(Episodes(open_dataset("birds", "test"), 3, 1, 2, length=4), "tasks.json")
    """
    groups = episodes if isinstance(episodes, Sequence) else [episodes]
    check_listable(groups)
    entries = [entry for each in groups for entry in _entries(each)]
    with atomic_path(Path(path).expanduser()) as unfinished, unfinished.open("w", encoding="ascii") as file:
        json.dump({"format": "tasks", "format_version": FORMAT_VERSION, "datasets": entries}, file)
        file.write("\n")


def check_listable(groups: Sequence[Any]) -> None:
    if not all(isinstance(each, Episodes) and each.transform is None for each in groups):
        raise ValueError("a task list names a dataset's images, so it takes Episodes without augmentation")


def load_tasks(
    path: str | os.PathLike[str], datasets: Dataset | Sequence[Dataset], *, image_size: int | None = None
) -> Episodes:
    """Open the tasks of a saved list.

    Args:
        path: What `save_tasks` or `--save_tasks` wrote.
        datasets: The datasets of the names in the list. They may have moved, or gained images.
        image_size: As in `Episodes`.

    Returns:
        The tasks, in the list's order.

    Raises:
        ValueError: If the file is no task list, has an image that is gone or changed, or has a task with a
            query, a copy of one or an image of its group in the support set.

    Examples:
        >>> from cnaps.evaluation import load_tasks, save_tasks
        >>> from episodes import Episodes, open_dataset
        >>> birds = open_dataset("birds", "test")
        >>> save_tasks(Episodes(birds, 3, 1, 2, length=4), "tasks.json")
        >>> load_tasks("tasks.json", birds, image_size=24)[3].query.shape
        torch.Size([6, 3, 24, 24])
    """
    path = Path(path).expanduser()
    unused = list(datasets) if isinstance(datasets, Sequence) else [datasets]
    used: list[Dataset] = []
    plans: list[Plan] = []
    try:
        for entry in _read(path)["datasets"]:
            dataset = next((each for each in unused if each.name == entry["name"]), None)
            if dataset is None:
                given = ", ".join(repr(each.name) for each in unused) or "nothing else"
                raise ValueError(f"it has tasks of the dataset {entry['name']!r}, and the data holds {given}")
            unused.remove(dataset)
            finder = _Finder(dataset, dict(entry.get("signs", {})))
            if "signs" not in entry and dataset.lazy(0).path is None:
                log.warning(f"{path} has only the images' positions: {dataset.name} must be just as it was")
            plans += [finder.plan(task, len(used)) for task in entry["tasks"]]
            used.append(dataset)
        if not plans or len({(plan.dataset, plan.index) for plan in plans}) < len(plans):
            raise ValueError("it needs at least one task, and a different index for each of a dataset's")
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a task list ({type(error).__name__}: {error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return ListedEpisodes(used, plans, image_size)


class ImageNames:
    """What a dataset's images are called in files: their places below the folder that holds them all."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        folders = {os.path.dirname(dataset.locate(image)) for image in range(len(dataset))}  # noqa: PTH120
        self._depth = len(os.path.commonprefix([PurePath(folder).parts for folder in folders]))

    def __getitem__(self, image: int) -> str:
        return "/".join(PurePath(self.dataset.locate(image)).parts[self._depth :])


def _entries(episodes: Episodes) -> Iterator[dict[str, Any]]:
    check_finite(episodes, "saved")
    plans = [episodes.plan(index) for index in range(len(episodes))]
    for number, dataset in enumerate(episodes.datasets):
        names, own = ImageNames(dataset), [plan for plan in plans if plan.dataset == number]
        tasks = [
            {
                "index": plan.index,
                "classes": [dataset.classes[class_id] for class_id in plan.class_ids],
                "support": [names[image] for image in plan.support_ids],
                "support_labels": plan.support_labels.tolist(),
                "query": [names[image] for image in plan.query_ids],
                "query_labels": plan.query_labels.tolist(),
            }
            for plan in own
        ]
        used = {int(image) for plan in own for image in (*plan.support_ids, *plan.query_ids)}
        signs = {names[image]: image_sign(dataset, image) for image in sorted(used)}
        yield {"name": dataset.name, "split": dataset.split, "tasks": tasks, "signs": signs}


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if content["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {content['format_version']}, and this cnaps reads up to "
            f"{FORMAT_VERSION}: upgrade cnaps"
        )
    return content


class _Finder:
    """Looks images up by their class and the end of their path, or else by the sign of their content."""

    def __init__(self, dataset: Dataset, signs: dict[str, str]) -> None:
        self._dataset, self._signs, self._sign = dataset, signs, cache(partial(image_sign, dataset))
        self._title = f"{dataset.name} ({dataset.split})" if dataset.split else dataset.name
        self._class_ids = {name: class_id for class_id, name in enumerate(dataset.classes)}
        self._by_file: dict[int, dict[str, list[int]]] = {}

    def plan(self, task: dict[str, Any], dataset: int) -> Plan:
        index, classes = task["index"], task["classes"]
        if type(index) is not int or index < 0:
            raise ValueError(f"a task's index must be a whole number from 0, not {index!r}")
        if absent := [name for name in classes if name not in self._class_ids]:
            raise ValueError(f"task {index} has the class {absent[0]!r}, and {self._title} doesn't")
        class_ids, every = [self._class_ids[name] for name in classes], set(range(len(classes)))
        if len(set(classes)) < max(len(classes), 2) or set(task["support_labels"]) != every:
            raise ValueError(f"task {index} needs two or more different classes, each with a support image")
        arrays: Any = []
        for side in ("support", "query"):
            names, labels = task[side], task[f"{side}_labels"]
            if not names or len(names) != len(labels) or not set(labels) <= every:
                raise ValueError(f"task {index} needs {side} images, each with a label below {len(classes)}")
            ids = [self._image(class_ids[label], name) for name, label in zip(names, labels, strict=True)]
            arrays += [np.array(ids, np.int64), np.array(labels, np.int64)]
        plan = Plan(dataset, np.array(class_ids, np.int64), *arrays, index=index)  # type: ignore[misc]
        self._check_apart(index, plan.support_ids, plan.query_ids)
        return plan

    def _check_apart(self, index: int, support: np.ndarray, query: np.ndarray) -> None:
        known, asked = linked([(self._dataset, support), (self._dataset, query)])
        for image, code in zip(query, asked, strict=True):
            if image in support or code in known:
                twin = self._dataset.locate(support[np.argmax(known == code)])
                cause = "is" if image in support else f"has a copy, or an image of its group ({twin}),"
                raise ValueError(
                    f"in task {index}, the query {self._dataset.locate(image)} {cause} in the support set"
                )

    def _image(self, class_id: int, name: str) -> int:
        if class_id not in self._by_file:
            by_file = self._by_file[class_id] = {}
            for image in self._dataset.members(class_id):
                by_file.setdefault(PurePath(self._dataset.locate(image)).name, []).append(image)
        wanted = PurePath(name)
        candidates = self._by_file[class_id].get(wanted.name, [])
        places = {PurePath(self._dataset.locate(image)).parts: image for image in candidates}
        fitting = [parts for parts in places if parts[-len(wanted.parts) :] == wanted.parts]
        # Of a/1.png and a/a/1.png, the name a/1.png means the first.
        nearest = [parts for parts in fitting if len(parts) == min(map(len, fitting))]
        if sign := self._signs.get(name):
            for image in chain(map(places.__getitem__, nearest), self._dataset.members(class_id)):
                if self._sign(image) == sign:
                    return image
            raise ValueError(
                f"the image {name!r} is gone from the class {self._dataset.classes[class_id]!r} of "
                f'{self._title}, or has changed. To go by names alone, delete the list\'s "signs"'
            )
        if len(nearest) != 1:
            raise ValueError(
                f"the class {self._dataset.classes[class_id]!r} of {self._title} has "
                f"{'several images' if nearest else 'no image'} called {name!r}"
            )
        return places[nearest[0]]
