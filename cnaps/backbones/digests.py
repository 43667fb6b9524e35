"""Telling whether a backbone's weights in memory are still the same."""

import hashlib
import zlib
from itertools import chain

from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.config.parts import part_arguments

_SAMPLED = 256
_REMEMBERED = 64
_identities: dict[tuple, tuple[str, int]] = {}


def checksum(backbone: Backbone) -> int:
    """Of every weight as float32, so that a move to another device or an exact cast doesn't change it."""
    value = 0
    for tensor in backbone.own_state().values():
        value = zlib.crc32(_bytes(tensor), value)
    return value


def identity(backbone: Backbone) -> str:
    """What tells a backbone with its companions from any other, for cache keys."""
    others = [f"{own_identity(each)} {each.preprocessing}" for each in backbone.companions]
    return " ".join([own_identity(backbone), *others])


def is_as_published(backbone: Backbone) -> bool:
    """Whether we built it and its companions, and their weights are as they were read."""
    return all(
        each.origin
        and type(each).__module__.startswith("cnaps.")
        and each.origin.checksum in (None, _digests(each)[1])
        for each in (backbone, *backbone.companions)
    )


def own_identity(backbone: Backbone) -> str:
    return backbone.known_identity or _digests(backbone)[0]


def _digests(backbone: Backbone) -> tuple[str, int]:
    """A hex digest of the backbone's kind, dtype and weights, and their `checksum`.

    The weights are read in full once. After that it takes milliseconds, for as long as they lie at the same
    addresses, torch has counted no write to them, and a sample of each is unchanged.
    """
    named = chain(backbone.named_parameters(), backbone.named_buffers())
    tensors = [tensor for name, tensor in named if not name.startswith("companions.")]
    kind = (
        type(backbone).__qualname__,
        part_arguments(backbone),
        backbone.stages,
        [each.dtype for each in tensors[:1]],
    )
    digest = hashlib.sha256(repr(kind).encode())
    for tensor in tensors:
        flat = tensor.detach().reshape(-1)
        digest.update(_bytes(flat[:: len(flat) // _SAMPLED | 1]))
    writes = [0 if tensor.is_inference() else tensor._version for tensor in tensors]  # noqa: SLF001
    key = (digest.digest(), *(tensor.data_ptr() for tensor in tensors), *writes)
    if key not in _identities:
        if len(_identities) >= _REMEMBERED:
            _identities.clear()
        digest.update((whole := checksum(backbone)).to_bytes(4))
        _identities[key] = digest.hexdigest(), whole
    return _identities[key]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().float().cpu().contiguous().numpy().data
