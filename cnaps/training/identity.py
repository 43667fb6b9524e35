"""What a run is made from: the record that a resume must match, and the classes that its model saw."""

import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cnaps.config.parts import Part
from cnaps.features.cache import digest
from cnaps.model import CNAPs
from cnaps.storage.container import Tensors
from cnaps.storage.models import stored_state
from cnaps.training.checkpoint import Checkpoint
from cnaps.training.stream import Preparation
from episodes import Episodes
from episodes.identity import Record, class_marks, differences, episodes_identity
from episodes.tasks import each_episode

_FREE_SETTINGS = ("checkpoint_every", "backbone", "tensorboard", "cache_gb")
_LISTED_TASKS = 100  # of a list, which may be long


def of_run(
    model: CNAPs, recipe: Record, own: Mapping[str, Any], trained: Tensors, train: object, valid: object
) -> Record:
    """`recipe` and `own` are settings, and `trained` the weights that a checkpoint holds."""
    settings = recipe | asdict(model.architecture.with_fallback(False)) | {"image_size": model.image_size}
    settings |= {"noise": model.noise.to_dict() if recipe["samples"] > 1 else None, **own}
    settings["training_noise"] = model.noise.to_dict() if model.trains_with_noise else None
    frozen = 0
    for name, value in model.backbone.state_dict().items():
        if f"backbone.{name}" not in trained:
            frozen = zlib.crc32(value.float().cpu().contiguous().numpy().data, frozen)
    return {
        "settings": json.loads(json.dumps({k: v for k, v in settings.items() if k not in _FREE_SETTINGS})),
        "backbone": {"the checksum of its weights": frozen},
        "training": _of_tasks(train, model),
        "validation": _of_tasks(valid, model)
        | {"the number of tasks": len(valid) if isinstance(valid, Episodes | Sequence) else 0},
    }


def _of_tasks(tasks: object, model: CNAPs) -> Record:
    """Empty for a stream, which can't be known in advance."""
    if isinstance(tasks, Episodes):
        sizes = [f"{len(each.classes)} classes and {len(each)} images" for each in tasks.datasets]
        return episodes_identity(tasks) | {"the data": sizes}
    if not isinstance(tasks, list | tuple):
        return {}
    plain = Preparation((model.image_size,), model.preprocessing, 0, 0)
    each = (plain(task, 0) for task in each_episode(tasks[:_LISTED_TASKS]))
    signs = [digest(t.support, t.support_labels, t.query, t.query_labels) for t in each]  # type: ignore[arg-type]
    return {"the tasks' digest": digest(*signs)[:16]}


def check_resume(saved: Checkpoint, now: Record, folder: Path) -> list[str]:
    """Refuse any change, but for repairs to the data after an unreadable image. Returns those."""
    before, advice = saved.identity, "Put back what it had, or start a new run from this run's model"
    for name, value in now["settings"].items():
        if (started := before["settings"].get(name, value)) != value:
            raise ValueError(f"{folder} was started with {name} = {started}, not {value}. {advice}")
    changes = [f"{role}: {change}" for role in before for change in differences(before[role], now[role])]
    if changes and not (saved.unreadable and all(_is_repair(before[role], now[role]) for role in before)):
        raise ValueError(f"{folder} was started with other data or weights ({'; '.join(changes)}). {advice}")
    return changes


def _is_repair(before: Record, now: Record) -> bool:
    """Whether images were at most taken away or replaced, and no class was as a whole."""
    datasets = before.get("datasets", []), now.get("datasets", [])
    others = (
        record | {"the data": None, "datasets": [each | {"classes": {}} for each in own]}
        for record, own in zip((before, now), datasets, strict=True)
    )
    return not differences(*others) and all(
        images <= old["classes"].get(name, [0])[0] and _is_mostly_kept(old, new, name)
        for old, new in zip(*datasets, strict=True)
        for name, (images, _) in new["classes"].items()
    )


def _is_mostly_kept(old: Record, new: Record, name: str) -> bool:
    before = set(old.get("samples", {}).get(name, ()))
    return len(before - set(new["samples"][name])) <= max(1, len(before) // 2)


def check_loadable(model: CNAPs) -> None:
    """Build the parts again as `CNAPs.load` will. Plain modules are left to `load_weights`."""
    parts = model._described()  # noqa: SLF001
    roles = parts.pop("unbuildable")
    modules = {
        "set_encoder": model.set_encoder,
        "generator": model.feature_adaptation_network,
        "head": model.head,
    }
    for role in roles:
        if isinstance(modules[role], Part):
            raise ValueError(
                f"the trained model couldn't be loaded: a file can't describe its {role}, a {parts[role]}. "
                "Give its class a public name, and its constructor only named numbers, strings and lists"
            )
    if not roles:
        built = CNAPs(model.backbone, **parts)
        own, again = ({k: v.shape for k, v in stored_state(each, {}).items()} for each in (model, built))
        names = tuple(f"{name}." for name, part in model.named_children() if part in modules.values())
        if misfits := [name for name, _ in own.items() ^ again.items() if name.startswith(names)]:
            raise ValueError(
                f"the trained model couldn't be loaded: its parts' constructors don't give {min(misfits)} "
                "as it is now. Make each part's layers in its constructor"
            )


def trained_on(earlier: Record, tasks: Mapping[str, object], split_seed: int | None) -> Record:
    """The classes of the `earlier` record and of the tasks, by split."""
    record: Record = {"finished": False}
    for split, each in tasks.items():
        known = earlier.get(split, [])
        record[split] = known + [mark for mark in _marks_of(each, split_seed) if mark not in known]
    return record


def _marks_of(tasks: object, split_seed: int | None) -> list[Record]:
    """The classes of an `Episodes` or of a list of episodes."""
    if isinstance(tasks, Episodes):
        return [
            class_marks(each)
            | {"split": each.split, "split_seed": split_seed if each.split_is_seeded else None}
            for each in tasks.datasets
        ]
    listed = tasks if isinstance(tasks, list) else ()
    return with_names([], [(task.dataset, name) for task in listed for name in task.classes])


def with_names(marks: Sequence[Record], seen: Collection[tuple[str, str]]) -> list[Record]:
    """Add (dataset, class) pairs, which is all that is known of tasks that come without their dataset."""
    kept = [mark for mark in marks if "split" in mark]
    known = {(mark["name"], name) for mark in marks if "split" not in mark for name in mark["classes"]}
    named: dict[str, dict[str, Any]] = {}
    for dataset, name in sorted(known.union(seen)):
        named.setdefault(dataset, {})[name] = []
    return kept + [{"name": dataset, "classes": classes} for dataset, classes in named.items()]
