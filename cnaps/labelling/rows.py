"""A row for each query, and the table of those rows."""

import csv
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from episodes.files import atomic_path
from episodes.images import LazyImage

NEAREST = 4
# Re-adapting embeds the support set again for every batch, so its batches are large.
_READAPT_BATCH = 256
_DECIMALS = 6


class Row(NamedTuple):
    """One query's answer. An unreadable query has only its path and the error.

    The last two fields are no columns: the digest of its content, and the positions of its nearest examples.
    """

    path: str
    label: Label | None = None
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
        rate: float,
        cache: FileCache,
        examples: LabelledFiles,
    ) -> None:
        self._classifier, self._members, self._inference = classifier, members(classifier), inference
        self._cache, self._examples = cache, examples
        self._rate = None if classifier.held_out.novelty is None else rate
        self.batch_size = _READAPT_BATCH if inference.readapt else self._members[0].chunk_size
        is_sampled = inference.samples > 1 or len(self._members) > 1
        self.columns = [name for name in Row._fields[:-2] if is_sampled or name != "mutual_information"]

    def warn(self) -> None:
        """Say what the support set is too small for, or the saved classifier too old."""
        nothing = self._classifier.predict([])
        nothing.sets(self._inference.coverage)
        try:
            nothing.unknown()
        except ValueError as reason:
            warnings.warn(f"The column unknown stays empty, since {reason}", stacklevel=2)

    def each_batch(self, batches: Iterable[list[File]]) -> Iterator[list[Row]]:
        for batch in self._cache.decoded(batches, [each.task.embedder for each in self._members]):
            answers = self._answered([file for file in batch if not file.problem])
            yield [
                Row(f.name, error=f.problem, content=f.content) if f.problem else next(answers) for f in batch
            ]

    def _answered(self, files: list[File]) -> Iterator[Row]:
        inference, first_member = self._inference, self._members[0]
        features = first_member.directions.new_empty(len(files), first_member.directions.shape[1])

        def embed(is_first: bool, embedder: Embedder, rows: Tensor) -> Tensor:
            found = self._cache.embed(embedder, [files[row] for row in rows])
            if is_first:  # for the nearest examples. After an early exit, they are the small pass's
                features[rows] = found
            return found

        if inference.samples > 1:
            features = self._cache.embed(first_member.task.embedder, files)
            prediction = self._classifier.predict(
                files, inference.samples, inference.seed, readapt=inference.readapt
            )
        else:
            prediction = Prediction.mean(
                [m.predict_by(partial(embed, m is first_member), len(files)) for m in self._members]
            )
        with warnings.catch_warnings(action="ignore"):
            sets = prediction.sets(inference.coverage)
        order = prediction.log_probs.argsort(dim=1, descending=True, stable=True)[:, :2]
        probs, classes = prediction.probs.gather(1, order).tolist(), prediction.classes
        novelty, information = (
            prediction.novelty.clamp(min=0).tolist(),
            prediction.mutual_information.tolist(),
        )
        unknown = [None] * len(files) if self._rate is None else prediction.unknown(self._rate).tolist()
        closest = self._nearest_examples(features)
        for i, (file, (first, second)) in enumerate(zip(files, order.tolist(), strict=True)):
            top_two = (classes[first], probs[i][0], classes[second], probs[i][1])
            example = self._examples.by_content.get(file.content)
            is_unknown = (example is not None and example.label == UNKNOWN) or unknown[i]
            trust = (sets[i], novelty[i], information[i])
            yield Row(file.name, *top_two, *trust, None, is_unknown, file.content, closest[i])

    def _nearest_examples(self, features: Tensor) -> list[list[int]]:
        """Their positions. Copies have no features of their own, and saved examples have no files."""
        member = self._members[0]
        positions, width = member.held_out.examples.tolist(), member.task.embedder.frozen.width
        rows = [row for row, position in enumerate(positions) if position in self._examples.by_position]
        found = nearest(features[:, :width], member.example_features[rows, :width])
        return [[positions[rows[each]] for each in own] for own in found]


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write the rows as they come, in the format that the suffix names. The file appears when it is whole."""
    records = ([getattr(row, name) for name in columns] for row in rows)
    with atomic_path(path) as partial:
        if path.suffix.lower() == ".jsonl":
            with partial.open("w", encoding="ascii", newline="\n") as lines:
                for record in records:
                    lines.write(json.dumps(dict(zip(columns, map(_rounded, record), strict=True))) + "\n")
        else:
            with open_csv(partial) as file:
                writer = csv.writer(file)
                writer.writerow(columns)
                writer.writerows(map(_cell, record) for record in records)


def _rounded(value: Any) -> Any:
    return round(value, _DECIMALS) if isinstance(value, float) else value


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.{_DECIMALS}f}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = " | ".join(map(str, value))
    return as_text(value) if isinstance(value, str) else value
