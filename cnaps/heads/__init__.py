"""Heads turn a task's support features into a classifier. Importing them registers their names."""

from cnaps.heads.base import Head
from cnaps.heads.evidence import EvidenceHead
from cnaps.heads.gaussian import GaussianHead
from cnaps.heads.generated import LinearClassifierAdaptationNetwork, WhitenedLinearHead
from cnaps.heads.mahalanobis import MahalanobisHead
from cnaps.heads.maml import AnilHead, MamlHead
from cnaps.heads.prototype import ProtoNetHead, PrototypeHead
from cnaps.heads.ridge import RidgeHead
from cnaps.heads.sngp import RandomFeatureHead

__all__ = [
    "AnilHead",
    "EvidenceHead",
    "GaussianHead",
    "Head",
    "LinearClassifierAdaptationNetwork",
    "MahalanobisHead",
    "MamlHead",
    "ProtoNetHead",
    "PrototypeHead",
    "RandomFeatureHead",
    "RidgeHead",
    "WhitenedLinearHead",
]
