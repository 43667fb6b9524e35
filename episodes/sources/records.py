"""A Meta-Dataset folder: `dataset_spec.json` and a TFRecord file for each class, without TensorFlow."""

import json
import struct
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import google_crc32c
from google.protobuf import empty_pb2, message
from google.protobuf.unknown_fields import UnknownFieldSet
from PIL import Image

from episodes.catalog import Catalog, ChainStore, ClassEntry, Hierarchy, Store
from episodes.errors import DataError
from episodes.hints import Hints
from episodes.images import LazyImage, decode
from episodes.naming import SPLITS

SPEC = "dataset_spec.json"
_KINDS: dict[str, Hierarchy] = {
    "DatasetSpecification": "flat",
    "BiLevelDatasetSpecification": "two-level",
    "HierarchicalDatasetSpecification": "dag",
}
_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
_FOOTER = 4  # the payload's checksum
_STRIDE = 32  # one offset in this many is kept: all of Quick Draw's 50 million would take 400 MB a worker


def read_records(folder: Path, hints: Hints | None = None) -> Catalog:
    try:
        return _catalog(folder, json.loads((folder / SPEC).read_bytes()), hints or Hints())
    except json.JSONDecodeError as error:
        raise DataError(f"{folder / SPEC} is not valid JSON: {error}") from None
    except KeyError as error:
        raise DataError(f"{folder / SPEC} is not a whole Meta-Dataset spec: it has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{folder / SPEC} is not a valid Meta-Dataset spec: {error}") from None


def _catalog(folder: Path, spec: dict[str, Any], hints: Hints) -> Catalog:
    if spec["__class__"] not in _KINDS:
        raise ValueError(f"its kind is {spec['__class__']!r}, not one of {', '.join(_KINDS)}")
    hierarchy = _KINDS[spec["__class__"]]
    pattern = spec.get("file_pattern", "{}.tfrecords")
    if pattern.count("{}") != 1:
        raise ValueError(f"its file pattern is {pattern!r}, and only one file for each class can be read")
    uses = Counter(spec["class_names"].values())
    entries, files, start = [], [], 0
    for class_id, (split, ancestors) in enumerate(_places(spec, hierarchy)):
        name = spec["class_names"][str(class_id)]
        keys = (split.upper(), name) if hierarchy == "dag" else (str(class_id),)
        count = _count(spec, "images_per_class", *keys)
        if count > 0:
            unique = str(name) if uses[name] == 1 else f"{name} ({class_id})"
            entries.append(ClassEntry(unique, split, range(start, start + count), ancestors=ancestors))
            files.append(RecordFile(folder / pattern.replace("{}", str(class_id)), hints))
            start += count
    if not entries:
        raise ValueError("it lists no images")
    store = ChainStore(files, (len(entry.keys) for entry in entries))
    return Catalog(spec["name"] or folder.name, entries, store, hierarchy, "Meta-Dataset records")


def _places(spec: dict[str, Any], hierarchy: Hierarchy) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the split and the ancestors of each class, in order of class id."""
    done = 0  # superclasses, or leaves of the DAG
    for split in SPLITS:
        key = split.upper()
        if hierarchy == "flat":
            yield from [(split, ())] * _count(spec, "classes_per_split", key)
        elif hierarchy == "two-level":
            for _ in range(_count(spec, "superclasses_per_split", key)):
                name = spec["superclass_names"][str(done)]
                yield from [(split, (name,))] * _count(spec, "classes_per_superclass", str(done))
                done += 1
        else:
            nodes = spec["split_subgraphs"][key]
            parents = {node["wn_id"]: node["parents_ids"] for node in nodes}
            for _ in range(sum(not node["children_ids"] for node in nodes)):
                yield split, tuple(sorted(_above(spec["class_names"][str(done)], parents)))
                done += 1


def _count(spec: dict[str, Any], *keys: str) -> int:
    value: Any = spec
    for key in keys:
        value = value[key]
    if type(value) is not int or value < 0:
        raise ValueError(f"{'.'.join(keys)} is {json.dumps(value)}, and must be a count such as 12")
    return value


def _above(node: str, parents: dict[str, list[str]]) -> set[str]:
    return set(parents[node]).union(*(_above(parent, parents) for parent in parents[node]))


class RecordFile(Store):
    """The file is open only during a read, so any number of these cost one descriptor."""

    decodes = False

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self._hints = path, hints
        self._offsets = array("q", [0])

    def image(self, key: int) -> Image.Image:
        # TensorFlow ignores EXIF rotation, and published results are on the pixels that it gives.
        return decode(self._image_bytes(key), self.locate(key), self._hints, rotate=False)

    def locate(self, key: int) -> str:
        return f"{self.path}, record {key}"

    def lazy(self, key: int) -> LazyImage:
        return replace(super().lazy(key), hints=self._hints)

    def listed(self, key: int) -> int | None:
        return None if key else self.path.stat().st_size

    def files(self) -> list[str]:
        return [str(self.path)]

    def absent(self, key: int) -> str | None:
        return None if self.path.is_file() else str(self.path)

    def fingerprint(self, key: int) -> int | None:
        try:
            return google_crc32c.value(self._image_bytes(key))
        except DataError:  # whoever reads the image reports that
            return None

    def _image_bytes(self, position: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                length = self._seek(file, position)
                payload, checksum = file.read(length), file.read(_FOOTER)
            if len(checksum) < _FOOTER:
                raise DataError("the file is cut short")
            if _masked_crc(payload) != int.from_bytes(checksum, "little"):
                raise DataError("corrupt record, as its checksum doesn't match")
            # In a tf.train.Example: features (1), a map (1) from a name (1) to bytes_list.value (2, 1, 1).
            for entry in _fields(payload, 1, 1):
                if _fields(entry, 1) == [b"image"] and (values := _fields(entry, 2, 1, 1)):
                    return values[0]
            raise DataError("the record has no 'image' feature")
        except (DataError, OSError, message.DecodeError) as error:
            raise DataError(f"{self.locate(position)}: {error}") from None

    def _seek(self, file: IO[bytes], position: int) -> int:
        """Move to a record's payload from the nearest known offset, and return its length."""
        mark = min(position // _STRIDE, len(self._offsets) - 1)
        offset = self._offsets[mark]
        for current in range(mark * _STRIDE, position + 1):
            if current == len(self._offsets) * _STRIDE:
                self._offsets.append(offset)
            file.seek(offset)
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise DataError("the file is cut short, or has fewer records than dataset_spec.json says")
            length, checksum = _HEADER.unpack(header)
            if _masked_crc(header[:8]) != checksum:
                raise DataError(f"corrupt file, as the checksum of record {current}'s length doesn't match")
            offset += _HEADER.size + length + _FOOTER
        return length


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _fields(data: bytes, *numbers: int) -> list[bytes]:
    """What lies at a path of field numbers in a protobuf message, which so needs no schema."""
    if not numbers:
        return [data]
    fields = UnknownFieldSet(empty_pb2.Empty.FromString(data))
    inner = [
        field.data for field in fields if field.field_number == numbers[0] and isinstance(field.data, bytes)
    ]
    return [value for each in inner for value in _fields(each, *numbers[1:])]
