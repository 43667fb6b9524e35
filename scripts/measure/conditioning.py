"""What `z_G` is worth to a model, on the test classes of the datasets that it was trained on.

python -m scripts.measure.conditioning MODEL CONTROL DATASET...

CONTROL is a run of the same recipe with --generator shared, which has one FiLM for all tasks.
"""

import sys
from typing import Any

import numpy as np
import torch

from cnaps import CNAPs, Task
from cnaps.evaluation.metrics import interval
from episodes import Episode, Episodes, open_dataset
from scripts.measure.shared import print_table

WAY, SHOT, QUERIES, TASKS = 10, 2, 5, 40


def accuracy(task: Task, episode: Episode) -> float:
    return 100 * float((task.logits(episode.query).argmax(1) == episode.query_labels).float().mean())


@torch.no_grad()
def main(name: str, control_name: str, *folders: str) -> None:
    model, control = (CNAPs.load(each) for each in (name, control_name))
    frozen = CNAPs(model.backbone, "none", "ridge")
    shape: dict[str, Any] = {"image_size": model.image_size, "length": TASKS}
    sources = [list(Episodes(open_dataset(each, "test"), WAY, SHOT, QUERIES, **shape)) for each in folders]
    rows = []
    for own, episodes in enumerate(sources):
        others = sources[:own] + sources[own + 1 :]
        for number, episode in enumerate(episodes):
            support, stranger = (
                (episode.support, episode.support_labels),
                others[number % len(others)][number],
            )
            z = model.condition(stranger.support, stranger.support_labels).z
            tasks = [model.condition(*support), model.condition(*support, z=z)]
            tasks += control.condition(*support), frozen.condition(*support)
            rows.append([accuracy(task, episode) for task in tasks])
    titles = "its own `z_G`", "another dataset's `z_G`", "one FiLM for all tasks", "frozen, ridge"
    scores = np.array(rows).T
    gains = (f"{(scores[0] - each).mean():+.1f} ± {interval(scores[0] - each):.1f}" for each in scores)
    print_table(
        ["under", "accuracy", "gain"], zip(titles, map("{:.1f}".format, scores.mean(1)), gains, strict=True)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
