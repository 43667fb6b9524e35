"""The labelled images of several sources, and the classifier that they make."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from cnaps.classifier import Classifier
from cnaps.ensemble import Ensemble, EnsembleClassifier
from cnaps.features.cache import digest
from cnaps.labelling.copies import Record, is_sorted
from cnaps.labelling.files import content_of, identity
from cnaps.labelling.progress import counting_passes
from cnaps.model import CNAPs
from episodes.batches import UNKNOWN
from episodes.collecting import Labelled, find_unlabelled, read_labelled
from episodes.errors import DataError, counted, log, some_of
from episodes.finding import LABEL_SUFFIXES, is_image
from episodes.hints import Hints
from episodes.images import LazyImage, read_image
from episodes.labels.values import is_number
from episodes.naming import JOINED, as_seen, check_distinct

AnyClassifier = Classifier | EnsembleClassifier
LearnedLabel = Callable[[LazyImage], str | None]
"""The label under which an image is an example, if it is one."""

# The backbone is adapted to the first sources that hold this share of the examples.
_ADAPTING_SHARE = 0.25


class Example(NamedTuple):
    """A labelled image.

    Attributes:
        content: The image's digest.
        source: The position of the first source that has it.
        labelled_by: The source that its label comes from.
        is_listed: A label file names it.
    """

    image: LazyImage
    label: str
    content: str | None
    group: str | None
    source: int
    labelled_by: Path
    is_listed: bool


@contextmanager
def _learning() -> Iterator[None]:
    try:
        with counting_passes("adapting"):
            yield
    except DataError as error:
        raise DataError(f"{error}. Remove this example, or add --skip_corrupt") from None


@dataclass
class LabelledFiles:
    """Every labelled image by its `identity`, in the order of the sources, and a line on each source."""

    by_identity: dict[str, Example]
    descriptions: list[str]
    kind: str = "classes"

    def __str__(self) -> str:
        return "\n".join(f"Examples from {line}" for line in self.descriptions)

    @cached_property
    def support(self) -> list[Example]:
        """Those that belong to a class. Where images have several labels, having none is an answer too."""
        return [e for e in self.by_identity.values() if e.label != UNKNOWN or self.kind == "multi-label"]

    @cached_property
    def listed(self) -> set[str]:
        """The identities of those that a label file names, which are no queries."""
        return {key for key, example in self.by_identity.items() if example.is_listed}

    @cached_property
    def by_position(self) -> dict[int, Example]:
        """`support`, by the positions that the classifier knows them under."""
        return dict(enumerate(self.support))

    @cached_property
    def classes(self) -> list[str]:
        if self.kind == "multi-label":
            return sorted({name for example in self.support for name in label_of(example.label, self.kind)})
        return sorted({example.label for example in self.support})

    @cached_property
    def by_content(self) -> dict[str | None, Example]:
        return {example.content: example for example in self.by_identity.values() if example.content}

    def find(self, image: LazyImage, content: str | None) -> Example | None:
        """The example that is this image, or a copy of it."""
        return self.by_identity.get(identity(image)) or self.by_content.get(content)

    def adapting_count(self) -> int:
        """How many of the first examples adapt the backbone.

        Later sources only refit the head, so that a few corrections leave the cached features valid.
        """
        support, classes = self.support, set[str]()
        for count, example in enumerate(support):
            is_boundary = example.source != support[count - 1].source
            if is_boundary and len(classes) > 1 and count >= _ADAPTING_SHARE * len(support):
                return count
            classes.add(example.label)
        return len(support)

    @_learning()
    def adapt(self, models: Sequence[CNAPs], count: int, **options: Any) -> AnyClassifier:
        """Adapt the backbone to the first `count` examples with these options, and fit the head to all."""
        model, rest = Ensemble(models) if len(models) > 1 else models[0], self.support[count:]
        first = self._arguments(self.support[:count])
        if self.kind == "regression":
            return models[0].regress(values=first.pop("labels"), **first)
        classifier = model.adapt(**first, **options)
        return classifier.update(**self._arguments(rest)) if rest else classifier

    @_learning()
    def update(self, classifier: Classifier) -> Classifier:
        """A saved classifier with these examples too. One that it has under the same label counts once."""
        saved = classifier.task.learned("--support")[1]
        if self.kind != "classes":
            self.by_position = {}
            return classifier.update(**self._arguments(self.support))
        pairs = zip(saved.keys, saved.labels, strict=True)
        positions = dict(zip(pairs, saved.positions.tolist(), strict=True))
        spellings = {as_seen(str(name)): name for name in classifier.classes}
        new, self.by_position = list[Example](), {}
        for example in self.by_identity.values():
            key = pixel_key(classifier, example.image)
            label = spellings.get(as_seen(example.label), example.label)
            if isinstance(classifier.classes[0], int) and str(label).isdecimal():  # as saved from Python
                label = int(label)
            if label == UNKNOWN and key in saved.keys:
                raise ValueError(
                    f"{example.image} is now {UNKNOWN}, but a saved classifier can't forget an example: "
                    "give all the examples as --support, without --classifier"
                )
            if (key, label) in positions and not example.group:
                self.by_position[positions[key, label]] = example
            elif label != UNKNOWN:
                self.by_position[saved.given + len(new)] = example
                new.append(example._replace(label=label))  # type: ignore[arg-type]
        return classifier.update(**self._arguments(new)) if new else classifier

    def _arguments(self, examples: list[Example]) -> dict[str, Any]:
        images, groups = [each.image for each in examples], [each.group for each in examples]
        labels = [label_of(each.label, self.kind) for each in examples]
        return {"images": images, "labels": labels, "groups": groups if any(groups) else None}


def pixel_key(classifier: Classifier, image: LazyImage) -> str:
    """The key that the image has, or would have, among the classifier's examples."""
    return digest(classifier.task.embedder.pixels([image]).raw(slice(1))[0])


def label_of(text: str, kind: str) -> Any:
    """A label as files give it, in the form that Python takes for this kind of task."""
    if kind == "multi-label":
        return [] if text == UNKNOWN else text.split(JOINED)
    if kind == "regression" and not is_number(text):
        raise DataError(f"--task regression needs a label file of numbers, and one label is {text!r}")
    return float(text) if kind == "regression" else text


def members(classifier: AnyClassifier) -> list[Classifier]:
    return classifier.members if isinstance(classifier, EnsembleClassifier) else [classifier]


def read_source(source: Path, hints: Hints, unlabelled_as: str | None = None, **options: bool) -> Labelled:
    """`read_labelled`, with what we know about the files and folders that we wrote.

    Args:
        unlabelled_as: The label of a single image, and of the images of a folder without subfolders.
    """
    if unlabelled_as and (is_image(source) or _is_plain_folder(source)):
        images = list(find_unlabelled(source, hints, ordered=True))
        images = list(filter(is_readable, images)) if options.get("skip_corrupt") else images
        return Labelled(images, [unlabelled_as] * len(images), f"{source}: plain images")
    if source.is_file():
        with source.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(20) == "path,label\n":  # the column flags are for the user's tables
                hints = replace(hints, path_column=None, label_column=None, group_column=None)
    labelled = read_labelled(source, hints, **options)
    if hints.task in ("multi-label", "regression"):  # each number or mix of labels was counted as a class
        labelled = labelled._replace(description=re.sub(r"; [\d,]+ class(es)?,", ";", labelled.description))
    elif UNKNOWN in (names := set(labelled.labels)):
        every, real = (counted(len(names) - less, "class", "classes") for less in (0, 1))
        line = labelled.description.replace(f"; {every},", f"; {real} and {UNKNOWN},")
        labelled = labelled._replace(description=line)
    if not is_sorted(source):
        return labelled
    record = Record(source)
    labels = {as_seen(folder): label for folder, label in record.labels.items()}
    # Copies move when their labels change, so labels are kept under the originals' names.
    originals = {
        identity(LazyImage(str(record.root / copy.place))): copy.original
        for copy in record.copies.values()
        if content_of(LazyImage(copy.original)) == copy.content and record.is_unchanged(copy)
    }
    return labelled._replace(
        images=[replace(each, name=originals.get(identity(each), each.name)) for each in labelled.images],
        labels=[labels.get(as_seen(label), label) for label in labelled.labels],
    )


def _is_plain_folder(source: Path) -> bool:
    """Whether it has no subfolders, and no file that may label its images, as one that names any does."""
    inside = [each for each in source.glob("*") if each.name[0] not in "._"]
    if not source.is_dir() or any(each.is_dir() for each in inside):
        return False
    lists = [each for each in inside if each.suffix.lower() in LABEL_SUFFIXES]
    notes = " ".join(each.read_text("utf-8", "replace") for each in lists if each.suffix.lower() == ".txt")
    is_named = any(each.name in notes for each in inside if is_image(each))
    return not is_named and all(each.suffix.lower() == ".txt" for each in lists)


def is_readable(image: LazyImage) -> bool:
    with suppress(DataError):
        return bool(read_image(image, 32))
    return False


def read_examples(
    sources: Sequence[Path], hints: Hints, skip_corrupt: bool = False, unlabelled_as: str | None = None
) -> LabelledFiles:
    """An image that several sources have counts once. It and its copies take the label of the last."""
    found: dict[str, Example] = {}
    descriptions = []
    for position, source in enumerate(sources):
        labelled = read_source(source, hints, unlabelled_as, skip_corrupt=skip_corrupt, to_learn_from=True)
        descriptions.append(f"{labelled.description}. Took {counted(len(labelled.labels), 'label')}")
        spellings = {as_seen(each.label): each.label for each in found.values()}
        known, corrections = {each.content or key for key, each in found.items()}, dict[str, Example]()
        for image, given, group in zip_longest(labelled.images, labelled.labels, labelled.groups or ()):
            label, key, content = spellings.get(as_seen(given), given), identity(image), content_of(image)
            is_listed = (
                source.is_file()
                and not is_image(source)
                and (image.path is not None or source.suffix.lower() == ".csv")
            )
            new, picture = Example(image, label, content, group, position, source, is_listed), content or key
            # Relabelling would hide this contradiction from `adapt`, which names the others.
            if picture in known and (first := corrections.setdefault(picture, new)).label != label:
                both = f"{first.image} is {first.label}, {image} is {label}"
                raise DataError(f"{source} gives one picture two labels: {both}")
            if (old := found.get(key)) and old.source < position:
                found[key] = old._replace(group=group or old.group, is_listed=is_listed or old.is_listed)
            else:  # two links to one file, in one source, stay two examples
                found[f"{key}\0{len(found)}" if old else key] = new
        changed = []
        for key, old in found.items():
            if later := corrections.get(old.content or key):
                changed += [f"{old.image} ({old.label} is now {later.label})"] * (old.label != later.label)
                found[key] = old._replace(label=later.label, labelled_by=source)
        if changed:
            wins = counted(len(changed), "label")
            log.warning("%s: as the later source, it wins on %s: %s", source, wins, some_of(changed))
    check_spellings([example.label for example in found.values()], hints)
    if hints.group_column and not any(example.group for example in found.values()):
        raise DataError(f"--groups {hints.group_column}: no label file of --support has such a column")
    return LabelledFiles(found, descriptions, hints.task)


def check_spellings(labels: Iterable[str], hints: Hints) -> None:
    """Refuse labels of several sources that may be one class, unless they even look the same."""
    check_distinct([*map(as_seen, labels), UNKNOWN], hints)
