"""Whether a model's figures would be honest: its run is finished, and the tested classes are new to it."""

from collections.abc import Sequence

from cnaps.evaluation.methods import Entrant
from episodes import Dataset, Episode
from episodes.errors import counted, some_of
from episodes.identity import marked_classes

_USES = {"train": "trained", "valid": "validated"}
_ASKED_FOR = {"train": ("train", "valid"), "valid": ("valid",)}  # what a split's name says of its classes


class HeldOut:
    """Raises ValueError for what wasn't asked for. The arguments are those of `evaluate`.

    Attributes:
        notes: A sentence on each thing that was let through.
    """

    def __init__(self, entrants: Sequence[Entrant], allow_seen: bool, allow_unfinished: bool) -> None:
        self._records = [(each.title, model.trained_on) for each in entrants for model in each.models]
        self._allow_seen = allow_seen
        self.notes: dict[object, str] = {}
        for title, record in self._records:
            if not record.get("finished", True):
                fact = f"{title!r} is from an unfinished run"
                if not allow_unfinished:
                    raise ValueError(
                        f"{fact}, so it is uncalibrated and may be untrained. Finish it with train --resume, "
                        "or add --allow_unfinished (allow_unfinished=True in Python)"
                    )
                self.notes[title] = f"{fact}."

    def check_dataset(self, dataset: Dataset) -> None:
        for title, record in self._records:
            for use in _USES:
                marks = record.get(use, [])
                if dataset.catalog.numbered:  # most arrays count their labels from 0, so only images tell
                    marks = [{"classes": dict(enumerate(each["classes"].values()))} for each in marks]
                seen = marked_classes(dataset, marks)
                self._found(title, use, dataset.name, seen, use in _ASKED_FOR.get(str(dataset.split), ()))

    def check_episode(self, episode: Episode) -> None:
        """A loaded task has only names to go by. Numbers are often dealt anew in each task."""
        for title, record in self._records:
            for use in _USES:
                marks = [each["classes"] for each in record.get(use, []) if each["name"] == episode.dataset]
                seen = [
                    name
                    for name in episode.classes
                    if not name.isdigit() and any(name in each for each in marks)
                ]
                self._found(title, use, episode.dataset, seen, False)

    def _found(self, title: str, use: str, dataset: str, seen: list[str], is_asked_for: bool) -> None:
        if not seen:
            return
        if not (is_asked_for or self._allow_seen):
            raise ValueError(
                f"{title!r} was {_USES[use]} on {counted(len(seen), 'class', 'classes')} that it would be "
                f"tested on in {dataset} ({some_of(seen)}). Give data that was held out from training, or "
                "the --split_seed that it was trained with. To test on them anyway, name their split with "
                "--split, or add --allow_seen (allow_seen=True in Python)"
            )
        self.notes[title, use, dataset] = f"{title!r} was {_USES[use]} on tested classes of {dataset}."
