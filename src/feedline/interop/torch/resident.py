"""Images that stay on the device: computed once up to their first random step, then gathered there."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from feedline.core.errors import DataError
from feedline.core.parallel import chunks, ordered_map
from feedline.core.spec import Array
from feedline.interop.torch.tensors import torch_dtype
from feedline.interop.torch.transfer import Transfer
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Program
from feedline.plan.source import Options

_PIXELS_AT_ONCE = 8 << 20
_MOST_BATCHES_AT_ONCE = 16
_MOST_ROWS_A_READ = 256


def batches_at_once(stores: Iterable[torch.Tensor], batch_size: int) -> int:
    """Launching a small batch's kernels takes longer than running them, so batches share launches."""
    pixels = batch_size * sum(math.prod(store.shape[1:]) for store in stores)
    return min(math.ceil(_PIXELS_AT_ONCE / max(pixels, 1)), _MOST_BATCHES_AT_ONCE)


def uploaded(
    pipeline: Pipeline, names: Sequence[str], transfer: Transfer, workers: int
) -> dict[str, torch.Tensor]:
    """Every row of some columns. Views of one image share its copy."""
    distinct = {pipeline.slots[name]: name for name in names}
    stores = {slot: _uploaded(pipeline, name, transfer, workers) for slot, name in distinct.items()}
    return {name: stores[pipeline.slots[name]] for name in names}


def _uploaded(pipeline: Pipeline, name: str, transfer: Transfer, workers: int) -> torch.Tensor:
    program, count = Program(pipeline, [name], Options(exact=True)), len(pipeline)

    def read(part: range) -> Array:
        rows = np.arange(part.start, part.stop)
        return np.asarray(program.batch(program.samples(rows, rows, seed=0))[name])

    first = read(range(min(count, 1)))  # only data shows the shape that a user's step gives
    at_once = min(math.ceil(_PIXELS_AT_ONCE / max(first.size, 1)), _MOST_ROWS_A_READ)
    parts = chunks(range(count), at_once)
    with transfer.aside(), ordered_map(read, parts, workers) as results:
        try:
            store = torch.empty(
                (count, *first.shape[1:]), dtype=torch_dtype(first.dtype), device=transfer.device
            )
        except RuntimeError as error:
            error.add_note(f"resident=True needs {count * first.nbytes:,} bytes for {name!r}. Leave it out")
            raise
        for part, images in zip(parts, results, strict=True):
            if images.shape[1:] != first.shape[1:]:
                raise DataError(
                    f"resident=True needs one size, but {name!r} is {first.shape[1:]} in sample 0 and "
                    f"{images.shape[1:]} in sample {part.start}. Begin with T.Resize((height, width))"
                )
            store[part.start : part.stop] = transfer.send(images)
    return store
