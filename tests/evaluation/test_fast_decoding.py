"""An evaluation reads its images as the model does for its users."""

import json

import numpy as np
import pytest
from PIL import Image

from cnaps import CNAPs
from cnaps.evaluation import evaluate
from episodes import Episodes, open_dataset


@pytest.mark.parametrize("fast", [False, True])
def test_large_jpegs_get_the_answers_that_predict_gives(tiny_resnet, tmp_path, fast):
    rng = np.random.default_rng(0)
    for number in range(6):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(200, 200, 3), dtype=np.uint8)).save(folder / f"{number}.jpg")
    model, dataset = CNAPs(tiny_resnet, "none", "ridge", image_size=24), open_dataset(tmp_path / "data")
    model.fast, tasks = fast, Episodes(dataset, 2, 1, 2, length=1)
    evaluate({"model": model}, tasks, tmp_path / "report", probabilities=True)
    plan = tasks.plan(0)
    support, query = ([dataset.locate(image) for image in ids] for ids in (plan.support_ids, plan.query_ids))
    expected = model.adapt(support, plan.support_labels).predict(query).probs
    found = json.loads((tmp_path / "report" / "probabilities.jsonl").read_text())["probabilities"]
    np.testing.assert_allclose(found, expected, atol=1e-3)
