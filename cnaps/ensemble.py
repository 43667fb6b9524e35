"""Several trained models as one."""

from collections.abc import Iterable, Iterator
from typing import Any

from cnaps.classifier import Classifier
from cnaps.model import CNAPs
from cnaps.prediction import Prediction
from cnaps.uncertainty.held_out import HeldOut
from episodes.batches import Images, as_batch, labelled_batch
from episodes.classes import Label, Labels


class Ensemble:
    """Adapts and predicts like one model. Each member counts as one Monte Carlo sample.

    Args:
        models: One or more `CNAPs`, on any backbones.

    Raises:
        ValueError: If there are none, or one is no model.

    Examples:
        >>> from cnaps import CNAPs, Ensemble
        >>> ensemble = Ensemble([CNAPs.pretrained("resnet18"), CNAPs()])
        >>> ensemble.adapt("examples").predict("photos").labels
        ['1']
    """

    def __init__(self, models: Iterable[CNAPs]) -> None:
        self.models = list(models)
        if not self.models:
            raise ValueError("an ensemble needs at least one model")
        if not all(isinstance(model, CNAPs) for model in self.models):
            raise ValueError("an ensemble takes CNAPs models: open files with CNAPs.load first")

    def adapt(self, images: Images, labels: Labels | None = None, **options: Any) -> "EnsembleClassifier":
        """Each member's `CNAPs.adapt`, whose arguments it takes."""
        images, labels, options = _reusable(images, labels, options)
        return EnsembleClassifier([model.adapt(images, labels, **options) for model in self.models])


class EnsembleClassifier:
    """One task's classifiers, in `members`."""

    def __init__(self, members: list[Classifier]) -> None:
        members[0].task.check_classes("ensembles")
        self.members = members

    @property
    def classes(self) -> list[Label]:
        return self.members[0].classes

    @property
    def held_out(self) -> HeldOut:
        return HeldOut.mean([member.held_out for member in self.members])

    @property
    def copies(self) -> int:
        return max(member.copies for member in self.members)

    @property
    def groups(self) -> list[list[int]]:
        return self.members[0].groups

    def predict(self, images: Images, samples: int = 1, seed: int = 0, **options: Any) -> Prediction:
        """The mean of the members' predictions. It takes the options of `Classifier.predict`."""
        images, shares = as_batch(images), options.pop("shares", None)
        each = [member.predict(images, samples, seed + i, **options) for i, member in enumerate(self.members)]
        return Prediction.mean(each).with_shares(shares)

    def with_pile(self, pile: Images, seed: int = 0) -> "EnsembleClassifier":
        """Each member's `Classifier.with_pile`, for a pile of images."""
        pile = as_batch(pile)
        return EnsembleClassifier([member.with_pile(pile, seed) for member in self.members])

    def update(self, images: Images, labels: Labels | None = None, **options: Any) -> "EnsembleClassifier":
        """Each member's `Classifier.update`, whose arguments it takes."""
        images, labels, options = _reusable(images, labels, options)
        return EnsembleClassifier([member.update(images, labels, **options) for member in self.members])


def _reusable(
    images: Images, labels: Labels | None, options: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The same arguments, in a form that every member can read, which an iterator isn't."""
    images, labels, groups = labelled_batch(images, labels)
    options = {name: value for name, value in options.items() if value is not None}
    if (groups := options.get("groups", groups)) is not None:
        options["groups"] = list(groups) if isinstance(groups, Iterator) else groups
    return images, labels, options | ({"pile": as_batch(options["pile"])} if "pile" in options else {})
