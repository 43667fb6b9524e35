"""Sources that Python code hands over: torch and Hugging Face datasets, data frames, and arrays."""

import os
from ast import literal_eval
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, sampler

from episodes.catalog import IN_MEMORY, Catalog, ChainStore, ClassKey, Store
from episodes.classes import plain_label
from episodes.dataset import Dataset
from episodes.errors import DataError, counted, log, some_of
from episodes.hints import Hints
from episodes.images import LazyImage, is_encoded, read_image, rereadable
from episodes.labels.columns import image_column, read_columns
from episodes.labels.locating import Locator
from episodes.labels.table import Table, columns_of
from episodes.naming import split_named, splits_among
from episodes.sources.manifest import catalog_of, list_rows, listed_images


class ItemStore(Store):
    """`field` picks the image from an item that holds more. In a table, the store stands for each image."""

    def __init__(self, name: str, items: Any, hints: Hints, field: int | str | None = None) -> None:
        self._name, self._items, self._hints, self._field = name, items, hints, field

    def image(self, key: int) -> Image.Image:
        return read_image(self.lazy(key))

    def _item(self, key: int) -> Any:
        return self._items[key] if self._field is None else self._items[key][self._field]

    def locate(self, key: int) -> str:
        return f"{self._name}[{key}]"

    def lazy(self, key: int) -> LazyImage:
        return LazyImage(self.locate(key), self._hints, partial(self._item, key))

    def sign(self, key: int) -> object:
        self._digests.pop(key, None)  # the items are the caller's, and may have changed
        return self.digest(key)

    def files(self) -> Iterable[str]:
        opened = {part for part, _ in origins(self._items) if isinstance(part, Dataset)}
        return chain.from_iterable(part.catalog.store.files() for part in opened)


def read_object(source: Any, hints: Hints, as_examples: bool, name: str | None = None) -> Catalog:
    source = behind_loader(source)
    if isinstance(source, Dataset):
        return source.catalog
    if is_arrays(source):
        return _read_arrays(source[0], source[1], hints)
    if is_by_split(source):
        return _read_splits(source, hints, as_examples)
    name = name or type(source).__name__
    if table := _as_table(source, name, hints):
        return _read_table(table, hints, as_examples)
    items = _as_items(source)
    if isinstance(_first_item(items), Mapping):
        return _read_table(_table_of_items(source, items, name, hints), hints, as_examples)
    return _catalog(name, ItemStore(name, items, hints, 0), *labels_and_groups(items), class_names(items))


def images_of(source: Any, hints: Hints) -> list[LazyImage]:
    """The images of a dataset or a data frame, in its own order. It needs no labels."""
    source = behind_loader(source)
    name = type(source).__name__
    if isinstance(source, Dataset):
        return list(map(source.lazy, range(len(source))))
    if table := _as_table(source, name, hints):
        if store := _store_of(table, hints):
            return list(map(store.lazy, range(len(table.numbers))))
        return list(listed_images(table, hints, Locator(Path()), None))
    items = _as_items(source)
    first = _first_item(items)
    field: int | str | None = 0 if isinstance(first, tuple | list) else None
    if isinstance(first, Mapping):
        field = image_column(Table(name, "records", columns_of(name, [first]), [0]), hints)
    return list(map(ItemStore(name, items, hints, field).lazy, range(len(items))))


def is_table(source: Any) -> bool:
    """Whether this is a data frame or a Hugging Face dataset."""
    return hasattr(source, "columns") or hasattr(source, "column_names")


def is_arrays(source: Any) -> bool:
    """Whether this is `(images, labels)`, as opposed to two sources or two items."""
    if not (isinstance(source, tuple) and len(source) == 2):
        return False
    labels = source[1]
    if isinstance(labels, str | bytes | Mapping) or is_table(labels):
        return False
    if hasattr(labels, "__array__"):
        return np.ndim(labels) > 0
    if isinstance(labels, tuple):
        return all(isinstance(label, str | Real) for label in labels) and not _is_one_image(source[0], labels)
    return isinstance(labels, Sequence)


def _is_one_image(first: Any, second: tuple[Any, ...]) -> bool:
    """Two (path, label) pairs look like two paths and two labels, but for the paths' being files."""
    return len(second) == 2 and isinstance(second[0], str) and Path(second[0]).is_file() and len(first) == 2


def is_by_split(source: Any) -> bool:
    """Whether this is a dictionary of splits, as Hugging Face's `DatasetDict` is."""
    return isinstance(source, Mapping) and any(split_named(str(key), weak=True) for key in source)


def _read_arrays(images: Any, labels: Any, hints: Hints) -> Catalog:
    if isinstance(images, str | os.PathLike) or not hasattr(images, "__len__"):
        raise DataError(
            f"the images of (images, labels) must be a list or an array, not {type(images).__name__}"
        )
    if len(images) != len(labels):
        raise DataError(f"there are {len(images)} images but {len(labels)} labels")
    if hasattr(images, "iloc"):  # pandas looks [] up in its index, while labels go by position
        images = images.to_numpy() if hasattr(images, "columns") else list(images)
    if isinstance(images, list | tuple):
        images = list(map(rereadable, images))
    return _catalog("arrays", ItemStore("arrays", images, hints), list(_from_one_hot(list(labels))), [], None)


def _read_splits(source: Mapping[Any, Any], hints: Hints, as_examples: bool) -> Catalog:
    name, splits = type(source).__name__, splits_among(map(str, source))
    if others := [str(key) for key in source if str(key) not in splits]:
        log.warning(f"{name}: left out {some_of(others)}, as only train, valid and test splits are read")
    parts = [
        (splits[str(key)], read_object(part, hints, True, f"{name}[{key!r}]"))
        for key, part in source.items()
        if str(key) in splits
    ]
    sizes = [1 + max(part.all_keys(), default=0) for _, part in parts]
    store = ChainStore([part.store for _, part in parts], sizes)
    members: dict[ClassKey, list[int]] = defaultdict(list)
    groups = [""] * sum(sizes)
    for (split, part), start in zip(parts, store.starts, strict=False):
        for entry in part.entries:
            members[entry.name, split, ()] += [start + key for key in entry.keys]
        for key, group in part.groups_by_key().items():
            groups[start + key] = group
    if not members and not as_examples:
        raise DataError(f"{name} has no labelled images")
    numbered = all(part.numbered for _, part in parts if part.entries)
    return replace(Catalog.of(name, members, store, groups, IN_MEMORY), numbered=numbered)


def _as_table(source: Any, name: str, hints: Hints) -> Table | None:
    """A data frame, a Hugging Face dataset or a dictionary of columns, by position. No image is decoded."""
    columns: list[Sequence[Any]]
    if hasattr(source, "column_names") and hasattr(source, "__len__") and hasattr(source, "features"):
        plain, names = source.with_format(None), list(source.column_names)
        is_transformed = getattr(source, "format", {}).get("type") == "custom"
        columns = [
            [ItemStore(name, source if is_transformed else plain.select_columns(key), hints, key)]
            * len(plain)
            if type(plain.features[key]).__name__ == "Image"
            else _with_names(list(plain[key]), plain.features[key])
            for key in names
        ]
    elif hasattr(source, "to_pydict"):  # Arrow's
        return _as_table(source.to_pydict(), name, hints)
    elif isinstance(source, Mapping) or hasattr(source, "columns"):
        names = list(source if isinstance(source, Mapping) else source.columns)
        if len(set(names)) < len(names):
            raise DataError(f"{name} has two columns of one name")
        if not all(hasattr(source[key], "__len__") and not isinstance(source[key], str) for key in names):
            raise DataError(f"a {name} of images holds columns or splits, each a list or a dataset")
        columns = [list(source[key]) for key in names]
    else:
        return None
    if len({len(column) for column in columns}) != 1 or not columns[0]:
        raise DataError(f"{name} needs columns of one length, with at least one row")
    return Table(
        name,
        "a table in memory",
        dict(zip(map(str, names), map(_from_one_hot, columns), strict=True)),
        range(len(columns[0])),
        "row",
    )


def _from_one_hot(cells: Sequence[Any]) -> Sequence[Any]:
    """Rows such as [0, 1, 0] as the place of their 1. Any other column stays as it is."""
    if not all(
        isinstance(cell, list | tuple | np.ndarray) and len(cell) == len(cells[0]) > 1 for cell in cells
    ):
        return cells
    is_one_hot = (
        all(np.ndim(cell[0]) == 0 for cell in cells) and np.isin(rows := np.array(cells), (0, 1)).all()
    )
    return rows.argmax(1).tolist() if is_one_hot and (rows.sum(1) == 1).all() else cells


def _with_names(cells: Sequence[Any], feature: Any) -> Sequence[Any]:
    """Hugging Face keeps a class as its position among the names, and no label as -1."""
    names = getattr(feature, "names", None)
    return [names[cell] if cell is not None and cell >= 0 else None for cell in cells] if names else cells


def _table_of_items(source: Any, items: Any, name: str, hints: Hints) -> Table:
    """Items that are dictionaries. Only small values are kept, so that decoded images don't pile up."""
    features = getattr(source, "features", None) or {}

    def small(key: str, value: Any) -> Any:
        if isinstance(value, Image.Image | Mapping) or is_encoded(value) or getattr(value, "ndim", 0) > 1:
            return ItemStore(name, items, hints, key)
        return value.tolist() if hasattr(value, "tolist") else value

    records = [{key: small(key, value) for key, value in items[index].items()} for index in range(len(items))]
    columns = {key: _with_names(cells, features.get(key)) for key, cells in columns_of(name, records).items()}
    return Table(name, "dictionaries in memory", columns, range(len(records)), "item")


def _store_of(table: Table, hints: Hints) -> ItemStore | None:
    """The store of a table's images, unless they are paths."""
    cells = table.columns[image_column(table, hints)]
    if all(isinstance(cell, str | os.PathLike | Real | None) for cell in cells):
        return None
    return (
        cells[0]
        if isinstance(cells[0], ItemStore)
        else ItemStore(table.where, list(map(rereadable, cells)), hints)
    )


def _read_table(table: Table, hints: Hints, as_examples: bool) -> Catalog:
    if not (store := _store_of(table, hints)):
        listing = list_rows(table, hints, Locator(Path.cwd()), None)
        return catalog_of(table.where, [listing], hints, as_examples)
    columns = read_columns(table, hints)
    members: dict[ClassKey, list[int]] = defaultdict(list)
    keys = [key for key, label in enumerate(columns.labels) if label]
    for key in sorted(keys, key=lambda key: (literal_eval if columns.numbered else str)(columns.labels[key])):
        members[columns.labels[key], columns.splits[key], ()].append(key)
    if not members and not as_examples:
        raise DataError(f"{table.where} has no labelled images")
    if empty := columns.labels.count(""):
        log.warning(f"{table.where}: left out {counted(empty, 'row')} whose label is empty")
    catalog = Catalog.of(table.where, members, store, columns.groups, f"{table.kind}, {columns.note}")
    return replace(catalog, numbered=columns.numbered)


def _as_items(source: Any) -> Any:
    """Something with random access by position, which episodes need."""
    if not isinstance(source, set | frozenset) and not is_encoded(source):
        is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if is_indexed and not isinstance(source, IterableDataset) and not hasattr(source, "iloc"):
            return source
        if isinstance(source, Iterable):
            return list(source)
    raise DataError(
        f"a source is a path, a dataset, a data frame or (images, labels), not {type(source).__name__}"
    )


def _first_item(dataset: Any) -> Any:
    """Or (), where the items are known to be (image, label): the first image may be the corrupt one."""
    return dataset[0] if len(dataset) and listed_labels(origins(dataset)[0][0]) is None else ()


def _catalog(name: str, store: ItemStore, labels: list[Any], groups: list[str], names: Any) -> Catalog:
    members = defaultdict(list)
    for key, label in enumerate(labels):
        members[plain_label(label, f"{store.locate(key)}: ")].append(key)
    if not members:
        raise DataError(f"{name} has no images")
    if len({isinstance(label, str) for label in members}) > 1:
        raise DataError(f"{name}: labels must be all integers or all strings")
    named = names is not None and len(set(names)) == len(names) and members.keys() <= set(range(len(names)))
    classes = {(str(names[n] if named else n), None, ()): members[n] for n in sorted(members)}
    numbered = not named and isinstance(next(iter(members)), int)
    return replace(Catalog.of(name, classes, store, groups, IN_MEMORY), numbered=numbered)  # type: ignore[arg-type]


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
