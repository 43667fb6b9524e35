"""Deep, signed, float and many-paged images, broken metadata, and errors that name their cause."""

import io
import struct
import subprocess
import sys
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from episodes import DataError, open_dataset
from episodes.images import read_image

RAMP = np.arange(256).reshape(16, 16)


def read(path, **options):
    return np.asarray(open_dataset(([path], [0]), **options)[0][0]).astype(int)


def by_hand(data, bits, kind=1):
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: 16, 279: len(data), 339: kind}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ((RAMP - 128).astype("i1"), {}),
        ((RAMP * 257 - 32768).astype(">i2"), {}),
        ((RAMP * 257).astype("u2"), {"compression": "zlib", "tile": (16, 16)}),
        ((RAMP * 257).astype("u4"), {"bigtiff": True}),
        ((RAMP / 255).astype("f2"), {}),
        (RAMP / 255, {}),
        ((255 - RAMP).astype("u1"), {"photometric": "miniswhite"}),
        ((65535 - RAMP * 257).astype("u2"), {"photometric": "miniswhite"}),
        (np.dstack([RAMP / 255] * 3).astype("f4"), {"photometric": "rgb"}),
        (np.stack([RAMP * 257] * 3).astype("u2"), {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_a_type_is_read_over_its_whole_range(tmp_path, caplog, values, options):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert (read(tmp_path / "a.tif") == RAMP[..., None]).all() and not caplog.text


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_declared_bits_set_the_range(bits):
    text = "".join(f"{value:0{bits}b}" for value in np.rint(RAMP * (2**bits - 1) / 255).astype(int).flat)
    assert (read(by_hand(int(text, 2).to_bytes(len(text) // 8), bits)) == RAMP[..., None]).all()


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_what_pillow_compressed(tmp_path, dtype):
    Image.fromarray((RAMP * (257 if dtype == "u2" else 1 / 255)).astype(dtype)).save(
        tmp_path / "a.tif", compression="tiff_lzw"
    )
    assert (read(tmp_path / "a.tif") == RAMP[..., None]).all()


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_twelve_bits_in_sixteen_get_their_own_range_unless_one_is_set(tmp_path, caplog, suffix):
    Image.fromarray((RAMP * 16).astype("u2")).save(path := tmp_path / f"a.{suffix}")
    assert (read(path, value_range=(0, 4080)) == RAMP[..., None]).all()
    assert read(path, value_range=(16, 32))[0, :4, 0].tolist() == [0, 0, 255, 255]
    assert np.abs(read(path) - RAMP[..., None]).max() <= 1 and not caplog.text
    with pytest.raises(DataError, match="value_range takes"):
        read(path, value_range=(5, 5))


@pytest.mark.parametrize("fault", ["nan", "no data", "hot pixel"])
def test_missing_and_hot_pixels_leave_the_range_alone(tmp_path, fault):
    values = np.kron(RAMP * 10.0 - 1000, np.ones((4, 4))).astype("f4")
    values[0, : 1 if fault == "hot pixel" else 30] = {"nan": np.nan, "no data": -9999, "hot pixel": 1e6}[
        fault
    ]
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999", True)])
    assert np.abs(read(tmp_path / "a.tif")[2::4, ::4, 0] - RAMP).max() <= 1


def test_a_datasets_images_share_one_range_in_any_order():
    dim, bright = ((RAMP * gain).astype("u2") for gain in (4, 16))
    for order in ([0, 1], [1, 0]):
        dataset = open_dataset(([dim, bright], [0, 1]))
        assert sorted(np.asarray(dataset[index][0]).max() for index in order) == [64, 255]


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("CYX", {"imagej": True, "metadata": {"axes": "CYX"}}),
        ("CYX", {"ome": True, "metadata": {"axes": "CYX"}, "compression": "lzw"}),
        ("ZCYX", {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        ("CYX", {"planarconfig": "separate", "photometric": "minisblack"}),
        ("YXC", {"planarconfig": "contig", "photometric": "minisblack"}),
        ("CYX", {}),
        ("YXC", {}),
    ],
)
def test_channels_are_found_by_their_axis(tmp_path, axes, options):
    planes = np.stack([np.roll(RAMP, k, 0) * 257 for k in range(5)]).astype("u2")
    stored = {"CYX": planes, "YXC": planes.transpose(1, 2, 0), "ZCYX": np.stack([planes, 0 * planes])}[axes]
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert (read(tmp_path / "a.tif", channels=[4, 0, 2]) == planes[[4, 0, 2]].transpose(1, 2, 0) // 257).all()
    with pytest.raises(DataError, match="no channel 5"):
        read(tmp_path / "a.tif", channels=[5])


def test_a_band_or_a_stain_is_no_transparency(tmp_path):
    colours = np.dstack([RAMP, RAMP.T, 255 - RAMP]).astype("u1")
    for last, expected in (
        (40 + RAMP // 2, colours),
        (255 * (RAMP > 127), np.where(RAMP[..., None] > 127, colours, 255)),
    ):
        tifffile.imwrite(
            tmp_path / "a.tif", np.dstack([colours, last]).astype("u1"), photometric="rgb", extrasamples=[2]
        )
        assert (read(tmp_path / "a.tif") == expected).all()
    assert (read(np.stack([RAMP, RAMP // 32]).astype("u1"))[..., 0] == RAMP).all()


@pytest.mark.parametrize(
    "encode", [imagecodecs.png_encode, partial(imagecodecs.jpegxl_encode, lossless=True)]
)
def test_deep_colours_keep_their_low_bits(encode):
    assert (
        read(encode(np.dstack([RAMP * 4] * 3).astype("u2")), value_range=(0, 1020)) == RAMP[..., None]
    ).all()


def test_a_raw_file_is_never_its_thumbnail(tmp_path, caplog):
    (folder := tmp_path / "a").mkdir()
    Image.new("RGB", (4, 4)).save(folder / "photo.png")
    tifffile.imwrite(
        folder / "shot.dng", np.zeros((4, 4, 3), "u1"), extratags=[(50706, "B", 4, (1, 4, 0, 0), True)]
    )
    assert len(open_dataset(tmp_path)) == 1 and ".dng" in caplog.text
    with pytest.raises(DataError, match="raw file"):
        read_image(folder / "shot.dng")


def test_a_phones_largest_photo_is_decoded_at_a_quarter():
    Image.new("L", (12000, 9000), 90).save(stream := io.BytesIO(), "JPEG")
    assert read_image(stream).size == (3000, 2250)


def test_the_first_page_is_read_aloud(tmp_path, caplog):
    tifffile.imwrite(
        tmp_path / "a.tif", np.stack([RAMP * 257] + [RAMP * 0] * 4).astype("u2"), metadata={"axes": "ZYX"}
    )
    assert (read(tmp_path / "a.tif") == RAMP[..., None]).all()
    assert "only the first of its 5 pages" in caplog.text


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "block", [{"exif": b"Exif\0\0II*\0\xff\xff\xff\xff"}, {"exif": b"Exif\0\0junk"}, {"icc_profile": b"x"}]
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_metadata_leaves_the_pixels(kind, block):
    Image.new("RGB", (8, 4), (200, 200, 200)).save(stream := io.BytesIO(), kind, **block)
    assert np.abs(read(stream) - 200).max() < 3


def test_a_png_text_block_with_a_wrong_checksum():
    Image.new("RGB", (8, 4), "red").save(stream := io.BytesIO(), "PNG")
    data = stream.getvalue()
    assert read(data[:33] + b"\0\0\0\3tEXta\0b0000" + data[33:])[0, 0].tolist() == [255, 0, 0]


def test_rotation_beside_an_odd_tag():
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", 282, 10, 1, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4) + struct.pack("<ii", -1, 0)
    Image.new("RGB", (20, 10)).save(stream := io.BytesIO(), "JPEG", exif=exif)
    assert read_image(stream).size == (10, 20)


def test_errors_name_the_real_cause(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "a.jp2").write_bytes(b"\0\0\0\x0cjP  ")
    (tmp_path / "lfs.png").write_text("version https://git-lfs.github.com/spec/v1")
    with Image.open(tmp_path / "a.png") as closed, (tmp_path / "a.png").open("rb") as file:
        pass
    causes = [(closed, "closed"), (file, "closed"), (tmp_path, "a folder"), (tmp_path / "lfs.png", "LFS")]
    for source, cause in [
        *causes,
        (tmp_path / "a.jp2", "not an image in"),
        ("https://example.com/a.png", "web"),
    ]:
        with pytest.raises(DataError, match=cause) as raised:
            read_image(source)
        assert "corrupt" not in str(raised.value)


def test_only_a_heic_file_needs_pillow_heif(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    code = (
        "import sys; sys.modules['pillow_heif'] = None; from episodes.images import read_image;"
        "print(read_image('a.png').size); read_image('a.heic')"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (
        done.stdout == "(4, 4)\n"
        and "a.heic: reading a HEIC image takes the package pillow-heif" in done.stderr
    )
