"""Views: where each image of a batch lies in memory, and the window of it that is wanted.

Cropping, padding, flipping and transposing edit a view and move no pixel. A flip is a negative step. A window
that reaches outside the image is padding.

A virtual view is of an image that is still to be decoded or resized. The address of its pixel is the row and
column, packed into one number. It is edited like any other, which shows what part of the image must be made.
`rebase` then points it at that part.
"""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import Record, helper, inlined, kernel, with_gil
from feedline.kernels.simd import LANES, address_of, load_byte, load_bytes, make_loader, make_shuffler, store

VIEW = np.dtype(
    [
        (field, np.int64)
        for field in ("address", "height", "width", "row_step", "pixel_step", "channel_step", "top", "left")
    ]
)
"""An image's first pixel, its size and its steps in bytes, then the corner of the window, relative to that pixel."""

_VIRTUAL_ROW_STEP = 1 << 32  # the row step of a virtual view
_load_run = make_loader(np.uint8, 3 * LANES)
_join = make_shuffler(range(2 * LANES))
_interleave_rgb = make_shuffler(channel * LANES + lane for lane in range(LANES) for channel in range(3))
_reverse_channels = make_shuffler(3 * lane + channel for lane in range(LANES) for channel in (2, 1, 0))


@with_gil
def view_rows(
    views: Array, indices: Array, starts: Array, memory: Array, planar: bool, height: int, width: int
) -> bool:
    """View the rows `indices` of a `Stack`, given its `starts` and `memory`. Return False if one is out of range."""
    row_axis = 3 if planar else 2
    for sample in range(len(views)):
        if not 0 <= indices[sample] < starts[-1]:
            return False
        part, count = np.uint64(0), np.uint64(len(memory))
        while count > 1:  # a binary search with no branch to mispredict
            half = count >> np.uint64(1)
            part += half & np.uint64(starts[part + half] - 1 - indices[sample] >> 63)
            count -= half
        view = views[sample]
        view["address"] = memory[part, 0] + (indices[sample] - starts[part]) * memory[part, 1]
        view["height"], view["width"], view["top"], view["left"] = height, width, 0, 0
        view["row_step"], view["pixel_step"] = memory[part, row_axis], memory[part, row_axis + 1]
        view["channel_step"] = memory[part, 2 if planar else memory.shape[1] - 1]
    return True


@with_gil
def pad(views: Array, tops: Array, lefts: Array) -> None:
    """Move the corner of each window up and left, outside its image."""
    for sample in range(len(views)):
        views[sample]["top"] -= broadcast_item(tops, sample)
        views[sample]["left"] -= broadcast_item(lefts, sample)


@with_gil
def crop(views: Array, tops: Array, lefts: Array, heights: Array, widths: Array, mirrors: bool) -> None:
    """Move each window, and shrink its image to the pixels that it shows, directly or in a border that `mirrors`."""
    for sample in range(len(views)):
        view = views[sample]
        top, left = view["top"] + broadcast_item(tops, sample), view["left"] + broadcast_item(lefts, sample)
        y, view["height"] = _find_visible_range(top, broadcast_item(heights, sample), view["height"], mirrors)
        x, view["width"] = _find_visible_range(left, broadcast_item(widths, sample), view["width"], mirrors)
        view["address"] += y * view["row_step"] + x * view["pixel_step"]
        view["top"], view["left"] = top - y, left - x


@with_gil
def transpose(views: Array, chosen: Array) -> None:
    """Swap the rows and columns of the chosen views."""
    for sample in range(len(views)):
        if chosen[sample]:
            view = views[sample]
            view["height"], view["width"] = view["width"], view["height"]
            view["row_step"], view["pixel_step"] = view["pixel_step"], view["row_step"]
            view["top"], view["left"] = view["left"], view["top"]


@with_gil
def flip(views: Array, chosen: Array, vertical: bool, lengths: Array) -> None:
    """Mirror the chosen views, whose windows have `lengths` along that axis."""
    for sample in range(len(views)):
        # Multiplying by the choice is quicker than a branch, which would be mispredicted half the time.
        view, length, flips = views[sample], broadcast_item(lengths, sample), np.int64(chosen[sample])
        if vertical:
            view["address"] += flips * (view["height"] - 1) * view["row_step"]
            view["top"] += flips * (view["height"] - 2 * view["top"] - length)
            view["row_step"] -= 2 * flips * view["row_step"]
        else:
            view["address"] += flips * (view["width"] - 1) * view["pixel_step"]
            view["left"] += flips * (view["width"] - 2 * view["left"] - length)
            view["pixel_step"] -= 2 * flips * view["pixel_step"]


@with_gil
def make_virtual(views: Array, heights: Array, widths: Array) -> None:
    """Fill in virtual views of whole images of these sizes."""
    for sample in range(len(views)):
        view = views[sample]
        view["address"], view["row_step"], view["pixel_step"], view["top"], view["left"] = (
            0,
            _VIRTUAL_ROW_STEP,
            1,
            0,
            0,
        )
        view["height"], view["width"] = broadcast_item(heights, sample), broadcast_item(widths, sample)


@with_gil
def lay_out(views: Array, windows: Array, channels: int, multiple: int, is_transient: bool) -> int:
    """Fill in views of planes for each window's size, from address 0, and return how many bytes they span.

    Each row of pixels takes a `multiple` of bytes. Transient images all lie in one place.
    """
    size = 0
    for sample in range(len(views)):
        view, height, width = views[sample], windows[sample, 2], windows[sample, 3]
        view["address"], view["height"], view["width"] = 0 if is_transient else size, height, width
        view["row_step"], view["pixel_step"] = -(-width // multiple) * multiple, 1
        view["channel_step"], view["top"], view["left"] = height * view["row_step"], 0, 0
        size = max(size, view["address"] + channels * view["channel_step"])
    return size


@with_gil
def place(views: Array, memory: Array) -> None:
    """Move views whose addresses count from 0 into `memory`."""
    for sample in range(len(views)):
        views[sample]["address"] += address_of(memory)


@with_gil
def fill_bounds(windows: Array, views: Array) -> None:
    """Write the top, left, height and width of the region that each virtual view shows."""
    for sample in range(len(views)):
        window = windows[sample]
        window[0], window[1], window[2], window[3] = _get_bounds(views[sample])


@with_gil
def rebase(out: Array, views: Array, reals: Array, windows: Array) -> bool:
    """Point virtual views at `reals`, which view the pixels of `windows`. Return False if one reaches beyond them."""
    for sample in range(len(views)):
        view, real, result = views[sample], reals[sample], out[sample]
        top, left, height, width = _get_bounds(view)
        top, left = top - windows[sample, 0], left - windows[sample, 1]
        if min(top, left) < 0 or top + height > real["height"] or left + width > real["width"]:
            return False
        y, x = divmod(view["address"], _VIRTUAL_ROW_STEP)
        y, x = y - windows[sample, 0], x - windows[sample, 1]
        result["address"] = real["address"] + y * real["row_step"] + x * real["pixel_step"]
        result["row_step"] = _to_real_step(view["row_step"], real)
        result["pixel_step"] = _to_real_step(view["pixel_step"], real)
        result["channel_step"] = real["channel_step"]
        result["height"], result["width"] = view["height"], view["width"]
        result["top"], result["left"] = view["top"], view["left"]
    return True


@kernel
def copy(views: Array, targets: Array, channels: int) -> bool:
    """Copy each view's image into its target. Return False if that is not a contiguous HWC image of the same size."""
    for sample in range(len(views)):
        view, target, out = views[sample], targets[sample], targets[sample].address
        if not (
            is_contiguous(target, channels) and target.height == view.height and target.width == view.width
        ):
            return False
        width, pixel_step, channel_step = view.width, view.pixel_step, view.channel_step
        for y in range(view.height):
            at, x = view.address + y * view.row_step, 0
            if pixel_step == 1 and channels == 3:
                while x + LANES <= width:
                    red, green = load_bytes(at + x), load_bytes(at + x + channel_step)
                    blue = load_bytes(at + x + 2 * channel_step)
                    store(out + 3 * x, _interleave_rgb(_join(red, green), _join(blue, blue)))
                    x += LANES
            elif pixel_step == channels and (channel_step == 1 or channels == 1):
                while (width - x) * channels >= 3 * LANES:
                    store(out + channels * x, _load_run(at + channels * x))
                    x += 3 * LANES // channels
            elif pixel_step == channels == 3 and channel_step == -1:
                while x + LANES <= width:
                    run = _load_run(at + 3 * x - 2)
                    store(out + 3 * x, _reverse_channels(run, run))
                    x += LANES
            for channel in range(channels):
                for rest in range(x, width):
                    store(
                        out + channels * rest + channel,
                        load_byte(at + rest * pixel_step + channel * channel_step),
                    )
            out += width * channels
    return True


@helper
def is_contiguous(view: Record, channels: int) -> bool:
    """Return whether the image fills the `height * width * channels` bytes from its address, as HWC or CHW."""
    last = (view["height"] - 1) * view["row_step"] + (view["width"] - 1) * view["pixel_step"]
    return bool(last + (channels - 1) * view["channel_step"] == view["height"] * view["width"] * channels - 1)


@inlined
def broadcast_item(numbers: Array, sample: int) -> int:
    """Return a sample's number, from an array that has one for all samples or one for each."""
    return int(numbers[sample if len(numbers) > 1 else 0])


@inlined
def _find_visible_range(start: int, length: int, size: int, mirrors: bool) -> tuple[int, int]:
    """Return the start and length of what a window shows along one axis, which is at least the nearest pixel."""
    first, last = start, start + length - 1
    if mirrors:
        first, last = min(first, 2 * (size - 1) - last), max(last, -first)
    first, last = min(max(first, 0), size - 1), min(max(last, 0), size - 1)
    return first, last + 1 - first


@inlined
def _get_bounds(view: Record) -> tuple[int, int, int, int]:
    down, across = (view["height"] - 1) * view["row_step"], (view["width"] - 1) * view["pixel_step"]
    top, left = divmod(view["address"] + min(down, 0) + min(across, 0), _VIRTUAL_ROW_STEP)
    last_row, last_column = divmod(abs(down) + abs(across), _VIRTUAL_ROW_STEP)
    return top, left, last_row + 1, last_column + 1


@inlined
def _to_real_step(step: int, real: Record) -> int:
    return int(step * real["pixel_step"] if abs(step) == 1 else step // _VIRTUAL_ROW_STEP * real["row_step"])
