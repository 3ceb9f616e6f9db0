"""Views of images that do not exist yet, because they are still to be decoded or resized.

The address of a virtual pixel is its row and column, packed into one number. Steps edit such views like any
others, which shows what part of each image must be made. `rebase` then points them at that part.
"""

from feedline.core.spec import Array
from feedline.kernels.jit import brief

_ROW = 1 << 32


@brief
def begin(views: Array, heights: Array, widths: Array) -> None:
    for sample in range(len(views)):
        view = views[sample]
        view["address"], view["row_step"], view["pixel_step"], view["top"], view["left"] = 0, _ROW, 1, 0, 0
        view["height"] = heights[sample if len(heights) > 1 else 0]
        view["width"] = widths[sample if len(widths) > 1 else 0]


@brief
def cover(windows: Array, views: Array) -> None:
    """The top, left, height and width of what each view shows."""
    for sample in range(len(views)):
        view, window = views[sample], windows[sample]
        down, across = (view["height"] - 1) * view["row_step"], (view["width"] - 1) * view["pixel_step"]
        window[0], window[1] = divmod(view["address"] + min(down, 0) + min(across, 0), _ROW)
        window[2], window[3] = view["height"], view["width"]


@brief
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
