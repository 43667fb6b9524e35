"""Parts that are found by name, and built again from the arguments that they were built with."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

Kind = TypeVar("Kind")

CONTEXT = {
    "set_encoder": ("backbone", "norm"),
    "generator": ("backbone", "layout", "input_widths"),
    "head": ("width", "backbone"),
    "backbone": (),
    "baseline": ("backbone",),
}
"""By role, the constructor arguments that the model supplies to a part that asks for them."""

_RECORD = "_part_arguments"


class Part:
    """Remembers its constructor's arguments, so that a file can name them."""

    role: ClassVar[str] = "backbone"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        vars(part)[_RECORD] = None
        with suppress(TypeError, ValueError):  # a wrong call, or a value that JSON can't hold
            vars(part)[_RECORD] = _plain_arguments(cls, args, kwargs)
        return part


def part_arguments(part: object) -> dict[str, Any] | None:
    """The part's own arguments. None if it is no `Part`, or was given a value that a file can't hold."""
    return vars(part).get(_RECORD)


def supplied(part: type) -> list[str]:
    """The constructor's parameters that the model fills. A head's first one is its width, under any name."""
    role = getattr(part, "role", "")
    names = list(_signature(part).parameters)
    return [name for i, name in enumerate(names) if name in CONTEXT.get(role, ()) or (role, i) == ("head", 0)]


def build_part(
    base: type[Kind], kind: str | type[Kind], arguments: Mapping[str, Any] | None, **context: Any
) -> Kind:
    """A subclass of `base`, or the one of that name, from its arguments and what it asks for of `context`."""
    part = find_part(base, kind) if isinstance(kind, str) else kind
    first = [context.pop("width")] if "width" in context else []
    given = {key: context[key] for key in supplied(part) if key in context} | dict(arguments or {})
    try:
        _signature(part).bind(*first, **given)
    except TypeError as error:
        raise ValueError(f"can't build the {base.__name__.lower()} {part_name(part)}: {error}") from None
    return part(*first, **given)


def part_name(part: type) -> str:
    """A class's own `name` attribute, or else the name of the class."""
    return vars(part).get("name", part.__name__)


def known_parts(base: type[Kind]) -> dict[str, type[Kind]]:
    """Every subclass of `base` that has been imported, by name, but for those with `listed = False`."""
    named = (part for part in _subclasses(base) if not part.__name__.startswith("_"))
    return {part_name(part): part for part in named if vars(part).get("listed", True)}


def find_part(base: type[Kind], name: str) -> type[Kind]:
    """The subclass of `base` with this name. Nothing is imported, since the name may come from a file."""
    parts = known_parts(base)
    if name not in parts:
        raise ValueError(
            f"unknown {base.__name__.lower()} {name!r}: choose from {', '.join(sorted(parts))}. "
            "For a class of your own, import its module first (on the command line: --plugins MODULE)"
        )
    return parts[name]


def _subclasses(base: type[Kind]) -> Iterator[type[Kind]]:
    for part in base.__subclasses__():
        yield part
        yield from _subclasses(part)


def _signature(part: Any) -> inspect.Signature:
    """The constructor's, without `self`."""
    signature = inspect.signature(part.__init__)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def _plain_arguments(part: type, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    signature = _signature(part)
    # Simple defaults are kept too, so that a file doesn't change its meaning when they do.
    values = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if isinstance(parameter.default, int | float | str)
    }
    context = supplied(part)
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL and name not in context:
            raise TypeError("a file names its arguments")
        values |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return json.loads(json.dumps({name: value for name, value in values.items() if name not in context}))
