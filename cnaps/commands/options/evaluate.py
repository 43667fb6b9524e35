"""The settings of `cnaps evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from cnaps.commands.options.shared import Data, QuickMachine, Sampling, check_way
from cnaps.config.settings import Inference, check_at_least


@dataclass(frozen=True, kw_only=True)
class Evaluate:
    """Measure accuracy and calibration, for one method or several on the same tasks.

    Args:
        out: The folder for tasks.csv, summary.json and report.html.
        model: Runs, model files, checkpoints of the original, or shipped models.
        titles: A name for each model's row. Models with the same one are the seeds of one row.
        frozen: Baselines: a frozen backbone with each of these heads, such as ridge, mahalanobis, prototype.
        baseline: neighbours, simpleshot, logistic, fine-tuning, zero-shot, tip-adapter, or your own Baseline.
        method: Functions method(support, labels, query) from the modules of --plugins.
        ensemble: Also evaluate the mean of the models.
        names: Give the classes' names to the methods that read them.
        steps: Gradient steps on each task's FiLM, for --model. Also the fine-tuning baseline's steps.
        pile: Give the models each task's queries as their unlabelled pile, as --transductive does.
        backbone: Where the models' backbone is now. Baselines use the first model's, or this one.
        image_size: Run everything at this size, and not at each model's own.
        frozen_size: Run the baselines at this size.
        tune: Choose the baselines' settings on the validation split. Those that you change stay.
        protocol: episodes, or fixed-test: --shot training images a class, and the whole split as queries.
        split: train, valid, test or all.
        allow_seen: Test on classes that a model was trained or validated on, whatever their split is called.
        allow_unfinished: Evaluate the model of a run that isn't finished.
        way: Classes in a task: a number or a range. Without it, the benchmark's or Meta-Dataset's way.
        shot: Support images of each class: a number or a range. Without it, the benchmark's or
            Meta-Dataset's uneven shots. A fixed test takes a list, and gives each a row.
        query: Queries of each class. Without it, 10, a benchmark's 15, or what the smallest class allows.
            A fixed test takes all its images, or a seeded sample of so many a class.
        max_way: The largest way of the variable protocol: 50.
        max_support: The largest support set of the variable protocol: 500.
        tasks: Tasks from each dataset. Without it, 100, or 600 of a benchmark. In a fixed test, seeds: 3.
        outsiders: Images of other classes to add to each task, for the AUROC of the novelty score.
        replay: Run the tasks of this list, which --save_tasks wrote, and draw none.
        save_tasks: Also write which images each task has, as tasks.json.
        paper: Also write table.tex, table.md and charts.pdf.
        probabilities: Also write each query's probabilities, as probabilities.jsonl.
        resume: Go on with the evaluation that the same command left unfinished in the folder.
        overwrite: Replace results that are already in the folder.
        arguments: The baselines' own arguments.
    """

    PARTS: ClassVar = {"baseline": "cnaps.baselines:Baseline"}

    out: str
    model: list[str] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    baseline: list[str] = field(default_factory=list)
    method: list[str] = field(default_factory=list)
    ensemble: bool = False
    names: bool = False
    steps: int = 0
    pile: bool = False
    backbone: str | None = None
    image_size: int | None = None
    frozen_size: int | None = None
    tune: bool = False
    protocol: Literal["episodes", "fixed-test"] = "episodes"
    split: str = "test"
    allow_seen: bool = False
    allow_unfinished: bool = False
    way: list[int] | None = None
    shot: list[int] | None = None
    query: int | None = None
    max_way: int | None = None
    max_support: int | None = None
    tasks: int | None = None
    outsiders: int = 0
    replay: str | None = None
    save_tasks: bool = False
    paper: bool = False
    probabilities: bool = False
    resume: bool = False
    overwrite: bool = False
    arguments: dict = field(default_factory=dict)

    @staticmethod
    def defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fine-tuning baseline takes as many steps as the models."""
        is_matched = given.get("steps") and "fine-tuning" in (given.get("baseline") or ())
        return {"baseline.fine-tuning.steps": given["steps"]} if is_matched else {}

    def __post_init__(self) -> None:
        check_at_least(1, self, "tasks")
        check_at_least(0, self, "outsiders")
        check_way(self.way)
        if not (self.model or self.frozen or self.baseline or self.method):
            raise ValueError(
                "nothing to evaluate: give --model, --frozen with a head such as ridge, --baseline, or "
                "--method with a function from --plugins"
            )
        if self.ensemble and len(self.model) < 2:
            raise ValueError("--ensemble needs at least two models")
        if self.titles and len(self.titles) != len(self.model):
            raise ValueError(f"there are {len(self.model)} models but {len(self.titles)} titles")
        if self.resume and self.overwrite:
            raise ValueError("an evaluation can be resumed or overwritten, not both")
        for name in ("way", "shot", "query", "max_way", "max_support", "tasks") if self.replay else ():
            if getattr(self, name) is not None:
                raise ValueError(f"--replay gives the tasks, so --{name} has no effect")
        if self.protocol == "fixed-test":
            if not self.shot:
                raise ValueError("--protocol fixed-test needs --shot, as in --shot 1 4 16")
            for name in ("way", "max_way", "max_support", "outsiders", "replay"):
                if getattr(self, name):
                    raise ValueError(f"a fixed test has all classes and its own queries: leave out --{name}")


GROUPS = (Evaluate, Data, Inference, Sampling, QuickMachine)
