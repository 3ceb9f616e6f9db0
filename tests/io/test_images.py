"""Images of every kind against Pillow."""

import io
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_same, awkward_images
from support.jpegs import by_feedline, by_pillow, encoded, outcome, scene

from feedline.core.errors import RowError
from feedline.io.codecs import DecodeOptions, decode, decode_view


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_awkward_file(mode):
    paths = awkward_images()
    assert len(paths) > 240
    contents, decoding = [path.read_bytes() for path in paths], DecodeOptions(mode)
    for path, content, picture in zip(
        paths, contents, by_feedline(contents, decoding=decoding)[0], strict=True
    ):
        image = Image.open(io.BytesIO(content))
        if image.mode.startswith("I;16"):  # Pillow's conversion would clip
            scaled = np.asarray(ImageOps.exif_transpose(image))[..., None] / 257
            assert np.abs(picture - scaled).max() < 1, path
        else:
            assert np.array_equal(picture, by_pillow(content, decoding)), path
        assert picture.shape[2] == decoding.channels
        assert_same(decode(content, decoding), picture)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    pixels, exif = scene(11, 18), Image.Exif()
    exif[274] = orientation
    content = saved(Image.fromarray(pixels), kind, exif=exif, lossless=True)
    assert_same(by_feedline([content])[0], [by_pillow(content)])
    assert_same(by_feedline([content], decoding=DecodeOptions(apply_exif=False))[0], [pixels])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM"])
def test_truncated_files(kind):
    content = saved(Image.fromarray(scene(60, 80)), kind)
    with pytest.raises(RowError, match="Replace the file") as caught:
        by_feedline([content, content[: len(content) // 2], content])
    assert caught.value.row == 1


def test_what_is_no_image():
    assert "empty" in outcome(b"")
    assert "<html>" in outcome(b"<html>Not found</html>")
    assert "float" in outcome(saved(Image.new("F", (4, 4)), "TIFF"))


def test_a_huge_picture_is_refused_before_it_is_allocated():
    content = encoded(scene(16, 16))
    at = content.index(b"\xff\xc0") + 5
    huge = content[:at] + struct.pack(">HH", 60_000, 60_000) + content[at + 4 :]
    outcome(huge)
    tracemalloc.start()
    message, (_, peak) = outcome(huge), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "60,000x60,000, over the limit" in message
    assert peak < 2**20


@pytest.mark.parametrize(
    ("at_least", "scale"), [((20, 20), 8), ((60, 40), 4), ((100, 100), 2), ((300, 9), 1)]
)
def test_reduced_decoding(at_least, scale):
    content = encoded(scene(203, 301), orientation=6)
    image = Image.open(io.BytesIO(content))
    image.draft(None, (301 // scale, 203 // scale))
    (picture,), _ = by_feedline([content], decoding=DecodeOptions(at_least=at_least))
    assert picture.shape == (-(-301 // scale), -(-203 // scale), 3)
    assert_same(picture, np.asarray(ImageOps.exif_transpose(image)))


def test_memory_follows_the_window():
    content = encoded(np.tile(scene(200, 300), (20, 20, 1)), quality=60)
    by_feedline([content], windows=[(0, 0, 8, 8)])
    tracemalloc.start()
    _, counts = by_feedline([content] * 3, windows=[(1000, 2000, 300, 400)] * 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == {"in full": 1, "sought": 2}
    assert peak < 2 * len(content) + 16 * 2**20  # its 24 megapixels would take 72 MB


def test_pillows_own_limit_does_not_refuse_a_jpeg(monkeypatch):
    content = encoded(scene(40, 56), progressive=True)
    expected = np.asarray(Image.open(io.BytesIO(content)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(decode_view(content, DecodeOptions()), expected)
