"""The settings of `cnaps find`."""

from dataclasses import dataclass

from cnaps.commands.options.predict import Source
from cnaps.commands.options.shared import QuickMachine, Reading


@dataclass(frozen=True, kw_only=True)
class Find:
    """Rank a pile by how like a few examples each image is.

    Args:
        support: Images or folders of what is sought, and label files of yes and no. A later one's label wins.
        query: The pile: images, folders to search, or files that list or hold them.
        out: A .csv or .jsonl file of every image's score, the best first. With no output at all, they go to
            standard output.
        gallery: Also write an HTML page of the best, in which to answer yes or no for the next round.
        count: How many the page shows.
        model: A run, a model file or a shipped model, by default dinov2-small.
        backbone: A folder that holds the backbone, if it isn't in the hub's cache. Join several with +.
        image_size: The side that images are resized to. By default the model's own.
        cache_gb: The most that features may take in $CNAPS_CACHE or ~/.cache/cnaps. 0 turns the cache off.
        seed: Picks the sample of the pile that stands for all else.
        overwrite: Replace output files that already exist.
    """

    support: list[str]
    query: list[str]
    out: str | None = None
    gallery: str | None = None
    count: int = 240
    model: str | None = None
    backbone: str | None = None
    image_size: int | None = None
    cache_gb: float = Source.cache_gb
    seed: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not (self.support and self.query):
            raise ValueError("--support needs the examples, and --query the pile")

    @property
    def source(self) -> Source:
        shared = {name: getattr(self, name) for name in ("support", "backbone", "image_size", "cache_gb")}
        return Source(model=[self.model] if self.model else [], **shared)


GROUPS = (Find, Reading, QuickMachine)
