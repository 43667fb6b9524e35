"""Decoding a source once, into a file that gives fast episodes."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from episodes.errors import DataError
from episodes.files import atomic_path
from episodes.hints import Hints
from episodes.images import check_resize
from episodes.opening import read_catalog, report_skipped, whole_of
from episodes.outputs import Outputs
from episodes.sources.packed import write_packed
from episodes.sources.roots import PACKED_SUFFIXES


def pack(
    source: Any,
    out: str | os.PathLike[str],
    *,
    image_size: int,
    resize: str = "antialias",
    overwrite: bool = False,
    skip_corrupt: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
    distinct_labels: bool = False,
    verbose: bool = False,
) -> Path:
    """Write anything that `open_dataset` opens to one HDF5 file.

    The file keeps the name, classes, splits, groups and hierarchy, and gives the same episodes as
    the source does at this `image_size` and `resize`. It appears whole or not at all, and never
    replaces its own source. The arguments that aren't listed here are those of `open_dataset`.

    Args:
        out: The file, whose name ends in .h5 or .hdf5.
        image_size: The side of the stored images. Each takes 3 · image_size² bytes.
        resize: As for `Episodes`.
        overwrite: Whether a file that exists may be replaced.
        verbose: Print what was understood of the source before the work starts.

    Returns:
        The file's path.

    Raises:
        DataError: If the source can't be read, the file may not be replaced, or the disk is too small.

    Examples:
        >>> from episodes import open_dataset, pack
        >>> len(open_dataset(pack("examples", "examples.h5", image_size=16, overwrite=True)))
        12
    """
    check_resize(image_size or 0, resize)
    path = Path(out).expanduser()
    if path.suffix.lower() not in PACKED_SUFFIXES or path.is_dir():
        raise DataError(f"{path}: the output must be a file whose name ends in .h5 or .hdf5")
    try:
        outputs = Outputs([path], overwrite, inputs=[source], kind="packed")
        catalog = read_catalog(
            source,
            Hints(path_column, label_column, value_range, distinct_labels=distinct_labels, channels=channels),
        )
        outputs.protect(catalog.store.files())
    except (FileExistsError, ValueError) as error:
        raise DataError(str(error)) from None
    whole = whole_of(catalog)
    _check_room(path, len(whole), image_size)
    if verbose:
        print(whole.describe(), flush=True)
    problems: list[str] = []

    def rows(keys: Iterable[int]) -> Iterator[torch.Tensor | None]:
        for key in keys:
            try:
                yield catalog.store.pixels([key], image_size, resize)[0]
            except DataError as error:
                if not skip_corrupt:
                    raise
                problems.append(str(error))
                yield None

    bar = tqdm(catalog.all_keys(), f"packing {catalog.name}", unit="image", disable=None)
    with bar, outputs.together(), atomic_path(path) as partial:
        write_packed(partial, catalog, rows(bar), image_size, resize)
    report_skipped(catalog.name, problems)
    return path


def _check_room(path: Path, count: int, size: int) -> None:
    needed = count * 3 * int(size) ** 2
    free = shutil.disk_usage(next(folder for folder in path.absolute().parents if folder.exists())).free
    if needed > free:
        raise DataError(
            f"{path}: {count:,} images at {size} px take {needed / 1e6:,.1f} MB, and the disk has only "
            f"{free / 1e6:,.1f} MB of space left; lower image_size, or choose another disk"
        )
