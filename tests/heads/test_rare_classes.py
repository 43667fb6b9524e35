"""A class of few examples beside classes of many."""

import pytest
import torch
from torch.nn import functional as F

from cnaps.examples import Examples
from cnaps.heads import RidgeHead, WhitenedLinearHead
from tests.networks.helpers import close, normal


def drawn(shots, seed, burst=1):
    columns = torch.arange(len(shots)).repeat_interleave(torch.tensor(shots))
    scenes = 0.45 * normal(len(shots), 64, seed=1000)[columns] + normal(len(columns), 64, seed=seed)
    frames = scenes.repeat(burst, 1) + 0.02 * normal(burst * len(columns), 64, seed=seed + 500)
    return frames, F.one_hot(columns.repeat(burst)).double(), torch.arange(len(columns)).repeat(burst)


@torch.no_grad()
@pytest.mark.parametrize("burst", [1, 4])
def test_a_rare_class_keeps_its_recall_and_held_out_answers_agree(burst):
    queries, recalls, held_out = drawn((200, 0, 0, 1), 99)[0][:200], [], []
    for seed in range(10):
        for shots in ((3, 3, 3, 3), (3, 30, 30, 30)):
            support, targets, groups = drawn(shots, seed, burst)
            examples = Examples(support, targets, lambda g=groups: g if burst > 1 else None)
            ridge, linear = (kind(64).double().for_task(examples) for kind in (RidgeHead, WhitenedLinearHead))
            logits = ridge.logits(ridge.fit(support, targets), queries)
            close(linear.logits(linear.fit(support, targets), queries), logits)
            recalls.append((logits.argmax(1) == 0).double().mean())
        answers = ridge.held_out_logits(support, targets, examples.groups).argmax(1)
        held_out.append((answers[targets[:, 0] == 1] == 0).double().mean())
    even, rare = torch.stack(recalls).view(-1, 2).mean(0)
    assert rare > even - 0.1 and abs(torch.stack(held_out).mean() - rare) < 0.2
