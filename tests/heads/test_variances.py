"""The heads that have a predictive variance, against Gaussian-process regression written out slowly."""

import math

import pytest
import torch
from torch.nn import functional as F

from cnaps import Classifier, CNAPs, Head
from cnaps.examples import Examples
from cnaps.features.views import split_views, views_of
from cnaps.heads import EvidenceHead, GaussianHead, RandomFeatureHead
from cnaps.heads.gaussian import predictive_variance
from cnaps.heads.novelty import class_directions, held_out_cosine_novelty
from tests.commands.test_export import assert_matches
from tests.heads.test_formulas import task
from tests.networks.helpers import LABELS, backbone, build, close, differ, images, normal, shaken

SHOTS = [(4, 1, 2), (1, 1), (1, 1, 1, 1)]
with_variance = pytest.mark.parametrize("head", ["gp", "sngp"])


def without(rows, position):
    return torch.cat([rows[:position], rows[position + 1 :]])


@pytest.fixture
def given(tiny_resnet):
    def make(shots, kind=GaussianHead, groups=None, **arguments):
        opened = backbone(tiny_resnet)
        width = sum(view.width for view in views_of(opened))
        head = shaken(kind(width, opened, **arguments).double())
        for seed, directions in enumerate(head.nuisances.buffers()):
            directions.copy_(0.1 * normal(*directions.shape, seed=seed))
        support, targets, query = task(shots, width)
        return head.for_task(Examples(support, targets, lambda: groups)), support, targets, query

    return make


def slow_process(ridge, support, targets, query):
    """Means [Q, way] and variances [Q] with a flat prior on the constant, from the bordered system."""

    def kernel(first, second):
        total = 0
        for v, (x, y) in enumerate(zip(*(split_views(z, ridge.views) for z in (first, second)), strict=True)):
            cell = torch.eye(ridge.views[v].channels) - ridge.nuisances[v].T @ ridge.nuisances[v]
            damping = torch.block_diag(*[cell] * ridge.views[v].cells)
            total = total + ridge.kernel.gains[v] * (x @ damping) @ (y @ damping).T
        return total

    noise = ridge.kernel.noise
    system = F.pad(kernel(support, support) + noise * torch.eye(len(support)).double(), (0, 1, 0, 1), value=1)
    system[-1, -1] = 0
    across = F.pad(kernel(query, support), (0, 1), value=1)
    shares = across @ system.inverse()
    variances = kernel(query, query).diagonal() - (shares * across).sum(1) + noise
    return shares[:, :-1] @ targets - targets.mean(0), variances


@pytest.mark.parametrize("nuisances", [0, 2])
@pytest.mark.parametrize("shots", SHOTS)
def test_the_gp_head_is_gaussian_process_regression(given, shots, nuisances):
    head, support, targets, query = given(shots, nuisances=nuisances, softening=0.4)
    scale = head.ridge.kernel.scale
    left_out = [
        slow_process(head.ridge, without(support, i), without(targets, i), support[i, None])
        for i in range(len(support))
    ]
    held_variances = torch.cat([variance for _, variance in left_out])
    typical, values = held_variances.log().mean().exp(), head.fit(support, targets)
    for means, variances, distance, logits, novelty in (
        (
            Head.logits(values, query),
            slow_process(head.ridge, support, targets, query)[1],
            1 - F.cosine_similarity(query[:, None], class_directions(support, targets), 2).amax(1),
            GaussianHead.logits(values, query),
            GaussianHead.novelty(values, query),
        ),
        (
            head.ridge.held_out_logits(support, targets),
            held_variances,
            held_out_cosine_novelty(support, targets),
            head.held_out_logits(support, targets),
            head.held_out_novelty(support.clone(), targets),
        ),
    ):
        close(logits, means * (typical / variances[:, None]) ** 0.4)
        close(novelty, (variances * distance / (means / scale).amax(1).exp()).sqrt())


def test_the_held_out_variance_leaves_out_a_whole_group(given):
    groups = torch.tensor([0, 1, 1, 2, 0, 3, 1, 4, 4])
    head, support, targets, _ = given((4, 2, 3), groups=groups, softening=1)
    softened, means = (each.held_out_logits(support, targets, groups) for each in (head, head.ridge))
    for i, group in enumerate(groups):
        variance = slow_process(
            head.ridge, support[groups != group], targets[groups != group], support[i, None]
        )[1]
        close(softened[i], means[i] * head.fit(support, targets)["typical"] / variance)


def test_without_softening_its_logits_are_the_evidence_heads(given):
    (own, support, targets, query), (plain, *_) = given(SHOTS[0], softening=0), given(SHOTS[0], EvidenceHead)
    close(own.logits(own.fit(support, targets), query), plain.logits(plain.fit(support, targets), query))


def test_a_large_support_set_conditions_the_variance_on_a_few_images_of_each_class(given):
    head, support, targets, query = given((20, 2, 9), inducing=6)
    values = head.fit(support, targets)
    assert values["basis"].shape == (6, support.shape[1])
    kept = torch.zeros(len(support), dtype=torch.bool)
    kept[predictive_variance(values, support).argsort()[:6]] = True
    assert targets[kept].sum(0).tolist() == [2, 2, 2]
    close(
        predictive_variance(values, query), slow_process(head.ridge, support[kept], targets[kept], query)[1]
    )

    means = head.ridge.held_out_logits(support, targets) / values["scale"]
    for i, novelty in enumerate(head.held_out_novelty(support, targets)):
        others = kept & (torch.arange(len(kept)) != i)
        variance = slow_process(head.ridge, support[others], targets[others], support[i, None])[1][0]
        close(
            novelty, (variance * held_out_cosine_novelty(support, targets)[i] / means[i].max().exp()).sqrt()
        )


def slow_random_features(head, whole, support, targets, query):
    """Bayesian linear regression with a unit prior. The kernel's scale comes from `whole`."""
    centre = F.normalize(whole).mean(0)
    length = (F.normalize(whole) - centre).norm() / math.sqrt(len(whole)) * head.log_length.exp()
    count, noise = len(head.phases), head.log_noise.exp()
    known, asked = (
        math.sqrt(2 / count) * torch.cos((F.normalize(x) - centre) @ head.frequencies / length + head.phases)
        for x in (support, query)
    )
    covariance = torch.inverse(torch.eye(count).double() + known.T @ known / noise)
    means = asked @ covariance @ known.T @ (targets - 1 / targets.shape[1]) / noise
    variances = (asked @ covariance @ asked.T).diagonal()
    return head.log_scale.exp() * means / (1 + head.mean_field * variances[:, None]).sqrt(), variances


@pytest.mark.parametrize("random_features", [4, 30])
@pytest.mark.parametrize("shots", SHOTS)
def test_the_sngp_head_is_regression_on_random_features(shots, random_features):
    head = shaken(RandomFeatureHead(9, random_features, mean_field=2).double())
    support, targets, query = task(shots, 9)
    values = head.fit(support, targets)
    own = head.logits(values, query), head.novelty(values, query)
    close(own, slow_random_features(head, support, support, targets, query))
    left_out = [
        slow_random_features(head, support, without(support, i), without(targets, i), support[i, None])
        for i in range(len(support))
    ]
    held_out = head.held_out_logits(support, targets), head.held_out_novelty(support, targets)
    close(held_out, tuple(map(torch.cat, zip(*left_out, strict=True))))


def test_many_random_features_give_the_variance_of_the_gaussian_kernel():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head = RandomFeatureHead(6, 2000).double()
    support, targets, query = task((4, 1, 2), 6)
    values, unit = head.fit(support, targets), F.normalize(torch.cat([support, query]))
    kernel = (-torch.cdist(unit, unit).square() / (2 * values["length"] ** 2)).exp()
    across, own = kernel[7:, :7], kernel[:7, :7] + 0.1 * torch.eye(7)
    exact = 1 - (across @ own.inverse() @ across.T).diagonal()
    torch.testing.assert_close(head.novelty(values, query), exact, rtol=0.15, atol=0)


@with_variance
def test_novelty_grows_and_confidence_falls_away_from_the_support_set(tiny_resnet, head):
    classifier = build(tiny_resnet, head=head).adapt(images(6), LABELS)
    start = classifier.example_features[:1]
    away = F.normalize(normal(*start.shape)) * (start - classifier.example_features.mean(0)).norm()
    prediction = classifier.predict_features(start + torch.tensor([[0], [1], [2], [4], [8]]) * away)
    assert (prediction.novelty.diff() > 0).all() and prediction.confidence[-1] < prediction.confidence[0]
    assert prediction.unknown(0.2)[[0, -1]].tolist() == [False, True]
    close(
        classifier.predict(images(3, 1), transductive=True).novelty, classifier.predict(images(3, 1)).novelty
    )


@with_variance
def test_identical_examples_give_finite_answers(tiny_resnet, head):
    model = build(tiny_resnet, head=head).float()
    prediction = model.adapt(images(1).float().expand(6, -1, -1, -1), LABELS).predict(images(2).float())
    assert prediction.log_probs.isfinite().all() and prediction.novelty.isfinite().all()
    assert prediction.held_out.novelty.isfinite().all()


@with_variance
def test_every_parameter_of_the_head_that_the_logits_use_has_a_finite_gradient(tiny_resnet, head):
    model = build(tiny_resnet, head=head)
    F.cross_entropy(model(images(6), LABELS, images(3, 1))[0], torch.arange(3)).backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert next(model.head.parameters()).grad.any() and model.feature_adaptation_network.offset.grad.any()


@pytest.mark.parametrize(
    ("head", "arguments"), [("gp", {"inducing": 5, "nuisances": 1}), ("sngp", {"random_features": 40})]
)
def test_models_and_classifiers_are_saved_and_exported(tiny_resnet, birds, tmp_path, head, arguments):
    model = build(tiny_resnet, head=head, arguments={"head": arguments}).float()
    model.image_size = 24
    model.save(tmp_path / "model")
    paths = sorted(birds.glob("test/test_[2-4]/[0-2].png"))
    labels = [path.parent.name for path in paths]
    classifier = model.adapt(paths, labels)
    CNAPs.load(tmp_path / "model").adapt(paths, labels).save(tmp_path / "classifier")
    queries = sorted(birds.glob("test/*/5.png"))
    first, second = (each.predict(queries) for each in (classifier, Classifier.load(tmp_path / "classifier")))
    close((second.log_probs, second.novelty), (first.log_probs, first.novelty))
    assert second.unknown(0.2).equal(first.unknown(0.2))
    assert differ(classifier.predict(queries, samples=2).log_probs, first.log_probs)
    classifier.export(tmp_path / "file.onnx")
    assert_matches(tmp_path / "file.onnx", classifier, birds)


@pytest.mark.parametrize(
    ("head", "name", "value"),
    [
        ("gp", "inducing", 1),
        ("gp", "softening", math.nan),
        ("sngp", "random_features", 10**9),
        ("sngp", "length_scale", 0),
        ("sngp", "mean_field", -1),
    ],
)
def test_bad_arguments_are_named(tiny_resnet, head, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        build(tiny_resnet, head=head, arguments={"head": {name: value}})


def test_a_novelty_without_its_held_out_version_is_refused(tiny_resnet):
    class _Lengths(Head):
        def fit(self, features, targets):
            return {"weight": targets.T @ features, "bias": targets[0]}

        novelty = staticmethod(lambda values, features: features.norm(dim=1))

    model = build(tiny_resnet)
    model.head = _Lengths(model.head.width)
    with pytest.raises(NotImplementedError, match="needs held_out_novelty"):
        model.adapt(images(6), LABELS)
