"""Parts that are looked up by name: backbones, heads and sampling methods."""

from collections.abc import Iterator
from typing import TypeVar

Part = TypeVar("Part")


def part_name(part: type) -> str:
    """A class's own `name` attribute, or else the name of the class."""
    return vars(part).get("name", part.__name__)


def known_parts(base: type[Part]) -> dict[str, type[Part]]:
    """Every subclass of `base` that has been imported, by name."""
    return {part_name(part): part for part in _subclasses(base) if not part.__name__.startswith("_")}


def find_part(base: type[Part], name: str) -> type[Part]:
    """The subclass of `base` with this name. Nothing is imported, since the name may come from a file."""
    parts = known_parts(base)
    if name not in parts:
        raise ValueError(
            f"unknown {base.__name__.lower()} {name!r}: choose from {', '.join(sorted(parts))}. "
            "For a class of your own, import its module first (on the command line: --plugins MODULE)"
        )
    return parts[name]


def _subclasses(base: type[Part]) -> Iterator[type[Part]]:
    for part in base.__subclasses__():
        yield part
        yield from _subclasses(part)
