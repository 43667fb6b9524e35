"""What `cnaps suggest`, `predict` and `export` share: from their flags to a classifier."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cnaps.backbones.base import Backbone
from cnaps.classifier import Classifier
from cnaps.commands.common import chosen_noise, set_up
from cnaps.commands.options.predict import Source
from cnaps.commands.options.shared import Machine, QuickMachine, Reading, Sampling
from cnaps.compute import ranks
from cnaps.config.settings import SHIPPED
from cnaps.embedder import runs_in_half
from cnaps.labelling.check import Check, check, section
from cnaps.labelling.descriptions import read_descriptions
from cnaps.labelling.examples import AnyClassifier, check_spellings, members, pixel_key, read_examples
from cnaps.labelling.file_cache import FileCache
from cnaps.labelling.files import content_of
from cnaps.labelling.piles import is_worth_a_pile, with_pile
from cnaps.labelling.queries import Queries, find_queries
from cnaps.model import CNAPs
from cnaps.other_tasks import image_size_for
from cnaps.storage.container import saved_kind
from cnaps.storage.models import MODEL_FILE, shipped_path
from episodes.errors import DataError, counted, log, some_of
from episodes.finding import expand_wildcards
from episodes.hints import Hints
from episodes.images import LazyImage
from episodes.labels.values import is_number
from episodes.outputs import Outputs


class Adapting:
    """Reads the examples at once, so that a mistake in them shows before a model is loaded.

    Attributes:
        cache: Close it at the end.
        check: That of the classifier's examples, once `classifier` has made it,
        piled: and how many images of a pile have shaped it.
    """

    def __init__(
        self,
        task: Source,
        reading: Reading,
        machine: Machine,
        sampling: Sampling,
        outputs: Outputs,
        seed: int = 0,
        unlabelled_as: str | None = None,
    ) -> None:
        self._task, self._machine, self._sampling, self._outputs = task, machine, sampling, outputs
        self.kind = kind_of(task)
        self.hints, self._seed, self.piled = Hints(**reading.hints(), task=self.kind), seed, 0
        unlabelled_as = "good" if self.kind == "one-class" else unlabelled_as
        hints = replace(self.hints, group_column=task.groups)
        self.examples = read_examples(paths(task.support), hints, task.skip_corrupt, unlabelled_as)
        self.check: Check | None = None
        self.cache = FileCache(task.cache_gb)

    def models(self) -> list[CNAPs]:
        task, device, models = self._task, ranks.pick_device(self._machine.device), {}
        for name in task.model or SHIPPED[:1]:
            model = CNAPs.load(name, backbone=task.backbone, lazy=device.type == "cpu" and not task.steps)
            models[name] = set_up(model, self._machine, device, self._sampling, task.image_size)
            self._protect_backbones(model.backbone)
            model.cache = self.cache
        sizes = (f"{name} at {image_size_for(model, self.kind)} px" for name, model in models.items())
        say(f"Using {', '.join(sizes)}")
        return list(models.values())

    def classifier(self, queries: Queries | None = None, always: bool = False) -> AnyClassifier:
        """The task's classifier. The check of its examples is printed.

        Without --pile, the `queries` are the pile, if they are worth it or `always` is set.
        """
        task = self._task
        with find_queries(paths(task.pile), self.hints) as pile:
            loaded = self.saved
            classifier = self._learned(loaded) if task.support or not loaded else loaded
            # A saved classifier answers as it was saved, unless it learns, and it keeps any pile that it has.
            fitted = members(classifier)[0].task.fitted
            is_open = bool(
                task.support and self.kind == "classes" and fitted and fitted.examples.pile is None
            )
            if len(pile):
                classifier = self._with_pile(classifier, pile, "of --pile")
            elif queries and (always or (is_open and is_worth_a_pile(classifier, len(queries)))):
                classifier = self._with_pile(classifier, queries, "of the queries")
        self.cache.flush()
        self.check = check(classifier, self.examples)
        say(self.check.report)
        return classifier

    def _learned(self, loaded: Classifier | None) -> AnyClassifier:
        examples = self.examples
        if loaded:
            check_spellings([*map(str, loaded.classes), *examples.classes], self.hints)
            say(f"{examples}\nRefitting its head with {counted(len(examples.support), 'example')}")
        classifier = examples.update(loaded) if loaded else self._adapted()
        if copies := classifier.copies:
            say(f"Found {counted(copies, 'copy', 'copies')} with the same pixels. Each image counts once")
        if groups := len({each.group for each in examples.support} - {None}):
            say(f"The label files name {counted(groups, 'group')}, and each is held out as a whole")
        found = (
            [examples.by_position[i] for i in group if i in examples.by_position]
            for group in classifier.groups
        )
        alike = [some_of([str(e.image) for e in group]) for group in found if not all(e.group for e in group)]
        for line in section("Look-alikes, which all count and are held out together:", alike):
            say(line)
        return classifier

    def _adapted(self) -> AnyClassifier:
        task, examples = self._task, self.examples
        classes, total = examples.classes, len(examples.support)
        if self.kind == "one-class" and len(classes) != 1:
            raise DataError(
                f"--task one-class takes good examples alone, and these have {some_of(classes) or 'none'}"
            )
        if self.kind == "classes" and len(classes) < 2:
            has = f"only the class {classes[0]}" if classes else "no labelled images"
            raise DataError(
                f"{', '.join(task.support)} has {has}: at least two classes are needed. "
                "For departures from one, add --task one-class"
            )
        if self.kind == "classes" and 2 * len(classes) > total > 5 and all(map(is_number, classes)):
            log.warning(
                "Each of these numbers is taken for a class. To predict a number, add --task regression"
            )
        names = read_descriptions(task.names, classes) if isinstance(task.names, str) else task.names
        models = self.models()
        of = f"of {len(classes)} classes" if self.kind == "classes" else f"for a {self.kind} task"
        say(f"{examples}\nAdapting to {total:,} examples {of}")
        count = total if task.full_adaptation or self.kind != "classes" else examples.adapting_count()
        if count < total:
            say(f"The last {total - count:,} refit only the head. --full_adaptation adapts to them too")
        classifier = examples.adapt(models, count, names=names or None, steps=task.steps, seed=self._seed)
        if any(each.task.embedder.untuned for each in members(classifier)):
            say(f"Took {counted(task.steps, 'gradient step')} on FiLM. The check below is from before them")
        return classifier

    def _with_pile(self, classifier: AnyClassifier, pile: Queries, whose: str) -> AnyClassifier:
        classifier, self.piled = with_pile(classifier, pile, self.cache, self._seed)
        if self.piled:
            say(f"Shaped the classifier with {self.piled:,} {whose}, so its answers rest on them")
        else:
            say(f"Used none {whose} as a pile: this model gains nothing from one with these examples")
        return classifier

    def learned_label(self, image: LazyImage) -> str | None:
        """The label under which the image or a copy is an example, in --support or the saved classifier."""
        if example := self.examples.find(image, content_of(image)):
            return example.label
        if self.saved and (support := self.saved.task.support):
            with suppress(DataError):
                if (key := pixel_key(self.saved, image)) in support.keys:
                    return str(support.labels[support.keys.index(key)])
        return None

    @cached_property
    def saved(self) -> Classifier | None:
        """That of --classifier, as its file has it."""
        if self._task.classifier is None:
            return None
        file, machine = self._task.classifier, self._machine
        classifier = Classifier.load(
            file, backbone=self._task.backbone, device=ranks.pick_device(machine.device)
        )
        task, early = classifier.task, classifier.early_exit
        frozen = task.embedder.frozen
        if isinstance(machine, QuickMachine) and machine.fast not in (None, frozen.is_fast):
            raise ValueError(
                f"{file} was saved {'without' if machine.fast else 'with'} --fast, and queries must go the "
                "same way as its examples: leave out --fast, or save it again from --support"
            )
        self._protect_backbones(frozen)
        others = (
            task.embedder.untuned,
            task.most_film and task.most_film.embedder,
            early and early.task.embedder,
        )
        for embedder in filter(None, (task.embedder, *others)):
            embedder.half_precision, embedder.cache = runs_in_half(machine.precision, frozen), self.cache
        classifier.noise = chosen_noise(classifier.noise, self._sampling)
        classifier.chunk_size = machine.chunk_size or classifier.chunk_size
        size = task.embedder.preprocessing.image_size
        of = f"with {len(classifier.classes)} classes" if task.has_classes else f"for a {self.kind} task"
        say(f"Using {file} at {size} px, {of}")
        return classifier

    def _protect_backbones(self, backbone: Backbone) -> None:
        """A saved file names its backbone's folder, so this input is known only once the file is open."""
        self._outputs.protect(
            [getattr(each.origin, "name", None) for each in (backbone, *backbone.companions)]
        )


def kind_of(task: Source) -> str:
    """What --task says, or the saved classifier."""
    saved = task.classifier and saved_kind(Path(task.classifier).expanduser())
    if saved and task.task not in (None, saved):
        raise ValueError(f"{task.classifier} was saved for --task {saved}")
    return saved or task.task or "classes"


def refuse_other_kinds(task: Source, command: str) -> None:
    if (kind := kind_of(task)) != "classes":
        raise ValueError(f"`cnaps {command}` serves tasks of classes, and not --task {kind}")


def paths(names: Iterable[str]) -> list[Path]:
    return [Path(name).expanduser() for name in expand_wildcards(names)]


def output_path(flag: str, name: str | None, *suffixes: str) -> Path | None:
    if name is not None and Path(name).suffix.lower() not in suffixes:
        raise ValueError(f"{flag} takes a file whose name ends in {' or '.join(suffixes)}, not {name!r}")
    return None if name is None else Path(name).expanduser()


def model_files(task: Source) -> list[Path]:
    """The files and folders that the flags for the model may name."""
    names = (task.classifier, task.backbone, task.names, *task.model)
    given = [Path(name).expanduser() for name in names if isinstance(name, str)]
    return [*given, *(path / MODEL_FILE for path in given), *map(shipped_path, SHIPPED)]


def checked_outputs(files: Iterable[Path | None], overwrite: bool, task: Source, *inputs: object) -> Outputs:
    inputs = (*inputs, *paths(task.support + task.pile), *model_files(task))
    return Outputs(files, overwrite, inputs=inputs, kind="labels")


def say(text: str) -> None:
    """Print text with users' names in it, which the terminal's encoding may lack."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
