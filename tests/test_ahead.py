import threading

import pytest
import torch
from PIL import Image

from cnaps import Preprocessing
from cnaps.features.pixels import Pixels
from episodes.batches import decode_soon, one_ahead
from episodes.errors import DataError


def test_parts_that_are_decoded_ahead_are_the_plain_ones(birds):
    files = sorted(birds.glob("test/*/0.png"))
    opened = [Image.open(file).convert("RGB") for file in files]
    mixed, plain = (
        Pixels(images, Preprocessing(16), torch.zeros(1)) for images in ([*files[:7], *opened[7:]], opened)
    )
    parts = mixed.raw_parts([slice(0, 5), slice(5, 10), slice(10, 15)])
    assert torch.equal(torch.cat(list(parts)), plain.raw(slice(None)))


def test_an_unreadable_image_fails_its_own_part(birds):
    pixels = Pixels([next(birds.glob("test/*/0.png")), "absent.png"], Preprocessing(16), torch.zeros(1))
    parts = pixels.raw_parts([slice(0, 1), slice(1, 2)])
    assert next(parts).shape == (1, 3, 16, 16)
    with pytest.raises(DataError, match="absent.png"):
        next(parts)


def test_only_files_go_to_another_thread():
    of_file, of_bytes = decode_soon(lambda _: threading.current_thread(), ["a.png", b"bytes"])()
    assert of_file is not threading.current_thread() is of_bytes


def test_one_item_is_made_ahead_and_no_more():
    made = []
    seen = [(item, len(made)) for item in one_ahead(made.append(i) or i for i in range(3))]
    assert seen == [(0, 2), (1, 3), (2, 3)]
