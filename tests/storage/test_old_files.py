"""Files of every released format version must keep opening, with the same answers.

Each folder was written by its release. `python -m tests.storage.test_old_files FOLDER` writes the next one.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from cnaps import Backbone, Classifier, CNAPs
from cnaps.training import Recipe, train
from cnaps.uncertainty import Dropout
from cnaps.uncertainty.calibration import Calibration
from episodes.preprocessing import Preprocessing
from tests.networks.helpers import shaken

FOLDER = Path(__file__).parent / "version_1"
IMAGES = (torch.arange(9 * 3 * 16 * 16) ** 2 // 700 % 251).byte().view(9, 3, 16, 16)
SUPPORT, LABELS, QUERY = IMAGES[:6], ["wren", "crow", "jay", "crow", "jay", "crow"], IMAGES[6:]


class TwoStages(Backbone):
    map_widths = (3, 4, 4)
    tap_stages = (0,)

    def __init__(self):
        stages = [nn.Sequential(nn.Conv2d(inputs, 4, 3, 2), nn.BatchNorm2d(4), nn.ELU()) for inputs in (3, 4)]
        super().__init__(nn.Sequential(*stages), 4, Preprocessing(16))

    def find_film_layers(self):
        return [["0.1"], ["1.1"]]

    def stage(self, index, activations):
        return self.net[index](activations)

    def pool(self, activations):
        return activations.mean((2, 3))


def answers(path):
    """The log-probabilities, and from version 2 on the novelty and a classifier's unknowns."""
    if path.stem.endswith("model"):
        model = CNAPs.load(path)
        model.image_size = model.photo_size
    # The heads' answers for uneven classes have been mended since, so the models get even ones.
    even = ["wren", "crow", "jay"] * 2
    opened = model.adapt(SUPPORT, even) if path.stem.endswith("model") else Classifier.load(path)
    assert opened.classes == ["crow", "jay", "wren"] and opened.noise == Dropout(rate=0.2)
    prediction = opened.predict(QUERY)
    if path.parent == FOLDER:
        return prediction.log_probs
    stored = [prediction.unknown(0.3)] if path.stem.endswith("classifier") else []
    return torch.column_stack([prediction.log_probs, prediction.novelty, *stored])


@pytest.mark.parametrize(
    "path", sorted(FOLDER.parent.glob("version_*/*.safetensors")), ids=lambda p: p.parent.name + p.stem
)
def test_old_files_give_the_same_answers(path):
    expected = torch.tensor(json.loads((path.parent / "expected.json").read_text())[path.stem])
    torch.testing.assert_close(answers(path), expected, rtol=0, atol=1e-4)


def test_an_old_linear_head_does_not_even_out_class_sizes_twice():
    head = CNAPs.load(FOLDER / "linear_model.safetensors").head
    assert head.gain_by_share == 0 and head.bias_by_share == 0


def test_the_photo_size_of_version_2_becomes_the_image_size():
    assert CNAPs.load(FOLDER.with_name("version_2") / "gp_model.safetensors").image_size == 24


def test_an_old_classifier_gives_sets_and_can_be_saved_again(tmp_path):
    old = Classifier.load(FOLDER.with_name("version_2") / "gp_classifier.safetensors")
    old.save(tmp_path / "file")
    assert old.held_out.shots.tolist() == [3, 2, 1]
    assert Classifier.load(tmp_path / "file").predict(QUERY).sets(0.7) == old.predict(QUERY).sets(0.7)


def run(out, tasks):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = CNAPs(TwoStages(), "none", "ridge", "task")
    return train(model, tasks, out, Recipe(steps=4, checkpoint_every=2, new_domains=0), resume=True)


def test_an_old_run_resumes(tmp_path):
    task = (SUPPORT, LABELS, QUERY, LABELS[:3])
    # Its first two tasks differ from the saved run's, so starting again would give other weights.
    resumed = run(
        shutil.copytree(FOLDER / "run", tmp_path / "old"), [task[:3] + (LABELS[3:],)] * 2 + [task] * 2
    )
    unbroken = run(tmp_path / "new", [task] * 4)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=1e-3)


def write(folder):
    def model(**parts):
        built = shaken(CNAPs(TwoStages(), noise=Dropout(rate=0.2), **parts), 0.1)
        built.calibration = Calibration(log_temperature=0.3)
        return built

    torch.manual_seed(0)
    # Half precision, and the wide taps apart from the generated head, keep the files small.
    model(head="ridge", norm="task").half().save(folder / "film_model.safetensors")
    model(adaptation="none").half().save(folder / "linear_model.safetensors")
    model(norm="task").adapt(SUPPORT, LABELS).save(folder / "film_classifier.safetensors")
    frozen = model(adaptation="none", head="mahalanobis")
    frozen.adapt(SUPPORT, LABELS).save(folder / "mahalanobis_classifier.safetensors")
    gp = model(head="gp", set_encoder="labelled", generator="shared", amounts=(0, 1))
    gp.adapt(SUPPORT, LABELS).save(folder / "gp_classifier.safetensors")
    gp.photo_size = 24
    gp.save(folder / "gp_model.safetensors")
    expected = {path.stem: answers(path).tolist() for path in sorted(folder.glob("*.safetensors"))}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
