"""Finding the images that show one scene, such as the frames of a burst, or a part before and after damage.

Such an image would answer for its twin in every held-out figure, so they are held out together. Nothing is
discarded: a wrong find only makes those figures more cautious.
"""

from itertools import zip_longest

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from cnaps.adaptation.alignment import coarse_mismatch, fine_mismatch

# These are mismatches, chosen on made-up bursts of the training and validation domains.
_SAME_SCENE, _SIMILAR = -3.9, -1.0
# A looser match counts too, if it is this far below what is usual in the class.
_STANDS_OUT = 2.0
_STRICTER = 0.4
_CANDIDATES = 2
_LONGEST_BURST = 15
# All pairs of a batch are compared, so its size bounds the time and memory for each image.
_BATCH = 1000


def find_scenes(grey: Tensor, columns: Tensor) -> Tensor:
    """A scene number [N] for each of the thumbnails [N, 48, 48], whose classes are `columns` [N]."""
    # A batch takes a run of neighbouring examples from each class in turn.
    runs = [(columns == column).nonzero()[:, 0].split(_BATCH // 2) for column in columns.unique()]
    batches: list[list[int]] = [[]]
    for run in (run.tolist() for turn in zip_longest(*runs) for run in turn if run is not None):
        batches += [[]] * (len(batches[-1]) + len(run) > _BATCH)
        batches[-1] += run
    scenes = torch.zeros_like(columns)
    for batch in batches:
        scenes[batch] = scenes.max() + 1 + _scenes(grey[batch], columns[batch])
    return scenes


def _scenes(grey: Tensor, columns: Tensor, limit: float = _SAME_SCENE) -> Tensor:
    one_way, windows = coarse_mismatch(grey)
    coarse = one_way.minimum(one_way.T)
    links = _standing_out(coarse, columns)
    scenes, growing = _components(links), torch.arange(len(grey))
    # Only each image's best matches outside its scene are aligned finely, until no scene grows.
    while len(growing):
        outside = one_way[growing].masked_fill(scenes[growing, None] == scenes, 0)
        best, second = outside.topk(min(_CANDIDATES, len(grey)), largest=False)
        first, second = growing[:, None].expand_as(second)[best < _SIMILAR], second[best < _SIMILAR]
        if not len(first):
            break
        matches = fine_mismatch(grey, first, second, windows[first, second]) < limit
        links[first[matches], second[matches]] = True
        scenes = _components(links)
        growing = torch.isin(scenes, scenes[first[matches]]).nonzero()[:, 0]
    sizes = columns.bincount()
    for scene in (scenes.bincount() > 1).nonzero():
        members = (scenes == scene).nonzero()[:, 0]
        counts = columns[members].bincount(minlength=len(sizes))
        if len(members) <= _LONGEST_BURST and (2 * counts <= sizes).all():
            continue
        if counts.count_nonzero() > 1:
            # A look that several classes share, as under a fixed camera, gives no label away.
            finer = _components(_standing_out(coarse[members][:, members], columns[members]))
        else:
            first, second = members[:-1], members[1:]
            steps = fine_mismatch(grey, first, second, windows[first, second])
            if limit < _SAME_SCENE or steps.median() < _SAME_SCENE:
                continue
            # Most frames of a burst match the next. This is a tight class, such as neat handwriting.
            finer = _scenes(grey[members], columns[members], _SAME_SCENE - _STRICTER)
        scenes[members] = scenes.max() + 1 + finer
    return scenes


def _components(links: Tensor) -> Tensor:
    """A number [N] for each example, shared by all that the links, bool [N, N], connect."""
    return torch.from_numpy(connected_components(coo_array(links.numpy()), directed=False)[1]).long()


def _standing_out(mismatch: Tensor, columns: Tensor) -> Tensor:
    """The pairs [n, n] that match far better than either image usually matches its classmates."""
    classmates = (columns[:, None] == columns).fill_diagonal_(False)
    # The upper median, since half of an image's classmates may be its own burst.
    limits = -(-mismatch).masked_fill(~classmates, torch.nan).nanmedian(1).values - _STANDS_OUT
    return mismatch < limits.minimum(limits[:, None])
