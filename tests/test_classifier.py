import numpy as np
import pytest
import torch
from PIL import Image

from cnaps import Ensemble
from cnaps.uncertainty import DropBlock, DropConnect, Dropout, Standout, StochasticDepth
from tests.networks.helpers import (
    HEADS,
    LABELS,
    SIDE,
    VARIANTS,
    build,
    close,
    differ,
    images,
    shaken,
    variant,
)

SUPPORT, QUERY = images(6), images(3, 1)


@pytest.fixture(scope="module")
def model(tiny_resnet):
    return build(tiny_resnet)


@pytest.fixture(scope="module")
def classifier(model):
    return model.adapt(SUPPORT, LABELS)


def answers(classifier, query=QUERY, **options):
    prediction = classifier.predict(query, **options)
    return torch.column_stack([prediction.log_probs, prediction.mutual_information, prediction.novelty])


@pytest.mark.parametrize("name", VARIANTS)
def test_an_answer_depends_on_the_support_set_and_the_query_alone(request, name):
    model = variant(request, name)
    classifier = model.adapt(SUPPORT, LABELS)
    model.chunk_size = 2
    turned = model.adapt(SUPPORT.flip(0), LABELS[::-1])
    for options in ({}, {"samples": 2}, {"samples": 2, "readapt": True}):
        together = answers(classifier, **options)
        close(answers(turned, QUERY.flip(0), **options), together.flip(0))
        close(answers(classifier, QUERY[1], **options), together[1:2])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_classifier_outlives_other_tasks_training_and_casts(request, name):
    model = variant(request, name)
    model.backbone.film_weights()[0][0].requires_grad_()
    classifier = model.adapt(SUPPORT, LABELS)
    before, refined = answers(classifier), answers(classifier, transductive=True)
    assert differ(answers(model.adapt(images(6, 2), LABELS)), before)
    assert differ(answers(shaken(model).adapt(SUPPORT, LABELS)), before)
    model.float()
    close(answers(classifier), before)
    close(answers(classifier, transductive=True), refined)


@pytest.mark.parametrize("method", [Dropout, DropConnect, DropBlock, StochasticDepth, Standout])
@pytest.mark.parametrize("folder", ["tiny_resnet", "tiny_dinov2"])
def test_monte_carlo_methods(request, folder, method):
    classifier = build(request.getfixturevalue(folder)).adapt(SUPPORT, LABELS)
    # DINOv2's one convolution is its first layer.
    place = {"placement": "all", "exempt_input": method is not DropBlock}
    plain = answers(classifier)
    noisy = {"samples": 3, "noise": method(rate=0.5, **place)}
    sampled = answers(classifier, **noisy)
    assert classifier.predict(QUERY, **noisy).mutual_information.min() > 0
    assert differ(answers(classifier, seed=1, **noisy), sampled)
    assert differ(answers(classifier, readapt=True, **noisy), sampled)
    close(answers(classifier, QUERY[1:], **noisy), sampled[1:])
    for readapt in (False, True):
        close(answers(classifier, samples=2, noise=method(rate=0, **place), readapt=readapt), plain)
    close(answers(classifier), plain)


@pytest.mark.parametrize("head", HEADS)
def test_the_last_placement_drops_the_features_that_enter_the_head(tiny_resnet, head):
    classifier = build(tiny_resnet, head=head, taps=False).adapt(SUPPORT, LABELS)
    runs = []
    classifier.task.embedder.backbone.net.conv1.register_forward_hook(lambda _, x, y: runs.append(len(y)))
    plain = classifier.predict(QUERY)
    sampled = classifier.predict(QUERY, samples=5, noise=Dropout(rate=0.3, placement="last"))
    assert runs.count(len(QUERY)) == 2
    close(sampled.novelty, plain.novelty)
    assert differ(sampled.log_probs, plain.log_probs)


def test_readapting_sends_the_support_set_through_the_same_noisy_network(tiny_resnet):
    classifier = build(tiny_resnet, head="prototype").adapt(SUPPORT[:3], [0, 1, 2])
    noise = Dropout(rate=0.7, placement="all", exempt=("head",))
    assert classifier.predict(SUPPORT[:3], samples=4, noise=noise).labels != [0, 1, 2]
    assert classifier.predict(SUPPORT[:3], samples=4, noise=noise, readapt=True).labels == [0, 1, 2]


@pytest.mark.parametrize("head", HEADS)
def test_transductive_answers_use_the_other_queries_but_not_their_order(tiny_resnet, head):
    classifier = build(tiny_resnet, head=head, taps=False).adapt(SUPPORT, LABELS)
    refined = answers(classifier, transductive=True)
    assert differ(answers(classifier, QUERY[:2], transductive=True), refined[:2])
    close(answers(classifier, QUERY.flip(0), transductive=True), refined.flip(0))
    assert len(classifier.predict([])) == len(classifier.predict(QUERY[:0], transductive=True)) == 0


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, iter])
@pytest.mark.parametrize("names", [(70, -3, 2**40), ("wren", "émeu", "10")])
def test_labels_come_back_as_given(model, container, names):
    names = (5, 1, 3) if container is torch.tensor and isinstance(names[0], str) else names
    given = [names[k] for k in LABELS]
    classifier = model.adapt(SUPPORT, container(given))
    prediction = classifier.predict(SUPPORT)
    assert classifier.classes == prediction.classes == sorted(names)
    assert list(prediction.labels) == given == [classifier.classes[k] for k in prediction.probs.argmax(1)]
    assert type(prediction.labels) is (list if container is iter else type(container(given)))
    assert getattr(classifier.predict([]).labels, "dtype", None) == getattr(prediction.labels, "dtype", None)


@pytest.mark.parametrize("side", [SIDE, 33])
def test_every_form_of_the_same_images_agrees(model, classifier, tmp_path, side):
    tensor = (images(3, side=side).sigmoid() * 255).byte()
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in tensor]
    paths = [tmp_path / f"{i}.png" for i in range(3)]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    small = np.stack([picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR) for picture in pictures])
    floats = torch.tensor((small / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).permute(0, 3, 1, 2)
    backwards = tensor.flip(3).numpy()[..., ::-1]
    forms = [tensor, list(tensor), tensor.numpy(), backwards, list(backwards), pictures, paths, list(floats)]
    expected, adapted = answers(classifier, floats), answers(model.adapt(floats, [0, 1, 1]))
    for form in [*forms, np.array(list(map(str, paths)))]:
        close(answers(classifier, iter(form) if isinstance(form, list) else form), expected)
        close(answers(model.adapt(form, [0, 1, 1])), adapted)
    close(answers(classifier, str(paths[0])), expected[:1])
    close(answers(classifier, tensor[:, :1]), answers(classifier, tensor[:, [0, 0, 0]]))


@pytest.mark.parametrize(
    ("support", "labels", "message"),
    [
        (SUPPORT, LABELS[:5], "6 support images but 5 labels"),
        ([], [], "at least two classes"),
        (SUPPORT, [0, 1, 0, 1, 0, "a"], "all integers or all strings"),
        (SUPPORT, torch.tensor(LABELS) + 0.5, "an integer or a string"),
        (SUPPORT, torch.tensor(1), r"shape \[N\]"),
        (SUPPORT, np.ones((6, 6), dtype=int), r"shape \[N\]"),
        (SUPPORT, "abcabc", "a list, an array or a tensor"),
        (SUPPORT[:2], {"cat", "dog"}, "not set"),
        ({"cat.png", "dog.png"}, [0, 1], "not set"),
        ({"cat.png": 0, "dog.png": 1}, [0, 1], "not dict"),
        (None, LABELS, "not NoneType"),
        ([1, 2], [0, 1], "not int"),
        (SUPPORT.permute(0, 2, 3, 1), LABELS, "leave out any normalisation"),
        (SUPPORT.long(), LABELS, "must lie in 0...255"),
        (np.array([b"cat.png", b"dog.png"]), [0, 1], "not an image"),
        (SUPPORT / 0, LABELS, "NaN or infinite"),
        (["absent.png"] * 2, [0, 1], "absent.png: no such file"),
    ],
)
def test_bad_support_sets(model, support, labels, message):
    with pytest.raises(ValueError, match=message):
        model.adapt(support, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "at least 1"),
        ({"readapt": True}, "samples above 1"),
        ({"noise": Dropout()}, "samples above 1"),
        ({"samples": 2, "transductive": True}, "can't be combined"),
    ],
)
def test_bad_options(classifier, options, message):
    with pytest.raises(ValueError, match=message):
        classifier.predict(QUERY, **options)


def test_sets_hold_the_truth_about_as_often_as_asked(tiny_resnet):
    def draw(count, seed):
        labels = torch.arange(count) % 4
        return images(count, seed, 16) + 0.5 * images(4, 9, 16)[labels], labels

    query, labels = draw(200, 2)
    prediction = build(tiny_resnet, adaptation="none", head="ridge").adapt(*draw(120, 1)).predict(query)
    accuracy = float((prediction.labels == labels).double().mean())
    assert accuracy < 0.8
    for coverage in (0.6, 0.9):
        sets = prediction.sets(coverage)
        covered = np.mean([label in each for label, each in zip(labels.tolist(), sets, strict=True)])
        # A set always holds the top label, so it covers at least as often as that is right.
        assert covered == pytest.approx(max(coverage, accuracy), abs=0.1)
        assert all(each[0] == label for each, label in zip(sets, prediction.labels, strict=True))


def test_sets_warn_when_the_support_set_is_too_small(model, classifier):
    with pytest.warns(UserWarning, match="takes 9 images in classes of two or more, and it has 5"):
        classifier.predict(QUERY).sets(0.9)
    prediction = model.adapt(SUPPORT[:3], [0, 1, 2]).predict(QUERY)
    with pytest.warns(UserWarning, match="it has 0"):
        sets = prediction.sets(0.8)
    for probs, each in zip(prediction.probs, sets, strict=True):
        assert each[0] == probs.argmax() and probs[each].sum() >= 0.8
    with pytest.raises(ValueError, match="between 0 and 1"):
        prediction.sets(90)


def test_an_ensemble_is_the_mixture_of_its_members(model, classifier, tiny_dinov2):
    other = build(tiny_dinov2)
    each = [classifier.predict(QUERY), other.adapt(SUPPORT, LABELS).predict(QUERY)]
    adapted = Ensemble([model, other]).adapt(iter(SUPPORT), iter(LABELS))
    prediction = adapted.predict(iter(QUERY))
    assert adapted.classes == [0, 1, 2] and len(prediction.sets(0.5)) == 3
    close(prediction.probs, (each[0].probs + each[1].probs) / 2)
    close(prediction.mutual_information, prediction.entropy - (each[0].entropy + each[1].entropy) / 2)
    assert differ(adapted.predict(QUERY, samples=2).probs, prediction.probs)
    for members in ([], ["model.safetensors"]):
        with pytest.raises(ValueError, match="an ensemble"):
            Ensemble(members)
