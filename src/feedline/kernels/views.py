"""Views: where each uint8 image of a batch lies in memory, and the window of it that is wanted.

Cropping, padding, flipping and transposing edit a view and move no pixel. A flip is a negative step. A window
that reaches outside the image is padding.

A virtual view is of an image that is still to be decoded or resized. The address of its pixel is the row and
column, packed into one number. Moves edit it like any other, which shows what part of the image must be made.
`rebase` then points it at that part.
"""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import Record, helper, inlined, kernel, with_gil
from feedline.kernels.simd import LANES, load_byte, load_bytes, loader, shuffler, store

_ROW = 1 << 32

VIEW = np.dtype(
    [
        (field, np.int64)
        for field in ("address", "height", "width", "row_step", "pixel_step", "channel_step", "top", "left")
    ]
)

_load_run = loader(np.uint8, 3 * LANES)
_join = shuffler(range(2 * LANES))
_weave = shuffler(channel * LANES + lane for lane in range(LANES) for channel in range(3))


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
def is_dense(view: Record, channels: int) -> bool:
    """Whether the image fills the `height * width * channels` bytes from its address, HWC or CHW."""
    last = (view["height"] - 1) * view["row_step"] + (view["width"] - 1) * view["pixel_step"]
    return bool(last + (channels - 1) * view["channel_step"] == view["height"] * view["width"] * channels - 1)


@inlined
def of_sample(numbers: Array, sample: int) -> int:
    """From an array that has one number for all samples, or one for each."""
    return int(numbers[sample if len(numbers) > 1 else 0])


@with_gil
def pad(views: Array, tops: Array, lefts: Array) -> None:
    for sample in range(len(views)):
        views[sample]["top"] -= of_sample(tops, sample)
        views[sample]["left"] -= of_sample(lefts, sample)


@with_gil
def crop(views: Array, tops: Array, lefts: Array, heights: Array, widths: Array, mirrors: bool) -> None:
    """Move each window, and forget all of the image that it does not show, not even in a border that `mirrors`."""
    for sample in range(len(views)):
        view = views[sample]
        top, left = view["top"] + of_sample(tops, sample), view["left"] + of_sample(lefts, sample)
        y, view["height"] = _shown(top, of_sample(heights, sample), view["height"], mirrors)
        x, view["width"] = _shown(left, of_sample(widths, sample), view["width"], mirrors)
        view["address"] += y * view["row_step"] + x * view["pixel_step"]
        view["top"], view["left"] = top - y, left - x


@inlined
def _shown(start: int, length: int, size: int, mirrors: bool) -> tuple[int, int]:
    """The first place and the length of what a window shows along one axis. It is at least the nearest pixel."""
    first, last = start, start + length - 1
    if mirrors:
        first, last = min(first, 2 * (size - 1) - last), max(last, -first)
    first, last = min(max(first, 0), size - 1), min(max(last, 0), size - 1)
    return first, last + 1 - first


@with_gil
def transpose(views: Array, chosen: Array) -> None:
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
        if not chosen[sample]:
            continue
        view, length = views[sample], of_sample(lengths, sample)
        if vertical:
            view["address"] += (view["height"] - 1) * view["row_step"]
            view["row_step"], view["top"] = -view["row_step"], view["height"] - view["top"] - length
        else:
            view["address"] += (view["width"] - 1) * view["pixel_step"]
            view["pixel_step"], view["left"] = -view["pixel_step"], view["width"] - view["left"] - length


@with_gil
def make_virtual(views: Array, heights: Array, widths: Array) -> None:
    for sample in range(len(views)):
        view = views[sample]
        view["address"], view["row_step"], view["pixel_step"], view["top"], view["left"] = 0, _ROW, 1, 0, 0
        view["height"], view["width"] = of_sample(heights, sample), of_sample(widths, sample)


@inlined
def _covered(view: Record) -> tuple[int, int, int, int]:
    down, across = (view["height"] - 1) * view["row_step"], (view["width"] - 1) * view["pixel_step"]
    top, left = divmod(view["address"] + min(down, 0) + min(across, 0), _ROW)
    tall, wide = divmod(abs(down) + abs(across), _ROW)
    return top, left, tall + 1, wide + 1


@with_gil
def cover(windows: Array, views: Array) -> None:
    """The top, left, height and width of what each virtual view shows."""
    for sample in range(len(views)):
        window = windows[sample]
        window[0], window[1], window[2], window[3] = _covered(views[sample])


@with_gil
def rebase(out: Array, views: Array, made: Array, windows: Array) -> bool:
    """`made` views the real pixels of `windows`. False if a view reaches beyond them."""
    for sample in range(len(views)):
        view, real, result = views[sample], made[sample], out[sample]
        top, left, height, width = _covered(view)
        top, left = top - windows[sample, 0], left - windows[sample, 1]
        if min(top, left) < 0 or top + height > real["height"] or left + width > real["width"]:
            return False
        y, x = divmod(view["address"], _ROW)
        y, x = y - windows[sample, 0], x - windows[sample, 1]
        result["address"] = real["address"] + y * real["row_step"] + x * real["pixel_step"]
        result["row_step"] = _real_step(view["row_step"], real)
        result["pixel_step"] = _real_step(view["pixel_step"], real)
        result["channel_step"] = real["channel_step"]
        result["height"], result["width"] = view["height"], view["width"]
        result["top"], result["left"] = view["top"], view["left"]
    return True


@inlined
def _real_step(step: int, real: Record) -> int:
    return int(step * real["pixel_step"] if abs(step) == 1 else step // _ROW * real["row_step"])


@kernel
def copy(views: Array, targets: Array, channels: int) -> bool:
    """False if a target is not a contiguous HWC image of its view's size."""
    for sample in range(len(views)):
        view, target, out = views[sample], targets[sample], targets[sample].address
        if not (is_dense(target, channels) and target.height == view.height and target.width == view.width):
            return False
        width, pixel_step, channel_step = view.width, view.pixel_step, view.channel_step
        for y in range(view.height):
            at, x = view.address + y * view.row_step, 0
            if pixel_step == 1 and channels == 3:
                while x + LANES <= width:
                    red, green = load_bytes(at + x), load_bytes(at + x + channel_step)
                    blue = load_bytes(at + x + 2 * channel_step)
                    store(out + 3 * x, _weave(_join(red, green), _join(blue, blue)))
                    x += LANES
            elif pixel_step == channels and (channel_step == 1 or channels == 1):
                while (width - x) * channels >= 3 * LANES:
                    store(out + channels * x, _load_run(at + channels * x))
                    x += 3 * LANES // channels
            for channel in range(channels):
                for rest in range(x, width):
                    store(
                        out + channels * rest + channel,
                        load_byte(at + rest * pixel_step + channel * channel_step),
                    )
            out += width * channels
    return True
