"""From a Loader's `collate` to what the workers list and pad."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from feedline.core.errors import DataError, listing
from feedline.core.spec import is_fixed, is_image, is_text
from feedline.dataset.dataset import Dataset
from feedline.plan.collation import COVERAGE, VALID_PIXELS, Collation, Padding
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import MIXED_COLUMNS
from feedline.steps.arguments import Side, Size, pair
from feedline.steps.value import Value
from feedline.targets.coverage import with_coverage
from feedline.targets.kinds import Aligned, Mask, Matrix
from feedline.transforms.image import colour


class Pad(Value):
    """Pad a batch's images on the right and below, with 0, and their targets with their own fill.

    The batch gains the bool column `valid_pixels`. It is false there, and on the padding of Letterbox and PadTo.

    Args:
        to: One size for every batch, as an int or (height, width). By default the largest in the batch.
        multiple: Round the size up to a multiple of this.
    """

    to: Size | None = None
    multiple: Side = 1


How: TypeAlias = Literal["list"] | Pad
Collate: TypeAlias = Mapping[str, Literal["list", "pad"] | Pad] | Callable[[list[Any]], Any]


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
    ways = {dataset._known("collate", [name])[0]: _way(name, how) for name, how in collate.items()}
    for name, follower in dataset._followers.items():
        if isinstance(own := ways.get(name), Pad) and own != ways.get("image"):
            raise ValueError(
                f"collate: {name!r} is a target, so it is padded only as its image is. Name 'image' alone"
            )
        if (way := ways.get("image")) and (way == "list" or not isinstance(follower.target, Matrix)):
            ways.setdefault(name, way)
    return ways


def _way(name: str, how: object) -> How:
    if isinstance(how, Pad):
        return how
    if not isinstance(how, str) or how not in ("list", "pad"):
        raise ValueError(f'collate: {name!r} takes "list", "pad" or fl.collate.Pad(...), not {how!r:.80}')
    return Pad() if how == "pad" else "list"


def pads(ways: Mapping[str, How]) -> bool:
    return any(isinstance(way, Pad) for way in ways.values())


def planned(
    dataset: Dataset, ways: Mapping[str, How], wanted: Sequence[str], *, mixes: bool, resident: bool
) -> tuple[Pipeline, Collation]:
    """For the columns `wanted`, which may include `VALID_PIXELS`. The pipeline has whatever that comes from."""
    pipeline, given = dataset._pipeline, {name: way for name, way in ways.items() if isinstance(way, Pad)}
    if ways and resident:
        raise ValueError(
            f"resident=True needs one size for all images, but collate takes {listing(ways)}. Leave one of them out"
        )
    if mixes and (mixed := [name for name in MIXED_COLUMNS if name in ways]):
        raise ValueError(
            f"batch_ops mix whole batches of one size, but collate takes {listing(mixed)}. Leave one of them out"
        )
    listed = [name for name in wanted if ways.get(name) == "list" and not is_text(pipeline.columns[name])]
    padded = {name: _padding(dataset, name, given[name]) for name in wanted if name in given}
    if not given or VALID_PIXELS not in wanted:
        return pipeline, Collation(listed, padded)
    lead = "image" if "image" in given else next(iter(given))
    padded[VALID_PIXELS] = _padding(dataset, lead, given[lead])
    if (covered := with_coverage(pipeline, lead)) is None:
        return pipeline, Collation(listed, padded, lead)
    return covered, Collation(listed, padded, COVERAGE)


def _padding(dataset: Dataset, name: str, pad: Pad) -> Padding:
    spec, follower = dataset.columns[name], dataset._followers.get(name)
    target = follower and follower.target
    if not is_image(spec) or isinstance(target, Matrix):
        raise ValueError(f'collate pads images, but {name!r} is {spec}. Use "list", or T.PadEnd')
    padding = Padding(None if pad.to is None else pair(pad.to), pad.multiple)
    if not (follower and isinstance(target, Mask | Aligned)):
        return padding
    if target.fill is None and not (isinstance(target, Mask) and target.values == "binary"):
        raise ValueError(
            f"collate would pad the mask {name!r}, which has no fill for that, since 0 is usually a class. "
            "Give the source or the Mask one, such as fill=255"
        )
    try:
        colour("fill", target.fill or 0, spec)
    except DataError as error:
        raise DataError(f"collate would pad {name!r}: {error}") from None
    return replace(padding, scale=follower.scale, fill=target.fill or 0)
