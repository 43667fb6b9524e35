"""Models and runs that kept their starting weights, as the release of model format 3 wrote them.

Run in that release, `python -m tests.storage.test_old_fallback FOLDER` writes the files.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cnaps import CNAPs
from cnaps.training import Recipe, train
from tests.networks.helpers import shaken
from tests.storage.test_old_files import QUERY, SUPPORT, TwoStages

FOLDER = Path(__file__).parent / "fallback"
LABELS = ["wren", "crow", "jay"] * 2
TASK = (SUPPORT, LABELS, QUERY, LABELS[:3])


def new_model(**parts):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return CNAPs(
            TwoStages(), head="ridge", set_encoder="constant", generator="shared", taps=False, **parts
        )


def run(out, tasks):
    recipe = Recipe(steps=4, checkpoint_every=2, new_domains=0, resplits=0, gate_learning_rate=0.05)
    return train(new_model(), tasks, out, recipe, resume=True)


def check(model, name="trained"):
    if name == "trained":
        model.fallback = None  # the old model took its trained weights for this task
    expected = load_file(FOLDER / "expected.safetensors")[name]
    torch.testing.assert_close(model(*TASK[:3]), expected, rtol=0, atol=1e-3)


def test_the_starting_weights_become_a_last_amount_of_zero(tmp_path):
    assert "fallback.radii" in load_file(FOLDER / "finished" / "model.safetensors")
    CNAPs.load(FOLDER / "finished").save(tmp_path / "again")
    for model in map(CNAPs.load, (FOLDER / "finished", tmp_path / "again")):
        assert model.architecture.amounts == (1, 0)
        check(model)


def test_an_old_state_dict_loads():
    model = new_model()
    model.load_state_dict(load_file(FOLDER / "state_dict.safetensors"))
    assert model.fallback
    check(model)


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_old_runs_resume(tmp_path, name):
    # Its first two tasks differ from the saved run's, so starting again would give other weights.
    tasks = [(*TASK[:3], LABELS[1:4])] * 2 + [TASK] * 2
    model = run(shutil.copytree(FOLDER / name, tmp_path / name), tasks)
    assert model.fallback
    check(model)


def test_a_last_zero_that_was_trained_stays_so():
    check(CNAPs.load(FOLDER / "last_zero.safetensors"), "last_zero")


def write(folder):
    def breaking_off():
        yield from [TASK] * 2
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        run(folder / "unfinished", breaking_off())
    trained = run(folder / "finished", [TASK] * 4)
    save_file(trained.state_dict(), folder / "state_dict.safetensors")
    torch.manual_seed(0)
    last_zero = shaken(new_model(amounts=(1, 0)), 0.5).float()
    last_zero.save(folder / "last_zero.safetensors")
    answers = {"trained": trained(*TASK[:3]), "last_zero": last_zero(*TASK[:3])}
    save_file(answers, folder / "expected.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
