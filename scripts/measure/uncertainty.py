"""The uncertainty methods side by side, each as a change to the shipped `resnet18`.

python -m scripts.measure.uncertainty SUBSET WORK
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from cnaps import CNAPs, Ensemble
from cnaps.evaluation import metrics
from cnaps.training import Recipe, Swag, train
from cnaps.training.calibration import calibrate
from cnaps.training.validation import validation_tasks
from cnaps.uncertainty import Dropout, Exits, Posterior
from cnaps.uncertainty.calibration import Calibration
from episodes import Episodes
from scripts.measure.shared import Pile, command_line, domains, kept, piles, print_table, shipped
from scripts.measure.strangers import visited_tasks

NAME = "resnet18"
_TASKS, _SAMPLES, _STEPS, _NOISY_STEPS = 3, 4, 100, 40


def blurred(images: Tensor) -> Tensor:
    return gaussian_blur(images, [9, 9], [1.5, 1.5])


def noisy(images: Tensor) -> Tensor:
    """One pattern of noise for all images, so that their features can be kept."""
    noise = 25 * torch.randn(images.shape[1:], generator=torch.Generator().manual_seed(0))
    return (images + noise).clamp(0, 255).byte()


CHANGES: dict[int, list[Callable[[Any], Tensor]]] = {5: [torch.clone, blurred, noisy], 1: [torch.clone]}


def rebuilt(model: CNAPs, **parts: Any) -> CNAPs:
    """A model with other parts, and this one's weights and settings wherever they fit."""
    chosen = {
        name: getattr(model.architecture, name) for name in ("set_encoder", "generator", "amounts")
    } | parts
    head = {"nuisances": model.architecture.arguments["head"]["nuisances"]}
    chosen["arguments"] = {"head": head} | parts.get("arguments", {})
    new = CNAPs(model.backbone, taps=False, **chosen)
    new.load_state_dict(model.state_dict(), strict=False)
    new.cache = model.cache
    return new


class Methods:
    """Each method gives a model, and its number of samples."""

    def __init__(self, subset: Path, work: Path) -> None:
        self.subset, self.work = subset, work

    def rows(self) -> dict[str, tuple[Callable[[], Any], int]]:
        return {
            "evidence head, task temperature": (self.plain, 1),
            "no temperature": (self.untempered, 1),
            "Gaussian-process head": (lambda: self.changed(head="gp"), 1),
            "variational `z_G`": (self.variational, _SAMPLES),
            "SWAG": (self.swag, _SAMPLES),
            "MC dropout": (self.plain, _SAMPLES),
            "MC dropout, on in training": (self.trained_dropout, _SAMPLES),
            "early exits, at 84 and 42 pixels": (self.exits, 2),
            "ensemble: with FiLM and without": (self.ensemble, 1),
        }

    def plain(self, **parts: Any) -> CNAPs:
        return rebuilt(shipped(NAME, self.work), **{"head": "evidence"} | parts)

    def changed(self, **parts: Any) -> CNAPs:
        model = self.plain(**parts)
        model.calibration = calibrate(
            model, validation_tasks(domains(self.subset, "valid"), 80, model), "task", None
        )
        return model

    def untempered(self) -> CNAPs:
        model = self.plain()
        model.calibration = Calibration()
        return model

    def exits(self) -> CNAPs:
        model = self.plain()
        model.noise = Exits()
        return model

    def ensemble(self) -> Ensemble:
        return Ensemble([self.plain(amounts=(amount,)) for amount in (0, 1)])

    def variational(self) -> CNAPs:
        start = self.plain()
        model = self.plain(set_encoder="variational", arguments={"set_encoder": {"mean": "labelled"}})
        assert start.set_encoder is not None and model.set_encoder is not None
        model.set_encoder.get_submodule("mean").load_state_dict(start.set_encoder.state_dict())
        model.noise = Posterior()
        return self.trained("variational", model)

    def swag(self) -> CNAPs:
        return self.trained("swag", self.plain(), schedule="constant", callbacks=(Swag(0.3, 8),))

    def trained_dropout(self) -> CNAPs:
        model = self.plain()
        model.noise = Dropout()
        return self.trained("dropout", model, steps=_NOISY_STEPS, samples=2)

    def trained(self, name: str, model: CNAPs, **settings: Any) -> CNAPs:
        """A little further, at low rates. FiLM trains only under dropout, and the temperature stays."""
        calibration, model.calibration = model.calibration, Calibration()
        model.feature_adaptation_network.requires_grad_("samples" in settings)
        rates: dict[str, Any] = {"gate_learning_rate": 5e-4, "scalar_learning_rate": 2e-3}
        recipe = replace(Recipe(steps=_STEPS, new_domains=0, resplits=0), **rates | settings)
        tasks = Episodes(domains(self.subset, "train"), 5, (1, 4), 2, image_size=model.image_size)
        model = train(model, tasks, self.work / "uncertainty" / name, recipe, resume=True)
        model.calibration = calibration
        return model.eval()


def figures(model: Any, samples: int, datasets: Sequence[Pile], shot: int) -> list[float]:
    """Means over the domains: NLL and ECE under each change, and the AUROCs of errors and other classes."""
    by_domain: dict[str, list[tuple]] = {}
    for task, near, _ in visited_tasks(datasets, shot, _TASKS):
        classifier = model.adapt(task.support, task.support_labels)
        each = [classifier.predict(change(task.query), samples) for change in CHANGES[shot]]
        strangers = metrics.auroc(each[0].novelty.numpy(), classifier.predict(near, samples).novelty.numpy())
        log_probs = torch.stack([prediction.log_probs for prediction in each]).numpy()
        by_domain.setdefault(task.dataset, []).append((log_probs, task.query_labels.numpy(), strangers))
    rows = []
    for tasks in by_domain.values():
        log_probs, labels = np.concatenate([t[0] for t in tasks], 1), np.concatenate([t[1] for t in tasks])
        confidence, correct = np.exp(log_probs.max(2)), log_probs.argmax(2) == labels
        errors = metrics.auroc(confidence[0, ~correct[0]], confidence[0, correct[0]])
        row = [100 * errors, 100 * np.mean([t[2] for t in tasks])]
        for values, *pair in zip(log_probs, confidence, correct, strict=True):
            row += [metrics.nll(values, labels), 100 * metrics.ece(*pair)]
        rows.append(row)
    return np.mean(rows, 0).tolist()


def seconds(model: Any, samples: int, pile: Pile) -> float:
    """Processor time to adapt to 5 shots and label 10 queries a class, with no stored features."""
    for member in getattr(model, "models", [model]):
        member.cache = None
    task, started = pile.task(5, 5, 10, np.random.default_rng(0)), time.process_time()
    model.adapt(task.support, task.support_labels).predict(task.query, samples)
    return time.process_time() - started


def measured(build: Callable[[], Any], samples: int, datasets: Sequence[Pile]) -> tuple:
    model = build()
    five, one = (figures(model, samples, datasets, shot) for shot in CHANGES)
    return five, one, min(seconds(model, samples, datasets[1]) for _ in range(2))


def main() -> None:
    given = command_line(__doc__, [NAME]).parse_args()
    datasets = piles(shipped(NAME, given.work), given.subset, given.role)
    folder, rows, unit = given.work / "uncertainty" / given.role, [], None
    for title, (build, samples) in Methods(given.subset, given.work).rows().items():
        five, one, cost = kept(folder / title, measured, build, samples, datasets)
        unit = unit or cost
        pairs = (five[2:4], one[2:4], five[4:6], five[6:8])
        aurocs = (f"{five[column]:.1f} / {one[column]:.1f}" for column in (0, 1))
        rows.append(
            [title, *("{:.3f} ({:.1f})".format(*pair) for pair in pairs), *aurocs, f"{cost / unit:.1f}"]
        )
    print_table(["method", "5 shots", "1 shot", "blurred", "noisy", "errors", "other classes", "cost"], rows)


if __name__ == "__main__":
    main()
