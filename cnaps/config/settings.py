"""The settings of a model and its use. The flags come from them, so no torch here."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from cnaps.config.limits import check_limits
from cnaps.config.parts import CONTEXT

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"
SHIPPED = ("dinov2-small", "siglip-base", "resnet18", "cnaps-resnet18")
SUMMARY_WIDTH = 64  # of z_G
CHECKPOINT_FILE = "checkpoint.safetensors"
CONFIG_FILE = "config.yaml"
REPLACEMENT_FOLDER = ".replacement"

Precision = Literal["auto", "float32", "bfloat16"]
CalibrationKind = Literal["none", "global", "task"]


def check_choices(config: Any) -> None:
    """Refuse a value that is outside its field's `Literal`."""
    for each in fields(config):
        value, choices = getattr(config, each.name), get_args(each.type)
        if get_origin(each.type) is Literal and value not in choices:
            raise ValueError(f"unknown {each.name} {value!r}: choose from {', '.join(choices)}")


def check_at_least(least: int, config: Any, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise ValueError(f"{name} must be at least {least}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The parts of a new model.

    Args:
        backbone: A timm, DINOv2, DINOv3, SigLIP, CLIP or ViT model on the Hugging Face hub, a folder that
            holds one, conv4, a checkpoint of the original implementation, or your own Backbone class.
            Join several with +, as in facebook/dinov2-small+colour, and the head weighs all their views.
        adaptation: How the backbone adapts to a task.
        head: evidence, gp, sngp, linear (generated), ridge, mahalanobis, prototype, linear-original,
            protonet, anil, maml, or your own Head class. By default evidence with a text tower or
            several backbones, and else linear.
        norm: Keep the backbone's batch norms, or replace them by TaskNorm.
        set_encoder: What summarises the support set: backbone (its early maps), labelled (how well each view
            parts the classes), variational, original, constant (a control), or your own Encoder class.
        generator: The network behind "film": compact, shared, original, none, or your own FilmGenerator.
        taps: Let the head also read the backbone's middle stages. By default it does, except in a frozen
            baseline, which has no adaptation and another head than linear.
        amounts: Shares of the generator's FiLM, among which each support set chooses. A 0 after the others
            is a fallback: the frozen backbone with an untrained head, which training never takes.
        arguments: The parts' own arguments, by role.
    """

    PARTS: ClassVar = {
        "backbone": "cnaps:Backbone",
        "head": "cnaps:Head",
        "set_encoder": "cnaps:Encoder",
        "generator": "cnaps:FilmGenerator",
    }

    backbone: str = DEFAULT_BACKBONE
    adaptation: Literal["none", "film", "film-ar"] = "film"
    head: str | None = None
    norm: Literal["batch", "task"] = "batch"
    set_encoder: str = "backbone"
    generator: str = "compact"
    taps: bool | None = None
    amounts: tuple[float, ...] = (1.0,)
    arguments: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choices(self)
        if not self.amounts or not all(0 <= amount <= 1 for amount in self.amounts):
            raise ValueError(f"amounts takes one or more shares between 0 and 1, not {list(self.amounts)}")
        if unknown := self.arguments.keys() - CONTEXT.keys():
            raise ValueError(f"arguments are given by role ({', '.join(CONTEXT)}), not by {min(unknown)!r}")

    @property
    def has_fallback(self) -> bool:
        """Whether the amounts end in a 0 that training never takes."""
        return self.amounts[-1] == 0 and any(self.amounts)

    def with_fallback(self, on: bool) -> Self:
        """With or without that 0. Amounts that have a trained 0 need no other."""
        trained = self.amounts[:-1] if self.has_fallback else self.amounts
        return replace(self, amounts=(*trained, 0.0) if on and 0 not in trained else trained)


@dataclass(frozen=True, kw_only=True)
class Inference:
    """How queries are labelled.

    Args:
        samples: Above 1, average this many noisy networks.
        readapt: Each noisy network also embeds the support set and gets its own head.
        transductive: Use the queries as the unlabelled pile, which then shapes the head.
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
        check_limits(vars(self))
        if not 0 < self.coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {self.coverage}")
        if self.readapt and self.samples == 1:
            raise ValueError("readapt takes effect only with samples above 1")
        if self.transductive and self.samples > 1:
            raise ValueError("transductive refinement and sampling can't be combined")
