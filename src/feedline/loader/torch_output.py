"""Batches as torch tensors on the CPU."""

from collections.abc import Iterator, Sequence

from feedline.batch.tensors import as_tensor
from feedline.core.errors import format_list
from feedline.core.spec import Array, Spec, image_axes
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch
from feedline.loader.output import Destination, OutputConverter, each_array
from feedline.ops.image import Rearranging, as_hwc
from feedline.ops.step import StepId


class ChannelsLast(Rearranging):
    """torch's channels_last format is HWC memory behind CHW axes, so it is made by one more step, which fuses."""

    def spec(self, spec: Spec) -> Spec:
        return Spec(spec.dtype, image_axes(spec), "HWC")

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return as_hwc(batch, spec)


def with_channels_last(pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    for name in names:
        pipeline = pipeline.then(name, ChannelsLast(), StepId(0, "channels_last"))
    return pipeline


class TorchOutput(OutputConverter):
    def __init__(self, pipeline: Pipeline, names: Sequence[str], destination: Destination) -> None:
        planar = [name for name in names if pipeline.columns[name].layout == "CHW"]
        self._permuted = planar if destination.channels_last else []
        if destination.channels_last and not self._permuted:
            raise ValueError(
                f"channels_last=True is a memory format for CHW images, but none of {format_list(names)} is CHW. "
                "Add T.ToTensor() or T.PILToTensor()"
            )
        super().__init__(with_channels_last(pipeline, self._permuted), names)

    def delivered(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        for batch in batches:
            yield self._with_own_axes({name: each_array(as_tensor, each) for name, each in batch.items()})

    def explain(self) -> list[str]:
        return ["as torch tensors" + "".join(f", {name} as CHW in channels_last" for name in self._permuted)]

    def _with_own_axes(self, batch: Batch) -> Batch:
        return batch | {
            name: each_array(lambda hwc: hwc.movedim(-1, -3), batch[name]) for name in self._permuted
        }
