"""From a Loader's `collate` to what the workers list and pad."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from feedline.core.errors import DataError, format_list
from feedline.core.spec import ObjectsSpec, is_fixed, is_image, is_text
from feedline.engine.collate import COVERAGE, SAMPLE, VALID, VALID_PIXELS, Collation, ObjectLayout, Padding
from feedline.engine.coverage import with_coverage
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import MIXED_COLUMNS
from feedline.ops.arguments import Side, Size, pair
from feedline.ops.image import check_color
from feedline.ops.targets import Aligned, InstanceNumbers, Mask, Matrix, Objects
from feedline.ops.value import Value


class Pad(Value):
    """Pad a batch's images on the right and below, with 0, and their targets with their own fill.

    The batch gains the bool column `valid_pixels`. It is false there, and on the padding of Letterbox and PadTo.

    For objects, it pads every field with rows of 0, and adds the bool field `valid`.

    Args:
        to: One size for every batch, as an int or (height, width), or a number of objects. By default the largest.
        multiple: Round the size up to a multiple of this.
    """

    to: Size | None = None
    multiple: Side = 1


How: TypeAlias = Literal["list", "flat"] | Pad
Collate: TypeAlias = Mapping[str, Literal["list", "flat", "pad"] | Pad] | Callable[[list[Any]], Any]


def ways_of(dataset: Dataset, collate: Collate | None) -> dict[str, How]:
    """For each column that is not stacked. A function takes its samples from a batch in which those are lists."""
    if collate is None:
        return {}
    if collate is Pad or not (callable(collate) or isinstance(collate, Mapping)):
        raise TypeError(
            f"collate must be a function, or a dict by column such as {{'image': 'pad'}}, not {collate!r:.80}"
        )
    if callable(collate):
        return {name: "list" for name, spec in dataset.columns.items() if not is_fixed(spec)}
    ways = {dataset._known("collate", [name])[0]: _way(dataset, name, how) for name, how in collate.items()}
    for name, follower in dataset._tied.items():
        if isinstance(follower.target, Objects):
            continue
        if isinstance(own := ways.get(name), Pad) and own != ways.get(dataset._image):
            raise ValueError(
                f"collate: {name!r} is a target, so it is padded only as its image is. Name {dataset._image!r} alone"
            )
        if (way := ways.get(dataset._image)) and (way == "list" or not isinstance(follower.target, Matrix)):
            ways.setdefault(name, way)
    return ways


def _way(dataset: Dataset, name: str, how: object) -> How:
    words = ["list", "flat", "pad"] if isinstance(dataset.columns[name], ObjectsSpec) else ["list", "pad"]
    if isinstance(how, Pad):
        return how
    if not isinstance(how, str) or how not in words:
        known = ", ".join(f'"{word}"' for word in words)
        raise ValueError(f"collate: {name!r} takes {known} or fl.collate.Pad(...), not {how!r:.80}")
    return Pad() if how == "pad" else "flat" if how == "flat" else "list"


def pads(dataset: Dataset, ways: Mapping[str, How]) -> dict[str, Pad]:
    """The columns whose pixels are padded."""
    return {
        name: way
        for name, way in ways.items()
        if isinstance(way, Pad) and not isinstance(dataset.columns[name], ObjectsSpec)
    }


def planned(
    dataset: Dataset, ways: Mapping[str, How], wanted: Sequence[str], *, mixes: bool, resident: bool
) -> tuple[Pipeline, Collation]:
    """For the columns `wanted`, which may include `VALID_PIXELS`. The pipeline has whatever that comes from."""
    pipeline, image, given = dataset._pipeline, dataset._image, pads(dataset, ways)
    if ways and resident:
        raise ValueError(
            f"resident=True needs one size for all images, but collate takes {format_list(ways)}. Leave one of them out"
        )
    if mixes and (mixed := [name for name in MIXED_COLUMNS if name in ways]):
        raise ValueError(
            f"batch_ops mix whole batches of one size, but collate takes {format_list(mixed)}. Leave one of them out"
        )
    objects = {
        name: _layout(
            name,
            spec,
            ways.get(name, "list"),
            _padding(dataset, image, given[image]) if image in given else None,
        )
        for name in wanted
        if isinstance(spec := pipeline.columns.get(name), ObjectsSpec)
    }
    listed = [
        name
        for name in wanted
        if ways.get(name) == "list" and not (name in objects or is_text(pipeline.columns[name]))
    ]
    padded = {name: _padding(dataset, name, given[name]) for name in wanted if name in given}
    if not given or VALID_PIXELS not in wanted:
        return pipeline, Collation(listed, padded, None, objects)
    lead = image if image in given else next(iter(given))
    padded[VALID_PIXELS] = _padding(dataset, lead, given[lead])
    if (covered := with_coverage(pipeline, lead)) is None:
        return pipeline, Collation(listed, padded, lead, objects)
    return covered, Collation(listed, padded, COVERAGE, objects)


def _layout(name: str, spec: ObjectsSpec, way: How, pixels: Padding | None) -> ObjectLayout:
    if way != "list" and (added := SAMPLE if way == "flat" else VALID) in spec.fields:
        raise ValueError(
            f"collate adds a field named {added!r} to {name!r}, which have one. Rename it with fields"
        )
    if not isinstance(way, Pad):
        return ObjectLayout(way, pixels=pixels)
    if not isinstance(way.to, int | None):
        raise ValueError(f"collate: {name!r} are padded to a number of objects, not to {way.to}")
    return ObjectLayout("pad", way.to, way.multiple, pixels)


def _padding(dataset: Dataset, name: str, pad: Pad) -> Padding:
    spec, follower = dataset.columns[name], dataset._tied.get(name)
    target = follower and follower.target
    if not is_image(spec) or isinstance(target, Matrix):
        raise ValueError(f'collate pads images, but {name!r} is {spec}. Use "list", or T.PadEnd')
    padding = Padding(None if pad.to is None else pair(pad.to), pad.multiple)
    if isinstance(target, InstanceNumbers):
        if pad.multiple > 1 and pad.multiple % target.stride:
            raise ValueError(
                f"collate would pad {name!r} by part of a pixel. Give a multiple of its stride, {target.stride}"
            )
        height, width = (-(-side // target.stride) for side in padding.to or (0, 0))
        return Padding(padding.to and (height, width), -(-pad.multiple // target.stride))
    if not (follower and isinstance(target, Mask | Aligned)):
        return padding
    if target.fill is None and not (isinstance(target, Mask) and target.values == "binary"):
        raise ValueError(
            f"collate would pad the mask {name!r}, which has no fill for that, since 0 is usually a class. "
            "Give the source or the Mask one, such as fill=255"
        )
    try:
        check_color("fill", target.fill or 0, spec)
    except DataError as error:
        raise DataError(f"collate would pad {name!r}: {error}") from None
    return replace(padding, scale=follower.scale, fill=target.fill or 0)
