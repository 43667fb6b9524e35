"""Opening a backbone with its pretrained weights, and referring to it from a saved file."""

import copy
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

import torch

from cnaps.backbones import hub
from cnaps.backbones.base import Backbone, Origin, is_frozen_norm
from cnaps.backbones.digests import checksum
from cnaps.backbones.families import FAMILIES
from cnaps.backbones.folder import CONFIG, Folder, local_folder
from cnaps.backbones.outline import outline_or_real
from cnaps.backbones.resnet import original_resnet
from cnaps.backbones.timm_models import FilmTimmVit, read_timm
from cnaps.compute.sharing import view_of
from cnaps.config.parts import build_part, known_parts, part_arguments, part_name
from cnaps.storage import original
from cnaps.storage.cache_folder import cache_folder, library_versions
from cnaps.storage.container import Header, Tensors, under, with_prefix
from episodes.preprocessing import Preprocessing

OneSource = str | os.PathLike[str] | Backbone
BackboneSource = OneSource | Sequence[OneSource]

_ORIGINAL = "original"


def open_backbone(
    source: BackboneSource, arguments: Mapping[str, Any] | None = None, seed: int = 0
) -> Backbone:
    """The backbone with its pretrained weights, and any further sources as its companions.

    Args:
        arguments: For the constructor of a class that the first source names.
            Any other takes only `{"stages": 1}`, which runs a timm ViT as one stage.
        seed: Seeds the weights that such a class leaves random.
    """
    first, *others = sources_of(source)
    backbone = _open_new(first, arguments, seed)
    return backbone.with_companions([_open_new(each, None, seed) for each in others]) if others else backbone


def sources_of(source: BackboneSource) -> list[OneSource]:
    """Several come as a list, or as one text that joins them with + and is no path itself."""
    if isinstance(source, str) and not Path(source).expanduser().exists():
        return list(source.split("+"))
    return list(source) if isinstance(source, list | tuple) and source else [source]  # type: ignore[list-item]


def _open_new(source: OneSource, arguments: Mapping[str, Any] | None, seed: int) -> Backbone:
    if isinstance(source, str) and source in known_parts(Backbone):
        return _build(source, arguments, seed)
    if arguments and dict(arguments) != {"stages": 1}:
        raise ValueError(f"only a backbone class of your own takes arguments, such as {min(arguments)}")
    backbone = _open(source)
    return as_stored(backbone, {}) if arguments else backbone


def original_backbone(state: Tensors, path: Path) -> Backbone:
    backbone = _build(_ORIGINAL)
    original.load_backbone(backbone, state, path)
    backbone.is_known = True
    return backbone


def reference(backbone: Backbone) -> tuple[Header, Tensors]:
    """What a file keeps of a backbone: its name, and its weights only if the name doesn't lead to them."""
    origin = backbone.origin or Origin(part_name(type(backbone)))
    header: Header = {"name": origin.name, "sha256": origin.sha256, "stages": backbone.stages}
    if origin.revision:
        header["revision"] = origin.revision
    if arguments := part_arguments(backbone):
        header["arguments"] = arguments
    if backbone.film_layers != _without_frozen_norms(backbone):
        header["frozen_norms"] = True
    weights = {} if _sha256(backbone) else backbone.own_state()
    for number, companion in enumerate(backbone.companions):
        own, tensors = reference(companion)
        header.setdefault("companions", []).append(own | {"preprocessing": asdict(companion.preprocessing)})
        weights |= with_prefix(f"companions.{number}", tensors)
    return header, weights


def reopen(
    header: Header, weights: Tensors, source: BackboneSource | None = None, lazy: bool = False
) -> Backbone:
    """The inverse of `reference`.

    Args:
        source: Where the backbones are now, or the first few of them.
        lazy: An outline will do.
    """
    given: list[Any] = [None] if source is None else sources_of(source)
    if len(given) == 1 and isinstance(first := given[0], Backbone) and first.companions:
        given = [first.with_companions([]), *first.companions[: len(header.get("companions", ()))]]
    headers = [header, *header.get("companions", ())]
    if len(given) > len(headers):
        raise ValueError(f"{len(given)} backbones were given, and this file has {len(headers)}")
    own = {name: value for name, value in weights.items() if not name.startswith("companions.")}
    states = [own, *(under(f"companions.{number}", weights) for number in range(len(headers) - 1))]
    backbone, *others = starmap(_outlined if lazy else _reopen, zip_longest(headers, states, given))
    if others:
        backbone = backbone.with_companions(others)
        for companion, entry in zip(backbone.companions, headers[1:], strict=True):
            companion.preprocessing = Preprocessing(**entry["preprocessing"])
    return backbone


def _outlined(header: Header, weights: Tensors, source: OneSource | None) -> Backbone:
    is_plain = header["sha256"] and not (weights or header.get("frozen_norms") or hub.options.get())
    if not is_plain or isinstance(source, Backbone):
        return _reopen(header, weights, source)
    place = (
        str(Path(source).expanduser().resolve()) if source and Path(source).expanduser().exists() else source
    )
    own = [header.get(key) for key in ("name", "sha256", "stages", "revision")]
    key = hashlib.sha256(ascii([library_versions(), place, *own]).encode()).hexdigest()[:32]
    return outline_or_real(cache_folder() / "outlines" / key, partial(_reopen, header, weights, place))


def _reopen(header: Header, weights: Tensors, source: OneSource | None) -> Backbone:
    name, sha256 = header["name"], header["sha256"]
    if source in (None, name) and sha256 is None:
        backbone = _build(name, header.get("arguments"))
    else:
        revision = header.get("revision")
        backbone = _open(
            name if source is None else source, None if weights else sha256, revision, saved=True
        )
    if weights:
        backbone = copy.deepcopy(backbone) if backbone is source else backbone  # other models may share it
        try:
            backbone.load_state_dict(weights)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise ValueError(f"this file's weights don't fit the backbone: {reason}") from None
    elif (_sha256(backbone) if backbone is source else backbone.origin.sha256) != sha256:
        raise ValueError(
            f"the backbone's weights differ from those of {name} that this file was made with "
            f"(SHA-256 {sha256[:12]}...): give a folder that holds those as the backbone"
        )
    backbone.is_known = True
    return as_stored(backbone, header)


def as_stored(backbone: Backbone, header: Header) -> Backbone:
    """The backbone in the layout that a file's reference means, which decides the shapes of its FiLM."""
    if isinstance(backbone, FilmTimmVit) and header.get("stages", 1) == 1:
        return backbone.as_one_stage()
    if not header.get("frozen_norms") and (layers := _without_frozen_norms(backbone)) != backbone.film_layers:
        backbone = view_of(backbone)
        backbone.film_layers = layers
    if header.get("stages", backbone.stages) != backbone.stages:
        raise ValueError(f"this file needs a backbone of {header['stages']} stages, not {backbone.stages}")
    return backbone


def _without_frozen_norms(backbone: Backbone) -> list[list[str]]:
    """The layers that get FiLM in a file that doesn't say "frozen_norms"."""
    part = backbone.net.get_submodule
    return [[name for name in names if not is_frozen_norm(part(name))] for names in backbone.film_layers]


def _open(
    source: OneSource, sha256: str | None = None, revision: str | None = None, saved: bool = False
) -> Backbone:
    """From the hub, the first copy whose digest is `sha256`, or else the last that there is."""
    if isinstance(source, Backbone):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"backbone takes a name, a folder or a cnaps.Backbone, not a {type(source).__name__}"
        )
    name, path = os.fspath(source), Path(source).expanduser()
    if name in known_parts(Backbone):
        return _build(name)
    if path.is_file():
        return original_backbone(original.read_state(path), path)
    if path.is_dir():
        return _read(str(path.resolve()), local_folder(path))
    for folder in hub.copies(name, revision, needs_processor=not saved):
        backbone = _read(name, folder)
        if sha256 in (None, backbone.origin.sha256):
            break
    if sha256 and revision:  # a mirror's commit hash would mean nothing on the hub
        backbone.origin = replace(backbone.origin, revision=revision)
    return backbone


def _build(name: str, arguments: Mapping[str, Any] | None = None, seed: int = 0) -> Backbone:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            backbone = original_resnet() if name == _ORIGINAL else build_part(Backbone, name, arguments)
        except ValueError as error:
            if "missing a required" not in str(error):
                raise
            raise ValueError(
                f"{error}. It takes arguments: give them, or build it yourself and pass it as backbone="
            ) from None
    backbone.origin = Origin(name)
    return backbone


def _read(name: str, folder: Folder) -> Backbone:
    family = folder.model_type.removesuffix("_vision_model")
    reader = FAMILIES.get(family, read_timm if "architecture" in folder.config else None)
    if reader is None:
        raise ValueError(
            f"the backbone in {folder.path} is no timm model, and its model_type {family!r} is none of "
            f"{', '.join(FAMILIES)}"
        )
    # The weights are hashed on another core while the library is imported.
    with ThreadPoolExecutor(1) as background:
        sha256 = background.submit(folder.sha256)
        with folder.reading(), torch.random.fork_rng(devices=[]):
            backbone = reader(folder)
    revision = folder.path.name if folder.repository else None
    files = [str(each) for each in (folder.path / CONFIG, *folder.weights)]
    backbone.origin = Origin(name, sha256.result(), checksum(backbone), revision, files)
    backbone.is_known = True
    return backbone


def _sha256(backbone: Backbone) -> str | None:
    """The digest of the file that the backbone came from, unless its weights were changed since."""
    origin = backbone.origin
    return origin.sha256 if origin and origin.sha256 and origin.checksum == checksum(backbone) else None
