"""Pictures of where the evidence for each answer lies."""

import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from cnaps.features.cache import digest
from cnaps.heat_maps import overlay
from cnaps.labelling.examples import AnyClassifier, members
from cnaps.labelling.files import identity, private_path
from cnaps.labelling.progress import with_progress
from cnaps.labelling.rows import Answer
from cnaps.labelling.sorting import plain_name
from episodes.images import LazyImage, read_image
from episodes.outputs import check_writable

PAGE_SIDE = 384
FILE_SIDE = 1024

_BATCH = 8
_MAP_SIDE = 128


def overlays(
    classifier: AnyClassifier, answers: Iterable[Answer], total: int, side: int
) -> Iterator[tuple[LazyImage, bytes]]:
    """Each readable image, and a JPEG of it under its label's heat map. An ensemble's is the mean."""
    readable = (answer for answer in with_progress(answers, "heat maps", total) if not answer[1].error)
    while batch := list(islice(readable, _BATCH)):
        images = [image for image, _ in batch]
        labels: Any = [row.label for _, row in batch] if members(classifier)[0].task.has_classes else None
        maps = [each.explain(images, labels, size=_MAP_SIDE) for each in members(classifier)]
        for image, *heats in zip(images, *maps, strict=True):
            picture = read_image(image, side, hints=members(classifier)[0].task.embedder.preprocessing.hints)
            picture.thumbnail((side, side))
            overlay(picture, torch.stack(heats).mean(0)).save(buffer := io.BytesIO(), "JPEG", quality=80)
            yield image, buffer.getvalue()


def check_folder(folder: Path, may_replace: bool, inputs: Iterable[Path]) -> None:
    """Overlays among the inputs would come back as queries or examples."""
    if clash := next((each for each in inputs if folder.resolve().is_relative_to(each.resolve())), None):
        raise ValueError(f"--overlays {folder} lies in {clash}: choose another place")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--overlays takes a folder, and {folder} is a file")
    if not may_replace and any(folder.glob("*")):
        raise FileExistsError(f"{folder} already has files: choose another place, or add --overwrite")
    check_writable(folder)


def write_overlays(folder: Path, pictures: Iterable[tuple[LazyImage, bytes]]) -> None:
    """A file's name ends in a digest of its image's path, so it can only replace that image's own overlay."""
    for image, jpeg in pictures:
        name = f"{plain_name(Path(image.name).name)}.{digest(identity(image))[:8]}.jpg"
        with private_path(folder / name, [image]) as partial:
            partial.write_bytes(jpeg)
