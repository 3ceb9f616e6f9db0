"""Moving and erasing NCHW tensors, by draws that were made on the CPU.

Nothing here reads a value back from the device, which would make the consumer wait for it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from feedline.core.spec import Array
from feedline.interop.torch.transfer import Transfer, has_float64
from feedline.kernels.random import _GOLDEN_GAMMA, _MULTIPLIERS
from feedline.transforms.geometry.frame import CropMove, FlipMove, Move, PadMove, TransposeMove
from feedline.transforms.image import each


class TorchImages:
    """A batch. It never writes to the tensor that it was given."""

    def __init__(self, images: torch.Tensor, transfer: Transfer) -> None:
        self.images, self._transfer = images, transfer

    @property
    def height(self) -> int:
        return self.images.shape[2]

    @property
    def width(self) -> int:
        return self.images.shape[3]

    def move(self, move: Move) -> None:
        """One of the moves that `plan.offload` leaves to a device."""
        images, height, width = self.images, int(move.height), int(move.width)
        match move:
            case PadMove(top=top, left=left) if move.mode != "constant":
                for axis, before, length in ((2, top, height), (3, left, width)):
                    old = images.shape[axis]
                    shown = np.pad(np.arange(old), (int(before), int(length - old - before)), move.mode)
                    images = images.index_select(axis, self._transfer.send(shown))
            case PadMove(top=top, left=left):
                images = images.new_empty((*images.shape[:2], height, width)).copy_(
                    self.by_channel(move.fill)
                )
                images[:, :, top : top + self.height, left : left + self.width] = self.images
            case CropMove():
                tops, lefts = self._transfer.send(
                    np.stack(np.broadcast_arrays(each(move.top), each(move.left)))
                )
                images = images.unfold(2, height, 1).unfold(3, width, 1)[
                    self._count(len(images)), :, tops, lefts
                ]
            case FlipMove() | TransposeMove():
                changed = (
                    images.flip(3 - move.vertical) if isinstance(move, FlipMove) else images.transpose(2, 3)
                )
                images = torch.where(self._transfer.send(move.chosen).view(-1, 1, 1, 1), changed, images)
            case _:
                raise NotImplementedError(f"A device cannot make a {type(move).__name__}")
        self.images = images

    def erase(self, boxes: Array, colour: Array | None) -> None:
        """Paint one of `kernels.rects.RECT` on each image, with a colour or else with noise."""
        sides = np.stack([boxes[side] for side in ("top", "height", "left", "width")])
        top, height, left, width = self._transfer.send(sides).view(4, -1, 1, 1, 1)
        down, across = self._count(self.height)[:, None] - top, self._count(self.width) - left
        inside = ((down >= 0) & (down < height)) & ((across >= 0) & (across < width))
        if colour is not None:
            self.images = torch.where(inside, self.by_channel(colour), self.images)
        elif (sizes := self.images.shape[1] * boxes["height"] * boxes["width"]).any():
            noise = self._noise(boxes["noise"], sizes).to(self.images)
            self.images = self.images.masked_scatter(inside, noise)

    def by_channel(self, values: float | Sequence[float] | Array) -> torch.Tensor:
        """One number, or one for each channel, in the images' dtype."""
        dtype = str(self.images.dtype).removeprefix("torch.")
        return self._transfer.send(np.array(values, dtype, ndmin=1)).view(-1, 1, 1)

    def _count(self, length: int) -> torch.Tensor:
        return torch.arange(length, device=self._transfer.device)

    def _noise(self, streams: Array, sizes: Array) -> torch.Tensor:
        """The first numbers of each stream, end to end: `kernels.random.gaussian` in wrapping int64."""
        transfer = self._transfer if has_float64(self._transfer.device) else Transfer(torch.device("cpu"))
        total, gamma = int(sizes.sum()), _GOLDEN_GAMMA.view(np.int64)
        rewound = streams + (1 + sizes - np.cumsum(sizes)) * gamma  # so that one count can run through all
        starts, repeats = transfer.send(np.stack([rewound, sizes]))
        count = torch.arange(total, device=transfer.device)
        bits = starts.repeat_interleave(repeats, output_size=total) + count * int(gamma)
        for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
            bits = (bits ^ _high_bits(bits, shift)) * int(multiplier.view(np.int64))
        bits ^= _high_bits(bits, 31)
        radius = (_high_bits(bits, 32).double() + 0.5) * 2.0**-32
        angle = (bits & 0xFFFFFFFF).double() * 2.0**-32
        return torch.mul((-2 * radius.log()).sqrt(), (2 * math.pi * angle).cos()).float()


def _high_bits(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """A right shift that does not drag the sign along."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)
