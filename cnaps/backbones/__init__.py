"""Frozen feature extractors: their families, and how their weights are found."""

from cnaps.backbones import conv4 as conv4  # so that it is known by name wherever `Backbone` is
