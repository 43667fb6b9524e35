"""Classifiers of features in format version 3, which had one head up to 32 columns and another above."""

import json
from pathlib import Path

import numpy as np
import pytest

from cnaps import Classifier

FOLDER = Path(__file__).parent / "features_version_3"


@pytest.mark.parametrize("width", [4, 40])
def test_they_answer_as_they_did_and_cannot_learn(width):
    classifier = Classifier.load(FOLDER / f"features_{width}.safetensors")
    queries = np.random.default_rng(width).normal(size=(12, width))[9:]
    prediction, expected = (
        classifier.predict(queries),
        json.loads((FOLDER / "features.json").read_text())[str(width)],
    )
    np.testing.assert_allclose(prediction.probs, expected["probs"], atol=1e-9)
    np.testing.assert_allclose(prediction.novelty, expected["novelty"], atol=1e-9)
    assert prediction.unknown(0.4).tolist() == expected["unknown"]
    with pytest.raises(ValueError, match="saved without them"):
        classifier.update(queries, list("abc"))
