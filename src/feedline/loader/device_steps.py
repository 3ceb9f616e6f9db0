"""Running the last steps of a column in torch, with the draws and values that they have on the CPU.

Nothing here reads a value back from the device, which would make the consumer wait for it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from feedline.batch.context import BatchContext
from feedline.batch.tensors import to_torch_dtype
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec
from feedline.engine.output_writer import Lut
from feedline.kernels.random import GOLDEN_GAMMA, MULTIPLIERS
from feedline.loader.transfer import Transfer, has_float64
from feedline.ops.geometric import Geometric
from feedline.ops.image import Erasing, Pointwise, as_int64_array
from feedline.ops.moves import CropMove, FlipMove, Move, PadMove, TransposeMove, draw_moves
from feedline.ops.transform import BatchedStep


class DeviceSteps:
    """Runs the steps that `engine.offload` has split off a column with this spec.

    Call it inside `transfer.use_side_stream`.
    """

    def __init__(self, steps: Sequence[BatchedStep], spec: Spec, transfer: Transfer) -> None:
        self._spec, self._transfer = spec, transfer
        self._output_spec = steps[-1].outputs[0] if steps else spec
        grouped = itertools.groupby(steps, lambda step: isinstance(step.op, Pointwise) or id(step))
        self._runs = [tuple(run) for _, run in grouped]
        self._tables: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, batch: torch.Tensor, context: BatchContext) -> torch.Tensor:
        if not len(batch):
            shape = 0, *(length or 0 for length in self._output_spec.shape)
            return batch.new_empty(shape, dtype=to_torch_dtype(self._output_spec.dtype))
        spec = Spec(self._spec.dtype, batch.shape[1:], self._spec.layout)
        images = _DeviceImages(_as_chw(batch, spec), self._transfer)
        for run in self._runs:
            op, output_spec = run[0].op, _infer_output(run, spec, context)
            draws = context.draws(run[0].id.key)
            if isinstance(op, Geometric):
                for move in draw_moves(op, draws, images.height, images.width):
                    images.move(move)
            elif isinstance(op, Erasing):
                for rects in op.draw(draws, spec):
                    images.erase(rects, op._get_fill(spec))
            elif spec.dtype == np.uint8:
                images.images = self._look_up(images.images, run, spec)
            else:  # a change of layout needs no work, as the images are always NCHW
                for step in run:
                    assert isinstance(step.op, Pointwise)
                    images.images = step.op._compute_floats(images.images, images.send_channels).to(
                        to_torch_dtype(step.outputs[0].dtype)
                    )
            spec = output_spec
        return _from_chw(images.images, spec).contiguous()

    def _look_up(self, images: torch.Tensor, run: Sequence[BatchedStep], spec: Spec) -> torch.Tensor:
        """Apply pointwise steps by a table that the CPU made, so that the device's arithmetic cannot change a bit."""
        if (key := (id(run), images.shape[1])) not in self._tables:
            self._tables[key] = self._make_table(run, spec)
        table, starts = self._tables[key]
        # The order of the memory is settled here, while a pixel is still one byte.
        order = torch.channels_last if self._output_spec.layout == "HWC" else torch.contiguous_format
        indices = images.contiguous(memory_format=order) + starts
        values = table.index_select(0, indices.as_strided((indices.numel(),), (1,)))
        return values.as_strided(indices.shape, indices.stride())

    def _make_table(self, run: Sequence[BatchedStep], spec: Spec) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output for each channel and level, end to end, and where each channel starts."""
        channels, levels = (values := Lut.from_steps(run, spec, exact=True).values).shape
        starts = np.arange(channels, dtype=np.int32).reshape(-1, 1, 1) * levels
        return self._transfer.send(values.flatten()), self._transfer.send(starts)


class _DeviceImages:
    """An NCHW batch to which moves and erasures are applied. It never writes to the tensor that it was given."""

    def __init__(self, images: torch.Tensor, transfer: Transfer) -> None:
        self.images, self._transfer = images, transfer

    @property
    def height(self) -> int:
        return self.images.shape[2]

    @property
    def width(self) -> int:
        return self.images.shape[3]

    def move(self, move: Move) -> None:
        """Apply one of the moves that `engine.offload` leaves to a device."""
        images, height, width = self.images, int(move.height), int(move.width)
        match move:
            case PadMove(top=top, left=left) if move.mode != "constant":
                for axis, margin, length in ((2, top, height), (3, left, width)):
                    old = images.shape[axis]
                    indices = np.pad(np.arange(old), (int(margin), int(length - old - margin)), move.mode)
                    images = images.index_select(axis, self._transfer.send(indices))
            case PadMove(top=top, left=left):
                images = images.new_empty((*images.shape[:2], height, width)).copy_(
                    self.send_channels(move.fill)
                )
                images[:, :, top : top + self.height, left : left + self.width] = self.images
            case CropMove():
                tops, lefts = self._transfer.send(
                    np.stack(np.broadcast_arrays(as_int64_array(move.top), as_int64_array(move.left)))
                )
                images = images.unfold(2, height, 1).unfold(3, width, 1)[
                    self._arange(len(images)), :, tops, lefts
                ]
            case FlipMove() | TransposeMove():
                changed = (
                    images.flip(3 - move.vertical) if isinstance(move, FlipMove) else images.transpose(2, 3)
                )
                images = torch.where(self._transfer.send(move.chosen).view(-1, 1, 1, 1), changed, images)
            case _:
                raise NotImplementedError(f"A device cannot make a {type(move).__name__}")
        self.images = images

    def erase(self, boxes: Array, color: Array | None) -> None:
        """Fill one `kernels.rects.RECT` of each image with a colour, or else with noise."""
        sides = np.stack([boxes[side] for side in ("top", "height", "left", "width")])
        top, height, left, width = self._transfer.send(sides).view(4, -1, 1, 1, 1)
        down, across = self._arange(self.height)[:, None] - top, self._arange(self.width) - left
        inside = ((down >= 0) & (down < height)) & ((across >= 0) & (across < width))
        if color is not None:
            self.images = torch.where(inside, self.send_channels(color), self.images)
        elif (sizes := self.images.shape[1] * boxes["height"] * boxes["width"]).any():
            noise = self._make_noise(boxes["noise"], sizes).to(self.images)
            self.images = self.images.masked_scatter(inside, noise)

    def send_channels(self, values: float | Sequence[float] | Array) -> torch.Tensor:
        """Send one number, or one for each channel, to the device in the images' dtype."""
        dtype = str(self.images.dtype).removeprefix("torch.")
        return self._transfer.send(np.array(values, dtype, ndmin=1)).view(-1, 1, 1)

    def _arange(self, length: int) -> torch.Tensor:
        return torch.arange(length, device=self._transfer.device)

    def _make_noise(self, streams: Array, sizes: Array) -> torch.Tensor:
        """Return the first numbers of each stream, end to end. It is `kernels.random.gaussian` in wrapping int64."""
        transfer = self._transfer if has_float64(self._transfer.device) else Transfer(torch.device("cpu"))
        total, gamma = int(sizes.sum()), GOLDEN_GAMMA.view(np.int64)
        rewound = streams + (1 + sizes - np.cumsum(sizes)) * gamma  # so that one count can run through all
        starts, repeats = transfer.send(np.stack([rewound, sizes]))
        count = torch.arange(total, device=transfer.device)
        bits = starts.repeat_interleave(repeats, output_size=total) + count * int(gamma)
        for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
            bits = (bits ^ _high_bits(bits, shift)) * int(multiplier.view(np.int64))
        bits ^= _high_bits(bits, 31)
        radius = (_high_bits(bits, 32).double() + 0.5) * 2.0**-32
        angle = (bits & 0xFFFFFFFF).double() * 2.0**-32
        return torch.mul((-2 * radius.log()).sqrt(), (2 * math.pi * angle).cos()).float()


def _high_bits(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """Shift right without dragging the sign along."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def _infer_output(run: Sequence[BatchedStep], spec: Spec, context: BatchContext) -> Spec:
    """Return the spec after some steps. After a user's step, the images may only now turn out to be wrong for them."""
    for step in run:
        try:
            (spec,) = step.infer_outputs((spec,))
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
