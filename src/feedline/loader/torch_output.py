"""Batches as torch tensors on the CPU."""

from collections.abc import Iterator, Sequence

from feedline.batch.tensors import as_tensor
from feedline.core.errors import format_list
from feedline.core.spec import Array, Spec, image_axes
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch
from feedline.loader.output import OutputConverter, OutputOptions, map_arrays
from feedline.ops.image import LayoutTransform, as_hwc
from feedline.ops.step import StepId


class ChannelsLast(LayoutTransform):
    """A last step that gives HWC, and can be fused. torch's channels_last format is HWC memory behind CHW axes."""

    def spec(self, spec: Spec) -> Spec:
        return Spec(spec.dtype, image_axes(spec), "HWC")

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return as_hwc(batch, spec)


class TorchOutput(OutputConverter):
    """Gives tensors that share the batch's memory."""

    def __init__(self, pipeline: Pipeline, names: Sequence[str], options: OutputOptions) -> None:
        planar = [name for name in names if pipeline.columns[name].layout == "CHW"]
        self._permuted = planar if options.channels_last else []
        if options.channels_last and not self._permuted:
            raise ValueError(
                f"channels_last=True is a memory format for CHW images, but none of {format_list(names)} is CHW. "
                "Add T.ToTensor() or T.PILToTensor()"
            )
        for name in self._permuted:
            pipeline = pipeline.then(name, ChannelsLast(), StepId(0, "channels_last"))
        super().__init__(pipeline, names)

    def deliver(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        for batch in batches:
            tensors = {name: map_arrays(as_tensor, values) for name, values in batch.items()}
            yield self._restore_chw(tensors) if self._permuted else tensors

    def explain(self) -> list[str]:
        return ["as torch tensors" + "".join(f", {name} as CHW in channels_last" for name in self._permuted)]

    def _restore_chw(self, batch: Batch) -> Batch:
        return batch | {
            name: map_arrays(lambda hwc: hwc.movedim(-1, -3), batch[name]) for name in self._permuted
        }
