"""A classifier: a task that answers with probabilities, sets and novelty."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cnaps.adaptation.copies import Groups
from cnaps.adaptation.early_exit import EarlyExit
from cnaps.adaptation.heat_maps import heat_maps
from cnaps.adaptation.updating import updated
from cnaps.backbones.opening import BackboneSource
from cnaps.compute.chunks import Chunks
from cnaps.compute.devices import without_autocast
from cnaps.config.limits import check_limits
from cnaps.features.pixels import Pixels
from cnaps.heads.distances import allowed, class_directions
from cnaps.heads.given_features import on_sphere
from cnaps.heads.groups import content_order
from cnaps.heads.pile import sample_size
from cnaps.interop.display import SHOWN, classifier_html
from cnaps.interop.hub import HubMixin
from cnaps.prediction import Answers, Prediction
from cnaps.storage import container
from cnaps.storage.container import under, with_prefix
from cnaps.task import Task
from cnaps.uncertainty.held_out import HeldOut
from cnaps.uncertainty.methods import Readapting
from cnaps.uncertainty.noise import Noise
from cnaps.uncertainty.sampling import current, noisy, sampled_answers, standing_in
from cnaps.uncertainty.selection import check_count, doubt_of, is_embedded, next_picks
from episodes.batches import Images, labelled_batch
from episodes.classes import Label, Labels

_EXPORTED_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


class Classifier(HubMixin):
    """A backbone and a head that are adapted to one task. `CNAPs.adapt` makes one.

    Attributes:
        task: What `CNAPs.condition` returned.
        held_out: The examples, each answered by a head that never saw it: `accuracy` and `suspects()`.
        noise: The Monte Carlo method that sampling uses unless it is given another.
        chunk_size: Images that go through the network at once. It changes memory, not results.

    Examples:
        >>> from cnaps import Classifier, CNAPs
        >>> classifier = CNAPs.pretrained("resnet18").adapt("examples")
        >>> classifier.classes, classifier.copies, classifier.held_out.accuracy
        (['0', '1', '2', '3'], 0, 1.0)
        >>> classifier.suggest("photos", 1), classifier.explain("photos").shape
        ([0], torch.Size([1, 24, 24]))
        >>> classifier.update("photos", ["new"]).save("five.safetensors")
        >>> Classifier.load("five.safetensors").predict("photos").labels
        ['new']
    """

    _kind = "classifier"

    @without_autocast()
    def __init__(
        self,
        task: Task,
        *,
        condition: Callable[..., Task] | None = None,
        stored: tuple[Tensor, HeldOut] | None = None,
    ) -> None:
        """`condition` is the model's method. `stored` has a file's class directions and held-out answers."""
        if not isinstance(task, Task):
            raise ValueError(f"condition must return a cnaps.Task, not a {type(task).__name__}")
        self.task, self._condition = task, condition
        if stored is None:
            support = task.kept_support("a new classifier")
            stored = class_directions(support.features.detach(), support.targets), support.held_out
        self.directions, self.held_out = stored[0], stored[1].at_temperature(task.temperature)
        self._exit: EarlyExit | None = None
        self._knows_exit = self._drops_exit = False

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
        task = Task.of_features(features, labels, groups=groups, pile=pile, seed=seed)
        return cls(task, condition=Task.of_features)

    def __repr__(self) -> str:
        return f"Classifier({self.task.summary})"

    def _repr_html_(self) -> str:
        return classifier_html(self)

    @property
    def classes(self) -> list[Label]:
        """The sorted labels, which the columns of a prediction follow."""
        return self.task.classes

    @property
    def copies(self) -> int:
        """How many of the examples had the pixels and the label of another. 0 in a loaded classifier."""
        origins = self.task.support and self.task.support.origins
        return origins.copies if origins else 0

    @property
    def groups(self) -> list[list[int]]:
        """The positions of the examples in each group that is held out together, declared or found."""
        support = self.task.support
        if support is None or support.origins is None or (numbers := support.context.groups) is None:
            return []
        shared = (numbers.bincount() > 1).nonzero().cpu()
        return sorted(support.origins.positions[numbers.cpu() == number].tolist() for number in shared)

    @property
    def early_exit(self) -> EarlyExit | None:
        """With `fast`, the small pass for easy queries, if the examples allow one. Set None to drop it."""
        if not self._knows_exit:
            with torch.no_grad(), without_autocast():
                self._exit, self._knows_exit = EarlyExit.of(self.task), True
        return self._exit

    @early_exit.setter
    def early_exit(self, early: EarlyExit | None) -> None:
        self._exit, self._knows_exit, self._drops_exit = early, True, early is None

    @property
    def noise(self) -> Noise:
        return self.task.noise

    @noise.setter
    def noise(self, noise: Noise) -> None:
        self.task.noise = noise

    @property
    def chunk_size(self) -> int:
        return self.task.chunks.size

    @chunk_size.setter
    def chunk_size(self, size: int) -> None:
        self.task.chunks = Chunks(size)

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
    ) -> Prediction:
        """Label images. An image's answer doesn't depend on the others, unless `transductive` is set.

        Args:
            images: Paths, PIL images or a tensor [Q, 3, H, W].
            samples: Above 1, the answer is the mean over this many noisy networks.
            seed: Picks those networks.
            noise: Replaces the classifier's Monte Carlo method for this call.
            readapt: Each noisy network also embeds the support set and gets its own head.
            transductive: Use these images as the pile, as `adapt(..., pile=images)` would.

        Returns:
            The answers for the Q images, in their order.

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
        task = self.task
        pixels = task.pixels(images, reused=readapt)
        if not len(pixels):
            return self.predict_features(self.directions[:0])
        prediction = self._predicted(pixels, samples, seed, noise, readapt, transductive)
        prediction.shown = pixels.select(torch.arange(min(len(pixels), SHOWN)))
        return prediction

    def _predicted(
        self, pixels: Pixels, samples: int, seed: int, noise: Noise | None, readapt: bool, transductive: bool
    ) -> Prediction:
        task = self.task
        if transductive:
            task.kept_support("transductive refinement")  # refused before any image is embedded
            return self.predict_features(torch.cat(list(map(task.embed, self._chunks(pixels)))), transductive)
        if samples == 1:
            return self._prediction(_joined(map(self._soonest_answers, self._chunks(pixels))))
        other_tasks = isinstance(noise or task.noise, Readapting)
        if readapt and not other_tasks:
            answers = Answers.mean(self._readapted(pixels, noise, seed, sample) for sample in range(samples))
        else:
            streams = (sampled_answers(task, chunk, samples, seed, noise) for chunk in self._chunks(pixels))
            answers = _joined(Answers.mean(self._answers(*a) for a in s) for s in streams)
        if not other_tasks and (noise or task.noise).placement == "last":
            return self._prediction(answers)
        # Noise in the backbone makes every image look novel, so the threshold needs a pass without it.
        plain = self._answered(pixels).novelty.cpu()
        # Another task's features can't be compared with this one's classes.
        return self._prediction(answers._replace(novelty=plain) if other_tasks else answers, plain)

    @torch.no_grad()
    @without_autocast()
    def predict_features(
        self, features: Any, transductive: bool = False, *, stopped: Tensor | None = None
    ) -> Prediction:
        """`predict` for images whose features [Q, d] from `embed` are known, as a tensor or an array.

        `stopped`, bool [Q], marks the rows that come from the early exit's embedder instead.
        """
        task = self.task
        if task.reads_features:
            features = task.pixels(features)[:]
        elif is_embedded(features, self.directions.shape[1]):
            features = torch.as_tensor(features).to(self.directions)
        else:
            raise ValueError(
                "predict_features takes a float matrix [Q, d] from embed: give images to predict"
            )
        if not transductive:
            return self._prediction(self._mixed_answers(features, stopped))
        support = task.kept_support("transductive refinement")
        piled = support.with_pile(features[content_order(features)[: sample_size(len(self.classes))]])
        with standing_in({task.head: piled.layer()}):
            logits = task.score(features) * (task.temperature / piled.temperature())
        return self._prediction(self._answers(logits, features))

    @torch.no_grad()
    def embed(self, images: Images) -> Tensor:
        """Features [Q, d] of Q images from the adapted backbone, on the CPU. `suggest` takes them too."""
        each = [self.task.embed(chunk).cpu() for chunk in self._chunks(self.task.pixels(images))]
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
        pixels = self.task.pixels(images)
        if label is None and self.early_exit:  # its answer needn't be the full network's
            label = self.predict(pixels.images).labels
        maps = list(heat_maps(self.task, pixels, label, size))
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
    ) -> "Classifier":
        """A new classifier with these examples too. This one stays as it is.

        Args:
            images: As in `CNAPs.adapt`, like `labels` and `groups`. They may bring new classes. An image that
                was an example already takes its new label.
            full_adaptation: Adapt the backbone again. Otherwise only the head is fitted again, and the
                features that `embed` gave stay valid.

        Raises:
            ValueError: If the classifier was loaded from a file, which holds no examples.
        """
        self.task.kept_support("updating")
        if full_adaptation and self._condition is None:
            raise ValueError("a full adaptation needs the model: make the classifier with CNAPs.adapt")
        own_groups = None
        if not self.task.reads_features:
            images, labels, own_groups = labelled_batch(images, labels)
        elif labels is None:
            raise ValueError("features need their labels")
        groups, condition = (
            own_groups if groups is None else groups,
            self._condition if full_adaptation else None,
        )
        task = updated(self.task, images, labels, groups, condition)
        grown = type(self)(task, condition=self._condition)
        if self._drops_exit:
            grown.early_exit = None
        return grown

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
        if not self.task.reads_features and is_embedded(pile, self.directions.shape[1]):
            features = torch.as_tensor(pile)
            parts: Iterable[Tensor] = (part.to(self.directions) for part in features.split(1024))
            check_count(count, len(features))
        else:
            pixels = self.task.pixels(pile)
            parts = map(self.task.embed, self._chunks(pixels))
            check_count(count, len(pixels))
        if not count:
            return []
        each = [(self._placed(part), doubt_of(self.predict_features(part).probs)) for part in parts]
        places, doubt = map(torch.cat, zip(*each, strict=True))
        # Without its examples, such a classifier knows their means, of which `directions` lost the length.
        has_means = self.task.reads_features and self.task.support is None
        examples = on_sphere(self.task.head.values) if has_means else self._placed(self.example_features)
        return next_picks(places, count, examples, doubt)

    def _placed(self, features: Tensor) -> Tensor:
        """What `suggest` compares by the cosine. All the views of a large pile wouldn't fit in memory."""
        if self.task.reads_features:
            return on_sphere(self.task.head.values, features)
        return features[:, : self.task.embedder.frozen.width].cpu().clone()

    @property
    def example_features(self) -> Tensor:
        """The support set's features [N, d] or, in a saved classifier, each class's direction [way, d]."""
        return self.directions if self.task.support is None else self.task.support.features

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the task's values and a reference to the backbone as one safetensors file, which is replaced.

        Raises:
            ValueError: If the task overrides `embed`, `score` or `logits`.
        """
        header, tensors = self.task.state()
        tensors |= with_prefix("held_out", self.held_out.tensors()) | {"directions": self.directions}
        tensors |= with_prefix("early_exit", self.early_exit.tensors() if self.early_exit else {})
        container.write(Path(path).expanduser(), "classifier", header, tensors)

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
            directions = tensors["directions"].to(device)
            task = Task.from_state(header, tensors, backbone, directions)
            stored: dict[str, Any] = under("held_out", tensors)
            classifier = cls(task, stored=(directions, HeldOut(**stored)))
            classifier.early_exit = EarlyExit.stored(task, under("early_exit", tensors), directions.device)
            # One blank image shows now, and not in the middle of a long job, that the parts fit together.
            side = task.preprocessing.image_size
            blank = directions[:1] if task.reads_features else torch.zeros(1, 3, side, side)
            if classifier.predict(blank).probs.shape[1] != len(classifier.classes):
                raise IndexError("its head and its class names differ in number")
        return classifier

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the classifier as ONNX, with its class names, preprocessing and thresholds for unknowns.

        Raises:
            ModuleNotFoundError: Without the `onnx` extra.
            ValueError: If the backbone or head can't be written as ONNX.
        """
        from cnaps.adaptation.exporting import export

        self._check_has_backbone("ONNX files")
        task = self.task
        task.check_storable()
        rates = () if self.held_out.novelty is None else _EXPORTED_RATES
        export(
            path,
            task.embedder,
            task.head,
            task.temperature,
            self.directions,
            self.held_out.allowances,
            task.preprocessing,
            task.classes,
            {rate: self.held_out.unknown_threshold(rate) for rate in rates},
        )

    def _check_has_backbone(self, wanted: str) -> None:
        if self.task.reads_features:
            raise ValueError(f"{wanted} need a backbone, and this classifier was made from features")

    def _facts(self) -> dict[str, Any]:
        accuracy, count = self.held_out.accuracy, len(self.held_out.columns)
        measured = "not known, as no example could be held out"
        if accuracy is not None:
            measured = f"{accuracy:.1%} of {count:,} examples, each answered by a head that never saw it"
        return {"Task": self.task.summary, "Classes": self.classes, "Held-out accuracy": measured}

    def _readapted(self, pixels: Pixels, noise: Noise | None, seed: int, sample: int) -> Answers:
        with noisy(self.task, pixels.raw(slice(1)), seed, sample, noise, readapt=True):
            return self._answered(pixels)

    def _answered(self, pixels: Pixels) -> Answers:
        return _joined(self._answers(*self.task.answer(chunk)) for chunk in self._chunks(pixels))

    def _soonest_answers(self, images: Tensor) -> Answers:
        task, early = self.task, self.early_exit
        if early is None:
            return self._answers(*task.answer(images))
        features = early.embedder.embed(task.pixels(images), task.chunks, task.cache)
        stopped = early.stops(features)
        if len(hard := images[~stopped.to(images.device)]):
            features[~stopped] = task.embed(hard)
        return self._mixed_answers(features, stopped)

    def _mixed_answers(self, features: Tensor, stopped: Tensor | None) -> Answers:
        answers = self._answers(self.task.score(features), features)
        if stopped is None or self.early_exit is None:
            return answers
        early = Answers.of(*self.early_exit.answer(features[stopped]))
        return Answers(*(full.index_put((stopped,), own) for full, own in zip(answers, early, strict=True)))

    def _chunks(self, pixels: Pixels) -> Iterator[Tensor]:
        return pixels.raw_parts(self.task.chunks.slices(len(pixels)))

    def _answers(self, logits: Tensor, features: Tensor) -> Answers:
        return Answers.of(logits, current(self.task.head).novelty_beside(self.directions, features))

    def _prediction(self, answers: Answers, plain_novelty: Tensor | None = None) -> Prediction:
        answers = Answers(*(values.cpu() for values in answers))
        plain = answers.novelty if plain_novelty is None else plain_novelty
        judged = allowed(plain, answers.log_probs, self.held_out.allowances)
        return Prediction(answers, self.task.labelling, self.held_out, judged)


def _joined(parts: Iterable[Answers]) -> Answers:
    return Answers(*map(torch.cat, zip(*parts, strict=True)))
