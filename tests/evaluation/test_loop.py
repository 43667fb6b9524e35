import numpy as np
import pytest

from cnaps import CNAPs
from cnaps.config import Inference
from cnaps.evaluation import evaluate
from cnaps.evaluation.loop import Evaluation
from cnaps.evaluation.task import PlannedTask
from episodes import Episodes, open_dataset


@pytest.fixture
def tasks(birds):
    return Episodes(open_dataset(birds, "test"), 5, 3, 2, length=12)


def test_a_frozen_backbone_embeds_each_image_once_and_answers_the_same(tiny_resnet, tasks):
    ridge = CNAPs(tiny_resnet, "none", "ridge", image_size=24)
    models = {"ridge": ridge, "prototype": CNAPs(ridge.backbone, "none", "prototype", image_size=24)}
    batches = []
    ridge.backbone.net.conv1.register_forward_hook(lambda _, inputs, __: batches.append(len(inputs[0])))
    cached, plain = Evaluation(models, Inference()), Evaluation(models, Inference())
    cached.add(tasks)
    used = {int(image) for i in range(12) for image in (*tasks.plan(i).support_ids, *tasks.plan(i).query_ids)}
    assert sum(batches) == len(used) < 12 * 25

    plain.add(list(tasks))
    for name in models:
        for ours, theirs in zip(cached.results[name], plain.results[name], strict=True):
            np.testing.assert_allclose(ours.log_probs, theirs.log_probs, atol=1e-3)
            assert ours.classes == theirs.classes and (ours.labels == theirs.labels).all()


def test_outsiders_belong_to_none_of_the_classes(tasks):
    for index in range(12):
        task = PlannedTask.of(tasks, index, 6, seed=0)
        classes = [task.dataset[image][1] for image in task.outsider_ids]
        assert len(classes) == 6 and not set(classes) & set(task.plan.class_ids.tolist())


def test_a_mixture_gets_a_row_for_each_dataset(tiny_resnet, birds, tmp_path):
    arrays = open_dataset((np.random.default_rng(0).random((40, 8, 8)), np.arange(40) % 5))
    mixture = Episodes([open_dataset(birds, "test"), arrays], 3, 4, 2, length=8)
    summary = evaluate(CNAPs(tiny_resnet, image_size=24), mixture, tmp_path)
    assert (
        len(summary["models"]["model"]["datasets"]) == 2 and summary["models"]["model"]["mean"]["tasks"] == 8
    )
    assert (tmp_path / "report.html").exists()


def test_endless_episodes_are_refused(tiny_resnet, birds):
    with pytest.raises(ValueError, match="length"):
        evaluate(CNAPs(tiny_resnet), Episodes(open_dataset(birds, "test")))
