"""A task's support set with more examples."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cnaps.adaptation.copies import (
    Contents,
    Groups,
    declared_groups,
    distinct_examples,
    name_contradictions,
    name_of,
    shared_among_copies,
)
from cnaps.adaptation.support import one_hot
from cnaps.embedder import Embedder
from episodes.batches import Images
from episodes.classes import Labels, as_labels
from episodes.errors import some_of

if TYPE_CHECKING:
    from cnaps.task import Task


def updated(
    task: Task, images: Images, labels: Labels, groups: Groups | None, condition: Callable[..., Task] | None
) -> Task:
    """The task of the old examples and these. Without `condition`, only the head is fitted again."""
    support, new, given = task.kept_support("updating"), task.pixels(images, reused=True), as_labels(labels)
    if len(new) != len(given):
        raise ValueError(f"there are {len(new)} images but {len(given)} labels")
    if support.pixels is None or support.origins is None:
        raise ValueError("updating needs the support images, and this task has only their features")
    old, before = len(support.targets), support.origins
    pixels = task.pixels([*support.pixels.images, *new.images])
    every = [*(task.classes[column] for column in support.targets.argmax(1).tolist()), *given]
    columns, contents = one_hot(every, pixels)[1].argmax(1), Contents.of(pixels)
    declared = shared_among_copies(contents.keys, [*before.declared, *declared_groups(groups, len(new))])

    rows = _not_corrected(contents, columns.tolist(), old)
    if corrected := {contents.keys[i] for i in set(range(old)).difference(rows)}:
        again = [name_of(images, i) for i, key in enumerate(contents.keys[old:]) if key in corrected]
        message = f"{len(again)} of these images were examples already: the new label wins ({some_of(again)})"
        warnings.warn(message, stacklevel=5)
    small = None if contents.thumbnails is None else contents.thumbnails[rows]
    origins, numbers = distinct_examples(
        Contents([contents.keys[row] for row in rows], small),
        columns[rows],
        [declared[row] for row in rows],
        support.general_head.merges_copies,
    )
    among_new = ([rows[i] - old for i in each if rows[i] >= old] for each in origins.contradictions)
    if not task.reads_features:
        name_contradictions((each for each in among_new if len(each) > 1), images, given)
    kept = torch.tensor(rows)[origins.positions]
    every, positions = [every[row] for row in kept.tolist()], before.given + torch.arange(len(new))
    positions = torch.cat([before.positions, positions])
    origins = origins._replace(
        positions=positions[kept],
        given=before.given + len(new),
        copies=before.copies + origins.copies,
        contradictions=(),
    )

    def joined(embedder: Embedder, features: Tensor) -> Tensor:
        more = [embedder.embed(new, task.chunks, task.cache)] if len(new) else []
        return torch.cat([features, *more])[kept]

    if condition is None:
        untuned = support.untuned and support.untuned._replace(features=joined(*support.untuned))
        changes = {"pixels": pixels.select(kept), "origins": origins, "untuned": untuned}
        result = task.refit(joined(task.embedder, support.features), every, numbers, **changes)
    else:
        options = task.options | ({"groups": origins.declared} if any(origins.declared) else {})
        result = condition(pixels.select(kept).images, every, **options)
        result.noise, result.chunks, result.preprocessing = task.noise, task.chunks, task.preprocessing
        result.support = replace(result.kept_support("updating"), origins=origins)
    result.labelling = replace(result.labelling, container=task.labelling.container)
    return result


def _not_corrected(contents: Contents, columns: list[int], old: int) -> list[int]:
    """All positions but those of the old examples that came again with another label."""
    keys = contents.keys
    latest = dict(zip(keys[old:], columns[old:], strict=True))
    if contents.thumbnails is None:
        # A row of features that many examples have is a common value, and no one item to correct.
        counts = Counter(keys[:old])
        latest = {key: column for key, column in latest.items() if counts[key] == 1}
    return [i for i, column in enumerate(columns) if i >= old or latest.get(keys[i], column) == column]
