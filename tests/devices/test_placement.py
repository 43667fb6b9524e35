"""Every command on a GPU, or on a stand-in that refuses what a real one would."""

import pytest
import torch

from cnaps.backbones.base import averaged_to
from cnaps.baselines import Baseline
from cnaps.config.parts import known_parts
from cnaps.heads import Head
from cnaps.networks import Encoder
from tests.devices.stand_in import StandIn


def built_in(base):
    return [name for name, part in known_parts(base).items() if part.__module__.startswith("cnaps.")]


FROZEN = "--adaptation none --unfreeze 1"
MODELS = [
    *(f"--head {name} {FROZEN if name in ('maml', 'anil', 'protonet') else ''}" for name in built_in(Head)),
    *(f"--set_encoder {name} --head ridge" for name in built_in(Encoder)),
    "--adaptation film-ar --norm task --head ridge --tasks_per_step 2",
    "--memory lite --lite_images 2 --head ridge --calibration task",
    "--samples 2 --head ridge --noise.method DropBlock",
    "--head evidence --set_encoder labelled --amounts 0 1 --calibration task --backbone {dinov2}",
]


def test_the_stand_in_refuses_what_a_gpu_would():
    with StandIn():
        here, there = torch.ones(2), torch.ones(2).to("mps")
        assert (there * here[0])[here.long()].device.type == "mps" and there.cpu().numpy().sum() == 2
        for mistake in (there.double, there.numpy, lambda: here + there, lambda: here[there.long()]):
            with pytest.raises((TypeError, RuntimeError), match="GPU|MPS"):
                mistake()


def test_pooling_to_any_size_is_the_same_there():
    images = torch.randn(2, 3, 50, 31, generator=torch.Generator().manual_seed(0))
    with StandIn():
        pooled = averaged_to(images.to("mps"), 42).cpu()
    torch.testing.assert_close(pooled, torch.nn.functional.adaptive_avg_pool2d(images, 42))


@pytest.mark.parametrize("parts", MODELS)
def test_every_part_trains_and_predicts(on_gpu, tiny_resnet, tiny_dinov2, birds, few, parts):
    shape = "--image_size 24 --way 3 --shot 2 --resplits 1 --valid_tasks 1 --workers 0 --calibration global"
    parts = parts.format(dinov2=tiny_dinov2)
    on_gpu(f"train --data {birds} --backbone {tiny_resnet} {shape} --steps 1 {parts} --out run")
    on_gpu(f"predict --model run --support {few} --query {few}/a --out a.csv --save a.safetensors")
    on_gpu(
        f"predict --classifier a.safetensors --query {few}/a --out b.csv --samples 2 --noise.method Dropout"
    )


def test_every_way_to_answer(on_gpu, tiny_resnet, birds, few):
    on_gpu(
        f"train --data {birds} --backbone {tiny_resnet} --image_size 24 --steps 0 --valid_tasks 0 --out run"
    )
    baselines = " ".join(set(built_in(Baseline)) - {"zero-shot", "tip-adapter"})
    tasks = (
        f"--model run --data {birds} --way 3 --shot 2 --query 2 --tasks 1 --outsiders 2 --overwrite --out out"
    )
    for flags in (f"--baseline {baselines}", "--transductive", "--samples 2 --readapt"):
        on_gpu(f"evaluate {tasks} {flags}")
    on_gpu(f"evaluate {tasks} --steps 1 --pile")
    on_gpu(f"suggest --model run --support {few} --query {birds}/test/test_0 --count 2 --out next.csv")
    on_gpu(f"predict --model run --support {few} --query {few}/a --steps 1 --overlays maps")
    on_gpu(f"predict --model run run --support {few} --query {few}/a --out a.csv --gallery a.html")
