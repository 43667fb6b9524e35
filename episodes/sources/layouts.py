"""Telling whether a folder's classes come from its subfolders, from label files in it, or from both."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from episodes.catalog import Catalog
from episodes.errors import DataError, log, some_of
from episodes.finding import PassedOver, find_images, has_image_suffix, listing, suffix_of
from episodes.hints import Hints
from episodes.labels.locating import Locator
from episodes.labels.table import NoLabels
from episodes.naming import (
    as_seen,
    is_lists,
    is_no_class,
    is_notes,
    split_named,
    split_word,
    splits_among,
    words,
)
from episodes.sources.files import Gathered
from episodes.sources.folders import ClassFolders, is_flat, split_folders, subfolders
from episodes.sources.manifest import LABEL_SUFFIXES, Listing, catalog_of, gather, list_rows, read_table

_MOST_TRIED = 20  # with more candidates than this, only those with usual names are read


def read_folder(root: Path, hints: Hints, as_examples: bool) -> Catalog:
    splits, folders = split_folders(root), subfolders(root)
    files = LabelFiles(root, hints)
    if splits:
        return _with_split_folders(root, splits, files, hints, as_examples)
    if (len(folders) < 2 or all(is_no_class(f.name) for f in folders)) and all(map(is_flat, folders)):
        found = files.beside_flat_folders(folders)
    else:
        found = files.beside_class_folders()
    if found:
        catalog = catalog_of(root.name, found, hints, as_examples)
        files.report(found, folders)
        return catalog
    gathered, unread = Gathered(), PassedOver(files.known())
    try:
        layout = ClassFolders(root, gathered, as_examples, unread).read({})
    except DataError as error:
        reasons = [str(error), *files.refused.values(), unread.label_files().replace("didn't", "Didn't", 1)]
        raise DataError(". ".join(filter(None, reasons))) from None
    files.report([], [])
    return replace(gathered.catalog(root.name, layout, hints), broken_splits=files.broken_splits)


def _with_split_folders(
    root: Path, splits: dict[Path, str], files: "LabelFiles", hints: Hints, as_examples: bool
) -> Catalog:
    """Class folders in each split, and label files for the splits that have none, as in Tiny ImageNet."""
    others = [folder for folder in subfolders(root) if folder not in splits]
    if as_examples and len(splits) == 1 and others and not any(is_no_class(f.name) for f in others):
        (only,) = splits
        raise DataError(
            f"{only} looks like a dataset's split, with class folders inside. To use those classes, give "
            f"that folder. If {only.name} is a class, put its images directly in it"
        )
    named = splits_among(folder.name for folder in [*splits, *others])
    flat = {f: named[f.name] for f in others if named.get(f.name) not in (None, *splits.values())}
    # Folders that only hold the images in batches aren't classes, if a tool's label file cuts across them.
    found = files.of_splits(flat)
    for top, split in list(splits.items()):
        if crossing := files.instead_of_folders(top, split):
            found += crossing
            del splits[top]
    gathered = Gathered()
    layouts = (
        [ClassFolders(root, gathered, as_examples, PassedOver(files.known())).read(splits)] if splits else []
    )
    gather(gathered, found)
    layouts += dict.fromkeys(Path(each.table.where).name for each in found)
    files.report(found, [])
    if unused := _unused(found, others):
        log.warning(
            f"{root}: left out {some_of(unused)}, as only split folders with class folders "
            "or a label file are read"
        )
    return gathered.catalog(root.name, ", and ".join(layouts), hints)


class LabelFiles:
    """The label files of one dataset folder."""

    def __init__(self, root: Path, hints: Hints) -> None:
        self._root, self._hints = root, hints
        self._locators: dict[Path, Locator] = {}
        self._listings: dict[tuple[Path, str | None], Listing | None] = {}
        self._passed_over: list[str] = []
        self.refused: dict[Path, str] = {}
        self.broken_splits = ""  # why lists that are named for splits can't be followed

    def known(self) -> set[Path]:
        """The files that were understood, or that `report` names."""
        read = [each for each in self._listings.values() if each]
        return {
            *self.refused,
            *(file for each in read for file in (Path(each.table.where), *each.name_files)),
        }

    def beside_flat_folders(self, folders: list[Path]) -> list[Listing]:
        """Where the folders can't be the classes, any label file will do."""
        found = self._choose(self._candidates(self._root), None)
        named = splits_among(folder.name for folder in folders)
        left = [folder for folder in folders if folder.name in _unused(found, folders)]
        inner = [
            each
            for folder in left
            for each in self._choose(_files_in(folder), named.get(folder.name) or split_named(folder.name))
        ]
        if len({bool(row.split) for each in found + inner for row in each.rows}) < 2:
            return found + inner
        with_splits = [each for each in found + inner if any(row.split for row in each.rows)]
        self._passed_over += [each.table.where for each in found + inner if each not in with_splits]
        return with_splits

    def beside_class_folders(self) -> list[Listing]:
        """Class folders stand, unless files divide them into splits or hold other labels."""
        candidates = self._candidates(self._root)
        splits = splits_among(file.stem for file in candidates)
        lists = [file for file in candidates if file.stem in splits]
        if not set(splits.values()) - {"train"}:
            return self.instead_of_folders(self._root, None)
        try:
            found = self._choose(lists, None)
        except DataError as error:
            found, self.refused[lists[0]] = [], str(error)
        if _has_splits(found):
            return found
        if not found and len(set(splits.values())) > 1:
            self.broken_splits = next((self.refused[file] for file in lists if file in self.refused), "")
        return self.instead_of_folders(self._root, None, without=lists if not found else [])

    def instead_of_folders(self, top: Path, split: str | None, without: Sequence[Path] = ()) -> list[Listing]:
        """The label file that says more than the folders in `top` do. Any that says otherwise is reported."""
        files = [file for file in self._candidates(top) if file not in without]
        named = splits_among(file.stem for file in files)
        if split:  # such as annotations/train.json for train/
            above = self._candidates(self._root)
            theirs = splits_among(file.stem for file in above)
            files += [file for file in above if theirs.get(file.stem) == split]
        better = {}
        for file in files:
            try:
                found = self._read(file, split or named.get(file.stem))
            except DataError as error:
                self.refused[file] = str(error)
                if {"split", "splits"} & set(words(file.stem)):
                    self.broken_splits = str(error)
                continue
            if not found or {"prediction", "predictions"} & set(words(file.stem)):
                continue
            if self._says_more(found, top, split):
                better[file] = found
            elif not _agrees_with_folders(found, self._root) or any(row.group for row in found.rows):
                self._passed_over.append(str(file))
        try:
            return self._choose(list(better), split)
        except DataError as error:
            if not all(_agrees_with_folders(each, self._root) for each in better.values()):
                raise
            self.broken_splits = str(error)  # the classes are clear, but not which file divides them
            return []

    def _says_more(self, found: Listing, top: Path, split: str | None) -> bool:
        has_splits = split is None and _has_splits([found])
        if _agrees_with_folders(found, self._root):
            has_groups = any(row.group for row in found.rows)
            return has_splits or (has_groups and len(found.rows) == sum(1 for _ in find_images(top)))
        if found.table.is_export or found.is_named or self._hints.label_column:
            return True
        # Any other table may be about something else, such as the weather, unless its name says otherwise.
        pairs = {(Path(row.path).parent, row.label) for row in found.rows}
        places, labels = {place for place, _ in pairs}, {label for _, label in pairs}
        cuts_across = len(pairs) > len(places) and (len(pairs) > len(labels) or len(places) == 1)
        return _is_usual(Path(found.table.where)) and (cuts_across or has_splits)

    def of_splits(self, folders: dict[Path, str]) -> list[Listing]:
        candidates = self._candidates(self._root) if folders else []
        named = splits_among(file.stem for file in candidates)
        found = []
        for folder, split in folders.items():
            beside = [file for file in candidates if named.get(file.stem) == split]
            found += self._choose(_files_in(folder), split) or self._choose(beside, split)
        return found

    def report(self, found: list[Listing], folders: list[Path]) -> None:
        if unused := _unused(found, folders):
            log.warning(f"{self._root}: left out {some_of(unused)}, as no label file lists their images")
        if self._passed_over:
            log.warning(
                f"{self._root}: didn't use the labels in {some_of(self._passed_over)}; "
                "to use them, give that file as the source"
            )
        names = {file for each in self._listings.values() if each for file in each.name_files}
        for file, reason in self.refused.items():
            if file not in names:
                log.warning(f"not used as a label file: {reason}")

    def _candidates(self, folder: Path) -> list[Path]:
        """The files in a folder, and the likely ones in a subfolder such as meta/ or splits/NAME/."""
        lists = [inner for inner in _folders_in(folder) if is_lists(inner.name)]
        lists += [
            inner for each in lists if each.name.lower() in ("split", "splits") for inner in _folders_in(each)
        ]
        inner = [file for each in lists for file in _files_in(each)]
        return _files_in(folder) + [file for file in inner if _is_usual(file) or file.suffix == ".json"]

    def _choose(self, files: list[Path], split: str | None) -> list[Listing]:
        """One file for each split, or else one file. Usual names go first."""
        splits = splits_among(file.stem for file in files) if split is None else {}
        ranks = [
            [file for file in files if file.stem in splits],
            [file for file in files if file.stem not in splits and _is_usual(file)],
            [file for file in files if not _is_usual(file)],
        ]
        for number, rank in enumerate(ranks):
            found: dict[str | None, list[Listing]] = defaultdict(list)
            for file in rank:
                if each := self._read(file, splits.get(file.stem, split)):
                    found[splits.get(file.stem)].append(each)
            for several in found.values():
                if any(_content(each) != _content(several[0]) for each in several[1:]):
                    names = some_of([os.path.relpath(each.table.where, self._root) for each in several])
                    raise DataError(f"{self._root} has several label files ({names}): give the one to use")
            if found:
                later = [file for files in ranks[number + 1 :] for file in files]
                self._passed_over += [str(file) for file in later if self._has_labels(file)]
                return [several[0] for several in found.values()]
        return []

    def _has_labels(self, file: Path) -> bool:
        try:
            return bool(self._listed(file, None).rows)
        except DataError:
            return False

    def _read(self, file: Path, split: str | None) -> Listing | None:
        """A mistake in what is plainly a label file is an error. Other files are just refused."""
        if (file, split) not in self._listings:
            self._listings[file, split] = None
            try:
                if not (found := self._listed(file, split)).rows:
                    raise NoLabels(f"{file}: every label is empty")
                self._listings[file, split] = found
            except DataError as error:
                is_likely = file.suffix.lower() in (".csv", ".tsv") or _is_usual(file)
                if is_likely and not isinstance(error, NoLabels):
                    raise
                if is_likely or not isinstance(error, NoLabels):
                    self.refused[file] = str(error)
        return self._listings[file, split]

    def _listed(self, file: Path, split: str | None) -> Listing:
        locator = self._locators.setdefault(file.parent, Locator(file.parent))
        return list_rows(read_table(file, self._hints, locator), self._hints, locator, file.parent, split)


def _has_splits(found: list[Listing]) -> bool:
    return any(row.split in ("valid", "test") for each in found for row in each.rows)


def _agrees_with_folders(found: Listing, root: Path) -> bool:
    """Whether each label is the name of a folder between `root` and its image, or a number for its folder."""
    pairs = {(Path(row.path).parent, row.label) for row in found.rows}
    labels = {label for _, label in pairs}
    if all(map(str.isdecimal, labels)) and len(pairs) == len(labels) == len({place for place, _ in pairs}):
        return True
    return all(
        f"/{as_seen(label).casefold()}/"
        in as_seen(f"{place.as_posix().removeprefix(root.as_posix())}/").casefold()
        for place, label in pairs
    )


def _folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in listing(folder) if entry.is_dir()]


def _files_in(folder: Path) -> list[Path]:
    """What may be a label file. A text file with an image's name describes that image alone."""
    entries = listing(folder)
    images = {entry.name.rpartition(".")[0] for entry in entries if has_image_suffix(entry.name)}
    files = [folder / e.name for e in entries if suffix_of(e.name) in LABEL_SUFFIXES and e.is_file()]
    files = [file for file in files if file.stem not in images and not is_notes(file.stem)]
    return files if len(files) <= _MOST_TRIED else list(filter(_is_usual, files))[: 2 * _MOST_TRIED]


def _is_usual(file: Path) -> bool:
    return is_lists(file.stem) or bool(split_word(file.stem)) or words(file.stem)[:1] == ("split",)


def _content(found: Listing) -> set[tuple[str, str, str | None]]:
    return {(row.path, row.label, row.split) for row in found.rows}


def _unused(found: list[Listing], folders: list[Path]) -> list[str]:
    """The names of the folders in which no listed image lies."""
    start = len(folders[0].parts) - 1 if folders else 0
    places = {row.path.rpartition("/")[0] or row.path for each in found for row in each.rows}
    used = {Path(place).parts[start : start + 1] for place in places}
    return [folder.name for folder in folders if (folder.name,) not in used]
