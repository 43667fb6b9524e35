import pytest
import torch
from torch.nn import functional as F

from cnaps.heads.novelty import class_directions, cosine_novelty, held_out_cosine_novelty
from cnaps.uncertainty.held_out import HeldOut


def unknown_threshold(novelty, rate):
    return HeldOut(*[torch.empty(0)] * 5, novelty).unknown_threshold(rate)


@pytest.mark.parametrize("groups", [range(9), [0, 0, 1, 2, 2, 3, 4, 5, 5]])
def test_held_out_novelty_is_that_of_a_support_set_without_the_group(groups):
    groups = torch.tensor(groups)
    features = torch.randn(9, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 10)[:, None]
    targets = F.one_hot(torch.tensor([0, 0, 0, 0, 1, 1, 2, 3, 3])).float()
    expected = []
    for image in range(9):
        others = groups != groups[image]
        remaining = targets[others][:, targets[others].sum(0) > 0]
        expected.append(cosine_novelty(class_directions(features[others], remaining), features[image, None]))
    torch.testing.assert_close(held_out_cosine_novelty(features, targets, groups), torch.cat(expected))


@pytest.mark.parametrize("size, rate", [(50, 0.05), (50, 0.2), (10, 0.05), (30, 0.01)])
def test_the_threshold_is_exceeded_at_about_the_rate(size, rate):
    draws = torch.randn(500, size, generator=torch.Generator().manual_seed(0))
    thresholds = torch.tensor([unknown_threshold(values, rate) for values in draws])
    assert 0.8 * rate < torch.special.ndtr(-thresholds).mean() < 1.6 * rate


@pytest.mark.parametrize("rate", [0, 1, 5, float("nan")])
def test_a_rate_that_is_no_share(rate):
    with pytest.raises(ValueError, match="between 0 and 1"):
        unknown_threshold(torch.ones(3), rate)
