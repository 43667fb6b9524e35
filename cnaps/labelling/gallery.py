"""The gallery: one offline page of the least certain images in each class."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import jinja2

from cnaps.inputs import Label
from cnaps.labelling.rows import Row
from episodes.files import atomic_path
from episodes.images import read_image

_PER_CLASS = (6, 48)
_PER_PAGE = 1200
_UNREADABLE = 20


class Gallery:
    """Counts the rows that pass through `watch`, and keeps a bounded number of them."""

    def __init__(self, classes: Sequence[Label]) -> None:
        fewest, most = _PER_CLASS
        self.per_class = max(fewest, min(most, _PER_PAGE // len(classes)))
        self.counts: Counter[Label] = Counter()
        self.least_certain: dict[Label, list[Row]] = {name: [] for name in classes}
        self.unreadable = 0
        self.first_unreadable: list[Row] = []

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if row.label is None:
                self.unreadable += 1
                if self.unreadable <= _UNREADABLE:
                    self.first_unreadable.append(row)
            else:
                self.counts[row.label] += 1
                kept = self.least_certain[row.label]
                bisect.insort(kept, row, key=lambda each: each.confidence or 0.0)
                del kept[self.per_class :]
            yield row

    def write(self, path: Path, check: str) -> None:
        """Write the page, with the text of the examples' `check` at its end."""
        from cnaps.evaluation.report import _thumbnail  # which loads matplotlib

        packages = ("cnaps.labelling", "cnaps.evaluation")
        environment = jinja2.Environment(
            loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in packages]),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        page = environment.get_template("gallery.html.jinja").render(
            gallery=self, check=check, thumbnail=partial(_thumbnail, lambda _, image: read_image(image))
        )
        with atomic_path(path) as file:
            file.write_text(page, encoding="utf-8", errors="backslashreplace")
