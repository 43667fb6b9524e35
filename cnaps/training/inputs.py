"""What a run is made from: the record that a resume compares with, and the classes that its model saw."""

import re
import zlib
from collections.abc import Collection, Sequence
from typing import Any

from cnaps.features.cache import digest
from cnaps.model import CNAPs
from cnaps.storage.container import Tensors
from cnaps.training.stream import Preparation
from episodes import Episodes
from episodes.identity import Record, class_marks, differences, episodes_identity
from episodes.tasks import each_episode

_LISTED_TASKS = 100  # of a list, which may be long


def made_from(model: CNAPs, trained: Tensors, train: object, valid: object) -> Record:
    """`trained` are the weights that a checkpoint holds. A stream of tasks can't be known in advance."""
    frozen = 0
    for name, value in model.backbone.state_dict().items():
        if f"backbone.{name}" not in trained:
            frozen = zlib.crc32(value.float().cpu().contiguous().numpy().data, frozen)
    plain = Preparation((model.image_size,), model.preprocessing, 0, 0)

    def identity(tasks: object) -> Record:
        if isinstance(tasks, Episodes):
            return episodes_identity(tasks)
        if not isinstance(tasks, list | tuple):
            return {}
        each = (plain(task, 0) for task in each_episode(tasks[:_LISTED_TASKS]))
        signs = [digest(t.support, t.support_labels, t.query, t.query_labels) for t in each]
        return {"the tasks' digest": digest(*signs)[:16]}

    count = len(valid) if isinstance(valid, Episodes | Sequence) else 0
    return {
        "backbone": {"the checksum of its weights": frozen},
        "training": identity(train),
        "validation": identity(valid) | {"the number of tasks": count},
    }


def changes(before: Record, now: Record) -> list[str]:
    return [f"{role}: {change}" for role in before for change in differences(before[role], now[role])]


def is_repair(before: Record, now: Record) -> bool:
    """Whether images were at most taken away or replaced, as after a run stopped at an unreadable one."""

    def without_images(record: Record) -> Record:
        return {
            role: each | {"datasets": [data | {"classes": {}} for data in each.get("datasets", ())]}
            for role, each in record.items()
        }

    return not changes(without_images(before), without_images(now)) and all(
        images <= old["classes"].get(name, [0])[0]
        for role in before
        for old, new in zip(before[role].get("datasets", ()), now[role].get("datasets", ()), strict=True)
        for name, (images, _) in new["classes"].items()
    )


def blames_an_image(error: Exception, *episodes: object) -> bool:
    """Such an error begins with the image's file, or with its position in an object."""
    datasets = [dataset for each in episodes if isinstance(each, Episodes) for dataset in each.datasets]
    files = (file for dataset in datasets for file in dataset.catalog.store.files())
    return any(map(str(error).startswith, files)) or bool(re.match(r"[^:]*\[\d+\]: ", str(error)))


def marks_of(tasks: object, split_seed: int | None) -> list[Record]:
    """The classes of an `Episodes` or of a list of episodes."""
    if isinstance(tasks, Episodes):
        return [
            class_marks(each)
            | {"split": each.split, "split_seed": split_seed if each.split_is_seeded else None}
            for each in tasks.datasets
        ]
    listed = tasks if isinstance(tasks, list) else ()
    return with_names([], [(task.dataset, name) for task in listed for name in task.classes])


def with_names(marks: Sequence[Record], seen: Collection[tuple[str, str]]) -> list[Record]:
    """Add (dataset, class) pairs, which is all that is known of tasks that come without their dataset."""
    kept = [mark for mark in marks if "split" in mark]
    known = {(mark["name"], name) for mark in marks if "split" not in mark for name in mark["classes"]}
    named: dict[str, dict[str, Any]] = {}
    for dataset, name in sorted(known.union(seen)):
        named.setdefault(dataset, {})[name] = []
    return kept + [{"name": dataset, "classes": classes} for dataset, classes in named.items()]
