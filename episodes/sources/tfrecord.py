"""Random access to the images in a TFRecord file, without TensorFlow."""

import struct
from array import array
from dataclasses import replace
from pathlib import Path
from typing import IO

import google_crc32c
from google.protobuf import empty_pb2, message
from google.protobuf.unknown_fields import UnknownFieldSet
from PIL import Image

from episodes.catalog import Store
from episodes.errors import DataError
from episodes.hints import Hints
from episodes.images import LazyImage, decode

_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
_FOOTER = 4  # the payload's checksum
_STRIDE = 32  # one offset in this many is kept: all of Quick Draw's 50 million would take 400 MB a worker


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
