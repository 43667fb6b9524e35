"""`cnaps evaluate`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from cnaps.backbones.opening import open_backbone
from cnaps.baselines import Baseline
from cnaps.commands import invocation
from cnaps.commands.common import check_sampled, set_up
from cnaps.commands.evaluated_runs import with_own_split
from cnaps.commands.evaluation_tasks import tested_tasks, validation_data
from cnaps.commands.options.evaluate import Evaluate
from cnaps.commands.options.shared import Data, Machine, Sampling
from cnaps.compute import ranks
from cnaps.config.parts import build_part, find_part
from cnaps.config.settings import DEFAULT_BACKBONE, Inference
from cnaps.ensemble import Ensemble
from cnaps.evaluation import evaluate
from cnaps.evaluation.folder import ReportFolder
from cnaps.evaluation.methods import Method, image_size_of
from cnaps.evaluation.outputs import optional_files
from cnaps.evaluation.tables import format_table, printable
from cnaps.model import CNAPs
from episodes.errors import counted
from episodes.naming import split_named

# The flags that are arguments of `evaluate` as they are.
_PASSED_ON = "outsiders names image_size steps pile tune allow_unfinished resume overwrite"
_FILES = "paper", "probabilities", "save_tasks"

SetUp = Callable[[CNAPs, int | None], CNAPs]


def run(options: Evaluate, data: Data, inference: Inference, sampling: Sampling, machine: Machine) -> None:
    out, device = Path(options.out).expanduser(), ranks.pick_device(machine.device)
    check_sampled(sampling, inference.samples)
    files = {name: getattr(options, name) for name in _FILES}
    inputs = [*data.sources, *options.model, options.backbone, options.replay]
    with ranks.joined(device):
        with ReportFolder(out, options.overwrite, options.resume, optional_files(**files), inputs):
            pass  # a folder that would be refused is refused before anything is loaded
        for name in options.baseline:
            find_part(Baseline, name)  # before a backbone is downloaded for it
        loaded = {name: CNAPs.load(name, backbone=options.backbone) for name in options.model}
        data = with_own_split(data, loaded, "split_seed" in invocation.current.given)
        episodes, settings = tested_tasks(options, data, inference.seed)
        methods = _methods(
            options, loaded, lambda model, size: set_up(model, machine, device, sampling, size)
        )
        valid = validation_data(options, data) if options.frozen or options.baseline else []
        _announce(methods, options.image_size, sum(map(len, episodes)))
        try:
            summary = evaluate(
                methods,
                episodes,
                out,
                valid=valid,
                calibrate=[f"frozen {head}" for head in options.frozen],
                allow_seen=options.allow_seen or split_named(options.split) is None,
                settings=asdict(data) | {"split": options.split} | options.arguments | settings,
                command=invocation.current.words,
                **asdict(inference) | files | {name: getattr(options, name) for name in _PASSED_ON.split()},
            )
        except KeyboardInterrupt as stop:
            stop.args = ("stopped: add --resume to go on",)
            raise
        if ranks.rank() == 0:
            print(f"{format_table(summary)}\n\nThe report is {printable(str(out / 'report.html'))}")


def _methods(options: Evaluate, loaded: dict[str, CNAPs], set_up: SetUp) -> dict[str, list[Method]]:
    """The seeds of each row by its name, with the baselines first."""
    functions = {name: _plugin_function(name) for name in options.method}
    for model in loaded.values():
        set_up(model, options.image_size)
    models: dict[str, list[Method]] = {}
    for title, name in dict.fromkeys(zip(options.titles or options.model, options.model, strict=True)):
        models.setdefault(title, []).append(loaded[name])
    rows = [(name, [each]) for name, each in _baselines(options, next(iter(loaded.values()), None), set_up)]
    rows += models.items()
    if options.ensemble:
        rows.append(("ensemble", [Ensemble(loaded.values())]))
    rows += [(name, [function] * options.method.count(name)) for name, function in functions.items()]
    for name, count in Counter(name for name, _ in rows).items():
        if count > 1:
            raise ValueError(f"two rows would be called {name!r}: rename one, a model with --titles")
    return dict(rows)


def _baselines(options: Evaluate, first: CNAPs | None, set_up: SetUp) -> list[tuple[str, Method]]:
    if not (options.frozen or options.baseline):
        return []
    if "linear-original" in options.frozen:
        raise ValueError("linear-original means nothing untrained: choose ridge, mahalanobis or prototype")
    backbone = first.backbone if first else open_backbone(options.backbone or DEFAULT_BACKBONE)
    size = options.frozen_size or (first.image_size if first else options.image_size)

    def frozen(head: str) -> CNAPs:
        return set_up(CNAPs(backbone, "none", head), size)

    rows: list[tuple[str, Method]] = [
        (f"frozen {head}", frozen(head)) for head in dict.fromkeys(options.frozen)
    ]
    extractor = frozen("prototype")
    for name in dict.fromkeys(options.baseline):
        arguments = options.arguments.get(f"baseline.{name}")
        rows.append((name, build_part(Baseline, name, arguments, backbone=extractor)))
    return rows


def _plugin_function(name: str) -> Method:
    """Only what the command line imported is looked at, since the name may come from a config file."""
    plugins = invocation.current.plugins
    found = [vars(plugin)[name] for plugin in plugins if callable(vars(plugin).get(name))]
    if not found:
        where = ", ".join(plugin.__name__ for plugin in plugins) or "give its file with --plugins"
        raise ValueError(f"no plugin has a function {name!r} ({where}). Built-in methods go with --baseline")
    if any(each is not found[0] for each in found):
        raise ValueError(f"several plugins have a function {name!r}: rename one")
    return found[0]


def _announce(methods: dict[str, list[Method]], image_size: int | None, tasks: int) -> None:
    sizes = {name: image_size_of(seeds[0], image_size) for name, seeds in methods.items()}
    listed = ", ".join(f"{name} at {size} px" if size else name for name, size in sizes.items())
    if ranks.rank() == 0:
        print(printable(f"Evaluating on {counted(tasks, 'task')}: {listed}"), end="\n\n", flush=True)
