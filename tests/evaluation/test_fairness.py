"""Baselines' temperatures and settings, and what stands beside a table."""

import json

import numpy as np
import pytest
import torch

from cnaps import CNAPs
from cnaps.baselines import Baseline, NearestNeighbours, SimpleShot
from cnaps.evaluation import evaluate, load_tasks, results_table, save_tasks
from episodes import Episodes, FixedTest, benchmark, open_dataset

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def model(tiny_resnet):
    return CNAPs(tiny_resnet, "none", "prototype", image_size=24)


class Scaled(Baseline):
    """The nearest mean of the pixels' first `rows`, with logits that are far too large."""

    choices = {"rows": (1, 24)}

    def __init__(self, backbone, rows=2, scale=1.0, temperature=None):
        super().__init__(backbone, temperature)
        self.rows, self.scale = rows, scale

    def embed(self, images):
        return images[:, 0, : self.rows, :2].flatten(1).float()

    def logits(self, support, targets, query):
        return -self.scale * torch.cdist(query, targets.T @ support / targets.sum(0)[:, None])


@pytest.fixture
def tasks(birds):
    return Episodes(open_dataset(birds, "test"), 5, 1, 8, length=12)


@pytest.mark.parametrize("split", ["valid", None])
def test_a_baseline_gets_a_temperature_unless_it_has_one(model, tasks, birds, split):
    methods = {
        "given": Scaled(model, temperature=1),
        "sharp": Scaled(model),
        "flat": Scaled(model, scale=0.001),
    }
    summary = evaluate(methods, tasks, valid=open_dataset(birds, split) if split else ())
    given, sharp, flat = (entry["mean"] for entry in summary["models"].values())
    assert given["accuracy"] == sharp["accuracy"] == flat["accuracy"]
    assert given["ece"] > 0.3 and max(sharp["ece"], flat["ece"]) < 0.1
    assert sharp["nll"] == pytest.approx(flat["nll"], abs=0.02) and list(summary["fitted"]) == [
        "sharp",
        "flat",
    ]
    assert ("validation split" if split else "cross-validation") in summary["fitted"]["sharp"][
        "birds"
    ].values()


def test_a_temperature_from_validation_does_not_depend_on_the_tested_images(model, tasks, birds):
    others, valid = Episodes(open_dataset(birds, "train"), 5, 1, 8, length=12), open_dataset(birds, "valid")
    first, second = (evaluate(Scaled(model), each, valid=valid) for each in (tasks, others))
    assert first["fitted"] == second["fitted"]
    again = evaluate(Scaled(model, temperature=first["fitted"]["model"]["birds"]["temperature"]), tasks)
    assert again["models"]["model"]["mean"]["nll"] == pytest.approx(first["models"]["model"]["mean"]["nll"])


def test_without_validation_a_querys_own_label_does_not_reach_its_temperature(tmp_path):
    def probabilities(first_label):
        task = (torch.zeros(2, 3, 4, 4), [0, 1], torch.zeros(6, 3, 4, 4), [first_label, 0, 0, 0, 1, 1])
        evaluate(lambda *_: [[0.99, 0.01]] * 6, [task], tmp_path, calibrate=["model"], probabilities=True)
        return json.loads((tmp_path / "probabilities.jsonl").read_text())["probabilities"]

    right, wrong = probabilities(0), probabilities(1)
    assert right[0] == wrong[0] and right[1] != wrong[1]


def test_tuning_takes_the_best_validation_setting_and_keeps_those_that_were_changed(model, birds):
    tasks, valid = Episodes(open_dataset(birds, "test"), 5, 1, 4, length=3), open_dataset(birds, "valid")
    methods = {"free": Scaled(model), "best": Scaled(model, 24), "knn": NearestNeighbours(model, 3)}
    summary = evaluate(methods, tasks, valid=valid, tune=True)
    assert summary["fitted"]["free"]["birds"]["rows"] == 24 and methods["free"].rows == 2
    assert summary["models"]["best"]["mean"]["difference"]["nll"] == 0
    assert "neighbours" not in summary["fitted"]["knn"]["birds"]
    with pytest.raises(ValueError, match="needs a validation split"):
        evaluate(methods, tasks, tune=True)


def test_published_rows_and_caveats_stand_beside_a_benchmark(model, write_classes, tmp_path):
    synsets = ["n01930112", "n01981276", "n02099601", "n02110063", "n02110341"]
    write_classes(tmp_path / "mini-imagenet" / "test", synsets, 6)
    summary = evaluate(
        model, benchmark("mini-imagenet", tmp_path, shot=5, length=1), tmp_path / "out", paper=True
    )
    table = " ".join(results_table(summary, "markdown").split())
    assert "| Published: ProtoNet, Conv-4 (Snell et al. 2017) | 68.2 ± 0.7 |" in table
    for name in ("table.md", "table.tex", "report.html"):
        text = (tmp_path / "out" / name).read_text()
        assert "68.2" in text and "differs from the published" in text and "includes ImageNet" in text
    assert not evaluate(model, benchmark("mini-imagenet", tmp_path, way=3, length=1))["published"]
    own_copy = Episodes(open_dataset(tmp_path / "mini-imagenet" / "test"), 2, 1, 1, length=1)
    assert "ImageNet holds the classes" in evaluate(model, own_copy)["notes"][0]


def test_a_shipped_model_is_said_to_have_seen_cifar_under_any_title(write_classes, tmp_path):
    tasks = Episodes(open_dataset(write_classes(tmp_path / "fc100", "ab", 2)), 2, 1, 1, length=1)
    shipped = CNAPs.pretrained("resnet18")
    shipped.image_size = 32
    notes = evaluate({"ours": shipped, "untrained": CNAPs(shipped.backbone, image_size=32)}, tasks)["notes"]
    assert any(note.startswith("The meta-training of ours used classes of CIFAR-100") for note in notes)


def test_a_fixed_test_gives_a_row_for_each_shot_and_embeds_its_queries_once(model, tiny_resnet, tmp_path):
    images, labels = (
        np.random.default_rng(0).integers(256, size=(60, 24, 24), dtype=np.uint8),
        np.arange(60) % 2,
    )
    train, test = open_dataset((images[:8], labels[:8])), open_dataset((images[8:], labels[8:]))
    shared_film = CNAPs(
        tiny_resnet, "film", "ridge", generator="shared", set_encoder="constant", taps=False, image_size=24
    )
    for method in (SimpleShot(model), shared_film):
        seen = []
        net = getattr(method, "extractor", method).backbone.net
        with net.conv1.register_forward_hook(lambda _, inputs, __, seen=seen: seen.append(len(inputs[0]))):
            summary = evaluate(method, FixedTest(train, test, [1, 4], seeds=2), tmp_path)
        rows = summary["models"]["model"]["datasets"]
        assert [(name[-6:], row["queries"]) for name, row in rows.items()] == [
            ("1-shot", 104),
            ("4-shot", 104),
        ]
        assert 52 < sum(seen) < 2 * 52
    assert "Accuracy against shot:" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("leak", ["itself", "copy", "group"])
def test_a_replayed_task_with_a_query_in_its_support_is_refused(write_classes, tmp_path, leak):
    folder = write_classes(tmp_path / "d", "ab", 2)

    def opened(groups):
        rows = (f"d/{name}/{n}.png,{name},{name}{n % groups}\n" for name in "ab" for n in range(2))
        (tmp_path / "d.csv").write_text("path,label,group\n" + "".join(rows))
        return open_dataset(tmp_path / "d.csv")

    save_tasks(Episodes(opened(2), 2, 1, 1, length=1), path := tmp_path / "tasks.json")
    assert len(load_tasks(path, opened(2))) == 1
    if leak == "itself":
        path.write_text(path.read_text().replace("a/1.png", "a/0.png"))
    elif leak == "copy":
        (folder / "a/1.png").write_bytes((folder / "a/0.png").read_bytes())
        path.write_text(path.read_text().replace('"signs"', '"unused"'))  # a list that goes by names
    with pytest.raises(ValueError, match="in the support set"):
        load_tasks(path, opened(1 if leak == "group" else 2))


def test_a_corrupt_validation_image_does_not_stop_the_test(model, tasks, write_classes, tmp_path, caplog):
    valid = open_dataset(write_classes(tmp_path, "ab", 2))
    (tmp_path / "a/0.png").write_text("cut short")
    assert (
        "cross-validation" in evaluate(Scaled(model), tasks, valid=valid)["fitted"]["model"]["birds"].values()
    )
    assert "0.png" in caplog.text


def test_a_sampled_fixed_test_samples_its_validation_images_too(tiny_resnet):
    images = np.random.default_rng(0).integers(256, size=(3, 40, 8, 8), dtype="uint8")
    train, valid, test = (open_dataset((part, [0, 1] * 20)) for part in images)
    model, passed = CNAPs(tiny_resnet, "none", "ridge", image_size=16), []
    model.backbone.net.conv1.register_forward_hook(lambda _, x, y: passed.append(len(y)))
    tasks = FixedTest(train, test, 2, seeds=1, query=3)
    assert tasks[0].query_labels.bincount().tolist() == [3, 3]
    evaluate({"ridge": model}, tasks, valid=[valid], calibrate=["ridge"])
    assert 4 + 6 < sum(passed) <= 2 * (4 + 6)
