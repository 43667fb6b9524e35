"""Heat maps through every family of transformers. Their weights are random, and so is the sign."""

import pytest
import torch

from cnaps import CNAPs

FAMILIES = ["dinov2", "registers", "dinov3", "siglip", "naflex", "clip", "vit", "timm", "timm averaging"]


@pytest.mark.parametrize(("name", "fast"), [*((name, False) for name in FAMILIES), ("siglip", True)])
def test_the_patch_that_decides_stands_out(family, name, fast):
    model = CNAPs(family(name)[0], "none", "evidence", image_size=32)
    model.fast = fast
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(120, 136, (32, 3, 32, 32), generator=generator, dtype=torch.uint8)
    labels, places = torch.arange(32) % 2, torch.randint(4, (32, 2), generator=generator)
    for image, label, (row, column) in zip(images, labels, 8 * places, strict=True):
        image[:, row : row + 8, column : column + 8] = 255 * (torch.arange(3) == label)[:, None, None]
    maps = model.adapt(images[:22], labels[:22], groups=range(22)).explain(images[22:])
    patches = torch.nn.functional.avg_pool2d(maps.abs(), 8)
    deciding = patches[range(10), places[22:, 0], places[22:, 1]]
    assert (deciding / patches.mean((1, 2))).mean() > 1.25  # any other patch is near 1
