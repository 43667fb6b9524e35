"""What the usual names of folders and files say about their content."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

from episodes.errors import DataError, some_of
from episodes.hints import Hints

# In a label file or as a folder's name, the label of an image that is of none of the classes.
UNKNOWN = "_unknown"
SPLITS = ("train", "valid", "test")
PLAIN_SPLITS = {name: name for name in SPLITS}
PLAIN_SPLITS |= {"training": "train", "val": "valid", "validation": "valid", "testing": "test"}
# These have other meanings too, so it takes a second split beside them.
_WEAK_SPLITS = {
    **dict.fromkeys(("base", "background", "trainval"), "train"),
    **dict.fromkeys(("dev", "validate"), "valid"),
    **dict.fromkeys(("novel", "eval", "evaluation", "holdout"), "test"),
}
_IMAGES = {"image", "images", "img", "imgs", "photo", "photos", "picture", "pictures", "pics", "media"}
_IMAGES |= {"data", "dataset", "files", "jpg", "jpeg", "jpegimages", "png", "upload", "uploads"}
_TRUTH = {"labels", "annotations", "truth", "groundtruth", "gt"}
_LABELS = _TRUTH | {"label", "annotation", "metadata", "classes", "ground"}
_LISTS = _LABELS | {"meta", "split", "splits", "list", "lists", "filelists", "csv"}
_FILLERS = _IMAGES | _LISTS | {"set", "sets", "all", "part", "v", "raw", "final", "dir", "folder"}
_MASKS = _TRUTH | {"mask", "masks", "segmentation", "segmentations", "trimaps"}


JOINED = " | "
"""What stands between an image's labels, where it has several."""


def composed(name: str) -> str:
    """One spelling for accented letters, which macOS stores in two parts and Windows in one."""
    return unicodedata.normalize("NFC", name)


def as_seen(text: str) -> str:
    """One spelling for texts that look alike, so that a no-break space can't split a class or a group."""
    return " ".join(composed(text).split())


def check_distinct(labels: Iterable[object], hints: Hints, where: object = "") -> None:
    """Raise `DataError` for labels that may be one class typed in two ways, as "CLOUDY" and "cloudy"."""
    if hints.distinct_labels or hints.task == "regression":
        return
    if hints.task == "multi-label":
        labels = [name for label in labels for name in str(label).split(JOINED)]
    alike = defaultdict(list)
    for label in dict.fromkeys(map(str, labels)):
        alike[_bare(label)].append(repr(label))
    if clashes := [" and ".join(spellings) for spellings in alike.values() if len(spellings) > 1]:
        raise DataError(
            f"{where and f'{where}: '}these labels differ only in letter case, spacing or punctuation: "
            f"{some_of(clashes)}. Spell each class in one way. If they are different classes, add "
            "--distinct_labels, or in Python give open_dataset(source, distinct_labels=True)"
        )


def _bare(label: str) -> str:
    """A label without its case and separators. The signs of "-1" and "B-" stay, and the gap in "1.5"."""
    text = "".join(
        each for each in unicodedata.normalize("NFKC", label) if unicodedata.category(each) != "Cf"
    )
    text = re.sub(r"[.,]0*$", "", text.casefold().strip())
    parts = re.split(r"(?<=[^\W_])[\s_.,\u2010-\u2015-]+(?=[^\W_])", text)
    return (
        "".join(part + " " * (part[-1:] + after[:1]).isdecimal() for part, after in pairwise([*parts, "."]))
        or label
    )


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The words of "trainLabels_2017" are "train" and "labels"."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def split_word(name: str) -> tuple[str, frozenset[str]] | None:
    """The one word of a name that stands for a split, and the other words that aren't mere filling."""
    parts = " ".join(words(name)).replace("train val", "trainval").split()
    found = []
    for word in parts:
        stem = word.removesuffix("set").removeprefix("meta")
        if stem in PLAIN_SPLITS or stem in _WEAK_SPLITS:
            found.append((stem, frozenset(parts) - {word} - _FILLERS))
    return found[0] if len(found) == 1 and not found[0][1] & _MASKS else None


@lru_cache(4096)
def split_named(name: str, weak: bool = False) -> str | None:
    """The split that a name such as "val" or "Training_set" stands for. `weak` allows "novel" too."""
    word, others = split_word(name) or ("", None)
    return None if others else PLAIN_SPLITS.get(word) or (_WEAK_SPLITS.get(word) if weak else None)


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that has one, judged together: "cars_train" is a split beside "cars_test"."""
    families: dict[frozenset[str], dict[str, str]] = defaultdict(dict)
    for name in names:
        if found := split_word(name):
            families[found[1]][name] = found[0]
    chosen: dict[str, str] = {}
    for others in sorted(families, key=len):
        family = families[others]
        splits = {name: PLAIN_SPLITS[word] for name, word in family.items() if word in PLAIN_SPLITS}
        taken = set(splits.values())
        for name, word in family.items():
            split = "valid" if word.startswith("eval") and "test" in taken else _WEAK_SPLITS.get(word)
            if split and split not in taken:
                splits[name] = split
        if len(set(splits.values())) < 2:
            splits = {name: split for name, split in splits.items() if split_named(name)}
        chosen |= {name: split for name, split in splits.items() if split not in chosen.values()}
    return chosen


def is_generic(name: str) -> bool:
    """Whether a folder's name, such as "images" or "img_part_2", says only that there are images in it."""
    parts = set(words(name))
    return bool(parts & _IMAGES) and parts <= _FILLERS - _LABELS


def is_no_class(name: str) -> bool:
    """Whether a folder's name, such as "train" or "skin_images", is one that a label file goes with."""
    return bool(
        set(words(name)) & _IMAGES
        or split_word(name)
        or is_masks(name)
        or is_unlabelled(name)
        or is_lists(name)
    )


@lru_cache(4096)
def is_masks(name: str) -> bool:
    parts = set(words(name))
    return parts == {"seg"} or (bool(parts & _MASKS) and parts <= _MASKS | _FILLERS | PLAIN_SPLITS.keys())


def is_unlabelled(name: str) -> bool:
    return set(words(name)) - _FILLERS in ({"unlabeled"}, {"unlabelled"})


def is_notes(name: str) -> bool:
    """Whether a file's name, such as "README", says that it holds no labels, or only stand-ins for them."""
    return bool({"submission", "readme", "license", "licence"} & set(words(name)))


def is_lists(name: str) -> bool:
    """Whether a name is one that label files, and folders of them, usually have."""
    parts = set(words(name))
    return bool(parts & _LISTS) and parts <= _FILLERS
