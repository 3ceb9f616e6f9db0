"""Running the last steps of a column in torch, with the draws and values that they have on the CPU.

Nothing here reads a value back from the device, which would make the consumer wait for it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from feedline.batch.context import BatchContext
from feedline.batch.tensors import torch_dtype
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec
from feedline.engine.fused import Lut
from feedline.kernels.random import _GOLDEN_GAMMA, _MULTIPLIERS
from feedline.loader.transfer import Transfer, has_float64
from feedline.ops.geometric import Geometric
from feedline.ops.image import Erasing, Pointwise, each
from feedline.ops.moves import CropMove, FlipMove, Move, PadMove, TransposeMove
from feedline.ops.transform import BatchedStep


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


class DeviceSteps:
    """What `plan.offload` has split off a column, which is `spec` before that. Call it inside `transfer.aside`."""

    def __init__(self, steps: Sequence[BatchedStep], spec: Spec, transfer: Transfer) -> None:
        self._spec, self._transfer = spec, transfer
        self._made = steps[-1].outputs[0] if steps else spec
        grouped = itertools.groupby(steps, lambda step: isinstance(step.op, Pointwise) or id(step))
        self._runs = [tuple(run) for _, run in grouped]
        self._tables: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, batch: torch.Tensor, context: BatchContext) -> torch.Tensor:
        if not len(batch):
            shape = 0, *(length or 0 for length in self._made.shape)
            return batch.new_empty(shape, dtype=torch_dtype(self._made.dtype))
        spec = Spec(self._spec.dtype, batch.shape[1:], self._spec.layout)
        held = TorchImages(_as_chw(batch, spec), self._transfer)
        for run in self._runs:
            op, made = run[0].op, _spec_after(run, spec, context)
            draws = context.draws(run[0].id.key)
            if isinstance(op, Geometric):
                for move in op._moves(draws, held.height, held.width):
                    held.move(move)
            elif isinstance(op, Erasing):
                held.erase(op.draw(draws, spec), op._fill_color(spec))
            elif spec.dtype == np.uint8:
                held.images = self._looked_up(held.images, run, spec)
            else:  # a change of layout needs no work, as the images are always NCHW
                for step in run:
                    assert isinstance(step.op, Pointwise)
                    held.images = step.op._formula(held.images, held.by_channel).to(
                        torch_dtype(step.outputs[0].dtype)
                    )
            spec = made
        return _from_chw(held.images, spec).contiguous()

    def _looked_up(self, images: torch.Tensor, run: Sequence[BatchedStep], spec: Spec) -> torch.Tensor:
        """The CPU runs the steps on all 256 levels, so the device's own arithmetic cannot change a bit."""
        if (key := (id(run), images.shape[1])) not in self._tables:
            self._tables[key] = self._table(run, spec)
        table, starts = self._tables[key]
        # The order of the memory is settled here, while a pixel is still one byte.
        order = torch.channels_last if self._made.layout == "HWC" else torch.contiguous_format
        places = images.contiguous(memory_format=order) + starts
        values = table.index_select(0, places.as_strided((places.numel(),), (1,)))
        return values.as_strided(places.shape, places.stride())

    def _table(self, run: Sequence[BatchedStep], spec: Spec) -> tuple[torch.Tensor, torch.Tensor]:
        """The output for each channel and level, end to end, and where each channel starts."""
        channels, levels = (values := Lut.of(run, spec, exact=True).values).shape
        starts = np.arange(channels, dtype=np.int32).reshape(-1, 1, 1) * levels
        return self._transfer.send(values.flatten()), self._transfer.send(starts)


def _spec_after(run: Sequence[BatchedStep], spec: Spec, context: BatchContext) -> Spec:
    """After a user's step, the images may only now turn out to be wrong for these."""
    for step in run:
        try:
            (spec,) = step.outputs_for((spec,))
        except DataError as error:
            raise context.error(0, error, step.id.title) from None
    return spec


def _as_chw(batch: torch.Tensor, spec: Spec) -> torch.Tensor:
    if len(spec.shape) == 2:
        return batch[:, None]
    return batch if spec.layout == "CHW" else batch.permute(0, 3, 1, 2)


def _from_chw(batch: torch.Tensor, spec: Spec) -> torch.Tensor:
    if len(spec.shape) == 2:
        return batch[:, 0]
    return batch if spec.layout == "CHW" else batch.permute(0, 2, 3, 1)
