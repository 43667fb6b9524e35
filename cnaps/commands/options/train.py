"""The settings of `cnaps train`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from cnaps.commands.options.shared import Data, Machine, Sampling, check_way
from cnaps.config import presets
from cnaps.config.recipe import Recipe, transfer_settings
from cnaps.config.settings import Architecture, check_at_least


@dataclass(frozen=True, kw_only=True)
class Train:
    """Meta-train a model on episodes.

    Args:
        out: The run folder.
        recipe: default; transfer, for domains that training never sees, where each dataset is one domain; or
            a published model's networks and recipe. Other flags change its settings.
        model: Start from this run, model file or shipped model, and not from a new model.
        resume: Go on from the checkpoint in the run folder, with the settings saved there.
        overwrite: Replace a run that is already in the run folder.
        image_size: The side that images are resized to. By default it suits the backbone.
        way: Classes in a task: a number, or the two ends of a range.
        shot: Support images of each class: a number, or the two ends of a range.
        query: Queries of each class.
        variable: Follow Meta-Dataset's variable protocol, and ignore way, shot and query.
        max_way: The largest way of the variable protocol.
        max_support: The largest support set of the variable protocol.
        weights: The relative frequency of each dataset. They are equal by default.
        augment: Give each training image a random crop and colour change.
        valid_tasks: Tasks from the validation classes that choose the best model and calibrate it.
        workers: Processes that load tasks. With 0 the trainer loads them itself.
    """

    out: str
    recipe: Literal["default", "transfer", "cnaps", "cnaps-ar", "cnaps-tasknorm", "simple-cnaps"] = "default"
    model: str | None = None
    resume: bool = False
    overwrite: bool = False
    image_size: int | None = None
    way: list[int] = field(default_factory=lambda: [5, 12])
    shot: list[int] = field(default_factory=lambda: [1, 4])
    query: int = 2
    variable: bool = False
    max_way: int = 50
    max_support: int = 500
    weights: list[float] | None = None
    augment: bool = False
    valid_tasks: int = 60
    workers: int = 1

    def __post_init__(self) -> None:
        check_at_least(0, self, "valid_tasks", "workers")
        check_way(self.way)

    @staticmethod
    def defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
        if (name := given.get("recipe")) in presets.NETWORKS:
            # A way or a shot that was asked for replaces the variable protocol.
            is_fixed = {"way", "shot", "query"} & given.keys()
            return presets.networks(name) | presets.recipe(name) | presets.TASKS | {"variable": not is_fixed}
        return transfer_settings(given) if name == "transfer" else {}


GROUPS = (Train, Data, Architecture, Recipe, Sampling, Machine)
