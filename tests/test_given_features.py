"""A classifier from another model's features."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_iris, load_wine, make_moons

from cnaps import Classifier, CNAPs
from cnaps.sklearn import FewShotClassifier


def blobs(shot, seed, width=64, way=4, apart=0.35):
    """Gaussian classes, whose centres don't depend on the seed."""
    labels = np.arange(way).repeat(shot)
    centres = np.random.default_rng(1000).normal(0, apart, (way, width))
    return centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), width)), labels


@pytest.mark.parametrize(("width", "apart"), [(3, 1.5), (64, 0.3)])
def test_confidence_sets_and_unknown_keep_their_rates(width, apart):
    query, truth = blobs(100, 99, width, apart=apart)
    rates = []
    for seed in range(8):
        classifier = Classifier.from_features(*blobs(15, seed, width, apart=apart))
        answer = classifier.predict(query)
        covered = [label in labels for label, labels in zip(truth, answer.sets(0.9), strict=True)]
        values = answer.labels == truth, answer.confidence, covered, answer.unknown(0.1)
        rates.append([np.mean(np.asarray(each)) for each in values])
        assert classifier.predict(query + 10).unknown().float().mean() > 0.95
    accuracy, confidence, coverage, unknown = np.mean(rates, 0)
    assert 0.5 < accuracy < 0.97 and abs(confidence - accuracy) < 0.06
    assert coverage > 0.88 and 0.04 < unknown < 0.16


@pytest.mark.parametrize("width", [1, 5, 64])
@pytest.mark.parametrize("shot", [1, 6])
def test_scale_and_offset_change_nothing(width, shot):
    (support, labels), query = blobs(shot, 0, width), blobs(5, 1, width)[0]
    plain = Classifier.from_features(support, labels, pile=query)
    for scale, offset in ((1e-9, 0), (1e6, 0), (1, 1e5 * np.arange(1, width + 1))):
        moved = Classifier.from_features(scale * support + offset, labels, pile=scale * query + offset)
        first, second = plain.predict(query), moved.predict(scale * query + offset)
        torch.testing.assert_close(
            (first.probs, first.novelty), (second.probs, second.novelty), rtol=0, atol=1e-4
        )
        assert plain.suggest(query, 1) == moved.suggest(scale * query + offset, 1)


@pytest.mark.parametrize(
    "data",
    [load_iris(return_X_y=True), load_wine(return_X_y=True), make_moons(200, noise=0.1, random_state=0)],
)
def test_few_columns_with_classes_in_a_row_in_mixed_units_or_curved(data):
    features, labels = data
    prediction = Classifier.from_features(features[::2], labels[::2]).predict(features[1::2])
    assert (prediction.labels == labels[1::2]).mean() > 0.92


def test_copies_and_groups_dont_flatter_the_held_out_accuracy():
    features, labels = blobs(10, 0, apart=0)
    copied = Classifier.from_features(np.tile(features, (3, 1)), np.tile(labels, 3))
    bursts = np.tile(features, (3, 1)) + np.random.default_rng(1).normal(0, 0.01, (120, 64))
    grouped = Classifier.from_features(bursts, np.tile(labels, 3), groups=list(range(40)) * 3)
    assert len(copied.example_features) == 120 and copied.held_out.shots.tolist() == [10] * 4
    assert copied.held_out.accuracy < 0.5 and grouped.held_out.accuracy < 0.5
    assert grouped.predict(blobs(50, 2, apart=0)[0]).unknown().float().mean() < 0.2


@pytest.mark.parametrize("width", [4, 64])
def test_update_suggest_and_saving(width, tmp_path):
    (features, labels), query = blobs(6, 0, width, apart=3), blobs(10, 1, width, apart=3)[0]
    first = Classifier.from_features(torch.tensor(features[:18]), labels[:18].tolist())
    first.save(tmp_path / "saved.safetensors")
    loaded = Classifier.load(tmp_path / "saved.safetensors")
    assert loaded.predict(query).probs.equal(first.predict_features(query.tolist()).probs)
    assert loaded.predict(query).unknown().equal(first.predict(query).unknown())
    assert first.suggest(query, 1)[0] >= 30 and loaded.suggest(query, 1)[0] >= 30  # the class that it lacks
    whole = Classifier.from_features(features, labels).predict(query).probs
    for full in (False, True):
        updated = first.update(features[18:], labels[18:], full_adaptation=full)
        torch.testing.assert_close(updated.predict(query).probs, whole)
    assert len(first.predict([])) == 0 and first.predict(query, samples=3).probs.shape == (40, 3)


def test_a_pile_helps_at_one_shot():
    query, truth = blobs(40, 99, apart=0.7)
    gains = []
    for seed in range(5):
        plain, piled = (Classifier.from_features(*blobs(1, seed, apart=0.7), pile=p) for p in (None, query))
        gains.append(
            (piled.predict(query).labels == truth).mean() - (plain.predict(query).labels == truth).mean()
        )
    assert np.mean(gains) > 0.02


def test_bad_features_are_named():
    features, labels = blobs(3, 0, 5)
    classifier = Classifier.from_features(features, labels)
    for call, message in [
        (lambda: classifier.predict(features[:, :4]), r"matrix \[N, 5\], not \[12, 4\]"),
        (lambda: classifier.predict(["photo.jpg"]), "reads features, not images"),
        (
            lambda: classifier.predict([[0, 0, 0, 0, 0], [0, np.nan, 0, 0, 0]]),
            "row 1 of the features has NaN",
        ),
        (lambda: classifier.predict([pd.Series(features[0])]), "as one table"),
        (lambda: classifier.predict(np.ma.masked_greater(features, 1)), "masked"),
        (lambda: classifier.explain(features), "need a backbone"),
        (lambda: classifier.update(features), "need their labels"),
        (lambda: Classifier.from_features(features, labels[1:]), "but 11 labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert Classifier.from_features(np.ones((4, 3)), [0, 0, 1, 1]).predict([[1, 2, 3]]).probs.isfinite().all()


def test_a_backbones_own_features_may_be_arrays(tiny_resnet, manual_folder):
    classifier = CNAPs(tiny_resnet).adapt("examples")
    features = classifier.embed("examples").double().numpy()
    torch.testing.assert_close(
        classifier.predict_features(features).probs, classifier.predict("examples").probs
    )


@pytest.mark.parametrize(("width", "levels"), [(1, 2), (3, 2), (12, 2), (2, 4)])
def test_equal_rows_of_few_values_are_ordinary_data(width, levels):
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 1200)
    votes = np.where(random.random((1200, width)) < 0.8, labels[:, None], 1 - labels[:, None])
    rows = votes + 2 * random.integers(0, levels // 2, votes.shape)
    classifier = Classifier.from_features(rows[:600], labels[:600])
    accuracy = (classifier.predict(rows[600:]).labels == labels[600:]).mean()
    assert accuracy > ((votes.mean(1) > 0.5) == labels)[600:].mean() - 0.04
    assert abs(classifier.held_out.accuracy - accuracy) < 0.06


def test_a_tables_columns_are_read_by_name(tmp_path):
    names = [f"f{i}" for i in range(12)]
    (rows, labels), (queries, truth) = blobs(3, 0, 12, apart=1), blobs(5, 1, 12, apart=1)
    table, query = pd.DataFrame(rows, columns=names), pd.DataFrame(queries, columns=names)
    other, classifier = query[sorted(names)], Classifier.from_features(table, labels)
    classifier.save(tmp_path / "saved.safetensors")
    for each in (
        classifier,
        Classifier.load(tmp_path / "saved.safetensors"),
        classifier.update(query, truth),
        classifier.update(query, truth, full_adaptation=True),
        FewShotClassifier().fit(table, labels).classifier_,
    ):
        assert each.predict(other).probs.equal(each.predict(queries).probs)
        assert each.suggest(other, 3) == each.suggest(queries, 3)
        with pytest.raises(ValueError, match=r"lacks \['f3'\], and it also has \['id'\]"):
            each.predict(query.rename(columns={"f3": "id"}))
    for make in (
        lambda given: classifier.update(given, truth),
        lambda given: Classifier.from_features(table, labels, pile=given),
    ):
        assert make(other).predict(queries).probs.equal(make(queries).predict(queries).probs)
    estimator = FewShotClassifier().fit(table, labels)
    assert (estimator.predict_proba(other) == estimator.predict_proba(query)).all()
    twice = table.rename(columns={"f1": "f0"})
    with pytest.raises(ValueError, match=r"several named \['f0'\]"):
        Classifier.from_features(twice, labels).predict(twice.iloc[:, ::-1])


@pytest.mark.parametrize("width", [8, 33, 200])
def test_a_column_in_other_units_hides_neither_classes_nor_strangers(width):
    (rows, labels), (queries, truth) = (blobs(n, n, width, apart=3 / width**0.5) for n in (10, 50))
    accuracies, strangers = [], queries + np.r_[np.full(width - 1, 5), 0]
    for units in (1, np.r_[np.ones(width - 1), 1e4], np.r_[np.ones(width - 1), 1e-4]):
        classifier = Classifier.from_features(rows * units, labels)
        accuracies.append((classifier.predict(queries * units).labels == truth).mean())
        assert classifier.predict(strangers * units).unknown().float().mean() > 0.9
    assert min(accuracies) > accuracies[0] - 0.05


def test_an_estimator_of_images_takes_no_matrix_for_one_grey_image(tiny_resnet):
    images = np.random.default_rng(0).integers(0, 255, (4, 24, 24, 3), dtype=np.uint8)
    estimator = FewShotClassifier(CNAPs(tiny_resnet)).fit(images, [0, 0, 1, 1])
    with pytest.raises(ValueError, match="needs a list of images"):
        estimator.predict(images[0, :, :, 0])


def test_sparse_columns_at_one_shot_are_not_taken_for_other_units():
    rows = np.random.default_rng(0).normal(size=(203, 256)).clip(-0.5) ** 2
    novelty = Classifier.from_features(rows[:3], [0, 1, 2]).predict(rows[3:]).novelty
    distances = np.linalg.norm(rows[3:, None] - rows[:3], axis=2).min(1)
    np.testing.assert_allclose(novelty, distances / rows[:3].var(0).sum() ** 0.5)
