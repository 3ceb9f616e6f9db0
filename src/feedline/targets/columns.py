"""Objects as plain columns of numbers, which any file can hold: one for each field, and a few for the outlines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.batch.annotations import MASKS, Annotations
from feedline.batch.column import Column
from feedline.batch.outlines import Outlines, counts_of, starts_of
from feedline.batch.samples import Samples
from feedline.core.errors import RowError
from feedline.core.spec import Array, ObjectsSpec, Spec, is_fixed
from feedline.formats.images.codecs import MOST_PIXELS
from feedline.targets.dicts import KNOWN, PlainStep
from feedline.targets.kinds import Objects

SIZE, RINGS, POINTS = "image.size", "masks.rings", "masks.points"
"""The image's height and width, how many points each ring has, and the points. `masks` counts each object's rings."""

_COUNTS = Spec(np.int64, (None,))


def parts_of(spec: ObjectsSpec) -> dict[str, Spec]:
    parts = {name: Spec(each.dtype, (None, *each.shape)) for name, each in spec.fields.items()}
    if "masks" in parts:
        parts |= {"masks": _COUNTS, RINGS: _COUNTS, POINTS: Spec(np.float64, (None, 2))}
    return parts | {SIZE: Spec(np.int64, (2,))}


def spec_of(parts: Mapping[str, Spec], target: Objects) -> ObjectsSpec:
    """The inverse of `parts_of`, or a `ValueError`."""
    fields = {
        name: KNOWN.get(name, Spec(each.dtype, each.shape[1:]))
        for name, each in parts.items()
        if name not in (SIZE, RINGS, POINTS)
    }
    if points := fields.get("keypoints"):
        fields["keypoints"] = Spec(np.float32, (*(points.shape or (0,))[:1], 3))
    spec = ObjectsSpec(fields, target.box_format, target.normalized)
    are_numbers = all(
        each is MASKS or (is_fixed(each) and each.dtype.kind in "biuf") for each in fields.values()
    )
    if "boxes" not in fields or not are_numbers or parts_of(spec) != parts:
        raise ValueError("its columns are not those of objects")
    return spec


@dataclass(frozen=True)
class SplittingStep(PlainStep):
    """Gives the columns of `parts_of`."""

    def explain(self) -> list[str]:
        return ["objects: as columns"]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        flat = {name: (values, objects.starts) for name, values in objects.fields.items()}
        if (outlines := objects.outlines) is not None:
            rings = outlines.starts[objects.starts]
            flat["masks"] = counts_of(outlines.starts), objects.starts
            flat[RINGS] = counts_of(outlines.rings), rings
            flat[POINTS] = outlines.points.astype(np.float64, copy=False), outlines.rings[rings]
        made = {name: Column(np.split(values, starts[1:-1])) for name, (values, starts) in flat.items()}
        return [Column(objects.sizes) if name == SIZE else made[name] for name in parts_of(objects.spec)]


@dataclass(frozen=True)
class JoiningStep(PlainStep):
    """Takes them. They come from a file, and kernels trust the counts."""

    def explain(self) -> list[str]:
        return ["objects: from columns"]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (spec,) = self.outputs
        assert isinstance(spec, ObjectsSpec)
        with samples.blaming(self.place.title):
            loaded: list[Any] = [column.loaded(samples.buffers).values for column in columns]
            rows = dict(zip(parts_of(spec), loaded, strict=True))
            for row in range(len(samples)):
                if not _is_whole({name: values[row] for name, values in rows.items()}):
                    raise RowError(row, "its objects are damaged. Copy or write the file again")
        sizes = np.array(rows.pop(SIZE))
        flat = {name: np.concatenate(values) for name, values in rows.items()}
        outlines = None
        if "masks" in flat:
            outlines = Outlines(flat.pop(POINTS), starts_of(flat.pop(RINGS)), starts_of(flat.pop("masks")))
        starts = starts_of([*map(len, rows["boxes"])])
        return [Column(Annotations(starts, flat, sizes, outlines, spec.box_format, spec.normalized))]


def _is_whole(row: Mapping[str, Array]) -> bool:
    height, width = row[SIZE].tolist()
    lengths = {len(values) for name, values in row.items() if name not in (SIZE, RINGS, POINTS)}
    nested = [("masks", RINGS), (RINGS, POINTS)] if "masks" in row else []
    return (
        len(lengths) == 1
        and min(height, width) > 0
        and height * width <= MOST_PIXELS
        and all((np.abs(row[name]) <= MOST_PIXELS).all() for name in ("boxes", POINTS) if name in row)
        and all(
            row[counts].min(initial=0) >= 0 and sum(row[counts].tolist()) == len(row[of])
            for counts, of in nested
        )
    )
