"""The page to label in: one offline file that holds its images, its styles and its script."""

import base64
import heapq
import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from cnaps.features.cache import FeatureCache, digest
from cnaps.labelling.check import Check
from cnaps.labelling.examples import AnyClassifier, LabelledFiles
from cnaps.labelling.files import absolute_name, content_of, private_path
from cnaps.labelling.overlays import PAGE_SIDE, overlays
from cnaps.labelling.progress import with_progress
from cnaps.labelling.rows import Answer, Row
from cnaps.labelling.truth import Comparison
from episodes.batches import UNKNOWN
from episodes.errors import DataError, counted
from episodes.hints import Hints
from episodes.images import LazyImage, read_image
from episodes.naming import JOINED

MAX_IMAGES = 5000
MAX_EXAMPLES = 500  # beside those that look mislabelled or are nearest to an image

_THUMBNAIL = 176
_UNREADABLE = 20
_SHOWN_FIELDS = ("label", "confidence", "runner_up", "runner_up_confidence", "unknown", "novelty", "nearest")


@dataclass
class Gallery:
    """What a page shows.

    Attributes:
        hints: The range and the channels under which the model reads images.
        pile: The sources of the images. Pages of one pile look after each other's edits.
        commands: What to run once the labels are saved: a purpose, and a line that the file's path completes.
        shown: The images to label. Their `nearest` are positions in the support set or, without a classifier,
            in this list.
        heat_maps: JPEG files of the first of those images, each under its heat map.
    """

    title: str
    examples: LabelledFiles
    hints: Hints
    check: Check | None = None
    comparison: Comparison | None = None
    pile: Sequence[Path] = ()
    commands: Sequence[tuple[str, str]] = ()
    lead: str = ""
    download: str = "labels"
    shown: list[Answer] = field(default_factory=list)
    heat_maps: Sequence[bytes] = ()
    unreadable: int = 0
    first_unreadable: list[Row] = field(default_factory=list)

    def show_least_certain(self, answers: Iterable[Answer]) -> None:
        """Take the answers that are known to be wrong, and then the least certain, in constant memory."""
        total, truths = 0, self._truths

        def is_readable(answer: Answer) -> bool:
            nonlocal total
            row, total = answer[1], total + 1
            self.unreadable += bool(row.error)
            if row.error and self.unreadable <= _UNREADABLE:
                self.first_unreadable.append(row)
            return not row.error

        def priority(answer: Answer) -> tuple[bool, float]:
            row = answer[1]
            return truths.get(row.path, row.text) == row.text, row.certainty

        kept = heapq.nsmallest(MAX_IMAGES, filter(is_readable, answers), priority)
        self.shown = sorted(kept, key=lambda answer: answer[1].certainty)
        order = "most novel" if self.examples.kind == "one-class" else "least certain"
        self.lead = f"{counted(len(kept), 'image')}, {order} first."
        if left_out := total - self.unreadable - len(kept):
            self.lead += f" The page leaves out the {left_out:,} most certain, which the table has."

    def explain(self, classifier: AnyClassifier, count: int) -> None:
        """Make the heat maps of the first `count` images."""
        first = self.shown[: 0 if self.examples.kind == "multi-label" else count]  # a map is of one label
        self.heat_maps = [jpeg for _, jpeg in overlays(classifier, first, len(first), PAGE_SIDE)]

    def write(self, path: Path, cache: FeatureCache) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("cnaps.labelling"), autoescape=True, undefined=jinja2.StrictUndefined
        )
        page = environment.get_template("gallery.html.jinja").render(
            gallery=self,
            folder=Path.cwd(),
            report="\n".join(
                str(part) for part in (self.comparison, self.check and self.check.report) if part
            ),
            data=self._data(cache),
        )
        images = [image for image, _ in self.shown] + [example.image for example in self.examples.support]
        with private_path(path, images) as file:
            file.write_text(page, encoding="utf-8", errors="backslashreplace")

    @property
    def _truths(self) -> dict[str, str]:
        truths = self.comparison.truths if self.comparison else {}
        if self.check and self.examples.kind == "one-class":  # every fault is none of the classes
            return {path: name if name in self.check.classes else UNKNOWN for path, name in truths.items()}
        return truths

    def _data(self, cache: FeatureCache) -> dict[str, Any]:
        """What the page's script reads."""
        items = [
            _picture(image, row.content, cache, self.hints)
            | {name: getattr(row, name) for name in _SHOWN_FIELDS}
            | {"label": row.text, "runner_up": None if row.runner_up is None else str(row.runner_up)}
            | {"truth": self._truths.get(row.path)}
            for image, row in with_progress(self.shown, "making the page", len(self.shown))
        ]
        for item, jpeg in zip(items, self.heat_maps, strict=False):
            item["heat"] = _data_url(jpeg)
        classes = self.check.classes if self.check else self.examples.classes
        earlier = [(absolute_name(e.image), e.label) for e in self.examples.by_identity.values()]
        paths = sorted(str(item["path"]) for item in items)
        # The key of the edits in the browser's storage, so that a page written again keeps them.
        key = digest(self.title, *classes, *paths, repr(earlier))[:32]
        confusions = self.comparison.confusions if self.comparison and self.examples.kind == "classes" else {}
        return {
            "id": key,
            "pile": digest(*sorted(map(os.path.realpath, self.pile)))[:32],
            "commands": self.commands,
            "confusions": [[*pair, count] for pair, count in sorted(confusions.items())],
            "title": self.title,
            "items": items,
            "examples": self._example_cards(cache),
            "suspects": list(self.check.suspects) if self.check else [],
            "classes": classes,
            "none": UNKNOWN,
            "joined": JOINED if self.examples.kind == "multi-label" else None,
            "earlier": earlier,
            "download": f"{self.download}-{len(self.examples.descriptions) + 1}-{key[:4]}",
        }

    def _example_cards(self, cache: FeatureCache) -> dict[int, dict[str, Any]]:
        suspects = self.check.suspects if self.check else {}
        nearest = {position for _, row in self.shown if row.label is not None for position in row.nearest}
        cards = {
            position: _picture(example.image, example.content, cache, self.hints) | {"label": example.label}
            for count, (position, example) in enumerate(self.examples.by_position.items())
            if count < MAX_EXAMPLES or position in nearest or position in suspects
        }
        for position, name in suspects.items():
            cards[position]["looks_like"] = name
        return cards


def _picture(image: LazyImage, content: str | None, cache: FeatureCache, hints: Hints) -> dict[str, Any]:
    return {
        "path": absolute_name(image),
        "name": os.path.basename(image.name),  # noqa: PTH119
        "url": image.path and not (hints.value_range or hints.channels) and image.path.absolute().as_uri(),
        "picture": _thumbnail(image, content, cache, hints),
    }


def _thumbnail(image: LazyImage, content: str | None, cache: FeatureCache, hints: Hints) -> str | None:
    key = f"thumbnail {_THUMBNAIL} {content} {hints}"
    jpeg = cache.get_bytes(key) if content else None
    if jpeg is None:
        try:
            small = read_image(image, _THUMBNAIL, hints=hints)
        except DataError:  # it has gone since it was labelled
            return None
        small.thumbnail((_THUMBNAIL, _THUMBNAIL))
        small.save(buffer := io.BytesIO(), "JPEG", quality=70)
        jpeg = buffer.getvalue()
        if content == content_of(image):
            cache.put_bytes(key, jpeg)
    return _data_url(jpeg)


def _data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
