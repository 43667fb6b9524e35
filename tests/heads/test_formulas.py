"""Each head against its formula, written out slowly."""

import pytest
import torch
from torch.nn import functional as F

from cnaps.heads import (
    Head,
    LinearClassifierAdaptationNetwork,
    MahalanobisHead,
    PrototypeHead,
    RidgeHead,
    WhitenedLinearHead,
)
from cnaps.heads.groups import at_full_size, variance_ratio
from tests.networks.helpers import close, differ, normal, shaken

ALL = [RidgeHead, MahalanobisHead, PrototypeHead, WhitenedLinearHead, LinearClassifierAdaptationNetwork]
shapes = pytest.mark.parametrize(
    ("shots", "width"), [((4, 1, 2), 12), ((4, 1, 2), 7), ((9, 1, 3), 4), ((1, 1), 5)]
)


def task(shots, width, seed=0):
    columns = torch.arange(len(shots)).repeat_interleave(torch.tensor(shots))
    columns = columns[normal(len(columns), seed=seed).argsort()]
    centres = normal(len(shots), width, seed=seed + 1)
    support = 1 + centres[columns] + normal(len(columns), width, seed=seed + 2)
    return support, F.one_hot(columns).double(), 1 + normal(5, width, seed=seed + 3)


def logits(head, support, targets, query):
    return head.logits(head.fit(support, targets), query)


def slow_ridge(support, targets, query, spread=None):
    unit = F.normalize(support)
    x = unit - unit.mean(0)
    s = x.square().sum(1).mean() if spread is None else spread
    weights = x.T @ torch.inverse(x @ x.T + s * torch.eye(len(x)).double()) @ (targets - targets.mean(0))
    return (F.normalize(query) - unit.mean(0)) @ weights


def slow_mahalanobis(support, targets, query):
    columns = []
    for weights in targets.T:
        n = weights.sum()
        mean = weights @ support / n
        own = (support - mean).T @ torch.diag(weights) @ (support - mean) / (n - 1) if n > 1 else 0
        q = n / (n + 1) * own + support.T.cov() / (n + 1) + torch.eye(support.shape[1])
        columns.append(-((query - mean) @ torch.inverse(q) * (query - mean)).sum(1))
    return torch.stack(columns, 1)


def slow_prototype(support, targets, query):
    means = torch.stack([support[column == 1].mean(0) for column in targets.T])
    return -(query[:, None] - means).square().sum(2)


@shapes
@pytest.mark.parametrize(
    ("head", "slow"),
    [
        (RidgeHead, slow_ridge),
        (WhitenedLinearHead, slow_ridge),
        (MahalanobisHead, slow_mahalanobis),
        (PrototypeHead, slow_prototype),
    ],
)
def test_values_and_gradients(head, slow, shots, width):
    # Ridge is its formula for classes of one size, and otherwise evens them out.
    support, targets, query = task(shots[:1] * len(shots) if slow is slow_ridge else shots, width)
    head = head(width).double()
    scale = head.ridge.log_scale.exp().item() if slow is slow_ridge else 1
    with torch.no_grad():
        close(logits(head, support, targets, query), scale * slow(support, targets, query))
    weights = normal(5, len(shots))
    for trained in ([query], [query, support]):
        trained[-1].requires_grad_()
        ours, theirs = logits(head, support, targets, query), scale * slow(support, targets, query)
        close(ours, theirs)
        close(torch.autograd.grad(ours, trained, weights), torch.autograd.grad(theirs, trained, weights))


def test_mahalanobis_takes_soft_labels():
    support, _, query = task((6, 6), 5)
    targets = normal(12, 3).softmax(1)
    close(logits(MahalanobisHead(5), support, targets, query), slow_mahalanobis(support, targets, query))


def test_mahalanobis_is_accurate_in_float32_with_large_features():
    support, targets, query = task((8, 1, 4), 64)
    ours = logits(MahalanobisHead(64), 30 * support.float(), targets.float(), 30 * query.float())
    close(ours.double(), slow_mahalanobis(30 * support, targets, 30 * query), rtol=1e-4)


def test_mahalanobis_values_do_not_grow_with_the_support_set():
    few, many = (MahalanobisHead(4).fit(*task((shot, shot), 4)[:2]) for shot in (10, 50))
    assert {name: value.shape for name, value in few.items()} == {k: v.shape for k, v in many.items()}


@pytest.mark.parametrize("width", [12, 7, 4])
def test_ridge_leave_one_out_equals_refitting(width):
    support, targets, _ = task((3, 2, 2), width)
    head = RidgeHead(width).double()
    unit = F.normalize(support)
    spread = (unit - unit.mean(0)).square().sum(1).mean()
    others = ~torch.eye(7, dtype=torch.bool)
    rows = [slow_ridge(support[kept], targets[kept], support[~kept], spread) for kept in others]
    remaining = targets.sum(0) - targets
    scores = torch.cat(rows) + remaining / 6
    scores = at_full_size(
        scores, targets, remaining, targets.sum(0), variance_ratio(scores, targets, remaining)
    )
    scale = head.ridge.log_scale.exp()
    shift = logits(head, support, targets, support) - scale * slow_ridge(support, targets, support)
    close(shift, shift[:1].expand(7, -1))
    close(head.held_out_logits(support, targets), scale * (scores - targets.mean(0)) + shift)


@torch.no_grad()
def test_ridge_held_out_accuracy_is_that_of_new_images_even_with_many_classes_and_two_shots():
    generator, head, labels = torch.Generator().manual_seed(0), RidgeHead(48), torch.arange(1000) % 100
    features = torch.randn(100, 48, generator=generator)[labels] + torch.randn(1000, 48, generator=generator)
    support = features[:200], F.one_hot(labels[:200]).float()
    held_out = (head.held_out_logits(*support).argmax(1) == labels[:200]).float().mean()
    new = (head.logits(head.fit(*support), features[200:]).argmax(1) == labels[200:]).float().mean()
    assert abs(held_out - new) < 0.1


def test_held_out_logits_come_from_fits_without_the_image():
    class Remembering(Head):
        def fit(self, features, targets):
            return {"features": features, "shots": targets.sum(0)}

        @staticmethod
        def logits(values, features):
            assert torch.cdist(features, values["features"]).min() > 1e-3
            return values["shots"].expand(len(features), -1)

    support, targets, _ = task((20, 1, 2), 6)
    shots = Remembering(6).held_out_logits(support, targets)
    assert shots[targets[:, 0] == 1, 0].tolist() == [18] * 20
    assert shots[targets[:, 2] == 1].tolist() == [[18, 1, 1]] * 2


def test_the_original_generator_reads_class_means():
    support, targets, query = task((4, 1, 2), 6)
    head = LinearClassifierAdaptationNetwork(6).double()
    means = torch.stack([support[column == 1].mean(0) for column in targets.T])
    expected = query @ (means + head.weight_block(means)).T + head.bias_block(means).T
    close(logits(head, support, targets, query), expected)


@pytest.mark.parametrize("head", ALL)
def test_the_order_of_images_and_of_classes_changes_nothing(head):
    support, targets, query = task((4, 2, 3), 6)
    head = shaken(head(6).double())
    turned = (support.flip(0), targets.flip(0, 1))
    close(logits(head, *turned, query), logits(head, support, targets, query).flip(1))
    close(head.held_out_logits(*turned), head.held_out_logits(support, targets).flip(0, 1))


@pytest.mark.parametrize("head", ALL)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_identical_images_give_finite_logits_and_gradients(head, value):
    _, targets, query = task((2, 2), 6)
    support = torch.full((4, 6), value, requires_grad=True)
    result = logits(head(6), support, targets.float(), query.float())
    result.logsumexp(1).sum().backward()
    assert result.isfinite().all() and support.grad.isfinite().all()


@pytest.mark.parametrize("head", ALL)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_features_give_a_loss_that_training_can_skip(head, value):
    support, targets, query = task((2, 2), 6)
    support[0, 0] = value
    assert not logits(head(6).double(), support.requires_grad_(), targets, query).isfinite().all()


@pytest.mark.parametrize("seed", range(4))
def test_transductive_refinement(seed):
    support, targets, _ = task((2, 2, 2), 5, seed)
    query = 1 + normal(30, 5, seed=seed)
    rounds = [slow_mahalanobis(support, targets, query)]
    while len(rounds) < 3 or (len(rounds) < 5 and (rounds[-1].argmax(1) != rounds[-2].argmax(1)).any()):
        soft = (rounds[-1] / 2).softmax(1)
        rounds.append(slow_mahalanobis(torch.cat([support, query]), torch.cat([targets, soft]), query))
    head = MahalanobisHead(5)
    close(head.logits(head.fit_with_pile(support, targets, query, temperature=2), query), rounds[-1])
    assert differ(rounds[0], rounds[-1])
