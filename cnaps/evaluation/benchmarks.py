"""What a reader needs to compare an evaluation with papers: their figures, and what stands in the way."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cnaps.backbones.base import Backbone
from cnaps.evaluation.methods import Entrant
from episodes import Dataset, Episodes
from episodes.benchmarks.opening import Benchmark, how_it_differs, share_in_imagenet


def published_rows(groups: Sequence[Episodes], datasets: Mapping[str, Dataset]) -> dict[str, dict[str, Any]]:
    """By method and by the dataset's name in `datasets`, a row like those of the summary."""
    rows: dict[str, dict[str, Any]] = {}
    for benchmark in (each for each in groups if isinstance(each, Benchmark)):
        for dataset, figures in zip(benchmark.datasets, benchmark.published, strict=True):
            name = next((name for name, each in datasets.items() if each is dataset), None)
            for method, (accuracy, interval) in figures.items() if name else ():
                row = {"accuracy": accuracy / 100, "accuracy_interval": interval and interval / 100}
                rows.setdefault(method, {})[str(name)] = row
    return rows


def caveats(entrants: Sequence[Entrant], datasets: Sequence[Dataset]) -> Iterator[str]:
    """A sentence for each copy that isn't the published one, and each backbone that has seen the classes."""
    yield from dict.fromkeys(filter(None, map(how_it_differs, datasets)))
    backbones = (model.backbone for each in entrants for model in each.models if model.backbone.pretrained)
    shares = {dataset.name: share_in_imagenet(dataset) for dataset in datasets}
    for pretraining in dict.fromkeys(map(_pretraining, backbones)):
        for share, held in (("all", "the classes and images"), ("some", "some classes")):
            if names := [name for name, own in shares.items() if own == share]:
                yield (
                    f"ImageNet holds {held} of {', '.join(names)}, and {pretraining}. Don't compare these "
                    "figures with those of methods that never saw the test classes."
                )


def _pretraining(backbone: Backbone) -> str:
    name = backbone.origin.name if backbone.origin else type(backbone).__name__
    timm_tag = getattr(backbone.net, "pretrained_cfg", {}).get("tag")
    if re.search(r"in\d+k|imagenet|dinov[23]|lvd", f"{name} {timm_tag}".lower()):
        return f"the pretraining data of {name} includes ImageNet"
    if backbone.has_text:
        return f"{name} was pretrained on captioned web images, which very likely show these classes too"
    return f"the pretraining data of {name} is unknown here, but that of most backbones includes ImageNet"
