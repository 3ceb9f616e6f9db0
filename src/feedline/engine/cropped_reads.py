"""The stage that reads only a crop of raw images or of masks, whose dtypes the fused stages do not take."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import RowError, renumber_errors
from feedline.core.spec import Array
from feedline.engine.fused import OnePass
from feedline.ops.apply_moves import apply_moves
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import PATHS, ChooseWindows, ReadTarget, read_sizes, read_windows
from feedline.ops.geometric import trace_step
from feedline.ops.moves import CropMove, Move, PadMove, draw_moves
from feedline.ops.step import Step, run_chain


@dataclass(frozen=True)
class CroppedRead(OnePass):
    """Two steps: one that reads files, and one whose moves begin with a crop, perhaps of a padded image."""

    @staticmethod
    def matches(reading: Step, cropping: Step) -> bool:
        if isinstance(reading, ReadTarget):
            is_reduced = reading.decode and reading.decode.reduce
            reads_files = bool(reading.classes) and reading.inputs[1] in (ENCODED, PATHS) and not is_reduced
        else:
            is_raw = isinstance(reading.op, Decode) and reading.op.mode == "raw"
            reads_files = is_raw and reading.built_in and reading.inputs == (ENCODED,)
        return reads_files and cropping.built_in and _count_leading_moves(trace_step(cropping)) > 0

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        reading, cropping = self.steps
        moves: list[Move] = []

        def choose_windows(sizes: Array) -> Array:
            with context.error_context(cropping.id.title):
                drawn = draw_moves(cropping.op, context.draws(cropping.id.key), *sizes.T.copy())
            windows, moves[:] = _split_off_crop(drawn, sizes)
            return windows

        if isinstance(reading, ReadTarget):
            masks = reading.run(columns, context, choose_windows)[0].values
            assert isinstance(masks, list)
            parts = [mask[..., None] for mask in masks]
        else:
            try:
                parts = self._decode(columns[0].to_numpy(), choose_windows, context)
            except RowError:
                return run_chain(self.steps, columns, context)  # which words the error
        (spec,), images = cropping.outputs, []
        with context.error_context(cropping.id.title), context.buffers.activate():
            for row, part in enumerate(parts):
                with renumber_errors([row]):
                    (image,) = apply_moves(part[None], [move.take_one(row) for move in moves])
                images.append(image if spec.layout else image[..., 0])
        return [Column(images, spec.layout)]

    def _decode(self, files: Column, choose_windows: ChooseWindows, context: BatchContext) -> list[Array]:
        decode = self.steps[0].op
        assert isinstance(decode, Decode)

        def decode_file(row: int, content: bytes | Array) -> Array:
            if isinstance(content, np.ndarray):
                return decode._cast_raw(content)
            return decode._decode_row(row, content, functools.partial(context.warn, row))

        windows = choose_windows(read_sizes(files, decode, context.buffers))
        return [
            part.pixels
            for part in read_windows(
                files, windows, decode_file, lambda tiff: tiff.dtype is not None, context.buffers
            )
        ]


def _count_leading_moves(moves: Sequence[Move]) -> int:
    """Return how many moves there are up to a crop that comes first or after one plain border, or else 0."""
    match moves:
        case [CropMove(), *_]:
            return 1
        case [PadMove(mode="constant"), CropMove(), *_]:
            return 2
    return 0


def _split_off_crop(moves: Sequence[Move], sizes: Array) -> tuple[Array, list[Move]]:
    """Return the window of each image that its moves need, and the moves that remain to be made on that."""
    count = _count_leading_moves(moves)
    crop, pad = moves[count - 1], moves[0]
    if not count:  # a step may pad in another way once it knows the sizes
        return np.hstack([np.zeros_like(sizes), sizes]), [*moves]
    assert isinstance(crop, CropMove)
    corners, sides = np.empty((2, *sizes.shape), np.int64)
    corners[:, 0], corners[:, 1], sides[:, 0], sides[:, 1] = crop.top, crop.left, crop.height, crop.width
    if not isinstance(pad, PadMove):
        return np.hstack([corners, sides]), [*moves[count:]]
    corners[:, 0] -= pad.top
    corners[:, 1] -= pad.left
    starts = corners.clip(0, sizes - 1)  # a crop that shows only the border still reads one pixel
    lengths = ((corners + sides).clip(0, sizes) - starts).clip(1)
    before = (starts - corners).clip(0)
    skipped = (corners - starts).clip(0)
    padded = np.maximum(before + lengths, skipped + sides)
    pad = replace(pad, height=padded[:, 0], width=padded[:, 1], top=before[:, 0], left=before[:, 1])
    return np.hstack([starts, lengths]), [
        pad,
        replace(crop, top=skipped[:, 0], left=skipped[:, 1]),
        *moves[count:],
    ]
