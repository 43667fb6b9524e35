"""Accuracy and calibration on episodes."""

from cnaps.evaluation.comparison import evaluate
from cnaps.evaluation.tables import results_table
from cnaps.evaluation.task_list import load_tasks, save_tasks

__all__ = ["evaluate", "load_tasks", "results_table", "save_tasks"]
