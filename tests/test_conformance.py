"""The original implementation's outputs on seeded weights, reproduced through its checkpoint format."""

import json
import re
import runpy

import pytest
import torch
from torch.nn import functional as F

from cnaps import CNAPs
from cnaps.compute.chunks import Chunks

OUR_NAMES = {"classifier_adaptation_network": "head", "feature_extractor": "blend_weights"}
PARTS = {
    "none": ("none", "linear-original", "batch"),
    "film": ("film", "linear-original", "batch"),
    "film_ar": ("film-ar", "linear-original", "batch"),
    "film_tasknorm": ("film", "linear-original", "task"),
    "simple_cnaps": ("film", "mahalanobis", "batch"),
}
PRESETS = {
    "film": "cnaps",
    "film_ar": "cnaps-ar",
    "film_tasknorm": "cnaps-tasknorm",
    "simple_cnaps": "simple-cnaps",
}


def with_tied_gates(state):
    """The weights that Simple CNAPS really held when it produced its case's numbers.

    It builds a block's four gates on one tensor. On a CPU they stay one, and loading leaves the values of
    the last, β₂'s, in all four. Moving to a GPU parts them, so a trained checkpoint has four of its own,
    and `CNAPs.load` must not tie them.
    """
    return {key: state[re.sub(r"(gamma|beta)\d_regularizers", "beta2_regularizers", key)] for key in state}


@pytest.mark.parametrize("name", PARTS)
def test_matches_the_original(shared, tmp_path, name):
    folder = shared / "conformance" / "original"
    build = runpy.run_path(folder / "build.py")
    case = json.loads((folder / f"{name}.json").read_text())
    expected = case["expected"]
    path = tmp_path / "fully_trained.pt"
    state = build["state_dict"](case)
    torch.save(with_tied_gates(state) if name == "simple_cnaps" else state, path)
    model = CNAPs.load(path)
    if name in PRESETS:  # the rest of the test runs on the preset, with the checkpoint's weights
        weights, model = model.state_dict(), CNAPs.preset(PRESETS[name], path)
        model.load_state_dict(weights)
    path.unlink()
    assert (model.architecture.adaptation, model.architecture.head, model.architecture.norm) == PARTS[name]

    labels = case["support_labels"]
    support = build["images"](case["support_seed"], labels)
    query = build["images"](case["query_seed"], case["query_labels"])
    wanted = torch.tensor(expected["logits"])
    tolerance = 1e-4 * float(wanted.abs().max())

    logits = model(support, labels, query)[0]
    torch.testing.assert_close(logits.detach(), wanted, rtol=0, atol=tolerance)
    loss = F.cross_entropy(logits, torch.tensor(expected["loss_labels"]), reduction="sum")
    assert loss.item() == pytest.approx(expected["loss"], rel=1e-3)
    loss.backward()
    norms = {
        part: torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
        for part, module in model.named_children()
    }
    wanted_norms = {OUR_NAMES.get(part, part): norm for part, norm in expected["gradient_norms"].items()}
    assert {part: norm.item() for part, norm in norms.items() if norm} == pytest.approx(
        wanted_norms, rel=1e-2
    )

    model.chunk_size = 4
    classifier = model.adapt(support, labels)
    predicted = classifier.predict(query).log_probs
    torch.testing.assert_close(predicted, wanted.log_softmax(1), rtol=0, atol=2 * tolerance)
    assert model.penalty().item() == pytest.approx(expected.get("penalty", 0), rel=1e-5)
    if name == "none":
        assert model.set_encoder is None
        return
    with torch.no_grad():
        assert model.set_encoder(support, Chunks(4)).tolist() == pytest.approx(expected["z_G"], abs=1e-4)
    film = classifier.task.embedder.film
    assert film[0][0].gamma[:8].tolist() == pytest.approx(expected["first_gamma"], abs=1e-4)
    assert film[-1][-1].beta[:8].tolist() == pytest.approx(expected["last_beta"], abs=1e-4)
