"""An audit of a pile on disk: drawing it, telling that labels are that draw, and reporting its counts.

A hash of each image's place in the pile gives a random order, and an audit is the start of that order. So
any label file can be checked against it, and a larger audit keeps the labels of a smaller one.
The classifier's own examples are no part of that order, since it would flatter itself on them.
"""

import csv
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from cnaps.features.cache import digest
from cnaps.labelling.examples import LearnedLabel, is_readable
from cnaps.labelling.files import identity
from cnaps.labelling.queries import Queries
from cnaps.labelling.rows import Answer
from cnaps.storage.spreadsheet import as_text, open_csv
from cnaps.uncertainty.counts import Counts, Interval
from episodes.collecting import Labelled, column_by_image
from episodes.errors import DataError, some_of
from episodes.files import atomic_path
from episodes.hints import Hints
from episodes.images import LazyImage
from episodes.naming import UNKNOWN, as_seen

_HEADER = ["group", "class", "answers", "count", "low", "high"]
_HEADER += [f"{name}{end}" for name in ("precision", "recall") for end in ("", "_low", "_high")]


def in_random_order(pile: Queries, learned: LearnedLabel) -> Iterator[LazyImage]:
    """The readable images that are no examples."""
    root = _root(pile)
    ordered = sorted(pile, key=lambda each: digest("audit", _place(each.name, root)))
    return (image for image in ordered if is_readable(image) and learned(image) is None)


class Audit:
    """True labels that are known to be a random sample of this pile, or else a `DataError`.

    Args:
        by: "folder", or the column of the sources that holds the groups which get counts of their own.
    """

    def __init__(
        self,
        given: Labelled,
        pile: Queries,
        learned: LearnedLabel,
        sources: Sequence[Path],
        by: str | None,
        hints: Hints,
    ) -> None:
        self._labels = dict(zip(map(identity, given.images), given.labels, strict=True))
        if seen := sorted(image.name for image in given.images if learned(image) is not None):
            raise DataError(
                f"--audit has images that are examples too: {some_of(seen, 3)}. Use the classifier from "
                "before it learned them, or draw a new audit with the same --support and --classifier"
            )
        if foreign := sorted(self._labels.keys() - set(map(identity, pile))):
            raise DataError(
                f"--audit is of another pile, as --query lacks {some_of(foreign, 3)}. If the pile "
                "was moved, correct the audit's paths"
            )
        drawn = map(identity, islice(in_random_order(pile, learned), len(self._labels)))
        if lacking := [key for key in drawn if key not in self._labels]:
            raise DataError(
                f"--audit isn't the random sample of this pile, as it lacks {some_of(lacking, 3)}. "
                "Label every image that `cnaps suggest --audit` draws from the same --query, if need be as "
                f"{UNKNOWN}, and draw again if the pile has changed. Other labels can be scored with --truth"
            )
        self._pile, self._learned, self._root, self._by = pile, learned, _root(pile), by
        listed = (column_by_image(source, by, hints) for source in sources if by and by != "folder")
        self._groups = {identity(image): group for pairs in listed for image, group in pairs}

    def names(self, classes: Sequence[str]) -> list[str]:
        """What is counted: the classes, and the images of none if the audit has any."""
        known = {*map(as_seen, classes), UNKNOWN}
        if new := sorted({label for label in self._labels.values() if as_seen(label) not in known}):
            raise DataError(
                f"--audit has {some_of(new)}, and the classes are {some_of(classes)}: spell them so, "
                "label those images "
                f"{UNKNOWN}, or add other examples of them to --support"
            )
        return [*classes, *{UNKNOWN} & set(self._labels.values())]

    def report(self, answers: Iterable[Answer], classes: Sequence[str], level: float) -> tuple[str, list]:
        """In words, and as a table's rows. The pile's examples are added under their own labels."""
        names = self.names(classes)
        columns = {as_seen(name): column for column, name in enumerate(names)}
        given, truth, groups = [], [], []
        examples = [(image, self._learned(image)) for image in self._pile.labelled.values()]
        for image, row in (answer for answer in answers if not answer[1].error):
            if (label := self._learned(image)) is not None:
                examples.append((image, label))
                continue
            label = self._labels.get(identity(image))
            given.append(columns[as_seen(str(row.label))])
            truth.append(-1 if label is None else columns[as_seen(label)])
            groups += [self._group(image)] if self._by else []
        whole = Counts(names, np.array(given), np.array(truth), level, groups)
        tally, known = (
            Counter([*((None, k) for k in given), *zip(groups, given, strict=False)]),
            Counter[tuple](),
        )
        for image, label in examples:
            column = columns.get(as_seen(str(label)))
            known.update((group, column) for group in {None, self._group(image) if self._by else None})
        among = f", with the {len(examples):,} that have labels" if examples else ""
        lines = [f"Counts from an audit of {len(self._labels):,}{among}, and {level:.0%} intervals:"]
        rows: list[list] = []
        group: Any
        for group in (None, *sorted({*whole.by_group, *(group for group, _ in known)} - {None}, key=str)):
            counts = whole if group is None else whole.by_group.get(group)
            for k, name in enumerate(names):
                number = Interval(
                    *(known[group, k] + each for each in (counts[name] if counts else (0, 0, 0)))
                )
                shares = [counts.precision[name], counts.recall[name]] if counts else []
                cells = ("" if np.isnan(each) else round(each, 4) for each in (*number, *sum(shares, ())))
                rows.append([as_text(group or ""), as_text(name), tally[group, k], *cells])
                line = f"{name}: {number.estimate:,.0f} ({number.low:,} to {number.high:,})"
                if group is None:
                    line += f"; precision {_percent(shares[0])}, recall {_percent(shares[1])}"
                lines.append(f"  {line}" if group is None else f"  {group}, {line}")
        return "\n".join([*lines, f"Accuracy: {_percent(whole.accuracy)}"]), rows

    def _group(self, image: LazyImage) -> str:
        if self._by == "folder":
            return Path(_place(image.name, self._root)).parent.as_posix()
        return self._groups[identity(image)] or "(none)"


def write_counts(path: Path, rows: list[list]) -> None:
    with atomic_path(path) as partial, open_csv(partial) as file:
        csv.writer(file).writerows([_HEADER, *rows])


def _percent(share: Interval) -> str:
    return "not known" if np.isnan(share.estimate) else "{:.0%} ({:.0%} to {:.0%})".format(*share)


def _root(pile: Queries) -> str:
    """The folder above all its images, so that a folder and a table of the same files are one pile."""
    folders = {Path(image.name).parent for image in chain(pile, pile.labelled.values())}
    return os.path.commonpath([folder.resolve() for folder in folders or [Path()]])


def _place(name: str, root: str) -> str:
    """It stays the same when the pile is moved, or named by another path."""
    return Path(os.path.relpath(Path(name).parent.resolve() / Path(name).name, root)).as_posix()
