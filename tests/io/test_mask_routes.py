"""A mask has the classes that its file stores, whichever decoder reads it."""

import numpy as np
import pytest
from support import assert_same
from support.deep_files import tiff
from support.pngs import GREY, INDEXED, RGB, written

import feedline as fl
from feedline.kernels import libdeflate

CLASSES = (np.arange(7 * 13, dtype=np.uint8) % 4).reshape(7, 13)
PALETTE = [(b"PLTE", bytes(range(12)))]


def read(content, **options):
    rows = fl.from_arrays({"image": np.zeros((1, 7, 13, 3), np.uint8), "mask": [content]})
    return rows.with_targets(mask=fl.targets.Mask(**options))[0]["mask"]


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize(
    ("colour", "depth"), [(GREY, 2), (GREY, 4), (GREY, 8), (GREY, 16), (INDEXED, 2), (RGB, 8), (RGB, 16)]
)
def test_pngs(colour, depth, has_kernels, monkeypatch):
    monkeypatch.setattr(libdeflate, "IS_LINKED", libdeflate.IS_LINKED and has_kernels)
    samples = np.dstack([CLASSES] * (3 if colour == RGB else 1)).astype(
        np.uint16 if depth == 16 else np.uint8
    )
    content = written(samples, colour, depth, before=PALETTE * (colour == INDEXED))
    assert_same(read(content), samples[..., 0])


@pytest.mark.parametrize(
    "content",
    [
        b"P5 13 7 3\n" + CLASSES.tobytes(),
        b"P2 13 7 1000\n" + " ".join(map(str, CLASSES.flat)).encode(),
        tiff(np.dstack([CLASSES] * 3).astype(np.uint16), photometric="rgb"),
        tiff(CLASSES, bitspersample=4),
    ],
    ids=["pgm", "plain pgm", "16-bit tiff", "4-bit tiff"],
)
def test_other_formats(content):
    assert read(content).tolist() == CLASSES.tolist()
