import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageColor, ImageDraw

from episodes import DataError
from episodes.finding import find_images
from episodes.images import read_image, resize_image

pillow_heif.register_heif_opener()  # for saving
GREY = np.kron(np.array([[0, 60, 120], [180, 220, 255]], np.uint8), np.ones((16, 16), np.uint8))
CLEAN = Image.fromarray(GREY).convert("RGB")


def error(image, expected=CLEAN):
    assert image.mode == "RGB" and image.size == expected.size
    return np.abs(np.asarray(image, float) - np.asarray(expected)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "bmp", "gif", "ppm", "heic"])
def test_formats_are_told_by_content(tmp_path, suffix):
    CLEAN.save(tmp_path / f"a.{suffix}", quality=95) if suffix != "tiff" else CLEAN.save(tmp_path / "a.tiff")
    wrong = (tmp_path / f"a.{suffix}").rename(tmp_path / "写真.JPEG")
    assert error(read_image(wrong)) < 1.5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a.{suffix}"
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif.tobytes())
    assert error(read_image(path)) < 3
    assert error(read_image(read_image(path))) < 3
    with Image.open(path) as opened:
        assert error(read_image(opened)) < 3
        assert error(read_image(opened)) < 3


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", "<u2"), ("tiff", "<u2"), ("tiff", ">u2"), ("pgm", "<u2")]
)
def test_sixteen_bits_are_rescaled(tmp_path, suffix, dtype):
    Image.fromarray((GREY.astype(int) * 257).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert error(read_image(tmp_path / f"a.{suffix}")) == 0


def test_float_pixels_are_rescaled(caplog):
    assert error(read_image(Image.fromarray(GREY / np.float32(255)))) == 0
    assert not caplog.text
    assert np.ptp(read_image(Image.fromarray(GREY * np.float32(7)))) == 255


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tiff"), ("P", "png"), ("L", "png")])
def test_other_modes(tmp_path, mode, suffix):
    (CLEAN.quantize() if mode == "P" else CLEAN.convert(mode)).save(tmp_path / f"a.{suffix}")
    assert error(read_image(tmp_path / f"a.{suffix}")) < 1.5


def test_one_bit(tmp_path):
    Image.fromarray(GREY > 128).save(tmp_path / "a.png")
    assert np.array_equal(np.asarray(read_image(tmp_path / "a.png"))[..., 0], (GREY > 128) * 255)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_black_ink_on_a_clear_ground(tmp_path, mode):
    ink = Image.new(mode, CLEAN.size)
    ink.putalpha(Image.fromarray(255 - GREY))
    ink.save(tmp_path / "a.png")
    assert error(read_image(tmp_path / "a.png")) == 0


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "gif"), ("RGBA", "tif")]
)
@pytest.mark.parametrize(
    ("fill", "outline", "ground"),
    [("white", None, 0), ("#f4f4f4", None, 0), ("white", "black", 255), ("gray", None, 255)],
)
def test_a_shape_on_a_clear_ground_never_vanishes(tmp_path, mode, suffix, fill, outline, ground):
    icon = Image.new("RGBA", (32, 32), (255, 255, 255, 0))
    ImageDraw.Draw(icon).ellipse((4, 4, 28, 28), fill, outline)
    icon.putpixel((16, 16), (0, 0, 0, 255))
    icon.convert(mode).save(tmp_path / f"a.{suffix}")
    read = read_image(tmp_path / f"a.{suffix}")
    assert (read.getpixel((0, 0)), read.getpixel((12, 12))) == ((ground,) * 3, ImageColor.getrgb(fill))


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_a_clear_palette_entry(tmp_path, suffix):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 9, 0, 0])
    image.save(tmp_path / f"a.{suffix}", transparency=0)
    assert np.asarray(read_image(tmp_path / f"a.{suffix}")).tolist() == [[[255, 255, 255], [9, 0, 0]]]


@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_corrupt_file_is_named(tmp_path, kept):
    path = tmp_path / "cut.jpg"
    CLEAN.save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DataError, match=r"cut\.jpg: corrupt"):
        read_image(path)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = tmp_path / "huge.png"
    CLEAN.save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"huge\.png.*limit.*80,000,000"):
        read_image(path)


def test_postscript_is_never_interpreted(tmp_path):
    CLEAN.save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(DataError, match="not an image in one of"):
        read_image(tmp_path / "a.jpg")


def test_finding_images(tmp_path):
    wanted = ["a/deep/1.PNG", "b.dat", "c", "d.jpg"]
    junk = ["._d.jpg", "__MACOSX/d.jpg", ".ipynb_checkpoints/d.jpg", "Thumbs.db", ".DS_Store"]
    for name in wanted + junk:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        CLEAN.save(tmp_path / name, "PNG")
    (tmp_path / "notes.txt").write_text("P1 is the first plate")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / name for name in wanted]


def test_only_the_default_resize_antialiases():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (9, 5))[:, :9])
    smooth, sampled = resize_image(stripes, 3), resize_image(stripes, 3, "meta-dataset")
    assert (smooth.shape, smooth.dtype) == (sampled.shape, sampled.dtype) == ((3, 3, 3), torch.uint8)
    assert smooth.min() > 80
    assert sampled.max() == 0  # aligned corners land on columns 0, 4 and 8
