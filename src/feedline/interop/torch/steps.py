"""Running the last steps of a column in torch, with the draws and values that they have on the CPU."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Spec
from feedline.interop.torch.images import TorchImages
from feedline.interop.torch.tensors import torch_dtype
from feedline.interop.torch.transfer import Transfer
from feedline.plan.fused.lut import Lut
from feedline.steps.transform import VectorisedStep
from feedline.transforms.geometry.base import Geometric
from feedline.transforms.image import Erasing, Pointwise


class DeviceSteps:
    """What `plan.offload` has split off a column, which is `spec` before that. Call it inside `transfer.aside`."""

    def __init__(self, steps: Sequence[VectorisedStep], spec: Spec, transfer: Transfer) -> None:
        self._spec, self._transfer = spec, transfer
        self._made = steps[-1].outputs[0] if steps else spec
        grouped = itertools.groupby(steps, lambda step: isinstance(step.op, Pointwise) or id(step))
        self._runs = [tuple(run) for _, run in grouped]
        self._tables: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, batch: torch.Tensor, samples: Samples) -> torch.Tensor:
        if not len(batch):
            shape = 0, *(length or 0 for length in self._made.shape)
            return batch.new_empty(shape, dtype=torch_dtype(self._made.dtype))
        spec = Spec(self._spec.dtype, batch.shape[1:], self._spec.layout)
        held = TorchImages(_as_chw(batch, spec), self._transfer)
        for run in self._runs:
            op, made = run[0].op, _spec_after(run, spec, samples)
            draws = samples.draws(run[0].place.key)
            if isinstance(op, Geometric):
                for move in op._moves(draws, held.height, held.width):
                    held.move(move)
            elif isinstance(op, Erasing):
                held.erase(op.draw(draws, spec), op._colour(spec))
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

    def _looked_up(self, images: torch.Tensor, run: Sequence[VectorisedStep], spec: Spec) -> torch.Tensor:
        """The CPU runs the steps on all 256 levels, so the device's own arithmetic cannot change a bit."""
        if (key := (id(run), images.shape[1])) not in self._tables:
            self._tables[key] = self._table(run, spec)
        table, starts = self._tables[key]
        # The order of the memory is settled here, while a pixel is still one byte.
        order = torch.channels_last if self._made.layout == "HWC" else torch.contiguous_format
        places = images.contiguous(memory_format=order) + starts
        values = table.index_select(0, places.as_strided((places.numel(),), (1,)))
        return values.as_strided(places.shape, places.stride())

    def _table(self, run: Sequence[VectorisedStep], spec: Spec) -> tuple[torch.Tensor, torch.Tensor]:
        """The output for each channel and level, end to end, and where each channel starts."""
        channels, levels = (values := Lut.of(run, spec, exact=True).values).shape
        starts = np.arange(channels, dtype=np.int32).reshape(-1, 1, 1) * levels
        return self._transfer.send(values.flatten()), self._transfer.send(starts)


def _spec_after(run: Sequence[VectorisedStep], spec: Spec, samples: Samples) -> Spec:
    """After a user's step, the images may only now turn out to be wrong for these."""
    for step in run:
        try:
            (spec,) = step.outputs_for((spec,))
        except DataError as error:
            raise samples.error(0, error, step.place.title) from None
    return spec


def _as_chw(batch: torch.Tensor, spec: Spec) -> torch.Tensor:
    if len(spec.shape) == 2:
        return batch[:, None]
    return batch if spec.layout == "CHW" else batch.permute(0, 3, 1, 2)


def _from_chw(batch: torch.Tensor, spec: Spec) -> torch.Tensor:
    if len(spec.shape) == 2:
        return batch[:, 0]
    return batch if spec.layout == "CHW" else batch.permute(0, 2, 3, 1)
