"""Class names as evidence: from labels to the texts that a backbone's text tower reads."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from cnaps.backbones.base import Backbone
from episodes.classes import Label

logger = logging.getLogger("cnaps")

Names = bool | Mapping[Label, str] | None


def describe(classes: Sequence[Label], names: Names) -> dict[Label, str] | None:
    """Each class's description: the one that `names` gives it, or else its label."""
    if names is None or names is False:
        return None
    given = {} if names is True else names
    if not isinstance(given, Mapping) or not all(isinstance(text, str) for text in given.values()):
        raise ValueError("names takes True, or a mapping from labels to descriptions")
    if given and not any(label in given for label in classes):
        raise ValueError(
            f"names describes {next(iter(given))!r}, and none of the labels, such as {classes[0]!r}"
        )
    descriptions = {label: str(label) for label in classes}
    # Either alone is usual: a class may go by its label, and `update` may add one. Both suggest a slip.
    lacking = [label for label in classes if label not in given]
    spare = [label for label in given if label not in descriptions]
    if lacking and spare:
        logger.warning("names describes %r, which no example has, but not the class %r", spare[0], lacking[0])
    return descriptions | dict(given)


def embed_names(backbone: Backbone, descriptions: Mapping[Label, str], classes: Sequence[Label]) -> Tensor:
    """Unit vectors [way, backbone width]. A class without a description goes by its label."""
    if numbers := [label for label in classes if label not in descriptions and not isinstance(label, str)]:
        logger.warning("The new class %r has no description: put it in the names given to adapt", numbers[0])
    return backbone.embed_text(prompts([descriptions.get(label, str(label)) for label in classes]))


def prompts(descriptions: Sequence[str]) -> list[str]:
    """Each class's `prompt`. Where tidying would make two names the same, they stay as they were written."""
    tidy = Counter(map(prompt, set(descriptions)))
    return [prompt(each) if tidy[prompt(each)] == 1 else f"a photo of {each}" for each in descriptions]


def prompt(description: str) -> str:
    """ "012.Red_winged-Blackbird" and "redWingedBlackbird" both become "a photo of red winged blackbird"."""
    # Only a WordNet id or a padded or dotted number is an index. In "50_cent", it is part of the name.
    words = re.sub(r"^(n\d{8}[\s._-]+|0\d+[._-]|\d+\.)\s*(?=[^\W\d])", "", description)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", words)
    return f"a photo of {' '.join(words.lower().split())}"
