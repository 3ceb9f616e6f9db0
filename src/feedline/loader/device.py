"""Delivering batches on a torch device, one ahead of the consumer."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.context import BatchContext
from feedline.batch.tensors import to_torch_dtype
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.core.threads import ordered_map, split_range
from feedline.engine import offload
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch, Plan
from feedline.engine.source import Options
from feedline.loader.device_steps import DeviceSteps
from feedline.loader.output import POSITIONS, ROWS, OutputOptions, list_arrays, map_arrays
from feedline.loader.torch_output import TorchOutput
from feedline.loader.transfer import Transfer, has_float64, make_transfer, parse_device
from feedline.ops.transform import BatchedStep

_PIXELS_PER_LAUNCH = 8 << 20
_MAX_BATCHES_PER_LAUNCH = 16
_MAX_ROWS_PER_READ = 256


class DeviceOutput(TorchOutput):
    """Sends batches to a device, and runs the last steps of their images there.

    Workers stop short of those steps, and leave out resident columns, whose images stay on the device.
    """

    needs_row_ids = True

    def __init__(self, pipeline: Pipeline, names: Sequence[str], options: OutputOptions) -> None:
        super().__init__(pipeline, names, options)
        self._options, self._column_order = options, names
        self._device = parse_device(options.device)
        self.pipeline = self.pipeline.keep(
            [name for name in pipeline.columns if name in (*names, *options.on_host)]
        )
        self._offloaded: dict[str, Sequence[BatchedStep]] = {}
        if options.resident:
            self.pipeline, self._offloaded = offload.split_for_residence(self.pipeline, names)
            self.names = [name for name in names if name not in self._offloaded]
        else:
            for name in (name for name in names if name not in options.on_host):
                self.pipeline, steps = offload.split_at_widening(self.pipeline, name)
                if steps:
                    self._offloaded[name] = steps
        for name in names:
            dtypes = pipeline.columns[name].dtype, self.pipeline.columns[name].dtype
            if not has_float64(self._device) and any(dtype == np.float64 for dtype in dtypes):
                raise ValueError(
                    f"The column {name!r} would be float64 on the device, which {self._device} does not have. "
                    f'Cast it with .map(T.TypeCast("float32"), {name!r}), or leave it out'
                )

    def __getstate__(self) -> dict[str, Any]:
        on_device = "_transfer", "_steps", "_resident"  # these belong to this process
        return {name: value for name, value in vars(self).items() if name not in on_device}

    def start(self, world_size: int) -> None:
        # Only now does "cuda" come to mean the current device, which a launcher may have set meanwhile.
        _ = self._transfer, self._resident

    def stage(self, batch: Batch) -> Batch:
        return {
            name: values if name in (ROWS, POSITIONS) else map_arrays(self._transfer.stage, values)
            for name, values in batch.items()
        }

    def deliver(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        resident = self._resident.values()
        per_launch = _count_batches_per_launch(resident, self._options.batch_size) if resident else 1
        failures: list[Exception] = []
        arriving = _stop_at_failure(batches, failures)
        launched: deque[tuple[Batch, Any]] = deque()
        while True:
            due = len(launched)
            launched += self._launch(list(itertools.islice(arriving, per_launch)), seed, epoch)
            if not launched:
                break
            for _ in range(due):
                yield self._hand_over(*launched.popleft())
        if failures:  # in its turn, after the batches that came before it
            raise failures.pop()

    def explain(self) -> list[str]:
        lines = []
        how = "resident on" if self._options.resident else "sent to"
        for name, steps in self._offloaded.items():
            lines.append(f"{how} device {self._device}: {name} ({self.pipeline.columns[name]})")
            if steps:
                lines.append(f"on the device: {' > '.join(repr(step.op) for step in steps)}")
                lines.append(f"  gives {name} ({steps[-1].outputs[0]})")
        return [*lines, *(f"{line}, on device {self._device}" for line in super().explain())]

    @functools.cached_property
    def _transfer(self) -> Transfer:
        return make_transfer(self._device)

    @functools.cached_property
    def _steps(self) -> dict[str, DeviceSteps]:
        specs = self.pipeline.columns
        return {
            name: DeviceSteps(steps, specs[name], self._transfer) for name, steps in self._offloaded.items()
        }

    @functools.cached_property
    def _resident(self) -> dict[str, torch.Tensor]:
        names = list(self._offloaded) if self._options.resident else []
        return _upload_columns(self.pipeline, names, self._transfer, self._options.workers)

    def _launch(self, group: list[Batch], seed: int, epoch: int) -> list[tuple[Batch, Any]]:
        """Queue all the device's work for some batches, and return each with the event that follows that work."""
        if not group:
            return []
        sizes = [len(batch[ROWS]) for batch in group]
        rows, positions = (np.concatenate([batch.pop(key) for batch in group]) for key in (ROWS, POSITIONS))
        context = BatchContext(rows, rows, positions, seed, epoch)
        send = self._transfer.send
        with self._transfer.use_side_stream():
            sent = [{name: map_arrays(send, values) for name, values in batch.items()} for batch in group]
            for name, steps in self._steps.items():
                inputs = self._resident[name].index_select(0, send(rows)) if self._resident else sent[0][name]
                assert not isinstance(inputs, list)
                images = steps(inputs, context)
                # Clones give each batch memory of its own.
                parts = (
                    [part.clone() for part in images.split_with_sizes(sizes)] if len(group) > 1 else [images]
                )
                for batch, part in zip(sent, parts, strict=True):
                    batch[name] = part
        return list(zip(sent, itertools.repeat(self._transfer.record_event())))

    def _hand_over(self, batch: Batch, event: Any) -> Batch:
        self._transfer.hand_over(list_arrays(batch), event)
        return self._restore_chw({name: batch[name] for name in self._column_order} | batch)


def _stop_at_failure(batches: Iterator[Batch], failures: list[Exception]) -> Iterator[Batch]:
    try:
        yield from batches
    except Exception as error:
        failures.append(error)


def _count_batches_per_launch(resident: Iterable[torch.Tensor], batch_size: int) -> int:
    """Return how many batches share a launch, since a small batch's kernels take longer to launch than to run."""
    pixels = batch_size * sum(math.prod(images.shape[1:]) for images in resident)
    return min(math.ceil(_PIXELS_PER_LAUNCH / max(pixels, 1)), _MAX_BATCHES_PER_LAUNCH)


def _upload_columns(
    pipeline: Pipeline, names: Sequence[str], transfer: Transfer, workers: int
) -> dict[str, torch.Tensor]:
    """Copy every row of some columns to the device. Columns with the same values share one copy."""
    distinct = {pipeline.slots[name]: name for name in names}
    resident = {slot: _upload_column(pipeline, name, transfer, workers) for slot, name in distinct.items()}
    return {name: resident[pipeline.slots[name]] for name in names}


def _upload_column(pipeline: Pipeline, name: str, transfer: Transfer, workers: int) -> torch.Tensor:
    plan = Plan(pipeline, [name], Options(exact=True))
    count = len(pipeline)

    def read(part: range) -> Array:
        rows = np.arange(part.start, part.stop)
        return np.asarray(plan.batch(plan.make_context(rows, rows, seed=0))[name])

    first = read(range(min(count, 1)))  # only data shows the shape that a user's step gives
    rows_per_read = min(math.ceil(_PIXELS_PER_LAUNCH / max(first.size, 1)), _MAX_ROWS_PER_READ)
    parts = split_range(range(count), rows_per_read)
    with transfer.use_side_stream(), ordered_map(read, parts, workers) as results:
        try:
            stored = torch.empty(
                (count, *first.shape[1:]), dtype=to_torch_dtype(first.dtype), device=transfer.device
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
            stored[part.start : part.stop] = transfer.send(images)
    return stored
