"""The evidence head and the labelled set encoder, against Gaussian-process formulas written out slowly."""

import pytest
import torch
from torch.nn import functional as F

from cnaps import Classifier, CNAPs
from cnaps.examples import Examples
from cnaps.features.views import split_views, views_of
from cnaps.heads import EvidenceHead, evidence
from cnaps.heads import groups as class_sizes
from cnaps.heads import kernels as gp
from cnaps.heads.kernels import Kernels
from cnaps.heads.pile import smoothed_ridge
from cnaps.heads.solver import Ridge, Solver
from tests.commands.test_export import assert_matches
from tests.networks.helpers import LABELS, backbone, build, close, differ, images, normal, shaken

NOISE = torch.tensor(0.2, dtype=torch.float64)
ADAPTING = {"head": "evidence", "set_encoder": "labelled", "generator": "compact", "amounts": (0, 1)}


def one_hot(shots):
    return torch.eye(len(shots), dtype=torch.float64).repeat_interleave(torch.tensor(shots), 0)


def three_views(targets, seed=0):
    """Only the second knows the classes."""
    views = [normal(len(targets), 12, seed=seed + v) for v in range(3)]
    views[1] = views[1] + 2 * targets @ normal(targets.shape[1], 12, seed=seed + 9)
    return views


def slow_cost(values, kernels, prior, trust):
    """Minus the log marginal likelihood at its best scale, and minus the log prior, up to a constant."""
    images, way = kernels.targets.shape
    mixed = sum(w * gram for w, gram in zip(values.softmax(0), kernels.grams, strict=True))
    matrix, labels = mixed + NOISE * torch.eye(images), kernels.centred_targets
    fit = torch.trace(labels.T @ matrix.inverse() @ labels)
    cost = (way - 1) / 2 * ((images - 1) * fit.log() + matrix.logdet())
    return trust * cost + (values - prior).square().sum() / 2


@pytest.mark.parametrize(("seed", "trust"), [(0, 1.0), (1, 1.0), (2, 0.4)])
def test_the_weights_maximise_the_marginal_likelihood(seed, trust):
    targets, prior = one_hot((4, 3, 5)), torch.tensor([1.0, 0, 0], dtype=torch.float64)
    kernels, best = Kernels.of(three_views(targets, seed), targets), prior.clone().requires_grad_()
    optimiser = torch.optim.Adam([best], 0.05)
    for _ in range(300):
        optimiser.zero_grad()
        slow_cost(best, kernels, prior, trust).backward()
        optimiser.step()
    weights = gp.weigh(kernels, prior, NOISE, NOISE.new_tensor(trust))
    torch.testing.assert_close(weights, best.detach().softmax(0), atol=0.02, rtol=0)
    assert weights.argmax() == 1


def test_the_evidence_and_the_margin_are_those_of_a_process_with_a_constant_term():
    targets = one_hot((4, 3, 2))
    kernels = Kernels.of(three_views(targets)[1:2], targets)
    gram, labels = kernels.grams[0], kernels.centred_targets
    solver, matrix = Solver(gram, NOISE), gram + NOISE * torch.eye(9)
    contrasts = torch.linalg.svd(torch.ones(1, 9).double()).Vh[
        1:
    ]  # the eight directions that centring leaves
    reduced, seen = contrasts @ matrix @ contrasts.T, contrasts @ labels
    fit = torch.trace(seen.T @ reduced.inverse() @ seen) / seen.square().sum()
    close(solver.log_evidence(labels), -(fit.log() + reduced.logdet() / 8) / 2)

    own = []
    for image, others in enumerate(~torch.eye(9, dtype=torch.bool)):
        system = F.pad(matrix[others][:, others], (0, 1, 0, 1), value=1)
        system[-1, -1] = 0
        scores = (F.pad(gram[image, others], (0, 1), value=1) @ system.inverse())[:-1] @ targets[others]
        own.append((10 * scores).softmax(0) @ targets[image])
    close(gp.held_out_margin(solver, kernels), torch.stack(own).mean())


def test_one_shot_keeps_the_prior():
    targets, prior = one_hot((1, 1, 1)), normal(3)
    close(gp.weigh(Kernels.of(three_views(targets), targets), prior, NOISE, NOISE), prior.softmax(0))


@pytest.fixture
def head(tiny_resnet):
    opened = backbone(tiny_resnet)
    head = shaken(EvidenceHead(sum(view.width for view in views_of(opened)), opened, nuisances=2).double())
    for seed, directions in enumerate(head.nuisances.buffers()):
        directions.copy_(0.1 * normal(*directions.shape, seed=seed))
    return head


def test_the_hyperparameters_are_linear_in_the_amount_of_film_the_size_and_z(head):
    targets, z = one_hot((2, 8)), normal(64)
    kernels = Kernels.of([normal(10, 5, seed=v) for v in range(len(head.views))], targets)
    size = torch.tensor([1 / 4, 1 / 2, 2 / 2**0.5], dtype=torch.float64) - 0.5  # the geometric mean shot is 4
    values = (
        head.prior[0] + z @ head.from_z[0] + 0.5 * (head.prior[1] + z @ head.from_z[1]) + size @ head.by_size
    )
    noise, trust, scale = values[-4:-1].exp()
    fitted = head.fit_hyperparameters(kernels, z, 0.5, targets.sum(0))
    close(fitted[:3], (gp.weigh(kernels, values[:-4], noise, trust), noise, scale))


def test_each_view_has_its_weights_share_of_the_kernel_whatever_its_scale(head):
    features = normal(6, head.width) * torch.linspace(0.1, 3, head.width)
    for directions in head.nuisances.buffers():
        directions.zero_()
    kernel = head.for_task(Examples(features, one_hot((3, 3)))).kernel
    spreads = [view.var(0, correction=0).sum() for view in split_views(features, head.views)]
    close(kernel.gains * torch.stack(spreads), kernel.weights)


def slow_scores(ridge, support, targets, query):
    def kernel(rows):
        total = 0
        pairs = zip(*(split_views(x - support.mean(0), ridge.views) for x in (rows, support)), strict=True)
        for v, (x, y) in enumerate(pairs):
            cell = torch.eye(ridge.views[v].channels) - ridge.nuisances[v].T @ ridge.nuisances[v]
            damping = torch.block_diag(*[cell] * ridge.views[v].cells)
            total = total + ridge.kernel.gains[v] * (x @ damping) @ (y @ damping).T
        return total

    matrix = kernel(support) + ridge.kernel.noise * torch.eye(len(support)).double()
    return kernel(query) @ matrix.inverse() @ (targets - targets.mean(0))


@pytest.mark.parametrize("shots", [(3, 1, 2), (1, 1), (500, 500)])
def test_the_linear_layer_is_kernel_regression(head, shots):
    targets = one_hot(shots)
    support, query = normal(len(targets), head.width), normal(4, head.width, seed=1)
    ridge = head.for_task(Examples(support, targets, z=normal(64)))
    sizes, scale = targets.sum(0), ridge.kernel.scale
    gaps = head.logits(ridge.fit(support, targets), query) - scale * slow_scores(
        ridge, support, targets, query
    )
    close(gaps, gaps[:1].expand_as(gaps))
    assert gaps.abs().max() < 1e-9 if sizes.std() == 0 else gaps.abs().max() > 1e-3


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize("groups", [None, [0, 1, 1, 2, 0, 3, 1, 4, 4]])
def test_the_closed_form_is_refitting_without_each_group(width, groups):
    features, targets = normal(9, width), one_hot((4, 2, 3))
    numbers = torch.tensor(groups or range(9))
    ridge = Ridge.of(features - features.mean(0), NOISE)
    left_out = ridge.left_out(targets - targets.mean(0), groups and numbers)
    for i, group in enumerate(numbers):
        x, y = features[numbers != group], targets[numbers != group]
        covariance = torch.inverse((x - x.mean(0)).T @ (x - x.mean(0)) + NOISE * torch.eye(width))
        row = features[i] - x.mean(0)
        close(left_out.residuals[i], targets[i] - y.mean(0) - row @ covariance @ (x - x.mean(0)).T @ y)
        close(left_out.variances[i], NOISE * (1 + 1 / len(x) + row @ covariance @ row))


def ideal_scores(sizes, ratio):
    """Mean scores [way, way] of a new image of each class, where classes are equally far apart."""
    targets = one_hot(sizes)
    system = F.pad(targets @ targets.T + ratio * torch.eye(len(targets)), (0, 1, 0, 1), value=1)
    system[-1, -1] = 0
    return (F.pad(targets.T, (0, 1), value=1) @ system.inverse())[:, :-1] @ targets


@pytest.mark.parametrize("sizes", [(2, 30), (2, 5, 9, 40), (3, 3, 3)])
def test_the_offsets_put_each_boundary_midway_and_held_out_scores_are_those_of_a_new_image(sizes):
    counts, ratio = torch.tensor(sizes).double(), torch.tensor(10.0).double()
    scores = ideal_scores(sizes, ratio)
    fair = scores - class_sizes.offsets(counts, ratio)
    margins = fair.diagonal()[:, None] - fair
    close(margins, margins.T)

    own = torch.eye(len(sizes)).double()
    held_out = torch.stack(
        [ideal_scores((counts - row).long().tolist(), ratio)[k] for k, row in enumerate(own)]
    )
    assert class_sizes.variance_ratio(held_out, own, counts - own) == pytest.approx(10, rel=0.1)
    close(class_sizes.at_full_size(held_out, own, counts - own, counts, ratio).diagonal(), scores.diagonal())


@pytest.mark.parametrize(("shot", "pile", "fading"), [(1, 17, 17 / 30), (2, 60, 45 / 60)])
def test_the_pile_deforms_the_kernel_by_its_graph(shot, pile, fading):
    """Its strength fades below ten images a class, and stops growing at fifteen."""
    count, total = 3 * shot, 3 * shot + pile
    targets, features = one_hot((shot,) * 3), normal(total, 30)
    features, guesses = features - features[:count].mean(0), torch.arange(pile) % 3
    columns, gram = torch.cat([targets.argmax(1), guesses]), features @ features.T
    gram, edges = gram / gram.diagonal()[:count].mean(), torch.zeros(total, total).double()
    for i in range(total):
        for j in F.cosine_similarity(features[i], features).argsort(descending=True)[1:5]:
            edges[[i, j], [j, i]] += 0.5 * (min(i, j) >= count or columns[i] == columns[j])
    laplacian = (edges.sum(1).diag() - edges) * 2 / 4 * fading / shot**2
    kernel = gram - gram @ torch.inverse(torch.eye(total) + laplacian @ gram) @ laplacian @ gram
    kernel, labels = kernel / kernel.diagonal()[:count].mean(), targets - 1 / 3
    noise = NOISE * features[:count].square().sum(1).mean()
    weights = smoothed_ridge(lambda: features.split(7, 1), labels, targets, guesses, noise)
    close(
        features @ weights,
        kernel[:, :count] @ torch.inverse(kernel[:count, :count] + NOISE * torch.eye(count)) @ labels,
    )


def test_a_huge_support_set_keeps_the_heaviest_views(head, monkeypatch):
    monkeypatch.setattr(evidence, "MOST_SOLVED", 50)
    targets = one_hot((30, 30))
    support = normal(60, head.width) + targets @ normal(2, head.width, seed=1)
    values = head.fit(support, targets)
    assert 0 < values["weight"].any(0).sum() <= 50
    assert head.logits(values, support).argmax(1).equal(targets.argmax(1))


@pytest.mark.parametrize("shots", [(3, 1, 2), (1, 1, 1), (90, 80, 70)])
def test_the_order_of_images_and_of_classes_changes_nothing(tiny_resnet, shots):
    model, labels = build(tiny_resnet, **ADAPTING), one_hot(shots).argmax(1)
    support, query = images(len(labels)), images(2, 1)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        first, second = model.condition(support, labels), model.condition(support[order], 2 - labels[order])
        close(first.z, second.z)
        close(first.logits(query), second.logits(query).flip(1))


def test_the_labels_reach_z_and_z_reaches_film_and_the_views(tiny_resnet):
    model = build(tiny_resnet, **ADAPTING | {"amounts": (1,)})
    first, second = (model.condition(images(6), labels) for labels in (LABELS, sorted(LABELS)))
    assert differ(first.z, second.z) and differ(first.film[0][0][0], second.film[0][0][0])
    weights = first.fitted.head.kernel.weights
    assert torch.autograd.grad(weights[0], model.head.from_z)[0].any()


def test_a_task_turns_down_a_film_that_destroys_the_features(tiny_resnet):
    model = build(tiny_resnet, **ADAPTING | {"generator": "shared"})
    frozen = build(tiny_resnet, **ADAPTING | {"generator": "shared", "amounts": (0,)})
    model.feature_adaptation_network.offset.data.fill_(-1)
    support = images(3)[LABELS] + images(6, 1)
    task = model.condition(support, LABELS)
    assert all(gamma.eq(1).all() and not beta.any() for stage in task.film for gamma, beta in stage)
    close(task.logits(images(2, 2)), frozen.condition(support, LABELS).logits(images(2, 2)))


def test_identical_images_give_finite_answers(tiny_resnet):
    model = build(tiny_resnet, **ADAPTING).float()
    prediction = model.adapt(torch.zeros(4, 3, 20, 20), [0, 0, 1, 1]).predict(images(2))
    assert prediction.probs.isfinite().all()


def test_saved_and_exported_it_answers_the_same(tiny_dinov2, birds, tmp_path):
    model = build(tiny_dinov2, **ADAPTING | {"amounts": (1,)}).float()
    support, query = ((images(count, count).sigmoid() * 255).byte() for count in (6, 3))
    classifier = model.adapt(support, LABELS)
    model.save(tmp_path / "model")
    classifier.save(tmp_path / "classifier")
    for again in (
        CNAPs.load(tmp_path / "model").adapt(support, LABELS),
        Classifier.load(tmp_path / "classifier"),
    ):
        close(again.predict(query).probs, classifier.predict(query).probs)
    classifier.export(tmp_path / "net.onnx")
    assert_matches(tmp_path / "net.onnx", classifier, birds)
