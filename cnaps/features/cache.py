"""The feature cache and its memory store. `Embedder.embed` is the one way from pixels through it.

`DiskCache` is the disk store, and `FileCache` spares the decoding of files that the cache has seen.
"""

import hashlib
from collections import OrderedDict

import torch
from torch import Tensor


class FeatureCache:
    """Keeps features in memory, so that tasks which share images and an adapted backbone embed them once.

    Assign one to `model.cache`. Another store overrides `get` and `put`.

    Args:
        max_bytes: Past this, the features that were used longest ago are dropped.

    Examples:
        >>> from cnaps import CNAPs, FeatureCache
        >>> model = CNAPs.pretrained("resnet18")
        >>> model.cache = FeatureCache(max_bytes=100_000_000)
        >>> model.embed("photos").equal(model.embed("photos"))  # the second call runs no network
        True
    """

    def __init__(self, max_bytes: int = 2 << 30) -> None:
        self.max_bytes = max_bytes
        self.rows: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0

    def get(self, key: str) -> Tensor | None:
        """One image's features [d], or None."""
        if key in self.rows:
            self.rows.move_to_end(key)
        return self.rows.get(key)

    def put(self, key: str, features: Tensor) -> None:
        """Keep one image's features [d]."""
        if key not in self.rows:
            self.rows[key] = features.detach().cpu().clone()
            self._bytes += features.nbytes
        while self._bytes > self.max_bytes:
            self._bytes -= self.rows.popitem(last=False)[1].nbytes

    def get_bytes(self, key: str) -> bytes | None:
        """What `put_bytes` kept, or None."""
        found = self.get(key)
        return None if found is None else found.numpy().tobytes()

    def put_bytes(self, key: str, data: bytes) -> None:
        """Keep something other than features, such as a thumbnail."""
        self.put(key, torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def flush(self) -> None:
        """Make what was put last. In memory there is nothing to do."""


def digest(*values: Tensor | str) -> str:
    """The SHA-256 of texts and tensors, shapes included, in hex."""
    hashed = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            hashed.update(f"{value.dtype}{tuple(value.shape)}".encode())
            hashed.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            hashed.update(f"{len(value)}:{value}".encode(errors="surrogatepass"))
    return hashed.hexdigest()
