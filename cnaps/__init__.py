"""Few-shot image classification in one forward pass, with calibrated uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cnaps.classifier import Classifier as Classifier
    from cnaps.ensemble import Ensemble as Ensemble
    from cnaps.heads import Head as Head
    from cnaps.heads import LinearClassifierAdaptationNetwork as LinearClassifierAdaptationNetwork
    from cnaps.model import CNAPs as CNAPs
    from cnaps.networks.backbone import Backbone as Backbone
    from cnaps.networks.film import FilmAdaptationNetwork as FilmAdaptationNetwork
    from cnaps.networks.film import FilmArAdaptationNetwork as FilmArAdaptationNetwork
    from cnaps.networks.film import NullFeatureAdaptationNetwork as NullFeatureAdaptationNetwork
    from cnaps.networks.resnet import FilmResNet as FilmResNet
    from cnaps.networks.set_encoders import SetEncoder as SetEncoder
    from cnaps.prediction import Prediction as Prediction

# Names load on first use, so that the command line answers --help without importing torch.
_HOMES = {
    "Backbone": "networks.backbone",
    "CNAPs": "model",
    "Classifier": "classifier",
    "Ensemble": "ensemble",
    "FilmAdaptationNetwork": "networks.film",
    "FilmArAdaptationNetwork": "networks.film",
    "FilmResNet": "networks.resnet",
    "Head": "heads",
    "LinearClassifierAdaptationNetwork": "heads",
    "NullFeatureAdaptationNetwork": "networks.film",
    "Prediction": "prediction",
    "SetEncoder": "networks.set_encoders",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cnaps' has no attribute {name!r}")
    return getattr(import_module(f"cnaps.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
