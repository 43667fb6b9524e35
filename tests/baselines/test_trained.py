"""ProtoNet, ANIL and MAML against their papers' formulas, with their gradients."""

import pytest
import torch
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from cnaps import Classifier, CNAPs
from cnaps.backbones.stages import last_stages_weights
from episodes import Episodes, open_dataset

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def task(birds):
    return Episodes(open_dataset(birds, "test"), 3, 3, 2, image_size=24)[0]


def build(backbone, head, **arguments):
    if head != "protonet":
        pytest.importorskip("learn2learn")
    return CNAPs(backbone, "none", head, arguments={"head": arguments}, image_size=24)


def test_protonet_is_the_softmax_of_squared_distances_and_ranks_as_easyfsl(tiny_resnet, task):
    model = build(tiny_resnet, "protonet", scale=3)
    support, query = model.embed(task.support), model.embed(task.query)
    means = [support[task.support_labels == k].mean(0) for k in range(3)]
    logits = torch.tensor([[-3 * (image - mean).square().sum() for mean in means] for image in query])
    probs = model.adapt(task.support, task.support_labels).predict(task.query).probs
    torch.testing.assert_close(probs, logits.softmax(1), atol=1e-4, rtol=0)
    theirs = pytest.importorskip("easyfsl.methods").PrototypicalNetworks()
    theirs.process_support_set(support, task.support_labels)
    torch.testing.assert_close(probs, (-3 * theirs(query) ** 2).softmax(1), atol=1e-4, rtol=0)


def test_the_last_stages_weights_are_found(tiny_resnet):
    backbone = CNAPs(tiny_resnet).backbone
    names = [name for name, _ in backbone.named_parameters() if "layer3" in name or "layer4" in name]
    assert last_stages_weights(backbone, 2) == names
    assert last_stages_weights(backbone, 0) == []


def by_hand(model, task, tuned):
    """θ ← θ − α ∇L(θ), on the named weights and the layer. Gives the queries' logits."""
    head, labels, scale = model.head, task.support_labels, model.head.log_scale.exp()

    def embed(theta, images):
        weights = dict(zip(tuned, theta, strict=False))
        return F.normalize(functional_call(model.backbone, weights, model.pixels(images)[:]))

    def logits(theta, images):
        return scale * embed(theta, images) @ theta[-2].T + theta[-1]

    theta = [model.backbone.get_parameter(name) for name in tuned]
    means = torch.stack([embed(theta, task.support)[labels == k].mean(0) for k in range(3)])
    theta += [each * (head.start == "prototypes") for each in (2 * means, -scale * means.square().sum(1))]
    theta = [each.clone() for each in theta]
    for _ in range(head.steps):
        loss = F.cross_entropy(logits(theta, task.support), labels)
        gradients = torch.autograd.grad(loss, theta, create_graph=not head.first_order)
        theta = [each - head.learning_rate * slope for each, slope in zip(theta, gradients, strict=True)]
    return logits(theta, task.query)


@pytest.mark.parametrize(
    ("backbone", "head", "start", "first_order"),
    [
        ("tiny_resnet", "anil", "zeros", False),
        ("tiny_resnet", "anil", "prototypes", True),
        ("tiny_resnet", "maml", "zeros", True),
        ("tiny_resnet", "maml", "prototypes", False),
        ("tiny_dinov2", "maml", "zeros", False),
    ],
)
def test_the_inner_loop_and_the_meta_gradient(request, task, backbone, head, start, first_order):
    options = {"start": start, "first_order": first_order, "steps": 3, "learning_rate": 0.05, "scale": 10}
    model = build(request.getfixturevalue(backbone), head, **options).double()
    trained = [model.backbone.get_parameter(name) for name in last_stages_weights(model.backbone, 2)]
    trained = [model.head.log_scale, *(weight.requires_grad_() for weight in trained)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = by_hand(model, task, last_stages_weights(model.backbone, head == "maml"))
    logits = model(task.support, task.support_labels, task.query)[0]
    torch.testing.assert_close(logits, expected)
    losses = [F.cross_entropy(each, task.query_labels) for each in (logits, expected)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, trained) for loss in losses))


@pytest.mark.parametrize("head", ["protonet", "anil", "maml"])
def test_their_classifiers_are_saved_and_leave_the_model_alone(tiny_resnet, task, tmp_path, head):
    model = build(tiny_resnet, head)
    before, expected = model.embed(task.query), model(task.support, task.support_labels, task.query)[0]
    with torch.inference_mode():
        classifier = model.adapt(task.support, task.support_labels)
    classifier.save(tmp_path / "classifier")
    for each in (classifier, Classifier.load(tmp_path / "classifier")):
        torch.testing.assert_close(each.predict(task.query).probs, expected.softmax(1), atol=1e-4, rtol=0)
    assert torch.equal(model.embed(task.query), before)
    assert not any(weight.requires_grad for weight in model.backbone.parameters())


def test_learn2learn_is_optional(tiny_resnet, monkeypatch):
    monkeypatch.setattr("cnaps.heads.maml.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="maml needs learn2learn"):
        CNAPs(tiny_resnet, "none", "maml")
