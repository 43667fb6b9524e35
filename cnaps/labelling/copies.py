"""The record of the copies that sorting made in a folder.

The record is a journal. A step is announced in it before the folder changes and confirmed afterwards, so
after a kill the folder itself shows whether the last step happened.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self

from cnaps.labelling.files import content_of
from cnaps.storage.journal import Journal
from episodes.images import LazyImage, read_image

RECORD_FILE = ".cnaps-sorted.jsonl"


@dataclass(frozen=True)
class Copy:
    """A file that sorting made.

    Attributes:
        original: The `identity` of its image.
        content: That image's digest.
        kind: "copy", "hardlink", "symlink", or "pixels" for a PNG of an image that has no file of its own.
        place: Where sorting put it, as "class folder/name". It is empty if that isn't known.
    """

    original: str
    content: str
    kind: str
    place: str

    @classmethod
    def of(cls, entry: dict[str, Any]) -> Self:
        # Older records also say where the user dragged a copy. Sorting wrote nothing there.
        place = "" if entry.get("dragged") else entry["place"]
        return cls(entry["original"], entry["content"], entry["kind"], place)

    @property
    def key(self) -> tuple[str, str]:
        # A new photo under an old name gets a copy of its own, since the old copy may be all that is left.
        return self.original, "" if self.kind == "symlink" else self.content

    @property
    def folder(self) -> str:
        return PurePosixPath(self.place).parent.name


class Record:
    """What sorting wrote in a folder. Reading it changes nothing.

    Attributes:
        copies: The copies by their `key`, whether or not they are still in their places.
        labels: The class that each folder was made for.
        interrupted: The copy that a kill came in the middle of.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.copies: dict[tuple[str, str], Copy] = {}
        self.labels: dict[str, str] = {}
        self.interrupted: Copy | None = None
        self._journal = self._new_journal()
        self._journal.resume()
        for entry in self._journal.replay():
            self.labels |= entry.get("labels", {})
            self.interrupted = Copy.of(entry["next"]) if "next" in entry else None
            if "copy" in entry:
                copy = Copy.of(entry["copy"])
                self.copies[copy.key] = copy
        if (last := self.interrupted) and self.is_unchanged(last):
            self.copies[last.key] = last

    def is_plain(self, folder: Path) -> bool:
        """Whether this is a folder directly in the root, and no link."""
        return folder.is_dir() and folder.resolve() == self.root / folder.name

    def is_in_place(self, copy: Copy) -> bool:
        """Whether a file of the copy's kind is at its place, with no link on the way."""
        path = self.root / copy.place
        is_of_kind = path.is_symlink() if copy.kind == "symlink" else not path.is_symlink() and path.is_file()
        return is_of_kind and self.is_plain(path.parent)

    def is_unchanged(self, copy: Copy) -> bool:
        """Whether it is in its place with its content. No other file may be moved or deleted."""
        path = self.root / copy.place
        if not self.is_in_place(copy):
            return False
        if copy.kind == "symlink":
            return os.path.realpath(path) == copy.original
        load = partial(read_image, path) if copy.kind == "pixels" else None
        return content_of(LazyImage(str(path), load=load)) == copy.content

    @contextmanager
    def placing(self, copy: Copy) -> Iterator[Path]:
        """The block puts this copy at the path that it is given."""
        self._journal.add([{"next": asdict(copy)}])
        (target := self.root / copy.place).parent.mkdir(exist_ok=True)
        yield target
        self.copies[copy.key] = copy
        self._journal.add([{"copy": asdict(copy)}])

    def rewrite(self) -> None:
        """Replace the journal by one entry for each copy."""
        self._journal = self._new_journal()
        self._journal.add([{"labels": self.labels}, *({"copy": asdict(c)} for c in self.copies.values())])

    def _new_journal(self) -> Journal:
        return Journal(self.root / RECORD_FILE, "sorting", {})


def is_sorted(folder: Path) -> bool:
    return os.path.lexists(folder / RECORD_FILE)
