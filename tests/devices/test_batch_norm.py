"""Before torch 2.14, batch norm's backward on MPS is wrong unless its input is contiguous."""

import torch
from torch import nn

from cnaps import CNAPs
from tests.test_own_loop import TASK


def test_batch_norms_get_contiguous_maps_where_gradients_flow(tiny_resnet, device, there):
    model, seen = CNAPs(tiny_resnet, image_size=64), []
    for norm in model.backbone.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.register_forward_hook(
                lambda _, x, y: seen.append(x[0].is_contiguous()) if y.grad_fn else None
            )
    model(*TASK)
    assert not all(seen)  # the CPU keeps the quicker layout
    seen.clear()
    with there():
        model.to(device)(*TASK)
    assert seen and (all(seen) or torch.device(device).type != "mps")
