"""A task: a model conditioned on one support set."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from cnaps.adaptation.amounts import MostFilm
from cnaps.adaptation.names import embed_names
from cnaps.adaptation.steps import tuned
from cnaps.adaptation.support import Support
from cnaps.backbones.base import Film
from cnaps.compute.chunks import without_autocast
from cnaps.embedder import Embedder
from cnaps.examples import Examples
from cnaps.features.cache import FeatureCache
from cnaps.features.given import NoBackbone
from cnaps.features.pixels import Pixels
from cnaps.fitted import Fitted
from cnaps.heads.base import HeadLayer
from cnaps.heads.groups import content_order
from cnaps.heads.pile import sample_size
from cnaps.likelihoods import Categorical, Likelihood
from cnaps.prediction import Answers
from cnaps.uncertainty.noise import Noise
from cnaps.uncertainty.selection import is_embedded
from episodes.batches import Images, is_features
from episodes.classes import Label


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A model conditioned on one support set. Where gradients are on, they flow to the model's trained parts.

    `CNAPs.condition` makes one. It never changes: each method that adapts it further gives another.

    Attributes:
        embedder: Images to features, under this task's FiLM.
        layer: Features to scores.
        likelihood: Scores to answers.
        fitted: The head and the examples that gave the layer, unless a file left them out.
        support: Where those examples came from.
        model: The model as it was, and the `options` that its `condition` needs to adapt in this way again.

    Examples:
        >>> from cnaps import CNAPs
        >>> task = CNAPs().condition("examples")
        >>> task.logits("photos").shape, task.embed("photos").requires_grad
        (torch.Size([1, 4]), True)
    """

    embedder: Embedder
    layer: HeadLayer
    likelihood: Likelihood
    noise: Noise
    fitted: Fitted | None = None
    support: Support | None = None
    model: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    most_film: MostFilm | None = None

    @classmethod
    @without_autocast()
    def of(
        cls, embedder: Embedder, fitted: Fitted, likelihood: Likelihood, noise: Noise, **more: Any
    ) -> Self:
        """Fit the head to its examples, beside their pile if it gains from one, and calibrate it."""
        layer, likelihood, examples = fitted.layer, likelihood.calibrated(fitted), fitted.examples
        if (pile := examples.pile) is not None and isinstance(likelihood, Categorical):
            layer = fitted.layer_with_pile(pile, likelihood.temperature)
            likelihood = likelihood.as_confident(fitted.layer(pile), layer(pile))
        return cls(embedder, layer, likelihood, noise, fitted, **more)

    def __repr__(self) -> str:
        return f"Task({self.summary})"

    @property
    def summary(self) -> str:
        width, side = self.embedder.frozen.width, self.embedder.preprocessing.image_size
        kind = f"{len(self.classes)} classes" if self.has_classes else self.likelihood.kind
        return f"{kind}, {f'{width} features' if self.reads_features else f'{side} px'}"

    @property
    def has_classes(self) -> bool:
        """Whether it chooses one of several classes."""
        return isinstance(self.likelihood, Categorical)

    def check_classes(self, wanted: str) -> None:
        if not self.has_classes:
            raise ValueError(
                f"only a task of classes has {wanted}, and this is a {self.likelihood.kind} task"
            )

    @property
    def reads_features(self) -> bool:
        """Whether it was made from another model's features, and so has no backbone."""
        return isinstance(self.embedder.frozen, NoBackbone)

    @property
    def classes(self) -> list[Label]:
        """The sorted labels, which the columns of the logits follow."""
        return list(self.likelihood.classes.names)

    @property
    def z(self) -> Tensor | None:
        """The support set's summary `z_G` [64]. None without a set encoder, or without the examples."""
        return None if self.fitted is None else self.fitted.examples.z

    @property
    def film(self) -> tuple[tuple[Film, ...], ...]:
        """For each stage, the (γ, β) of each of its norm layers. To change them, give `condition` others."""
        return tuple(map(tuple, self.embedder.whole_film))

    @property
    def amount(self) -> float | None:
        """The share of the model's FiLM that it took: 0 if it declined. None without the examples."""
        return None if self.fitted is None else self.fitted.examples.amount

    @without_autocast()
    def embed(self, images: Images | Pixels) -> Tensor:
        """Features [Q, d] of Q images, from the adapted backbone. Raises `ValueError` if there are none."""
        return self.embedder.embed(images)

    @without_autocast()
    def score(self, features: Tensor) -> Tensor:
        """Calibrated logits [Q, way] of features [Q, d]."""
        return self.likelihood.logits(self.layer(features))

    def logits(self, images: Images | Pixels) -> Tensor:
        """Calibrated logits [Q, way] of Q images. Raises `ValueError` if there are none."""
        return self.score(self.embed(images))

    def answers(self, directions: Tensor, features: Tensor) -> Answers:
        """Probabilities and novelty of features [Q, d], beside the classes' directions [way, d]."""
        return self.likelihood.answers(self.score(features), self.layer.novelty_beside(directions, features))

    def refit(self, examples: Examples, **changes: Any) -> Self:
        """The same model's head, fitted to other examples. `changes` replace further fields."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "layer"}
        fields["fitted"] = Fitted.of(self.learned("refitting")[0].model_head, examples)
        return self.of(**fields | changes)

    def updated(self, support: Support, new: Pixels) -> Self:
        """With the head refitted to `support`, which is some of its own examples and then some of `new`."""
        fitted, old = self.learned("updating")
        examples, likelihood = (
            fitted.examples,
            self.likelihood.of(support.labels, self.likelihood.calibration),
        )
        kept = torch.isin(torch.cat([old.positions, old.given + torch.arange(len(new))]), support.positions)

        targets = likelihood.targets(support.labels, examples.targets)
        examples = replace(examples, targets=targets, find_groups=support.find_groups)
        examples = fitted.with_images(examples, self.embedder, new, kept)
        if names := self.options.get("names"):
            texts = embed_names(self.embedder.frozen, names, likelihood.classes.names)
            examples = replace(examples, texts=texts.to(targets))
        if (most := self.most_film) and most.features is not None:
            small = fitted.with_images(replace(examples, features=most.features), most.embedder, new, kept)
            most = most._replace(features=small.features)
        return self.refit(examples, support=support, likelihood=likelihood, most_film=most)

    def readapted_to(self, support: Support) -> Self:
        """What its model makes of another support set, with the same options."""
        assert support.pixels is not None
        groups = {"groups": support.declared} if any(support.declared) else {}
        task = self.model.condition(support.pixels.images, support.labels, **self.options, **groups)
        embedder = task.embedder.changed(
            chunks=self.embedder.chunks, preprocessing=self.embedder.preprocessing
        )
        return replace(task, embedder=embedder, noise=self.noise, support=support, model=self.model)

    def after_steps(self, steps: int, seed: int) -> Self:
        """The task after gradient steps on its FiLM."""
        fitted, pixels = self.learned("tuning")[0], self.support_pixels("tuning")
        task = replace(self, options=self.options | {"steps": steps, "seed": seed})
        if (embedder := tuned(self.embedder, fitted, pixels, steps, seed)) is None:
            return task
        features = embedder.changed(cache=None).embed(pixels)
        embedder.untuned = self.embedder
        both = torch.cat([features, fitted.examples.features], 1)
        return task.refit(replace(fitted.examples, features=both, is_tuned=True), embedder=embedder)

    def with_pile(self, pile: Images, seed: int = 0) -> Self:
        """The task as shaped by a sample of these unlabelled images, or of their features [P, d]."""
        self.check_classes("a pile")
        fitted, most = self.learned("a pile")[0], sample_size(len(self.classes))
        examples, embedder, options = fitted.examples, self.embedder, self.options
        are_features = (
            is_features(pile) and not self.reads_features and is_embedded(pile, examples.features.shape[1])
        )
        every = torch.as_tensor(pile) if are_features else embedder.pixels(pile)
        if not len(every) or not fitted.model_head.gains_from_pile(examples.targets):
            return self
        if isinstance(every, Tensor):
            features = every[content_order(every)[:most].sort().values].to(examples.features)
        else:
            order = torch.randperm(len(every), generator=torch.Generator().manual_seed(seed))
            # A copy of the sample, since a full update reads it again.
            sample = embedder.pixels(every.select(order[:most].sort().values).images, reused=True)
            if embedder.cache is None and not self.reads_features:
                embedder = embedder.changed(cache=_FirstFeatures(len(sample)))
            features, options = embedder.embed(sample), options | {"pile": sample.images, "seed": seed}
        return self.refit(replace(examples, pile=features), embedder=embedder, options=options)

    def at_size(self, side: int) -> Self:
        """The task on images that are averaged down to this side, with a head for those."""
        examples = self.learned("a smaller size")[0].examples
        embedder, amount, features = self.most_film or (self.embedder, examples.amount, None)
        if self.reads_features or embedder.frozen.fixed_size:
            raise ValueError("early exits need the support images, and a backbone that takes smaller ones")
        if features is None or embedder.side != side:
            embedder = embedder.changed(side=side)
            features = embedder.embed(self.support_pixels("an early exit"))
        small = replace(
            examples, features=features, amount=amount, is_tuned=bool(embedder.untuned), pile=None
        )
        return self.refit(small, embedder=embedder, most_film=MostFilm(embedder, amount, features))

    def learned(self, purpose: str) -> tuple[Fitted, Support]:
        """`fitted` and `support`, or an error that says what they were needed for."""
        if self.fitted is None or self.support is None:
            raise ValueError(f"{purpose} needs the examples, and this classifier was saved without them")
        return self.fitted, self.support

    def support_pixels(self, purpose: str) -> Pixels:
        if self.support is None or self.support.pixels is None:
            raise ValueError(f"{purpose} needs the support images, which a saved classifier doesn't keep")
        return self.support.pixels

    @cached_property
    def samplers(self) -> dict[Any, Any]:
        """What sampling has prepared for this task, and needs again for the next queries."""
        return {}


class _FirstFeatures(FeatureCache):
    """Holds a pile's features for good, so that labelling the pile doesn't embed them again."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def put(self, key: str, features: Tensor) -> None:
        if len(self.rows) < self._count:
            super().put(key, features)
