"""Sorting images into a folder for each class, again and again."""

import itertools
import os
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cnaps.features.cache import digest
from cnaps.labelling.check import section
from cnaps.labelling.copies import RECORD_FILE, Copy, Record, is_sorted
from cnaps.labelling.files import content_of, identity, private_path
from episodes.batches import UNKNOWN
from episodes.classes import Label
from episodes.errors import counted
from episodes.files import PARTIAL, replacing
from episodes.hints import Hints
from episodes.images import LazyImage, read_image
from episodes.naming import composed
from episodes.outputs import LOCK_FILE, locked

# What some file system refuses, or would take for a path, a device or a hidden file.
_UNSAFE = re.compile(
    r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|]|^[. ]|[. ]\Z|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)).',
    re.IGNORECASE,
)
_NAME_BYTES = 200
_GONE = "whose copy has gone from its place, and is made again only in a new folder"
_FIXED = "in another class, whose copy was edited, is yours, or is an input of this command"
_LINKS = {"symlink": Path.symlink_to, "hardlink": Path.hardlink_to}


class Assignment(NamedTuple):
    """An image, the digest of its content, and its label."""

    image: LazyImage
    content: str | None
    label: str


class Sorter:
    """Gives each image one copy in its class's folder. Nothing changes before `sort`.

    It follows no link, and moves only its own copies, while they are unchanged and where it put them.

    Args:
        kind: "copy", "hardlink" or "symlink".
        inputs: The images that the command reads, which stay where they are.
    """

    def __init__(
        self, root: Path, classes: Iterable[Label], kind: str = "copy", inputs: Iterable[LazyImage] = ()
    ) -> None:
        self._root, self._kind = root, kind
        self._folders = {label: _as_listed(root, name) for label, name in folder_names(classes).items()}
        self._record = record = Record(root)
        record.labels |= {name: label for label, name in self._folders.items()}
        files = (image.path for image in inputs if image.path)
        ends = (
            Path(end)
            for file in files
            for end in (os.path.realpath(file), Path(os.path.realpath(file.parent), file.name))
        )
        self._inputs = {end for end in ends if end.is_relative_to(record.root)}
        # The place of a copy that has gone stays free, since the user may put it back.
        self._taken = {copy.place for copy in record.copies.values()}
        self._by_content, self._users_files = defaultdict(list), defaultdict(list)
        for copy in record.copies.values():
            self._by_content[copy.content].append(copy.key)
        for folder in filter(record.is_plain, (record.root / name for name in record.labels)):
            for place in sorted({f"{folder.name}/{file.name}" for file in folder.iterdir()} - self._taken):
                self._users_files[_unnumbered(place)].append(place)
        self._done: set[tuple[str, str]] = set()
        self._moved_from: set[Path] = set()
        self._numbers: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.left: dict[str, list[str]] = defaultdict(list)
        for name in self._folders.values():
            self._check_folder(name)
        # Whoever takes links for copies may delete or edit the originals.
        for copy in record.copies.values():
            if copy.kind in _LINKS and copy.kind != kind and record.is_in_place(copy):
                raise ValueError(
                    f"{root} holds {copy.kind}s: add --sort_as {copy.kind}, or choose a new folder"
                )

    def sort(self, pile: Iterable[Assignment], examples: Iterable[Assignment] = ()) -> None:
        """Place the pile. `examples` get no new copies, but those of an earlier sort follow their labels."""
        record = self._record
        if record.interrupted and record.is_plain(folder := record.root / record.interrupted.folder):
            for left_by_a_kill in folder.glob(PARTIAL + "[0-9a-f]" * 12 + "*"):
                left_by_a_kill.unlink()
        record.rewrite()
        waiting = []
        for each in map(_without_hints, pile):
            if copy := self._own_copy(each):
                self._follow(copy, each)
            elif each.content in self._by_content:
                waiting.append(each)  # its original may have moved, unless the old one is still to come
            elif each.content:
                self._add(each)
        for each in waiting:
            self._adopt(each)
        record.rewrite()
        for each in waiting:
            if copy := self._own_copy(each):
                self._follow(copy, each)
            else:
                self._add(each)
        for each in map(_without_hints, examples):
            if copy := self._own_copy(each):
                self._follow(copy, each)
        for folder in self._moved_from:
            with suppress(OSError):  # only an empty one goes
                folder.rmdir()

    def __str__(self) -> str:
        copied, moved, present = (self.counts[name] for name in ("copied", "moved", "present"))
        line = (
            f"{'Copied' if self._kind == 'copy' else 'Linked'} {counted(copied, 'image')} into {self._root}"
        )
        line += f", moved {moved:,} to another class" if moved else ""
        line += f", and {counted(present, 'was', 'were')} there already" if present else ""
        lines = [line]
        for reason, places in self.left.items():
            lines += section(f"Left alone {counted(len(places), 'image')} {reason}:", places)
        return "\n".join(lines)

    def _check_folder(self, name: str) -> None:
        if os.path.lexists(folder := self._record.root / name) and not self._record.is_plain(folder):
            raise NotADirectoryError(
                f"{self._root / name} is a link or a file, where sorting needs a class's folder: "
                "move it away, or choose another --sort_into"
            )

    def _own_copy(self, each: Assignment) -> Copy | None:
        keys = ((identity(each.image), content) for content in (each.content or "", ""))
        return next(
            (self._record.copies[k] for k in keys if k in self._record.copies and k not in self._done), None
        )

    def _adopt(self, each: Assignment) -> None:
        """Give this image a copy of the same content that no other image has claimed."""
        copies, keys = self._record.copies, self._by_content[each.content or ""]
        if key := next((key for key in keys if key not in self._done), None):
            keys.remove(key)
            if copies[key].kind != "symlink":
                copy = replace(copies.pop(key), original=identity(each.image))
                copies[copy.key] = copy
            elif self._is_movable(copies[key]) and not os.path.lexists(copies[key].original):
                self._release(copies.pop(key)).unlink()

    def _follow(self, copy: Copy, each: Assignment) -> None:
        """Move a copy to its label's folder, if it is still ours."""
        wanted = self._folders[each.label]
        self._done.add(copy.key)
        if not self._record.is_in_place(copy):
            self.left[_GONE].append(copy.place or each.image.name)
        elif copy.folder == wanted or not self._is_movable(copy):
            self._leave(copy, wanted)
        else:
            place = self._free_place(wanted, _file_name(each.image))
            with self._record.placing(replace(copy, place=place)) as target, replacing(target):
                self._release(copy).rename(target)
            self.counts["moved"] += 1

    def _is_movable(self, copy: Copy) -> bool:
        return self._record.root / copy.place not in self._inputs and self._record.is_unchanged(copy)

    def _release(self, copy: Copy) -> Path:
        """The path of a copy that is about to leave its place."""
        self._taken.discard(copy.place)
        self._moved_from.add((path := self._record.root / copy.place).parent)
        return path

    def _add(self, each: Assignment) -> None:
        image, wanted = each.image, self._folders[each.label]
        if theirs := self._users_copy(each):
            self._leave(theirs, wanted)
            return
        kind, place = self._kind if image.path else "pixels", self._free_place(wanted, _file_name(image))
        copy = Copy(identity(image), str(each.content), kind, place)
        with self._record.placing(copy) as target:
            if kind in _LINKS:
                _LINKS[kind](target, copy.original)
            else:
                _copy(image, target)
        self._done.add(copy.key)
        self.counts["copied"] += 1

    def _leave(self, copy: Copy, wanted: str) -> None:
        if copy.folder == wanted:
            self.counts["present"] += 1
        else:
            self.left[_FIXED].append(f"{copy.place} (not {wanted})")

    def _users_copy(self, each: Assignment) -> Copy | None:
        """A file in a class's folder that we didn't make, with this image's name and content."""
        places = self._users_files.get(_unnumbered(_file_name(each.image)), [])
        for place, kind in itertools.product(places, ("copy", self._kind) if each.image.path else ["pixels"]):
            if self._record.is_unchanged(copy := Copy(identity(each.image), str(each.content), kind, place)):
                places.remove(place)
                return copy
        return None

    def _free_place(self, folder: str, name: str) -> str:
        self._check_folder(folder)  # it may have changed while the images were labelled
        first = PurePosixPath(folder, name)
        for number in itertools.count(self._numbers[str(first)] + 1):
            numbered = first.with_name(f"{_shortened(first.stem)} ({number}){first.suffix[:16]}")
            place = str(first if number == 1 else numbered)
            if place not in self._taken and not os.path.lexists(self._root / place):
                break
        self._numbers[str(first)] = number
        return place


@contextmanager
def destination(folder: Path, kind: str, queries: Iterable[Path], labelled: Iterable[Path]) -> Iterator[None]:
    """Refuse a folder that sorting can't use, before any work, and hold its lock."""
    place, queries = folder.resolve(), list(queries)
    if place.exists() and not place.is_dir():
        raise NotADirectoryError(f"--sort_into takes a folder, and {folder} is a file")
    # Copies among the inputs would come back as queries, or worse, as examples that nobody asked for.
    clashes = [source for source in queries if source.is_dir() and source.resolve().is_relative_to(place)]
    clashes += [
        source
        for source in labelled
        if place.is_relative_to(source.resolve()) and not (place == source.resolve() and is_sorted(place))
    ]
    if clashes:
        raise ValueError(f"--sort_into {folder} overlaps the input {clashes[0]}: choose another place")
    for own in (folder / RECORD_FILE, folder / LOCK_FILE):
        if own.is_symlink():
            raise ValueError(f"{own} is a link, which sorting doesn't follow: move it away")
    with locked(folder):
        if kind in _LINKS:
            _check_links(folder, kind, queries)
        yield


def _check_links(folder: Path, kind: str, queries: list[Path]) -> None:
    if kind == "hardlink" and any(q.is_dir() and q.stat().st_dev != folder.stat().st_dev for q in queries):
        raise OSError(f"hard links need {folder} on the queries' drive: use --sort_as symlink or copy")
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as probe:
        (original := Path(probe, "original").absolute()).touch()
        try:
            _LINKS[kind](Path(probe, "link"), original)
        except OSError as error:
            raise OSError(
                f"can't make a {kind} in {folder} ({error.strerror}): leave out --sort_as"
            ) from None


def folder_names(classes: Iterable[Label]) -> dict[str, str]:
    """A plain name for each class and for the unknowns. The names differ by more than case."""
    names, taken = {UNKNOWN: UNKNOWN}, {UNKNOWN}
    plain = {label: plain_name(label) for label in map(str, classes) if label != UNKNOWN}
    for label in sorted(plain, key=lambda label: plain[label] != label):
        name = plain[label]
        if composed(name).casefold() in taken:
            name += f" {digest(label)[:8]}"
        taken.add(composed(name).casefold())
        names[label] = name
    return names


def _copy(image: LazyImage, target: Path) -> None:
    with private_path(target, [image]) as partial:
        if image.path is None:
            read_image(image).save(partial)
        else:
            shutil.copyfile(image.path, partial)
            status = image.path.stat()
            os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))


def _without_hints(each: Assignment) -> Assignment:
    """A copy is the same file whatever --value_range and --channels say."""
    if each.content and not (each.image.path and (each.image.hints.value_range or each.image.hints.channels)):
        return each
    return each._replace(content=content_of(replace(each.image, hints=Hints())))


def _as_listed(root: Path, name: str) -> str:
    """The spelling on the disk, which on Windows and macOS may differ in case."""
    alike = [each.name for each in root.glob("*") if each.name.casefold() == name.casefold()]
    return alike[0] if alike and name not in alike and (root / name).exists() else name


def _file_name(image: LazyImage) -> str:
    if image.path is None:
        return plain_name(Path(image.name).name) + ".png"
    return plain_name(image.path.name) if image.path.name.startswith(".") else image.path.name


def _unnumbered(place: str) -> str:
    return re.sub(r" \(\d+\)(?=\.[^.]*\Z|\Z)", "", PurePosixPath(place).name)


def plain_name(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    return _shortened(_UNSAFE.sub(escaped, text)) or "%"


def _shortened(name: str) -> str:
    encoded = os.fsencode(name)
    return name if len(encoded) <= _NAME_BYTES else encoded[:_NAME_BYTES].decode(errors="ignore") + "~"
