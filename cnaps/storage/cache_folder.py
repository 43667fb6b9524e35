"""Where a user's features, graphs and outlines are kept between commands."""

import os
from functools import cache
from importlib.metadata import version
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cnaps")
    return Path(os.path.expanduser(os.environ.get("CNAPS_CACHE") or usual))  # noqa: PTH111  # never raises


@cache
def library_versions() -> str:
    """A part of every key, since other code may compute otherwise."""
    return " ".join(map(version, ("cnaps", "onnxruntime", "pillow", "timm", "torch", "transformers")))
