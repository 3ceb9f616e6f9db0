"""Our PNG kernels against Pillow, and against the samples that were written."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image
from support import assert_same, awkward_images, noise, shared
from support.jpegs import by_feedline, by_pillow, encoded, outcome, scene, windows_in
from support.pngs import (
    GREY,
    INDEXED,
    KINDS,
    RGB,
    RGBA,
    chunks_of,
    filtered,
    guard_pages,
    joined,
    random_mask,
    random_samples,
    written,
)

import feedline as fl
from feedline import kernels
from feedline import transforms as T
from feedline.batch.buffers import Buffers
from feedline.batch.lazy import ByteRanges
from feedline.io import decoder
from feedline.io.codecs import DecodeOptions, decode
from feedline.io.decoder import decode_png_samples

pytestmark = pytest.mark.skipif("sys.platform == 'win32'", reason="libdeflate cannot be linked there")

STOCK = "stock decoder"
SIZES = [(1, 1), (1, 9), (2, 2), (3, 1), (5, 3), (7, 17), (41, 67)]
PHOTO = scene(90, 70)


def stored(*contents):
    return decode_png_samples(ByteRanges.from_bytes(contents), Buffers())


def route_of(content, decoding=DecodeOptions()):  # noqa: B008
    """Having checked that the pixels are the stock route's."""
    (picture,), (route,) = by_feedline([content], decoding=decoding)
    assert_same(picture, decode(content, decoding))
    return route


def assert_windows(content, expected, decoding=DecodeOptions()):  # noqa: B008
    windows = windows_in(*expected.shape[:2], np.random.default_rng(len(content)))
    crops, counts = by_feedline([content] * len(windows), None, windows, decoding)
    assert_same(
        crops, [expected[top : top + height, left : left + width] for top, left, height, width in windows]
    )
    assert counts == {"png": len(windows)}


@pytest.mark.parametrize(("colour", "depth"), KINDS)
def test_every_kind_with_every_filter_on_odd_sizes(colour, depth):
    random = np.random.default_rng([colour, depth])
    for number, size in enumerate(SIZES):
        for filters in [*range(5), random.integers(5, size=size[0])]:
            samples = random_samples(*size, colour, depth, random)
            content = written(samples, colour, depth, filters, idat=500)
            with guard_pages(before=number % 2 == np.sum(filters) % 2):
                assert_same(stored(content), [samples])
                for decoding in [DecodeOptions("RGB"), DecodeOptions("L")] * (depth < 16):
                    assert_windows(content, by_pillow(content, decoding), decoding)


@pytest.mark.parametrize("width", [47, 64, 161, 500])
def test_masks_which_are_unfiltered_in_runs(width):
    random = np.random.default_rng(width)
    for number, filters in enumerate([1, 4, 4, [4, 4, 1], [1, 2, 4, 0], [4] * 20 + [3]]):
        content = written(mask := random_mask(301, width, random), GREY, 8, filters)
        assert 16 * len(content) < mask.size
        with guard_pages(before=number % 2):
            assert_same(stored(content), [mask])
            assert_windows(content, mask[..., None], DecodeOptions("L"))


def test_paeth_for_every_corner_and_up():
    """Beside four values on the left, which is one for each channel."""
    corner, up = np.indices((256, 256), np.uint8).reshape(2, 256, 256)
    above = np.stack([corner, up], 2).reshape(256, 1, 512)
    for left in ([0, 1, 128, 255], [2, 85, 127, 254]):
        below = np.broadcast_to(np.uint8(left), (256, 1, 512, 4))
        samples = np.hstack([above[..., None].repeat(4, 3), below]).reshape(512, 512, 4)
        assert np.array_equal(stored(written(samples, RGBA, level=0, idat=2**22))[0], samples)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pngsuite(mode):
    taken = set()
    for path in (path for path in awkward_images() if path.parent.name == "pngsuite"):
        if route_of(content := path.read_bytes(), DecodeOptions(mode)) == "png":
            assert_windows(content, by_pillow(content, DecodeOptions(mode)), DecodeOptions(mode))
            taken.add(path.stem)
        is_plain = path.stem[3] == "n" and path.stem[5] != "a" and path.stem[6:] != "16"
        assert path.stem in taken or not is_plain or path.stem[0] == "t", path
    assert len(taken) > 70


def test_stored_pixels_of_pngsuite():
    paths = sorted(shared("data/awkward-images/pngsuite").glob("*.png"))
    for path, samples in zip(paths, stored(*(path.read_bytes() for path in paths)), strict=True):
        image, depth = Image.open(io.BytesIO(path.read_bytes())), int(path.stem[6:])
        if samples is None:
            assert image.info.get("interlace"), path
            continue
        expected = np.asarray(image)
        if image.mode == "L":
            expected = expected // (255 // (2**depth - 1))
        elif depth == 16 and samples.ndim == 3:  # of which Pillow keeps the high bytes
            samples, expected = samples >> 8, expected[..., [0, 3]] if samples.shape[2] == 2 else expected
        assert np.array_equal(samples, expected), path


@pytest.mark.parametrize("level", [0, 1, 9])
def test_every_last_row_whatever_the_blocks(level):
    """Stored blocks, which zlib also chooses for noise, and matches of the greatest length."""
    pixels = np.vstack([noise(90, 301, 3), np.zeros((40, 301, 3), np.uint8), scene(60, 301)])
    content, windows = written(pixels, RGB, filters=[0, 2], level=level), [(y, 0, 1, 301) for y in range(190)]
    for window in np.random.default_rng(0).permutation(windows):
        with guard_pages(before=False):  # whose memory holds no rows from the last time
            (row,), counts = by_feedline([content], None, [window])
        assert np.array_equal(row[0], pixels[window[0]])
        assert counts == {"png": 1}


def test_nothing_is_inflated_far_below_the_window():
    header, _, end = chunks_of(written(PHOTO, RGB, idat=2**20))
    stream = zlib.compress(filtered(PHOTO, 8, [4]))
    content = joined([header, (b"IDAT", stream[: len(stream) // 2]), end])
    assert_same(by_feedline([content], None, [(3, 5, 20, 30)])[0], [PHOTO[3:23, 5:35]])
    assert "truncated" in outcome(content)


def test_damage_anywhere_is_noticed_by_a_window_at_the_top():
    content = written(PHOTO, RGB, idat=1000, before=[(b"gAMA", bytes(4))], after=[(b"tEXt", b"a\0b")])
    for at in [*range(70), *range(70, len(content), 97), *range(len(content) - 40, len(content))]:
        flipped = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        assert stored(flipped, content[:at]) == [None, None]
        if not isinstance(whole := outcome(flipped), str):
            assert by_feedline([flipped], None, [(0, 0, 1, 1)])[1] == {STOCK: 1}
            continue
        with pytest.raises(fl.DataError) as error:
            by_feedline([flipped], None, [(0, 0, 1, 1)])
        assert str(error.value) == whole


def test_a_wrong_adler_checksum_under_right_crcs():
    header, (name, stream), end = chunks_of(written(PHOTO, RGB, idat=2**20))
    assert "cannot be decoded" in outcome(joined([header, (name, stream[:-4] + bytes(4)), end]))


def exif(orientation):
    (tags := Image.Exif())[274] = orientation
    return tags.tobytes()[6:]


def xmp(orientation):
    return b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="%d"/>' % orientation


@pytest.mark.parametrize(
    ("name", "data", "route"),
    [
        (b"eXIf", exif(1), "png"),
        (b"eXIf", exif(6), STOCK),
        (b"iTXt", xmp(1), "png"),
        (b"iTXt", xmp(3), STOCK),
        (b"tEXt", b"Raw profile type exif\0\nexif\n26\n" + (b"Exif\0\0" + exif(8)).hex().encode(), STOCK),
        (b"tEXt", b"date:create\0today", "png"),
        (b"zTXt", b"Comment\0\0" + zlib.compress(b"words"), "png"),
        (b"iCCP", b"Profile\0\0" + zlib.compress(bytes(3000)), "png"),
        (b"prVt", b"anything", "png"),
        (b"tRNS", bytes(6), STOCK),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_metadata(name, data, route):
    content = written(PHOTO, RGB, before=[(name, data)])
    assert route_of(content) == route
    if name in (b"eXIf", b"iTXt"):
        assert route_of(content, DecodeOptions(apply_exif=False)) == "png"


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("start", [b"zTXta\0\0", b"iCCPa\0\0", b"iTXtXML:com.adobe.xmp\0\1\0\0\0"])
def test_metadata_that_is_too_large_for_pillow_changes_nothing(start, where):
    content = written(PHOTO, RGB, **{where: [(start[:4], start[4:] + zlib.compress(bytes(2**21)))]})
    assert_same(T.Decode()(content), PHOTO)


def test_content_that_would_vanish_is_left_to_the_route_that_warns():
    samples = np.dstack([PHOTO, np.full(PHOTO.shape[:2], 255, np.uint8)])
    samples[-1, -1, 3] = 254
    indices = PHOTO[..., 0] // 2
    left = [
        written(samples, RGBA),
        written(indices, INDEXED, before=[(b"tRNS", b"\xff\xfe")]),
        written(indices.astype(np.uint16) * 500, GREY, 16),
    ]
    assert by_feedline(left, None, [(0, 0, 2, 2)] * 3)[1] == {STOCK: 3}
    assert_same(stored(*left), [samples, indices, indices.astype(np.uint16) * 500])
    assert route_of(written(indices, INDEXED, before=[(b"tRNS", b"\xff\xff")])) == "png"


def test_sizes_need_no_pillow(monkeypatch):
    monkeypatch.delattr("feedline.io.codecs.read_size")
    random = np.random.default_rng(0)
    contents = [written(random_samples(5 + n, 3, *kind, random), *kind) for n, kind in enumerate(KINDS)]
    spans, heights = ByteRanges.from_bytes([*contents, encoded(scene(20, 3), "grey")]), [*range(5, 21)]
    found = decoder.BatchDecoder(spans, DecodeOptions())
    assert (found.heights.tolist(), found.widths.tolist()) == (heights, [3] * 16)
    assert decoder.count_pixels(spans) == [3 * height for height in heights]


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_of_several_formats(order):
    Image.fromarray(PHOTO).save(bitmap := io.BytesIO(), "BMP")
    contents = [written(PHOTO, RGB), bitmap.getvalue(), written(PHOTO[..., 0], GREY), encoded(PHOTO)][::order]
    arrays, counts = by_feedline(contents)
    assert_same(arrays, [by_pillow(content) for content in contents])
    assert counts == {"png": 2, "plain": 1, "in full": 1}
    assert [each is None for each in stored(*contents)] == [False, True, False, True][::order]


def test_a_loader_gives_the_same_batches_without_libdeflate(monkeypatch):
    contents = [written(scene(50 + n, 61 - n, n), RGB, filters=range(5)) for n in range(9)]
    dataset = fl.from_arrays({"image": contents}).map([T.Decode(), T.RandomResizedCrop(24), T.ToTensor()])
    ours, stock = (fl.Loader(dataset, 4, seed=0, workers=0) for _ in range(2))
    batches = [*ours]
    monkeypatch.setattr(kernels.libdeflate, "IS_LINKED", False)
    assert_same([*stock], batches)
    assert (ours.stats()["counts"], stock.stats()["counts"]) == ({"png": 9}, {STOCK: 9})
    assert stored(contents[0]) == [None]


@pytest.mark.parametrize(
    "window", [(-1, 0, 2, 2), (0, 0, 0, 1), (89, 0, 2, 1), (0, 1, 1, 70), (1, 0, 2**63 - 1, 1)]
)
def test_a_window_outside_the_picture(window):
    found = decoder.BatchDecoder(ByteRanges.from_bytes([written(PHOTO, RGB)]), DecodeOptions())
    with pytest.raises(IndexError, match="outside its picture"):
        found.decode(range(1), np.array([window]), Buffers())


def test_a_wrong_crc_is_refused_though_pillow_ignores_it():
    content = bytearray(written(PHOTO, RGB))
    content[-13] ^= 1
    assert "checksum of its data is wrong" in outcome(bytes(content))
    assert route_of(bytes(content), DecodeOptions(strict=False)) == STOCK
