"""The settings of training. Flags come from them, so no torch here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from cnaps.config import presets
from cnaps.config.limits import check_limits
from cnaps.config.settings import CalibrationKind, check_at_least, check_choices

_MAX_RATE = 1e30  # much more overflows inside the optimiser


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is trained.

    Args:
        steps: Optimiser steps. With 0, the model is only calibrated.
        tasks_per_step: Tasks whose gradients make one step, over all processes together.
        prior_share: Above 0, the run has two stages, as in the transfer recipe. The first trains only FiLM.
            This share of the steps then trains the head and the set encoder, on cached features.
        film_share: How much of that first stage's FiLM is kept. All of it overshoots in other domains.
        learning_rate: The rate for weights.
        gate_learning_rate: The rate for FiLM's gates and task-independent term.
        scalar_learning_rate: The rate for scalars, such as the head's scale.
        unfreeze: Also train this many of the backbone's last stages. One more than it has includes the stem.
            If its weights are random, its batch norms learn their statistics too.
        backbone_learning_rate: The rate for those stages.
        optimiser: adam, adamw, sgd, or your own Optimiser. In Python also a function such as torch.optim.SGD.
        schedule: How the rates change over the run: one-cycle, constant, or your own Schedule. In Python
            also a function from the step and the number of steps to a factor.
        clip: The largest gradient norm. 0 turns clipping off.
        loss: The mean or the sum of the queries' cross-entropy, or your own Loss. In Python also a function
            of logits and labels.
        penalty: The weight of the FiLM generator's penalty.
        samples: Monte Carlo samples of each query. Above 1, the model's noise is on in training.
        resplits: Further splits of each task's features into support and query, which cost no pass
            through the backbone. Not used with LITE or with several samples.
        new_domains: The share of tasks that get a random new look, such as inverted or blurred.
        image_sizes: Each task draws its image size from this list. Empty means the model's size.
        memory: plain keeps all activations, recompute gives the same gradients in bounded memory, and
            lite estimates them. auto is plain for small tasks and recompute for large ones.
        lite_images: Support images that LITE back-propagates through.
        cache_gb: Keep so many gigabytes of frozen features in memory. It pays where images come again, as
            with new_domains 0, and most where no FiLM is trained.
        validate_every: Steps between validations. The last step always has one.
        patience: Stop after this many validations in a row without a better accuracy. 0 never stops early.
        checkpoint_every: Steps between checkpoints.
        calibration: The temperature fitted on the validation tasks at the end: none, one for all tasks, or
            a function of each task's support set.
        fallback: Add a last amount of 0 to the trained model, so that a support set can decline its FiLM.
        seed: Seeds everything random in the run.
        tensorboard: Also write the log for TensorBoard, in the run folder.
        callbacks: Callbacks, which see the run's steps, validations and checkpoints.
        arguments: For the parts that are given by name, such as {"optimiser": {"weight_decay": 0.1}}.

    Raises:
        ValueError: If a setting is out of range. The message names it.

    Examples:
        >>> from cnaps.training import Recipe
        >>> Recipe(steps=500, optimiser="adamw", arguments={"optimiser": {"weight_decay": 0.1}}).steps
        500
    """

    PARTS: ClassVar = {
        "loss": "cnaps.training:Loss",
        "optimiser": "cnaps.training:Optimiser",
        "schedule": "cnaps.training:Schedule",
        "callbacks": "cnaps.training:Callback",
    }

    steps: int = 2500
    tasks_per_step: int = 1
    prior_share: float = 0.0
    film_share: float = 0.5
    learning_rate: float = 2e-4
    gate_learning_rate: float = 3e-3
    scalar_learning_rate: float = 1e-2
    unfreeze: int = 0
    backbone_learning_rate: float = 1e-5
    optimiser: str | Callable = "adam"
    schedule: str | Callable = "one-cycle"
    clip: float = 2.0
    loss: str | Callable = "mean"
    penalty: float = 0.0
    samples: int = 1
    resplits: int = 6
    new_domains: float = 0.5
    image_sizes: tuple[int, ...] = ()
    memory: Literal["auto", "plain", "recompute", "lite"] = "auto"
    lite_images: int = 16
    cache_gb: float = 0.0
    validate_every: int = 500
    patience: int = 0
    checkpoint_every: int = 50
    calibration: CalibrationKind = "task"
    fallback: bool = True
    seed: int = 0
    tensorboard: bool = False
    callbacks: tuple[Any, ...] = ()
    arguments: dict = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_choices(self)
        rates = ("learning_rate", "gate_learning_rate", "scalar_learning_rate", "backbone_learning_rate")
        check_at_least(0, self, "steps", "clip", "penalty", "resplits", "seed", *rates)
        if beyond := [name for name in rates if getattr(self, name) > _MAX_RATE]:
            raise ValueError(f"{beyond[0]} must be at most {_MAX_RATE}, not {getattr(self, beyond[0])}")
        check_limits(vars(self))
        named = [role for role in self.PARTS if isinstance(getattr(self, role), str)]
        named += [f"callbacks.{name}" for name in self.callbacks if isinstance(name, str)]
        if unused := self.arguments.keys() - named:
            raise ValueError(f"there are arguments for {min(unused)!r}, and no such part is given by name")
        for name in ("new_domains", "prior_share", "film_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is a share between 0 and 1, not {getattr(self, name)}")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """The published recipe of a model from `CNAPs.preset`, with any settings changed.

        Examples:
            >>> from cnaps.training import Recipe
            >>> Recipe.preset("cnaps-tasknorm", seed=1).steps
            2500
        """
        return cls(**presets.recipe(name) | changes)


def transfer_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the transfer recipe, by the names of their flags. Some depend on the `given` ones."""
    has_film = given.get("generator") != "none" and given.get("adaptation") != "none"
    steps = 3600 if has_film else 1800
    return {
        **({"head": "gp", "head.softening": 0.0} if given.get("head") == "gp" else {"head": "evidence"}),
        "head.nuisances": 32,
        "set_encoder": "labelled",
        "generator": "shared",
        "amounts": [0.0, 1.0] if has_film else [1.0],
        "way": [5, 8],
        "shot": [1, 3],
        "query": 2,
        "steps": steps,
        "prior_share": 0.5 if has_film else 1.0,
        "clip": 1.0,
        "new_domains": 0.4,
        "resplits": 4,
        "fallback": False,  # its amount 0 is trained, and the learned scores decide
        "valid_tasks": 20,
        "cache_gb": 3.0,  # calibration reads the second stage's images again
        # Only the start and the end compete. In between, the priors can't yet choose FiLM at one shot.
        "validate_every": given.get("steps") or steps,
    }
