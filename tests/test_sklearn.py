"""The scikit-learn estimator."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from cnaps import CNAPs
from cnaps.embedder import Embedder
from cnaps.sklearn import FewShotClassifier


@pytest.fixture
def data(write_classes, tmp_path):
    paths = sorted(write_classes(tmp_path / "images", "abc", 6, seed=24).glob("*/*"))
    return paths, [path.parent.name for path in paths]


def test_scikit_learns_own_checks_on_features():
    results = check_estimator(FewShotClassifier(), on_fail=None, on_skip=None)
    assert len(results) > 50
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}


def test_each_image_is_embedded_once_for_all_folds_and_settings(data, monkeypatch):
    counts, run = [], Embedder._run  # noqa: SLF001
    monkeypatch.setattr(Embedder, "_run", lambda *given: counts.append(len(given[-1])) or run(*given))
    assert cross_val_score(FewShotClassifier("resnet18"), *data, cv=3).mean() > 0.8
    search = GridSearchCV(FewShotClassifier("resnet18"), {"seed": [0, 1]}, cv=2, scoring="neg_log_loss")
    assert -1 < search.fit(*data).best_score_ < 0
    assert sum(counts) == 18


def test_unfrozen_it_answers_as_the_model_does_and_pickles(data):
    paths, labels = data
    model, groups = CNAPs.pretrained("resnet18"), np.arange(18) // 2
    estimator = FewShotClassifier(model, frozen=False).fit(paths, labels, groups=groups)
    expected = model.adapt(paths, labels, groups=groups).predict(paths[::4]).probs
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(estimator)).predict_proba(paths[::4]), expected, atol=1e-5
    )
    assert estimator.classifier_.held_out.shots.tolist() == [3, 3, 3] and model.cache is None


def test_every_form_of_images_gives_the_same_answers(data, tiny_resnet):
    paths, labels = data
    estimator, wanted = FewShotClassifier(CNAPs(tiny_resnet)), np.array(labels) == "a"
    expected = estimator.fit(paths, wanted).predict_proba(paths)
    assert estimator.predict(paths).dtype == bool
    images, texts = list(map(Image.open, paths)), list(map(str, paths))
    arrays = np.stack(images)
    forms = [
        np.array(texts),
        pd.Series(texts),
        images,
        arrays,
        list(arrays),
        torch.tensor(arrays).movedim(3, 1),
    ]
    for form in forms:
        np.testing.assert_allclose(estimator.fit(form, wanted).predict_proba(form), expected, atol=1e-5)
    table = pd.DataFrame({"path": texts, "size": [Path(text).stat().st_size for text in texts]})
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["path"])), estimator)
    np.testing.assert_allclose(pipeline.fit(table, wanted).predict_proba(table), expected, atol=1e-5)
