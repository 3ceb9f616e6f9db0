"""BMP, PPM, GIF and WebP files that bypass Pillow, and TIFF's LZW, against Pillow."""

import io
import struct
import tracemalloc
import weakref

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise, reference
from support.jpegs import by_feedline, by_pillow, outcome, scene, windows_in

import feedline as fl
from feedline import transforms as T
from feedline.batch.buffers import Buffers
from feedline.batch.calls import Calls
from feedline.batch.lazy import ByteRanges, view_as_array
from feedline.io import plain_images
from feedline.io.codecs import DecodeOptions
from feedline.io.decoder import BatchDecoder
from feedline.kernels import lzw

PHOTO = scene(45, 67)
STOCK = "stock decoder"


def saved(pixels, format, mode=None, **options):
    image = Image.fromarray(pixels)
    image.convert(mode or image.mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def route_of(content, decoding=DecodeOptions()):  # noqa: B008
    """Having checked that each window has Pillow's pixels."""
    expected = by_pillow(content, decoding)
    windows = windows_in(*expected.shape[:2], np.random.default_rng(0))
    crops, (route,) = by_feedline([content] * len(windows), None, windows, decoding)
    assert_same(
        crops, [expected[top : top + height, left : left + width] for top, left, height, width in windows]
    )
    return route


@pytest.mark.parametrize("size", [(1, 12), (13, 1), (5, 6), (45, 67)])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("BMP", {}),
        ("PPM", {}),
        ("GIF", {}),
        ("GIF", {"interlace": False}),
        ("GIF", {"comment": "of several blocks, " * 30}),
        ("WEBP", {}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"icc_profile": b"any"}),
    ],
)
def test_plain_files_have_pillows_pixels(format, options, size):
    is_plain = format != "WEBP" or plain_images._load_libwebp()
    assert route_of(saved(noise(*size, 3), format, **options)) == ("plain" if is_plain else STOCK)


def test_rarer_headers_of_plain_files():
    top_down = bytearray(saved(PHOTO, "BMP"))
    struct.pack_into("<i", top_down, 22, -len(PHOTO))
    commented = b"P6\n# Created by GIMP 3\n67 45\n255\n" + PHOTO.tobytes()
    grey = saved(PHOTO, "PPM", "L")
    assert {*map(route_of, [bytes(top_down), commented, grey]), route_of(grey, DecodeOptions("L"))} == {
        "plain"
    }


def test_other_files_of_these_formats_are_left_to_pillow():
    turned = Image.Exif()
    turned[274] = 6
    contents = [
        saved(PHOTO, "BMP", "P"),
        saved(PHOTO, "BMP", "RGBA"),
        b"P6 67 45 100 " + (PHOTO % 101).tobytes(),
        saved(PHOTO, "GIF", transparency=3),
        saved(PHOTO, "WEBP", exif=turned),
        saved(noise(45, 67, 4), "WEBP"),
        saved(PHOTO, "WEBP", save_all=True, append_images=[Image.fromarray(~PHOTO)]),
    ]
    assert {*map(route_of, contents), route_of(saved(PHOTO, "BMP"), DecodeOptions("L"))} == {STOCK}


@pytest.mark.parametrize("format", ["BMP", "PPM", "GIF", "WEBP"])
def test_a_truncated_file_is_refused(format):
    assert "cannot be decoded" in outcome(saved(PHOTO, format)[:-40])


def test_views_of_files_outlive_their_batch(tmp_path):
    images = [noise(30 + number, 50, 3, seed=number) for number in range(12)]
    (tmp_path / "a").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"a/{number:02}.{('bmp', 'ppm', 'png')[number % 3]}")
    dataset = fl.image_folder(tmp_path).map([T.RandomHorizontalFlip(1), T.RandomInvert(1)])
    batches = list(fl.Loader(dataset, 5, collate="list"))
    assert_same(
        [image for batch in batches for image in batch["image"]], [~image[:, ::-1] for image in images]
    )


@pytest.mark.parametrize(
    "pixels",
    [noise(150, 170, 3), scene(150, 170), np.zeros((2000, 1500, 3), np.uint8), noise(150, 170, 3) // 128],
    ids=["noise", "photo", "blank", "two levels"],
)
def test_lzw_with_short_and_long_strings(pixels, monkeypatch):
    content = saved(pixels, "TIFF", compression="tiff_lzw", strip_size=2**24)
    monkeypatch.delattr("feedline.io.codecs.decode_view")
    (whole, part), _ = by_feedline([content] * 2, None, [(0, 0, *pixels.shape[:2]), (7, 9, 100, 31)])
    assert_same([whole, part], [pixels, pixels[7:107, 9:40]])


@pytest.mark.parametrize("levels", [1, 2, 5, 16, 256])
def test_gifs_with_few_and_many_colours(levels):
    pixels = (noise(150, 170) % np.uint16(levels)).astype(np.uint8)
    frames = {
        "save_all": True,
        "append_images": [Image.fromarray(pixels[::-1] // 2)],
        "loop": 0,
        "duration": 9,
    }
    for options in {}, {"optimize": False}, frames:
        assert route_of(saved(pixels, "GIF", **options)) == "plain"


def test_lzw_that_is_damaged_is_refused():
    content = bytearray(saved(scene(150, 170), "TIFF", compression="tiff_lzw"))
    content[20:60] = b"\xff" * 40
    assert "cannot be decoded" in outcome(bytes(content))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tiles_that_are_wholly_lost_are_refused(compression):
    tifffile = reference("tifffile")
    tifffile.imwrite(file := io.BytesIO(), noise(256, 256, 3), tile=(128, 128), compression=compression)
    content = file.getvalue()[: tifffile.TiffFile(io.BytesIO(file.getvalue())).pages[0].dataoffsets[-1]]
    for window in (0, 0, 256, 256), (200, 200, 9, 9):
        with pytest.raises(fl.DataError, match="truncated"):
            by_feedline([content], None, [window])


def test_lzw_must_begin_by_clearing_its_table():
    assert len(lzw.decompress(memoryview(b"\x80\x10\x40"), 1)) == 1
    assert len(lzw.decompress(memoryview(b"\x00\x01\x40"), 1)) == 0


def test_windows_that_are_kept_do_not_keep_their_files():
    spans = ByteRanges.from_bytes([saved(PHOTO, "BMP")])
    views = BatchDecoder(spans, DecodeOptions()).decode(range(1), np.array([(3, 4, 5, 6)]), Buffers())
    files = weakref.ref(spans)
    del spans
    assert files() is None
    assert_same(view_as_array(views.table[0], 3), PHOTO[3:8, 4:10])


@pytest.mark.parametrize("format", ["GIF", "WEBP"])
def test_transient_windows_do_not_keep_their_frames(format):
    decoder = BatchDecoder(ByteRanges.from_bytes([saved(scene(600, 600), format)] * 2), DecodeOptions())
    windows = np.array([(3, 4, 5, 6)] * 2)
    decoder.plan(range(2), windows, Buffers(), Calls(2), is_transient=True)  # which loads the kernels
    tracemalloc.start()
    views = decoder.plan(range(2), windows, Buffers(), Calls(2), is_transient=True)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(views) == 2
    assert held < 600 * 600
