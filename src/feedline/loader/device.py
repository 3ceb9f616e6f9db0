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
from feedline.batch.tensors import torch_dtype
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.core.threads import chunks, ordered_map
from feedline.engine import offload
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch, Plan
from feedline.engine.source import Options
from feedline.loader.device_steps import DeviceSteps
from feedline.loader.output import POSITIONS, ROWS, Destination, each_array
from feedline.loader.torch_output import TorchOutput
from feedline.loader.transfer import Transfer, checked_device, has_float64, transfer_to
from feedline.ops.transform import BatchedStep

_PIXELS_AT_ONCE = 8 << 20
_MAX_BATCHES_AT_ONCE = 16
_MAX_ROWS_A_READ = 256


def batches_at_once(stores: Iterable[torch.Tensor], batch_size: int) -> int:
    """Launching a small batch's kernels takes longer than running them, so batches share launches."""
    pixels = batch_size * sum(math.prod(store.shape[1:]) for store in stores)
    return min(math.ceil(_PIXELS_AT_ONCE / max(pixels, 1)), _MAX_BATCHES_AT_ONCE)


def uploaded(
    pipeline: Pipeline, names: Sequence[str], transfer: Transfer, workers: int
) -> dict[str, torch.Tensor]:
    """Every row of some columns. Views of one image share its copy."""
    distinct = {pipeline.slots[name]: name for name in names}
    stores = {slot: _uploaded(pipeline, name, transfer, workers) for slot, name in distinct.items()}
    return {name: stores[pipeline.slots[name]] for name in names}


def _uploaded(pipeline: Pipeline, name: str, transfer: Transfer, workers: int) -> torch.Tensor:
    plan, count = Plan(pipeline, [name], Options(exact=True)), len(pipeline)

    def read(part: range) -> Array:
        rows = np.arange(part.start, part.stop)
        return np.asarray(plan.batch(plan.make_context(rows, rows, seed=0))[name])

    first = read(range(min(count, 1)))  # only data shows the shape that a user's step gives
    at_once = min(math.ceil(_PIXELS_AT_ONCE / max(first.size, 1)), _MAX_ROWS_A_READ)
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


class DeviceOutput(TorchOutput):
    """Workers stop short of the steps that are offloaded to the device. They leave out resident columns."""

    needs_marks = True

    def __init__(self, pipeline: Pipeline, names: Sequence[str], destination: Destination) -> None:
        super().__init__(pipeline, names, destination)
        self._destination, self._device, self._order = destination, checked_device(destination.device), names
        self.pipeline = self.pipeline.keep(
            [name for name in pipeline.columns if name in (*names, *destination.on_host)]
        )
        self._offloaded: dict[str, Sequence[BatchedStep]] = {}
        if destination.resident:
            self.pipeline, self._offloaded = offload.for_residence(self.pipeline, names)
            self.names = [name for name in names if name not in self._offloaded]
        else:
            for name in (name for name in names if name not in destination.on_host):
                self.pipeline, steps = offload.at_widening(self.pipeline, name)
                if steps:
                    self._offloaded[name] = steps
        for name in () if has_float64(self._device) else names:
            if any(each.columns[name].dtype == np.float64 for each in (pipeline, self.pipeline)):
                raise ValueError(
                    f"The column {name!r} would be float64 on the device, which {self._device} does not have. "
                    f'Cast it with .map(T.TypeCast("float32"), {name!r}), or leave it out'
                )

    def __getstate__(self) -> dict[str, Any]:
        """What is on the device belongs to this process."""
        return {
            name: each for name, each in vars(self).items() if name not in ("_transfer", "_steps", "_stores")
        }

    def begin(self, world_size: int) -> None:
        """Only now does "cuda" come to mean the current device, which a launcher may have set meanwhile."""
        _ = self._transfer, self._stores

    def staged(self, batch: Batch) -> Batch:
        return {
            name: each if name in (ROWS, POSITIONS) else each_array(self._transfer.staged, each)
            for name, each in batch.items()
        }

    def delivered(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        stores, batch_size = self._stores.values(), self._destination.batch_size
        at_once = batches_at_once(stores, batch_size) if stores else 1
        failures: list[Exception] = []
        arriving = _until_failure(batches, failures)
        launched: deque[tuple[Batch, Any]] = deque()
        while True:
            due = len(launched)
            launched += self._launched(list(itertools.islice(arriving, at_once)), seed, epoch)
            if not launched:
                break
            for _ in range(due):
                yield self._handed_over(*launched.popleft())
        if failures:  # in its turn, after the batches that came before it
            raise failures.pop()

    def explain(self) -> list[str]:
        lines, how = [], "resident on" if self._destination.resident else "sent to"
        for name, steps in self._offloaded.items():
            lines.append(f"{how} device {self._device}: {name} ({self.pipeline.columns[name]})")
            if steps:
                lines.append(f"on the device: {' > '.join(repr(step.op) for step in steps)}")
                lines.append(f"  gives {name} ({steps[-1].outputs[0]})")
        return [*lines, *(f"{line}, on device {self._device}" for line in super().explain())]

    @functools.cached_property
    def _transfer(self) -> Transfer:
        return transfer_to(self._device)

    @functools.cached_property
    def _steps(self) -> dict[str, DeviceSteps]:
        specs = self.pipeline.columns
        return {
            name: DeviceSteps(steps, specs[name], self._transfer) for name, steps in self._offloaded.items()
        }

    @functools.cached_property
    def _stores(self) -> dict[str, torch.Tensor]:
        names = list(self._offloaded) if self._destination.resident else []
        return uploaded(self.pipeline, names, self._transfer, self._destination.workers)

    def _launched(self, group: list[Batch], seed: int, epoch: int) -> list[tuple[Batch, Any]]:
        """Queue all the device's work for some batches. Each comes with the mark of its being done."""
        if not group:
            return []
        sizes = [len(batch[ROWS]) for batch in group]
        rows, positions = (np.concatenate([batch.pop(key) for batch in group]) for key in (ROWS, POSITIONS))
        context, send = BatchContext(rows, rows, positions, seed, epoch), self._transfer.send
        with self._transfer.aside():
            made = [{name: each_array(send, each) for name, each in batch.items()} for batch in group]
            for name, steps in self._steps.items():
                given = self._stores[name].index_select(0, send(rows)) if self._stores else made[0][name]
                assert not isinstance(given, list)
                images = steps(given, context)
                # Clones give each batch memory of its own.
                parts = (
                    [part.clone() for part in images.split_with_sizes(sizes)] if len(group) > 1 else [images]
                )
                for batch, part in zip(made, parts, strict=True):
                    batch[name] = part
        return list(zip(made, itertools.repeat(self._transfer.mark())))

    def _handed_over(self, batch: Batch, mark: Any) -> Batch:
        tensors: list[torch.Tensor] = []
        for values in batch.values():
            each_array(tensors.append, values)
        self._transfer.hand_over(tensors, mark)
        return self._with_own_axes({name: batch[name] for name in self._order} | batch)


def _until_failure(batches: Iterator[Batch], failures: list[Exception]) -> Iterator[Batch]:
    try:
        yield from batches
    except Exception as error:
        failures.append(error)
