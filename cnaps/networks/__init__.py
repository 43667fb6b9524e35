"""The paper's networks: set encoders give `z_G`, and generators turn it into FiLM. Importing names them."""

from cnaps.networks.autoregressive_film import FilmArAdaptationNetwork
from cnaps.networks.backbone_encoder import BackboneSetEncoder
from cnaps.networks.compact_film import CompactFilmNetwork, SharedFilm
from cnaps.networks.encoder import ConstantSetEncoder, Encoder, SupportSet
from cnaps.networks.film import FilmAdaptationNetwork
from cnaps.networks.generator import FilmGenerator, NullFeatureAdaptationNetwork
from cnaps.networks.labelled_encoder import LabelledSetEncoder
from cnaps.networks.set_encoder import SetEncoder
from cnaps.networks.variational_encoder import VariationalEncoder

__all__ = [
    "BackboneSetEncoder",
    "CompactFilmNetwork",
    "ConstantSetEncoder",
    "Encoder",
    "FilmAdaptationNetwork",
    "FilmArAdaptationNetwork",
    "FilmGenerator",
    "LabelledSetEncoder",
    "NullFeatureAdaptationNetwork",
    "SetEncoder",
    "SharedFilm",
    "SupportSet",
    "VariationalEncoder",
]
