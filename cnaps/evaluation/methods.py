"""What can be evaluated: models, ensembles, baselines and plain functions."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from cnaps.backbones.digests import identity
from cnaps.baselines import Baseline
from cnaps.config.settings import Inference
from cnaps.ensemble import Ensemble
from cnaps.evaluation.results import run_name
from cnaps.features.cache import digest
from cnaps.model import CNAPs

Method = CNAPs | Ensemble | Callable[..., Any]
Methods = Mapping[str, Method | Sequence[Method]]


@dataclass(frozen=True, kw_only=True)
class Conditions(Inference):
    """The arguments of `evaluate` that decide how each method is called."""

    outsiders: int
    names: bool
    image_size: int | None
    steps: int
    pile: bool

    @property
    def uses_pile(self) -> bool:
        return self.pile or self.transductive


@dataclass(eq=False)
class NamedMethod:
    """A method under the name of its row. A row of several seeds has as many `runs`.

    Attributes:
        is_baseline: Whether it gets a fitted temperature, and no gradient steps.
        tuned: The settings that validation chose, by dataset. Those under None serve the other datasets.
    """

    name: str
    method: Any
    run: int
    runs: int
    is_baseline: bool
    tuned: dict[str | None, dict[str, Any]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return run_name(self.name, self.run, self.runs)

    def settings_for(self, dataset: str) -> dict[str, Any]:
        return self.tuned.get(dataset, self.tuned.get(None, {}))

    def tuned_for(self, dataset: str) -> Any:
        """The method, or a copy of it with the settings that were chosen for this dataset."""
        method = copy.copy(self.method) if self.tuned else self.method
        for name, value in self.settings_for(dataset).items():
            setattr(method, name, value)
        return method

    @property
    def is_function(self) -> bool:
        return not hasattr(self.method, "adapt")

    @property
    def takes_steps(self) -> bool:
        return not (self.is_function or self.is_baseline)

    @property
    def model(self) -> CNAPs | None:
        """The one model that reads the method's images, if that is known."""
        return _model_of(self.method)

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
            return "names" in _signature(self.method).parameters
        return bool(self.models) and all(m.backbone.has_text and m.head.reads_names for m in self.models)


def named_methods(methods: Methods, conditions: Conditions, calibrate: Collection[str]) -> list[NamedMethod]:
    """Each method and seed, checked before any work is done."""
    if unknown := set(calibrate) - methods.keys():
        raise ValueError(f"calibrate takes a list of the methods' names, and none is {min(unknown)!r}")
    named = []
    for name, given in methods.items():
        seeds = given if isinstance(given, list | tuple) else [given]
        if not isinstance(name, str) or not seeds:
            raise ValueError(f"each method needs a text as its name, and at least one seed: {name!r}")
        for run, method in enumerate(seeds):
            is_baseline = name in calibrate or (isinstance(method, Baseline) and method.needs_temperature)
            named.append(NamedMethod(name, method, run, len(seeds), is_baseline))
            _check_callable(named[-1], conditions.names)
    if not named:
        raise ValueError("there is nothing to evaluate")
    if conditions.names and not any(each.reads_names for each in named):
        raise ValueError(
            "none of these methods reads class names: that takes a model such as siglip-base, zero-shot, "
            "tip-adapter, or a function with a parameter `names`"
        )
    if (conditions.samples > 1 or conditions.uses_pile) and all(each.is_function for each in named):
        raise ValueError("samples and a pile apply to models, and not to baselines or functions")
    if conditions.steps and not any(each.takes_steps for each in named):
        raise ValueError("steps apply to models, and not to frozen heads, baselines or functions")
    return named


def image_size_of(method: Method, default: int | None) -> int | None:
    """The size at which a method gets its images, where that is known."""
    return model.image_size if (model := _model_of(method)) else default


def _model_of(method: Method) -> CNAPs | None:
    model = method.extractor if isinstance(method, Baseline) else method
    return model if isinstance(model, CNAPs) else None


def _check_callable(named: NamedMethod, names: bool) -> None:
    if isinstance(named.method, type) or (named.is_function and not callable(named.method)):
        raise ValueError(
            f"{named.title!r} must be a model, a baseline that was built, or a function "
            f"method(support, labels, query), not {named.method!r}"
        )
    if not named.is_function:
        return
    signature = _signature(named.method)
    try:
        signature.bind(None, None, None, **({"names": None} if names and named.reads_names else {}))
    except TypeError as error:
        advice = ". For the classes' names, add --names, or names=True in Python" * named.reads_names
        raise ValueError(
            f"{named.title!r} must take (support, labels, query), and takes {signature}: {error}{advice}"
        ) from None


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """For a module, that of `forward`, unless it has a `__call__` of its own."""
    is_plain_module = type(function).__call__ is nn.Module.__call__
    return inspect.signature(function.forward if is_plain_module else function)  # type: ignore[attr-defined]


def method_digest(method: Any) -> str:
    """Changes with a method's weights, its plain settings and its own source, but not the code it calls."""
    return digest(*_contents(method))[:16]


def _contents(method: Any) -> list[Tensor | str]:
    if isinstance(method, Ensemble):
        return [method_digest(model) for model in method.models]
    if isinstance(method, CNAPs):
        own = [item for item in method.state_dict().items() if not item[0].startswith("backbone.")]
        parts = attrgetter("adaptation", "norm", "amounts")(method.architecture)
        settings = (*parts, method.preprocessing, method.calibration, method.noise)
        # The backbone has its identity, and attributes that appear only once it has run.
        others = (part for part in method.children() if part is not method.backbone)
        classes = [f"{type(part).__name__}{_settings(vars(part))}" for part in others]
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
