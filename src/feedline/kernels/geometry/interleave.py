"""Copying views of images into HWC arrays of their own."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.geometry.views import is_dense
from feedline.kernels.jit import kernel
from feedline.kernels.simd.vectors import LANES, load_byte, load_bytes, loader, shuffler, store

_load_run = loader(np.uint8, 3 * LANES)
_join = shuffler(range(2 * LANES))
_weave = shuffler(channel * LANES + lane for lane in range(LANES) for channel in range(3))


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
