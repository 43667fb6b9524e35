"""A model's parts and settings, and its file. It holds weights, and never a task."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, get_args

import torch
from torch import nn

from cnaps.adaptation import assembly
from cnaps.adaptation.amounts import MOST_SHRINKAGE
from cnaps.backbones import opening
from cnaps.backbones.base import Backbone
from cnaps.backbones.opening import BackboneSource
from cnaps.backbones.trial import try_out
from cnaps.compute.chunks import Chunks, chunk_size_on
from cnaps.compute.sharing import view_of
from cnaps.config import presets
from cnaps.config.limits import check_limits
from cnaps.config.parts import find_part
from cnaps.config.settings import DEFAULT_BACKBONE, SHIPPED, Architecture, Precision
from cnaps.embedder import batch_norm_names, runs_in_half
from cnaps.features.cache import FeatureCache
from cnaps.heads.base import Head
from cnaps.interop.hub import HubMixin
from cnaps.networks.encoder import Encoder
from cnaps.networks.generator import FilmGenerator
from cnaps.storage import container, migrations, models, original
from cnaps.storage.container import Header, Tensors, under
from cnaps.uncertainty.calibration import Calibration
from cnaps.uncertainty.mc_dropout import Dropout
from cnaps.uncertainty.methods import Posterior, Readapting
from cnaps.uncertainty.noise import Noise
from cnaps.uncertainty.posterior import WeightPosterior, has_posterior
from episodes.preprocessing import Preprocessing

IMAGE_SIZES = range(16, 1025)


class Weights(nn.Module, HubMixin):
    """All of `CNAPs` but its flow from a support set to a task."""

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
        taps: bool | None = None,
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
        for companion in self.backbone.companions:
            if not companion.is_known:
                try_out(companion, companion.preprocessing.image_size, with_film=False)
        self._chunk_size: int | None = None
        self.precision: Precision = "auto"
        self.calibration = Calibration()
        self.cache: FeatureCache | None = None
        self.trained_on: dict[str, Any] = {}
        self.usual_shrinkage = MOST_SHRINKAGE  # of FiLM in its own domain, which a fallback compares with
        self._fast = False

        parts = assembly.assemble(self.architecture, self.backbone, seed, given)
        self.feature_adaptation_network, self.set_encoder, self.taps, self.head, self.blend_weights = parts
        if len(opening.sources_of(backbone)) > 1 and not self.head.reads_views:
            raise ValueError("several backbones need a head that weighs their views: evidence or gp")
        self.swag: WeightPosterior | None = None
        self._noise = noise or (Posterior() if has_posterior(self) else Dropout())
        self._noise_is_given = noise is not None
        self.to(next(self.backbone.parameters()))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, backbone: BackboneSource | None = None, lazy: bool = False
    ) -> Self:
        """Open a run folder, a saved model, or a checkpoint of the original implementation.

        Args:
            backbone: Where the model's backbone is now, if not where it was. Its weights are checked.
            lazy: Start sooner, by opening the backbone only once torch has to run it. It can't be trained.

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
            # TaskNorm and MAML replace the backbone's layers.
            lazy = lazy and parts["norm"] == "batch" and find_part(Head, parts["head"]).tune is Head.tune
            opened = opening.reopen(header["backbone"], under("backbone", tensors), backbone, lazy)
            model = cls(opened, **parts)
            model._fill(header, tensors, file)  # noqa: SLF001
        return model

    @classmethod
    def pretrained(cls, name: str = SHIPPED[0], *, backbone: BackboneSource | None = None) -> Self:
        """Open a shipped model.

        Args:
            name: "dinov2-small", "siglip-base", "resnet18", or "cnaps-resnet18", whose FiLM is from `z_G`.
            backbone: As in `load`.
        """
        return cls.load(models.shipped_path(name), backbone=backbone)

    @classmethod
    def preset(cls, name: str, backbone: BackboneSource = DEFAULT_BACKBONE, **options: Any) -> Self:
        """A published model's networks, untrained. `Recipe.preset` has its recipe.

        Args:
            name: "cnaps", "cnaps-ar", "cnaps-tasknorm" or "simple-cnaps".
            backbone: By default timm's ResNet-18. A checkpoint of the original code gives its own.
            options: Further arguments of `CNAPs`, such as `seed` or `noise`.

        Examples:
            >>> from cnaps import CNAPs
            >>> CNAPs.preset("cnaps").condition("examples").z.shape
            torch.Size([64])
        """
        return cls(backbone, **presets.networks(name) | options)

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
        """Whether new tasks use int8 and reduced decoding, and an early exit for easy queries."""
        return self._fast

    @fast.setter
    def fast(self, on: bool) -> None:
        self._fast = bool(on)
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
        """Whether an image's features are the frozen backbone's in every task."""
        return not (self.set_encoder or self.taps or self.blend_weights or self.head.tunes_backbone)

    def _half(self) -> bool:
        if self.precision not in get_args(Precision):
            raise ValueError(
                f"unknown precision {self.precision!r}: choose from {', '.join(get_args(Precision))}"
            )
        return runs_in_half(self.precision, self.backbone)

    def _running_backbone(self) -> Backbone:
        backbone = view_of(self.backbone) if self._fast else self.backbone
        backbone.is_fast = self._fast
        return backbone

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
        lacks_taps = self.taps is None and not self.head.reads_views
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
            "usual_shrinkage": self.usual_shrinkage,
            "swag": self.swag and self.swag.names,
        } | {key: value for key, value in optional.items() if value}

    def _take_settings(self, settings: Header, tensors: Tensors) -> None:
        """The inverse of `_settings`. It also makes room for the optional parts that `tensors` hold."""
        self.swag = WeightPosterior.stored(settings, tensors, next(self.backbone.parameters()))
        self.architecture = self.architecture.with_fallback(settings.get("fallback", False))
        self.usual_shrinkage = settings.get("usual_shrinkage", MOST_SHRINKAGE)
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
