"""Moves and edits that were decided elsewhere, run on files with no Dataset, against Pillow."""

import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from support import noise

import feedline as fl
from feedline import transforms as T
from feedline.engine.replay import Replay
from feedline.kernels.edits import EDIT, Kind
from feedline.ops.moves import MoveBuilder

SIZES = [(37, 53), (61, 29), (45, 45)]


def encode(sizes, kind):
    files = []
    for size in sizes:
        Image.fromarray(noise(*size, 3)).save(file := io.BytesIO(), kind)
        files.append(file.getvalue())
    return files


def record(sizes, windows, flipped, factors):
    builder = MoveBuilder(*np.array(sizes).T.copy())
    builder.crop(*np.array(windows).T.copy())
    builder.resize(19, 23, "bilinear")
    builder.flip(np.array(flipped), vertical=False)
    edits = np.zeros((1, len(sizes)), EDIT)
    edits["kind"], edits["amount"] = Kind.BRIGHTNESS, factors
    return [*builder.moves, edits, T.PILToTensor()]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("as_paths", [False, True])
def test_recorded_moves_and_edits_give_pillows_pixels(kind, as_paths, tmp_path):
    replay = Replay(record(SIZES[:1], [(0, 0, 5, 5)], [False], [1.0]))
    files = encode(SIZES, kind)
    paths = [tmp_path / str(row) for row in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        path.write_bytes(content)
    windows, flipped, factors = (
        [(3, 7, 30, 41), (20, 0, 41, 29), (1, 2, 9, 11)],
        [True, False, True],
        [0.5, 1.3, 1],
    )
    images = replay([*map(str, paths)] if as_paths else files, record(SIZES, windows, flipped, factors))
    for image, path, (top, left, height, width), flips, factor in zip(
        images, paths, windows, flipped, factors, strict=True
    ):
        with Image.open(path) as opened:
            expected = opened.convert("RGB").crop((left, top, left + width, top + height))
        expected = expected.resize((23, height), Image.BILINEAR).resize((23, 19), Image.BILINEAR)
        expected = expected.transpose(Image.FLIP_LEFT_RIGHT) if flips else expected
        expected = ImageEnhance.Brightness(expected).enhance(factor)
        np.testing.assert_array_equal(image.transpose(1, 2, 0), expected)
    assert replay.explain()[0] == "fused: Decode() > given CropMove > given ResizeMove > given FlipMove"


def test_a_move_for_another_image_is_refused_before_any_kernel_runs():
    parts = record([(37, 53), (200, 200)], [(0, 0, 5, 5), (150, 150, 20, 20)], [False] * 2, [1, 1])
    with pytest.raises(fl.DataError, match="sample 1.*another size"):
        Replay(parts)(encode(SIZES[:2], "JPEG"), parts)


def test_parts_must_match_the_example_and_the_files():
    parts = record(SIZES[:1], [(0, 0, 5, 5)], [False], [1])
    with pytest.raises(ValueError, match="differ from the example"):
        Replay(parts)(encode(SIZES[:1], "PNG"), parts[1:])
    with pytest.raises(ValueError, match="is random"):
        Replay([T.RandomCrop(3)])
