"""What can be evaluated: models, ensembles, baselines and plain functions."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from cnaps.backbones.digests import identity
from cnaps.baselines import Baseline
from cnaps.ensemble import Ensemble
from cnaps.evaluation.functions import Function, check_signature, names_parameter
from cnaps.evaluation.results import run_name
from cnaps.features.cache import digest
from cnaps.model import CNAPs

Method = CNAPs | Ensemble | Function
Methods = Mapping[str, Method | Sequence[Method]]


@dataclass(frozen=True, eq=False)
class Entrant:
    """A method under the name of its row. A row of several seeds has as many `runs`.

    Attributes:
        is_baseline: Whether it was named as one, so that it gets a temperature and no gradient steps.
    """

    name: str
    method: Any
    run: int = 0
    runs: int = 1
    is_baseline: bool = False

    @property
    def title(self) -> str:
        return run_name(self.name, self.run, self.runs)

    def with_settings(self, settings: Mapping[str, Any]) -> "Entrant":
        """With a copy of the baseline that has these attributes."""
        method = copy.copy(self.method) if settings else self.method
        for name, value in settings.items():
            setattr(method, name, value)
        return replace(self, method=method)

    @property
    def is_function(self) -> bool:
        return not hasattr(self.method, "adapt")

    @property
    def takes_steps(self) -> bool:
        return not (self.is_function or self.is_baseline)

    @property
    def needs_temperature(self) -> bool:
        return self.is_baseline or (isinstance(self.method, Baseline) and self.method.needs_temperature)

    @property
    def model(self) -> CNAPs | None:
        """The one model that reads the method's images, if that is known."""
        model = self.method.extractor if isinstance(self.method, Baseline) else self.method
        return model if isinstance(model, CNAPs) else None

    @property
    def models(self) -> list[CNAPs]:
        """That model, or an ensemble's."""
        members = self.method.models if isinstance(self.method, Ensemble) else [self.model]
        return [each for each in members if isinstance(each, CNAPs)]

    @property
    def is_frozen(self) -> bool:
        """Whether it answers from features that are the same in every task."""
        return self.model is not None and self.method.is_frozen

    @property
    def reads_names(self) -> bool:
        if self.is_function:
            return names_parameter(self.method) is not None
        models = self.method.models if isinstance(self.method, Ensemble) else [self.method]
        return all(isinstance(m, CNAPs) and m.backbone.has_text and m.head.reads_names for m in models)


def entrants(methods: Methods, names: bool, baselines: Collection[str]) -> list[Entrant]:
    """Each method and seed, checked before any work is done."""
    if unknown := set(baselines) - methods.keys():
        raise ValueError(f"calibrate takes a list of the methods' names, and none is {min(unknown)!r}")
    listed = []
    for name, given in methods.items():
        seeds = given if isinstance(given, list | tuple) else [given]
        if not isinstance(name, str) or not seeds:
            raise ValueError(f"each method needs a text as its name, and at least one seed: {name!r}")
        listed += [Entrant(name, each, run, len(seeds), name in baselines) for run, each in enumerate(seeds)]
    if not listed:
        raise ValueError("there is nothing to evaluate")
    for entrant in listed:
        if isinstance(entrant.method, type) or (entrant.is_function and not callable(entrant.method)):
            raise ValueError(
                f"{entrant.title!r} must be a model, a baseline that was built, or a function "
                f"method(support, labels, query), not {entrant.method!r}"
            )
        if entrant.is_function:
            check_signature(entrant.title, entrant.method, names)
    if names and not any(entrant.reads_names for entrant in listed):
        raise ValueError(
            "none of these methods reads class names: that takes a model such as siglip-base, zero-shot, "
            "tip-adapter, or a function with a parameter `names`"
        )
    return listed


def method_digest(method: Any) -> str:
    """Changes with a method's weights, its plain settings and its own source, but not the code it calls."""
    return digest(*_contents(method))[:16]


def _contents(method: Any) -> list[Tensor | str]:
    if isinstance(method, Ensemble):
        return [method_digest(model) for model in method.models]
    if isinstance(method, CNAPs):
        own = [item for item in method.state_dict().items() if not item[0].startswith("backbone.")]
        parts = method.architecture
        settings = (
            parts.adaptation,
            parts.norm,
            parts.amounts,
            method.preprocessing,
            method.calibration,
            method.noise,
        )
        classes = [f"{type(part).__name__}{_settings(vars(part))}" for part in method.children()]
        texts = [type(method).__name__, identity(method.backbone), method.precision, repr(settings), *classes]
        return [*texts, *chain.from_iterable(own)]
    if isinstance(method, partial):
        return [*_contents(method.func), _settings(dict(enumerate(method.args)) | method.keywords)]
    code = method if inspect.isroutine(method) else type(method)
    attributes = getattr(method, "__dict__", {})
    contents: list[Tensor | str] = [code.__name__, _settings(attributes)]
    with suppress(OSError, TypeError):  # typed at a prompt, or compiled
        contents.append(inspect.getsource(code))
    if isinstance(method, nn.Module):
        contents += [value for value in method.state_dict().values() if isinstance(value, Tensor)]
    return contents + [method_digest(value) for value in attributes.values() if isinstance(value, CNAPs)]


def _settings(values: Mapping[Any, Any]) -> str:
    return repr({name: value for name, value in values.items() if name != "training" and _is_plain(value)})


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, int | float | str)
