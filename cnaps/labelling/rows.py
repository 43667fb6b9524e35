"""Labelling queries a batch at a time, with a row for each."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.classifier import Classifier
from cnaps.config.settings import Inference
from cnaps.embedder import Embedder
from cnaps.features.cache import FeatureCache
from cnaps.labelling.examples import AnyClassifier, LabelledFiles, members
from cnaps.labelling.features import FeatureReader, Item, Rows
from cnaps.prediction import Prediction
from episodes.batches import UNKNOWN, one_ahead
from episodes.classes import Label
from episodes.images import LazyImage

NEAREST = 4
# Re-adapting embeds the support set again for every batch, so its batches are large.
_READAPT_BATCH = 256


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


class Embedded(NamedTuple):
    """The readable queries' features [n, d] and, if there is an early exit, those of its small pass."""

    features: Tensor
    small: Tensor | None = None

    def under(self, embedder: Embedder, rows: Tensor) -> Tensor:
        return (self.small if embedder.side and self.small is not None else self.features)[rows]


class QueryReader:
    """One classifier's features of files: its early exit's where they will do, and else the full ones."""

    def __init__(self, classifier: Classifier, cache: FeatureCache, may_exit: bool) -> None:
        task, self._exit = classifier.task, classifier.early_exit if may_exit else None
        self.full = FeatureReader(task.embedder, cache)
        self._first = FeatureReader(self._exit.task.embedder, cache) if self._exit else self.full

    def start(self, items: Sequence[Item]) -> Callable[[], tuple[Rows, Rows]]:
        """Begin to decode, and return what gives the features, and those of the small pass."""
        decoded: dict[Item, Tensor] = {}
        first = self._first.start(items, decoded)

        def finish() -> tuple[Rows, Rows]:
            rows = first()
            if self._exit is None or not (readable := [item for item in items if not item.error]):
                return rows, {}
            stopped = set(
                compress(readable, self._exit.answers(self.full.stacked(readable, rows))[1].tolist())
            )
            hard = [item for item in readable if item not in stopped]
            return rows | self.full.start(hard, decoded)(), rows

        return finish

    def embedded(self, readable: Sequence[Item], rows: Rows, small: Rows) -> Embedded:
        features = self.full.stacked(readable, rows)
        return Embedded(features, self.full.stacked(readable, small) if small else None)


class Labeller:
    """Gives each query its row. Without `may_exit`, every query gets the full pass.

    Attributes:
        stopped_early: How many queries the first classifier's early exit has answered.
    """

    def __init__(
        self,
        classifier: AnyClassifier,
        inference: Inference,
        unknown_rate: float,
        cache: FeatureCache,
        examples: LabelledFiles,
        may_exit: bool = True,
    ) -> None:
        self._classifier, self._members, self._inference = classifier, members(classifier), inference
        self._readers = [
            QueryReader(each, cache, may_exit and inference.samples == 1) for each in self._members
        ]
        self.stopped_early = 0
        self._rate = None if self._members[0].held_out.novelty is None else unknown_rate
        self._of_no_class = {key for key, each in examples.by_content.items() if each.label == UNKNOWN}

    def reuse_pile(self, contents: Sequence[str | None]) -> None:
        """Spare the images that shaped the classifier a second pass, even without a cache."""
        for member, reader in zip(self._members, self._readers, strict=True):
            if (fitted := member.task.fitted) and fitted.examples.pile is not None:
                reader.full.known = dict(zip(contents, fitted.examples.pile, strict=True))

    def warn(self) -> None:
        """Say what the support set is too small for, or the saved classifier too old."""
        nothing = self._classifier.predict([])
        nothing.sets(self._inference.coverage)
        try:
            nothing.unknown()
        except ValueError as reason:
            warnings.warn(f"The column unknown stays empty, since {reason}", stacklevel=2)

    @property
    def columns(self) -> list[str]:
        """The fields of a row that mean something with these settings."""
        sampled = self._inference.samples > 1 or len(self._members) > 1
        return [name for name in Row._fields[:-2] if sampled or name != "mutual_information"]

    @property
    def batch_size(self) -> int:
        return _READAPT_BATCH if self._inference.readapt else self._members[0].chunk_size

    def each_batch(self, batches: Iterable[Sequence[Item]]) -> Iterator[list[Row]]:
        """The rows of each batch. The next one is decoded while the networks run."""
        started = ((batch, [reader.start(batch) for reader in self._readers]) for batch in batches)
        return (self.rows(batch, [finish() for finish in reads]) for batch, reads in one_ahead(started))

    def rows(self, batch: Sequence[Item], reads: list[tuple[Rows, Rows]]) -> list[Row]:
        """`reads` holds what each model's reader gave."""
        readable = [item for item in batch if item.error is None]
        features = [each.embedded(readable, *read) for each, read in zip(self._readers, reads, strict=True)]
        self.stopped_early += sum(row is reads[0][0][item] for item, row in reads[0][1].items())
        answers = self._answered(readable, features) if readable else iter(())
        return [
            Row(item.image.name, error=item.error, content=item.content) if item.error else next(answers)
            for item in batch
        ]

    def _predict(self, items: list[Item], features: list[Embedded]) -> Prediction:
        inference = self._inference
        if inference.samples > 1:
            images = [item.image for item in items]
            return self._classifier.predict(
                images, inference.samples, inference.seed, readapt=inference.readapt
            )
        pairs = zip(self._members, features, strict=True)
        return Prediction.mean(
            [
                each.predict_features(own.features)
                if own.small is None
                else each.predict_by(own.under, len(items))
                for each, own in pairs
            ]
        )

    def _answered(self, items: list[Item], features: list[Embedded]) -> Iterator[Row]:
        prediction = self._predict(items, features)
        with warnings.catch_warnings(action="ignore"):
            sets = prediction.sets(self._inference.coverage)
        classes = prediction.classes
        order = prediction.log_probs.argsort(dim=1, descending=True, stable=True)[:, :2]
        probs = prediction.probs.gather(1, order).tolist()
        novelty, information = (
            prediction.novelty.clamp(min=0).tolist(),
            prediction.mutual_information.tolist(),
        )
        unknown = [None] * len(items) if self._rate is None else prediction.unknown(self._rate).tolist()
        task = self._members[0].task
        width, own = task.embedder.frozen.width, features[0].features
        examples = (
            own[:0]
            if task.support is None or task.support.pixels is None
            else self._members[0].example_features
        )
        rows = torch.tensor(nearest(own[:, :width], examples[:, :width]), dtype=torch.int64)
        close = self._members[0].held_out.examples[rows].tolist()  # copies have no features of their own
        for i, (item, (first, second)) in enumerate(zip(items, order.tolist(), strict=True)):
            top_two = (classes[first], probs[i][0], classes[second], probs[i][1])
            trust = (sets[i], novelty[i], information[i])
            is_unknown = item.content in self._of_no_class or unknown[i]
            yield Row(item.image.name, *top_two, *trust, None, is_unknown, item.content, close[i])
