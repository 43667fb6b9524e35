"""The model: from a support set to a task, in the paper's order."""

import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from cnaps.adaptation.amounts import Adaptation
from cnaps.adaptation.names import Names, describe, embed_names
from cnaps.adaptation.support import (
    Groups,
    Support,
)
from cnaps.backbones.base import Films
from cnaps.cascade import Classifier
from cnaps.compute.chunks import Chunks, without_autocast
from cnaps.compute.sharing import snapshot_of, view_of
from cnaps.config.limits import check_limits
from cnaps.config.settings import SUMMARY_WIDTH
from cnaps.embedder import Embedder
from cnaps.features.pixels import Pixels
from cnaps.finding import background_of, scorer
from cnaps.heads.base import Head
from cnaps.heads.evidence import EvidenceHead
from cnaps.likelihoods import Categorical
from cnaps.networks import ConstantSetEncoder, LabelledSetEncoder
from cnaps.networks.encoder import Encoder, SupportSet, as_encoder
from cnaps.networks.generator import FilmGenerator, as_generator
from cnaps.other_likelihoods import Gaussian, kind_of
from cnaps.other_tasks import finder, other_task
from cnaps.sampling import sampled_logits
from cnaps.task import Task
from cnaps.uncertainty.posterior import has_posterior
from cnaps.uncertainty.selection import check_count, first_picks, is_embedded
from cnaps.weights import Weights
from episodes.batches import Images, as_batch, fitted_to, labelled_batch
from episodes.classes import Labels, as_labels
from episodes.hints import TYPICAL


class CNAPs(Weights):
    """Conditional neural adaptive processes, untrained, on a frozen pretrained backbone.

    The head, the set encoder and the generator are each given by name, as a class, or as an object.

    Args:
        backbone: A hub name, a folder, a checkpoint of the original implementation, or a `Backbone`. In a
            list, the first gets FiLM, and the others are frozen companions whose views the head also weighs.
        adaptation: "none", "film" or "film-ar".
        head: "evidence", "linear" (generated), "ridge", "mahalanobis", "prototype", "linear-original", or
            your own `Head`. By default "evidence" with a text tower or companions, and else "linear".
        norm: "batch" or "task".
        set_encoder: "backbone", "labelled", "original", "constant", or your own `Encoder`.
        generator: The network behind "film": "compact", "shared", "original", "none", or your own
            `FilmGenerator`.
        taps: Let the head also read the backbone's middle stages. By default it does, except in a frozen
            baseline, which has no adaptation and another head than "linear".
        amounts: Shares of the generator's FiLM, among which each support set chooses. Training
            adds a last 0, which declines the FiLM where it does harm.
        arguments: The parts' own arguments by role, such as {"set_encoder": {"hidden": 32}}.
        image_size: The side that images are resized to. By default it suits the backbone.
        noise: The Monte Carlo method that sampling uses unless it is given another. One that you give
            is also on in train mode, as `nn.Dropout` is. `adapt` and `predict` ignore the mode.
        seed: Seeds the initial weights.

    Attributes:
        precision: "float32", "bfloat16", or "auto" for bfloat16 on CUDA only. Heads stay in float32.
        cache: Keeps features between calls, if one is assigned.
        trained_on: What training recorded of its data, as JSON values. It is saved with the model.

    Raises:
        ValueError: If a part is unknown, or doesn't suit the backbone.

    Examples:
        >>> from cnaps import CNAPs
        >>> model = CNAPs.pretrained("resnet18")
        >>> model.adapt("examples", pile="photos").predict("photos").labels
        ['1']
        >>> model.embed("examples").shape, model.suggest("photos", 1)
        (torch.Size([12, 512]), [0])
        >>> model("examples", [0, 1, 2] * 4, "photos").shape
        torch.Size([1, 1, 3])
        >>> model.save("copy.safetensors")
        >>> CNAPs.load("copy.safetensors").image_size
        84
    """

    @without_autocast()
    def condition(
        self,
        support: Images,
        labels: Labels | None = None,
        *,
        names: Names = None,
        groups: Groups | None = None,
        steps: int = 0,
        pile: Images | None = None,
        seed: int = 0,
        lite: int | None = None,
        recompute: bool = False,
        z: Tensor | None = None,
        film: Films | None = None,
    ) -> Task:
        """The differentiable task of a support set. Most arguments are as in `adapt` and `forward`.

        Everything that adapts goes through this method, so a subclass can override it.

        Args:
            z: A `z_G` [64] in place of the support set's own, such as another task's.
            film: FiLM in place of the generator's, laid out as `Task.film`. The head is fitted under it.
        """
        for name, value in {"steps": steps, "lite": lite or 0}.items():
            if not isinstance(value, Integral):
                raise ValueError(f"{name} must be a whole number, not {value!r}")
        check_limits({"steps": steps, "seed": seed})
        images, labels, own_groups = labelled_batch(support, labels)
        groups, pile = own_groups if groups is None else groups, None if pile is None else as_batch(pile)
        # Tensors from inference mode can't take part in gradient steps.
        inference, gradients = torch.is_inference_mode_enabled() and not steps, torch.is_grad_enabled()
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            encoder, generator, head = self.parts()
            frozen = self.frozen_embedder(Chunks(self.chunk_size, recompute, lite), images)
            if frozen.preprocessing.pictures > 1 and not self._reads_many_channels():
                raise ValueError(
                    "this model reads at most three channels: pick them with channels, or use dinov2-small"
                )
            given = Support.of(frozen.pixels(images, reused=True), labels, groups, images)
            given = given.distinct() if head.merges_copies else given
            likelihood = Categorical.of(labels, self.calibration)
            options, texts = self._class_texts(likelihood, names)

            # 1. The set encoder summarises the support set as z_G.
            seen = _support_set(frozen, given, likelihood)
            if z is not None:
                options["z"] = z = _checked_summary(z, encoder, seen.targets)
            elif encoder is not None:
                z = encoder.summarise(seen).flatten()
            # 2. The generator turns z_G into FiLM, under which the backbone embeds the support set.
            adaptation = Adaptation(frozen, seen, z, texts, generator, self.taps, self.blend_weights, head)
            if film is not None:
                adapted, most_film = adaptation.under_film(film, self.architecture), None
                options["film"] = adapted.embedder.whole_film
            else:  # a fallback would ignore a given z_G
                choices = self.architecture.with_fallback(False) if "z" in options else self.architecture
                adapted, most_film = adaptation.best(choices, self.usual_shrinkage)
            # 3. The head turns those features into a classifier.
            task = Task.of(
                adapted.embedder,
                adapted.fitted,
                likelihood if adapted.is_trained else Categorical.of(labels),
                self.noise,
                support=given,
                model=self._kept(frozen) if not gradients or has_posterior(self) else None,
                options=options,
                most_film=most_film,
            )
            task = task.after_steps(steps, seed) if steps else task
        return task if pile is None else task.with_pile(pile, seed)

    @torch.no_grad()
    def adapt(
        self,
        images: Images,
        labels: Labels | None = None,
        *,
        names: Names = None,
        groups: Groups | None = None,
        steps: int = 0,
        pile: Images | None = None,
        seed: int = 0,
    ) -> Classifier:
        """Make a classifier from a few labelled images. Look-alikes are held out together.

        Args:
            images: N paths, PIL images or arrays, a tensor [N, 3, H, W], or a source with its own labels.
            labels: N integers or N strings. Leave them out for class folders, a label file or a dataset.
                With one class, `novelty` finds what departs from it. With N lists, an image has any number.
            names: True lets the labels' words count as evidence. A mapping gives their descriptions.
            groups: N values, such as each image's clip or patient. A group is held out as a whole. By default
                they come from a label file's group column.
            steps: Gradient steps on this task's FiLM. Each costs about two passes over 40 examples.
            pile: Unlabelled images of the same kind. They help below five shots, and a sample is used.
            seed: Picks the steps' crops and the pile's sample.

        Raises:
            ValueError: If the labels are of mixed kinds, the lengths differ, or an image can't be read.
        """
        images, labels, own_groups = labelled_batch(images, labels)
        # Only what differs from the defaults is passed on, so an override needs only the arguments in use.
        options: dict[str, Any] = {"groups": own_groups if groups is None else groups, "pile": pile}
        options |= {"names": None if names is False else names, "steps": steps or None, "seed": seed or None}
        options = {name: value for name, value in options.items() if value is not None}
        if (kind := kind_of(labels)) is not Categorical:
            return Classifier(other_task(self, kind, images, labels, **options))
        return Classifier.of(self.condition(images, labels, **options))

    def regress(self, images: Images, values: Any, *, groups: Groups | None = None) -> Classifier:
        """Learn a number from a few images. Its predictions have a `mean` [Q] and an `interval(0.9)`.

        Args:
            images: N images, as in `adapt`, like `groups`.
            values: N finite numbers.

        Raises:
            ValueError: If a value isn't a finite number, all are the same, or the lengths differ.

        Examples:
            >>> from cnaps import CNAPs
            >>> estimate = CNAPs.pretrained("resnet18").regress("examples", range(12)).predict("photos")
            >>> estimate.mean.shape, len(estimate.interval(0.9))
            (torch.Size([1]), 2)
        """
        values = list(map(float, Gaussian.encoded(values)))
        return Classifier(other_task(self, Gaussian, as_batch(images, len(values)), values, groups))

    @torch.no_grad()
    @without_autocast()
    def find(self, examples: Images, pile: Images, *, negatives: Images = (), seed: int = 0) -> Tensor:
        """Score a pile by how like the examples each image is. A sample of the pile is the background.

        Args:
            examples: One or more images of what is sought.
            pile: P images, which are read a chunk at a time.
            negatives: Images that are known not to be it.
            seed: Picks that sample.

        Returns:
            Scores [P], higher for more like them. They rank, and are no probabilities.

        Raises:
            ValueError: If there is no example, or an image can't be read.

        Examples:
            >>> from cnaps import CNAPs
            >>> CNAPs.pretrained("resnet18").find("examples/1", "examples").argmax() // 3
            tensor(1)
        """
        check_limits({"seed": seed})
        embedder, head = finder(self, examples := as_batch(examples))
        pixels, wanted, others = embedder.pixels(pile), embedder.embed(examples), embedder.pixels(negatives)
        if not len(pixels):
            return torch.zeros(0)
        sample, scores = background_of(len(pixels), seed), torch.empty(len(pixels))
        background = embedder.embed(pixels.select(sample))
        score = scorer(head, wanted, embedder.embed(others) if len(others) else wanted[:0], background)
        scores[sample], rest = (
            score(background),
            torch.ones(len(pixels)).index_fill(0, sample, 0).nonzero()[:, 0],
        )
        chunks = embedder.in_chunks(pixels.select(rest))
        for rows, chunk in zip(rest.split(embedder.chunks.size), chunks, strict=False):
            scores[rows] = score(embedder.embed(chunk))
        return scores

    def forward(
        self,
        support: Images,
        support_labels: Labels,
        query: Images,
        samples: int = 1,
        seed: int | None = None,
        *,
        lite: int | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """Adapt to a support set and answer queries, differentiably.

        Args:
            support: N images, with N `support_labels`.
            query: Q images.
            samples: Above 1, the model's noise is on. A noise that you gave is on in train mode too.
            seed: Picks that noise. By default each call draws anew from torch's generator.
            lite: Back-propagate through this many random support images only (LITE). The logits stay the
                same, the gradient is unbiased, and a large support set takes little memory.
            recompute: Keep no activations, and compute them again for the exact gradient.

        Returns:
            Logits [samples, Q, way], with the classes in sorted order.
        """
        check_limits({"samples": samples, "seed": seed})
        options: dict[str, Any] = ({} if lite is None else {"lite": lite}) | (
            {"recompute": True} if recompute else {}
        )
        task = self.condition(support, support_labels, **options)
        if samples == 1 and not (self.training and self.trains_with_noise):
            return task.logits(query)[None]
        return sampled_logits(task, query, samples, seed)

    @torch.no_grad()
    @without_autocast()
    def embed(self, images: Images) -> Tensor:
        """The frozen backbone's final features [N, width] of N images. Raises `ValueError` for none."""
        return self.frozen_embedder().embed(images, self.backbone.width)

    @without_autocast()
    def suggest(self, pile: Images, count: int) -> list[int]:
        """Pick the images of an unlabelled pile to label first: those that best stand for the rest.

        Args:
            pile: Images, or their features [N, width] from `embed`.
            count: How many to pick.

        Returns:
            Their positions in the pile.

        Raises:
            ValueError: If `count` is more than the pile has, or the features have another width.
        """
        if is_embedded(pile, self.backbone.width):
            return first_picks(torch.as_tensor(pile), count)
        images = as_batch(pile)
        check_count(count, len(images))
        with torch.no_grad():
            embedder = self.frozen_embedder(examples=images[:: len(images) // TYPICAL + 1])
            return first_picks(embedder.embed(images, self.backbone.width), count) if count else []

    def penalty(self) -> Tensor:
        """The FiLM generator's penalty, to add to a loss."""
        own = getattr(self.feature_adaptation_network, "penalty", None)
        return torch.zeros(()) if own is None else own()

    def at_size(self, side: int) -> Self:
        """A view of the model, with the same weights, that resizes images to this side."""
        if side == self.image_size:
            return self
        view = view_of(self)
        view.preprocessing = replace(self.preprocessing, image_size=side)
        return view

    def frozen_embedder(
        self, chunks: Chunks | None = None, examples: Tensor | list | None = None
    ) -> Embedder:
        """The unadapted backbone, with the views if the head reads them, so that tasks share its features.

        Args:
            examples: The images that set its range and its channels.
        """
        preprocessing = self.preprocessing if examples is None else fitted_to(self.preprocessing, examples)
        settings = preprocessing, chunks or Chunks(self.chunk_size), self._usable_cache()
        return Embedder(self._running_backbone(), *settings, views=self.head.reads_views, half=self._half())

    def pixels(self, images: Images, reused: bool = False) -> Pixels:
        return Pixels(images, self.preprocessing, next(self.backbone.parameters()), reused)

    def support_set(self, images: Images, labels: Labels) -> SupportSet:
        """What the set encoder would read of these N images and their N labels."""
        pixels, labels = self.pixels(images, reused=True), as_labels(labels)
        support = Support.of(pixels, labels, range(len(pixels)))
        return _support_set(self.frozen_embedder(), support, Categorical.of(labels))

    def _reads_many_channels(self) -> bool:
        """Only views can be weighed picture by picture."""
        reads_pixels = not isinstance(self.set_encoder, LabelledSetEncoder | ConstantSetEncoder | None)
        is_coupled = self.blend_weights or self.architecture.adaptation == "film-ar"
        return isinstance(self.head, EvidenceHead) and not (reads_pixels or is_coupled)

    def _kept(self, frozen: Embedder) -> Self:
        """The model as it is now, for adapting again to images that were read as this task reads them."""
        kept = snapshot_of(self)
        kept.preprocessing = frozen.preprocessing
        return kept

    def parts(self) -> tuple[Encoder | None, FilmGenerator, Head]:
        """Without gradients they are copies in eval mode, which a task keeps while the model trains on."""
        encoder, generator, head = self.set_encoder, self.feature_adaptation_network, self.head
        if not torch.is_grad_enabled():
            encoder = None if encoder is None else view_of(encoder).eval()
            generator, head = view_of(generator).eval(), copy.deepcopy(head).eval()
        generator = as_generator(generator, self.architecture.adaptation == "film-ar", self.backbone.stages)
        if encoder is None and generator.adapts:
            raise ValueError("a feature adaptation network needs a set_encoder: build with adaptation='film'")
        return None if encoder is None else as_encoder(encoder), generator, head

    def _class_texts(self, likelihood: Categorical, names: Names) -> tuple[dict[str, Any], Tensor | None]:
        """The option that gives these names again, and their embeddings [way, backbone width]."""
        if (descriptions := describe(likelihood.classes.names, names)) is None:
            return {}, None
        texts = embed_names(self.backbone, descriptions, likelihood.classes.names)
        if not self.head.reads_names:
            raise ValueError("this model's head makes no use of class names: head='evidence' does")
        return {"names": descriptions}, texts


def _checked_summary(z: Any, encoder: Encoder | None, like: Tensor) -> Tensor:
    if encoder is None:
        raise ValueError("this model has no set encoder, and so no use for z")
    if (z := torch.as_tensor(z).to(like)).shape != (SUMMARY_WIDTH,) or not z.isfinite().all():
        raise ValueError(f"z must be {SUMMARY_WIDTH} finite numbers, and this has the shape {list(z.shape)}")
    return z


def _support_set(frozen: Embedder, support: Support, likelihood: Categorical) -> SupportSet:
    assert support.pixels is not None
    targets = likelihood.targets(support.labels, next(frozen.frozen.parameters()))
    embed = (frozen if frozen.views else frozen.changed(views=True)).embed
    return SupportSet(
        support.pixels,
        targets,
        frozen.frozen,
        frozen.chunks,
        frozen.half_precision,
        embed,
        support.find_groups,
    )
