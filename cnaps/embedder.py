"""One task's feature extractor: the backbone with its FiLM and norm moments, and its taps or views."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone, Film, Films, StageInputs, averaged_to
from cnaps.backbones.digests import identity, is_as_published
from cnaps.compute import runtime
from cnaps.compute.chunks import Chunks
from cnaps.compute.sharing import snapshot_of, view_of
from cnaps.features import graphs
from cnaps.features.cache import FeatureCache, digest
from cnaps.features.companions import companion_pass
from cnaps.features.given import NoBackbone, Rows
from cnaps.features.pixels import Pixels
from cnaps.features.views import read_stage
from cnaps.networks.taps import Tap
from cnaps.networks.task_norm import TaskNorm
from cnaps.storage.container import under, with_prefix
from episodes.batches import Images
from episodes.preprocessing import Preprocessing

_PIXELS_A_CALL = 224**2

Values = dict[str, Tensor]
Trace = tuple[Backbone, list[Tensor]]

STAGES_NEEDED = (
    "autoregressive FiLM needs a backbone that runs stage by stage, such as a ResNet or a vision "
    "transformer: use adaptation='film' with this one"
)


class _Pass(NamedTuple):
    """Images part of the way through.

    Attributes:
        tapped: The taps' or views' features [N, k] so far.
        beside: The other networks' features [N, m], which follow this one's.
    """

    activations: Tensor
    tapped: Tensor
    beside: Tensor


class Embedder(nn.Module):
    """A backbone, its preprocessing and one task's FiLM: images to features [N, d].

    It shares the backbone's weights and leaves them alone. Calling it takes preprocessed images [N, 3, H, W].

    Args:
        views: The features are all of the backbone's views, and not its final ones and any taps.
        half: The backbone runs in bfloat16.

    Attributes:
        side: If set, images are averaged down to it first. Companions still get the whole.
        patches: The features are the patches of the last stage but one, each of unit length.
        untuned: After gradient steps, the network from before them. Its features are the second half.
    """

    def __init__(
        self,
        backbone: Backbone,
        preprocessing: Preprocessing,
        chunks: Chunks | None = None,
        cache: FeatureCache | None = None,
        *,
        taps: Sequence[Tap] = (),
        views: bool = False,
        half: bool = False,
    ) -> None:
        super().__init__()
        self._frozen = [snapshot_of(backbone)]  # in a list, so that it is no submodule
        self.backbone = view_of(self.frozen)
        self.preprocessing, self.chunks, self.cache = preprocessing, chunks or Chunks(), cache
        self.taps, self.views, self.half_precision = nn.ModuleList(taps), views, half
        self.film: list[list[Film]] = []
        self.side: int | None = None
        self.patches = False
        self.untuned: Embedder | None = None
        self._task_norms: list[str] = []

    def changed(self, **attributes: Any) -> "Embedder":
        """The same network with other `chunks`, another `cache` or another `side`."""
        view = view_of(self)
        vars(view).update(attributes)
        return view

    def pixels(self, images: Images | Pixels, reused: bool = False) -> Pixels:
        """The images as this network reads them. `reused` keeps a copy, for reading them again later."""
        if isinstance(images, Pixels):
            return images
        if isinstance(frozen := self.frozen, NoBackbone):
            return Rows(images, frozen.width, frozen.columns)
        return Pixels(images, self.preprocessing, next(frozen.parameters()), reused)

    def in_chunks(self, pixels: Pixels) -> Iterator[Tensor]:
        """The resized images, a chunk at a time. The next is decoded while the caller works on this one."""
        return pixels.raw_parts(self.chunks.slices(len(pixels)))

    @property
    def frozen(self) -> Backbone:
        """The backbone before adaptation."""
        return self._frozen[0]

    def add_film(self, film: Sequence[Film]) -> None:
        """Adapt the next stage."""
        self.backbone.fold_film(len(self.film), film)
        # Copies, since a generator may hand out its own parameters.
        self.film.append([Film(gamma.clone(), beta.clone()) for gamma, beta in film])

    @property
    def whole_film(self) -> list[list[Film]]:
        """FiLM for every stage. A stage that was left alone has γ = 1 and β = 0."""
        rest = self.frozen.film_weights()[len(self.film) :]
        return self.film + [[Film(torch.ones_like(w), torch.zeros_like(w)) for w in stage] for stage in rest]

    def with_film_changes(self, changes: Tensor) -> "Embedder":
        """A copy with changes [2, channels] added to all γ and β. β is in units of its norm's weight."""
        values, weights = self.task_values(), self.frozen.film_weights()
        stages = changes.split([sum(map(len, stage)) for stage in weights], 1)
        for stage, (films, (gamma, beta)) in enumerate(zip(self.whole_film, stages, strict=True)):
            unit = torch.cat([weight.detach().abs().mean().expand_as(weight) for weight in weights[stage]])
            values[f"gamma.{stage}"] = torch.cat([film.gamma for film in films]) + gamma
            values[f"beta.{stage}"] = torch.cat([film.beta for film in films]) + unit * beta
        return self.with_values(values)

    def use_task_norm(self, alphas: Sequence[Tensor], moments: Sequence[Sequence[Tensor]] = ()) -> None:
        """Replace every batch norm, before FiLM is added. Without `moments`, `adapt` finds them."""
        net = self.backbone.net
        self._task_norms = batch_norm_names(self.backbone)
        for index, (name, alpha) in enumerate(zip(self._task_norms, alphas, strict=True)):
            known = moments[index] if moments else ()
            net.set_submodule(name, TaskNorm(net.get_submodule(name), alpha, *known))

    def forward(self, images: Tensor, beside: Tensor | None = None) -> Tensor:
        """`beside` is what that method gives, where it is known already."""
        if self.patches:
            last = self._states(self._pictures(images), None, self.backbone.stages - 1)[-1]
            maps = F.normalize(self.backbone.as_map(last.activations).to(images.dtype))
            return self._joined(maps.flatten(2).transpose(1, 2).flatten(1), images)
        return self._joined(self._features(self._states(self._pictures(images), beside)[-1]), images)

    def beside(self, images: Tensor) -> Tensor:
        """The features [N, m] that FiLM and noise leave alone: the companions', and then the untuned ones."""
        return self._beside(self._pictures(images))[0]

    def traced(self, images: Tensor) -> tuple[Tensor, list[Trace]]:
        """The features, and each network with the outputs of its stem and stages."""
        beside, traces = self._beside(pictures := self._pictures(images))
        states = self._states(pictures, beside)
        return self._joined(self._features(states[-1]), images), [
            (self.backbone, [each.activations for each in states]),
            *traces,
        ]

    def embed(self, images: Images | Pixels, width: int | None = None) -> Tensor:
        """Features [N, d], or their first `width`. The cache serves 8-bit images that need no gradient."""
        pixels = self.pixels(images)
        if not len(pixels):
            raise ValueError("there are no images to embed")
        if self.cache is None or self._needs_gradient():
            return self.chunks.map(partial(self._run, width, len(pixels)), pixels)
        through_cache = partial(self._through_cache, self.cache, self.fingerprint(), pixels, width)
        return Chunks(self.chunks.size).map(through_cache, torch.arange(len(pixels)))

    def fingerprint(self) -> str:
        """A digest of all that decides an image's features."""
        like = next(self.frozen.parameters())
        settings = repr(
            (
                self.preprocessing,
                like.dtype,
                like.device.type,
                self.half_precision,
                self.side,
                self.frozen.is_fast,
            )
        )
        values: Iterable[Any] = chain.from_iterable(self.task_values().items())
        return digest(identity(self.frozen), settings, *values)

    def adapt(self, support: Pixels, generate: Callable[[StageInputs], Films]) -> Tensor:
        """Take on the FiLM that `generate` gives, and return the support set's features [N, d] under it.

        Autoregressive FiLM and TaskNorm read the support set's activations, so this is all one pass.
        """
        # A copy records TaskNorm's moments. It stays in the graph, in case the pass is recomputed.
        network = view_of(self) if self._task_norms else self
        chunks = Chunks(len(support), self.chunks.exact.recompute) if self._task_norms else self.chunks
        passes: list[_Pass] = []
        reached = 0

        def advance_to(end: int) -> list[_Pass]:
            nonlocal reached
            if not passes:
                parts = chunks.slices(len(support))
                passes.extend(chunks.call(lambda part: network._start(support[part]), part) for part in parts)
            for stage in range(reached, end):
                for index, each in enumerate(passes):
                    passes[index] = chunks.call(network._advance, stage, each)
            reached = end
            return passes

        def inputs(stage: int) -> Tensor:
            if not self.backbone.map_widths:
                raise ValueError(STAGES_NEEDED)
            if stage != (now := len(network.film)):
                raise ValueError(f"a generator asked for the inputs of stage {stage} at stage {now}")
            if chunks.lite is not None:  # LITE picks other images at each stage, so it starts from the pixels
                return chunks.map(partial(self._stage_inputs, stage), support)
            return torch.cat([self._spatial_mean(each) for each in advance_to(stage)])

        for film in generate(inputs):
            network.add_film(film)
        if not (passes or self._task_norms):
            return self.embed(support)
        features = torch.cat([network._features(each) for each in advance_to(self.backbone.stages)])
        if self._task_norms:
            self._take_moments(network)
        return features

    def _run(self, width: int | None, job: int, images: Tensor) -> Tensor:
        """`forward`, in the runtime where that pays. `job` is how many images the caller has in all."""
        if (pictures := self._pictures(images)) is not images:
            return self._joined(self._run(None, job * self.preprocessing.pictures, pictures), images)[
                :, :width
            ]
        values = self._own_values(self.whole_film if all(self.frozen.film_layers) else self.film)
        # Int8 takes one scale from a whole call, so only there must an image go alone.
        most = 1 if self.frozen.is_fast else max(1, _PIXELS_A_CALL // images.shape[2:].numel())
        if (session := self._session(values, images, job, most > 1)) is None:
            return self(images)[:, :width]
        features = session.run_in_parts(images.detach(), {k: v.detach() for k, v in values.items()}, most)
        if self.untuned:
            features = torch.cat([features, self.untuned._run(None, job, images)], 1)
        return features[:, :width]

    def _session(self, values: Values, images: Tensor, job: int, any_batch: bool) -> runtime.Session | None:
        frozen, needs_gradient = self.frozen, torch.is_grad_enabled() and images.requires_grad
        is_plain = images.is_cpu and images.dtype == torch.float32 and not self.half_precision
        if not (is_plain and runtime.is_allowed()) or needs_gradient or self._needs_gradient():
            return None
        # A fast task's examples and queries must be rounded alike, and an outline's backbone is slow to open.
        is_needed = frozen.is_fast or frozen.known_identity
        if (frozen.is_tiny and not is_needed) or any(each._forward_hooks for each in self.backbone.modules()):
            return None
        shapes = images.shape[1:], self.side, [(name, each.shape) for name, each in values.items()]
        weights, is_lasting = self._weights
        key = repr((weights, frozen.is_fast, self.preprocessing.mean, self.preprocessing.std, shapes))

        def export() -> bytes:
            examples = torch.randn(
                2 + any_batch, *images.shape[1:], generator=torch.Generator().manual_seed(0)
            )
            own = {name: each.detach().clone() for name, each in values.items()}
            graph = runtime.exported(_Graph(self.opened(), list(own)), examples, own, ["features"], any_batch)
            return runtime.quantised(graph) if frozen.is_fast else graph

        pixels = math.inf if is_needed else job * images.shape[2:].numel()
        return graphs.find(key, pixels, is_lasting, export)

    @cached_property
    def _weights(self) -> tuple[str, bool]:
        """Their digest, and whether they are the published ones. That is too slow to find for each chunk."""
        return identity(self.frozen), is_as_published(self.frozen)

    def _through_cache(
        self, cache: FeatureCache, fingerprint: str, pixels: Pixels, width: int | None, positions: Tensor
    ) -> Tensor:
        raw = pixels.raw(positions)
        if raw.is_floating_point():
            return self._run(width, len(pixels), pixels[positions])
        keys = [digest(fingerprint, image) for image in raw]
        rows = {key: row for key in keys if (row := cache.get(key)) is not None}
        if missing := {key: index for index, key in enumerate(keys) if key not in rows}:
            computed = self._run(None, len(missing), self.pixels(raw[list(missing.values())])[:])
            for key, row in zip(missing, computed.cpu(), strict=True):
                rows[key] = row
                cache.put(key, row)
        return torch.stack([rows[key][:width] for key in keys]).to(next(self.frozen.parameters()))

    def _needs_gradient(self) -> bool:
        tensors = chain(self.parameters(), self.buffers())
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def _take_moments(self, recorder: "Embedder") -> None:
        self.backbone, self.film = view_of(recorder.backbone), recorder.film
        for name in self._task_norms:
            norm, recording = (each.backbone.net.get_submodule(name) for each in (self, recorder))
            assert isinstance(norm, TaskNorm) and isinstance(recording, TaskNorm)
            norm.mean, norm.variance = recording.hand_over()

    def _autocast(self, like: Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, torch.bfloat16, enabled=self.half_precision)

    def _sized(self, images: Tensor) -> Tensor:
        return averaged_to(images, self.side) if self.side and self.side != images.shape[2] else images

    def _pictures(self, images: Tensor) -> Tensor:
        """Images of many channels [N, 3, P·S, S] as their pictures [N·P, 3, S, S]."""
        count, side = self.preprocessing.pictures, int(images.shape[-1])
        if count == 1 or images.shape[2] == side:
            return images
        return images.reshape(-1, 3, count, side, side).transpose(1, 2).reshape(-1, 3, side, side)

    def _joined(self, features: Tensor, images: Tensor) -> Tensor:
        """An image's pictures' features side by side, with any untuned ones still in the second half."""
        count, halves, width = self.preprocessing.pictures, 1 + bool(self.untuned), int(features.shape[1])
        if count == 1 or images.shape[2] == images.shape[3]:
            return features
        return features.reshape(-1, count, halves, width // halves).transpose(1, 2).reshape(-1, count * width)

    def _beside(self, images: Tensor) -> tuple[Tensor, list[Trace]]:
        features, traces = [images.new_zeros(images.shape[0], 0)], list[Trace]()
        for companion in self.backbone.companions if self.views else ():
            with self._autocast(images):
                views, outputs = companion_pass(companion, images, self.preprocessing)
            features, traces = [*features, views], [*traces, (companion, outputs)]
        if self.untuned:
            plain, more = self.untuned.traced(images)
            features, traces = [*features, plain], traces + more
        return torch.cat(features, 1), traces

    def _start(self, images: Tensor, beside: Tensor | None = None) -> _Pass:
        beside = self.beside(images) if beside is None else beside
        with self._autocast(images):
            return _Pass(
                self.backbone.stem(self._sized(images)), images.new_zeros(images.shape[0], 0), beside
            )

    def _states(self, images: Tensor, beside: Tensor | None, stages: int | None = None) -> list[_Pass]:
        """After the stem, and after each stage or the first few."""
        states = [self._start(images, beside)]
        for stage in range(self.backbone.stages if stages is None else stages):
            states.append(self._advance(stage, states[-1]))
        return states

    def _advance(self, stage: int, before: _Pass) -> _Pass:
        with self._autocast(before.activations):
            activations, tapped = self.backbone.stage(stage, before.activations), before.tapped
            if self.taps and stage in self.backbone.tap_stages:
                tap = self.taps[self.backbone.tap_stages.index(stage)]
                tapped = torch.cat([tapped, tap(self.backbone.as_map(activations))], dim=1)
        if self.views and self.backbone.map_widths:
            tapped = torch.cat([tapped, read_stage(self.backbone, stage, activations, tapped.dtype)], dim=1)
        return _Pass(activations, tapped, before.beside)

    def _stage_inputs(self, stage: int, images: Tensor) -> Tensor:
        return self._spatial_mean(self._states(images, images[:, :0, 0, 0], stage)[-1])

    def _spatial_mean(self, state: _Pass) -> Tensor:
        return self.backbone.as_map(state.activations).mean((2, 3)).to(state.tapped.dtype)

    def _features(self, state: _Pass) -> Tensor:
        with self._autocast(state.activations):
            final = self.backbone.pool(state.activations).to(state.tapped.dtype)
        if not (self.views or self.taps or self.untuned):
            return final
        tapped = state.tapped * final.norm(dim=1, keepdim=True) if self.taps else state.tapped
        parts = [F.normalize(final) if self.views else final, tapped, state.beside]
        return torch.cat([part for part in parts if part.shape[1]], dim=1)

    def task_values(self) -> Values:
        """Everything that `with_values` needs beside the backbone."""
        if not self.untuned:
            return self._own_values(self.film)
        untuned = with_prefix("untuned", self.untuned.task_values()) | {"is_tuned": torch.tensor(True)}
        return self._own_values(self.film) | untuned

    def opened(self) -> "Embedder":
        """The same, with every layer there to be traced or perturbed."""
        if not any(each.known_identity for each in (self.frozen, *self.frozen.companions)):
            return self
        return self.with_values(self.task_values(), self.frozen.opened()).changed(side=self.side)

    def _own_values(self, stages: list[list[Film]]) -> Values:
        values = {name: torch.tensor(True) for name in ("views", "patches") if getattr(self, name)}
        for stage, films in enumerate(stages):
            values[f"gamma.{stage}"] = torch.cat([film.gamma for film in films])
            values[f"beta.{stage}"] = torch.cat([film.beta for film in films])
        for index, tap in enumerate(self.taps):
            values |= {f"tap_{name}.{index}": value for name, value in tap.named_buffers()}
        for index, name in enumerate(self._task_norms):
            norm = self.backbone.net.get_submodule(name)
            values |= {f"norm_{key}.{index}": norm.get_buffer(key) for key in ("alpha", "mean", "variance")}
        return values

    def with_values(self, values: Values, backbone: Backbone | None = None) -> "Embedder":
        """With these `task_values` in place of its own, and on another backbone if one is given."""
        backbone = backbone or self.frozen

        def listed(name: str) -> list[Tensor]:
            return [values[f"{name}.{i}"] for i in range(sum(key.startswith(f"{name}.") for key in values))]

        taps = list(map(Tap, listed("tap_projection"), listed("tap_gains")))
        settings = self.preprocessing, self.chunks, self.cache
        embedder = Embedder(backbone, *settings, taps=taps, views="views" in values, half=self.half_precision)
        embedder.patches = "patches" in values
        if "is_tuned" in values:
            embedder.untuned = self.with_values(under("untuned", values), backbone)
        if listed("norm_alpha"):
            moments = list(zip(listed("norm_mean"), listed("norm_variance"), strict=True))
            embedder.use_task_norm(listed("norm_alpha"), moments)
        for gamma, beta, weights in zip(
            listed("gamma"), listed("beta"), backbone.film_weights(), strict=False
        ):
            channels = [len(weight) for weight in weights]
            embedder.add_film(list(map(Film, gamma.split(channels), beta.split(channels))))
        return embedder


class _Graph(nn.Module):
    """An embedder whose task's values are inputs, so that one graph serves every task."""

    def __init__(self, embedder: Embedder, names: list[str]) -> None:
        super().__init__()
        self.backbone, self._embedder, self._names = embedder.frozen, [embedder], names

    def forward(self, images: Tensor, *values: Tensor) -> tuple[Tensor]:
        (embedder,) = self._embedder
        task = embedder.with_values(dict(zip(self._names, values, strict=True)), self.backbone)
        return (task.changed(side=embedder.side)(images),)


def batch_norm_names(backbone: Backbone) -> list[str]:
    return [name for name, module in backbone.net.named_modules() if isinstance(module, nn.BatchNorm2d)]


def runs_in_half(precision: str, backbone: Backbone) -> bool:
    weight = next(backbone.parameters())
    by_default = weight.is_cuda and weight.dtype == torch.float32 and torch.cuda.is_bf16_supported(False)
    return by_default if precision == "auto" else precision == "bfloat16"
