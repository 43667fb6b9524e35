"""`cnaps evaluate`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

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
from cnaps.config.settings import DEFAULT_BACKBONE, SHIPPED, Inference
from cnaps.ensemble import Ensemble
from cnaps.evaluation.comparison import Comparison
from cnaps.evaluation.folder import ReportFolder
from cnaps.evaluation.functions import Function
from cnaps.evaluation.methods import Method
from cnaps.evaluation.outputs import optional_files
from cnaps.evaluation.tables import format_table, printable
from cnaps.evaluation.task import Conditions
from cnaps.model import CNAPs
from episodes import Episodes
from episodes.errors import counted
from episodes.naming import split_named

SetUp = Callable[[CNAPs, int | None], CNAPs]


def run(options: Evaluate, data: Data, inference: Inference, sampling: Sampling, machine: Machine) -> None:
    out, device = Path(options.out).expanduser(), ranks.pick_device(machine.device)
    check_sampled(sampling, inference.samples)
    optional = optional_files(options.paper, options.probabilities, options.save_tasks)
    inputs = [*data.sources, *options.model, options.backbone, options.replay]
    with (
        ranks.joined(device),
        ReportFolder(out, options.overwrite, options.resume, optional, inputs) as folder,
    ):
        for name in options.baseline:
            find_part(Baseline, name)  # before a backbone is downloaded for it
        loaded = {name: CNAPs.load(name, backbone=options.backbone) for name in options.model}
        data = with_own_split(data, loaded, "split_seed" in invocation.current.given)
        episodes, settings = tested_tasks(options, data, inference.seed)
        methods = _methods(
            options, loaded, lambda model, size: set_up(model, machine, device, sampling, size)
        )
        conditions = Conditions(
            inference, options.outsiders, options.names, options.image_size, options.steps, options.pile
        )
        frozen = [f"frozen {head}" for head in options.frozen]
        allow_seen = options.allow_seen or split_named(options.split) is None
        comparison = Comparison(
            methods, conditions, options.tune, frozen, allow_seen, options.allow_unfinished
        )
        comparison.notes += _meta_training_notes(options, episodes)
        valid = validation_data(options, data) if comparison.fitting.baselines else []
        _announce(comparison, sum(map(len, episodes)))
        settings = asdict(data) | {"split": options.split} | options.arguments | settings | _noise(comparison)
        try:
            summary = comparison.run_in(folder, episodes, valid, settings, invocation.current.words)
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


def _plugin_function(name: str) -> Function:
    """Only what the command line imported is looked at, since the name may come from a config file."""
    plugins = invocation.current.plugins
    found = [vars(plugin)[name] for plugin in plugins if callable(vars(plugin).get(name))]
    if not found:
        where = ", ".join(plugin.__name__ for plugin in plugins) or "give its file with --plugins"
        raise ValueError(f"no plugin has a function {name!r} ({where}). Built-in methods go with --baseline")
    if any(each is not found[0] for each in found):
        raise ValueError(f"several plugins have a function {name!r}: rename one")
    return found[0]


def _announce(comparison: Comparison, tasks: int) -> None:
    sizes = comparison.image_sizes
    if ranks.rank() == 0:
        each = (
            f"{name} at {sizes[name]} px" if name in sizes else name
            for name in dict.fromkeys(each.name for each in comparison.entrants)
        )
        print(printable(f"Evaluating on {counted(tasks, 'task')}: {', '.join(each)}"), end="\n\n", flush=True)


def _meta_training_notes(options: Evaluate, episodes: list[Episodes]) -> list[str]:
    shipped, tested = [name for name in options.model if name in SHIPPED], episodes[0].datasets[0].name
    if not shipped or tested not in ("cifar-fs", "fc100"):
        return []
    return [
        f"The meta-training of {', '.join(shipped)} used classes of CIFAR-100, among them some of {tested}'s "
        "test classes."
    ]


def _noise(comparison: Comparison) -> dict[str, Any]:
    models = [each for each in comparison.entrants if isinstance(each.method, CNAPs)]
    noise = {each.name: each.method.noise.to_dict() for each in models}
    return {"noise": noise} if comparison.conditions.inference.samples > 1 else {}
