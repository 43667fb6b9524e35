"""The model: weights that turn a support set into a task."""

import copy
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from cnaps.adaptation import assembly
from cnaps.adaptation.conditioning import Conditioning
from cnaps.adaptation.copies import (
    Contents,
    Declared,
    Groups,
    declared_groups,
    distinct_examples,
    name_contradictions,
)
from cnaps.adaptation.names import Names, describe, embed_names
from cnaps.adaptation.support import one_hot
from cnaps.backbones import opening
from cnaps.backbones.base import Backbone
from cnaps.backbones.fast.speedups import FastVersions
from cnaps.backbones.opening import BackboneSource
from cnaps.backbones.trial import try_out
from cnaps.classifier import Classifier
from cnaps.compute.chunks import Chunks
from cnaps.compute.devices import chunk_size_on, outside_transforms, without_autocast
from cnaps.compute.sharing import snapshot_of, view_of
from cnaps.config.limits import check_limits
from cnaps.config.parts import part_name
from cnaps.config.settings import DEFAULT_BACKBONE, SHIPPED, Architecture, Precision
from cnaps.embedder import Embedder, batch_norm_names, runs_in_half
from cnaps.features.cache import FeatureCache
from cnaps.features.pixels import Pixels
from cnaps.heads.base import Context, Head
from cnaps.interop.hub import HubMixin
from cnaps.networks.encoder import Encoder, SupportSet, as_encoder
from cnaps.networks.generator import FilmGenerator, as_generator
from cnaps.storage import container, migrations, models, original
from cnaps.storage.container import Header, Tensors, under
from cnaps.task import Task
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.mc_dropout import Dropout
from cnaps.uncertainty.methods import Posterior, Readapting
from cnaps.uncertainty.noise import Noise
from cnaps.uncertainty.posterior import Redrawing, WeightPosterior, has_posterior
from cnaps.uncertainty.selection import check_count, first_picks, is_embedded
from episodes.batches import Images, as_batch, labelled_batch, value_range_of
from episodes.classes import Labels
from episodes.preprocessing import Preprocessing

IMAGE_SIZES = range(16, 1025)


class CNAPs(nn.Module, HubMixin):
    """Conditional neural adaptive processes, untrained, on a frozen pretrained backbone.

    The head, the set encoder and the generator are each given by name, as a class, or as an object.

    Args:
        backbone: A hub name, a folder, a checkpoint of the original implementation, or a `Backbone`.
        adaptation: "none", "film" or "film-ar".
        head: "evidence", "linear" (generated), "ridge", "mahalanobis", "prototype", "linear-original", or
            your own `Head`. By default "evidence" on a backbone with a text tower, and else "linear".
        norm: "batch" or "task".
        set_encoder: "backbone", "labelled", "original", "constant", or your own `Encoder`.
        generator: The network behind "film": "compact", "shared", "original", "none", or your own
            `FilmGenerator`.
        taps: Let the head of an adapted model also read the backbone's middle stages.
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

    _kind = "model"

    def __init__(
        self,
        backbone: BackboneSource = DEFAULT_BACKBONE,
        adaptation: str = "film",
        head: str | type[Head] | Head | None = None,
        norm: str = "batch",
        *,
        set_encoder: str | type[Encoder] | nn.Module = "backbone",
        generator: str | type[FilmGenerator] | nn.Module = "compact",
        taps: bool = True,
        amounts: Sequence[float] = (1.0,),
        arguments: Mapping[str, Mapping[str, Any]] | None = None,
        image_size: int | None = None,
        noise: Noise | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        choices: dict = {"adaptation": adaptation, "norm": norm, "arguments": dict(arguments or {})}
        given = {"head": head, "set_encoder": set_encoder, "generator": generator}
        choices |= {role: assembly.name_of(role, part) for role, part in given.items()}
        architecture = Architecture(backbone="", taps=taps, amounts=tuple(amounts), **choices)
        assembly.check_given(architecture, given)
        check_limits({"seed": seed})
        if not isinstance(noise, Noise | None):
            raise ValueError(f"noise takes a method such as cnaps.uncertainty.Dropout(), not {noise!r}")
        self.backbone = opening.open_backbone(backbone, architecture.arguments.get("backbone"), seed)
        self.architecture = assembly.resolved(architecture, self.backbone)
        self.preprocessing = self.backbone.preprocessing
        if image_size is not None:
            self.image_size = image_size
        if not self.backbone.is_known:
            try_out(self.backbone, self.image_size, adaptation != "none")
        self._chunk_size: int | None = None
        self.precision: Precision = "auto"
        self.calibration = Calibration()
        self.cache: FeatureCache | None = None
        self.trained_on: dict[str, Any] = {}
        self._recomputes = self._on_episodes = False
        self._fast: FastVersions | None = None

        parts = assembly.assemble(self.architecture, self.backbone, seed, given)
        self.feature_adaptation_network, self.set_encoder, self.taps, self.head, self.blend_weights = parts
        self.swag: WeightPosterior | None = None
        self._noise = noise or (Posterior() if has_posterior(self) else Dropout())
        self._noise_is_given = noise is not None
        self.to(next(self.backbone.parameters()))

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
    ) -> Task:
        """The differentiable task of a support set. Its arguments are as in `adapt` and `forward`.

        Everything that adapts goes through this method, so a subclass can override it.
        """
        if not isinstance(steps, Integral):
            raise ValueError(f"steps must be a whole number, not {steps!r}")
        if not isinstance(lite, Integral | None):
            raise ValueError(f"lite must be a whole number of support images, not {lite!r}")
        check_limits({"steps": steps, "seed": seed})
        support, labels, own_groups = labelled_batch(support, labels)
        pixels, pile = self.pixels(support, reused=True), None if pile is None else as_batch(pile)
        declared = declared_groups(own_groups if groups is None else groups, len(pixels))
        preprocessing = replace(
            self.preprocessing, value_range=value_range_of(support) or self.preprocessing.value_range
        )

        # Tensors from inference mode can't take part in gradient steps.
        inference, gradients = torch.is_inference_mode_enabled() and not steps, torch.is_grad_enabled()
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            task = self._one_pass(pixels, labels, declared, names, preprocessing, lite)
            if task.support and task.support.origins:
                name_contradictions(task.support.origins.contradictions, support, labels)
            task = task.after_steps(steps, seed) if steps else task
        return task if pile is None else task.with_pile(pile, seed)

    def support_set(self, images: Images, labels: Labels) -> SupportSet:
        """What the set encoder would read of these N images and their N labels."""
        pixels = self.pixels(images, reused=True)
        return self._examples(pixels, one_hot(labels, pixels)[1])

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
            names: True lets the labels' words count as evidence. A mapping gives their descriptions.
            groups: N values, such as each image's clip or patient. A group is held out as a whole. By default
                they come from a label file's group column.
            steps: Gradient steps on this task's FiLM. Each costs about two passes over 40 examples.
            pile: Unlabelled images of the same kind. They help below five shots, and a sample is used.
            seed: Picks the steps' crops and the pile's sample.

        Raises:
            ValueError: If there are fewer than two classes, the lengths differ, or an image can't be read.
        """
        images, labels, own_groups = labelled_batch(images, labels)
        # Only what differs from the defaults is passed on, so an override needs only the arguments in use.
        options: dict[str, Any] = {"groups": own_groups if groups is None else groups, "pile": pile}
        options |= {"names": None if names is False else names, "steps": steps or None, "seed": seed or None}
        task = self.condition(images, labels, **{k: v for k, v in options.items() if v is not None})
        return Classifier(task, condition=snapshot_of(self).condition)

    def forward(
        self,
        support: Images,
        support_labels: Labels,
        query: Images,
        samples: int = 1,
        seed: int | None = None,
        *,
        lite: int | None = None,
    ) -> Tensor:
        """Adapt to a support set and answer queries, differentiably.

        Args:
            support: N images, with N `support_labels`.
            query: Q images.
            samples: Above 1, the model's noise is on. A noise that you gave is on in train mode too.
            seed: Picks that noise. By default each call draws anew from torch's generator.
            lite: Back-propagate through this many random support images only (LITE). The logits stay the
                same, the gradient is unbiased, and a large support set takes little memory.

        Returns:
            Logits [samples, Q, way], with the classes in sorted order.
        """
        check_limits({"samples": samples, "seed": seed})
        options: dict[str, Any] = {} if lite is None else {"lite": lite}
        task = self.condition(support, support_labels, **options)
        if samples == 1 and not (self.training and self.trains_with_noise):
            return task.logits(query)[None]
        return task.sample(query, samples, seed)

    @torch.no_grad()
    def embed(self, images: Images) -> Tensor:
        """The frozen backbone's final features [N, width] of N images. Raises `ValueError` for none."""
        pixels = self.pixels(images)
        if not len(pixels):
            raise ValueError("there are no images to embed")
        chunks, cache = Chunks(self.chunk_size), self._usable_cache()
        return self.frozen_embedder().embed(pixels, chunks, cache, self.backbone.width)

    def frozen_embedder(self) -> Embedder:
        """The unadapted backbone, with the views if the head reads them, so that tasks share its features."""
        return Embedder(self._running_backbone(), half=self._half(), views=self.head.reads_views)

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
        return first_picks(self.embed(images), count) if count else []

    def penalty(self) -> Tensor:
        """The FiLM generator's penalty, to add to a loss."""
        own = getattr(self.feature_adaptation_network, "penalty", None)
        return torch.zeros(()) if own is None else own()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, backbone: BackboneSource | None = None) -> Self:
        """Open a run folder, a saved model, or a checkpoint of the original implementation.

        Args:
            backbone: Where the model's backbone is now, if not where it was. Its weights are checked.

        Raises:
            ValueError: If the file is damaged, of another kind or from a newer release.
        """
        file = models.model_file(path)
        if original.is_torch_file(file):
            state = original.read_state(file)
            model = cls(opening.original_backbone(state, file), **original.variant(state))
            original.load_adaptation(model, batch_norm_names(model.backbone), state, file)
            return model
        header, tensors = container.read(file, "model")
        with container.damage_blamed_on(file):
            parts = dict(header["parts"])
            for role in parts.pop("unbuildable", ()):
                raise ValueError(f"{file} can't build its {role}, a {parts[role]}: {models.SWAP_ADVICE}")
            if (name := header.get("class", "CNAPs")) not in [each.__name__ for each in cls.__mro__]:
                warnings.warn(f"{file} was saved by a {name}, and may answer otherwise here", stacklevel=2)
            opened = opening.reopen(header["backbone"], under("backbone", tensors), backbone)
            # A subclass's constructor may know only the arguments that a file of version 1 has.
            unused = {"amounts": [1.0], "arguments": {}}
            model = cls(opened, **{key: value for key, value in parts.items() if unused.get(key) != value})
            model._fill(header, tensors, file)  # noqa: SLF001
        return model

    @classmethod
    def pretrained(cls, name: str = SHIPPED[0], *, backbone: BackboneSource | None = None) -> Self:
        """Open a shipped model: "dinov2-small", "siglip-base" or "resnet18". `backbone` is as in `load`."""
        return cls.load(models.shipped_path(name), backbone=backbone)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trained parts, the settings and a reference to the backbone as one safetensors file."""
        reference, weights = opening.reference(self.backbone)
        header = {
            "class": type(self).__name__,
            "backbone": reference,
            "parts": self._described(),
        } | self._settings()
        container.write(Path(path).expanduser(), "model", header, models.stored_state(self, weights))

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Fill this model from a saved one with the same parts. It serves models with parts swapped in."""
        file = models.model_file(path)
        header, tensors = container.read(file, "model")
        with container.damage_blamed_on(file):
            opened = opening.reopen(header["backbone"], under("backbone", tensors), self.backbone)
            self._fill(header, tensors, file)
            if opened is not self.backbone:
                self.backbone = opened
            if differing := assembly.differences(header["parts"], self._described()):
                warnings.warn(f"{file} was saved with another {' and '.join(differing)}", stacklevel=2)

    @property
    def image_size(self) -> int:
        """The side that images are resized to, in Python and in the commands."""
        return self.preprocessing.image_size

    @image_size.setter
    def image_size(self, size: int) -> None:
        if not isinstance(size, int) or size not in IMAGE_SIZES:
            raise ValueError(f"image_size must be from {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]}, not {size!r}")
        if self.backbone.fixed_size and size != self.image_size:
            raise ValueError(f"this backbone works at an image size of {self.image_size} only")
        self.preprocessing = replace(self.preprocessing, image_size=size)

    photo_size = image_size

    @property
    def chunk_size(self) -> int:
        """Images that go through the network at once: 32, or up to 256 on a large GPU. It changes memory."""
        return self._chunk_size or chunk_size_on(next(self.backbone.parameters()).device)

    @chunk_size.setter
    def chunk_size(self, size: int | None) -> None:
        self._chunk_size = None if size is None else Chunks(size).size

    @property
    def fast(self) -> bool:
        """Whether new tasks use the quickest arithmetic and decoding, and an early exit for easy queries."""
        return self._fast is not None

    @fast.setter
    def fast(self, on: bool) -> None:
        self._fast = (self._fast or FastVersions()) if on else None
        self.preprocessing = replace(self.preprocessing, draft=bool(on))

    @property
    def fallback(self) -> bool | None:
        """True if a support set may decline FiLM, as 0 is among the `amounts`. None takes that 0 away."""
        return (0 in self.architecture.amounts and any(self.architecture.amounts)) or None

    @fallback.setter
    def fallback(self, on: bool | None) -> None:
        if on and self.set_encoder is None:
            raise ValueError("this model doesn't adapt its backbone, so it has no FiLM to decline")
        always = replace(self.architecture, amounts=tuple(filter(None, self.architecture.amounts)) or (1.0,))
        self.architecture = self.architecture.with_fallback(True) if on else always

    @property
    def noise(self) -> Noise:
        """The Monte Carlo method. Assigning another than the default counts as giving it."""
        return self._noise

    @noise.setter
    def noise(self, noise: Noise) -> None:
        if noise != self._noise:
            self._noise, self._noise_is_given = noise, noise != Dropout()

    @property
    def trains_with_noise(self) -> bool:
        """Whether the noise is on in train mode with one sample: it was given, and perturbs layers."""
        return self._noise_is_given and self.noise.rate > 0 and not isinstance(self.noise, Readapting)

    @trains_with_noise.setter
    def trains_with_noise(self, on: bool) -> None:
        self._noise_is_given = on

    @property
    def is_frozen(self) -> bool:
        """Whether an image's features are the same in every task."""
        return self.set_encoder is None and not self.blend_weights and not self.head.tunes_backbone

    @contextmanager
    def running(self, image_size: int | None = None, recompute: bool = False) -> Iterator[None]:
        """For training: tasks that are made inside have this size, and keep their copies.

        These are no arguments of `condition`, since they must also hold where an override passes on none.
        """
        kept = self._recomputes, self.preprocessing, self._on_episodes
        self._recomputes, self._on_episodes = recompute, True
        self.preprocessing = replace(self.preprocessing, image_size=image_size or self.image_size)
        try:
            yield
        finally:
            self._recomputes, self.preprocessing, self._on_episodes = kept

    def pixels(self, images: Images, reused: bool = False) -> Pixels:
        return Pixels(images, self.preprocessing, next(self.backbone.parameters()), reused)

    def _one_pass(
        self,
        pixels: Pixels,
        labels: Labels,
        declared: list[Declared],
        names: Names,
        preprocessing: Preprocessing,
        lite: int | None,
    ) -> Task:
        """Support set → z_G → FiLM → features → head."""
        classes, targets = one_hot(labels, pixels)
        descriptions, texts = describe(classes.names, names), None
        if descriptions is not None:
            texts = embed_names(self.backbone, descriptions, classes.names)
            if not self.head.reads_names:
                raise ValueError("this model's head makes no use of class names: head='evidence' does")
        encoder, generator, head = self._parts()
        origins, groups = None, None
        if not self._on_episodes:
            with outside_transforms():
                contents = Contents.of(pixels)
                origins, groups = distinct_examples(contents, targets.argmax(1), declared, head.merges_copies)
            if origins.copies:
                pixels, targets = pixels.select(origins.positions), targets[origins.positions]
        examples, cache = self._examples(pixels, targets, lite), self._usable_cache()
        examples.groups = None if groups is None else groups.to(examples.targets.device)

        z = None if encoder is None else encoder.summarise(examples).flatten()
        context = Context(z, 1.0, texts, self.image_size, examples.groups)
        parts = (generator, self.taps, self.blend_weights, head, self.calibration, cache)
        conditioning = Conditioning(examples, pixels, origins, context, *parts)
        (embedder, fitted), most_film = conditioning.chosen(self.architecture)
        return Task(
            embedder,
            fitted.layer(),
            part_name(type(fitted.general_head)),
            fitted.temperature(),
            classes,
            preprocessing,
            self.noise,
            examples.chunks,
            z=z,
            support=fitted,
            most_film=most_film,
            options={} if descriptions is None else {"names": descriptions},
            cache=None if head.tunes_backbone else cache,
            redrawing=Redrawing(snapshot_of(self)) if has_posterior(self) else None,
        )

    def _parts(self) -> tuple[Encoder | None, FilmGenerator, Head]:
        """Without gradients they are copies in eval mode, which a task keeps while the model trains on."""
        encoder, generator, head = self.set_encoder, self.feature_adaptation_network, self.head
        if not torch.is_grad_enabled():
            encoder = None if encoder is None else view_of(encoder).eval()
            generator, head = view_of(generator).eval(), copy.deepcopy(head).eval()
        generator = as_generator(generator, self.architecture.adaptation == "film-ar", self.backbone.stages)
        if encoder is None and generator.adapts:
            raise ValueError("a feature adaptation network needs a set_encoder: build with adaptation='film'")
        return None if encoder is None else as_encoder(encoder), generator, head

    def _examples(self, pixels: Pixels, targets: Tensor, lite: int | None = None) -> SupportSet:
        chunks = Chunks(self.chunk_size, self._recomputes, lite)
        backbone, half, cache = self._running_backbone(), self._half(), self._usable_cache()
        return SupportSet(
            pixels,
            targets.to(next(backbone.parameters())),
            backbone,
            chunks,
            half,
            lambda images: Embedder(backbone, half=half, views=True).embed(images, chunks, cache),
        )

    def _half(self) -> bool:
        if self.precision not in get_args(Precision):
            raise ValueError(
                f"unknown precision {self.precision!r}: choose from {', '.join(get_args(Precision))}"
            )
        return runs_in_half(self.precision, self._running_backbone())

    def _running_backbone(self) -> Backbone:
        return self.backbone if self._fast is None else self._fast.of(self.backbone)

    def _usable_cache(self) -> FeatureCache | None:
        """None while the backbone trains, since its features change with every step."""
        return None if any(weight.requires_grad for weight in self.backbone.parameters()) else self.cache

    def _described(self) -> dict[str, Any]:
        modules: dict[str, nn.Module | None] = {
            "set_encoder": self.set_encoder,
            "generator": self.feature_adaptation_network,
            "head": self.head,
        }
        # A head that was swapped in has only the taps that the model was built with.
        lacks_taps = self.taps is None and not self.head.reads_views and self.set_encoder is not None
        taps = self.architecture.taps and not (lacks_taps and self.backbone.tap_stages)
        return assembly.described(replace(self.architecture.with_fallback(False), taps=taps), modules)

    def _facts(self) -> dict[str, Any]:
        parts = {role.capitalize(): [self._described()[role]] for role in ("adaptation", "head")}
        return parts | {"Image size": f"{self.image_size} pixels"}

    def _settings(self) -> Header:
        """All that decides the answers beside the tensors, and what the model was trained on."""
        optional = {"fallback": self.architecture.has_fallback, "trained_on": self.trained_on}
        optional["trains_with_noise"] = self.trains_with_noise
        return {
            "preprocessing": asdict(replace(self.preprocessing, draft=False)),
            "noise": self.noise.to_dict(),
            "calibration": asdict(self.calibration),
            "swag": self.swag and self.swag.names,
        } | {key: value for key, value in optional.items() if value}

    def _take_settings(self, settings: Header, tensors: Tensors) -> None:
        """The inverse of `_settings`. It also makes room for the optional parts that `tensors` hold."""
        self.swag = WeightPosterior.stored(settings, tensors, next(self.backbone.parameters()))
        self.architecture = self.architecture.with_fallback(settings.get("fallback", False))
        self.trained_on = dict(settings.get("trained_on", {}))
        self.preprocessing = replace(Preprocessing(**settings["preprocessing"]), draft=self.fast)
        self._noise = Noise.from_dict(settings["noise"])
        self._noise_is_given = settings.get("trains_with_noise", False)
        self.calibration = Calibration(**settings["calibration"])

    def _fill(self, header: Header, tensors: Tensors, file: Path) -> None:
        self._take_settings(header, tensors)
        models.fill(self, tensors, file)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = json.dumps(self._settings()).encode()
        destination[prefix + models.SETTINGS] = torch.tensor(list(text), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # torch hands over a copy of the dict. One without the settings leaves them as they are.
        if (text := state_dict.pop(prefix + models.SETTINGS, None)) is not None:
            settings = json.loads(bytes(text.byte().tolist()))
            migrations.drop_fallback_weights(settings, state_dict, prefix)
            own = {name.removeprefix(prefix): value for name, value in state_dict.items()}
            self._take_settings(settings, own)
        super()._load_from_state_dict(state_dict, prefix, *rest)
