"""A row for each query, and the table of those rows."""

import csv
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from cnaps.config.settings import Inference
from cnaps.embedder import Embedder
from cnaps.labelling.examples import AnyClassifier, LabelledFiles, members
from cnaps.labelling.file_cache import File, FileCache
from cnaps.prediction import Prediction
from cnaps.storage.spreadsheet import as_text, open_csv
from episodes.batches import UNKNOWN
from episodes.classes import Label
from episodes.errors import some_of
from episodes.files import atomic_path
from episodes.images import LazyImage
from episodes.naming import JOINED, as_seen

NEAREST = 4
# Re-adapting embeds the support set again for every batch, so its batches are large.
_READAPT_BATCH = 256
_DECIMALS = 6
_ANY_SIZE = ("value", "low", "high")  # the user's own numbers, which fixed decimals may lose


class Row(NamedTuple):
    """One query's answer. An unreadable query has only its path and the error.

    The last three fields are no columns: the digest of its content, the positions of its nearest examples,
    and further cells by the names of their columns.
    """

    path: str
    label: Label | list[Label] | None = None
    confidence: float | None = None
    runner_up: Label | None = None
    runner_up_confidence: float | None = None
    prediction_set: list[Label] | None = None
    novelty: float | None = None
    mutual_information: float | None = None
    error: str | None = None
    unknown: bool | None = None
    content: str | None = None
    nearest: Sequence[int] = ()
    more: Mapping[str, Any] = {}

    @classmethod
    def of(cls, cells: Mapping[str, Any]) -> "Row":
        more = {name: cell for name, cell in cells.items() if name not in cls._fields}
        return cls(**{name: cells[name] for name in cells.keys() - more}, more=more)

    @property
    def text(self) -> str | None:
        """Its label or labels, as a label file has them."""
        if isinstance(self.label, list):
            return JOINED.join(map(str, self.label)) or UNKNOWN
        return None if self.label is None else str(self.label)

    @property
    def certainty(self) -> float:
        """Without a confidence, the most novel images are the least certain."""
        return -(self.novelty or 0.0) if self.confidence is None else self.confidence

    def cells(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-3], self, strict=False)) | dict(self.more)


@dataclass(frozen=True)
class Asked:
    """What the user asks of each answer. Classes are given by their names as text."""

    unknown_rate: float
    shares: Mapping[str, float] = field(default_factory=dict)
    recall: Mapping[str, float] = field(default_factory=dict)
    probabilities: bool = False


Answer = tuple[LazyImage, Row]


def nearest(features: Tensor, examples: Tensor, count: int = NEAREST) -> list[list[int]]:
    """For each row of features [n, d], the closest rows of examples [N, d], closest first."""
    cosines = features @ F.normalize(examples).T
    return cosines.topk(min(count, len(examples))).indices.tolist()


class Labeller:
    """Gives each query its row.

    Attributes:
        columns: The fields of a row that mean something with these settings.
    """

    def __init__(
        self,
        classifier: AnyClassifier,
        inference: Inference,
        asked: Asked,
        cache: FileCache,
        examples: LabelledFiles,
    ) -> None:
        self._classifier, self._members, self._inference = classifier, members(classifier), inference
        self._cache, self._examples = cache, examples
        self._rate = None if classifier.held_out.novelty is None else asked.unknown_rate
        self._shares = _by_class("--shares", asked.shares, classifier.classes) or None
        self._recall = _by_class("--recall", asked.recall, classifier.classes)
        self._probabilities = asked.probabilities
        self.batch_size = _READAPT_BATCH if inference.readapt else self._members[0].chunk_size
        table = self._table(nothing := classifier.predict([]))  # which says what the examples are too few for
        if inference.samples == 1 and len(self._members) == 1:
            table.pop("mutual_information", None)
        names = list(table)
        self.columns = ["path", *names[: (at := names.index("unknown"))], "error", *names[at:]]
        try:
            nothing.unknown()
        except ValueError as reason:
            warnings.warn(f"The column unknown stays empty, since {reason}", stacklevel=2)

    def _table(self, prediction: Prediction) -> dict[str, list]:
        prediction = prediction.with_shares(self._shares) if self._shares else prediction
        flags = {
            f"flagged_{name}": prediction.flagged(name, at).tolist() for name, at in self._recall.items()
        }
        return prediction.table(self._inference.coverage, self._rate, self._probabilities) | flags

    def each_batch(self, batches: Iterable[list[File]]) -> Iterator[list[Row]]:
        for batch in self._cache.decoded(batches, [each.task.embedder for each in self._members]):
            answers = self._answered([file for file in batch if not file.problem])
            yield [
                Row(f.name, error=f.problem, content=f.content) if f.problem else next(answers) for f in batch
            ]

    def _answered(self, files: list[File]) -> Iterator[Row]:
        inference, first_member = self._inference, self._members[0]
        features = first_member.directions.new_empty(len(files), first_member.task.embedder.frozen.width)

        def embed(is_first: bool, embedder: Embedder, rows: Tensor) -> Tensor:
            found = self._cache.embed(embedder, [files[row] for row in rows])
            if is_first:  # for the nearest examples. After an early exit, they are the small pass's
                features[rows] = found[:, : features.shape[1]]
            return found

        if inference.samples > 1:
            features = self._cache.embed(first_member.task.embedder, files)
            prediction = self._classifier.predict(
                files, inference.samples, inference.seed, readapt=inference.readapt
            )
        else:
            each = [m.predict_by(partial(embed, m is first_member), len(files)) for m in self._members]
            prediction = Prediction.mean(each) if len(each) > 1 else each[0]
        with warnings.catch_warnings(action="ignore"):
            table = self._table(prediction)
        for i, (file, closest) in enumerate(zip(files, self._nearest_examples(features), strict=True)):
            cells = {name: column[i] for name, column in table.items()}
            if (
                (example := self._examples.by_content.get(file.content))
                and example.label == UNKNOWN
                and self._examples.kind != "multi-label"
            ):
                cells["unknown"] = True
            yield Row.of(cells | {"path": file.name, "content": file.content, "nearest": closest})

    def _nearest_examples(self, features: Tensor) -> list[list[int]]:
        """Their positions. Copies have no features of their own, and saved examples have no files."""
        member = self._members[0]
        if member.task.embedder.patches:
            return [[] for _ in features]
        positions, width = member.held_out.examples.tolist(), member.task.embedder.frozen.width
        rows = [row for row, position in enumerate(positions) if position in self._examples.by_position]
        found = nearest(features[:, :width], member.example_features[rows, :width])
        return [[positions[rows[each]] for each in own] for own in found]


def _by_class(flag: str, values: Mapping[str, float], classes: Sequence[Label]) -> dict[Label, float]:
    spellings = {as_seen(str(name)): name for name in classes}
    if strangers := [name for name in values if as_seen(name) not in spellings]:
        raise ValueError(f"{flag} has {some_of(strangers)}, and the classes are {some_of(list(spellings))}")
    return {spellings[as_seen(name)]: value for name, value in values.items()}


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write the rows as they come, in the format that the suffix names. The file appears when it is whole."""
    with atomic_path(path) as partial:
        if path.suffix.lower() == ".jsonl":
            with partial.open("w", encoding="ascii", newline="\n") as lines:
                for cells in map(Row.cells, rows):
                    lines.write(
                        json.dumps({name: _rounded(name, cells.get(name)) for name in columns}) + "\n"
                    )
        else:
            with open_csv(partial) as file:
                _write_csv(file, columns, rows)


def print_table(stream: IO[str], columns: Sequence[str], rows: Iterable[Row]) -> None:
    try:
        _write_csv(stream, columns, rows, "\n")
        stream.flush()
    except BrokenPipeError:  # the reader has enough, as `head` does, and Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Row], ending: str = "\r\n") -> None:
    writer = csv.writer(file, lineterminator=ending)
    writer.writerow(columns)
    writer.writerows([_cell(name, cells.get(name)) for name in columns] for cells in map(Row.cells, rows))


def _rounded(name: str, value: Any) -> Any:
    return round(value, _DECIMALS) if isinstance(value, float) and name not in _ANY_SIZE else value


def _cell(name: str, value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.12g}" if name in _ANY_SIZE else f"{value:.{_DECIMALS}f}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = JOINED.join(map(str, value))
    return as_text(value) if isinstance(value, str) else value
