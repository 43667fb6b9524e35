import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cnaps import CNAPs
from cnaps.baselines import SimpleShot
from cnaps.evaluation import evaluate, results_table
from episodes import Episodes, open_dataset


@pytest.fixture
def tasks(birds):
    return Episodes(open_dataset(birds, "test"), 5, 3, 2, length=2)


@pytest.mark.parametrize("is_tight", [False, True])
def test_frozen_methods_embed_each_image_once_and_answer_the_same(
    tiny_resnet, birds, monkeypatch, tmp_path, no_charts, is_tight
):
    tasks = Episodes(open_dataset(birds, "test"), 5, 3, 2, length=8)
    ridge = CNAPs(tiny_resnet, "none", "ridge", image_size=24)
    prototype = CNAPs(ridge.backbone, "none", "prototype", image_size=24)
    models = {"ridge": ridge, "prototype": prototype, "simpleshot": SimpleShot(ridge, temperature=0.1)}
    if is_tight:
        monkeypatch.setattr("cnaps.evaluation.tasks.FEATURE_BYTES", 4 * 40 * ridge.backbone.width)
        monkeypatch.setattr("cnaps.evaluation.tasks.PIXEL_BYTES", 20_000)
    batches = []
    ridge.backbone.net.conv1.register_forward_hook(lambda _, inputs, __: batches.append(len(inputs[0])))
    evaluate(models, tasks, tmp_path / "cached", probabilities=True)
    used = {int(image) for i in range(8) for image in (*tasks.plan(i).support_ids, *tasks.plan(i).query_ids)}
    assert len(used) < sum(batches) < 3 * 8 * 25 if is_tight else sum(batches) == len(used) < 8 * 25

    evaluate(models, list(tasks), tmp_path / "plain", probabilities=True)
    lines = (
        (tmp_path / name / "probabilities.jsonl").read_text().splitlines() for name in ("cached", "plain")
    )
    for ours, theirs in zip(*(map(json.loads, each) for each in lines), strict=True):
        np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-4)
        assert (ours["classes"], ours["query_labels"]) == (theirs["classes"], theirs["query_labels"])
    assert ridge.cache is None


@pytest.mark.parametrize("adaptation", ["none", "film"])
def test_a_subclass_changes_the_evaluation(tiny_resnet, birds, adaptation):
    class Undecided(CNAPs):
        def condition(self, support, labels):
            task = super().condition(support, labels)
            return replace(task, likelihood=replace(task.likelihood, temperature=1e9))

    tasks = Episodes(open_dataset(birds, "test"), 5, 3, 2, length=2)
    summary = evaluate(Undecided(tiny_resnet, adaptation, "ridge", image_size=24), tasks)
    assert summary["models"]["model"]["mean"]["nll"] == pytest.approx(np.log(5))


def test_a_baseline_that_reads_images_itself_gets_them(tiny_resnet, tasks):
    class Mirrored(SimpleShot):
        def embed(self, images):
            return super().embed(images) + super().embed(images.flip(3))

    model = CNAPs(tiny_resnet, "none", "prototype", image_size=24)
    summary = evaluate({"plain": SimpleShot(model), "mirrored": Mirrored(model)}, tasks)
    assert summary["models"]["mirrored"]["mean"]["difference"]["nll"] != 0


def test_outsiders_belong_to_none_of_the_classes_and_sets_are_counted():
    class Knowing:
        """A model that reads the class off the image's shade."""

        def adapt(self, images, labels):
            self.shades = torch.stack([images[labels == k][0, 0, 0, 0] for k in labels.unique()])
            return self

        def predict(self, images, **_):
            same = images[:, 0, 0, 0, None] == self.shades
            members = same | same.roll(1, 1)
            novelty = 1 - same.any(1).float()
            return SimpleNamespace(
                log_probs=same.float().log_softmax(1), members=lambda _: members, novelty=novelty
            )

    shades = np.arange(40, dtype=np.uint8) % 5
    dataset = open_dataset((np.tile(shades[:, None, None], (1, 8, 8)), shades))
    mean = evaluate(Knowing(), Episodes(dataset, 3, 1, 2, image_size=8, length=6), outsiders=6)
    mean = mean["models"]["model"]["mean"]
    assert (mean["novelty_auroc"], mean["set_coverage"], mean["set_size"]) == (1, 1, 2)


def test_a_mixture_gets_a_row_for_each_dataset(tiny_resnet, birds, tmp_path, no_charts):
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


def test_steps_the_pile_and_groups_reach_the_models_and_mark_their_rows(
    tiny_resnet, birds, tmp_path, no_charts
):
    files = sorted(birds.glob("test/test_[0-2]/*.png"))
    rows = (f"{file},{file.parent.name},{number // 3}\n" for number, file in enumerate(files))
    (tmp_path / "d.csv").write_text("path,label,group\n" + "".join(rows))
    tasks, given = Episodes(open_dataset(tmp_path / "d.csv"), 3, 4, 3, image_size=24, length=1), []

    class Watched(CNAPs):
        def adapt(self, images, labels, **options):
            given.append(options)
            return super().adapt(images, labels, **options)

    model = Watched(tiny_resnet, "none", "evidence", image_size=24)
    methods = {"frozen": model, "ours": model, "simpleshot": SimpleShot(model)}
    summary = evaluate(methods, tasks, tmp_path / "out", steps=1, pile=True, calibrate=["frozen"])
    frozen, ours = given
    assert frozen == {"groups": [image // 3 for image in tasks.plan(0).support_ids.tolist()]}
    assert (ours["steps"], ours["groups"]) == (1, frozen["groups"])
    task = tasks[0]
    direct = model.adapt(task.support, task.support_labels, pile=task.query, **ours).predict(task.query)
    nll = -direct.log_probs[range(9), task.query_labels].mean().item()
    assert summary["models"]["ours"]["mean"]["nll"] == pytest.approx(nll, abs=1e-4)
    titles = [line.split(" | ")[0].rstrip() for line in results_table(summary, "markdown").splitlines()[2:]]
    assert titles == [
        "| frozen (queries as the pile)",
        "| ours (1 step, queries as the pile)",
        "| simpleshot",
    ]
    assert "queries as the pile" in (tmp_path / "out" / "report.html").read_text()
