"""Finding the images that show one scene, such as the frames of a burst, or a part before and after damage.

Such an image would answer for its twin in every held-out figure, so they are held out together. A wrong find
only makes those figures more cautious. Two images are compared once one is shifted, zoomed, turned or
mirrored. Their mismatch is log(1 − correlation) of grey thumbnails, so it ignores brightness and contrast.
"""

from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn import functional as F

SIDE = 48
_COARSE_SIDE = 16
# The central window of one image is compared with windows of these sizes and offsets in the other.
_ZOOMS = (0.85, 0.78, 0.7)
_SHIFTS = (0.0, -0.06, 0.06, -0.12, 0.12, -0.18, 0.18)
_STEPS, _TILE = 4, 8
# A match of only a part, as when an animal has moved, must be this much closer.
_PARTIAL = 0.5
_IMAGES_AT_ONCE, _PAIRS_AT_ONCE = 16, 64


def thumbnails(images: Tensor) -> Tensor:
    """Grey [n, 48, 48] on the CPU, from images [n, 3, H, W]."""
    grey = images.float().mean(1, keepdim=True)
    grey = grey if grey.is_cuda else grey.cpu()  # MPS has no antialiased resize
    return F.interpolate(grey, (SIDE, SIDE), mode="bilinear", antialias=True)[:, 0].cpu()


def coarse_mismatch(grey: Tensor) -> tuple[Tensor, Tensor]:
    """For all pairs [n, n] of thumbnails: the least mismatch of any window of the first, and which it was."""
    centres = (torch.arange(SIDE) + 0.5) * 2 / SIDE - 1
    positions = torch.tensor(_ZOOMS)[:, None, None] * centres + torch.tensor(_SHIFTS)[:, None]
    weights = 1 - (positions.clamp(centres[0], centres[-1])[..., None] - centres).abs() * SIDE / 2
    resample = weights.clamp(min=0).unflatten(2, (_COARSE_SIDE, -1)).mean(3)
    targets, best = _standardised(resample[0, 0] @ grey @ resample[0, 0].T), []
    for part in grey.split(_IMAGES_AT_ONCE):
        rows = torch.einsum("zrih,nmhw->nmzriw", resample, torch.stack([part, part.flip(2)], 1))
        windows = _standardised(torch.einsum("nmzriw,zcjw->nmzrcij", rows, resample)).flatten(1, 4)
        best.append((windows @ targets.T).max(1))
    correlations, windows = map(torch.cat, zip(*best, strict=True))
    return _mismatch(correlations), windows


def fine_mismatch(grey: Tensor, first: Tensor, second: Tensor, windows: Tensor) -> Tensor:
    """[P] for pairs of positions, once an affine map is fitted from their windows [P] (Lucas and Kanade)."""
    parts = zip(*(each.split(_PAIRS_AT_ONCE) for each in (first, second, windows)), strict=True)
    return torch.cat([_registered(grey[one], grey[other], start) for one, other, start in parts])


def _registered(moving: Tensor, fixed: Tensor, windows: Tensor) -> Tensor:
    mirrored, zoom, row, column = torch.unravel_index(windows, (2, len(_ZOOMS), len(_SHIFTS), len(_SHIFTS)))
    moving = torch.where(mirrored.bool()[:, None, None], moving.flip(2), moving)
    maps = torch.tensor(_ZOOMS)[zoom, None, None] * torch.eye(2, 3)
    maps[:, :, 2] = torch.tensor(_SHIFTS)[torch.stack([column, row], 1)]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, SIDE, SIDE], align_corners=False)
    points = F.pad(grid.view(-1, 2), (0, 1), value=1.0)

    def warped(images: Tensor, maps: Tensor) -> Tensor:
        at = (points @ maps.mT).view(-1, SIDE, SIDE, 2)
        return _standardised(F.grid_sample(images[:, None], at, "bilinear", "border", False)[:, 0])

    target = warped(fixed, _ZOOMS[0] * torch.eye(2, 3).expand_as(maps))
    for _ in range(_STEPS):
        window = warped(moving, maps)
        mean = (window + target).view(-1, SIDE, SIDE) / 2
        slopes = torch.stack(torch.gradient(mean, spacing=2 * _ZOOMS[0] / SIDE, dim=(2, 1)), 1).flatten(2)
        jacobian = (slopes[:, :, None] * points.T).flatten(1, 2)
        # What has moved by itself must not pull the map along.
        errors = F.avg_pool2d((target - window).square().view(-1, 1, SIDE, SIDE), 5, 1, 2).flatten(2)
        weighted = jacobian / (1 + errors / (4 * errors.mean(2, keepdim=True) + 1e-12)) ** 2
        normal = weighted @ jacobian.mT + 1e-3 * torch.eye(6)
        maps = maps + torch.linalg.solve(normal, weighted @ (target - window)[..., None]).view(-1, 2, 3)
    window = warped(moving, maps)
    return _mismatch((window * target).sum(1)).minimum(_of_best_tiles(window, target) + _PARTIAL)


def _of_best_tiles(first: Tensor, second: Tensor) -> Tensor:
    """The mismatch [P] that the best 40% of the detail reaches, in aligned windows [P, 48·48]."""
    tiles = (F.unfold(each.view(-1, 1, SIDE, SIDE), _TILE, stride=_TILE) for each in (first, second))
    first, second = (each - each.mean(1, keepdim=True) for each in tiles)
    lengths = first.norm(dim=1) * second.norm(dim=1) + 1e-9
    mismatch, order = _mismatch((first * second).sum(1) / lengths).sort(1)
    detail = lengths.sqrt().gather(1, order).cumsum(1)
    return mismatch.gather(1, (detail < 0.4 * detail[:, -1:]).sum(1, keepdim=True))[:, 0]


def _mismatch(correlations: Tensor) -> Tensor:
    return (1 - correlations).clamp(min=1e-4).log()


def _standardised(windows: Tensor) -> Tensor:
    values = windows.flatten(-2)
    # The floor keeps the rounding noise of a blank image from counting as a pattern.
    return F.normalize(values - values.mean(-1, keepdim=True), dim=-1, eps=1e-3)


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
    return components(links.nonzero(), len(links))


def components(pairs: Tensor, count: int) -> Tensor:
    """The same from pairs [P, 2] of positions."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and a saved classifier never needs it

    links = coo_array((torch.ones(len(pairs)).numpy(), tuple(pairs.T.numpy())), shape=(count, count))
    return torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).long()


def _standing_out(mismatch: Tensor, columns: Tensor) -> Tensor:
    """The pairs [n, n] that match far better than either image usually matches its classmates."""
    classmates = (columns[:, None] == columns).fill_diagonal_(False)
    # The upper median, since half of an image's classmates may be its own burst.
    limits = -(-mismatch).masked_fill(~classmates, torch.nan).nanmedian(1).values - _STANDS_OUT
    return mismatch < limits.minimum(limits[:, None])
