"""Each documented path gives the CPU's answers on a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from cnaps import Classifier, CNAPs
from cnaps.commands.main import main
from cnaps.training import Callback
from cnaps.uncertainty import Dropout, Exits
from tests.devices.stand_in import StandIn
from tests.test_real_support_sets import glyphs

(SUPPORT, LABELS), (QUERY, _) = glyphs([4] * 3, 0, 4), glyphs([4] * 3, 100, 4)
ONE_SHOT = glyphs([1] * 3, 0, 4)
GP = {"head": "gp", "set_encoder": "labelled", "generator": "shared", "amounts": (0, 1)}


def answers(prediction):
    return prediction.probs, prediction.novelty, prediction.mutual_information


def stepped(model):
    classifier = model.adapt(SUPPORT, [0, 1, 2] * 4, steps=2)  # labels that it can't tell apart yet
    assert classifier.task.embedder.untuned
    return answers(classifier.predict(QUERY))


PATHS = {
    "adapt": lambda model: answers(model.adapt(SUPPORT, LABELS).predict(QUERY)),
    "groups and copies": lambda model: answers(
        model.adapt([*SUPPORT, *SUPPORT], LABELS.repeat(2), groups=[n % 12 // 2 for n in range(24)]).predict(
            QUERY
        )
    ),
    "a grey tensor": lambda model: answers(
        model.adapt(SUPPORT, LABELS).predict(model.pixels(QUERY).raw(slice(4))[:, :1])
    ),
    "steps": stepped,
    "pile": lambda model: answers(model.adapt(*ONE_SHOT, pile=QUERY).predict(QUERY)),
    "transductive": lambda model: answers(model.adapt(*ONE_SHOT).predict(QUERY, transductive=True)),
    "update": lambda model: answers(model.adapt(*ONE_SHOT).update(SUPPORT[1:], LABELS[1:]).predict(QUERY)),
    "suggest": lambda model: torch.tensor(
        model.adapt(SUPPORT, LABELS).suggest(QUERY, 2) + model.suggest(QUERY, 2)
    ),
    "dropout": lambda model: answers(
        model.adapt(SUPPORT, LABELS).predict(QUERY, 2, noise=Dropout(), readapt=True)
    ),
    "exits": lambda model: answers(model.adapt(SUPPORT, LABELS).predict(QUERY, 2, noise=Exits())),
    "heat maps": lambda model: [
        each / each.abs().max() for each in model.adapt(SUPPORT, LABELS).explain(QUERY[:2], 0)
    ],
}


def agree(got, expected, tolerance=0.02):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(params=["resnet", "transformer"])
def new_model(request, tiny_resnet, tiny_dinov2):
    def build():
        model = CNAPs(tiny_resnet, image_size=32) if request.param == "resnet" else CNAPs(tiny_dinov2, **GP)
        model.precision = "float32"
        return model

    return build


@pytest.mark.parametrize("path", PATHS)
def test_a_path_gives_the_cpus_answers(new_model, device, there, path):
    expected, model = PATHS[path](new_model()), new_model()
    with there():
        got = PATHS[path](model.to(device))
    agree(got, expected)


@pytest.mark.parametrize("labels", [["good"] * 12, [["a"], [], ["a", "b"]] * 4, None])
def test_other_kinds_of_task_give_the_cpus_answers(new_model, device, there, labels):
    def answered(model):
        made = model.regress(SUPPORT, LABELS) if labels is None else model.adapt(SUPPORT, labels)
        prediction = made.update(QUERY[:1], labels[:1] if labels else [0]).predict(QUERY)
        return prediction.novelty, made.held_out.logits, model.find(SUPPORT[:3], QUERY)

    expected, model = answered(new_model()), new_model()
    with there():
        got = answered(model.to(device))
    agree(got, expected)


def test_a_shipped_model_at_the_default_precision_with_an_early_exit(device, there):
    def labelled(model):
        model.image_size, model.fast = 128, True
        classifier = model.adapt(*glyphs([5] * 3, 0, 2))
        assert classifier.early_exit
        return classifier.predict(glyphs([4] * 3, 100, 1)[0]).probs

    expected, model = labelled(CNAPs.pretrained("resnet18")), CNAPs.pretrained("resnet18")
    with there():
        got = labelled(model.to(device))
    agree(got, expected, 0.1)  # bfloat16 keeps two digits


@pytest.mark.parametrize("fast", [False, True])
def test_the_default_model_at_the_default_precision(real_device, fast):
    if not real_device:
        pytest.skip("the stand-in has no bfloat16")

    def labelled(device):
        model = CNAPs.pretrained().to(device)
        model.fast = fast
        classifier = model.adapt(*glyphs([4] * 3, 0, 1))
        assert bool(classifier.early_exit) == fast
        return answers(classifier.predict(QUERY))

    agree(labelled(real_device), labelled("cpu"), 0.1)


def test_files_move_between_the_devices(new_model, device, there, tmp_path):
    classifier, model = new_model().adapt(SUPPORT, LABELS), new_model()
    expected = classifier.predict(QUERY).probs
    classifier.save(tmp_path / "from cpu")
    with there():
        model.to(device).adapt(SUPPORT, LABELS).save(tmp_path / "from gpu")
        model.save(tmp_path / "model")
        got = Classifier.load(tmp_path / "from cpu", device=device).predict(QUERY).probs
    agree(got, expected, 0.1)  # a loaded classifier runs in bfloat16 on CUDA
    agree(Classifier.load(tmp_path / "from gpu").predict(QUERY).probs, expected)
    agree(CNAPs.load(tmp_path / "model").adapt(SUPPORT, LABELS).predict(QUERY).probs, expected)


class StopsOnce(Callback):
    is_armed = False

    def on_checkpoint(self, run, path):
        if StopsOnce.is_armed:
            StopsOnce.is_armed = False
            raise KeyboardInterrupt


@pytest.fixture
def training(tiny_resnet, birds):
    shape = (
        "--image_size 24 --way 3 --shot 2 --steps 4 --tasks_per_step 2 --checkpoint_every 2 --valid_tasks 0"
    )
    return f"--data {birds} --backbone {tiny_resnet} {shape} --workers 0 --precision float32".split()


def losses(run):
    lines = map(json.loads, (Path(run) / "log.jsonl").read_text().splitlines())
    return torch.tensor([line["loss"] for line in lines if "loss" in line])


def test_a_run_that_is_stopped_and_resumed_has_the_cpus_losses(training, on_gpu, device, there):
    assert main(["train", *training, "--out", "cpu", "--device", "cpu"]) == 0
    StopsOnce.is_armed = True
    with there():
        assert (
            main(["train", *training, "--callbacks", "StopsOnce", "--out", "gpu", "--device", device]) == 130
        )
    assert len(losses("gpu")) < len(losses("cpu")) == 4
    on_gpu("train --out gpu --resume")
    agree(losses("gpu"), losses("cpu"))


def test_torchrun_has_the_cpus_losses(training, real_device, tmp_path):
    if not real_device:
        pytest.skip("another process has no stand-in: test_processes.py runs torchrun on the CPU")
    kind = torch.device(real_device).type
    # With one GPU, both ranks would have to share it, which NCCL refuses.
    ranks = min(torch.cuda.device_count(), 2) if kind == "cuda" else 2
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).parents[2] / "scripts" / "train.py"
    flags = [*training, "--device", kind, "--out", tmp_path / "gpu"]
    subprocess.run([*launcher, f"--nproc-per-node={ranks}", script, *flags], check=True)
    assert main(["train", *training, "--out", str(tmp_path / "cpu"), "--device", "cpu"]) == 0
    agree(losses(tmp_path / "gpu"), losses(tmp_path / "cpu"))


def test_predicting_never_waits_for_the_device_between_chunks(new_model):
    model, waits = new_model(), []
    with StandIn() as stand_in:
        classifier = model.to("mps").adapt(SUPPORT, LABELS)
        for classifier.chunk_size in (12, 2):
            before = stand_in.waits
            classifier.predict(QUERY)
            waits.append(stand_in.waits - before)
    assert waits[0] == waits[1] > 0


@pytest.mark.parametrize("path", PATHS)
def test_a_users_autocast_leaves_the_heads_in_float32(new_model, path):
    expected, model = PATHS[path](new_model()), new_model()
    with torch.autocast("cpu", torch.bfloat16):
        agree(PATHS[path](model), expected, 1e-5)


class Tf32(TorchFunctionMode):
    """Matrix products keep ten bits of their factors, as under `set_float32_matmul_precision("high")`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "__matmul__", "addmm", "addmm_", "linear"):
            factors = slice(0, 2) if function.__name__ == "linear" else slice(len(args) - 2, None)
            args = list(args)
            args[factors] = [self.rounded(each) for each in args[factors]]
        return function(*args, **kwargs or {})

    @staticmethod
    def rounded(values):
        if values.dtype != torch.float32:
            return values
        return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def test_the_solver_stands_tf32():
    model = CNAPs.pretrained("resnet18")
    support = glyphs([30] * 4, 0, 4)
    expected = model.adapt(*support).predict(QUERY).probs
    with Tf32():
        got = model.adapt(*support).predict(QUERY).probs
    assert not got.equal(expected)
    agree(got, expected)


def test_convolutions_leave_tf32_for_as_long_as_we_run(tiny_resnet, monkeypatch):
    model, seen = CNAPs(tiny_resnet, image_size=32), set()
    model.backbone.net.conv1.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    model.adapt(SUPPORT, LABELS).predict(QUERY), model.embed(QUERY), model.suggest(QUERY, 2)
    assert seen == {False} and torch.backends.cudnn.allow_tf32


def test_embedding_and_suggesting_ignore_a_users_autocast(new_model):
    model, pile = new_model(), glyphs([12] * 5, 0, 4)[0]
    with torch.autocast("cpu", torch.bfloat16):
        features, picks = model.embed(pile), model.suggest(pile, 20)
    assert features.equal(model.embed(pile)) and picks == model.suggest(pile, 20)
