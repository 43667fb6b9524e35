import json
from dataclasses import replace
from itertools import count, islice

import pytest
import torch
from torch.nn import functional as F

from cnaps import CNAPs, Head
from cnaps.evaluation import evaluate
from cnaps.training import Callback, Recipe, train

SHORT = Recipe(steps=4, resplits=1, checkpoint_every=1, calibration="global")


def weights(model):
    return torch.cat([value.flatten() for name, value in model.state_dict().items() if name != "settings"])


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def test_training_helps_on_other_classes_and_leaves_the_backbone(new_model, tasks, tmp_path):
    model, test = new_model(), tasks("test", length=20)
    backbone = {name: value.clone() for name, value in model.backbone.state_dict().items()}
    before = evaluate(model, test)["models"]["model"]["mean"]
    train(model, tasks(), tmp_path, Recipe(steps=40, new_domains=0, resplits=1, scalar_learning_rate=0.05))
    after = evaluate(CNAPs.load(tmp_path), test)["models"]["model"]["mean"]
    assert after["accuracy"] > before["accuracy"] + 0.05
    assert after["nll"] < before["nll"]
    torch.testing.assert_close(model.backbone.state_dict(), backbone, rtol=0, atol=0)


def test_the_source_of_the_tasks_and_the_workers_change_nothing(new_model, tasks, tmp_path):
    tuples = ((t.support, t.support_labels, t.query, t.query_labels) for t in tasks())
    state = torch.get_rng_state()
    plain = train(new_model(), tasks(), tmp_path / "plain", SHORT)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(weights(plain), weights(new_model()))
    assert torch.equal(weights(plain), weights(train(new_model(), tuples, tmp_path / "tuples", SHORT)))
    assert torch.equal(
        weights(plain), weights(train(new_model(), tasks(), tmp_path / "two", SHORT, workers=2))
    )


@pytest.mark.parametrize("changes", [{"memory": "recompute"}, {"memory": "lite", "lite_images": 8}])
def test_exact_memory_modes_train_as_plain_does(new_model, tasks, tmp_path, changes):
    recipe = replace(SHORT, resplits=0, memory="plain")
    plain = train(new_model().double(), tasks(), tmp_path / "plain", recipe)
    other = train(new_model().double(), tasks(), tmp_path / "other", replace(recipe, **changes))
    torch.testing.assert_close(weights(other), weights(plain))


class Scripted(Callback):
    """Gives the head these scales in turn. A negative one gets every answer wrong."""

    def __init__(self, *scales):
        self.scales, self.seen = scales, []

    def on_start(self, run):
        self.on_step(run, {})

    def on_step(self, run, entry):
        run.model.head.scale.data.fill_(self.scales[run.step])

    def on_validation(self, run, entry):
        self.seen.append(run.step)


class Scaled(Head):
    def __init__(self, width):
        super().__init__(width)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def fit(self, features, targets):
        means = targets.T @ features / targets.sum(0)[:, None]
        return {"weight": self.scale * means, "bias": -self.scale * means.square().sum(1) / 2}


@pytest.mark.parametrize(
    ("scales", "best"),
    [((-1, -1, 1, -1, -1), 1), ((1, -1, -1, -1, -1), 1), ((0.001, 0.002, 0.004, 0.003, -1), 0.004)],
    ids=["a middle step", "the start", "a tie goes to the lower NLL"],
)
def test_the_best_model_is_kept_and_not_the_last(new_model, tasks, tmp_path, scales, best):
    model, script = new_model(adaptation="none", head="Scaled"), Scripted(*scales)
    recipe = replace(SHORT, validate_every=1)
    train(model, tasks(), tmp_path, recipe, valid=tasks("valid", length=2), callbacks=[script])
    assert model.head.scale == CNAPs.load(tmp_path).head.scale == torch.tensor(best)
    assert script.seen == [0, 1, 2, 3, 4]


def test_a_run_that_only_harms_gives_the_model_back(new_model, tasks, tmp_path, caplog):
    valid, task = tasks("valid", length=4), tasks("test")[0]
    model = train(new_model(), tasks(), tmp_path / "first", replace(SHORT, steps=0), valid=valid)
    before = model(task.support, task.support_labels, task.query)
    harm = replace(SHORT, calibration="none", gate_learning_rate=0.3, loss=lambda *x: -F.cross_entropy(*x))
    train(model, tasks(), tmp_path / "harmed", harm, valid=valid)
    assert torch.equal(CNAPs.load(tmp_path / "harmed")(task.support, task.support_labels, task.query), before)
    assert "the starting weights are kept" in caplog.text


@pytest.mark.parametrize("crash_at", [None, 2, 3])
def test_early_stopping_counts_validations_without_a_gain(new_model, tasks, tmp_path, crash_at):
    def run(crash_at):
        def on_checkpoint(run, path):
            assert run.step != crash_at, "crash"

        script, recipe = Scripted(-1, 1, 1, -1), replace(SHORT, steps=9, validate_every=1, patience=2)
        script.on_checkpoint = on_checkpoint
        options = {"valid": tasks("valid", length=1), "callbacks": [script], "resume": True}
        train(new_model(adaptation="none", head="Scaled"), tasks(), tmp_path, recipe, **options)

    if crash_at:
        with pytest.raises(AssertionError, match="crash"):
            run(crash_at)
    run(None)
    assert [entry["step"] for entry in log_of(tmp_path)] == [0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("fails_at", [0, 3, 5])
def test_a_crashed_run_resumes_to_the_same_model(new_model, tasks, tmp_path, fails_at):
    def crashing():
        yield from islice(tasks(), fails_at)
        raise RuntimeError("crash")

    recipe, valid = replace(SHORT, tasks_per_step=2, validate_every=2), tasks("valid", length=2)
    whole = train(new_model(), tasks(), tmp_path / "whole", recipe, valid=valid)
    with pytest.raises(RuntimeError, match="crash"):
        train(new_model(), crashing(), tmp_path / "broken", recipe, valid=valid)
    for _ in range(2):  # the second time, the run is finished
        resumed = train(new_model(seed=7), tasks(), tmp_path / "broken", recipe, valid=valid, resume=True)
        assert torch.equal(weights(resumed), weights(whole))
        assert resumed.calibration == whole.calibration
    assert [e.get("loss") for e in log_of(tmp_path / "broken")] == [
        e.get("loss") for e in log_of(tmp_path / "whole")
    ]


@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: loss + (loss - loss).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_is_skipped(new_model, tasks, tmp_path, spoil):
    def spoiled(*steps):
        calls = count()
        return replace(
            SHORT, resplits=0, loss=lambda *x: (spoil if next(calls) in steps else abs)(F.cross_entropy(*x))
        )

    assert weights(train(new_model(), tasks(), tmp_path / "once", spoiled(1))).isfinite().all()
    assert [entry["skipped_tasks"] for entry in log_of(tmp_path / "once")] == [0, 1, 0, 0]

    model = new_model()
    with pytest.raises(ValueError, match="not finite"):
        train(model, tasks(), tmp_path / "always", spoiled(0, 1, 2, 3))
    assert torch.equal(weights(model), weights(new_model()))


def test_a_run_is_replaced_or_changed_only_on_request(new_model, tasks, tmp_path):
    train(new_model(), tasks(), tmp_path, SHORT)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(new_model(), tasks(), tmp_path, SHORT)
    with pytest.raises(ValueError, match="started with steps = 4, not 9"):
        train(new_model(), tasks(), tmp_path, replace(SHORT, steps=9), resume=True)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
    train(new_model(), tasks(), tmp_path, replace(SHORT, steps=2), overwrite=True)
    assert len(log_of(tmp_path)) == 2


def test_training_ends_with_its_episodes(new_model, tasks, tmp_path, caplog):
    train(new_model(), islice(tasks(), 2), tmp_path, SHORT)
    assert "ended after 2 of 4 steps" in caplog.text
    assert not torch.equal(weights(CNAPs.load(tmp_path)), weights(new_model()))


def test_several_samples_and_mixed_sizes_train(new_model, tasks, tmp_path):
    recipe = replace(SHORT, image_sizes=(16, 32))
    plain = train(new_model(), tasks(image_size=None), tmp_path / "plain", replace(recipe, resplits=0))
    sampled = train(new_model(), tasks(image_size=None), tmp_path / "sampled", replace(recipe, samples=3))
    assert weights(sampled).isfinite().all() and not torch.equal(weights(plain), weights(sampled))
    assert sampled.image_size == 24


def test_learn2learn_tasks_train_and_evaluate(new_model, birds, tmp_path):
    data = pytest.importorskip("learn2learn.data")
    from episodes import as_episodes, open_dataset, to_learn2learn

    meta = to_learn2learn(open_dataset(birds, "train"), image_size=24)
    steps = [data.transforms.NWays(meta, 3), data.transforms.KShots(meta, 4), data.transforms.LoadData(meta)]
    taskset = data.Taskset(meta, steps, num_tasks=4)
    model = train(new_model(), taskset, tmp_path, SHORT)
    assert len(log_of(tmp_path)) == 4
    row = evaluate(model, as_episodes(taskset, shot=3))["models"]["model"]["mean"]
    assert (row["tasks"], row["queries"]) == (4, 12)


def test_a_loss_that_climbs_gets_a_warning(new_model, tasks, tmp_path, caplog):
    growing = iter(range(8))
    recipe = Recipe(steps=8, resplits=0, loss=lambda logits, _: 0 * logits.sum() + next(growing))
    train(new_model(), tasks(), tmp_path, recipe)
    assert "the loss rose from 0.5 to 6.5" in caplog.text
