"""The nearest class mean."""

from torch import Tensor

from cnaps.heads.base import Head, Values, class_means


class PrototypeHead(Head):
    """The logit is −‖x − μ_k‖², with μ_k the class's mean."""

    name = "prototype"

    def fit(self, features: Tensor, targets: Tensor) -> Values:
        centre = features.mean(0)
        means = class_means(features, targets) - centre
        return {"centre": centre, "weight": 2 * means, "bias": -means.square().sum(1)}

    @staticmethod
    def logits(values: Values, features: Tensor) -> Tensor:
        centred = features - values["centre"]
        return Head.logits(values, centred) - centred.square().sum(1, keepdim=True)
