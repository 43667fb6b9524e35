"""The stages of a run. Each has its own tasks, trained weights, optimiser and cycle of the schedule."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cnaps.compute import ranks
from cnaps.config.recipe import Recipe
from cnaps.heads import EvidenceHead
from cnaps.model import CNAPs
from cnaps.networks import ConstantSetEncoder, LabelledSetEncoder
from cnaps.networks.compact_film import SharedFilm
from cnaps.training.calibration import calibrate
from cnaps.training.episodic_step import task_loss
from cnaps.training.grams import Batch, Domain, Embedded, evidence_head, sample_of, under_amount
from cnaps.training.loss import Loss
from cnaps.training.priors import find_nuisances, prior_loss, random_batch, temper
from cnaps.training.stream import Preparation, my_tasks, task_rng
from cnaps.training.validation import progress, validation_tasks
from cnaps.uncertainty.calibration import Calibration
from episodes import Episodes, open_dataset

PRIORS = ("head.", "set_encoder.")
"""The parameters that a transfer run trains in its second stage, by the start of their names."""


@dataclass
class Stage:
    """Trains the whole model on episodes of images. `steps` are its numbers within the run."""

    model: CNAPs
    episodes: Iterable[Any]
    recipe: Recipe
    steps: range

    def trains(self, parameter: str) -> bool:
        return True

    def begin(self) -> None:
        """Before the stage's first step, and again when it is resumed."""

    def tasks(self, numbers: range, workers: int) -> Generator[Any, None, None]:
        """This process's share of the tasks with these numbers."""
        prepare = Preparation.of(self.model, self.recipe)
        return my_tasks(self.episodes, numbers, self.recipe.tasks_per_step, prepare, workers)

    def loss(self, task: Any, index: int, loss: Loss) -> tuple[Tensor, Tensor]:
        """One task's loss and accuracy."""
        return task_loss(self.model, task, index, self.recipe, loss)

    def end(self) -> None:
        """After the stage's last step, before that step is saved."""


class FilmStage(Stage):
    """Trains FiLM alone. The head stays untrained, so that its priors can't make up for poor FiLM."""

    def trains(self, parameter: str) -> bool:
        return not parameter.startswith(PRIORS)

    def loss(self, task: Any, index: int, loss: Loss) -> tuple[Tensor, Tensor]:
        model = under_amount(self.model, max(self.model.architecture.amounts))
        return task_loss(model, task, index, self.recipe, loss)

    def end(self) -> None:
        if isinstance(generator := self.model.feature_adaptation_network, SharedFilm):
            generator.offset.data *= self.recipe.film_share


@dataclass
class PriorStage(Stage):
    """FiLM is now fixed, so a sample of each domain is embedded once, and a "task" is a batch of 16."""

    valid: object
    domains: list[Domain] = field(default_factory=list)

    def __post_init__(self) -> None:
        model, generator = self.model, self.model.feature_adaptation_network
        if not (
            isinstance(model.head, EvidenceHead)
            and isinstance(model.set_encoder, LabelledSetEncoder | ConstantSetEncoder | None)
            and (type(generator) is SharedFilm or not getattr(generator, "adapts", True))
            and model.architecture.norm == "batch"
        ):
            raise ValueError(
                "the transfer recipe (prior_share above 0) needs the head evidence or gp, the set_encoder "
                "labelled or constant, the generator shared or none, and the norm batch"
            )
        if not all(isinstance(each, Episodes | None) for each in (self.episodes, self.valid)):
            raise ValueError("the transfer recipe embeds whole datasets, so give its tasks as Episodes")

    def trains(self, parameter: str) -> bool:
        return parameter.startswith(PRIORS)

    def begin(self) -> None:
        samples = self._embedded(self.episodes)
        find_nuisances(evidence_head(self.model), samples)
        self.domains = [Domain.of(self.model, sample) for sample in samples]

    def tasks(self, numbers: range, workers: int) -> Generator[Batch, None, None]:
        mine = (index for index in numbers if ranks.is_mine(index % self.recipe.tasks_per_step))
        return (random_batch(self.domains, task_rng(self.recipe.seed, index, "priors")) for index in mine)

    def loss(self, task: Batch, index: int, loss: Loss) -> tuple[Tensor, Tensor]:
        logits, film_scores = task.answer(self.model)
        return prior_loss(logits, film_scores, task.true), task.chosen_accuracy(logits, film_scores).mean()

    def end(self) -> None:
        if self.valid is not None:
            domains = [Domain.of(self.model, sample) for sample in self._embedded(self.valid)]
            temper(self.model, domains, task_rng(self.recipe.seed, 0, "tempering"))

    def calibration(self) -> Calibration:
        """From tasks of the images that were embedded already. Their number grows with the domains."""
        assert isinstance(self.valid, Episodes)
        tasks, share = [], len(self.valid) / 2
        for episodes, count in ((self.valid, share), (self.episodes, share / 2)):
            rng, datasets = task_rng(self.recipe.seed, 0, "sample"), episodes.datasets  # type: ignore[union-attr]
            samples = [open_dataset(sample_of(each, self.model, rng)[:2]) for each in datasets]
            tasks.append(validation_tasks(samples, math.ceil(count * len(samples)), self.model))
        return calibrate(self.model, tasks[0], self.recipe.calibration, None, familiar=tasks[1])

    def _embedded(self, episodes: Any) -> list[Embedded]:
        rng = task_rng(self.recipe.seed, 0, "sample")
        return [
            Embedded.of(self.model.eval(), each, rng) for each in progress(episodes.datasets, "embedding")
        ]


def planned_stages(
    model: CNAPs, episodes: Iterable[Any], recipe: Recipe, steps: int, valid: object
) -> list[Stage]:
    """One stage, or the two of the transfer recipe. Those without steps are left out."""
    given = model, episodes, recipe
    stages = [Stage(*given, range(steps))]
    if recipe.prior_share:
        has_film = recipe.unfreeze or list(model.feature_adaptation_network.parameters())
        middle = int(steps * (1 - recipe.prior_share)) if has_film else 0
        stages = [FilmStage(*given, range(middle)), PriorStage(*given, range(middle, steps), valid)]
    return [stage for stage in stages if stage.steps]
