"""Baselines that read class names: zero-shot (Radford et al. 2021) and Tip-Adapter (Zhang et al. 2022)."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from cnaps.adaptation.names import prompts
from cnaps.baselines.base import Baseline, Source, check_positive
from cnaps.likelihoods import one_hot
from episodes.batches import Images
from episodes.classes import Classes, Label, Labels, as_labels


class ZeroShot(Baseline):
    """The logit is 100 times the cosine of an image and "a photo of NAME". The support images aren't read.

    Args:
        temperature: What the logits are divided by. Without it, an evaluation fits one.

    Raises:
        ValueError: If the backbone has no text tower.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import ZeroShot
        >>> method = ZeroShot(CNAPs.pretrained("siglip-base"))  # doctest: +SKIP
        >>> support = ["examples/0/0.jpg", "examples/1/0.jpg"]
        >>> method(support, [0, 1], "photos", names={0: "owl", 1: "wren"}).shape  # doctest: +SKIP
        torch.Size([1, 2])
    """

    name = "zero-shot"

    def __init__(self, backbone: Source, temperature: float | None = None) -> None:
        super().__init__(backbone, temperature)
        if not self.extractor.backbone.has_text:
            raise ValueError(f"{self.name} needs a backbone with a text tower, such as SigLIP or CLIP")

    @torch.no_grad()
    def __call__(  # type: ignore[override]
        self, support: Images, labels: Labels, query: Images, names: Mapping[Label, str]
    ) -> Tensor:
        return self.probabilities(self.name_logits(self.embed(query), Classes.of(labels), names))

    def name_logits(self, query: Tensor, classes: Classes, names: Mapping[Label, str]) -> Tensor:
        """[Q, way], from features [Q, d]. A class that isn't in `names` goes by its label."""
        texts = prompts([names.get(label, str(label)) for label in classes.names])
        return 100 * F.normalize(query) @ self.extractor.backbone.embed_text(texts).to(query).T


class TipAdapter(ZeroShot):
    """The zero-shot logit, plus α · exp(−β (1 − cosine)) for each support image of the class. Untrained.

    Args:
        alpha: The weight of the support images against the name.
        beta: How much more a nearer support image counts.
        temperature: What the logits are divided by. Without it, an evaluation fits one.

    Raises:
        ValueError: If the backbone has no text tower.

    Examples:
        >>> from cnaps import CNAPs
        >>> from cnaps.baselines import TipAdapter
        >>> method = TipAdapter(CNAPs.pretrained("siglip-base"))  # doctest: +SKIP
        >>> support = ["examples/0/0.jpg", "examples/1/0.jpg"]
        >>> method(support, [0, 1], "photos", names={0: "owl", 1: "wren"}).shape  # doctest: +SKIP
        torch.Size([1, 2])
    """

    name = "tip-adapter"
    choices = {"alpha": (1.0, 3.0, 10.0, 30.0, 100.0), "beta": (1.0, 2.5, 5.5, 12.0)}

    def __init__(
        self, backbone: Source, alpha: float = 1.0, beta: float = 5.5, temperature: float | None = None
    ) -> None:
        check_positive(alpha=alpha, beta=beta)
        super().__init__(backbone, temperature)
        self.alpha, self.beta = alpha, beta

    @torch.no_grad()
    def __call__(  # type: ignore[override]
        self, support: Images, labels: Labels, query: Images, names: Mapping[Label, str]
    ) -> Tensor:
        keys, features = F.normalize(self.embed(support)), F.normalize(self.embed(query))
        labels = as_labels(labels)
        classes, targets = Classes.of(labels), one_hot(labels, keys)
        affinities = (-self.beta * (1 - features @ keys.T)).exp()
        return self.probabilities(
            self.name_logits(features, classes, names) + self.alpha * affinities @ targets
        )
