"""Views: where each uint8 image of a batch lies in memory, and the window of it that is wanted.

Cropping, padding and flipping edit a view and move no pixel. A flip is a negative step. A window that
reaches outside the image is padding.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, with_gil

VIEW = np.dtype(
    [
        (field, np.int64)
        for field in ("address", "height", "width", "row_step", "pixel_step", "channel_step", "top", "left")
    ]
)


@with_gil
def locate(
    views: Array, indices: Array, starts: Array, memory: Array, planar: bool, height: int, width: int
) -> bool:
    """View rows of a `Stack`, given its `starts` and its `memory`. False if it has no such row."""
    row_axis = 3 if planar else 2
    for sample in range(len(views)):
        if not 0 <= indices[sample] < starts[-1]:
            return False
        part, beyond = 0, len(memory)
        while beyond - part > 1:
            middle = (part + beyond) // 2
            part, beyond = (middle, beyond) if starts[middle] <= indices[sample] else (part, middle)
        view = views[sample]
        view["address"] = memory[part, 0] + (indices[sample] - starts[part]) * memory[part, 1]
        view["height"], view["width"], view["top"], view["left"] = height, width, 0, 0
        view["row_step"], view["pixel_step"] = memory[part, row_axis], memory[part, row_axis + 1]
        view["channel_step"] = memory[part, 2 if planar else memory.shape[1] - 1]
    return True


@helper
def is_dense(view: Any, channels: int) -> bool:
    """Whether the image fills the `height * width * channels` bytes from its address, HWC or CHW."""
    last = (view["height"] - 1) * view["row_step"] + (view["width"] - 1) * view["pixel_step"]
    return bool(last + (channels - 1) * view["channel_step"] == view["height"] * view["width"] * channels - 1)


# From here on, an array of numbers has one for all samples or one for each.


@with_gil
def shift(views: Array, down: Array, right: Array) -> None:
    for sample in range(len(views)):
        views[sample]["top"] += down[sample if len(down) > 1 else 0]
        views[sample]["left"] += right[sample if len(right) > 1 else 0]


@with_gil
def trim(views: Array, heights: Array, widths: Array) -> None:
    """Forget all that is outside the window, which must be inside the image."""
    for sample in range(len(views)):
        view = views[sample]
        view["address"] += view["top"] * view["row_step"] + view["left"] * view["pixel_step"]
        view["top"], view["left"] = 0, 0
        view["height"] = heights[sample if len(heights) > 1 else 0]
        view["width"] = widths[sample if len(widths) > 1 else 0]


@with_gil
def flip(views: Array, chosen: Array, vertical: bool, lengths: Array) -> None:
    """Mirror the chosen views, whose windows have `lengths` along that axis."""
    for sample in range(len(views)):
        if not chosen[sample]:
            continue
        view, length = views[sample], lengths[sample if len(lengths) > 1 else 0]
        if vertical:
            view["address"] += (view["height"] - 1) * view["row_step"]
            view["row_step"], view["top"] = -view["row_step"], view["height"] - view["top"] - length
        else:
            view["address"] += (view["width"] - 1) * view["pixel_step"]
            view["pixel_step"], view["left"] = -view["pixel_step"], view["width"] - view["left"] - length


_ROW = 1 << 32


@with_gil
def begin(views: Array, heights: Array, widths: Array) -> None:
    for sample in range(len(views)):
        view = views[sample]
        view["address"], view["row_step"], view["pixel_step"], view["top"], view["left"] = 0, _ROW, 1, 0, 0
        view["height"] = heights[sample if len(heights) > 1 else 0]
        view["width"] = widths[sample if len(widths) > 1 else 0]


@with_gil
def cover(windows: Array, views: Array) -> None:
    """The top, left, height and width of what each view shows."""
    for sample in range(len(views)):
        view, window = views[sample], windows[sample]
        down, across = (view["height"] - 1) * view["row_step"], (view["width"] - 1) * view["pixel_step"]
        window[0], window[1] = divmod(view["address"] + min(down, 0) + min(across, 0), _ROW)
        window[2], window[3] = view["height"], view["width"]


@with_gil
def rebase(out: Array, views: Array, made: Array, windows: Array) -> bool:
    """`made` views the real pixels of `windows`. False if a view reaches beyond them."""
    for sample in range(len(views)):
        view, real, result = views[sample], made[sample], out[sample]
        y, x = divmod(view["address"], _ROW)
        y, x = y - windows[sample, 0], x - windows[sample, 1]
        down = 1 if view["row_step"] > 0 else -1
        last_y, last_x = y + down * (view["height"] - 1), x + view["pixel_step"] * (view["width"] - 1)
        if (
            min(y, last_y, x, last_x) < 0
            or max(y, last_y) >= real["height"]
            or max(x, last_x) >= real["width"]
        ):
            return False
        result["address"] = real["address"] + y * real["row_step"] + x * real["pixel_step"]
        result["row_step"], result["pixel_step"] = (
            down * real["row_step"],
            view["pixel_step"] * real["pixel_step"],
        )
        result["channel_step"] = real["channel_step"]
        result["height"], result["width"] = view["height"], view["width"]
        result["top"], result["left"] = view["top"], view["left"]
    return True
