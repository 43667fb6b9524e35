"""A backbone's shapes and norm layers, which stand in for it while a cached graph does its work.

Opening a real one imports transformers or timm, which takes longer than labelling a hundred photos.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partialmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cnaps.backbones.base import Backbone, Origin
from cnaps.backbones.digests import checksum, own_identity
from cnaps.compute.sharing import snapshot_of, swap_tensor
from cnaps.storage import container
from episodes.preprocessing import Preprocessing

_COPIED = ("width", "map_widths", "tap_stages", "fixed_size", "exit_scale", "has_class_token")


class _Opener:
    """Opens the real backbone once, for all views of an outline."""

    def __init__(self, open_real: Callable[[], Backbone]) -> None:
        self._open_real = open_real

    @cached_property
    @torch.inference_mode(False)
    def real(self) -> Backbone:
        return self._open_real()

    def text(self, texts: Sequence[str]) -> Tensor:
        return self.real.embed_text(texts)


class Outline(Backbone):
    """FiLM folds into its norms as usual. If torch has to run it after all, it opens the real one."""

    listed = False
    is_known = _builds_net = True
    is_tiny = False

    def __init__(self, facts: dict[str, Any], tensors: dict[str, Tensor], opener: _Opener) -> None:
        stages = (nn.ModuleList(map(nn.LayerNorm, widths)) for widths in facts["film_widths"])
        super().__init__(nn.ModuleList(stages), facts["width"], Preprocessing(**facts["preprocessing"]))
        self.net.load_state_dict(tensors)
        vars(self).update({name: facts[name] for name in _COPIED})
        self._opener, self.known_identity = opener, facts["identity"]
        self.origin = replace(Origin(**facts["origin"]), checksum=checksum(self))
        self.text = opener.text if facts["has_text"] else None

    def find_film_layers(self) -> list[list[str]]:
        return [[f"{i}.{j}" for j in range(len(stage))] for i, stage in enumerate(self.net.children())]  # type: ignore[arg-type]

    def own_network(self) -> Backbone:
        real = snapshot_of(self._opener.real).to(_norms(self)[0].weight)
        real.preprocessing, real.is_fast = self.preprocessing, self.is_fast
        for theirs, own in zip(_norms(real), _norms(self), strict=True):
            if not isinstance(own.weight, nn.Parameter):  # FiLM was folded into it
                swap_tensor(theirs, "weight", own.weight)
                swap_tensor(theirs, "bias", own.bias)
        return real

    def _real(self, method: str, *arguments: Any) -> Any:
        has_weights = method in ("stem", "stage", "pool")
        return getattr(self.own_network() if has_weights else self._opener.real, method)(*arguments)

    stem, stage, pool, as_map, positions, class_token, shrink = (  # type: ignore[assignment]
        partialmethod(_real, "stem"),
        partialmethod(_real, "stage"),
        partialmethod(_real, "pool"),
        partialmethod(_real, "as_map"),
        partialmethod(_real, "positions"),
        partialmethod(_real, "class_token"),
        partialmethod(_real, "shrink"),
    )


def outline_or_real(file: Path, open_real: Callable[[], Backbone]) -> Backbone:
    """The outline in `file`, if the weights' files are unchanged. Otherwise the backbone, which renews it."""
    with suppress(OSError, ValueError):
        facts, tensors = container.read(file, "outline")
        if _stamps(facts["origin"]["files"]) == facts["stamps"]:
            with torch.inference_mode(False):
                return Outline(facts, tensors, _Opener(open_real))
    real = open_real()
    if all(real.film_layers) and not real.is_tiny:
        facts = {name: getattr(real, name) for name in (*_COPIED, "has_text")}
        facts |= {"film_widths": [list(map(len, stage)) for stage in real.film_weights()]}
        facts |= {"origin": asdict(real.origin), "preprocessing": asdict(real.preprocessing)}
        tensors = {
            f"{i}.{j}.{kind}": getattr(real.net.get_submodule(name), kind)
            for i, names in enumerate(real.film_layers)
            for j, name in enumerate(names)
            for kind in ("weight", "bias")
        }
        with suppress(OSError):  # a cache that can't be written only costs time
            facts |= {"identity": own_identity(real), "stamps": _stamps(real.origin.files)}
            container.write(file, "outline", facts, tensors)
    return real


def _norms(backbone: Backbone) -> list[Any]:
    return [backbone.net.get_submodule(name) for names in backbone.film_layers for name in names]


def _stamps(files: Sequence[str]) -> str:
    return json.dumps([(each.st_size, each.st_mtime_ns) for each in map(Path.stat, map(Path, files))])
