"""torch's channels_last format is HWC memory behind CHW axes, so it is made by one more step, which fuses."""

from collections.abc import Sequence

from feedline.core.spec import Array, Spec, image_axes
from feedline.plan.pipeline import Pipeline
from feedline.transforms.image import Pointwise, as_hwc
from feedline.transforms.stage import Place
from feedline.transforms.vectorised import VectorisedStep


class ChannelsLast(Pointwise):
    def spec(self, spec: Spec) -> Spec:
        return Spec(spec.dtype, image_axes(spec), "HWC")

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return as_hwc(batch, spec)


def with_channels_last(pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    op = ChannelsLast()
    for name in names:
        spec = pipeline.columns[name]
        step = VectorisedStep(Place(0, "channels_last"), op, inputs=(spec,), outputs=(op.spec(spec),))
        pipeline = pipeline.mapped([name], [step], [name])
    return pipeline
