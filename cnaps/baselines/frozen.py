"""Baselines on frozen features: nearest neighbours, SimpleShot and logistic regression."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.baselines.base import Baseline, Source, check_positive
from cnaps.heads.base import class_means
from episodes import open_dataset

_BASE_IMAGES = 1000


class NearestNeighbours(Baseline):
    """The nearest support images vote for their classes, each with the weight exp(sharpness · cosine).

    Args:
        neighbours: How many vote. A class that gets no vote has a probability of 0.
        sharpness: How much more a nearer image counts.
        temperature: What the logarithms of the votes are divided by. Without it, an evaluation fits one.

    Raises:
        ValueError: If a setting is outside its range.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import NearestNeighbours
        >>> method = NearestNeighbours(CNAPs.pretrained("resnet18"), neighbours=5)
        >>> method(["examples/0/0.jpg", "examples/1/0.jpg"], ["owl", "wren"], "photos").shape
        torch.Size([1, 2])
    """

    name = "neighbours"
    choices = {"neighbours": (1, 5, 20, 100), "sharpness": (5.0, 15.0, 50.0, 150.0)}

    def __init__(
        self,
        backbone: Source,
        neighbours: int = 20,
        sharpness: float = 15.0,
        temperature: float | None = None,
    ) -> None:
        check_positive(neighbours=neighbours, sharpness=sharpness)
        super().__init__(backbone, temperature)
        self.neighbours, self.sharpness = neighbours, sharpness

    def logits(self, support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
        cosines = F.normalize(query) @ F.normalize(support).T
        nearest, which = cosines.topk(min(self.neighbours, len(support)))
        votes = (self.sharpness * nearest)[:, :, None].masked_fill(targets[which] == 0, -math.inf)
        return votes.logsumexp(1)


class SimpleShot(Baseline):
    """The nearest class mean, of features that are centred and then scaled to unit length (Wang et al. 2019).

    Args:
        centre: What is subtracted first: nothing (the paper's L2N), the support set's mean, or the mean of
            `base` (its CL2N).
        base: A dataset that stands for the training classes. Up to 1,000 of its images are read.
        metric: The paper's squared distance, or the cosine that easyfsl uses.
        temperature: What the logits are divided by. Without it, an evaluation fits one.

    Raises:
        ValueError: If a setting is outside its range.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import SimpleShot
        >>> method = SimpleShot(CNAPs.pretrained("resnet18"), metric="cosine")
        >>> method(["examples/0/0.jpg", "examples/1/0.jpg"], ["owl", "wren"], "photos").shape
        torch.Size([1, 2])
    """

    name = "simpleshot"
    choices = {"centre": ("none", "support"), "metric": ("euclidean", "cosine")}
    usual_temperature = 0.1

    def __init__(
        self,
        backbone: Source,
        centre: Literal["none", "support", "base"] = "support",
        base: str | None = None,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        temperature: float | None = None,
    ) -> None:
        if centre not in ("none", "support", "base") or metric not in ("euclidean", "cosine"):
            raise ValueError(
                "simpleshot's centre is none, support or base, and its metric euclidean or cosine"
            )
        if (centre == "base") != (base is not None):
            raise ValueError("simpleshot's centre 'base' and its dataset `base` go together")
        super().__init__(backbone, temperature)
        self.centre, self.base, self.metric = centre, base, metric
        self.base_mean = torch.zeros(()) if base is None else self._mean_of(base)

    def logits(self, support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
        centre = support.mean(0) if self.centre == "support" else self.base_mean.to(support)
        means, query = class_means(F.normalize(support - centre), targets), F.normalize(query - centre)
        if self.metric == "cosine":
            return query @ F.normalize(means).T
        return 2 * query @ means.T - means.square().sum(1) - 1

    @torch.no_grad()
    def _mean_of(self, source: str) -> Tensor:
        dataset, preprocessing = open_dataset(source), self.extractor.preprocessing
        ids = np.linspace(0, len(dataset) - 1, min(len(dataset), _BASE_IMAGES)).round().astype(int).tolist()
        return self.embed(dataset.pixels(ids, preprocessing.image_size, preprocessing.resize)).mean(0)


class LogisticRegression(Baseline):
    """scikit-learn's multinomial logistic regression, on features of unit length (Tian et al. 2020).

    Args:
        c: The weight of the summed loss against half the squared weights: scikit-learn's C.
        temperature: What the logits are divided by. Without it, an evaluation fits one.

    Raises:
        ValueError: If a setting is outside its range.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import LogisticRegression
        >>> method = LogisticRegression(CNAPs.pretrained("resnet18"), c=10)
        >>> method(["examples/0/0.jpg", "examples/1/0.jpg"], ["owl", "wren"], "photos").shape
        torch.Size([1, 2])
    """

    name = "logistic"
    choices = {"c": (1.0, 10.0, 100.0, 1000.0)}

    def __init__(self, backbone: Source, c: float = 100.0, temperature: float | None = None) -> None:
        check_positive(c=c)
        try:
            from sklearn import linear_model
        except ImportError as error:
            raise ModuleNotFoundError(
                'logistic regression needs scikit-learn: pip install ".[sklearn]" in the checkout'
            ) from error
        super().__init__(backbone, temperature)
        self.c, self._regression = c, linear_model.LogisticRegression

    def logits(self, support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
        known, asked = (F.normalize(each).cpu().double().numpy() for each in (support, query))
        binary = targets.shape[1] == 2
        # For two classes it fits the difference of their weights, whose penalty is twice that of the pair.
        regression = self._regression(C=self.c * (2 if binary else 1), max_iter=1000)
        regression.fit(known, targets.argmax(1).cpu().numpy())
        scores = torch.from_numpy(regression.decision_function(asked))
        return torch.stack([-scores / 2, scores / 2], 1) if binary else scores
