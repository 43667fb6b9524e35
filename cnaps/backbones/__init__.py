"""Frozen feature extractors: their families, and how their weights are found."""

from cnaps.backbones import colour, conv4

__all__ = ["colour", "conv4"]  # so that they are known by name wherever `Backbone` is
