"""The loss, optimiser, schedule and callbacks that a recipe names or holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

from cnaps.config.parts import Part, build_part, part_arguments, part_name
from cnaps.config.recipe import Recipe
from cnaps.training.callbacks import Callback
from cnaps.training.loss import Loss, as_loss
from cnaps.training.optimisers import Optimiser, Schedule


@dataclass(frozen=True)
class Choices:
    """A recipe's parts, built.

    Attributes:
        settings: The recipe as a checkpoint keeps it, to tell whether a resumed run has the same one.
    """

    loss: Loss
    optimiser: Callable
    schedule: Callable[[int, int], float]
    callbacks: dict[str, Callback]
    settings: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, more_callbacks: Sequence[Callback] = ()) -> Self:
        def built(base: type, given: Any, key: str) -> Any:
            return build_part(base, given, recipe.arguments.get(key)) if isinstance(given, str) else given

        settings = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
        del settings["arguments"]
        parts = {}
        for role, base in {"loss": Loss, "optimiser": Optimiser, "schedule": Schedule}.items():
            parts[role] = built(base, getattr(recipe, role), role)
            if not callable(parts[role]) or (isinstance(parts[role], type) and issubclass(parts[role], Part)):
                raise ValueError(f"{role} takes a name, an instance or a function, not {parts[role]!r}")
            settings[role], settings[f"{role}'s arguments"] = _described(parts[role])

        callbacks = [built(Callback, each, f"callbacks.{each}") for each in recipe.callbacks]
        settings["callbacks"] = list(map(_described, callbacks))
        named: dict[str, Callback] = {}
        for callback in (*callbacks, *more_callbacks):
            if not isinstance(callback, Callback):
                raise ValueError(f"callbacks takes instances of cnaps.training.Callback, not {callback!r}")
            name = part_name(type(callback))
            named[f"{name} {sum(key.startswith(f'{name} ') for key in named) + 1}"] = callback
        return cls(as_loss(parts["loss"]), parts["optimiser"], parts["schedule"], named, settings)


def _described(part: Any) -> tuple[str, dict[str, Any]]:
    """A name, and whichever arguments can be told."""
    if isinstance(part, Part):
        return part_name(type(part)), part_arguments(part) or {}
    if isinstance(part, partial):
        return _described(part.func)[0], _simple(part.keywords)
    if hasattr(part, "__name__"):
        return part.__name__, {}
    # torch's own losses list their settings there.
    return type(part).__name__, _simple(
        {key: getattr(part, key) for key in getattr(part, "__constants__", ())}
    )


def _simple(values: dict[str, Any]) -> dict[str, Any]:
    def is_simple(value: Any) -> bool:
        return (
            all(map(is_simple, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
        )

    return {name: value for name, value in values.items() if is_simple(value)}
