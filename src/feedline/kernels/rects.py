"""Drawing random rectangles, for crops and for erasing."""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import Record, helper, with_gil
from feedline.kernels.random import gaussian, integer_below, random_bits, uniform
from feedline.kernels.views import broadcast_item

RECT = np.dtype([(field, np.int64) for field in ("top", "left", "height", "width", "noise")])
"""A rectangle. `noise` is the random stream that fills it with normal noise, or 0 if it has one colour."""

_MAX_ATTEMPTS = 10
Range = tuple[float, float]


@with_gil
def draw_crops(
    boxes: Array, streams: Array, heights: Array, widths: Array, scale: Range, ratio: Range, log_ratio: Range
) -> None:
    """Draw RandomResizedCrop's boxes. If no attempt fits, take the largest central box of an allowed ratio."""
    for sample in range(len(boxes)):
        box, stream = boxes[sample], streams[sample]
        height, width = broadcast_item(heights, sample), broadcast_item(widths, sample)
        box["noise"] = 0
        for attempt in range(_MAX_ATTEMPTS):
            box["width"], box["height"] = _draw_sides(stream, attempt, height * width, scale, log_ratio)
            if 0 < box["height"] <= height and 0 < box["width"] <= width:
                _draw_corner(box, stream, height, width)
                break
        else:
            box["height"] = max(round(width / ratio[0]), 1) if width / height < ratio[0] else height
            box["width"] = max(round(height * ratio[1]), 1) if width / height > ratio[1] else width
            box["top"], box["left"] = (height - box["height"]) // 2, (width - box["width"]) // 2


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
    """Draw RandomErasing's boxes. One that is not applied, or never fits, is empty."""
    for sample in range(len(boxes)):
        box, stream = boxes[sample], streams[sample]
        box["height"], box["width"] = 0, 0
        box["noise"] = random_bits(stream, 3) | np.uint64(1) if noisy else np.uint64(0)
        for attempt in range(_MAX_ATTEMPTS if uniform(stream, 2) < prob else 0):
            box_height, box_width = _draw_sides(stream, attempt, height * width, scale, log_ratio)
            if box_height < height and box_width < width:
                box["height"], box["width"] = box_height, box_width
                break
        _draw_corner(box, stream, height, width)


@with_gil
def draw_cutouts(
    boxes: Array, streams: Array, height: int, width: int, box_height: int, box_width: int
) -> None:
    """Draw Cutout's boxes, centred on any pixel and clipped to the image."""
    for sample in range(len(boxes)):
        box = boxes[sample]
        top = integer_below(streams[sample], 0, height) - box_height // 2
        left = integer_below(streams[sample], 1, width) - box_width // 2
        box["top"], box["left"], box["noise"] = max(top, 0), max(left, 0), 0
        box["height"] = min(top + box_height, height) - box["top"]
        box["width"] = min(left + box_width, width) - box["left"]


@with_gil
def draw_holes(
    boxes: Array, streams: Array, counts: Array, height: int, width: int, heights: Range, widths: Range
) -> None:
    """Draw CoarseDropout's boxes, with a row for each hole. Those beyond a sample's count are empty."""
    for hole in range(len(boxes)):
        for sample in range(len(streams)):
            box, stream = boxes[hole, sample], int(np.int64(random_bits(streams[sample], 2 + hole)))
            box["height"] = _draw_length(stream, 2, height, heights) if hole < counts[sample] else 0
            box["width"], box["noise"] = _draw_length(stream, 3, width, widths), 0
            _draw_corner(box, stream, height, width)


@with_gil
def fill_noise(patch: Array, boxes: Array, sample: int) -> None:
    """Write the noise of one sample's box into a float32 CHW `patch`."""
    for channel in range(patch.shape[0]):
        for y in range(patch.shape[1]):
            for x in range(patch.shape[2]):
                patch[channel, y, x] = noise_at(boxes[sample], channel, y, x)


@helper
def noise_at(box: Record, channel: int, y: int, x: int) -> np.float32:
    """Return the noise for one pixel of a box."""
    return np.float32(gaussian(box["noise"], (channel * box["height"] + y) * box["width"] + x))


@helper
def _draw_sides(stream: int, attempt: int, area: int, scale: Range, log_ratio: Range) -> tuple[int, int]:
    """Draw two sides that enclose a random share of `area`, the first a random ratio times the second."""
    share = scale[0] + (scale[1] - scale[0]) * uniform(stream, 4 + 2 * attempt)
    ratio = math.exp(log_ratio[0] + (log_ratio[1] - log_ratio[0]) * uniform(stream, 5 + 2 * attempt))
    return round(math.sqrt(area * share * ratio)), round(math.sqrt(area * share / ratio))


@helper
def _draw_corner(box: Array, stream: int, height: int, width: int) -> None:
    box["top"] = integer_below(stream, 0, height - box["height"] + 1)
    box["left"] = integer_below(stream, 1, width - box["width"] + 1)


@helper
def _draw_length(stream: int, counter: int, side: int, ends: Range) -> int:
    """Draw the length of a hole's side, from a range of fractions under 1 or else of pixels."""
    if ends[1] < 1:
        return int(side * (ends[0] + (ends[1] - ends[0]) * uniform(stream, counter)))
    least, most = min(int(ends[0]), side), min(int(ends[1]), side)
    return least + integer_below(stream, counter, most - least + 1)
