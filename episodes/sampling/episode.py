"""An episode, and the plan that it is loaded from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data._utils.collate import default_collate_fn_map

Images = torch.Tensor | list[Image.Image]


@dataclass(eq=False)  # Lightning refuses to cast the tensors of a frozen one
class Episode:
    """One few-shot task.

    Attributes:
        support: A uint8 tensor `[N, 3, S, S]`, or N PIL images if no image size was given.
        support_labels: An int64 tensor `[N]` with values from 0 to way - 1.
        query: M images, in the same form as `support`.
        query_labels: An int64 tensor `[M]`.
        classes: The name of each label's class.
        dataset: The name of the dataset.

    Examples:
        >>> from episodes import Episodes, open_dataset
        >>> task = Episodes(open_dataset("examples"), way=2, shot=1, query=2)[0]
        >>> len(task.support), len(task.query), len(task.classes)
        (2, 4, 2)
    """

    support: Images
    support_labels: torch.Tensor
    query: Images
    query_labels: torch.Tensor
    classes: tuple[str, ...]
    dataset: str

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A copy with its tensors on `device`. PIL images stay as they are."""
        return self._with_tensors(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy with its tensors in pinned memory, as `DataLoader(pin_memory=True)` asks for."""
        return self._with_tensors(lambda tensor: tensor.pin_memory())

    def _with_tensors(self, change: Callable[[torch.Tensor], Any]) -> Self:
        return replace(self, **{k: change(v) for k, v in vars(self).items() if isinstance(v, torch.Tensor)})


# Episodes differ in size, so a DataLoader's batch of them is a list.
default_collate_fn_map[Episode] = lambda batch, **_: list(batch)


@dataclass(frozen=True, eq=False)
class Plan:
    """Which images an episode holds. All arrays are int64.

    Attributes:
        dataset: An index into `Episodes.datasets`.
        class_ids: `[way]`, the dataset's class id for each label.
        support_ids: `[N]`, indices into the dataset.
        support_labels: `[N]`.
        query_ids: `[M]`.
        query_labels: `[M]`.
        index: The episode's number, which seeds its augmentation.

    Examples:
        >>> from episodes import Episodes, open_dataset
        >>> plan = Episodes(open_dataset("examples"), way=2, shot=1, query=2).plan(7)
        >>> plan.index, plan.query_ids.shape
        (7, (4,))
    """

    dataset: int
    class_ids: np.ndarray
    support_ids: np.ndarray
    support_labels: np.ndarray
    query_ids: np.ndarray
    query_labels: np.ndarray
    index: int = 0
