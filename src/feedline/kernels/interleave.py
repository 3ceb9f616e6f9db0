"""Copying views of images into HWC arrays of their own."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import kernel
from feedline.kernels.simd import LANES, load_byte, load_bytes, loader, shuffler, store

_load_run = loader(np.uint8, 3 * LANES)
_join = shuffler(range(2 * LANES))
_weave = shuffler(channel * LANES + lane for lane in range(LANES) for channel in range(3))


@kernel
def copy(views: Array, targets: Array, channels: int) -> None:
    """`targets` holds the address of each view's array."""
    for sample in range(len(views)):
        view, out = views[sample], targets[sample]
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
