"""One classifier samples and predicts in any threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cnaps import CNAPs, FeatureCache
from cnaps.uncertainty import DropConnect, StochasticDepth

IMAGES = torch.randint(256, (10, 3, 24, 24), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
CALLS = [
    {},
    {"samples": 2},
    {"samples": 2, "seed": 1, "noise": DropConnect()},
    {"samples": 2, "readapt": True, "noise": StochasticDepth(rate=0.5)},
    {"transductive": True},
]


@pytest.mark.parametrize("interrupted", CALLS[1:4], ids=str)
def test_another_thread_gets_its_own_answers_in_the_middle_of_a_call(tiny_resnet, interrupted):
    model = CNAPs(tiny_resnet, "none", "ridge", image_size=24)
    model.cache = FeatureCache()
    old = model.adapt(IMAGES[:6], [0, 0, 1, 1, 2, 2])
    new, busy, seen = old.update(IMAGES[6:7], [0]), [], []

    def answers():
        return [each.predict(IMAGES[7:], **call).log_probs for each in (old, new) for call in CALLS]

    def interrupt(_, inputs):
        """Once, when the head first runs on the queries."""
        if len(inputs[0]) == 3 and not busy:
            busy.append(True)
            with ThreadPoolExecutor(1) as other:
                seen.extend(other.submit(answers).result())

    expected = answers()
    assert not any(torch.allclose(expected[0], each) for each in expected[1:4])
    old.task.layer.register_forward_pre_hook(interrupt)
    own = old.predict(IMAGES[7:], **interrupted).log_probs
    torch.testing.assert_close(own, expected[CALLS.index(interrupted)])
    torch.testing.assert_close(seen, expected)
