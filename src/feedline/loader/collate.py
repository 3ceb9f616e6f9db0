"""Checking a Loader's `collate` argument, and turning it into the engine's `Collation`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.core.checks import require_choice
from feedline.core.errors import DataError
from feedline.core.spec import ObjectsSpec, is_fixed, is_image, is_text
from feedline.engine.collate import (
    COVERAGE,
    SAMPLE,
    VALID,
    VALID_PIXELS,
    Collation,
    ObjectLayout,
    Padding,
    SequencePadding,
)
from feedline.engine.coverage import add_coverage
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.ops.arguments import Side, Size, as_pair
from feedline.ops.image import check_color
from feedline.ops.targets import Aligned, InstanceNumbers, Mask, Matrix, Objects
from feedline.ops.value import Value


class Pad(Value):
    """Pad a batch's images to one size, or its objects to one number, as in `collate={"image": Pad(multiple=32)}`.

    Images are padded on the right and below with 0, and their targets with their own fill. The batch gains the bool
    column `valid_pixels`, which is false there and on the padding of `Letterbox` and `PadTo`.

    Objects are padded with rows of 0 in every field, and gain the bool field `valid`. Rows of one axis, such as a
    tokenizer's, are padded at their end with `fill`.

    Args:
        to: The size for every batch in pixels, as an int or (height, width), or the number of objects or values for
            each sample. From 1. A sample that exceeds it is an error. By default it is the largest in each batch.
        multiple: Round each side, or the number of objects, up to a multiple of this. From 1.
        fill: The value that pads rows of one axis, such as a tokenizer's `pad_token_id`.

    Examples:
        >>> import feedline as fl
        >>> fl.Loader(fl.open("photos"), 4, collate={"image": fl.collate.Pad(multiple=32)}).peek()["image"].shape
        (4, 288, 352, 3)

    Notes:
        Images that are listed or padded do not go with `resident=True` or `batch_ops`.
    """

    to: Size | None = None
    multiple: Side = 1
    fill: int | float = 0


Collate: TypeAlias = (
    Literal["list", "pad"] | Mapping[str, Literal["list", "flat", "pad"] | Pad] | Callable[[list[Any]], Any]
)
Mode: TypeAlias = Literal["list", "flat"] | Pad


def parse_collate(dataset: Dataset, collate: Collate | None) -> dict[str, Mode]:
    """Return the mode of each column that is not stacked. A target that is not named takes its image's mode.

    A collate function takes its samples from a batch in which every column of varying shape is a list.
    """
    if collate is None:
        return {}
    if isinstance(collate, str):
        require_choice("collate", collate, ("list", "pad"))
        followers = [
            name for name, attached in dataset._targets.items() if not isinstance(attached.target, Objects)
        ]
        varying = (name for name, spec in dataset.columns.items() if not (is_fixed(spec) or is_text(spec)))
        collate = dict.fromkeys((name for name in varying if name not in followers), collate)
    if collate is Pad or not (callable(collate) or isinstance(collate, Mapping)):
        raise TypeError(
            f"collate must be 'pad', 'list', a function, or a dict such as {{'image': 'pad'}}, not {collate!r:.80}"
        )
    if callable(collate):
        return {name: "list" for name, spec in dataset.columns.items() if not is_fixed(spec)}
    modes = {name: _parse_mode(dataset, name, value) for name, value in collate.items()}
    image_mode = modes.get(dataset._image_name)
    for name, attached in dataset._targets.items():
        if isinstance(attached.target, Objects):
            continue
        if isinstance(mode := modes.get(name), Pad) and mode != image_mode:
            raise ValueError(
                f"collate: {name!r} is a target, so it is padded only as its image is. "
                f"Name {dataset._image_name!r} alone"
            )
        if image_mode and (image_mode == "list" or not isinstance(attached.target, Matrix)):
            modes.setdefault(name, image_mode)
    return modes


def find_pixel_pads(dataset: Dataset, modes: Mapping[str, Mode]) -> dict[str, Pad]:
    """Return the `Pad` of each padded column that holds neither objects nor rows of one axis."""
    return {
        name: mode
        for name, mode in modes.items()
        if isinstance(mode, Pad)
        and not isinstance(spec := dataset.columns[name], ObjectsSpec)
        and len(spec.shape) != 1
    }


def plan_collation(
    dataset: Dataset, modes: Mapping[str, Mode], wanted: Sequence[str]
) -> tuple[Pipeline, Collation]:
    """Return the dataset's pipeline, with `COVERAGE` if `VALID_PIXELS` needs it, and the wanted columns' collation."""
    pipeline, image = dataset._pipeline, dataset._image_name
    pads = find_pixel_pads(dataset, modes)
    listed, objects = [], {}
    for name in wanted:
        if isinstance(spec := pipeline.columns.get(name), ObjectsSpec):
            image_padding = _make_padding(dataset, image, pads[image]) if image in pads else None
            objects[name] = _make_object_layout(name, spec, modes.get(name, "list"), image_padding)
        elif spec and modes.get(name) == "list" and not is_text(spec):
            listed.append(name)
    padded: dict[str, Padding | SequencePadding] = {
        name: (_make_padding if name in pads else _make_sequence_padding)(dataset, name, mode)
        for name in wanted
        if isinstance(mode := modes.get(name), Pad) and name not in objects
    }
    if not pads or VALID_PIXELS not in wanted:
        return pipeline, Collation(listed, padded, objects)
    reference = image if image in pads else next(iter(pads))
    padded[VALID_PIXELS] = _make_padding(dataset, reference, pads[reference])
    if (covered := add_coverage(pipeline, reference)) is None:
        return pipeline, Collation(listed, padded, objects, reference)
    return covered, Collation(listed, padded, objects, COVERAGE)


def _parse_mode(dataset: Dataset, name: str, value: object) -> Mode:
    dataset._require_columns("collate", [name])
    if isinstance(value, Pad):
        return value
    modes: dict[str, Mode] = {"list": "list", "flat": "flat", "pad": Pad()}
    if not isinstance(dataset.columns[name], ObjectsSpec):
        del modes["flat"]
    if not isinstance(value, str) or value not in modes:
        known = ", ".join(f'"{word}"' for word in modes)
        raise ValueError(f"collate: {name!r} takes {known} or fl.collate.Pad(...), not {value!r:.80}")
    return modes[value]


def _make_object_layout(name: str, spec: ObjectsSpec, mode: Mode, padding: Padding | None) -> ObjectLayout:
    added = SAMPLE if mode == "flat" else VALID
    if mode != "list" and added in spec.fields:
        raise ValueError(
            f"collate adds a field named {added!r} to {name!r}, which have one. Rename it with fields"
        )
    if not isinstance(mode, Pad):
        return ObjectLayout(mode, image_padding=padding)
    if not isinstance(mode.to, int | None):
        raise ValueError(f"collate: {name!r} are padded to a number of objects, not to {mode.to}")
    return ObjectLayout("pad", mode.to, mode.multiple, padding)


def _make_sequence_padding(dataset: Dataset, name: str, pad: Pad) -> SequencePadding:
    spec = dataset.columns[name]
    if is_text(spec) or not isinstance(pad.to, int | None):
        raise ValueError(
            f'collate pads numbers to one length, but {name!r} is {spec} and it has {pad!r}. Use "list"'
        )
    with np.errstate(all="ignore"):
        if spec.dtype.kind != "f" and np.array(pad.fill).astype(spec.dtype) != pad.fill:
            raise ValueError(f"collate: {name!r} is {spec}, which cannot hold the fill {pad.fill}")
    return SequencePadding(pad.to, pad.multiple, pad.fill)


def _make_padding(dataset: Dataset, name: str, pad: Pad) -> Padding:
    """Return the padding of one column, with the scale and fill that it has if it is a target."""
    spec, attached = dataset.columns[name], dataset._targets.get(name)
    target = attached and attached.target
    if not is_image(spec) or isinstance(target, Matrix):
        raise ValueError(
            f'collate pads images and rows of one axis, but {name!r} is {spec}. Use "list", or T.PadEnd'
        )
    if pad.fill:
        raise ValueError(f"collate: fill is for rows of one axis, but {name!r} is {spec}. Use T.PadTo")
    padding = Padding(None if pad.to is None else as_pair(pad.to), pad.multiple)
    if isinstance(target, InstanceNumbers):
        if pad.multiple > 1 and pad.multiple % target.stride:
            raise ValueError(
                f"collate would pad {name!r} by part of a pixel. Give a multiple of its stride, {target.stride}"
            )
        height, width = (-(-side // target.stride) for side in padding.to or (0, 0))
        return Padding(padding.to and (height, width), -(-pad.multiple // target.stride))
    if not (attached and isinstance(target, Mask | Aligned)):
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
    return replace(padding, scale=attached.scale, fill=target.fill or 0)
