"""The settings of a model, its training and its use. The flags come from them, so no torch here."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"
SHIPPED = ("dinov2-small", "resnet18")
CONFIG_FILE = "config.yaml"

Precision = Literal["auto", "float32", "bfloat16"]
CalibrationKind = Literal["none", "global", "task"]


def check_choices(config: Any) -> None:
    """Refuse a value that is outside its field's `Literal`."""
    for field in fields(config):
        value, choices = getattr(config, field.name), get_args(field.type)
        if get_origin(field.type) is Literal and value not in choices:
            raise ValueError(f"unknown {field.name} {value!r}: choose from {', '.join(choices)}")


def check_at_least(least: int, config: Any, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise ValueError(f"{name} must be at least {least}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The parts of a new model.

    Args:
        backbone: A timm or DINOv2 model on the Hugging Face hub, a folder that holds one, a checkpoint
            of the original implementation, or the name of your own Backbone class.
        adaptation: How the backbone adapts to a task.
        head: linear (generated), ridge, mahalanobis, prototype, linear-original, or your own Head class.
        norm: Keep the backbone's batch norms, or replace them by TaskNorm.
        set_encoder: What summarises the support set: the backbone's early maps, the original's
            convolutional network, or a constant (a control).
        generator: The network behind "film": a small one, or the original's.
        taps: Let the head of an adapted model also read the backbone's middle stages.
    """

    backbone: str = DEFAULT_BACKBONE
    adaptation: Literal["none", "film", "film-ar"] = "film"
    head: str = "linear"
    norm: Literal["batch", "task"] = "batch"
    set_encoder: Literal["backbone", "original", "constant"] = "backbone"
    generator: Literal["compact", "original"] = "compact"
    taps: bool = True

    def __post_init__(self) -> None:
        check_choices(self)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is trained.

    Args:
        steps: Optimiser steps. With 0, the model is only calibrated.
        tasks_per_step: Tasks whose gradients make one step, over all processes together.
        learning_rate: Adam's rate for weights.
        gate_learning_rate: The rate for FiLM's gates and task-independent term.
        scalar_learning_rate: The rate for scalars, such as the head's scale.
        schedule: How the rates change over the run.
        clip: The largest gradient norm. 0 turns clipping off.
        loss: Whether a task's loss is the mean or the sum over its queries.
        penalty: The weight of the FiLM generator's penalty.
        samples: Monte Carlo samples of each query. Above 1, the model's noise is on in training.
        resplits: Further splits of each task's features into support and query, which cost no pass
            through the backbone. Not used with LITE or with several samples.
        new_domains: The share of tasks that get a random new look, such as inverted or blurred.
        image_sizes: Each task draws its image size from this list. Empty means the model's size.
        memory: plain keeps all activations, recompute gives the same gradients in bounded memory, and
            lite estimates them. auto is plain for small tasks and recompute for large ones.
        lite_images: Support images that LITE back-propagates through.
        validate_every: Steps between validations. The last step always has one.
        checkpoint_every: Steps between checkpoints.
        calibration: The temperature fitted on the validation tasks at the end: none, one for all tasks, or
            a function of each task's support set.
        seed: Seeds everything random in the run.
    """

    steps: int = 2500
    tasks_per_step: int = 1
    learning_rate: float = 2e-4
    gate_learning_rate: float = 3e-3
    scalar_learning_rate: float = 1e-2
    schedule: Literal["one-cycle", "constant"] = "one-cycle"
    clip: float = 2.0
    loss: Literal["mean", "sum"] = "mean"
    penalty: float = 0.0
    samples: int = 1
    resplits: int = 6
    new_domains: float = 0.5
    image_sizes: tuple[int, ...] = ()
    memory: Literal["auto", "plain", "recompute", "lite"] = "auto"
    lite_images: int = 16
    validate_every: int = 500
    checkpoint_every: int = 50
    calibration: CalibrationKind = "task"
    seed: int = 0

    def __post_init__(self) -> None:
        check_choices(self)
        rates = ("learning_rate", "gate_learning_rate", "scalar_learning_rate")
        check_at_least(0, self, "steps", "clip", "penalty", "resplits", "seed", *rates)
        check_at_least(1, self, "tasks_per_step", "samples", "lite_images")
        check_at_least(1, self, "validate_every", "checkpoint_every")
        if not 0 <= self.new_domains <= 1:
            raise ValueError(f"new_domains is a share between 0 and 1, not {self.new_domains}")


@dataclass(frozen=True, kw_only=True)
class Inference:
    """How queries are labelled.

    Args:
        samples: Above 1, average this many noisy networks.
        readapt: Each noisy network also embeds the support set and gets its own head.
        transductive: Refit the head on the support set and the queries together.
        coverage: The share of prediction sets that should hold the true label.
        seed: Picks the noise, and the tasks of an evaluation.
    """

    samples: int = 1
    readapt: bool = False
    transductive: bool = False
    coverage: float = 0.9
    seed: int = 0

    def __post_init__(self) -> None:
        check_at_least(1, self, "samples")
        check_at_least(0, self, "seed")
        if not 0 < self.coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {self.coverage}")
        if self.readapt and self.samples == 1:
            raise ValueError("readapt takes effect only with samples above 1")
        if self.transductive and self.samples > 1:
            raise ValueError("transductive refinement and sampling can't be combined")
