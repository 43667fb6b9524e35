"""What torch's datasets and loaders hold, found without decoding their images where that is possible."""

import os
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, sampler

from episodes.classes import plain_label
from episodes.dataset import Dataset
from episodes.errors import DataError


def behind_loader(source: Any) -> Any:
    """A `DataLoader`'s dataset, or the part that its sampler gives. A random order or draw is left out."""
    if not isinstance(source, DataLoader):
        return source
    batches = source.batch_sampler
    is_plain = batches is None or type(batches) is sampler.BatchSampler
    chooser = getattr(batches, "sampler", source.sampler) if is_plain else None
    whole = sampler.SequentialSampler | sampler.RandomSampler | sampler.WeightedRandomSampler
    if isinstance(source.dataset, IterableDataset) or isinstance(chooser, whole):
        return source.dataset
    if isinstance(chooser, sampler.SubsetRandomSampler):
        chooser = chooser.indices
    indices = chain.from_iterable(batches or ()) if chooser is None else chooser
    return Subset(source.dataset, list(dict.fromkeys(map(int, indices))))


def origins(dataset: Any) -> list[tuple[Any, int]]:
    """For each item, the dataset behind any `Subset` and `ConcatDataset`, and the item's index there."""
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__:
        whole = origins(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    if getter is ConcatDataset.__getitem__:
        return [origin for part in dataset.datasets for origin in origins(part)]
    return [(dataset, index) for index in range(len(dataset))]


def labels_and_groups(dataset: Any) -> tuple[list[Any], list[str]]:
    """Each item's label, and its group or "". Only an opened dataset declares groups."""
    items, labels, groups = origins(dataset), [], []
    parts = {id(part): part for part, _ in items}
    lists = {key: (listed_labels(part), class_names(part), _groups(part)) for key, part in parts.items()}
    known: dict[Any, str] = {}
    for part, index in items:
        listed, names, declared = lists[id(part)]
        item = (None, listed[index]) if listed and len(listed) == len(part) else part[index]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DataError(
                f"a dataset's items must be (image, label) pairs or dictionaries, not {type(item).__name__}; "
                "images without labels need them given too"
            )
        labels.append(item[1])
        groups.append(declared.get(part.key(index), "") if declared else "")
        # Each part numbers its own classes from 0, so one that lacks a class shifts all later ones.
        is_named = len(parts) > 1 and names is not None and (n := plain_label(item[1])) in range(len(names))
        if is_named and known.setdefault(n, name := str(names[n])) != name:
            raise DataError(
                f"the label {n} is {known[n]!r} in one part of this ConcatDataset and {name!r} in another: "
                "number the classes alike with a target_transform, or give (images, labels)"
            )
    return labels, groups


def _groups(dataset: Any) -> dict[int, str]:
    return dataset.catalog.groups_by_key() if isinstance(dataset, Dataset) else {}


def listed_labels(dataset: Any) -> list[Any] | None:
    """Labels from where torchvision keeps them, which saves decoding every image."""
    if isinstance(dataset, Dataset):
        return [dataset.label(index) for index in range(len(dataset))]
    getter = type(dataset).__getitem__
    # Another class may mean something else by these names, or change its labels on the way out.
    is_torchvision = getattr(getter, "__module__", "").startswith("torchvision.")
    if not is_torchvision or getattr(dataset, "target_transform", None):
        return None
    used = getter.__code__.co_names  # ImageFolder has `targets` too, but its items come from `samples`
    if "samples" in used:
        return [sample[1] for sample in dataset.samples]
    for attribute in ("targets", "labels", "_labels"):
        if attribute in used and np.ndim(labels := getattr(dataset, attribute, 0)) == 1:
            return list(labels)  # type: ignore[arg-type]
    return None


def class_names(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names: Any = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    is_image_folder = names is not None and hasattr(dataset, "imgs")
    if is_image_folder and list(names) == list(getattr(dataset, "class_to_idx", ())):
        # An ImageFolder's names are stale if a label is no longer used in the folder of that name.
        folders = defaultdict(set)
        for path, label in dataset.samples:
            folders[label].update(os.path.dirname(path).split(os.sep))  # noqa: PTH120, PTH206
        if not all(label in range(len(names)) and names[label] in folders[label] for label in folders):
            return None
    return names
