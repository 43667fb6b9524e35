"""The settings of `cnaps suggest`."""

from dataclasses import dataclass

from cnaps.commands.options.predict import Predict, Source
from cnaps.commands.options.shared import QuickMachine, Reading


@dataclass(frozen=True, kw_only=True)
class Suggest:
    """Pick the images to label first or, with --support, next.

    Args:
        query: The pile: images, folders to search, or files that list or hold them.
        count: How many images to pick. Two for each class that you expect is a good start.
        audit: In place of --count, draw so many at random, whose labels `predict --audit` needs.
        out: A .csv file of their paths, with an empty label to fill in.
        gallery: Also write an HTML page in which to label them.
        heat_maps: How many of the page's first images get a heat map. Each costs about three passes.
        overwrite: Replace output files that already exist.
    """

    query: list[str]
    count: int | None = None
    audit: int | None = None
    out: str | None = None
    gallery: str | None = None
    heat_maps: int = Predict.heat_maps
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not self.query:
            raise ValueError("--query needs the images to pick from")
        if (self.count is None) == (self.audit is None):
            raise ValueError("--count is required, or --audit in its place, but not both")
        if self.out is None and self.gallery is None:
            raise ValueError("give --out with a .csv file for the picks, or --gallery")


class Start(Source):
    __doc__ = Source.__doc__

    def check_sources(self) -> None:
        adapts = self.names or self.full_adaptation or self.steps or self.pile
        if adapts and not self.support and self.classifier is None:
            raise ValueError("--names, --steps, --pile and --full_adaptation need --support")
        if len(self.model) > 1:
            raise ValueError("suggestions come from one model: give one --model")


GROUPS = (Suggest, Start, Reading, QuickMachine)
