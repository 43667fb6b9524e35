"""Accuracy and calibration on episodes."""

from cnaps.evaluation.loop import evaluate

__all__ = ["evaluate"]
