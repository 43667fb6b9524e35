"""Records of what datasets and episodes are made from. They are plain JSON, and survive a move or a copy."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from PIL import Image

from episodes.dataset import Dataset
from episodes.errors import DataError, counted, some_of
from episodes.sampling.sequence import Episodes

Record = dict[str, Any]

_LISTED = 10_000  # images of a class whose names and sizes count
_SAMPLED = 20_000  # images of a dataset whose content counts, or a tenth of that if it takes decoding
_SAMPLE = 8
_SAME_LOOK = 6  # the mean distance, in levels of 255, that resizing and encoding may put between thumbnails


def image_sign(dataset: Dataset, index: int) -> str:
    """A short sign of one image's content, whatever its name and position."""
    return _hashed(dataset.catalog.store.sign(dataset.key(index)))


def dataset_identity(dataset: Dataset) -> Record:
    """`classes` maps each name, in order, to its number of images and a sign of them and their groups.

    `samples` has signs of a few of its images, which show whether a changed class is still mostly the same.
    """
    store, entries = dataset.catalog.store, dataset.catalog.entries
    some = max(1, _SAMPLED // (10 if store.decodes else 1) // len(entries))

    def contents() -> list[list[Any]]:
        return [[store.sign(int(key)) for key in entry.keys[:some]] for entry in entries]

    with torch.random.fork_rng([]):
        signs = contents()
        if store.decodes and signs != contents():  # a random transform leaves nothing to recognise
            signs = [[]] * len(entries)
    classes, samples = {}, {}
    for entry, sign in zip(entries, signs, strict=True):
        listed = [store.listed(int(key)) for key in entry.keys[:_LISTED]]
        # Codes shift when another class gains an image, so only their pattern counts.
        groups = range(len(listed)) if entry.groups is None else entry.groups[:_LISTED].tolist()
        first: dict[int, int] = {}
        pattern = [first.setdefault(code, len(first)) for code in groups]
        classes[entry.name] = [
            len(entry.keys),
            _hashed([_hashed(sign) if sign else "", listed, pattern, entry.ancestors]),
        ]
        samples[entry.name] = [_hashed(each)[:8] for each in sign[:_SAMPLE]]
    value_range = dataset.lazy(0).hints.value_range
    return {
        "name": dataset.name,
        "value_range": value_range and np.array(value_range).tolist(),
        **({"channels": list(chosen)} if (chosen := dataset.lazy(0).hints.channels) else {}),
        "classes": classes,
        "samples": samples,
    }


def episodes_identity(episodes: Episodes) -> Record:
    """The datasets' identities, and each setting that changes pixels or tasks. The length is left out."""
    transform = episodes.transform
    if hasattr(episodes, "_samplers"):
        settings = asdict(episodes._samplers[0]._shape)  # noqa: SLF001
        settings |= {"seed": episodes._seed, "epoch": episodes._epoch}  # noqa: SLF001
        settings |= {"weights": episodes._shares.tolist()}  # noqa: SLF001
    else:  # a subclass that lists its plans
        plans = map(episodes.plan, range(len(episodes)))
        settings = {
            "tasks": _hashed([(p.dataset, p.support_ids.tolist(), p.query_ids.tolist()) for p in plans])
        }
    settings |= {
        "image_size": episodes.image_size,
        "resize": episodes.resize,
        "augment": transform and re.sub(r" at 0x\w+|\s*\n\s*", "", repr(transform)),
    }
    return json.loads(json.dumps(settings)) | {"datasets": list(map(dataset_identity, episodes.datasets))}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In words, how two identities differ. An entry that only one has, and a dataset's name, don't count."""
    found = []
    for key in [
        key for key in now if key in before and key not in ("name", "samples") and before[key] != now[key]
    ]:
        if key == "classes":
            found += [f"{now['name']} {change}" for change in _class_changes(before[key], now[key])]
        elif key == "datasets":
            for old, new in zip_longest(before[key], now[key]):
                if old and new:
                    found += differences(old, new)
                else:
                    found.append(f"the dataset {(old or new)['name']} is {'gone' if old else 'new'}")
        else:
            found.append(f"{key} was {before[key]} and is now {now[key]}")
    if list(before.get("classes", ())) != list(now.get("classes", ())) and not found:
        found.append(f"{now['name']} has its classes in another order")
    return found


def _class_changes(before: Record, now: Record) -> list[str]:
    changes = {
        "lacks": [name for name in before if name not in now],
        "has gained": [name for name in now if name not in before],
        "has other images in": [name for name in now if before.get(name, now[name]) != now[name]],
    }
    return [
        f"{change} {counted(len(names), 'class', 'classes')} ({some_of(names)})"
        for change, names in changes.items()
        if names
    ]


def class_marks(dataset: Dataset) -> Record:
    """What `marked_classes` knows the classes by, even after the data was renamed or packed."""
    with torch.random.fork_rng([]):
        marks = {name: _mark(dataset, class_id) for class_id, name in enumerate(dataset.classes)}
    return {"name": dataset.name, "classes": marks}


def marked_classes(dataset: Dataset, marks: Iterable[Record]) -> list[str]:
    """The dataset's classes that are among `marks`. One or two images of each class are read.

    A class counts if it has a marked class's name, and either its dataset's name or a first or last image
    that looks the same. Under any name, it counts if one of those images is exactly the same.
    """
    marks = list(marks)
    exact = {sign for each in marks for mark in each["classes"].values() for sign, _ in mark}

    def is_marked(class_id: int, name: str) -> bool:
        namesakes = [each for each in marks if name in each["classes"]]
        if any(each["name"] == dataset.name for each in namesakes):
            return True
        looks = [look for each in namesakes for _, look in each["classes"][name]]
        return any(
            sign in exact or any(_distance(look, other) < _SAME_LOOK for other in looks)
            for sign, look in _mark(dataset, class_id)
        )

    return [name for class_id, name in enumerate(dataset.classes) if marks and is_marked(class_id, name)]


def _mark(dataset: Dataset, class_id: int) -> list[list[str]]:
    """A hash and a thumbnail of the first and the last image. A vast class gives an earlier one."""
    members, mark = dataset.members(class_id)[:_LISTED], []
    for index in (members[0], members[-1]):
        try:
            image = dataset[index][0]
        except DataError:  # whoever draws the image reports that
            continue
        if not image.getcolors(1):  # a blank image is nobody's copy
            look = image.resize((4, 4), Image.Resampling.BICUBIC).tobytes().hex()
            mark.append([hashlib.sha256(image.tobytes()).hexdigest()[:16], look])
    return mark


def _distance(first: str, second: str) -> float:
    return float(np.abs(np.subtract(list(bytes.fromhex(first)), list(bytes.fromhex(second)))).mean())


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
