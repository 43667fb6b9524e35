"""Random access to the images in a TFRecord file, without TensorFlow."""

import struct
from array import array
from functools import cache
from pathlib import Path
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from episodes.errors import DataError

_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
_FOOTER = 4  # the payload's checksum
_STRIDE = 32  # one offset in this many is kept: all of Quick Draw's 50 million would take 400 MB a worker


class RecordFile:
    """The file is open only during a read, so any number of these cost one descriptor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets = array("q", [0])

    def locate(self, position: int) -> str:
        return f"{self.path}, record {position}"

    def image_bytes(self, position: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                length = self._seek(file, position)
                payload, checksum = file.read(length), file.read(_FOOTER)
            if len(checksum) < _FOOTER:
                raise DataError("the file is cut short")
            if _masked_crc(payload) != int.from_bytes(checksum, "little"):
                raise DataError("corrupt record, as its checksum doesn't match")
            for feature in _example_type().FromString(payload).features.feature:
                if feature.key == b"image" and feature.value.bytes_list.value:
                    return feature.value.bytes_list.value[0]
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


@cache
def _example_type() -> Any:
    """The part of `tf.train.Example` that leads to bytes, in a pool apart from TensorFlow's."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, str | None]]] = {
        "BytesList": [("value", many, None)],
        "Feature": [("bytes_list", one, "BytesList")],
        "Entry": [("key", one, None), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for name, fields in messages.items():
        described = schema.message_type.add(name=name)
        for number, (field_name, label, inner) in enumerate(fields, 1):
            kind = field.TYPE_MESSAGE if inner else field.TYPE_BYTES
            described.field.add(name=field_name, number=number, label=label, type=kind, type_name=inner)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
