"""Batches on a torch device, made there one ahead of the consumer."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.samples import Samples
from feedline.interop.delivery import POSITIONS, ROWS, Destination, each_array
from feedline.interop.torch import resident
from feedline.interop.torch.steps import DeviceSteps
from feedline.interop.torch.tensors import TorchDelivery
from feedline.interop.torch.transfer import Transfer, checked_device, has_float64, transfer_to
from feedline.plan import offload
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Batch
from feedline.steps.transform import VectorisedStep


class DeviceDelivery(TorchDelivery):
    """Workers stop short of the steps that are offloaded to the device. They leave out resident columns."""

    needs_marks = True

    def __init__(self, pipeline: Pipeline, names: Sequence[str], destination: Destination) -> None:
        super().__init__(pipeline, names, destination)
        self._destination, self._device, self._order = destination, checked_device(destination.device), names
        self.pipeline = self.pipeline.kept(
            [name for name in pipeline.columns if name in (*names, *destination.on_host)]
        )
        self._offloaded: dict[str, Sequence[VectorisedStep]] = {}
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
        at_once = resident.batches_at_once(stores, batch_size) if stores else 1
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
        return resident.uploaded(self.pipeline, names, self._transfer, self._destination.workers)

    def _launched(self, group: list[Batch], seed: int, epoch: int) -> list[tuple[Batch, Any]]:
        """Queue all the device's work for some batches. Each comes with the mark of its being done."""
        if not group:
            return []
        sizes = [len(batch[ROWS]) for batch in group]
        rows, positions = (np.concatenate([batch.pop(key) for batch in group]) for key in (ROWS, POSITIONS))
        samples, send = Samples(rows, rows, positions, seed, epoch), self._transfer.send
        with self._transfer.aside():
            made = [{name: each_array(send, each) for name, each in batch.items()} for batch in group]
            for name, steps in self._steps.items():
                given = self._stores[name].index_select(0, send(rows)) if self._stores else made[0][name]
                assert not isinstance(given, list)
                images = steps(given, samples)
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
