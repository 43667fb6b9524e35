"""The usual few-shot methods, to compare with. ProtoNet, ANIL and MAML are trained, and so are heads."""

from cnaps.baselines.base import Baseline
from cnaps.baselines.fine_tuning import FineTuning
from cnaps.baselines.frozen import LogisticRegression, NearestNeighbours, SimpleShot
from cnaps.baselines.zero_shot import TipAdapter, ZeroShot

__all__ = [
    "Baseline",
    "FineTuning",
    "LogisticRegression",
    "NearestNeighbours",
    "SimpleShot",
    "TipAdapter",
    "ZeroShot",
]
