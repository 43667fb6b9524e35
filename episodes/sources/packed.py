"""The packed HDF5 format, read and written. docs/datasets.md describes its layout."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import h5py
import numpy as np
import torch
from PIL import Image

from episodes.catalog import Catalog, ClassEntry, Store
from episodes.errors import DataError, log

FORMAT = "episodes"
VERSION = 2  # version 1 has no checksum of the catalog and the groups
_BLOCK_BYTES = 1 << 22  # in one write
# How `locate` names an image, and so how a label file may.
PACKED_IMAGE = re.compile(r"(.+\.(?:h5|hdf5)), image (\d{1,18})", re.IGNORECASE)


class PackedStore(Store):
    decodes = False

    def __init__(self, path: Path, size: int, resize: str, checksums: np.ndarray) -> None:
        self._path, self._size, self._resize, self._checksums = path, size, resize, checksums
        self._stamp = _stamp(path)
        self._warned = False
        self._opened: tuple[int, h5py.Dataset] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def image(self, key: int) -> Image.Image:
        return Image.fromarray(self._row(key).transpose(1, 2, 0))

    def locate(self, key: int) -> str:
        return f"{self._path}, image {key}"

    def files(self) -> list[str]:
        return [str(self._path)]

    def fingerprint(self, key: int) -> int:
        return int(self._checksums[key])

    listed = fingerprint

    def pixels(self, keys: Sequence[int], size: int, resize: str) -> torch.Tensor:
        if (size, resize) != (self._size, self._resize) and not self._warned:
            self._warned = True
            log.warning(
                f"{self._path} was packed at {self._size} px ({self._resize}) and is read at {size} px "
                f"({resize}); pack it again to get the same pixels as from its source"
            )
        if size != self._size:
            return super().pixels(keys, size, resize)
        batch = np.empty((len(keys), 3, size, size), np.uint8)
        for row, key in enumerate(keys):
            batch[row] = self._row(key)
        return torch.from_numpy(batch)

    def _row(self, key: int) -> np.ndarray:
        try:
            # A handle that came through a fork is the parent's, so each process opens its own.
            if self._opened is None or self._opened[0] != os.getpid():
                if _stamp(self._path) != self._stamp:
                    raise DataError(f"{self._path} has changed since it was opened; open it again")
                self._opened = os.getpid(), _open(self._path)["images"]
            pixels, checksum = self._opened[1][key], self._checksums[key]
        except (OSError, IndexError) as error:
            raise DataError(f"{self.locate(key)}: {error}") from None
        if google_crc32c.value(pixels.tobytes()) != checksum:
            raise DataError(f"{self.locate(key)}: corrupt image, as its checksum doesn't match")
        return pixels


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _open(path: Path) -> h5py.File:
    # A packed file is never changed in place, and locks fail on many network drives. HDF5's
    # read-ahead buffer would fetch 64 kB for each image, which random reads never reuse.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, True)
    access.set_sieve_buf_size(0)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access), "r")


def _checksum(file: h5py.File) -> str:
    """Of all that says which image is which. Each image has a checksum of its own."""
    digest = hashlib.sha256(file["catalog"][()])
    digest.update(str(tuple(file["images"].shape)).encode())
    if "groups" in file:
        digest.update(file["groups"][:].tobytes())
    return digest.hexdigest()


def read_packed(path: Path) -> Catalog:
    try:
        with _open(path) as file:
            if file.attrs.get("format") != FORMAT:
                raise DataError(f"{path} is an HDF5 file, but not one that `cnaps pack` wrote")
            if file.attrs["version"] > VERSION:
                raise DataError(
                    f"{path} has format version {file.attrs['version']}, and this release reads up to "
                    f"{VERSION}; upgrade cnaps"
                )
            has_checksum = file.attrs["version"] > 1 or "checksum" in file.attrs
            if has_checksum and file.attrs.get("checksum") != _checksum(file):
                raise DataError(
                    f"{path} is corrupt: its classes, splits or groups don't match the checksum that format "
                    f"version {VERSION} keeps of them; pack it again"
                )
            about = json.loads(file["catalog"][()])
            groups = file["groups"][:] if "groups" in file else None
            store = PackedStore(path, file["images"].shape[-1], about["resize"], file["checksums"][:])
        entries = []
        for item in about["classes"]:
            keys = range(item["start"], item["stop"])
            codes = None if groups is None else groups[keys.start : keys.stop]
            entries.append(ClassEntry(item["name"], item["split"], keys, codes, tuple(item["ancestors"])))
        return Catalog(about["name"], entries, store, about["hierarchy"], "a packed file")
    except DataError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{path} is corrupt or not a packed dataset ({error})") from None


def write_packed(
    path: Path, catalog: Catalog, rows: Iterable[torch.Tensor | None], size: int, resize: str
) -> None:
    """Write a `[3, size, size]` row for each key of each entry in turn. `None` leaves that image out."""
    rows = iter(rows)
    total = sum(len(entry.keys) for entry in catalog.entries)
    classes, groups, count = [], [], 0
    step = max(1, _BLOCK_BYTES // (3 * int(size) ** 2))
    # Through a Python file, since HDF5's own writer crashes the process when the disk is full.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        # Neither chunked nor compressed, so that an image is one read and needs no index in memory.
        images = file.create_dataset("images", (total, 3, size, size), np.uint8)
        checksums = file.create_dataset("checksums", (total,), "<u4")
        for entry in catalog.entries:
            start = count
            kept: list[int] = []
            for first in range(0, len(entry.keys), step):
                positions = range(first, min(first + step, len(entry.keys)))
                block = {position: row.numpy() for position in positions if (row := next(rows)) is not None}
                if block:
                    span = slice(count, count + len(block))
                    images[span] = np.stack(list(block.values()))
                    checksums[span] = [google_crc32c.value(pixels.tobytes()) for pixels in block.values()]
                    kept += block.keys()
                    count = span.stop
            if not kept:
                continue
            if entry.groups is not None:
                groups.append(entry.groups[kept])
            place = {"split": entry.split, "ancestors": entry.ancestors, "start": start, "stop": count}
            classes.append({"name": entry.name} | place)
        if not classes:
            raise DataError(f"{catalog.name} has no readable images")
        if groups:
            file["groups"] = np.concatenate(groups).astype("<i8")
        about = {"name": catalog.name, "hierarchy": catalog.hierarchy, "resize": resize, "classes": classes}
        file["catalog"] = json.dumps(about)
        file.attrs.update(format=FORMAT, version=VERSION, checksum=_checksum(file))
