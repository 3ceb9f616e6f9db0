"""Random rectangles."""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import Record, helper, with_gil
from feedline.kernels.random import below, bits, gaussian, unit
from feedline.kernels.views import of_sample

RECT = np.dtype([(field, np.int64) for field in ("top", "left", "height", "width", "noise")])
"""`noise` is the stream that fills the box with normal noise, or 0 for a box of one colour."""

_ATTEMPTS = 10
Range = tuple[float, float]


@helper
def _sides(stream: int, attempt: int, area: int, scale: Range, log_ratio: Range) -> tuple[int, int]:
    """Two sides with a random share of `area`, the first a random `ratio` times the second."""
    share = scale[0] + (scale[1] - scale[0]) * unit(stream, 4 + 2 * attempt)
    ratio = math.exp(log_ratio[0] + (log_ratio[1] - log_ratio[0]) * unit(stream, 5 + 2 * attempt))
    return round(math.sqrt(area * share * ratio)), round(math.sqrt(area * share / ratio))


@helper
def _place(box: Array, stream: int, height: int, width: int) -> None:
    box["top"] = below(stream, 0, height - box["height"] + 1)
    box["left"] = below(stream, 1, width - box["width"] + 1)


@with_gil
def draw_erasures(
    boxes: Array,
    streams: Array,
    height: int,
    width: int,
    prob: float,
    scale: Range,
    log_ratio: Range,
    noisy: bool,
) -> None:
    """RandomErasing's boxes. One that is not wanted, or never fits, is empty."""
    for sample in range(len(boxes)):
        box, stream = boxes[sample], streams[sample]
        box["height"], box["width"] = 0, 0
        box["noise"] = bits(stream, 3) | np.uint64(1) if noisy else np.uint64(0)
        for attempt in range(_ATTEMPTS if unit(stream, 2) < prob else 0):
            tall, wide = _sides(stream, attempt, height * width, scale, log_ratio)
            if tall < height and wide < width:
                box["height"], box["width"] = tall, wide
                break
        _place(box, stream, height, width)


@with_gil
def draw_cutouts(boxes: Array, streams: Array, height: int, width: int, tall: int, wide: int) -> None:
    """Boxes centred on any pixel, less what falls outside."""
    for sample in range(len(boxes)):
        box = boxes[sample]
        top = below(streams[sample], 0, height) - tall // 2
        left = below(streams[sample], 1, width) - wide // 2
        box["top"], box["left"], box["noise"] = max(top, 0), max(left, 0), 0
        box["height"] = min(top + tall, height) - box["top"]
        box["width"] = min(left + wide, width) - box["left"]


@helper
def noise_at(box: Record, channel: int, y: int, x: int) -> np.float32:
    return np.float32(gaussian(box["noise"], (channel * box["height"] + y) * box["width"] + x))


@with_gil
def fill_noise(patch: Array, boxes: Array, sample: int) -> None:
    """The noise of one box, into float32 (channels, height, width)."""
    for channel in range(patch.shape[0]):
        for y in range(patch.shape[1]):
            for x in range(patch.shape[2]):
                patch[channel, y, x] = noise_at(boxes[sample], channel, y, x)


@with_gil
def draw_crops(
    boxes: Array, streams: Array, heights: Array, widths: Array, scale: Range, ratio: Range, log_ratio: Range
) -> None:
    """RandomResizedCrop's boxes. If none fits, the largest one of an allowed shape, in the middle."""
    for sample in range(len(boxes)):
        box, stream = boxes[sample], streams[sample]
        height, width = of_sample(heights, sample), of_sample(widths, sample)
        box["noise"] = 0
        for attempt in range(_ATTEMPTS):
            box["width"], box["height"] = _sides(stream, attempt, height * width, scale, log_ratio)
            if 0 < box["height"] <= height and 0 < box["width"] <= width:
                _place(box, stream, height, width)
                break
        else:
            box["height"] = max(round(width / ratio[0]), 1) if width / height < ratio[0] else height
            box["width"] = max(round(height * ratio[1]), 1) if width / height > ratio[1] else width
            box["top"], box["left"] = (height - box["height"]) // 2, (width - box["width"]) // 2
