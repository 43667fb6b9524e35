"""With `fast`, easy queries are answered at a smaller image size."""

import copy
import csv

import numpy as np
import pytest
import torch
from PIL import Image

from cnaps import Classifier, CNAPs, FeatureCache
from cnaps.cascade import safe_margin
from cnaps.commands.main import main
from cnaps.uncertainty import Exits
from cnaps.uncertainty.held_out import HeldOut
from tests.test_real_support_sets import accuracy, glyphs

SUPPORT, (EASY, TRUTH) = glyphs([6] * 3, 0, 2), glyphs([8] * 3, 100, 1)
QUERY = [
    *EASY,
    *map(Image.fromarray, np.random.default_rng(0).integers(256, size=(4, 9, 9, 3), dtype="uint8")),
]


@pytest.fixture(scope="module")
def passes():
    """The side of each image that went through the network."""
    return []


@pytest.fixture(scope="module")
def model(passes):
    model = CNAPs.pretrained("resnet18")
    model.backbone.net.conv1.register_forward_hook(lambda _, x, y: passes.extend([x[0].shape[2]] * len(y)))
    model.image_size, model.fast, model.precision = 128, True, "float32"
    return model


@pytest.fixture(scope="module")
def classifier(model):
    classifier = model.adapt(*SUPPORT)
    assert classifier.early_exit
    return classifier


def test_easy_queries_stop_early_and_strangers_get_the_full_networks_answer(classifier, passes):
    passes.clear()
    prediction = classifier.predict(QUERY)
    assert passes.count(64) == len(QUERY) and 4 <= passes.count(128) < len(QUERY) / 2
    full = classifier.predict_features(classifier.embed(QUERY))
    assert accuracy(classifier.predict(EASY), TRUTH) == 1 and prediction.unknown()[-4:].all()
    assert not (prediction.unknown() & ~full.unknown()).any()
    torch.testing.assert_close(prediction.probs[-4:], full.probs[-4:], atol=1e-4, rtol=0)
    assert not prediction.log_probs.allclose(full.log_probs, atol=1e-2)


def test_an_answer_depends_on_its_query_alone(classifier):
    alone = torch.cat([classifier.predict([query]).probs for query in QUERY[::3]])
    torch.testing.assert_close(alone, classifier.predict(QUERY).probs[::3], atol=1e-4, rtol=0)


def test_only_the_examples_of_an_easy_task_allow_an_exit(model):
    assert model.adapt(SUPPORT[0], [0, 1, 2] * 6).early_exit is None
    assert model.adapt(*glyphs([1] * 3, 0, 1)).early_exit is None
    assert model.adapt(*glyphs([4] * 3, 0, 1), pile=EASY).early_exit is None
    plain = CNAPs.pretrained("resnet18")
    plain.image_size = 128
    assert plain.adapt(*SUPPORT).early_exit is None


@pytest.mark.parametrize(("film_merit", "extra_passes"), [(-20, 0), (20, 1)])
def test_the_examples_get_a_second_full_pass_only_if_film_may_win(model, passes, film_merit, extra_passes):
    model, count = copy.deepcopy(model), len(SUPPORT[0])
    model.head.prior.data[1, -1] = film_merit
    passes.clear()
    classifier = model.adapt(*SUPPORT)
    distinct = count - classifier.copies  # the first pass finds the copies
    assert classifier.early_exit and passes.count(64) == distinct
    assert passes.count(128) == count + extra_passes * distinct
    model.fast = False
    expected = model.adapt(*SUPPORT).predict(QUERY).probs
    got = classifier.predict_features(classifier.embed(QUERY)).probs
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_a_backbone_chooses_the_side_of_its_exit_and_a_file_keeps_it(model, passes, tmp_path):
    model = copy.deepcopy(model)
    model.backbone.exit_scale = 0.625
    model.adapt(*SUPPORT).save(tmp_path / "file")
    assert Classifier.load(tmp_path / "file").early_exit.task.embedder.side == 80 and 80 in passes


def test_answers_that_are_sure_but_often_wrong_get_no_shortcut():
    margin = torch.arange(40.0) / 4 + 2
    logits, shots = torch.stack([margin, 0 * margin], 1), torch.tensor([20, 20])

    def least(wrong):
        columns = torch.zeros(40).long().index_fill(0, torch.tensor(wrong), 1)
        held_out = HeldOut(logits, columns, torch.arange(40), shots, torch.arange(40))
        return safe_margin(held_out, held_out)

    assert least([30]) < margin[30]
    assert least(list(range(0, 40, 3))) == pytest.approx(float(margin[39]))
    assert least([*range(10), 30]) == pytest.approx(float(margin[9]))


def test_it_is_saved_updated_cached_and_explained(monkeypatch, model, classifier, passes, tmp_path):
    classifier.save(tmp_path / "file")
    loaded, expected = Classifier.load(tmp_path / "file"), classifier.predict(QUERY)
    for each in (loaded.task.embedder, loaded.early_exit.task.embedder):
        each.half_precision = False  # as in `model`, whichever processor this is
    got = loaded.predict(QUERY)
    torch.testing.assert_close(
        (got.probs, got.novelty), (expected.probs, expected.novelty), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(loaded.explain(QUERY[:2]), loaded.explain(QUERY[:2], got.labels[:2]))

    more, labels = glyphs([0, 0, 0, 6], 0, 1)
    grown = classifier.update(more, labels)
    assert grown.early_exit and grown.predict(glyphs([0, 0, 0, 2], 100, 1)[0]).labels.tolist() == [3, 3]
    for task in (grown.task, grown.early_exit.task):
        monkeypatch.setattr(task.embedder, "cache", FeatureCache())
    first = grown.predict(QUERY).probs
    passes.clear()
    assert grown.predict(QUERY).probs.equal(first) and not passes


def test_the_command_answers_as_python_does(classifier, tmp_path, capsys):
    names = [f"examples/{label}/{n:02}.png" for n, label in enumerate(SUPPORT[1].tolist())]
    names += [f"photos/{n:02}.png" for n in range(len(QUERY))]
    for name, image in zip(names, [*SUPPORT[0], *QUERY], strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    (tmp_path / "photos" / "broken.png").write_text("no image")

    def confidences(query, *others):
        flags = "--model resnet18 --image_size 128 --fast --precision float32 --overwrite"
        places = [
            "--support",
            tmp_path / "examples",
            "--query",
            tmp_path / query,
            "--out",
            tmp_path / "a.csv",
        ]
        assert main(["predict", *flags.split(), *map(str, [*places, *others])]) == 0
        with (tmp_path / "a.csv").open() as file:
            return torch.tensor(
                [float(row["confidence"]) for row in csv.DictReader(file) if not row["error"]]
            )

    for _ in ("empty cache", "full cache"):
        torch.testing.assert_close(
            confidences("photos"), classifier.predict(QUERY).confidence, atol=1e-3, rtol=0
        )
        assert "at a smaller size" in capsys.readouterr().out
    alone = confidences("photos/00.png")
    torch.testing.assert_close(alone, classifier.predict(QUERY).confidence[:1], atol=1e-3, rtol=0)
    assert "at a smaller size" in capsys.readouterr().out


def test_exits_as_samples_mix_the_sizes_and_disagree_on_strangers(classifier, passes, tmp_path):
    passes.clear()
    mixed = classifier.predict(QUERY, samples=3, noise=Exits())
    assert set(passes) == {128, 96, 64}
    exits = classifier.task, classifier.task.at_size(96), classifier.task.at_size(64)
    each = [task.logits(QUERY).softmax(1) for task in exits]
    torch.testing.assert_close(mixed.probs, torch.stack(each).mean(0), atol=1e-4, rtol=0)
    assert mixed.mutual_information[-4:].mean() > mixed.mutual_information[:-4].mean()
    classifier.save(tmp_path / "file")
    with pytest.raises(ValueError, match="needs the support images"):
        Classifier.load(tmp_path / "file").predict(QUERY, samples=3, noise=Exits())
