"""Telling that a run has gone wrong, so that it never passes for a trained model."""

import logging
from statistics import fmean

from torch import Tensor
from torch.nn import functional as F

from cnaps.compute import ranks
from cnaps.model import CNAPs
from cnaps.training.stream import seeded
from cnaps.training.updater import Updater
from cnaps.training.validation import answered
from episodes import Episode

logger = logging.getLogger("cnaps")

_MAX_FAILED_STEPS = 20
# Both are far above what a sound run reaches. Past the first, squares soon overflow or norms flatten all.
_MAX_WEIGHT = 1e4
_MAX_NLL = 1e4
_SUSPECT_WEIGHT = 20


class Diverged(ValueError):
    def __init__(self, step: int, sign: str) -> None:
        super().__init__(f"training diverged at step {step}: {sign}. Start again with lower learning rates")


class DivergenceCheck:
    """Raises `Diverged`, in every process alike.

    Attributes:
        finite_task: This process's last task whose loss was finite.
    """

    def __init__(self, model: CNAPs, updater: Updater, steps: int) -> None:
        self._model, self._updater = model, updater
        self._failed, self._most_failed = 0, min(_MAX_FAILED_STEPS, steps)
        self._largest = max(_MAX_WEIGHT, 10 * updater.largest_weight())
        self._losses: list[float] = []
        self.finite_task: Episode | None = None

    def after_step(self, step: int, loss: float | None) -> None:
        self._failed = self._failed + 1 if loss is None else 0
        self._losses += [] if loss is None else [loss]
        if self._failed == self._most_failed:
            raise Diverged(step, f"the loss was not finite in {self._failed} steps in a row")
        if not (largest := self._updater.largest_weight()) <= self._largest:
            raise Diverged(step, f"a weight has become {largest:.3g}")

    def at_end(self, step: int) -> None:
        """The last update has met no task yet, and the steps before it may all have been skipped."""
        signs, task = [], self.finite_task
        if task is not None:
            assert isinstance(task.support, Tensor)
            device = next(self._model.parameters()).device
            with seeded(device, 0, step, "watch"):
                logits, true = answered(self._model.eval().at_size(task.support.shape[-1]), task)
            is_flat = len(logits) > 1 and float(logits.softmax(1).std(0).max()) < 1e-6
            if not (nll := float(F.cross_entropy(logits, true))) <= _MAX_NLL:
                signs.append(f"the model's cross-entropy has become {nll:.3g}")
            elif is_flat and self._updater.largest_weight() > _SUSPECT_WEIGHT:
                signs.append("the weights have grown, and the model gives every image the same answer")
        for sign in ranks.gathered(signs):
            raise Diverged(step, sign)
        if (quarter := len(self._losses) // 4) > 1:
            first, last = fmean(self._losses[:quarter]), fmean(self._losses[-quarter:])
            if last > 3 * abs(first) + 1:
                logger.warning("the loss rose from %.3g to %.3g: try lower learning rates", first, last)
