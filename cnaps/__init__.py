"""Few-shot image classification in one forward pass, with calibrated uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cnaps.adaptation.heat_maps import overlay as overlay
    from cnaps.backbones.base import Backbone as Backbone
    from cnaps.backbones.resnet import FilmResNet as FilmResNet
    from cnaps.classifier import Classifier as Classifier
    from cnaps.ensemble import Ensemble as Ensemble
    from cnaps.features.cache import FeatureCache as FeatureCache
    from cnaps.heads import Head as Head
    from cnaps.heads import LinearClassifierAdaptationNetwork as LinearClassifierAdaptationNetwork
    from cnaps.model import CNAPs as CNAPs
    from cnaps.networks import Encoder as Encoder
    from cnaps.networks import FilmGenerator as FilmGenerator
    from cnaps.networks import NullFeatureAdaptationNetwork as NullFeatureAdaptationNetwork
    from cnaps.networks import SupportSet as SupportSet
    from cnaps.networks.autoregressive_film import FilmArAdaptationNetwork as FilmArAdaptationNetwork
    from cnaps.networks.film import FilmAdaptationNetwork as FilmAdaptationNetwork
    from cnaps.networks.set_encoder import SetEncoder as SetEncoder
    from cnaps.prediction import Prediction as Prediction
    from cnaps.task import Task as Task
    from episodes.preprocessing import Preprocessing as Preprocessing

# Names load on first use, so that the command line answers --help without importing torch.
_HOMES = {
    "Backbone": "backbones.base",
    "CNAPs": "model",
    "Classifier": "classifier",
    "Encoder": "networks",
    "Ensemble": "ensemble",
    "FeatureCache": "features.cache",
    "FilmAdaptationNetwork": "networks",
    "FilmArAdaptationNetwork": "networks",
    "FilmGenerator": "networks",
    "FilmResNet": "backbones.resnet",
    "Head": "heads",
    "LinearClassifierAdaptationNetwork": "heads",
    "NullFeatureAdaptationNetwork": "networks",
    "Prediction": "prediction",
    "Preprocessing": "features.pixels",
    "SetEncoder": "networks",
    "SupportSet": "networks",
    "Task": "task",
    "overlay": "adaptation.heat_maps",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cnaps' has no attribute {name!r}")
    return getattr(import_module(f"cnaps.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
