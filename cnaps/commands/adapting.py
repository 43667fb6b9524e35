"""What `cnaps suggest`, `predict` and `export` share: from their flags to a classifier."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cnaps.classifier import Classifier
from cnaps.commands.common import chosen_noise, set_up
from cnaps.commands.options.predict import Source
from cnaps.commands.options.shared import Machine, QuickMachine, Reading, Sampling
from cnaps.compute import ranks
from cnaps.config.settings import SHIPPED
from cnaps.embedder import runs_in_half
from cnaps.features.disk_cache import DiskCache, cache_folder
from cnaps.labelling.check import Check, check, section
from cnaps.labelling.descriptions import read_descriptions
from cnaps.labelling.examples import AnyClassifier, members, read_examples
from cnaps.labelling.piles import is_worth_a_pile, with_pile
from cnaps.labelling.progress import counting_passes
from cnaps.labelling.queries import Queries, find_queries
from cnaps.model import CNAPs
from cnaps.storage.models import MODEL_FILE, shipped_path
from episodes.errors import DataError, counted, some_of
from episodes.finding import expand_wildcards
from episodes.hints import Hints
from episodes.outputs import Outputs


class Adapting:
    """Reads the examples at once, so that a mistake in them shows before a model is loaded."""

    def __init__(
        self,
        task: Source,
        reading: Reading,
        machine: Machine,
        sampling: Sampling,
        outputs: Outputs,
        seed: int = 0,
    ) -> None:
        self._task, self._machine, self._sampling, self._outputs = task, machine, sampling, outputs
        self.hints = Hints(**reading.hints())
        hints = replace(self.hints, group_column=task.groups)
        self.examples = read_examples(paths(task.support), hints, task.skip_corrupt)
        self.check: Check | None = None
        self.pile_contents: list[str | None] = []
        self._seed = seed

    def names(self) -> dict[str, str] | None:
        given, classes = self._task.names, self.examples.classes
        if isinstance(given, str):
            return read_descriptions(Path(given).expanduser(), classes)
        return {name: name for name in classes} if given else None

    def models(self, cache: DiskCache) -> dict[str, CNAPs]:
        task, device, models = self._task, ranks.pick_device(self._machine.device), {}
        for name in task.model or SHIPPED[:1]:
            model = CNAPs.load(name, backbone=task.backbone)
            models[name] = set_up(model, self._machine, device, self._sampling, task.image_size)
            self._protect_backbone(model.backbone.origin)
            model.cache = cache if cache.max_bytes else None
        return models

    def classifier(
        self, cache: DiskCache, queries: Queries | None = None, always: bool = False
    ) -> AnyClassifier:
        """The task's classifier. The check of its examples is printed, and kept in `check`.

        Without --pile, the `queries` are the pile, if they are worth it or `always` is set.
        """
        if self._task.classifier is not None:
            classifier: AnyClassifier = self._loaded()
        else:
            with find_queries(paths(self._task.pile), self.hints) as pile:
                classifier = self._adapted(cache)
                if len(pile):
                    classifier = self._with_pile(classifier, pile, cache, "of --pile")
                elif queries and (always or is_worth_a_pile(classifier, len(queries))):
                    classifier = self._with_pile(classifier, queries, cache, "of the queries")
        cache.flush()
        self.check = check(classifier, self.examples)
        say(self.check.report)
        return classifier

    def _adapted(self, cache: DiskCache) -> AnyClassifier:
        examples, classes = self.examples, self.examples.classes
        if len(classes) < 2:
            has = f"only the class {classes[0]}" if classes else "no labelled images"
            raise DataError(f"{', '.join(self._task.support)} has {has}: at least two classes are needed")
        names, models, total = self.names(), self.models(cache), len(examples.support)
        say("\n".join(f"Examples from {line}" for line in examples.descriptions))
        say(f"Adapting {with_sizes(models)} to {total:,} examples of {len(classes)} classes")
        count = total if self._task.full_adaptation else examples.adapting_count()
        if count < total:
            say(f"The last {total - count:,} refit only the head. --full_adaptation adapts to them too")
        with counting_passes("adapting"):
            steps = self._task.steps
            classifier = examples.adapt(
                list(models.values()), count, names=names, steps=steps, seed=self._seed
            )
        if copies := classifier.copies:
            say(f"Found {counted(copies, 'copy', 'copies')} with the same pixels. Each image counts once")
        if groups := len({each.group for each in examples.support} - {None}):
            say(f"The label files name {counted(groups, 'group')}, and each is held out as a whole")
        found = ([examples.support[i] for i in group] for group in classifier.groups)
        alike = [some_of([str(e.image) for e in group]) for group in found if not all(e.group for e in group)]
        for line in section("Look-alikes, which all count and are held out together:", alike):
            say(line)
        if any(each.task.untuned for each in members(classifier)):
            say(f"Took {counted(steps, 'gradient step')} on FiLM. The check below is from before them")
        return classifier

    def _with_pile(
        self, classifier: AnyClassifier, pile: Queries, cache: DiskCache, whose: str
    ) -> AnyClassifier:
        classifier, self.pile_contents = with_pile(classifier, pile, cache, self._seed)
        if self.pile_contents:
            say(
                f"Shaped the classifier with {len(self.pile_contents):,} {whose}, so its answers rest on them"
            )
        else:
            say(f"Used none {whose} as a pile: this model gains nothing from one with these examples")
        return classifier

    def _loaded(self) -> Classifier:
        file, machine = str(self._task.classifier), self._machine
        classifier = Classifier.load(
            file, backbone=self._task.backbone, device=ranks.pick_device(machine.device)
        )
        embedder = classifier.task.embedder
        if isinstance(machine, QuickMachine) and machine.fast not in (None, embedder.frozen.is_fast):
            raise ValueError(
                f"{file} was saved {'without' if machine.fast else 'with'} --fast, and queries must go the "
                "same way as its examples: leave out --fast, or save it again from --support"
            )
        self._protect_backbone(embedder.frozen.origin)
        classifier.noise = chosen_noise(classifier.noise, self._sampling)
        classifier.chunk_size = machine.chunk_size or classifier.chunk_size
        for each in (
            classifier.task.embedder,
            *([classifier.early_exit.task.embedder] if classifier.early_exit else []),
        ):
            each.half_precision = runs_in_half(machine.precision, embedder.frozen)
        size = classifier.task.embedder.preprocessing.image_size
        say(f"Using {file} at {size} px, with {len(classifier.classes)} classes")
        return classifier

    def _protect_backbone(self, origin: object) -> None:
        """A saved file names its backbone's folder, so this input is known only once the file is open."""
        self._outputs.protect([getattr(origin, "name", None)])


def open_cache(task: Source) -> DiskCache:
    return DiskCache(cache_folder(), int(task.cache_gb * 1e9))


def with_sizes(models: dict[str, CNAPs]) -> str:
    return ", ".join(f"{name} at {model.image_size} px" for name, model in models.items())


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
