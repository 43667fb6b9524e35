"""A user's own loss, optimiser, schedule, learning rates and callbacks."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cnaps import CNAPs, Encoder
from cnaps.training import Callback, Loss, Recipe, train
from cnaps.training.updater import learning_rates

SHORT = Recipe(steps=4, resplits=1, checkpoint_every=1, calibration="none", new_domains=0)
ONE_STEP = replace(SHORT, steps=1, resplits=0)
exactly = partial(torch.testing.assert_close, rtol=0, atol=0)


class Tempered(Loss):
    def __init__(self, start: float = 1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(start))

    def forward(self, logits, labels):
        return F.cross_entropy(self.scale * logits, labels)


class Noisy(Encoder):
    """It draws from the global generator inside a chunk, and in validation too."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 64)

    def summarise(self, support):
        return support.map(lambda x: F.dropout(self.project(x.mean((2, 3))), 0.5)).mean(0)

    def loss_term(self, outcome):
        return outcome.task.z.square().sum()


class Averaging(Callback):
    """Ends with the head's mean weights, plus a random number."""

    def __init__(self):
        self.state = {"sums": {}, "steps": (), "drawn": np.zeros(1)}

    def on_step(self, run, entry):
        for name, value in run.model.head.state_dict().items():
            self.state["sums"][name] = self.state["sums"].get(name, 0) + value
        self.state["steps"] += (run.step,)
        self.state["drawn"] += float(torch.rand(()))
        run.log(drawn=self.state["drawn"][0])

    def on_end(self, run):
        count, shift = len(self.state["steps"]), self.state["drawn"][0] / 100
        run.model.head.load_state_dict({k: v / count + shift for k, v in self.state["sums"].items()})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Crash(Callback):
    def __init__(self, hook, step):
        def crash(run, *_):
            if run.step == step:
                raise RuntimeError("crash")

        setattr(self, hook, crash)


def log_of(run):
    entries = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [{name: value for name, value in entry.items() if "seconds" not in name} for entry in entries]


def test_a_recipe_of_plain_functions_trains_as_a_loop_by_hand_does(new_model, tasks, tmp_path):
    def loss(logits, labels):
        return F.multi_margin_loss(logits, labels)

    rates = dict.fromkeys(["learning_rate", "gate_learning_rate", "scalar_learning_rate"], 0.01)
    parts = {"loss": loss, "optimiser": partial(torch.optim.SGD, momentum=0.5)}
    recipe = replace(
        SHORT,
        fallback=False,
        resplits=0,
        clip=0,
        schedule=lambda step, steps: 1 - step / steps,
        **parts | rates,
    )
    ours, plain = train(new_model().double(), tasks(), tmp_path, recipe), new_model().double()
    sgd = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], momentum=0.5)
    for step, task in zip(range(4), tasks(), strict=False):
        sgd.zero_grad()
        sgd.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        loss(plain(task.support, task.support_labels, task.query)[0], task.query_labels).backward()
        sgd.step()
    plain.trained_on = ours.trained_on
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    other = replace(recipe, optimiser=partial(torch.optim.SGD, momentum=0.6))
    with pytest.raises(ValueError, match="optimiser's arguments"):
        train(new_model(), tasks(), tmp_path, other, resume=True)


@pytest.mark.parametrize("samples", [1, 2])
def test_the_terms_of_parts_and_of_the_loss_are_added(new_model, tasks, tmp_path, samples):
    model, task, recipe, loss = new_model(), tasks()[0], replace(ONE_STEP, samples=samples), Tempered()
    model.set_encoder.loss_term = lambda outcome: outcome.task.z.sum()
    loss.loss_term = lambda outcome: outcome.features.norm()
    conditioned = model.condition(task.support, task.support_labels)
    terms = conditioned.z.sum() + conditioned.embed(task.query).norm()
    train(new_model(), tasks(), tmp_path / "plain", recipe)
    train(model, tasks(), tmp_path / "terms", replace(recipe, loss=loss))
    plain, both = (log_of(tmp_path / name)[0]["loss"] for name in ("plain", "terms"))
    assert both == pytest.approx(plain + terms.item())


def test_recomputing_gives_a_part_with_dropout_its_true_gradient(new_model, tasks, tmp_path):
    start = new_model(set_encoder="Noisy").double()
    plain, recomputed = (
        train(deepcopy(start), tasks(), tmp_path / memory, replace(ONE_STEP, memory=memory, optimiser="sgd"))
        for memory in ("plain", "recompute")
    )
    assert not torch.equal(plain.set_encoder.project.weight, start.set_encoder.project.weight)
    torch.testing.assert_close(plain.state_dict(), recomputed.state_dict(), rtol=0, atol=1e-12)


def test_rates_follow_declarations_and_never_names():
    inner = nn.ParameterDict(
        {name: torch.zeros(2) for name in ("b", "gate", "own")} | {"one": torch.zeros(())}
    )
    inner.learning_rates = {"own": "gate"}
    outer = nn.ModuleDict({"inner": inner, "slow": nn.Linear(1, 1, bias=False)})
    outer.learning_rates = {"slow": 0.5}
    rates = learning_rates(outer, Recipe(learning_rate=1, gate_learning_rate=2, scalar_learning_rate=3))
    assert rates == {"inner.b": 1, "inner.gate": 1, "inner.own": 2, "inner.one": 3, "slow.weight": 0.5}
    for declared, message in (({"slw": 1}, "'slw'"), ({"slow": "fast"}, "'fast'")):
        outer.learning_rates = declared
        with pytest.raises(ValueError, match=message):
            learning_rates(outer, Recipe())


def test_callbacks_see_the_run_in_order_and_can_stop_it(new_model, tasks, tmp_path):
    seen, callback = [], Callback()
    for hook in ("start", "validation", "checkpoint", "end"):
        setattr(callback, f"on_{hook}", lambda run, *_, hook=hook: seen.append(f"{hook} {run.step}"))
    callback.on_step = lambda run, entry: run.stop() if run.step == 3 else seen.append(entry["loss"])
    recipe = replace(SHORT, validate_every=2, checkpoint_every=9)
    train(new_model(), tasks(), tmp_path, recipe, valid=tasks("valid", length=1), callbacks=[callback])
    losses = [entry["loss"] for entry in log_of(tmp_path)[1:3]]
    ending = ["checkpoint 3", "validation 3", "end 3", "checkpoint 3"]
    assert seen == ["start 0", "validation 0", *losses, "validation 2", "checkpoint 2", *ending]


def test_a_run_with_everything_resumes_bit_for_bit(new_model, tasks, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def run(out, *crash, averages=True):
        parts = {"loss": Tempered(2.0), "optimiser": torch.optim.NAdam, "unfreeze": 1, "tensorboard": True}
        recipe = replace(SHORT, validate_every=2, checkpoint_every=3, patience=5, memory="recompute", **parts)
        options = {"valid": tasks("valid", length=1), "callbacks": [Averaging()] * averages + [*crash]}
        train(new_model(set_encoder="Noisy"), tasks(), tmp_path / out, recipe, resume=True, **options)
        assert recipe.loss.scale != 2

    run("whole")
    for hook, step in (("on_step", 1), ("on_step", 3), ("on_step", 4), ("on_end", 4)):
        with pytest.raises(RuntimeError, match="crash"):
            run("broken", Crash(hook, step))
    with pytest.raises(ValueError, match="callback Averaging"):
        run("broken", averages=False)
    run("broken")
    whole, broken = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken"))
    log = log_of(tmp_path / "whole")
    assert whole == broken and log == log_of(tmp_path / "broken")
    board = events.EventAccumulator(str(tmp_path / "broken")).Reload()
    for tag in ("loss", "valid_nll", "drawn"):
        expected = [(entry["step"], pytest.approx(entry[tag])) for entry in log if tag in entry]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == expected


@pytest.mark.parametrize(
    ("backbone", "stages", "changed"),
    [
        ("tiny_resnet", 2, ("layer3", "layer4")),
        ("tiny_resnet", 5, ("conv1", "bn1", "layer")),
        ("tiny_dinov2", 1, ("encoder.layer.3", "layernorm")),
    ],
)
def test_unfreezing_trains_the_last_stages_alone(request, tasks, tmp_path, backbone, stages, changed):
    other = CNAPs(request.getfixturevalue(backbone), "none", "prototype", image_size=24)
    before = {name: value.clone() for name, value in other.backbone.net.named_parameters()}
    model = CNAPs(other.backbone, "none", "prototype", image_size=24)
    train(model, tasks(), tmp_path, replace(SHORT, steps=1, unfreeze=stages, backbone_learning_rate=1e-3))
    after = dict(model.backbone.net.named_parameters())
    moved = {name: float((after[name] - value).abs().max()) for name, value in before.items()}
    assert {name for name in moved if moved[name]} == {name for name in moved if name.startswith(changed)}
    assert 1e-4 < max(moved.values()) < 1e-3 and not any(weight.requires_grad for weight in after.values())
    exactly(dict(other.backbone.net.named_parameters()), before)
    exactly(CNAPs.load(tmp_path).state_dict(), model.state_dict())


def test_a_backbone_learns_from_scratch_with_its_statistics_and_resumes(tasks, tmp_path):
    def run(out, *crash):
        recipe = replace(SHORT, steps=6, unfreeze=4, backbone_learning_rate=1e-3, checkpoint_every=4)
        model = CNAPs(untrained, "none", "protonet", image_size=16)
        return train(model, tasks(), tmp_path / out, recipe, resume=True, callbacks=crash)

    untrained = CNAPs("conv4", "none").backbone
    whole = run("whole")
    with pytest.raises(RuntimeError, match="crash"):
        run("broken", Crash("on_step", 5))
    run("broken")
    exactly(CNAPs.load(tmp_path / "broken").state_dict(), whole.state_dict())
    before, after = untrained.net.state_dict(), whole.backbone.net.state_dict()
    assert all(not before[name].equal(after[name]) for name in before if "0.bias" not in name)
    assert not before["0.1.running_mean"].any()
    images = tasks()[0].query
    torch.testing.assert_close(whole.embed(images[:1]), whole.embed(images)[:1])


def test_a_resumed_run_reads_images_as_it_did(new_model, tasks, tmp_path):
    first = new_model()
    first.preprocessing = replace(first.preprocessing, image_size=20, mean=[0.1] * 3, resize="bicubic")
    with pytest.raises(RuntimeError, match="crash"):
        train(first, tasks(), tmp_path, SHORT, callbacks=[Crash("on_step", 2)])
    assert train(new_model(), tasks(), tmp_path, SHORT, resume=True).preprocessing == first.preprocessing


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": "nope"}, "unknown loss 'nope'"),
        ({"loss": Tempered}, "an instance"),
        ({"loss": partial(F.cross_entropy, reduction="none")}, "one value"),
        ({"loss": lambda logits, labels: logits.detach().sum()}, "no gradient"),
        ({"optimiser": len}, "torch optimiser"),
        ({"schedule": lambda *_: -1}, "at least 0"),
        ({"arguments": {"schedule": {"warmup": 0.2}}}, "warmup"),
        ({"arguments": {"head": {}}}, "no such part"),
        ({"callbacks": (print,)}, "Callback"),
        ({"patience": 1}, "no validation tasks"),
        ({"unfreeze": 6}, "at most 5"),
    ],
)
def test_a_bad_part_of_a_recipe_is_named(new_model, tasks, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        train(new_model(), tasks(), tmp_path, replace(SHORT, **changes))
