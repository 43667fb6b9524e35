"""Telling whether a folder's classes come from its subfolders, from label files in it, or from both."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from episodes.catalog import Catalog
from episodes.errors import DataError, log, some_of
from episodes.finding import LABEL_SUFFIXES, PassedOver, find_images, has_image_suffix, listing, suffix_of
from episodes.hints import Hints
from episodes.labels.locating import Locator
from episodes.labels.table import NoLabels
from episodes.naming import as_seen, is_lists, is_no_class, is_notes, split_word, splits_among, words
from episodes.sources.files import catalog_of_files
from episodes.sources.folders import ClassFolders, folders_in, is_flat, split_folders, subfolders
from episodes.sources.manifest import Listing, catalog_of, gather, list_rows, read_table

_MOST_TRIED = 20  # with more candidates than this, only those with usual names are read


def read_folder(root: Path, hints: Hints, as_examples: bool) -> Catalog:
    tops, folders, files = split_folders(root), subfolders(root), _LabelFiles(root, hints)
    splits, others = dict(tops), [folder for folder in folders if folder not in tops]
    if as_examples and len(splits) == 1 and others and not any(is_no_class(f.name) for f in others):
        (only,) = splits
        raise DataError(
            f"{only} looks like a dataset's split, with class folders inside. To use those classes, give "
            f"that folder. If {only.name} is a class, put its images directly in it"
        )
    named = splits_among(folder.name for folder in folders)
    if splits:  # a split without class folders may have a label file, as in Tiny ImageNet
        found = []
        for folder in folders:
            if split := tops.get(folder):
                if own := files.instead_of_folders(_candidates(folder) + files.of(split), folder, split):
                    found += own
                    del splits[folder]
            elif (split := named.get(folder.name)) and split not in tops.values():
                found += files.choose(_files_in(folder), split) or files.choose(files.of(split), split)
    elif (len(folders) < 2 or all(is_no_class(f.name) for f in folders)) and all(map(is_flat, folders)):
        found = files.choose(_candidates(root), None)  # the folders can't be classes, so any file will do
        for name in _unused(found, folders):
            found += files.choose(_files_in(root / name), named.get(name))
        found = [each for each in found if any(row.split for row in each.rows)] or found
    else:
        found = files.instead_of_folders(_candidates(root), root, None)
    if unused := _unused(found, others) if found or splits else []:
        log.warning(
            f"{root}: left out {some_of(unused)}, as no class folder or label file gives their labels"
        )
    if found and not tops:
        files.report(found)
        return catalog_of(root.name, found, hints, as_examples)
    unread = PassedOver(files.known())
    try:
        reader = ClassFolders(root, as_examples, unread)
        layouts = [reader.read(splits)] if splits or not found else []
    except DataError as error:
        reasons = [str(error), *files.refusals(), unread.label_files().replace("didn't", "Didn't", 1)]
        raise DataError(". ".join(filter(None, reasons))) from None
    files.report(found)
    layout = ", and ".join([*layouts, *dict.fromkeys(each.file.name for each in found)])
    catalog = catalog_of_files(root.name, [*reader.classes.items(), *gather(found, hints)], layout, hints)
    return catalog if tops else replace(catalog, broken_splits=files.broken_splits)


class _LabelFiles:
    """The label files of one dataset folder. Each is read once, into a listing or an error."""

    def __init__(self, root: Path, hints: Hints) -> None:
        self._root, self._hints = root, hints
        self._locators: dict[Path, Locator] = {}
        self._listings: dict[Path, Listing] = {}
        self._errors: dict[Path, DataError] = {}
        self.broken_splits = ""  # why lists that are named for splits can't be followed

    def of(self, split: str) -> list[Path]:
        """The files above the split folders that are named for one, such as annotations/train.json."""
        return [file for file, own in _splits_of(_candidates(self._root)).items() if own == split]

    def choose(self, files: list[Path], split: str | None) -> list[Listing]:
        """One file for each split, or else one file. Usual names go first, and their mistakes raise."""
        named, listings = _splits_of(files) if split is None else {}, self._read(files, split)
        for rank in (list(named), list(filter(_is_usual, files)), files):
            if mistaken := next(filter(self._has_mistake, rank), None):
                raise self._errors[mistaken]
            found = defaultdict(list)
            for each in listings:
                if each.file in rank:
                    found[named.get(each.file)].append(each)
            for several in found.values():
                if any(_content(each) != _content(several[0]) for each in several[1:]):
                    names = some_of([os.path.relpath(each.file, self._root) for each in several])
                    raise DataError(f"{self._root} has several label files ({names}): give the one to use")
            if found:
                return [several[0] for several in found.values()]
        return []

    def instead_of_folders(self, files: list[Path], top: Path, split: str | None) -> list[Listing]:
        """Class folders stand, unless files divide them into splits or hold other labels."""
        named, listings = _splits_of(files) if split is None else {}, self._read(files, split)
        lists = [each for each in listings if each.file in named]
        if any(map(self._has_mistake, named)) and set(named.values()) != {"train"}:
            listings, lists = [each for each in listings if each not in lists], []
        unread = list(named) if not lists and len(set(named.values())) > 1 else []
        unread += [f for f in files if {"split", "splits"} & set(words(f.stem)) and self._has_mistake(f)]
        self.broken_splits = next(map(str, filter(None, map(self._errors.get, unread))), "")
        divide = any(map(_has_splits, lists))
        better = lists if divide else [each for each in listings if self._says_more(each, top, split)]
        try:
            return self.choose([each.file for each in better], split)
        except DataError as error:
            if not all(map(self._agrees_with_folders, better)):
                raise
            self.broken_splits = str(error)  # the classes are clear, but not which file divides them
            return []

    def known(self) -> set[Path]:
        """The files that were understood, or that `report` names."""
        return {*self._listings, *filter(self._is_refused, self._errors), *self._name_files()}

    def refusals(self) -> list[str]:
        files = [file for file in self._errors if self._is_refused(file) and file not in self._name_files()]
        return [str(self._errors[file]) for file in files]

    def report(self, used: list[Listing]) -> None:
        """Name the files that weren't used, unless they only say what the folders or those files say."""
        passed_over = [
            each.table.where
            for each in self._listings.values()
            if each not in used and not _is_predictions(each) and _content(each) not in map(_content, used)
            if not self._agrees_with_folders(each) or any(row.group for row in each.rows)
        ]
        if passed_over:
            log.warning(
                f"{self._root}: didn't use the labels in {some_of(passed_over)}; "
                "to use them, give that file as the source"
            )
        for reason in self.refusals():
            log.warning(f"not used as a label file: {reason}")

    def _read(self, files: list[Path], split: str | None) -> list[Listing]:
        named = _splits_of(files)
        for file in files:
            if file not in self._listings and file not in self._errors:
                locator = self._locators.setdefault(file.parent, Locator(file.parent))
                try:
                    table = read_table(file, self._hints, locator)
                    if not (found := list_rows(table, self._hints, locator, split or named.get(file))).rows:
                        raise NoLabels(f"{file}: every label is empty")
                    self._listings[file] = found
                except DataError as error:
                    self._errors[file] = error
        return [self._listings[file] for file in files if file in self._listings]

    def _name_files(self) -> set[Path]:
        return {file for each in self._listings.values() for file in each.name_files}

    def _is_refused(self, file: Path) -> bool:
        """Whether a file that couldn't be read is worth a notice: its name or content is a label file's."""
        return _is_likely(file) or not isinstance(self._errors[file], NoLabels)

    def _has_mistake(self, file: Path) -> bool:
        return file in self._errors and _is_likely(file) and not isinstance(self._errors[file], NoLabels)

    def _says_more(self, found: Listing, top: Path, split: str | None) -> bool:
        has_splits = split is None and _has_splits(found)
        if _is_predictions(found):
            return False
        if self._agrees_with_folders(found):
            has_groups = any(row.group for row in found.rows)
            return has_splits or (has_groups and len(found.rows) == sum(1 for _ in find_images(top)))
        if found.table.is_export or found.is_named or self._hints.label_column:
            return True
        # Any other table may be about something else, such as the weather, unless its name says otherwise.
        pairs, places, labels = _folders_and_labels(found)
        cuts_across = len(pairs) > len(places) and (len(pairs) > len(labels) or len(places) == 1)
        return _is_usual(found.file) and (cuts_across or has_splits)

    def _agrees_with_folders(self, found: Listing) -> bool:
        """Whether each label is the name of a folder above its image, or a number for its folder."""
        pairs, places, labels = _folders_and_labels(found)
        if all(map(str.isdecimal, labels)) and len(pairs) == len(labels) == len(places):
            return True
        below = {place: f"{place.as_posix().removeprefix(self._root.as_posix())}/" for place in places}
        return all(f"/{label.casefold()}/" in as_seen(below[place]).casefold() for place, label in pairs)


def _folders_and_labels(found: Listing) -> tuple[set[tuple[Path, str]], set[Path], set[str]]:
    """The different pairs of a folder and a label, the folders, and the labels."""
    pairs = {(Path(row.path).parent, row.label) for row in found.rows}
    return pairs, {place for place, _ in pairs}, {label for _, label in pairs}


def _has_splits(found: Listing) -> bool:
    return any(row.split in ("valid", "test") for row in found.rows)


def _is_predictions(found: Listing) -> bool:
    return bool({"prediction", "predictions"} & set(words(found.file.stem)))


def _content(found: Listing) -> set[tuple[str, str, str | None]]:
    return {(row.path, row.label, row.split) for row in found.rows}


def _splits_of(files: list[Path]) -> dict[Path, str]:
    splits = splits_among(file.stem for file in files)
    return {file: splits[file.stem] for file in files if file.stem in splits}


def _candidates(folder: Path) -> list[Path]:
    """The files in a folder, and the likely ones in a subfolder such as meta/ or splits/NAME/."""
    lists = [inner for inner in folders_in(folder) if is_lists(inner.name)]
    lists += [
        inner for each in lists if each.name.lower() in ("split", "splits") for inner in folders_in(each)
    ]
    inner = [file for each in lists for file in _files_in(each)]
    return _files_in(folder) + [file for file in inner if _is_usual(file) or file.suffix == ".json"]


def _files_in(folder: Path) -> list[Path]:
    """What may be a label file. A text file with an image's name describes that image alone."""
    entries = listing(folder)
    images = {entry.name.rpartition(".")[0] for entry in entries if has_image_suffix(entry.name)}
    files = [folder / e.name for e in entries if suffix_of(e.name) in LABEL_SUFFIXES and e.is_file()]
    files = [file for file in files if file.stem not in images and not is_notes(file.stem)]
    return files if len(files) <= _MOST_TRIED else list(filter(_is_usual, files))[: 2 * _MOST_TRIED]


def _is_usual(file: Path) -> bool:
    return is_lists(file.stem) or bool(split_word(file.stem)) or words(file.stem)[:1] == ("split",)


def _is_likely(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv") or _is_usual(file)


def _unused(found: list[Listing], folders: list[Path]) -> list[str]:
    """The names of the folders in which no listed image lies."""
    start = len(folders[0].parts) - 1 if folders else 0
    places = {row.path.rpartition("/")[0] or row.path for each in found for row in each.rows}
    used = {Path(place).parts[start : start + 1] for place in places}
    return [folder.name for folder in folders if (folder.name,) not in used]
