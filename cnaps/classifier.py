"""A classifier: a task that answers with probabilities, sets and novelty."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cnaps.adaptation.support import Groups, Support
from cnaps.backbones.opening import BackboneSource
from cnaps.compute.chunks import Chunks, without_autocast
from cnaps.config.limits import check_limits
from cnaps.embedder import Embedder
from cnaps.feature_tasks import feature_task
from cnaps.features.pixels import Pixels
from cnaps.heat_maps import heat_maps
from cnaps.interop.display import SHOWN, classifier_html
from cnaps.interop.hub import HubMixin
from cnaps.prediction import Answers, Prediction, Shares, checked_shares
from cnaps.sampling import sampled_answers
from cnaps.saving import stored_task, task_state
from cnaps.storage import container
from cnaps.storage.container import Header, Tensors, under, with_prefix
from cnaps.suggestions import suggested
from cnaps.task import Task
from cnaps.uncertainty import Noise
from cnaps.uncertainty.held_out import HeldOut
from cnaps.uncertainty.held_out_scores import HeldOutScores
from cnaps.uncertainty.selection import is_embedded
from episodes.batches import Images, is_features, labelled_batch
from episodes.classes import Label, Labels

Embed = Callable[[Embedder, Tensor], Tensor]
"""Gives the features [n, d] under an embedder, on its device, of the queries at some positions [n]."""


class Classifier(HubMixin):
    """A backbone and a head that are adapted to one task. `CNAPs.adapt` makes one.

    Attributes:
        task: What `CNAPs.condition` returned.
        held_out: The examples, each answered by a head that never saw it: `accuracy` and `suspects()`.
        early_exit: With `fast`, the small pass for easy queries, if there is one. Set None to drop it.
        noise: The Monte Carlo method that sampling uses unless it is given another.
        chunk_size: Images that go through the network at once. It changes memory, not results.

    Examples:
        >>> from cnaps import Classifier, CNAPs
        >>> classifier = CNAPs.pretrained("resnet18").adapt("examples")
        >>> classifier.classes, classifier.copies, classifier.held_out.accuracy
        (['0', '1', '2', '3'], 0, 1.0)
        >>> classifier.suggest("photos", 1), classifier.explain("photos").shape
        ([0], torch.Size([1, 24, 24]))
        >>> classifier.save("four.safetensors")
        >>> Classifier.load("four.safetensors").update("photos", ["new"]).predict("photos").labels
        ['new']
    """

    _kind = "classifier"
    early_exit: Any = None

    @without_autocast()
    def __init__(self, task: Task, stored: Tensors | None = None) -> None:
        """`stored` holds a file's tensors, which spare it the held-out answers."""
        if not isinstance(task, Task):
            raise ValueError(f"condition must return a cnaps.Task, not a {type(task).__name__}")
        if stored is None:
            fitted, support = task.learned("a new classifier")
            self.directions = fitted.directions
            held_out = fitted.held_out.among(support.positions)
        else:
            answers: dict[str, Any] = under("held_out", stored)
            self.directions, held_out = (
                stored["directions"],
                (HeldOut if task.has_classes else HeldOutScores)(**answers),
            )
        self.task, self.held_out = task, task.likelihood.judged(held_out)

    @classmethod
    def suits(cls, task: Task) -> bool:
        """Whether `of` should make this subclass for the task."""
        return False

    @classmethod
    def of(cls, task: Task, stored: Tensors | None = None) -> Self:
        """The classifier of a task that `CNAPs.condition` gave."""
        return next((kind for kind in cls.__subclasses__() if kind.suits(task)), cls)(task, stored)

    @classmethod
    @torch.no_grad()
    def from_features(
        cls, features: Any, labels: Labels, *, groups: Groups | None = None, pile: Any = None, seed: int = 0
    ) -> Self:
        """Make a classifier from another model's embeddings, with no backbone and no download.

        It takes features wherever another classifier takes images. Their offset and scale don't matter.

        Args:
            features: [N, d], as a tensor, an array or a table of numbers. Column names are honoured.
            labels: N integers or N strings.
            groups: As in `CNAPs.adapt`. Give near copies, such as a burst's frames, one group.
            pile: Unlabelled features [P, d]. They are used below five shots.
            seed: Picks the pile's sample.

        Raises:
            ValueError: If there are fewer than two classes, the lengths differ, or a value isn't finite.

        Examples:
            >>> from cnaps import Classifier
            >>> classifier = Classifier.from_features([[0, 1], [1, 1], [8, 9], [9, 9]], ["a", "a", "b", "b"])
            >>> prediction = classifier.predict([[1, 2], [8.5, 9], [50, -50]])
            >>> prediction.labels[:2], prediction.unknown()[1:].tolist()
            (['a', 'b'], [False, True])
        """
        check_limits({"seed": seed})
        task = feature_task(features, labels, groups)
        return cls(task if pile is None else task.with_pile(pile, seed))

    def __repr__(self) -> str:
        return f"Classifier({self.task.summary})"

    def _repr_html_(self) -> str:
        support, examples = self.task.support, (self.task.support.labels if self.task.support else [])
        return classifier_html(
            repr(self), self.classes, self.held_out.accuracy, examples, support.pixels if support else None
        )

    @property
    def classes(self) -> list[Label]:
        """The sorted labels, which the columns of a prediction follow."""
        return self.task.classes

    @property
    def copies(self) -> int:
        """How many of the examples had the pixels and the label of another, and so count once."""
        return self.task.support.copies if self.task.support else 0

    @property
    def groups(self) -> list[list[int]]:
        """The positions of the examples in each group that is held out together, declared or found."""
        if (support := self.task.support) is None or (numbers := support.find_groups()) is None:
            return []
        return sorted(
            support.positions[numbers == each].tolist() for each in (numbers.bincount() > 1).nonzero()
        )

    @property
    def example_features(self) -> Tensor:
        """The examples' features [N, d] or, where a file has none, the classes' directions [way, d]."""
        return self.task.fitted.examples.features if self.task.fitted else self.directions

    @property
    def noise(self) -> Noise:
        return self.task.noise

    @noise.setter
    def noise(self, noise: Noise) -> None:
        self.task = replace(self.task, noise=noise)

    @property
    def chunk_size(self) -> int:
        return self.task.embedder.chunks.size

    @chunk_size.setter
    def chunk_size(self, size: int) -> None:
        self.task = replace(self.task, embedder=self.task.embedder.changed(chunks=Chunks(size)))

    @torch.no_grad()
    @without_autocast()
    def predict(
        self,
        images: Images,
        samples: int = 1,
        seed: int = 0,
        *,
        noise: Noise | None = None,
        readapt: bool = False,
        transductive: bool = False,
        shares: Shares | None = None,
    ) -> Prediction:
        """Label images. An image's answer doesn't depend on the others, unless `transductive` is set.

        Args:
            images: Paths, PIL images or a tensor [Q, 3, H, W].
            samples: Above 1, the answer is the mean over this many noisy networks.
            seed: Picks those networks.
            noise: Replaces the classifier's Monte Carlo method for this call.
            readapt: Each noisy network also embeds the support set and gets its own head.
            transductive: Use these images as the pile, as `adapt(..., pile=images)` would.
            shares: Each class's share or count in such a pile, if you know them. Probabilities, sets and
                labels follow, which gains accuracy and loses some of the rare classes' recall.

        Returns:
            The answers for the Q images, in their order. Other kinds of task give an `Inspection`, `Tags`
            or an `Estimate`.

        Raises:
            ValueError: If an image can't be read, or the options can't be combined.
        """
        if samples < 1:
            raise ValueError(f"samples must be at least 1, not {samples}")
        if samples == 1 and (readapt or noise is not None):
            raise ValueError("noise and readapt take effect only with samples above 1")
        if samples > 1 and transductive:
            raise ValueError("transductive refinement and sampling can't be combined")
        check_limits({"samples": samples, "seed": seed})
        if samples > 1 or transductive or shares is not None:
            self.task.check_classes("samples, shares and transductive refinement")
        pixels = self.task.embedder.pixels(images, reused=readapt)
        if shares is not None:  # before any image is embedded
            checked_shares(shares, self.task.likelihood.classes)
        if not len(pixels):
            return self._unasked if shares is None else self._unasked.with_shares(shares)
        if transductive:
            self.task.learned("transductive refinement")  # refused before any image is embedded
            features = self.embed(pixels)
            prediction = self.with_pile(features).predict_features(features)
        elif samples == 1:
            prediction = self._prediction(
                Answers.joined(map(self._answer_images, self.task.embedder.in_chunks(pixels)))
            )
        else:
            prediction = self._prediction(
                *sampled_answers(
                    self.task, self.directions, pixels, samples, seed, noise or self.noise, readapt
                )
            )
        prediction.shown = pixels.select(torch.arange(min(len(pixels), SHOWN)))
        prediction.paths = pixels.paths()
        return prediction if shares is None else prediction.with_shares(shares)

    @torch.no_grad()
    @without_autocast()
    def predict_features(self, features: Any) -> Prediction:
        """`predict` for images whose features [Q, d] from `embed` are known, as a tensor or an array."""
        if self.task.reads_features:
            features = self.task.embedder.pixels(features)[:]
        elif not (
            is_features(features)
            if self.task.embedder.patches
            else is_embedded(features, self.directions.shape[1])
        ):
            raise ValueError(
                "predict_features takes a float matrix [Q, d] from embed: give images to predict"
            )
        return self._prediction(
            self.task.answers(self.directions, torch.as_tensor(features).to(self.directions))
        )

    @torch.no_grad()
    @without_autocast()
    def predict_by(self, embed: Embed, count: int) -> Prediction:
        """`predict` for so many queries, whose features come from `embed`, as from a cache of files."""
        return self._prediction(self._answer(embed, count))

    @torch.no_grad()
    @without_autocast()
    def embed(self, images: Images | Pixels) -> Tensor:
        """Features [Q, d] of Q images from the adapted backbone, on the CPU. `suggest` takes them too."""
        each = [
            self.task.embed(chunk).cpu()
            for chunk in self.task.embedder.in_chunks(self.task.embedder.pixels(images))
        ]
        return torch.cat(each) if each else self.directions[:0].cpu()

    @without_autocast()
    def explain(
        self, images: Images, label: Label | Labels | None = None, *, size: int | None = None
    ) -> Tensor | list[Tensor]:
        """Heat maps of where the evidence for each answer lies. `cnaps.overlay` draws one on its image.

        A value is positive where that part speaks for the class, and negative where it speaks against it.

        Args:
            images: As in `predict`.
            label: The class to explain, or one for each image. By default it is each image's answer.
            size: The longest side of a map, to save memory on large photos.

        Returns:
            [Q, H, W] on the CPU, each map upright and as large as its image. If the images differ in size,
            a list of Q maps [H, W].

        Raises:
            ValueError: If a label is none of the classes, or an image can't be read.
        """
        self._check_has_backbone("heat maps")
        if size is not None and size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        maps = list(heat_maps(self.task, self.task.embedder.pixels(images), label, size))
        if len({each.shape for each in maps}) > 1:
            return maps
        return torch.stack(maps) if maps else torch.zeros(0, 0, 0)

    @torch.no_grad()
    @without_autocast()
    def update(
        self,
        images: Images,
        labels: Labels | None = None,
        *,
        groups: Groups | None = None,
        full_adaptation: bool = False,
    ) -> Self:
        """A new classifier with these examples too. This one stays as it is.

        Args:
            images: As in `CNAPs.adapt`, like `labels` and `groups`. They may bring new classes. An image that
                was an example already takes its new label.
            full_adaptation: Adapt the backbone again. Otherwise only the head is fitted again, and the
                features that `embed` gave stay valid.

        Raises:
            ValueError: If it was saved without its examples. A full adaptation also needs their images
                and the model, which no file holds.
        """
        task, (fitted, old) = self.task, self.task.learned("updating")
        is_full, own_groups = full_adaptation and not task.reads_features, None
        if is_full:
            task.check_classes("a full adaptation")
        if is_full and (task.model is None or old.pixels is None):
            raise ValueError("a full adaptation needs the model and the images: make it with CNAPs.adapt")
        if not task.reads_features:
            images, labels, own_groups = labelled_batch(images, labels)
        elif labels is None:
            raise ValueError("features need their labels")
        pixels = task.embedder.pixels(images, reused=True)
        new = Support.of(
            pixels, task.likelihood.encoded(labels), own_groups if groups is None else groups, images
        )
        support = old.joined(new, images)
        support = support.distinct() if fitted.model_head.merges_copies else support
        grown = task.readapted_to(support) if is_full else task.updated(support, pixels)
        classes = replace(grown.likelihood.classes, container=task.likelihood.classes.container)
        return self._with(replace(grown, likelihood=replace(grown.likelihood, classes=classes)))

    @torch.no_grad()
    def with_pile(self, pile: Images, seed: int = 0) -> Self:
        """A new classifier that a pile has shaped, as `adapt(..., pile=)` gives.

        Args:
            pile: Unlabelled images, or their features [P, d] from `embed`.
            seed: Picks the sample of a large pile of images.
        """
        return self._with(self.task.with_pile(pile, seed))

    @torch.no_grad()
    @without_autocast()
    def suggest(self, pile: Images, count: int) -> list[int]:
        """Pick the images to label next: uncertain, varied, and unlike the examples.

        Args:
            pile: Unlabelled images, or their features [Q, d] from `embed`.
            count: How many to pick.

        Returns:
            Their positions in the pile.

        Raises:
            ValueError: If `count` is more than the pile has, or the features have another width.
        """
        self.task.check_classes("suggestions")
        return suggested(self.task, self.example_features, pile, count)

    def save(self, path: str | os.PathLike[str], *, examples: bool = True) -> None:
        """Write the task's values and a reference to the backbone as one safetensors file, which is replaced.

        Args:
            examples: Keep what `update` needs: each example's features, label and groups, and a grey
                thumbnail of 48 pixels. Leave them out of a file that you share.
        """
        container.write(Path(path).expanduser(), "classifier", *self._state(examples))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backbone: BackboneSource | None = None,
        device: str | torch.device = "cpu",
    ) -> "Classifier":
        """Open a saved classifier, or the folder that `save_pretrained` wrote.

        Args:
            backbone: Where its backbone is now, if not where it was. The weights are checked.
            device: Where it runs.

        Raises:
            ValueError: If the file is damaged, of another kind or from a newer release.
        """
        file = Path(path).expanduser()
        if file.is_dir():
            return cls.from_pretrained(file, backbone=backbone, device=device)
        header, tensors = container.read(file, "classifier")
        with container.damage_blamed_on(file):
            directions = tensors["directions"] = tensors["directions"].to(device)
            classifier = cls.of(task := stored_task(header, tensors, backbone, directions), tensors)
            # One blank image shows now, and not in the middle of a long job, that the parts fit together.
            side, count = task.embedder.preprocessing.image_size, task.embedder.preprocessing.pictures
            blank = directions[:1] if task.reads_features else torch.zeros(1, 3, count * side, side).byte()
            prediction = classifier.predict(blank)
            if task.has_classes and prediction.probs.shape[1] != len(classifier.classes):
                raise IndexError("its head and its class names differ in number")
        return classifier

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the classifier as ONNX, with its class names, preprocessing and thresholds for unknowns.

        Raises:
            ValueError: If the backbone or head can't be written as ONNX.
        """
        from cnaps.export import export

        self._check_has_backbone("ONNX files")
        self.task.check_classes("an ONNX file")
        export(path, self.task, self.directions, self.held_out)

    @property
    def _unasked(self) -> Prediction:
        return self.predict_features(self.directions[:0])

    def _with(self, task: Task) -> Self:
        return type(self)(task)

    def _state(self, examples: bool) -> tuple[Header, Tensors]:
        header, tensors = task_state(self.task if examples else replace(self.task, fitted=None))
        return header, tensors | with_prefix("held_out", self.held_out.tensors()) | {
            "directions": self.directions
        }

    def _save_to_share(self, path: Path) -> None:
        self.save(path, examples=False)

    def _check_has_backbone(self, wanted: str) -> None:
        if self.task.reads_features:
            raise ValueError(f"{wanted} need a backbone, and this classifier was made from features")

    def _facts(self) -> dict[str, Any]:
        if not self.task.has_classes:
            return {"Task": self.task.summary, "Classes": self.classes}
        accuracy, count = self.held_out.accuracy, len(self.held_out.columns)
        measured = "not known, as no example could be held out"
        if accuracy is not None:
            measured = f"{accuracy:.1%} of {count:,} examples, each answered by a head that never saw it"
        return {"Task": self.task.summary, "Classes": self.classes, "Held-out accuracy": measured}

    def _answer_images(self, images: Tensor) -> Answers:
        return self._answer(lambda embedder, rows: embedder.embed(images[rows]), len(images))

    def _answer(self, embed: Embed, count: int) -> Answers:
        return self.task.answers(self.directions, embed(self.task.embedder, torch.arange(count)))

    def _prediction(self, answers: Answers, plain_novelty: Tensor | None = None) -> Prediction:
        return self.task.likelihood.prediction(answers, self.held_out, plain_novelty)
