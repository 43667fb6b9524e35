"""The variational `z_G` and SWAG, against their formulas and through training, saving and sampling."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from cnaps import Classifier, CNAPs
from cnaps.commands.main import main
from cnaps.training import Callback, Outcome, Recipe, Swag, train
from cnaps.uncertainty import Dropout, Posterior
from cnaps.uncertainty.posterior import Draw, WeightPosterior
from episodes import Episode, Episodes, open_dataset
from tests.networks.helpers import LABELS, SIDE, build, close, differ, images, normal

SUPPORT, QUERY = images(6), images(3, 1)
SHORT = Recipe(steps=6, schedule="constant", resplits=0, checkpoint_every=1, new_domains=0, fallback=False)


@pytest.fixture
def variational(tiny_resnet):
    return build(tiny_resnet, set_encoder="variational", arguments={"set_encoder": {"kl_weight": 3.0}}).eval()


def test_the_loss_term_is_the_kl_between_the_two_gaussians(variational):
    episode = Episode(SUPPORT, torch.tensor(LABELS), QUERY, torch.arange(3), ("a", "b", "c"), "noise")
    encoder = variational.set_encoder
    p = encoder.posterior(variational.support_set(SUPPORT, LABELS))
    q = encoder.posterior(variational.support_set(torch.cat([SUPPORT, QUERY]), [*LABELS, 0, 1, 2]))
    each = (p.stddev / q.stddev).log() + (q.variance + (q.mean - p.mean) ** 2) / (2 * p.variance) - 0.5
    close(encoder.loss_term(Outcome(variational, episode)), 3 * each.sum() / len(QUERY))


def test_z_is_the_mean_except_in_training_and_in_samples(variational):
    posterior = variational.set_encoder.posterior(variational.support_set(SUPPORT, LABELS))
    task = variational.condition(SUPPORT, LABELS)
    close(task.z, posterior.mean)
    sample = copy.deepcopy(variational)

    def draw(number):
        sample.set_encoder.fix(sample, Draw(0, number, 1.0))
        return sample.condition(SUPPORT, LABELS).z

    drawn = torch.stack(list(map(draw, range(12))))
    standard = (drawn - posterior.mean) / posterior.stddev
    assert abs(standard.mean()) < 0.15 and abs(standard.std() - 1) < 0.1
    assert differ(variational.train().condition(SUPPORT, LABELS).z, posterior.mean)


def test_sampling_is_seeded_and_ignores_the_other_queries(variational, tmp_path):
    classifier = variational.adapt(SUPPORT, LABELS)
    sampled = classifier.predict(QUERY, samples=3, seed=1)
    assert (sampled.mutual_information > 0).all() and differ(
        sampled.probs, classifier.predict(QUERY, 3).probs
    )
    close(variational.adapt(SUPPORT, LABELS).predict(QUERY[1:], 3, 1, readapt=True).probs, sampled.probs[1:])
    close(variational(SUPPORT, LABELS, QUERY, 3, 1).softmax(2).mean(0), sampled.probs)
    close(classifier.predict(QUERY, 3, noise=Posterior(scale=0)).probs, classifier.predict(QUERY).probs)
    assert classifier.update(images(1, 2), [7]).predict(QUERY, 3, 1).probs.shape == (3, 4)

    variational.float().adapt(SUPPORT, LABELS).save(tmp_path / "file")
    with pytest.raises(ValueError, match="needs the support images"):
        Classifier.load(tmp_path / "file").predict(QUERY, 3)


def test_a_model_without_a_posterior_says_so(tiny_resnet):
    with pytest.raises(ValueError, match="has no posterior"):
        build(tiny_resnet).adapt(SUPPORT, LABELS).predict(QUERY, 2, noise=Posterior())


def test_swag_samples_have_the_papers_covariance():
    spread, deviations = normal(3).abs(), normal(4, 3, seed=1)
    posterior = WeightPosterior(["w"], spread, deviations)
    samples = torch.stack([posterior.offset(Draw(0, n, 1.0)) for n in range(4000)])
    expected = (spread.square().diag() + deviations.T @ deviations / 3) / 2
    torch.testing.assert_close(samples.T.cov(), expected, atol=0.08 * float(expected.max()), rtol=0)


class Recording(Callback):
    def __init__(self, fail_at=None):
        self.weights, self.fail_at = [], fail_at

    def on_step(self, run, entry):
        if run.step == self.fail_at:
            raise RuntimeError("killed")
        self.weights.append(trained_weights(run.model))


def trained_weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def test_swag_keeps_the_moments_of_the_late_weights_and_resumes_exactly(tiny_resnet, birds, tmp_path):
    tasks = Episodes(open_dataset(birds, "train"), 3, 1, 1, image_size=SIDE)
    recipe = replace(SHORT, callbacks=("swag",), arguments={"callbacks.swag": {"every": 1, "rank": 2}})

    def trained(out, *callbacks):
        model = CNAPs(tiny_resnet, image_size=SIDE)
        return train(model, tasks, tmp_path / out, recipe, resume=True, callbacks=callbacks)

    model = trained("whole", recording := Recording())
    late = torch.stack(recording.weights[3:]).double()
    close(trained_weights(model), late.mean(0).float(), atol=1e-6)
    close(model.swag.spread, late.std(0, correction=0).float(), atol=1e-6)
    running = torch.stack([late[k] - late[: k + 1].mean(0) for k in (1, 2)])
    close(model.swag.deviations, running.float(), atol=1e-6)

    with pytest.raises(RuntimeError, match="killed"):
        trained("broken", Recording(fail_at=5))
    sampled = model.adapt(SUPPORT, LABELS).predict(QUERY, 3)
    assert sampled.mutual_information.sum() > 0
    for again in (trained("broken"), trained("broken"), CNAPs.load(tmp_path / "whole")):
        assert again.adapt(SUPPORT, LABELS).predict(QUERY, 3).probs.equal(sampled.probs)

    train(model, tasks, tmp_path / "more", replace(SHORT, steps=1))
    assert model.swag is None and model.noise == Dropout()
    with pytest.raises(ValueError, match="two collections"):
        train(model, tasks, tmp_path / "short", SHORT, callbacks=[Swag()])


@pytest.mark.parametrize(
    "flags, noise",
    [
        ("--set_encoder variational --set_encoder.mean labelled --head evidence --samples 2", Posterior),
        ("--callbacks swag --callbacks.swag.every 1 --schedule constant", Posterior),
        ("--config {recipes}/mc-dropout.yaml", Dropout),
    ],
)
def test_each_method_trains_and_samples_from_the_command_line(tiny_resnet, birds, tmp_path, flags, noise):
    shape = f"--data {birds} --way 3 --shot 2 --query 1"
    flags = flags.format(recipes=Path(__file__).parents[2] / "scripts" / "recipes")
    short = "--image_size 24 --steps 4 --valid_tasks 1 --workers 0 --calibration global"
    assert main(f"train {flags} {shape} {short} --backbone {tiny_resnet} --out {tmp_path}/run".split()) == 0
    assert type(CNAPs.load(tmp_path / "run").noise) is noise
    assert (
        main(f"evaluate --model {tmp_path}/run {shape} --tasks 1 --samples 2 --out {tmp_path}/out".split())
        == 0
    )
