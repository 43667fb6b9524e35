"""The commands that a labelling page offers once its labels are saved."""

import os
import shlex
import subprocess
from collections.abc import Sequence

from cnaps.commands import invocation


def next_commands(support: Sequence[str]) -> list[tuple[str, str]]:
    """Each one's purpose, and its line up to where the saved file's path follows."""
    words = invocation.current.words
    again = _without(words, "--support", "--overwrite", "--resume")
    if words[1] != "suggest":
        return [(f"To {words[1]} again", _line([*again, "--overwrite", "--support", *support]))]
    # The table of picks may have been filled in by hand, so it is never written over.
    more = _without(again, "--out")
    rest = ["cnaps", "predict", *_without(more, "--count", "--gallery")[2:], "--out", "predictions.csv"]
    return [
        ("To pick more images", _line([*more, "--overwrite", "--support", *support])),
        ("To label all the others", _line([*rest, "--support", *support])),
    ]


def counting_command() -> list[tuple[str, str]]:
    """The same for an audit's page."""
    kept = _without(invocation.current.words, "--audit", "--out", "--gallery", "--heat_maps", "--overwrite")
    return [("To count the pile", _line(["cnaps", "predict", *kept[2:], "--audit"]))]


def _without(words: Sequence[str], *flags: str) -> list[str]:
    """The words without these flags and their values."""
    kept, is_dropped = [], False
    for word in words:
        is_dropped = word.partition("=")[0] in flags if word.startswith("--") else is_dropped
        kept += [] if is_dropped else [word]
    return kept


def _line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
