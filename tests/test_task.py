"""The task object, and parts that replace the built-in ones."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cnaps import CNAPs, Encoder, FeatureCache, FilmGenerator, Task
from cnaps.evaluation import evaluate
from cnaps.networks import BackboneSetEncoder
from cnaps.training import Recipe, train
from episodes import Episode, Episodes, open_dataset
from tests.networks.helpers import LABELS, SIDE, backbone, build, close, differ, images, shaken

SUPPORT, QUERY = images(6), images(3, 1)
EPISODE = Episode(SUPPORT, torch.tensor(LABELS), QUERY, torch.arange(3), ("a", "b", "c"), "noise")


class Reversing(CNAPs):
    """Its columns run backwards."""

    def condition(self, support, labels=None, **options):
        return super().condition(support, [2 - int(label) for label in labels], **options)


class Negated(BackboneSetEncoder):
    """The built-in encoder's tensors, and other answers."""

    def summarise(self, support):
        return -super().summarise(support)


class Counting(Encoder):
    def __init__(self, gain: float = 1.0):
        super().__init__()
        self.gain = gain

    def summarise(self, support):
        return F.pad(self.gain * support.targets.sum(0), (0, 64 - support.targets.shape[1]))


class Scaling(FilmGenerator):
    def __init__(self, layout, step: float = 0.1):
        super().__init__()
        self.layout, self.step = layout, step

    def generate(self, z, inputs):
        return [[(1 + self.step * z[0].expand(n), z.new_zeros(n)) for n in stage] for stage in self.layout]


def test_a_task_shows_its_values_and_passes_gradients(tiny_resnet):
    model = build(tiny_resnet)
    task = model.condition(SUPPORT, LABELS)
    assert isinstance(task, Task) and task.z.shape == (64,) and task.classes == [0, 1, 2]
    assert [[len(gamma) for gamma, _ in stage] for stage in task.film] == [
        [len(weight) for weight in stage] for stage in model.backbone.film_weights()
    ]
    close(task.logits(QUERY), task.score(task.embed(QUERY)))
    close(task.logits(QUERY), model(SUPPORT, LABELS, QUERY)[0])
    close(task.logits(QUERY).log_softmax(1), model.adapt(SUPPORT, LABELS).predict(QUERY).log_probs)
    for value in (task.z, task.film[0][0][0], task.embed(QUERY), task.logits(QUERY)):
        gradient = torch.autograd.grad(
            value.square().sum(), model.set_encoder.embed[0].weight, retain_graph=True
        )
        assert gradient[0].any()


def test_overriding_condition_changes_every_use(tiny_resnet, tmp_path):
    plain, model = build(tiny_resnet), shaken(Reversing(backbone(tiny_resnet), image_size=SIDE).double())
    logits = plain(SUPPORT, LABELS, QUERY)[0].flip(1).detach()
    nll = F.cross_entropy(logits, EPISODE.query_labels)
    close(model(SUPPORT, LABELS, QUERY)[0], logits)
    close(model.adapt(SUPPORT, LABELS).predict(QUERY).log_probs, logits.log_softmax(1))
    assert evaluate(model, [EPISODE])["models"]["model"]["mean"]["nll"] == pytest.approx(float(nll))
    with pytest.raises(AttributeError):
        model.condition(SUPPORT, LABELS).logits = None
    train(model, [EPISODE], tmp_path, Recipe(steps=1, resplits=0, calibration="none"), valid=[EPISODE])
    validation, step = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()[:2])
    assert [validation["valid_nll"], step["loss"]] == pytest.approx([float(nll)] * 2)


def test_parts_get_the_labels_and_are_saved_with_their_arguments(tiny_resnet, tmp_path):
    arguments = {"set_encoder": {"gain": 0.5}, "generator": {"step": 0.3}}
    model = build(tiny_resnet, set_encoder="Counting", generator="Scaling", arguments=arguments).float()
    model.save(tmp_path / "file")
    task = CNAPs.load(tmp_path / "file").condition(SUPPORT, [0, 0, 0, 0, 1, 1])
    assert task.z[:3].tolist() == [2, 1, 0] and task.film[1][0][0][0] == pytest.approx(1.6)


def test_a_swapped_encoder_loads_as_itself_or_not_at_all(tiny_resnet, tmp_path):
    model, path = build(tiny_resnet).float(), tmp_path / "file"
    before, swapped = model(SUPPORT, LABELS, QUERY), Negated(model.backbone)
    swapped.load_state_dict(model.set_encoder.state_dict())
    model.set_encoder = swapped
    model.save(path)
    assert differ(model(SUPPORT, LABELS, QUERY), before)
    close(CNAPs.load(path)(SUPPORT, LABELS, QUERY), model(SUPPORT, LABELS, QUERY))

    model.set_encoder = nn.Sequential(nn.Flatten(0), nn.Linear(SUPPORT.numel(), 64))
    model.save(path)
    with pytest.raises(ValueError, match="can't build its set_encoder.*load_weights"):
        CNAPs.load(path)


def test_training_with_a_cache_embeds_an_image_once_and_learns_the_same(tiny_resnet, birds, tmp_path):
    task, weights, passed = Episodes(open_dataset(birds, "train"), 3, 2, 2, image_size=SIDE)[0], [], []
    for cache_gb in (0, 1):
        model = build(tiny_resnet, head="evidence", set_encoder="labelled", generator="none")
        passed.append([])
        model.backbone.net.conv1.register_forward_hook(lambda _, x, y: passed[-1].append(len(y)))
        train(model, [task] * 3, tmp_path / str(cache_gb), Recipe(steps=3, new_domains=0, cache_gb=cache_gb))
        weights.append(model.head.state_dict())
        assert not isinstance(model.cache, FeatureCache)
    close(*weights)
    assert sum(passed[0]) - sum(passed[1]) >= 24 and sum(passed[1]) <= 24
