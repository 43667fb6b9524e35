"""The shipped models against their frozen backbones.

python -m scripts.measure.results SUBSET WORK
"""

import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from cnaps import CNAPs
from cnaps.evaluation import evaluate
from scripts.measure.shared import Pile, Ridge, command_line, kept, piles, print_table, shipped, tasks

SHOTS, QUERIES, TASKS = (5, 1), 10, 20
# The name, and whether the class names count.
Variant = tuple[str, bool]
VARIANTS: list[Variant] = [
    ("siglip-base", False),
    ("siglip-base", True),
    ("dinov2-small", False),
    ("resnet18", False),
]


def title(variant: Variant) -> str:
    name, names = variant
    return f"`{name}`" + ", with names" * names


def compared(model: CNAPs, domains: list[Pile], shot: int, names: bool) -> dict[str, Any]:
    methods: dict[str, Any] = {"frozen": Ridge(model), "ours": model}
    return evaluate(methods, tasks(domains, 10, shot, QUERIES, TASKS), names=names)["models"]


def headline(figures: dict[str, Any]) -> Iterator[str]:
    ours, frozen = figures["ours"]["mean"], figures["frozen"]["mean"]
    worst = min(row["difference"]["accuracy"] for row in figures["ours"]["datasets"].values())
    yield from (f"{100 * row['accuracy']:.1f}" for row in (frozen, ours))
    yield from (gain(ours), f"{100 * worst:+.1f}", f"{100 * ours['ece']:.1f}")
    yield f"{100 * ours['set_coverage']:.0f}"


def gain(row: dict[str, Any]) -> str:
    return "{:+.1f} ± {:.1f}".format(*(100 * row["difference"][k] for k in ("accuracy", "accuracy_interval")))


def main() -> None:
    given = command_line(__doc__).parse_args()
    warnings.filterwarnings("ignore", "the support set is too small")
    folder: Path = given.work / "results" / given.role
    variants = [variant for variant in VARIANTS if variant[0] in given.models]
    results = {}
    for variant in variants:
        name, names = variant
        model = shipped(name, given.work)
        domains = cache(lambda model=model: piles(model, given.subset, given.role))
        for shot in SHOTS:
            path = folder / f"{name} {names} {shot}"
            results[variant, shot] = kept(path, compared, model, domains(), shot, names)

    columns = ["model", "shots", "frozen", "ours", "gain", "worst domain", "ECE", "coverage"]
    print_table(columns, ([title(v), str(s), *headline(results[v, s])] for s in SHOTS for v in variants))
    rows: dict[str, list[str]] = {}
    for variant in variants:
        five, one = (results[variant, shot]["ours"]["datasets"] for shot in SHOTS)
        for domain in five:
            pair = (five[domain], one[domain])
            cells = (f"{100 * r['accuracy']:.1f} ({100 * r['difference']['accuracy']:+.1f})" for r in pair)
            rows.setdefault(domain, [domain]).append(" / ".join(cells))
    print_table(["domain", *map(title, variants)], rows.values())


if __name__ == "__main__":
    main()
