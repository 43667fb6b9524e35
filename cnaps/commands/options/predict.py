"""The settings of `cnaps predict`."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from cnaps.commands.options.shared import QuickMachine, Reading, Sampling
from cnaps.config.settings import Inference

_TASKS = ("classes", "one-class", "multi-label", "regression")
_RESULTS = ("out", "gallery", "truth", "sort_into", "overlays", "audit")


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the classifier comes from.

    Args:
        support: The labelled examples: class folders, label files or packed files. A later one's label wins.
        task: classes (the default), one-class, multi-label or regression. A saved classifier keeps its own.
        classifier: A saved classifier, in place of a model. It also learns the examples of any --support.
        model: A run, a model file or a shipped model, by default dinov2-small. Several make an ensemble.
        backbone: A folder that holds the backbone, if it isn't in the hub's cache. Join several with +.
        image_size: The side that images are resized to. By default the model's own.
        names: Let the labels' words count as evidence, or give a file that maps labels to descriptions.
        groups: The column of a label file that holds groups, such as clips, where its name doesn't tell.
        steps: Gradient steps on this task's FiLM. They take minutes, and help on unusual kinds of image.
        pile: Unlabelled images that shape the classifier, in any form that --query takes.
        full_adaptation: Adapt the backbone to every --support source. By default later ones refit the head.
        skip_corrupt: Leave out unreadable examples.
        cache_gb: The most that features may take in $CNAPS_CACHE or ~/.cache/cnaps. 0 turns the cache off.
    """

    support: list[str] = field(default_factory=list)
    task: str | None = None
    classifier: str | None = None
    model: list[str] = field(default_factory=list)
    backbone: str | None = None
    image_size: int | None = None
    names: bool | str = False
    groups: str | None = None
    steps: int = 0
    pile: list[str] = field(default_factory=list)
    full_adaptation: bool = False
    skip_corrupt: bool = False
    cache_gb: float = 5.0

    def __post_init__(self) -> None:
        self.check_sources()
        if self.task not in (None, *_TASKS):
            raise ValueError(f"--task is one of {', '.join(_TASKS)}, and not {self.task!r}")
        if "" in self.support + self.pile:
            raise ValueError("--support or --pile was given an empty name")
        for name in ("model", "image_size", "names", "steps", "full_adaptation"):
            if self.classifier is not None and getattr(self, name):
                raise ValueError(f"--{name} doesn't go with --classifier: a saved one is already adapted")
        if not self.support and (self.groups or self.skip_corrupt):
            raise ValueError("--groups and --skip_corrupt need --support")

    def check_sources(self) -> None:
        if not self.support and self.classifier is None:
            raise ValueError("give either --support with the labelled examples, or --classifier")


@dataclass(frozen=True, kw_only=True)
class Predict:
    """Label new images from a few examples.

    Args:
        query: Images, folders, or files that list or hold images. Without any, the examples are only checked.
        out: The table of labels: a .csv or .jsonl file. With no output at all, it goes to standard output.
        probabilities: Add a column for each class's probability.
        shares: Each class's share or count in the pile, if you know them, as in ok=97 crack=3.
        recall: Add a column that flags so many of a class's images, as in crack=0.95.
        audit: The true labels of what `cnaps suggest --audit` drew, for counts with intervals of --coverage.
        count_by: Also count in each folder, with the word folder, or by this column of a --query table.
        counts: Also write the counts to this .csv file.
        gallery: Also write an HTML page in which to accept or correct the labels, least certain first.
        heat_maps: How many of the page's first images get a heat map. Each costs about three passes.
        overlays: A folder for a picture of every query under its heat map.
        truth: True labels of the queries, in any form that --support takes, to score the answers.
        plot: With --truth and --task regression, a .png, .svg or .pdf file of true against predicted.
        sort_into: Copy the queries into a subfolder of this for each class, and _unknown.
        sort_as: What --sort_into makes. Links take no room.
        independent: Keep the queries from shaping the classifier, as many do under three examples a class.
        unknown_rate: The share of images of known classes that may be called unknown.
        save: Also write the classifier to this .safetensors file.
        save_examples: Keep what it needs to learn more: the examples' features and small grey copies.
            Give false for a file that you share.
        resume: Go on from where the same command was stopped.
        overwrite: Replace output files that already exist.
    """

    query: list[str] = field(default_factory=list)
    out: str | None = None
    probabilities: bool = False
    shares: list[str] = field(default_factory=list)
    recall: list[str] = field(default_factory=list)
    audit: str | None = None
    count_by: str | None = None
    counts: str | None = None
    gallery: str | None = None
    heat_maps: int = 24
    overlays: str | None = None
    truth: str | None = None
    plot: str | None = None
    sort_into: str | None = None
    sort_as: Literal["copy", "hardlink", "symlink"] = "copy"
    independent: bool = False
    unknown_rate: float = 0.05
    save: str | None = None
    save_examples: bool = True
    resume: bool = False
    overwrite: bool = False

    @property
    def prints_table(self) -> bool:
        return bool(self.query) and not any(getattr(self, name) for name in _RESULTS)

    def numbers(self, flag: str) -> dict[str, float]:
        """Those of --shares or --recall, by class."""
        found: dict[str, float] = {}
        for word in getattr(self, flag):
            name, _, text = word.rpartition("=")
            number = math.nan
            with suppress(ValueError):
                number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            if name in found:
                raise ValueError(f"--{flag} has {name} twice")
            if not name or not 0 < number < (1 if flag == "recall" else math.inf):
                kind = (
                    "between 0 and 1, as in crack=0.95"
                    if flag == "recall"
                    else "above 0, as in ok=97 crack=3"
                )
                raise ValueError(f"--{flag} takes classes, each with a number {kind}, not {word!r}")
            found[name] = number
        return found

    def __post_init__(self) -> None:
        for name in (*_RESULTS, "resume", "probabilities", "shares", "recall"):
            if getattr(self, name) == "":
                raise ValueError(f"--{name} can't be empty")
            if getattr(self, name) and not self.query:
                raise ValueError(f"--{name} needs --query")
        if self.resume and self.prints_table:
            raise ValueError("--resume needs an output, such as --out")
        if (self.counts or self.count_by) and not self.audit:
            raise ValueError("--counts and --count_by need --audit: `cnaps suggest --audit 50` draws one")
        if self.plot is not None and not self.truth:
            raise ValueError("--plot needs --truth")
        self.numbers("shares"), self.numbers("recall")
        if self.sort_as != "copy" and not self.sort_into:
            raise ValueError("--sort_as needs --sort_into")
        if not self.save_examples and not self.save:
            raise ValueError("--save_examples needs --save")
        if not 0 < self.unknown_rate < 1:
            raise ValueError(f"--unknown_rate must be between 0 and 1, such as 0.05, not {self.unknown_rate}")


GROUPS = (Predict, Source, Reading, Inference, Sampling, QuickMachine)
