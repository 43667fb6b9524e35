"""Telling whether a backbone's weights in memory are still the same."""

import hashlib
import zlib

from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.config.parts import part_arguments

_SAMPLED = 256
_REMEMBERED = 64
_identities: dict[tuple, str] = {}


def checksum(backbone: Backbone) -> int:
    """Of every weight as float32, so that a move to another device or an exact cast doesn't change it."""
    value = 0
    for tensor in backbone.own_state().values():
        value = zlib.crc32(_bytes(tensor), value)
    return value


def identity(backbone: Backbone) -> str:
    """A hex digest of the backbone's kind, dtype and weights, for cache keys.

    The weights are read in full once. After that it takes milliseconds, for as long as they lie at the same
    addresses, torch has counted no write to them, and a sample of each is unchanged.
    """
    tensors = [*backbone.parameters(), *backbone.buffers()]
    kind = (type(backbone).__qualname__, part_arguments(backbone), backbone.stages, tensors[0].dtype)
    mode = ("fast", backbone.rounding, backbone.merges_tokens) if backbone.is_fast else ()
    others = [(type(each).__qualname__, each.preprocessing) for each in backbone.companions]
    digest = hashlib.sha256(repr((*kind, *mode, *others)).encode())
    for tensor in tensors:
        flat = tensor.detach().reshape(-1)
        digest.update(_bytes(flat[:: len(flat) // _SAMPLED | 1]))
    writes = [0 if tensor.is_inference() else tensor._version for tensor in tensors]  # noqa: SLF001
    key = (digest.digest(), *(tensor.data_ptr() for tensor in tensors), *writes)
    if key not in _identities:
        if len(_identities) >= _REMEMBERED:
            _identities.clear()
        for each in (backbone, *backbone.companions):
            digest.update(checksum(each).to_bytes(4))
        _identities[key] = digest.hexdigest()
    return _identities[key]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().float().cpu().contiguous().numpy().data
