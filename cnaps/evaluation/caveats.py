"""What stands in the way of a fair figure: unfinished runs, seen classes, and differences from the papers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from cnaps.backbones.base import Backbone
from cnaps.config.settings import SHIPPED
from cnaps.evaluation.methods import NamedMethod
from cnaps.model import CNAPs
from cnaps.storage.models import shipped_path
from episodes import Dataset, Episode, Episodes
from episodes.benchmarks.opening import Benchmark, how_it_differs, share_in_imagenet
from episodes.errors import counted, some_of
from episodes.identity import marked_classes

# Each use of a class, and the splits whose name already says that their classes were used so.
_USES = {"train": ("trained", ["train"]), "valid": ("validated", ["train", "valid"])}


def unfinished_runs(methods: Sequence[NamedMethod], is_allowed: bool) -> Iterator[str]:
    """A note on each model of an unfinished run. Raises ValueError unless that is allowed."""
    for each in methods:
        if not all(model.trained_on.get("finished", True) for model in each.models):
            if not is_allowed:
                raise ValueError(
                    f"{each.title!r} is from an unfinished run, so it is uncalibrated and may be untrained. "
                    "Finish it with train --resume, or add --allow_unfinished (in Python, as an argument)"
                )
            yield f"{each.title!r} is from an unfinished run."


def seen_classes(
    methods: Sequence[NamedMethod], tested: Dataset | Episode, is_allowed: bool
) -> Iterator[str]:
    """A note on each model that has seen these classes. Raises ValueError unless that is allowed."""
    name, split = (tested.name, tested.split) if isinstance(tested, Dataset) else (tested.dataset, None)
    for title, record in ((each.title, model.trained_on) for each in methods for model in each.models):
        for use, (verb, splits) in _USES.items():
            if not (seen := _marked(tested, record.get(use, []))):
                continue
            if not (is_allowed or split in splits):
                raise ValueError(
                    f"{title!r} was {verb} on {counted(len(seen), 'class', 'classes')} that it would be "
                    f"tested on in {name} ({some_of(seen)}). Give data that was held out from training, or "
                    "the --split_seed that it was trained with. To test on them anyway, name their split "
                    "with --split, or add --allow_seen (allow_seen=True in Python)"
                )
            yield f"{title!r} was {verb} on tested classes of {name}."


def _marked(tested: Dataset | Episode, marks: list[dict[str, Any]]) -> list[str]:
    if isinstance(tested, Episode):  # it has only names to go by, and numbers are often new in each task
        known = [each["classes"] for each in marks if each["name"] == tested.dataset]
        return [name for name in tested.classes if not name.isdigit() and any(name in each for each in known)]
    if tested.catalog.numbered:  # most arrays count their labels from 0, so only images tell
        marks = [{"classes": dict(enumerate(each["classes"].values()))} for each in marks]
    return marked_classes(tested, marks)


def published_rows(
    episodes: Sequence[Episodes], datasets: Mapping[str, Dataset]
) -> dict[str, dict[str, Any]]:
    """The papers' figures as rows of the summary, by method and by the dataset's name in `datasets`."""
    rows: dict[str, dict[str, Any]] = {}
    names = {id(dataset): name for name, dataset in datasets.items()}
    for benchmark in (each for each in episodes if isinstance(each, Benchmark)):
        for dataset, figures in zip(benchmark.datasets, benchmark.published, strict=True):
            for method, (accuracy, interval) in figures.items() if id(dataset) in names else ():
                row = {"accuracy": accuracy / 100, "accuracy_interval": interval and interval / 100}
                rows.setdefault(method, {})[names[id(dataset)]] = row
    return rows


def benchmark_notes(methods: Sequence[NamedMethod], datasets: Sequence[Dataset]) -> Iterator[str]:
    """A note on each copy that isn't the published one, and on weights that have seen the classes."""
    yield from filter(None, map(how_it_differs, datasets))
    backbones = (model.backbone for each in methods for model in each.models if model.backbone.pretrained)
    shares = {dataset.name: share_in_imagenet(dataset) for dataset in datasets}
    for pretraining in map(_pretraining, backbones):
        for share, held in (("all", "the classes and images"), ("some", "some classes")):
            if names := [name for name, own in shares.items() if own == share]:
                yield (
                    f"ImageNet holds {held} of {', '.join(names)}, and {pretraining}. Don't compare these "
                    "figures with those of methods that never saw the test classes."
                )
    for name in sorted(shares.keys() & {"cifar-fs", "fc100"}):
        if shipped := ", ".join(each.title for each in methods if any(map(_is_shipped, each.models))):
            yield (
                f"The meta-training of {shipped} used classes of CIFAR-100, among them some of {name}'s test "
                "classes."
            )


def _is_shipped(model: CNAPs) -> bool:
    """Whether it has the largest trained tensor of a shipped model."""
    largest = [max(load_file(shipped_path(name)).values(), key=Tensor.numel) for name in SHIPPED]
    weights = model.state_dict().values()
    return any(own.to(each).equal(each) for own in weights for each in largest if own.shape == each.shape)


def _pretraining(backbone: Backbone) -> str:
    name = backbone.origin.name if backbone.origin else type(backbone).__name__
    timm_tag = getattr(backbone.net, "pretrained_cfg", {}).get("tag")
    if re.search(r"in\d+k|imagenet|dinov[23]|lvd", f"{name} {timm_tag}".lower()):
        return f"the pretraining data of {name} includes ImageNet"
    if backbone.has_text:
        return f"{name} was pretrained on captioned web images, which very likely show these classes too"
    return f"the pretraining data of {name} is unknown here, but that of most backbones includes ImageNet"
