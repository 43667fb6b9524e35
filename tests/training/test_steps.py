import numpy as np
import pytest
import torch

from cnaps.training import Recipe
from cnaps.training.domains import new_domain
from cnaps.training.recipe_parts import Adam, OneCycle
from cnaps.training.resplit import resplit
from cnaps.training.updater import Updater


def test_accumulated_steps_equal_plain_adam_on_the_summed_loss():
    ours, plain = (torch.nn.Linear(3, 1).double() for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    optimiser = Updater(
        {name: (each, 0.2) for name, each in ours.named_parameters()},
        Adam(),
        Recipe(tasks_per_step=2, clip=0.5),
    )
    adam = torch.optim.Adam(plain.parameters(), lr=0.1)
    for inputs in torch.randn(5, 2, 3, dtype=torch.float64):
        for task in inputs:
            optimiser.add(ours(task).square().sum())
        optimiser.step(0.5)
        adam.zero_grad()
        plain(inputs).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_one_cycle_rises_for_a_tenth_and_then_falls():
    factors = np.array([OneCycle()(i, 100) for i in range(100)])
    assert factors.argmax() == 10 and 0 < factors[-1] < 1e-3 and factors.max() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_a_resplit_shares_out_every_image_and_keeps_every_class(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 7, 5)
    columns = torch.from_numpy(rng.permutation(np.repeat(np.arange(5), sizes)))
    support, query = resplit(columns, rng)
    assert sorted(torch.cat([support, query]).tolist()) == list(range(len(columns)))
    assert set(columns[support].tolist()) == set(range(5))
    assert set(columns[query].tolist()) == set(np.flatnonzero(sizes > 1).tolist())


def test_a_new_domain_is_seeded_and_keeps_the_form_of_the_images(tasks):
    images = tasks()[0].support
    looks = [new_domain(images, np.random.default_rng(seed)) for seed in range(12)]
    assert all(look.shape == images.shape and look.dtype == torch.uint8 for look in looks)
    assert len({look.numpy().tobytes() for look in looks}) > 8
    assert torch.equal(looks[3], new_domain(images, np.random.default_rng(3)))


@pytest.mark.parametrize(
    "bad",
    [
        {"steps": -1},
        {"learning_rate": float("nan")},
        {"memory": "less"},
        {"new_domains": 2},
        {"learning_rate": 1e300},
        {"seed": 2**64},
    ],
)
def test_a_bad_recipe_is_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Recipe(**bad)
