"""The `cnaps` command. A subcommand's module, and torch with it, loads only once its flags are read."""

import argparse
import atexit
import gc
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

from cnaps.commands import invocation, options
from cnaps.commands.parsing import parse, summary
from cnaps.config.limits import is_out_of_memory
from cnaps.config.settings import CHECKPOINT_FILE, CONFIG_FILE, REPLACEMENT_FOLDER

_OPTIONS = {
    found.name: import_module(f"{options.__name__}.{found.name}") for found in iter_modules(options.__path__)
}
COMMANDS: dict[str, tuple[type, ...]] = {
    name: module.GROUPS for name, module in _OPTIONS.items() if hasattr(module, "GROUPS")
}
_GC_THRESHOLD = 50_000
_MEMORY_SETTINGS = ("chunk_size", "image_size", "shot", "samples", "workers")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    if arguments is None:
        _tune_gc()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = _top_parser().parse_args(arguments[:1] or ["--help"]).command
    # Apple GPUs lack some of the operators that heads use, and torch reads this as it loads.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    is_first_rank = os.environ.get("RANK", "0") == "0"
    logging.basicConfig(format="%(message)s", level=logging.WARNING if is_first_rank else logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a file's name need not be text in any encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warn_once = cache(partial(logging.warning, "%s"))
            warnings.showwarning = lambda message, *_: warn_once(str(message))  # type: ignore[assignment]
            _run(command, arguments[1:])
    except Exception as error:
        if is_out_of_memory(error):
            message = f"out of memory: {_memory_advice(command)}"
        elif isinstance(error, ValueError | OSError | ModuleNotFoundError):
            message = str(error)
        else:
            raise
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the terminal may be closed
            print(f"\ncnaps {command}: {str(stop) or 'stopped'}", file=sys.stderr)
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    else:
        return 0
    finally:
        invocation.current = invocation.Invocation()
    # Outside the handler, so that the memory that the traceback held is free again.
    print(f"cnaps {command}: error: {message}", file=sys.stderr)
    return 1


def _tune_gc() -> None:
    """The libraries create a million lasting objects. Don't scan them while they load, or at exit."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)


def _run(command: str, arguments: list[str]) -> None:
    early = _early_flags(command, arguments)
    plugins = [_import_plugin(plugin) for plugin in early.plugins]
    saved = _saved_config(Path(early.out).expanduser()) if command == "train" and early.resume else []
    values, given = parse(command, COMMANDS[command], [*saved, *arguments])
    invocation.current = invocation.Invocation(["cnaps", command, *arguments], plugins, given)
    # It imports torch, so it waits until the flags are read.
    outputs = import_module("episodes.outputs")
    with outputs.protected([*early.config, *(getattr(plugin, "__file__", None) for plugin in plugins)]):
        import_module(f"cnaps.commands.{command}").run(*values)


def _saved_config(out: Path) -> list[str]:
    """The flag that restores a run's settings. A config file counts only beside a checkpoint."""
    for folder in (out / REPLACEMENT_FOLDER, out):
        if (folder / CHECKPOINT_FILE).is_file():
            return [f"--config={folder / CONFIG_FILE}"] if (folder / CONFIG_FILE).is_file() else []
    return []


def _memory_advice(command: str) -> str:
    names = {field.name for group in COMMANDS[command] for field in fields(group)}
    flags = [f"--{name}" for name in _MEMORY_SETTINGS if name in names]
    advice = f"lower {' or '.join(flags)}" if flags else "use a smaller model or fewer images"
    return advice + (", or add --memory recompute" if "memory" in names else "")


def _early_flags(command: str, arguments: list[str]) -> argparse.Namespace:
    """The flags that decide which other flags and defaults there are."""
    parser = argparse.ArgumentParser(f"cnaps {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugins", nargs="+", default=[])
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument(
        "--resume", nargs="?", const=True, type=lambda text: text.lower() in ("true", "yes", "on")
    )
    parser.add_argument("--out", default="")
    return parser.parse_known_args(arguments)[0]


def _import_plugin(name: str) -> ModuleType:
    path = Path(name).expanduser()
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    sys.path.insert(0, str(folder.absolute()))
    return import_module(module)


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cnaps",
        description="Few-shot image classification in one forward pass, with calibrated uncertainty.",
        epilog="`cnaps COMMAND --help` lists a command's flags.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, groups in COMMANDS.items():
        commands.add_parser(name, help=summary(groups[0]))
    return parser
