"""The official splits in splits/, and readers for the layouts in which benchmarks are handed out.

A reader takes a folder, a split and its official classes. It returns None if the folder has another layout.
"""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from episodes.benchmarks.stores import Bitmaps, EditedFiles, File, OneFile, as_text, read_pickle
from episodes.catalog import ChainStore, Store
from episodes.dataset import Dataset
from episodes.errors import counted, some_of
from episodes.finding import has_image_suffix, listing

ROTATIONS = (0, 90, 180, 270)

_SHORT = {"train": "train", "valid": "val", "test": "test"}
_LONG = _SHORT | {"valid": "validation"}
_HOLDERS = ("", "data", "images", "train", "val", "valid", "validation", "test")
_OMNIGLOT_HOLDERS = ("images_background", "images_evaluation", *_HOLDERS)
_COCO_MARGIN = 0.1  # of a box's width and height, on each side


class Found(NamedTuple):
    """Each class's keys in a store."""

    classes: Mapping[str, range | np.ndarray]
    store: Store


Reader = Callable[[Path, str, list[str]], Found | None]


def class_folders(folder: Path, split: str, classes: list[str]) -> Found | None:
    """The classes' folders, whichever split's folder they lie in."""
    return _files({name: _images(folder, _HOLDERS, name) for name in classes})


def listed_class_folders(folder: Path, split: str, classes: list[str]) -> Found | None:
    """Bertinetto's CIFAR-FS archive, with its own lists."""
    lists = folder / "splits" / "bertinetto" / f"{_SHORT[split]}.txt"
    return class_folders(folder, split, sorted(lists.read_text().split())) if lists.is_file() else None


def vinyals_classes(split: str) -> list[str]:
    return [
        f"{a}/{c}/rot{degrees:03}" for a, c in characters("omniglot_vinyals", split) for degrees in ROTATIONS
    ]


def rotated_characters(folder: Path, split: str, classes: list[str]) -> Found | None:
    drawings = cache(lambda character: _images(folder, _OMNIGLOT_HOLDERS, character))
    parts = {name: name.split("/rot") for name in classes}
    return _files({n: [File(f.path, degrees=int(by)) for f in drawings(of)] for n, (of, by) in parts.items()})


def alphabet_classes(split: str) -> list[str]:
    return list(map("-".join, characters("omniglot", split)))


def inverted_characters(folder: Path, split: str, classes: list[str]) -> Found | None:
    places = {name: "/".join(name.rsplit("-", 1)) for name in classes}
    return _files({name: _images(folder, _OMNIGLOT_HOLDERS, at) for name, at in places.items()}, invert=True)


def cifar_batches(folder: Path, split: str, classes: list[str]) -> Found | None:
    """CIFAR-100's Python version. A class has its images of both of that dataset's splits."""
    if not (folder / "meta").is_file():
        return None
    names = list(map(as_text, read_pickle(folder / "meta")["fine_label_names"]))
    batches = [read_pickle(folder / name) for name in ("train", "test")]
    labels = np.array([names[label] for batch in batches for label in batch["fine_labels"]])
    kept = np.isin(labels, classes)
    pixels = np.concatenate([batch["data"] for batch in batches])[kept].reshape(-1, 3, 32, 32)
    return _labelled(labels[kept], OneFile(folder, pixels.transpose(0, 2, 3, 1)))


def fc100_pickle(folder: Path, split: str, classes: list[str]) -> Found | None:
    if not (file := folder / f"FC100_{_SHORT[split]}.pickle").is_file():
        return None
    content = read_pickle(file)
    return _labelled(map(str, content["labels"]), OneFile(file, content["data"]))


def mini_imagenet_pickle(folder: Path, split: str, classes: list[str]) -> Found | None:
    names = (folder / f"mini-imagenet-cache-{words[split]}.pkl" for words in (_LONG, _SHORT))
    if not (file := next(filter(Path.is_file, names), None)):
        return None
    content = read_pickle(file)
    rows = {as_text(name): np.array(each) for name, each in sorted(content["class_dict"].items())}
    return Found(rows, OneFile(file, content["image_data"]))


def mini_imagenet_lists(folder: Path, split: str, classes: list[str]) -> Found | None:
    """Ravi and Larochelle's CSV files of names and labels, beside a folder of all images."""
    if not ((file := folder / f"{_SHORT[split]}.csv").is_file() and (folder / "images").is_dir()):
        return None
    _, *rows = filter(None, csv.reader(file.read_text().splitlines()))
    return _listed((row[1], File(folder / "images" / row[0])) for row in rows)


def tiered_imagenet_pickles(folder: Path, split: str, classes: list[str]) -> Found | None:
    starts = (f"{prefix}{_SHORT[split]}" for prefix in ("", "tiered-imagenet-"))
    if not (start := next((each for each in starts if (folder / f"{each}_labels.pkl").is_file()), None)):
        return None
    labels, file = read_pickle(folder / f"{start}_labels.pkl"), folder / f"{start}_images_png.pkl"
    words = list(map(as_text, labels.get("label_specific_str", ())))
    uses = Counter(words)
    names = {n: word if uses[word] == 1 else f"{word} ({n})" for n, word in enumerate(words)}
    return _labelled(
        (names.get(n, str(n)) for n in labels["label_specific"]), OneFile(file, read_pickle(file))
    )


def imagenet_folders(folder: Path, split: str, classes: list[str]) -> Found | None:
    """Without the images that Meta-Dataset leaves out, as they are also in CUB or Caltech."""
    left_out = set(facts("ilsvrc_2012")["left_out"])
    images = {name: _images(folder, ("train", ""), name) for name in classes}
    return _files({n: [f for f in each if Path(f.path).stem not in left_out] for n, each in images.items()})


def aircraft_boxes(folder: Path, split: str, classes: list[str]) -> Found | None:
    if not (folder / "data" / "images_box.txt").is_file():
        return None

    def table(name: str) -> dict[str, str]:
        lines = (folder / "data" / f"images_{name}.txt").read_text().splitlines()
        return dict(line.strip().split(" ", 1) for line in lines if line.strip())

    boxes, variants = table("box"), table("variant_trainval") | table("variant_test")
    files = {
        n: File(folder / "data" / "images" / f"{n}.jpg", list(map(int, boxes[n].split()))) for n in variants
    }
    return _listed(((variants[name], files[name]) for name in sorted(variants)), classes)


def quickdraw_bitmaps(folder: Path, split: str, classes: list[str]) -> Found | None:
    paths = {name: path for name in classes if (path := folder / f"{name}.npy").is_file()}
    if not paths:
        return None
    sizes = [len(np.load(path, mmap_mode="r")) for path in paths.values()]
    store = ChainStore(list(map(Bitmaps, paths.values())), sizes)
    return Found(dict(zip(paths, map(range, store.starts, store.starts[1:]), strict=True)), store)


def fungi_annotations(folder: Path, split: str, classes: list[str]) -> Found | None:
    files = [folder / "train.json", folder / "val.json"]
    if not all(map(Path.is_file, files)):
        return None
    names, rows = _by_number(classes), []
    for content in (json.loads(file.read_bytes()) for file in files):
        paths = {image["id"]: folder / image["file_name"] for image in content["images"]}
        rows += [
            (names.get(a["category_id"], ""), File(paths[a["image_id"]])) for a in content["annotations"]
        ]
    return _listed(rows, classes)


def flower_labels(folder: Path, split: str, classes: list[str]) -> Found | None:
    if not (folder / "imagelabels.mat").is_file():
        return None
    from scipy.io import loadmat  # slow to import

    names, labels = _by_number(classes), loadmat(folder / "imagelabels.mat")["labels"].ravel().tolist()
    paths = (folder / "jpg" / f"image_{number + 1:05}.jpg" for number in range(len(labels)))
    return _listed(((names.get(n, ""), File(path)) for n, path in zip(labels, paths, strict=True)), classes)


def traffic_sign_folders(folder: Path, split: str, classes: list[str]) -> Found | None:
    holders = ("Final_Training/Images", "Training")
    return _files({name: _images(folder, holders, f"{n:05}") for n, name in _by_number(classes).items()})


def coco_boxes(folder: Path, split: str, classes: list[str]) -> Found | None:
    """Every object of the 2017 training set, cut out with a margin."""
    places = (folder / holder / "instances_train2017.json" for holder in ("", "annotations"))
    if not (file := next(filter(Path.is_file, places), None)):
        return None
    content, images = json.loads(file.read_bytes()), folder / "train2017"
    names = {category["id"]: category["name"] for category in content["categories"]}

    def cut_out(annotation: dict) -> File:
        x, y, width, height = annotation["bbox"]
        wide, tall = _COCO_MARGIN * width, _COCO_MARGIN * height
        # The box is in continuous coordinates, where a pixel's centre lies at one half.
        edges = [round(edge - 0.5) for edge in (x - wide, y - tall, x + width + wide, y + height + tall)]
        return File(f"{images}/{annotation['image_id']:012}.jpg", (*edges[:2], edges[2] + 1, edges[3] + 1))

    return _listed(((names[each["category_id"]], cut_out(each)) for each in content["annotations"]), classes)


def _by_number(classes: list[str]) -> dict[int, str]:
    """Names such as "012.colt's foot" by their number."""
    return {int(name.partition(".")[0]): name for name in classes}


def _images(folder: Path, holders: Sequence[str], name: str) -> list[File]:
    """The images of these folders' subfolders that have this name, but for copies of a file."""
    places = filter(Path.is_dir, (folder / holder / name for holder in holders))
    found: dict[tuple[str, int], File] = {}
    for entry in (entry for place in places for entry in listing(place) if has_image_suffix(entry.name)):
        found.setdefault((entry.name, entry.stat().st_size), File(entry.path))
    return list(found.values())


def _listed(rows: Iterable[tuple[str, File]], classes: Collection[str] | None = None) -> Found | None:
    """The rows of these classes whose files are there, so that missing ones show in the count."""
    exists, wanted = cache(lambda path: Path(path).is_file()), None if classes is None else set(classes)
    by_class = defaultdict(list)
    for name, file in rows:
        if (wanted is None or name in wanted) and exists(file.path):
            by_class[name].append(file)
    return _files(dict(sorted(by_class.items())))


def _files(by_class: Mapping[str, list[File]], invert: bool = False) -> Found | None:
    keys: dict[str, range] = {}
    files: list[File] = []
    for name, own in by_class.items():
        if own:
            keys[name] = range(len(files), len(files) + len(own))
            files += own
    return Found(keys, EditedFiles(files, invert)) if files else None


def _labelled(labels: Iterable[str], store: Store) -> Found | None:
    names, codes = np.unique(list(labels), return_inverse=True)
    classes = {name: np.flatnonzero(codes == code) for code, name in enumerate(names.tolist())}
    return Found(classes, store) if classes else None


@cache
def facts(name: str) -> dict[str, Any]:
    """Each split's classes under its name, and their numbers of "images"."""
    return json.loads(files(__package__).joinpath("splits", f"{name}.json").read_bytes())


def characters(name: str, split: str) -> list[tuple[str, str]]:
    """The alphabet and the folder of each of a split's Omniglot characters."""
    ranges = facts(name)[split].items()
    return [
        (alphabet, f"character{n:02}") for alphabet, (first, last) in ranges for n in range(first, last + 1)
    ]


def synsets_above(split: str) -> dict[str, set[str]]:
    """For each ImageNet class, the inner nodes above it in the split's part of WordNet."""
    children = facts("ilsvrc_2012")["children"][split]
    above = defaultdict(set)
    for ancestor in children:
        waiting = [ancestor]
        while waiting:
            below = children.get(waiting.pop(), "").split()
            waiting += below
            for node in below:
                above[node].add(ancestor)
    return above


def difference(dataset: Dataset, classes: list[str], images: int) -> str | None:
    """A sentence on how this copy differs from the official classes and number of images."""
    found = []
    if (len(dataset.classes), len(dataset)) != (len(classes), images):
        has = f"{counted(len(dataset.classes), 'class', 'classes')} and {counted(len(dataset), 'image')}"
        found.append(f"it has {has}, and the published one has {len(classes):,} and {images:,}")
    ours, official = set(dataset.classes), set(classes)
    if ours & official:  # some archives number their classes, or give them other names
        for verb, names in (("lacks", official - ours), ("adds", ours - official)):
            found += [f"it {verb} {some_of(sorted(names), 3)}"] * bool(names)
    if not found:
        return None
    return (
        f"This copy of {dataset.name} ({dataset.split}) differs from the published one, so its figures are "
        f"not comparable: {'; '.join(found)}."
    )
