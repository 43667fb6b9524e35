"""The file that holds a model, a classifier or a checkpoint: safetensors, with a versioned JSON header."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from cnaps.config.limits import is_out_of_memory
from cnaps.storage.migrations import upgrade
from episodes.files import atomic_path
from episodes.outputs import Outputs

VERSIONS = {"model": 4, "classifier": 4, "checkpoint": 5, "outline": 1}

_MAX_HEADER = 100_000_000  # the format's own limit
_UNREADABLE = (
    SafetensorError,
    json.JSONDecodeError,
    UnicodeError,
    RecursionError,
    AttributeError,
    LookupError,
    TypeError,
)
_HOW_TO_OPEN = {
    "model": ": open it with CNAPs.load, or give it as --model",
    "classifier": ": open it with Classifier.load, or give it as --classifier",
}

Header = dict[str, Any]
Tensors = dict[str, Tensor]


def write(path: Path, kind: str, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """Write the file whole or not at all."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a file name, such as {path / kind}.safetensors")
    # Not even a plain `save` may replace the weights that the file refers to.
    backbone = header.get("backbone", {})
    Outputs([path], True, inputs=[backbone["name"]] if backbone.get("sha256") else [], kind="tensors")
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    # The checksum is of the header as a reader will see it, with lists for tuples and text for keys.
    header = json.loads(json.dumps({"format": kind, "format_version": VERSIONS[kind], **header}))
    text = json.dumps(header | {"crc32": _checksum(header, plain)})
    with atomic_path(path) as partial:
        partial.write_bytes(save(plain, {"cnaps": text}))


def read(path: Path, kind: str) -> tuple[Header, Tensors]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        header = _header(path)
        if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
            raise ValueError(f"{path} holds tensors, but is not a cnaps {kind}")
        if header.get("format") != kind:
            found = str(header.get("format"))
            raise ValueError(f"{path} is a cnaps {found}, not a {kind}{_HOW_TO_OPEN.get(found, '')}")
        if header["format_version"] > VERSIONS[kind]:
            raise ValueError(
                f"{path} has format version {header['format_version']}, and this cnaps reads up to "
                f"{VERSIONS[kind]}: upgrade cnaps"
            )
        # Copies, since the library's tensors lie in its buffer with any alignment.
        tensors = {name: tensor.clone() for name, tensor in load(path.read_bytes()).items()}
    except _UNREADABLE as error:
        raise ValueError(f"{path} is truncated, damaged or not a cnaps {kind} ({error})") from None
    is_checked = "crc32" in header or header["format_version"] != 1
    if is_checked and header.get("crc32") != _checksum(header, tensors):
        raise ValueError(f"{path} is damaged: its tensors or metadata don't match their checksum")
    with damage_blamed_on(path):
        upgrade(kind, header, tensors)
    return header, tensors


def saved_kind(path: Path) -> str | None:
    """A classifier's kind of task, or None for a file that `read` will refuse."""
    with suppress(OSError, *_UNREADABLE):
        return str(_header(path / "classifier.safetensors" if path.is_dir() else path).get("kind", "classes"))
    return None


def _header(path: Path) -> Any:
    """safetensors' own `safe_open` refuses a path that isn't UTF-8."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > min(_MAX_HEADER, path.stat().st_size):
            raise SafetensorError("its header is too large")
        return json.loads((json.loads(file.read(size)).get("__metadata__") or {}).get("cnaps", "null"))


def _checksum(header: Header, tensors: Tensors) -> int:
    """Version 1 covers the tensors' bytes alone. A later file that claims that version so fails its check."""
    checksum = 0
    if header["format_version"] != 1:
        entries = {name: value for name, value in header.items() if name != "crc32"}
        layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
        checksum = zlib.crc32(json.dumps([entries, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


@contextmanager
def damage_blamed_on(path: Path) -> Iterator[None]:
    """Turns what a missing or misshapen entry causes into an error that names the file."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The inverse of `with_prefix`: the tensors that have it, without it."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
