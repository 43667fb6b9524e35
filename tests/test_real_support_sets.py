"""The shipped ResNet on the support sets that people really have: copies, groups, uneven and many classes."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch import nn

from cnaps import Classifier, CNAPs, Encoder, Ensemble, FeatureCache
from cnaps.training import Recipe, train
from episodes import Episodes, open_dataset

pytestmark = pytest.mark.filterwarnings("ignore:the support set is too small")


@cache
def glyph(kind, hand, jitter):
    """A scribble of class `kind`, in one person's hand."""
    points = np.random.default_rng(kind).uniform(12, 72, (6, 2))
    points += np.random.default_rng([kind, hand, 1]).normal(0, jitter, (6, 2))
    image = Image.new("RGB", (84, 84), "white")
    ImageDraw.Draw(image).line(list(map(tuple, points)), "black", 3)
    return image


def glyphs(shots, start=0, jitter=7):
    pairs = [(glyph(k, start + i, jitter), k) for k, count in enumerate(shots) for i in range(count)]
    return [image for image, _ in pairs], torch.tensor([label for _, label in pairs])


def covered(prediction, truth):
    return np.mean([label in each for label, each in zip(truth.tolist(), prediction.sets(0.9), strict=True)])


def accuracy(prediction, truth):
    return float((prediction.labels == truth).double().mean())


@pytest.fixture(scope="module")
def model():
    model = CNAPs.pretrained("resnet18")
    model.cache = FeatureCache()
    return model


NEAR_COPIES = {
    "the same": lambda image, n: image.copy(),
    "shifted": lambda image, n: Image.fromarray(np.roll(np.asarray(image), n, n % 2)),
    "cropped": lambda image, n: image.crop((n, 2, 80 + n, 82)),
    "mirrored": lambda image, n: ImageOps.mirror(image).rotate(n, fillcolor="white"),
    "darker": lambda image, n: ImageEnhance.Brightness(image).enhance(1 - n / 20),
}


@pytest.mark.parametrize("kind", NEAR_COPIES)
def test_bursts_are_held_out_together_and_leave_the_sets_and_unknowns_right(model, kind):
    (images, labels), (queries, truth) = glyphs([8] * 4), glyphs([20] * 4, 100)
    bursts = images + [NEAR_COPIES[kind](image, n) for n in (1, 2) for image in images]
    classifier = model.adapt(bursts, labels.repeat(3))
    prediction = classifier.predict(queries)
    assert classifier.copies == (64 if kind == "the same" else 0)
    assert all(7 <= size <= 8 for size in classifier.held_out.shots)
    assert covered(prediction, truth) >= 0.8 and prediction.unknown(0.05).double().mean() < 0.2


def test_exact_copies_change_nothing_whether_they_come_at_once_or_in_an_update(model):
    (images, labels), (queries, _) = glyphs([4] * 3), glyphs([3] * 3, 100)
    once = model.adapt(images, labels)
    for twice in (
        model.adapt(images * 2, labels.repeat(2)),
        once.update(images, labels),
        once.update(images, labels, full_adaptation=True),
    ):
        torch.testing.assert_close(twice.predict(queries).probs, once.predict(queries).probs)
        assert twice.copies == 12 and twice.held_out.positions.tolist() == list(range(12))


@pytest.mark.parametrize("jitter", [1, 2, 3, 7])
def test_distinct_images_of_a_tight_class_stay_and_no_set_is_empty(model, jitter):
    classifier = model.adapt(*glyphs([10] * 3, 0, jitter))
    prediction = classifier.predict(glyphs([20] * 3, 100, jitter)[0])
    assert not classifier.copies and len(classifier.held_out.positions) == 30
    assert [each[0] for each in prediction.sets(0.9)] == prediction.labels.tolist()


@pytest.mark.parametrize("head", ["evidence", "gp", "sngp", "ridge", "linear", "prototype"])
def test_a_group_is_held_out_as_a_whole(model, head):
    """Each scribble is a group, and its label is arbitrary. Only a leak could predict it."""
    images, groups = glyphs([3] * 16, 0, 3)
    frozen = CNAPs(model.backbone, "none", head)
    frozen.cache = model.cache
    leaking, grouped = (frozen.adapt(images, groups % 4, groups=each).held_out for each in (None, groups))
    assert grouped.accuracy < min(0.5, leaking.accuracy - 0.2)


def test_groups_come_from_a_label_file_and_a_class_with_one_group_has_one_shot(model, tmp_path):
    images, labels = glyphs([4, 4, 4])
    groups = ["a"] * 4 + ["b", "b", "c", "c"] + ["d", "e", "f", "g"]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    rows = (
        f"{n}.png,c{label},{group}\n" for n, (label, group) in enumerate(zip(labels, groups, strict=True))
    )
    (tmp_path / "labels.csv").write_text("path,label,group\n" + "".join(rows))
    for classifier in (
        model.adapt(tmp_path / "labels.csv"),
        Ensemble([model, model]).adapt(images, labels, groups=iter(groups)),
        model.adapt(images[:9], labels[:9], groups=groups[:9]).update(images[9:], labels[9:]),
        model.adapt(images, labels, groups=np.array([0] * 4 + [1, 1, 2, 2] + [np.nan] * 4)),
    ):
        assert classifier.held_out.shots.tolist() == [1, 2, 4]
        assert classifier.held_out.positions.tolist() == list(range(4, 12))
    alone = model.adapt(images, labels, groups=["one patient"] * 12)
    assert alone.held_out.accuracy is None and alone.held_out.novelty.isfinite().all()


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, 2], "4 support images but 2 groups"), ("abcd", "a list"), ([[1]] * 4, "one value")],
)
def test_bad_groups_are_refused(model, groups, message):
    with pytest.raises(ValueError, match=message):
        model.adapt(*glyphs([2, 2]), groups=groups)


@pytest.mark.parametrize("rare", [(2,), (1,), (2, 2, 1)])
def test_more_examples_of_a_class_help_it_and_leave_the_rare_ones_in_the_sets(model, rare):
    queries, truth = glyphs([20] * (len(rare) + 1), 100, 5)
    few, many = (model.adapt(*glyphs([count, *rare], 0, 5)).predict(queries) for count in (2, 50))
    assert (many.labels[:20] == 0).sum() >= (few.labels[:20] == 0).sum()
    assert (many.labels == truth)[20:].double().mean() >= 0.5
    assert many.members(0.9)[range(20, len(truth)), truth[20:]].double().mean() >= 0.8


def test_with_many_classes_and_two_shots_the_confidence_and_the_held_out_accuracy_are_near_the_truth(model):
    queries, truth = glyphs([2] * 120, 100, 3)
    classifier = model.adapt(*glyphs([2] * 120, 0, 3))
    prediction = classifier.predict(queries)
    assert prediction.confidence.mean() == pytest.approx(accuracy(prediction, truth), abs=0.06)
    assert classifier.held_out.accuracy == pytest.approx(accuracy(prediction, truth), abs=0.1)


def test_with_many_classes_and_one_shot_the_confidence_does_not_collapse(model):
    """The regression alone, fitted on up to 14 classes, would give a small fraction of the accuracy."""
    queries, truth = glyphs([2] * 120, 100, 5)
    prediction = model.adapt(*glyphs([1] * 120, 0, 5)).predict(queries)
    assert 0.6 < prediction.confidence.mean() / accuracy(prediction, truth) < 1.2


def test_a_wrong_label_is_suspect_and_right_ones_on_a_hard_task_are_not(model):
    images, labels = glyphs([5] * 3, 0, 2)
    labels[3] = 2
    assert model.adapt(images[:1] + images, [0, *labels.tolist()]).held_out.suspects() == [4]
    hard = model.adapt(*glyphs([5] * 10, 0, 11)).held_out
    assert hard.accuracy < 0.8 and len(hard.suspects()) <= 1


def test_groups_and_thresholds_survive_saving(model, tmp_path):
    (images, labels), (queries, _) = glyphs([1, 12, 12]), glyphs([3] * 3, 100)
    classifier = model.adapt(images, labels, groups=[n // 2 for n in range(1, 26)])
    classifier.save(tmp_path / "file")
    first, second = (each.predict(queries) for each in (classifier, Classifier.load(tmp_path / "file")))
    assert first.sets(0.9) == second.sets(0.9) and first.unknown(0.3).equal(second.unknown(0.3))


class Normalising(Encoder):
    def __init__(self, backbone):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(backbone.width, 64), nn.BatchNorm1d(64), nn.Dropout(0.5))

    def summarise(self, support):
        return self.net(support.features).mean(0)


def test_adapt_runs_a_users_parts_in_eval_mode(tiny_resnet):
    model = CNAPs(tiny_resnet, set_encoder="Normalising", image_size=32)
    first, second = (model.adapt(*glyphs([2] * 3)).task.z for _ in range(2))
    assert first.equal(second) and not model.set_encoder.net[1].num_batches_tracked
    assert model.set_encoder.training


def test_the_state_dict_is_the_whole_model(tiny_resnet, tmp_path):
    tasks = Episodes(open_dataset(glyphs([8] * 4)), way=3, shot=2, query=3, length=2, image_size=32)
    recipe = Recipe(
        steps=4, calibration="global", callbacks=("swag",), arguments={"callbacks.swag": {"every": 1}}
    )
    trained = train(CNAPs(tiny_resnet, image_size=32), list(tasks) * 2, tmp_path, recipe, valid=tasks)
    fresh = nn.Sequential(CNAPs(tiny_resnet, seed=1))
    fresh.load_state_dict(nn.Sequential(trained).state_dict())
    assert trained.calibration.log_temperature and trained.swag is not None
    for samples in (1, 2):
        given = (*glyphs([3] * 3), glyphs([2] * 3, 100)[0], samples, 0)
        torch.testing.assert_close(fresh[0](*given), trained(*given))
