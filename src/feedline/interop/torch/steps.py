"""Running the last steps of a column in torch, with the draws and values that they have on the CPU."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Spec, known_axes, resized
from feedline.interop.torch.images import TorchFrame
from feedline.interop.torch.tensors import torch_dtype
from feedline.interop.torch.transfer import Link
from feedline.steps.transform import VectorisedStep
from feedline.transforms.conversion import Normalize, Rescale
from feedline.transforms.image import Erasing, Geometric, Pointwise, as_hwc, from_hwc

_LEVELS = 256


class DeviceSteps:
    """Steps that `tails` has split off a column, which is `spec` before them. Call it inside `link.aside`."""

    def __init__(self, steps: Sequence[VectorisedStep], spec: Spec, link: Link) -> None:
        self._spec, self._link = spec, link
        self._made = steps[-1].outputs[0] if steps else spec
        grouped = itertools.groupby(steps, lambda step: isinstance(step.op, Pointwise) or id(step))
        self._runs = [tuple(run) for _, run in grouped]
        self._tables: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, batch: torch.Tensor, samples: Samples) -> torch.Tensor:
        if not len(batch):
            shape = 0, *(length or 0 for length in self._made.shape)
            return batch.new_empty(shape, dtype=torch_dtype(self._made.dtype))
        spec = Spec(self._spec.dtype, batch.shape[1:], self._spec.layout)
        frame = TorchFrame(_as_chw(batch, spec), self._link)
        for run in self._runs:
            op, made = run[0].op, _spec_after(run, spec, samples)
            drawn = op.draw(samples.draws(run[0].place.key), spec) if op.random else None
            if isinstance(op, Geometric):
                op._move(frame, drawn)
            elif isinstance(op, Erasing):
                frame.erase(drawn, op._colour(spec))  # type: ignore[arg-type]
            elif spec.dtype == np.uint8:
                frame.images = self._looked_up(frame.images, run, spec)
            else:
                for step in run:
                    frame.images = _computed(frame, step)
            spec = made
        return _from_chw(frame.images, spec).contiguous()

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
        channels, spec = known_axes(spec)[2], resized(spec, 1, _LEVELS)
        row = from_hwc(np.tile(np.arange(_LEVELS, dtype=np.uint8)[:, None], (1, 1, 1, channels)), spec)
        for step in run:
            row, (spec,) = step.op.apply(row, None, spec), step.outputs_for((spec,))
        starts = np.arange(channels, dtype=np.int32).reshape(-1, 1, 1) * _LEVELS
        return self._link.send(as_hwc(row, spec)[0, 0].T.flatten()), self._link.send(starts)


def _spec_after(run: Sequence[VectorisedStep], spec: Spec, samples: Samples) -> Spec:
    """After a user's step, the images may only now turn out to be wrong for these."""
    for step in run:
        try:
            (spec,) = step.outputs_for((spec,))
        except DataError as error:
            raise samples.error(0, error, step.place.title) from None
    return spec


def _computed(frame: TorchFrame, step: VectorisedStep) -> torch.Tensor:
    """A pointwise step on floats. A change of layout needs no work, as the frame is always NCHW."""
    if isinstance(op := step.op, Normalize):
        return (frame.images - frame.by_channel(op.mean)) / frame.by_channel(op.std)
    if isinstance(op, Rescale):
        return frame.images * op.rescale + op.shift
    return frame.images.to(torch_dtype(step.outputs[0].dtype))


def _as_chw(batch: torch.Tensor, spec: Spec) -> torch.Tensor:
    if len(spec.shape) == 2:
        return batch[:, None]
    return batch if spec.layout == "CHW" else batch.permute(0, 3, 1, 2)


def _from_chw(batch: torch.Tensor, spec: Spec) -> torch.Tensor:
    if len(spec.shape) == 2:
        return batch[:, 0]
    return batch if spec.layout == "CHW" else batch.permute(0, 2, 3, 1)
