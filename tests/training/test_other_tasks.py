import json
import random

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from cnaps.training import Recipe, train
from episodes import DataError, as_episodes, open_dataset, to_learn2learn

RECIPE = Recipe(steps=2, resplits=0)


def losses(run):
    rows = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def endless_task_set(birds):
    data = pytest.importorskip("learn2learn.data")
    meta, steps = to_learn2learn(open_dataset(birds, "train"), 24), data.transforms
    return data.Taskset(meta, [steps.NWays(meta, 2), steps.KShots(meta, 2), steps.LoadData(meta)])


def test_every_form_of_a_task_trains_alike(new_model, tasks, tmp_path):
    ours = tasks(way=3, length=2)
    fours = [(t.support, t.support_labels, t.query, t.query_labels) for t in (ours[0], ours[1])]
    dicts = [{"train": four[:2], "test": four[2:]} for four in fours]
    forms = {
        "five parts": [(*four, [40, 7, 19]) for four in fours],
        "dicts": dicts,
        "dicts of datasets": [{k: TensorDataset(*v) for k, v in each.items()} for each in dicts],
        "listed batch": list(DataLoader(dicts, batch_size=2)),
        "batched dicts": DataLoader(dicts, batch_size=2),
        "batched tuples": DataLoader(fours, batch_size=2),
        "batched episodes": DataLoader(ours, batch_size=2),
        "loader": ours.loader(),
    }
    train(new_model(), ours, tmp_path / "ours", RECIPE)
    for name, form in forms.items():
        train(new_model(), form, tmp_path / name, RECIPE)
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "ours")), name


@pytest.mark.parametrize(
    ("task", "cause"),
    [({"x": 1}, r"keys \['x'\]"), ((1, 2, 3), "3 parts"), (torch.ones(2), "a Tensor")],
)
def test_other_forms_are_refused_by_cause(new_model, tmp_path, task, cause):
    with pytest.raises(DataError, match=cause):
        train(new_model(), [task] * 2, tmp_path, RECIPE)


def test_easyfsl_gives_the_same_run_whatever_the_global_state(new_model, birds, tmp_path, monkeypatch):
    samplers = pytest.importorskip("easyfsl.samplers")
    dataset = open_dataset(birds, "train")
    labels = list(map(dataset.label, range(len(dataset))))
    images = TensorDataset(dataset.pixels(range(len(dataset)), 24, "antialias"), torch.tensor(labels))
    images.get_labels = lambda: labels
    # easyfsl 1.5 passes an argument that torch no longer takes.
    monkeypatch.setattr(torch.utils.data.Sampler, "__init__", lambda *_, **__: None)
    sampler = samplers.TaskSampler(images, n_way=3, n_shot=1, n_query=2, n_tasks=2)
    loader = DataLoader(images, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    for run in "ab":
        random.random()
        train(new_model(), loader, tmp_path / run, RECIPE)
    assert len(set(losses(tmp_path / "a"))) == 2 and losses(tmp_path / "a") == losses(tmp_path / "b")


def test_a_task_set_without_an_end_trains_every_step(new_model, birds, tmp_path):
    train(new_model(), endless_task_set(birds), tmp_path, RECIPE)
    assert len(losses(tmp_path)) == 2


def test_a_task_set_without_an_end_is_refused_where_it_needs_one(new_model, tasks, birds, tmp_path):
    endless = endless_task_set(birds)
    for valid in (endless, as_episodes(endless, shot=1)):
        with pytest.raises(DataError, match="num_tasks"):
            train(new_model(), tasks(), tmp_path, RECIPE, valid=valid)
    with pytest.raises(DataError, match="num_tasks"):
        train(new_model(), DataLoader(endless), tmp_path, RECIPE)


def test_a_short_source_gets_a_warning(new_model, tasks, tmp_path, caplog):
    train(new_model(), tasks(length=1), tmp_path, RECIPE)
    assert "only 1 of 2 steps" in caplog.text
