"""Drawing the window of a crop that looks at boxes. A golden test pins the order of the draws."""

from typing import Any

from feedline.core.spec import Array
from feedline.kernels.jit import helper, with_gil
from feedline.kernels.random import below, unit

_MOST_ROUNDS = 100  # torchvision would go on for ever, unless "leave it" is among the thresholds


@with_gil
def draw_windows(
    windows: Array,
    kept: Array,
    streams: Array,
    boxes: Array,
    starts: Array,
    thresholds: Array,
    limits: tuple[float, float, float, float],
    trials: int,
) -> None:
    """`windows` begin as the whole images, and `kept` as all true. `limits` bound the scale, then the aspect."""
    for sample in range(len(windows)):
        window, stream, own = windows[sample], streams[sample], slice(starts[sample], starts[sample + 1])
        height, width, threshold = window[2], window[3], 1.0
        for trial in range(_MOST_ROUNDS * trials if len(boxes[own]) else 0):
            if trial % trials == 0:
                threshold = thresholds[below(stream, 5 * trial, len(thresholds))]
            if threshold >= 1:
                break
            wide = int(width * (limits[0] + (limits[1] - limits[0]) * unit(stream, 5 * trial + 1)))
            tall = int(height * (limits[0] + (limits[1] - limits[0]) * unit(stream, 5 * trial + 2)))
            left, top = (
                below(stream, 5 * trial + 3, width - wide),
                below(stream, 5 * trial + 4, height - tall),
            )
            if not (wide and tall and limits[2] <= wide / tall <= limits[3]):
                continue
            best = -1.0
            for box in boxes[own]:
                best = max(best, _overlap(box, left, top, left + wide, top + tall))
            if best >= threshold:
                window[0], window[1], window[2], window[3] = top, left, tall, wide
                for number in range(starts[sample], starts[sample + 1]):
                    kept[number] = _overlap(boxes[number], left, top, left + wide, top + tall) >= 0
                break


@helper
def _overlap(box: Any, left: int, top: int, right: int, bottom: int) -> float:
    """The intersection over the union, or -1 if the box's centre is outside the window."""
    if not (left < (box[0] + box[2]) / 2 < right and top < (box[1] + box[3]) / 2 < bottom):
        return -1.0
    shared = (min(box[2], right) - max(box[0], left)) * (min(box[3], bottom) - max(box[1], top))
    return float(shared / ((box[2] - box[0]) * (box[3] - box[1]) + (right - left) * (bottom - top) - shared))
