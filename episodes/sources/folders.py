"""Class folders, with or without split folders above them and superclass folders between."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from episodes.catalog import ClassKey
from episodes.errors import DataError, counted, log, some_of
from episodes.finding import PassedOver, find_images, is_image, listing
from episodes.naming import (
    PLAIN_SPLITS,
    composed,
    is_generic,
    is_masks,
    is_unlabelled,
    split_named,
    split_word,
    splits_among,
    words,
)

_MASK_FILE = re.compile(r"[_ .-](mask|seg|segmentation|gt)(_\d+)?\.\w+$", re.IGNORECASE)


class ClassFolders:
    """Reads the class folders below `root`, and says what it merged, left out or has doubts about.

    Args:
        as_examples: Each folder directly in a plain folder is a class, whatever lies below it.
        unread: Gets the files that are no images.
    """

    def __init__(self, root: Path, as_examples: bool, unread: PassedOver) -> None:
        self._root, self._as_examples, self._unread = root, as_examples, unread
        self._notices: dict[str, list[str]] = defaultdict(list)
        self._stray: list[Path] = []
        self.classes: dict[ClassKey, list[tuple[str, str]]] = defaultdict(list)  # paths, in no group

    def read(self, splits: dict[Path, str]) -> str:
        """Gather the classes of these split folders, or of the root if there are none. Returns the layout."""
        if splits:
            self._pass_over(self._root, subfolders(self._root))
        tops: dict[Path, str | None] = {_unwrapped(top): split for top, split in splits.items()}
        parents = {f: split for top, split in (tops or {self._root: None}).items() for f in self._below(top)}
        inner_splits = {} if splits else _splits_in_classes(list(parents))
        two_level = not (self._as_examples or inner_splits) and _is_two_level(list(parents))
        for parent, split in parents.items():
            name = composed(parent.name)
            for folder in self._kept(parent) if two_level or inner_splits else [parent]:
                if two_level:
                    self._add((f"{name}/{composed(folder.name)}", split, (name,)), folder)
                else:
                    self._add((name, inner_splits.get(folder.name, split), ()), folder)
        self._report(splits)
        if inner_splits:
            return "split folders in class folders"
        return ("class folders in superclass folders" if two_level else "class folders") + (
            f" in {', '.join(top.name for top in splits)}" if splits else ""
        )

    def _below(self, top: Path) -> list[Path]:
        """The class folders in this folder, or in the only one in it that isn't left out."""
        kept = self._kept(top)
        is_wrapper = len(kept) == 1 and (self._as_examples or len(subfolders(top)) > 1)
        if is_wrapper and len(subfolders(kept[0])) > 1:
            return self._kept(kept[0])
        if not kept and self._stray:
            raise DataError(
                f"{top} holds images but no class folders; give the folder above the classes' folders, "
                "or add a label file"
            )
        if not kept and top == self._root:
            others = self._unread.other_formats()
            raise DataError(
                f"{top} holds no images{others and f', only {others}'}; "
                "expected a folder for each class, with its images inside"
            )
        return kept

    def _kept(self, folder: Path) -> list[Path]:
        """The subfolders that may be classes. Images beside them are in no class."""
        every = subfolders(folder)
        self._stray += [folder / entry.name for entry in listing(folder) if is_image(entry)]
        for empty in self._pass_over(folder, every):
            self._note("left out folders without images", empty)
        return self._without_masks(every)

    def _without_masks(self, folders: list[Path]) -> list[Path]:
        kept = _without_masks(folders)
        for inner in sorted(set(folders) - set(kept)):
            what = "unlabelled images" if is_unlabelled(inner.name) else "masks"
            self._note(f"left out folders that look like {what}", inner)
        return kept

    def _pass_over(self, folder: Path, with_images: list[Path]) -> list[Path]:
        """Count the files that lie beside these subfolders. Returns the other subfolders."""
        others = sorted({folder / e.name for e in listing(folder) if not is_image(e)} - set(with_images))
        for path in others:
            if path.is_dir():
                list(find_images(path, self._unread))
            else:
                self._unread.add(path)
        return list(filter(Path.is_dir, others))

    def _add(self, key: ClassKey, folder: Path) -> None:
        paths = list(find_images(folder, self._unread))
        if places := {path.parent for path in paths} - {folder}:
            every = subfolders(folder)
            for inner in set(every) - set(self._without_masks(every)):
                paths = [path for path in paths if not path.is_relative_to(inner)]
                places = {place for place in places if not place.is_relative_to(inner)}
        if len(places) > 1 or not all(is_generic(place.name) for place in places):
            self._note("these classes include the images of their subfolders", folder)
        if any(_MASK_FILE.search(path.name) for path in paths) and "mask" not in words(folder.name):
            self._note("these classes include files that are named like masks", folder)
        self.classes[key] += [(str(path), "") for path in paths]

    def _note(self, notice: str, folder: Path) -> None:
        self._notices[notice].append(folder.relative_to(self._root).as_posix())

    def _report(self, splits: dict[Path, str]) -> None:
        names = list(dict.fromkeys(name for name, _, _ in self.classes))
        outer = {name.partition("/")[0] for name in names}
        if not splits and len(splits_among(outer)) == len(outer):
            self._notices["these folders are read as classes, and not as splits"] = names
        else:
            tops = dict.fromkeys(part for name in names for part in name.split("/"))
            self._notices["these folders are read as classes, though their names suggest otherwise"] = [
                name
                for name in tops
                if _is_doubtful(name) and (len(tops) == len(names) or not is_generic(name))
            ]
        for split, count in Counter(splits.values()).items():
            if count > 1:
                self._notices[f"merged into the {split} split"] = [
                    f.name for f in splits if splits[f] == split
                ]
        if self._stray:
            strays = [os.path.relpath(path, self._root) for path in self._stray]
            self._notices[f"left out {counted(len(strays), 'image')} in no class folder"] = strays
        for notice, places in self._notices.items():
            if places:
                log.warning(f"{self._root}: {notice}: {some_of(places)}")
        if others := self._unread.other_formats():
            log.warning(f"{self._root}: left out {others}")
        if others := self._unread.label_files():
            log.warning(f"{self._root}: took the classes from the folders, and {others}")


def folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in listing(folder) if entry.is_dir()]


def subfolders(folder: Path) -> list[Path]:
    """The folders directly inside that have an image somewhere below them."""
    return [inner for inner in folders_in(folder) if any(find_images(inner))]


def is_flat(folder: Path) -> bool:
    """Whether a folder holds its images directly, or in "images" or its like, and not in class folders."""
    inner = subfolders(_unwrapped(folder))
    if len(inner) <= any(map(is_image, listing(folder))):
        return True
    inner = _without_masks(inner)
    return all(is_generic(each.name) and not subfolders(each) for each in inner) and len(inner) < 2


def split_folders(root: Path) -> dict[Path, str]:
    """The folders that are splits. "train" is also a common class, whose folder holds images, not classes."""
    folders = folders_in(root)
    named = splits_among(folder.name for folder in folders)
    splits = {root / name: split for name, split in named.items() if not is_flat(root / name)}
    plain: dict[str, Path] = {}
    for folder, split in splits.items():
        if folder.name.strip().lower() in PLAIN_SPLITS and plain.setdefault(split, folder) != folder:
            raise DataError(f"{root} has both {plain[split].name} and {folder.name}; keep one {split} split")
    sure = {split for folder, split in splits.items() if (split_word(folder.name) or " ")[0] in PLAIN_SPLITS}
    if splits and len(sure) < 2 and sum(not is_flat(f) for f in folders if f not in splits) > 1:
        return {}  # superclasses among others happen to have such names as "train" or "base"
    return {folder: split for folder, split in splits.items() if plain.get(split, folder) == folder}


def _unwrapped(top: Path) -> Path:
    """Archives often unpack to train/train/."""
    inner = subfolders(top) if split_word(top.name) else []
    return inner[0] if len(inner) == 1 and inner[0].name.lower() == top.name.lower() else top


def _without_masks(folders: list[Path]) -> list[Path]:
    """Without folders of unlabelled images, and of masks beside "images". Elsewhere "mask" may be a class."""
    folders = [folder for folder in folders if not is_unlabelled(folder.name)]
    others = [folder for folder in folders if not is_masks(folder.name)]
    return others if len(others) == 1 and is_generic(others[0].name) else folders


def _is_doubtful(name: str) -> bool:
    return (
        (is_masks(name) and words(name) != ("mask",))
        or is_generic(name)
        or split_named(name) in ("valid", "test")
        or "".join(words(name)) in ("unsorted", "unclassified", "tolabel", "tosort", "nolabel", "thumbnails")
    )


def _splits_in_classes(folders: list[Path]) -> dict[str, str]:
    """The split of each inner folder's name, if the layout is CLASS/SPLIT/image."""
    names: set[str] = set()
    for folder in folders:
        inner = {each.name for each in subfolders(folder)}
        if not inner or not all(map(split_word, inner)):
            return {}
        names |= inner
    splits = splits_among(names)
    return splits if len(splits) == len(names) > 1 else {}


def _is_two_level(folders: list[Path]) -> bool:
    """Whether most folders hold only folders, and not just one each, as in `<class>/images/`."""
    bare = [folder for folder in folders if not any(map(is_image, listing(folder)))]
    return 2 * len(bare) > len(folders) and any(len(_without_masks(subfolders(each))) > 1 for each in bare)
