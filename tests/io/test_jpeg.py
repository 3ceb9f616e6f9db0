"""Our decoder against Pillow, bit for bit."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise, shared
from support.jpegs import (
    SAMPLINGS,
    assert_windows_match,
    by_feedline,
    by_pillow,
    encoded,
    outcome,
    scene,
    windows_in,
)

from feedline.io.codecs import DecodeOptions
from feedline.io.seek_index import SeekIndex

SEEKING, TOO_SMALL = ("in full", "indexed", "sought"), ("in full",) * 3


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_generated_files(sampling):
    random, routes = np.random.default_rng(SAMPLINGS.index(sampling)), Counter()
    for quality in range(1, 101):
        height, width = random.integers(5, random.choice([40, 250, 400], 2)).tolist()
        restarts = [
            {},
            {},
            {"restart_marker_rows": 1},
            {"restart_marker_blocks": int(random.integers(1, 40))},
        ]
        content = encoded(
            scene(height, width, quality, grain=random.choice([0, 10, 60])),
            sampling,
            orientation=int(random.integers(9)),
            quality=quality,
            optimize=bool(random.integers(2)),
            **restarts[random.integers(4)],
        )
        decoding = DecodeOptions(random.choice(["RGB", "RGB", "L"]), apply_exif=bool(random.integers(4)))
        routes[tuple(assert_windows_match(content, SeekIndex(), random, decoding))] += 1
    assert set(routes) == {SEEKING, TOO_SMALL}
    assert routes[SEEKING] >= 10


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_progressive_files(sampling):
    random = np.random.default_rng(SAMPLINGS.index(sampling))
    for quality in [*range(1, 100, 3), 100, 100]:
        height, width = random.integers(5, random.choice([40, 250, 600], 2)).tolist()
        pixels = scene(height, width, quality, grain=random.choice([0, 10, 60]))
        content = encoded(
            pixels, sampling, orientation=int(random.integers(9)), quality=quality, progressive=True
        )
        decoding = DecodeOptions(random.choice(["RGB", "RGB", "L"]))
        expected = by_pillow(content, decoding)
        for top, left, rows, columns in windows_in(*expected.shape[:2], random):
            (picture,), counts = by_feedline([content], None, [(top, left, rows, columns)], decoding)
            assert_same(picture, expected[top : top + rows, left : left + columns])
            assert counts == {"in full": 1}


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_small_size(sampling, progressive):
    contents = [
        encoded(noise(h, w, 3), sampling, progressive=progressive)
        for h in (1, 2, 3, 8, 15, 16, 17)
        for w in range(1, 35)
    ]
    assert_same(by_feedline(contents)[0], [by_pillow(content) for content in contents])


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        pytest.param(noise(75, 530, 3) // 128 * 255, {"quality": 100}, id="largest coefficients"),
        pytest.param(noise(75, 530, 3), {"quality": 98, "restart_marker_blocks": 1}, id="most restarts"),
        pytest.param(scene(90, 300), {"qtables": [[1] * 40 + [300] * 24]}, id="16-bit quantisers"),
        pytest.param(np.full((700, 900, 3), 77, np.uint8), {"optimize": True}, id="shortest codes"),
        pytest.param(scene(9, 9000), {}, id="wide"),
        pytest.param(scene(9000, 9), {}, id="tall"),
    ],
)
def test_extremes(sampling, pixels, options):
    content = encoded(pixels, sampling, **options)
    assert "stock decoder" not in assert_windows_match(content, SeekIndex(), np.random.default_rng(0))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("restarts", [0, 5])
def test_rows_that_take_far_longer_than_those_below(sampling, restarts):
    """Cursors in the blank rows run ahead of one in the noise, as far as the decoder's ring of rows allows."""
    pixels = scene(700, 300, grain=0) // 64
    pixels[16:32], pixels[400:416] = noise(2, 16, 300, 3)
    content = encoded(pixels, sampling, quality=98, restart_marker_blocks=restarts)
    assert "sought" in assert_windows_match(content, SeekIndex(), np.random.default_rng(0))


def test_unlike_files_share_a_batch():
    contents = [
        encoded(scene(90 + seed, 150 - seed, seed), SAMPLINGS[seed % 5], quality=95, optimize=seed % 3 > 0)
        for seed in range(20)
    ]
    contents[7] = encoded(scene(50, 60), progressive=True, restart_marker_rows=1)
    index = SeekIndex()
    by_feedline(contents[::2], index)
    pictures, counts = by_feedline(contents, index)
    assert_same(pictures, [by_pillow(content) for content in contents])
    assert counts == {"sought": 10, "indexed": 9, "stock decoder": 1}


def test_real_photographs():
    contents = [path.read_bytes() for path in sorted(shared("data/photos").glob("*/*.jpg"))]
    random, index = np.random.default_rng(0), SeekIndex()
    assert {tuple(assert_windows_match(content, index, random)) for content in contents} == {SEEKING}
    assert index.store().count() == len(contents) == 150
    by_feedline(contents, once := SeekIndex())
    assert once.store().size() < 0.08 * sum(map(len, contents))


def test_real_awkward_jpegs():
    paths = [path for path in shared("data/awkward-images").rglob("*") if path.suffix in (".jpg", ".mpo")]
    random, index = np.random.default_rng(0), SeekIndex()
    routes = {path: assert_windows_match(path.read_bytes(), index, random)[-1] for path in sorted(paths)}
    assert [route for path, route in routes.items() if "exif" in path.parent.name] == ["sought"] * 8
    assert set(routes.values()) == {"sought", "in full", "stock decoder"}


def test_orientation_in_xmp():
    content = encoded(scene(30, 50), xmp=b'<rdf:Description tiff:Orientation="6"/>')
    (picture,), counts = by_feedline([content])
    assert_same(picture, by_pillow(content))
    assert (picture.shape, counts) == ((50, 30, 3), {"in full": 1})


def test_rgb_that_is_not_ycbcr():
    content = encoded(scene(40, 50), "4:4:4", keep_rgb=True)
    assert_same(by_feedline([content])[0][0], by_pillow(content))


@pytest.mark.parametrize("window", [(-1, 0, 5, 5), (0, 0, 0, 5), (36, 0, 5, 5), (0, 46, 5, 5)])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_window_outside_is_refused(window, progressive):
    with pytest.raises(IndexError):
        by_feedline([encoded(scene(40, 50), progressive=progressive)], windows=[window])


def cmyk():
    Image.fromarray(scene(120, 160)).convert("CMYK").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encoded(scene(120, 160)), id="baseline"),
        pytest.param(encoded(scene(120, 160), restart_marker_rows=1), id="restarts"),
        pytest.param(encoded(scene(120, 160), progressive=True), id="progressive"),
        pytest.param(encoded(scene(6, 3000)), id="thin"),
        pytest.param(cmyk(), id="CMYK"),
    ],
)
def test_lost_data_is_an_error_and_never_grey(content, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as many training scripts do
    index, size = SeekIndex(), len(content)
    assert isinstance(outcome(content, index), bytes)
    cut = [content[:length] for length in (0, 1, 3, 100, size // 2, size - 40)]
    ended_early = [content[: size * 4 // 5] + b"\xff\xd9", content[: size * 4 // 5] + content[-50:]]
    zeros_for_the_rest = content[: size // 2] + bytes(size - size // 2)
    for damaged in [*cut, *ended_early, zeros_for_the_rest]:
        message = outcome(damaged)
        assert isinstance(message, str)
        assert "Replace the file" in message
        assert outcome(damaged, index) == outcome(damaged, index) == message
