"""A task: a model conditioned on one support set."""

import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from cnaps.adaptation.conditioning import MostFilm
from cnaps.adaptation.copies import Groups, declared_groups
from cnaps.adaptation.given_features import fitted_features
from cnaps.adaptation.names import embed_names
from cnaps.adaptation.pile import embed_pile, pile_sample
from cnaps.adaptation.support import FittedSupport, one_hot
from cnaps.adaptation.tuning import tuned
from cnaps.backbones import opening
from cnaps.backbones.base import Backbone, Film
from cnaps.backbones.fast.merging import use_merging
from cnaps.backbones.fast.speedups import fast_version
from cnaps.compute.chunks import Chunks
from cnaps.compute.devices import chunk_size_on, without_autocast
from cnaps.compute.sharing import snapshot_of
from cnaps.config.parts import find_part
from cnaps.embedder import Embedder, runs_in_half
from cnaps.features.cache import FeatureCache
from cnaps.features.given import NoBackbone, Rows, column_names
from cnaps.features.pixels import Pixels
from cnaps.heads import Head
from cnaps.heads.given_features import FeatureHead
from cnaps.heads.layer import HeadLayer
from cnaps.storage.container import Header, Tensors, under, with_prefix
from cnaps.uncertainty import Dropout
from cnaps.uncertainty.noise import Noise
from cnaps.uncertainty.posterior import Draw, Redrawing
from cnaps.uncertainty.sampler import MonteCarlo
from cnaps.uncertainty.sampling import current, sampled_logits
from cnaps.uncertainty.selection import is_embedded
from episodes.batches import Images, is_features
from episodes.classes import Classes, Label, Labels
from episodes.preprocessing import Preprocessing

_ROWS_AT_ONCE = Chunks(1024)


@dataclass(eq=False, repr=False)
class Task:
    """A model conditioned on one support set. Where gradients are on, they flow to the model's trained parts.

    `CNAPs.condition` makes one.

    Attributes:
        z: The task's summary `z_G` [64]. None without a set encoder, and in a saved classifier.
        temperature: What the head's logits are divided by.
        options: The keyword arguments that `condition` needs to adapt in the same way again.

    Examples:
        >>> from cnaps import CNAPs
        >>> task = CNAPs().condition("examples")
        >>> task.logits("photos").shape, task.embed("photos").requires_grad
        (torch.Size([1, 4]), True)
    """

    embedder: Embedder
    head: HeadLayer
    head_name: str
    temperature: float
    labelling: Classes
    preprocessing: Preprocessing
    noise: Noise
    chunks: Chunks = Chunks()
    z: Tensor | None = None
    support: FittedSupport | None = None
    most_film: MostFilm | None = None
    options: dict[str, Any] = field(default_factory=dict)
    cache: FeatureCache | None = None
    samplers: dict[str, MonteCarlo] = field(default_factory=dict)
    redrawing: Redrawing | None = None
    draws: dict[Draw | int, "Task"] = field(default_factory=dict)

    @classmethod
    @without_autocast()
    def of_features(
        cls,
        features: Any,
        labels: Labels,
        *,
        groups: Groups | None = None,
        pile: Any = None,
        seed: int = 0,
        columns: list[str] | None = None,
    ) -> Self:
        """The task of `Classifier.from_features`. It reads features wherever another reads images."""
        rows = Rows(features)
        classes, support = fitted_features(rows, labels, declared_groups(groups, len(rows)))
        embedder = Embedder(NoBackbone(support.features.shape[1]))
        parts = support.layer(), FeatureHead.name, support.temperature(), classes, rows.preprocessing
        task = cls(
            embedder, *parts, Dropout(placement="last", exempt_input=False), _ROWS_AT_ONCE, support=support
        )
        task.options = {"columns": columns or column_names(features)}
        return task if pile is None else task.with_pile(pile, seed)

    def __repr__(self) -> str:
        return f"Task({self.summary})"

    @property
    def summary(self) -> str:
        width, side = self.embedder.frozen.width, self.preprocessing.image_size
        return f"{len(self.classes)} classes, " + (
            f"{width} features" if self.reads_features else f"{side} px"
        )

    @property
    def reads_features(self) -> bool:
        """Whether it was made from another model's features, and so has no backbone."""
        return isinstance(self.embedder.frozen, NoBackbone)

    @property
    def classes(self) -> list[Label]:
        """The sorted labels, which the columns of the logits follow."""
        return list(self.labelling.names)

    @property
    def film(self) -> list[list[Film]]:
        """For each stage, the (γ, β) of each of its norm layers."""
        return self.embedder.whole_film

    @property
    def amount(self) -> float | None:
        """The share of the model's FiLM that it took: 0 if it declined. None in a saved classifier."""
        return None if self.support is None else self.support.context.amount

    def embed(self, images: Images) -> Tensor:
        """Features [Q, d] of Q images, from the adapted backbone. Raises `ValueError` if there are none."""
        pixels = self.pixels(images)
        if not len(pixels):
            raise ValueError("this needs at least one query")
        if (noisy := current(self.embedder)) is not self.embedder:
            # Noisy features must not be cached, and a recomputed chunk would run after the noise is gone.
            return noisy.embed(pixels, Chunks(self.chunks.size))
        return self.embedder.embed(pixels, self.chunks.exact, self.cache)

    def logits(self, images: Images) -> Tensor:
        """Calibrated logits [Q, way] of Q images. Raises `ValueError` if there are none."""
        return self.score(self.embed(images))

    @without_autocast()
    def score(self, features: Tensor) -> Tensor:
        """Calibrated logits [Q, way] of features [Q, d]."""
        return current(self.head)(features) / self.temperature

    def answer(self, images: Images) -> tuple[Tensor, Tensor]:
        """`logits` and `embed`, in one pass unless `logits` was overridden."""
        features = self.embed(images)
        return self.logits(images) if self._overrides("logits") else self.score(features), features

    def sample(self, images: Images, samples: int, seed: int | None = None) -> Tensor:
        """Calibrated logits [samples, Q, way] of as many noisy networks: new ones, unless `seed` is given."""
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        return sampled_logits(self, images, samples, seed)

    def refit(self, features: Tensor, labels: Labels, groups: Tensor | None = None, **changes: Any) -> Self:
        """This adapted backbone with a head for other support features [N, d], labels [N] and groups [N].

        `changes` are further fields of the `FittedSupport`, such as its pixels.
        """
        old, texts = self.kept_support("refitting"), None
        labelling, targets = one_hot(labels, features)
        if descriptions := self.options.get("names"):
            texts = embed_names(self.embedder.frozen, descriptions, labelling.names).to(features)
        context = old.context._replace(
            texts=texts, groups=None if groups is None else groups.to(features.device)
        )
        changes = {"pixels": None, "origins": None, "untuned": None} | changes
        task = self._with(replace(old, features=features, targets=targets, context=context, **changes))
        task.labelling, task.most_film = labelling, self.most_film and self.most_film._replace(features=None)
        return task

    def after_steps(self, steps: int, seed: int) -> Self:
        """The task after gradient steps on its FiLM."""
        embedder, support = tuned(self.embedder, self.kept_support("tuning"), self.chunks.exact, steps, seed)
        task = self._with(support)
        task.embedder, task.options = embedder, self.options | {"steps": steps, "seed": seed}
        return task

    def at_size(self, side: int) -> Self:
        """The task on images that are averaged down to this side, with a head for those."""
        support = self.kept_support("an early exit")
        embedder, amount, features = self.most_film or (self.embedder, support.context.amount, None)
        if support.pixels is None or self.reads_features or embedder.frozen.fixed_size:
            raise ValueError("early exits need the support images, and a backbone that takes smaller ones")
        if features is None or embedder.side != side:
            embedder = embedder.at_size(side)
            features = embedder.embed(support.pixels, self.chunks.exact, self.cache)
        context = support.context._replace(image_size=side, amount=amount)
        task = self._with(replace(support, features=features, context=context, untuned=None, pile=None))
        task.embedder = embedder
        return task

    def with_pile(self, pile: Images, seed: int) -> Self:
        """The task as shaped by a sample of these unlabelled images, or by all of these features [P, d]."""
        support = self.kept_support("a pile")
        if is_features(pile) and not self.reads_features:
            is_embedded(pile, support.features.shape[1])
            return self._with(support.with_pile(torch.as_tensor(pile).to(support.features, copy=True)))
        sample = pile_sample(self.pixels(pile), len(self.classes), seed)
        if not len(sample) or not support.general_head.gains_from_pile(support.targets):
            return self
        sample = self.pixels(sample.images, reused=True)  # a full update reads it again
        features, cache = embed_pile(self.embedder, sample, self.chunks.exact, self.cache)
        task = self._with(support.with_pile(features))
        task.cache, task.options = cache, self.options | {"pile": sample.images, "seed": seed}
        return task

    def pixels(self, images: Images, reused: bool = False) -> Pixels:
        if self.reads_features:
            return Rows(images, self.embedder.frozen.width, self.options["columns"])
        return Pixels(images, self.preprocessing, next(self.embedder.frozen.parameters()), reused)

    def kept_support(self, purpose: str) -> FittedSupport:
        if self.support is None:
            raise ValueError(f"{purpose} needs the support set, which a saved classifier doesn't keep")
        return self.support

    @property
    def is_customised(self) -> bool:
        """Whether `embed`, `score` or `logits` was overridden, so that the networks alone aren't the task."""
        return any(map(self._overrides, ("embed", "score", "logits")))

    def check_storable(self) -> None:
        if self.is_customised:
            raise ValueError("this task overrides embed, score or logits, and a file can't hold that code")

    def state(self) -> tuple[Header, Tensors]:
        """What a file keeps: enough to answer queries."""
        self.check_storable()
        reference, weights = opening.reference(self.embedder.frozen)
        header = {
            "backbone": reference,
            "head": self.head_name,
            "classes": asdict(self.labelling),
            "temperature": self.temperature,
            "preprocessing": asdict(self.preprocessing),
            "noise": self.noise.to_dict(),
            "fast": self.embedder.frozen.is_fast,
            "merges_tokens": self.embedder.frozen.merges_tokens,
        } | ({"columns": self.options["columns"]} if self.reads_features else {})
        tensors = with_prefix("backbone", weights) | with_prefix("embedder", self.embedder.task_values())
        return header, tensors | with_prefix("head", self.head.values)

    @classmethod
    def from_state(
        cls, header: Header, tensors: Tensors, backbone: opening.BackboneSource | None, like: Tensor
    ) -> Self:
        """The inverse of `state`, on the device and in the dtype of `like`."""
        own, head = (
            {k: v.to(like.device) for k, v in under(p, tensors).items()} for p in ("embedder", "head")
        )
        if reads_features := header["head"] == FeatureHead.name:
            opened: Backbone = NoBackbone(like.shape[1])
        else:
            opened = opening.reopen(header["backbone"], under("backbone", tensors), backbone)
        frozen = snapshot_of(opened).to(like)  # the caller's backbone stays where it is
        if header.get("fast"):
            frozen = fast_version(frozen)
            if header.get("merges_tokens", True):  # as all did before files said so
                use_merging(frozen)
        embedder = Embedder.from_task_values(frozen, own, runs_in_half("auto", frozen))
        kind = FeatureHead if reads_features else find_part(Head, header["head"])
        return cls(
            embedder,
            HeadLayer(kind.logits, head, kind.novelty),
            header["head"],
            float(header["temperature"]),
            Classes(**header["classes"]),
            Preprocessing(**header["preprocessing"]),
            Noise.from_dict(header["noise"]),
            _ROWS_AT_ONCE if reads_features else Chunks(chunk_size_on(like.device)),
            options={"columns": header.get("columns")} if reads_features else {},
        )

    @without_autocast()
    def _with(self, support: FittedSupport) -> Self:
        task = copy.copy(self)
        task.support, task.head, task.temperature = support, support.layer(), support.temperature()
        task.samplers, task.draws = {}, {}
        return task

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Task, method)
