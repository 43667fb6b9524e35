"""Known shares, audited counts, a target recall, and sets by class, beside crepes.

python -m scripts.measure.decisions SUBSET WORK
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from crepes import ConformalClassifier
from scipy.stats import binomtest

from cnaps import CNAPs, Prediction
from episodes import Episode
from scripts.measure.shared import Pile, command_line, kept, piles, print_table, shipped, tasks

_WAY, _TASKS, _PILE, _AUDIT, _AUDITS = 5, 20, 500, 50, 3
_COMMON = 6  # so many times as common as each other class

Figures = Iterator[tuple[str, float]]


def shares_and_counts(model: CNAPs, task: Episode, rng: np.random.Generator) -> Figures:
    """A pile is drawn from the task's queries with replacement, since a class has few images."""
    classifier, way = model.adapt(task.support, task.support_labels), len(task.support_labels.unique())
    features, labels = classifier.embed(task.query), task.query_labels.numpy()
    for kind, shares in (("balanced", np.ones(way)), ("lopsided", np.r_[_COMMON, np.ones(way - 1)])):
        weights = (shares / np.bincount(labels))[labels]
        rows = rng.choice(len(labels), _PILE, p=weights / weights.sum())
        plain, truth = classifier.predict_features(features[rows]), labels[rows]
        for name, prediction in (("", plain), (" with shares", plain.with_shares(dict(enumerate(shares))))):
            right, members = prediction.labels.numpy() == truth, prediction.members(0.9).numpy()
            yield f"{kind}{name}: accuracy", right.mean()
            yield f"{kind}{name}: recall of the later classes", right[truth > 0].mean()
            yield f"{kind}{name}: sets' coverage", members[range(_PILE), truth].mean()
        yield from ((f"{kind}: {name}", value) for name, value in audited(plain, truth, rng))


def audited(prediction: Prediction, truth: np.ndarray, rng: np.random.Generator) -> Figures:
    for _ in range(_AUDITS):
        sample = rng.choice(_PILE, _AUDIT, replace=False)
        counts = prediction.counts(0.9, audit=dict(zip(sample.tolist(), truth[sample].tolist(), strict=True)))
        for name, (_, low, high) in counts.items():
            alone = binomtest(int((truth[sample] == name).sum()), _AUDIT).proportion_ci(0.9, "wilson")
            which = "the later classes" if name else "the first class"
            yield f"counts of {which} hold", low <= (truth == name).sum() <= high
            yield f"width for {which}", (high - low) / _PILE
            yield f"Wilson's width for {which}, from the audit alone", alone.high - alone.low


def recall(model: CNAPs, task: Episode, rng: np.random.Generator) -> Figures:
    prediction = model.adapt(task.support, task.support_labels).predict(task.query)
    for name in prediction.classes:
        flags, own = prediction.flagged(name, 0.9).double(), task.query_labels == name
        yield "flagged of the class", float(flags[own].mean())
        yield "flagged of the others", float(flags[~own].mean())


def sets(model: CNAPs, task: Episode, rng: np.random.Generator) -> Figures:
    """Coverage is by the class's name, so that the worst one isn't the one with the least luck."""
    prediction = model.adapt(task.support, task.support_labels).predict(task.query)
    held_out, truth, probs = prediction.held_out, task.query_labels.numpy(), prediction.probs.numpy()
    columns, way = held_out.columns.numpy(), probs.shape[1]
    alphas = 1 - held_out.log_probs.exp().numpy()[range(len(columns)), columns]
    ask = {"confidence": 0.9, "smoothing": False}
    by_class = ConformalClassifier().fit(alphas, bins=columns)
    each = [by_class.predict_set(1 - probs, np.full(len(truth), k), **ask)[:, k] for k in range(way)]
    pooled = ConformalClassifier().fit(alphas).predict_set(1 - probs, **ask)
    methods = {"ours": prediction.members(0.9).numpy(), "crepes": pooled, "by class": np.stack(each, 1)}
    for method, members in methods.items():
        covered = members[range(len(truth)), truth]
        yield f"{method}: coverage", covered.mean()
        yield f"{method}: labels in 100 sets", members.sum(1).mean()
        yield from (
            (f"{method}: worst class|{task.classes[k]}", covered[truth == k].mean()) for k in range(way)
        )


def measured(model: CNAPs, pile: Pile, method: Callable[..., Figures], shot: int) -> dict[str, float]:
    found, rng, worst = defaultdict(list), np.random.default_rng(0), dict[str, float]()
    with warnings.catch_warnings(action="ignore"):
        for task in tasks([pile], _WAY, shot, 30, _TASKS):
            for name, value in method(model, task, rng):
                found[name].append(value)
    for name, values in found.items():
        figure = name.partition("|")[0]
        worst[figure] = min(worst.get(figure, np.inf), float(np.mean(values)))
    return worst


def main() -> None:
    given = command_line(__doc__, ["dinov2-small"]).parse_args()
    for name in given.models:
        every = piles(model := shipped(name, given.work), given.subset, given.role)
        for method, shot in ((shares_and_counts, 5), (recall, 10), (sets, 20)):
            usable = [pile for each in every if len((pile := each.with_at_least(shot + 4)).classes) > 2]
            folder = given.work / "decisions" / given.role
            each = [
                kept(folder / f"{name} {shot} {p.name}", measured, model, p, method, shot) for p in usable
            ]
            columns = {figure: 100 * np.array([one[figure] for one in each]) for figure in each[0]}
            rows = [[figure, f"{v.mean():.1f}", f"{v.min():.1f}"] for figure, v in columns.items()]
            print_table([f"`{name}`, {shot} shots, {len(usable)} domains", "mean", "least"], rows)


if __name__ == "__main__":
    main()
