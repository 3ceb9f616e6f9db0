"""Masks as people store them."""

import io

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise

import feedline as fl
from feedline.targets import Mask

CLASSES = (noise(3, 5) % 3).repeat(8, 0).repeat(8, 1)[:23, :37]
OBJECT = (CLASSES == 1).astype(np.uint8)
COLOURS = np.array([(0, 0, 0), (128, 0, 9), (9, 128, 0)], np.uint8)
BY_COLOUR = {tuple(colour): number for number, colour in enumerate(COLOURS.tolist())}
OPAQUE = np.full_like(CLASSES, 255)


def saved(pixels, format="PNG", palette=None, **options):
    image = Image.fromarray(pixels)
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def masks_of(*stored, **arguments):
    dataset = fl.from_arrays({"image": noise(len(stored), 23, 37, 3), "mask": stored})
    return dataset.with_targets(mask=Mask(**arguments)).arrays()["mask"]


STORED = {
    "grey": (saved(CLASSES), None, CLASSES),
    "palette": (saved(CLASSES, palette=COLOURS), None, CLASSES),
    "palette of two bits": (saved(CLASSES, palette=COLOURS, bits=2), None, CLASSES),
    "palette by colour": (saved(2 - CLASSES, palette=COLOURS[::-1]), BY_COLOUR, CLASSES),
    "16 bits": (saved(CLASSES * np.uint16(26001)), None, CLASSES * np.uint16(26001)),
    "16 bits by value": (saved(CLASSES * np.uint16(26001)), {0: 0, 26001: 1, 52002: 2}, CLASSES),
    "renumbered": (saved(CLASSES), {0: 300, 1: 0, 2: 1}, np.array([300, 0, 1], np.uint16)[CLASSES]),
    "numbers in three channels": (saved(np.dstack([CLASSES] * 3)), None, CLASSES),
    "colours": (saved(COLOURS[CLASSES]), BY_COLOUR, CLASSES),
    "colours with alpha": (saved(np.dstack([COLOURS[CLASSES], OPAQUE])), BY_COLOUR, CLASSES),
    "0 and 255": (saved(OBJECT * 255), "binary", OBJECT),
    "0 and 255 in RGB": (saved(np.dstack([OBJECT * 255] * 3)), "binary", OBJECT),
    "one bit": (saved(OBJECT > 0), None, OBJECT),
    "one bit as binary": (saved(OBJECT > 0), "binary", OBJECT),
    "white first in a GIF": (saved(1 - OBJECT, "GIF", [255] * 3 + [0] * 3), "binary", OBJECT),
    "JPEG": (saved(OBJECT * 255, "JPEG", quality=60), "binary", OBJECT),
    "TIFF": (saved(CLASSES, "TIFF"), None, CLASSES),
    "array": (CLASSES.astype(np.int64) - 1, None, CLASSES.astype(np.int64) - 1),
    "array of bools": (OBJECT > 0, None, OBJECT),
    "array of colours": (COLOURS[CLASSES], BY_COLOUR, CLASSES),
}


@pytest.mark.parametrize(("stored", "values", "expected"), STORED.values(), ids=STORED)
def test_each_kind_gives_its_classes(stored, values, expected):
    assert_same(masks_of(stored, values=values)[0], expected)


@pytest.mark.parametrize(
    ("stored", "values", "message"),
    [
        (saved(COLOURS[CLASSES]), None, r"has colours, such as \(\d+, \d+, \d+\)"),
        (saved(CLASSES), {0: 0, 1: 1}, "has 2 in row .* which values lacks"),
        (saved(COLOURS[CLASSES]), {(0, 0, 0): 0, (9, 128, 0): 1}, r"has \(128, 0, 9\)"),
        (saved(CLASSES), "binary", "neither 0 nor 255"),
        (saved(CLASSES, "JPEG"), None, "is a JPEG"),
        (saved(np.dstack([CLASSES * 0, OBJECT * 255])), None, "partly transparent"),
        (saved(CLASSES.astype(np.float32), "TIFF"), None, "holds floats"),
        (saved(CLASSES)[:-30], None, "cannot be decoded"),
        (CLASSES.astype(np.float32), None, "whole numbers"),
    ],
    ids=range(9),
)
def test_a_mask_whose_classes_are_in_doubt_is_refused(stored, values, message):
    with pytest.raises(fl.DataError, match=message):
        masks_of(stored, values=values)


@pytest.mark.parametrize("blanks", [0, 30])
def test_masks_of_only_0_and_255_need_values(blanks):
    blank = [saved(OBJECT * 0)] * blanks
    with pytest.raises(fl.DataError, match='values="binary"'):
        masks_of(*blank, saved(OBJECT * 255), *blank[1:])


def test_a_late_mask_of_16_bits_is_not_cut_to_8():
    stored = [saved(CLASSES)] * 30
    stored[1] = saved(CLASSES * np.uint16(300))
    with pytest.raises(fl.DataError, match=r"sample 1.*holds 600"):
        masks_of(*stored)
