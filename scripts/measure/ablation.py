"""Train each variant of the ResNet-18 model at one small budget, and compare them on the same test tasks.

    python scripts/measure/ablation.py DATA WORK

It can be stopped and resumed.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from shared import SEEN, five_shot_tests, print_table

from cnaps import CNAPs
from cnaps.config import Inference
from cnaps.evaluation.loop import Evaluation
from cnaps.training import Recipe, train
from episodes import Episodes, open_dataset

# The default comes first, since the others are compared with it.
VARIANTS: dict[str, dict[str, Any]] = {
    "FiLM, generated head (the default)": {},
    "no adaptation": {"adaptation": "none"},
    "FiLM from a constant `z_G`": {"set_encoder": "constant"},
    "no taps": {"taps": False},
    "autoregressive FiLM": {"adaptation": "film-ar"},
    "TaskNorm": {"norm": "task"},
    "ridge head": {"head": "ridge"},
    "Mahalanobis head": {"head": "mahalanobis"},
    "prototype head": {"head": "prototype"},
    "the original's generated head": {"head": "linear-original"},
}


def accuracies(options: argparse.Namespace, parts: dict[str, Any]) -> np.ndarray:
    """[datasets, tasks]."""
    run = options.work / "-".join([*map(str, parts.values()), str(options.steps)])
    path = run / f"accuracies-{options.tasks}.json"
    if not path.exists():
        seen = [open_dataset(options.data / name, "train") for name in SEEN]
        episodes = Episodes(seen, (5, 8), (1, 3), 2, image_size=84)
        model = train(CNAPs(**parts), episodes, run, Recipe(steps=options.steps), resume=True)
        evaluation = Evaluation({"": model}, Inference())
        evaluation.add(five_shot_tests(options.data, options.tasks))
        path.write_text(json.dumps([task.correct.mean() for task in evaluation.results[""]]))
    return 100 * np.reshape(json.loads(path.read_text()), (-1, options.tasks))


def cells(own: np.ndarray, default: np.ndarray) -> list[str]:
    gaps = own - default
    interval = 1.96 * np.sqrt(gaps.var(1, ddof=1).mean() / gaps.size)
    return [f"{own.mean():.1f}", f"{gaps.mean():+z.1f} ± {interval:.1f}" if gaps.any() else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the ten datasets")
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tasks", type=int, default=6, help="test tasks for each dataset")
    options = parser.parse_args()
    results = {name: accuracies(options, parts) for name, parts in VARIANTS.items()}
    default, seen, unseen = next(iter(results.values())), slice(len(SEEN)), slice(len(SEEN), None)
    print_table(
        ["variant", "seen", "against the default", "unseen", "against the default"],
        (
            [name, *cells(own[seen], default[seen]), *cells(own[unseen], default[unseen])]
            for name, own in results.items()
        ),
    )


if __name__ == "__main__":
    main()
