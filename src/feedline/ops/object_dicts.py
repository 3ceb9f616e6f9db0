"""Converting objects from and to users' dicts, and the plain columns in which files store them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import MASKS, Annotations, Polygons, counts_of, starts_of
from feedline.batch.user_values import as_sample, is_dicts, is_empty_list, is_pil
from feedline.core.errors import DataError, RowError, format_list
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec, is_fixed, known_shape
from feedline.io.codecs import MAX_PIXELS
from feedline.ops.step import Example, Specs, Step
from feedline.ops.targets import Objects

KNOWN = {"boxes": Spec(np.float32, (4,)), "labels": Spec(np.int64), "masks": MASKS}
"""The fields that are the same in every dataset."""

_SHAPES = {"boxes": "(n, 4)", "labels": "(n,)", "masks": "(n, H, W)", "keypoints": "(n, K, 2 or 3)"}
_SEEN = 2  # COCO's visibility
_CHOOSE = "To leave it out, name only the others in Objects(fields=...), or have your function omit it"

SIZE, RINGS, POINTS = "image.size", "masks.rings", "masks.points"
"""The image's height and width, how many points each ring has, and the points. `masks` counts each object's rings."""

_COUNTS = Spec(np.int64, (None,))


class Row(NamedTuple):
    """One image's objects. If there are none, it may lack any field."""

    fields: dict[str, Array]
    size: Sequence[int]
    """That of the image, if masks or torchvision's boxes say it, or 0."""

    @property
    def length(self) -> int:
        return len(self.fields.get("boxes", ()))


@dataclass(frozen=True)
class PlainStep(Step):
    """It draws nothing, and whoever makes it knows its outputs."""

    @property
    def random(self) -> bool:
        return False

    def infer(self, inputs: Specs, example: Example | None = None) -> Self:
        return replace(self, inputs=inputs)


@dataclass(frozen=True)
class ListingStep(PlainStep):
    """From objects to the dicts that users' functions get."""

    def explain(self) -> list[str]:
        return ["objects: as dicts"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        return [Column(objects.as_dicts(context.buffers), owned=True)]


@dataclass(frozen=True)
class EntryStep(PlainStep):
    """One value from each dict, which is the image's and no object's."""

    key: str

    def explain(self) -> list[str]:
        return [f"objects: taking out {self.key!r}"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        dicts: Any = columns[0].values
        with context.error_context(self.id.title):
            for row, each in enumerate(dicts):
                if not isinstance(each, Mapping) or self.key not in each:
                    raise RowError(row, f"it has no {self.key!r}, which other rows have. {_CHOOSE}")
            return [Column([each[self.key] for each in dicts], user_objects=True).to_numpy()]


@dataclass(frozen=True)
class GatheringStep(PlainStep):
    """To objects that are yet to be fitted: from dicts, or from a column for each of `op.fields` in turn."""

    op: Objects
    apart: tuple[str, ...] = ()
    """The keys that have become columns."""
    holds_gil = True

    def explain(self) -> list[str]:
        return ["objects: from " + ("dicts" if self.inputs == (DICTS,) else "columns")]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (spec,), rows = self.outputs, list[Row]()
        assert isinstance(spec, ObjectsSpec)
        with context.error_context(self.id.title):
            for number, entries in enumerate(self.entries(columns, context)):
                try:
                    rows.append(_conformed(self.row_of(entries), spec.fields))
                except DataError as error:
                    raise RowError(number, str(error)) from None
        return [Column(self._joined(rows, spec))]

    def entries(self, columns: Sequence[Column], context: BatchContext) -> list[Mapping[str, Any]]:
        """For each row, what it has under the fields' names."""
        keys = dict(self.op.fields or ())
        values: list[Any] = [column.load(context.buffers).values for column in columns]
        if self.inputs != (DICTS,):
            return [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]
        dicts = [_by_key(row, given) for row, given in enumerate(values[0])]
        if keys:
            return [{name: each[key] for name, key in keys.items() if key in each} for each in dicts]
        return [{key: each[key] for key in each if key not in self.apart} for each in dicts]

    def row_of(self, entries: Mapping[str, Any]) -> Row:
        fields = {name: _array(name, given) for name, given in entries.items()}
        row = Row(fields, getattr(entries.get("boxes"), "canvas_size", (0, 0)))
        stated = getattr(getattr(entries.get("boxes"), "format", None), "name", self.op.box_format).lower()
        if stated != self.op.box_format:
            raise DataError(
                f"its BoundingBoxes say that they are {stated}, but box_format is {self.op.box_format}"
            )
        if "boxes" not in fields and any(map(len, fields.values())):
            raise DataError(
                f"it has {format_list(fields)}, but no 'boxes'. Say where those are, as in fields={{'boxes': 'bbox'}}"
            )
        for name, values in fields.items() if row.length else ():
            _check_shape(name, values)
        for name, values in fields.items():
            if len(values) != row.length:
                raise DataError(
                    f"it has {row.length} boxes, but {name!r} has {len(values)} rows. Give every field a row for "
                    f"each object. {_CHOOSE}"
                )
        if row.length and (absent := [key for name, key in self.op.fields or () if name not in fields]):
            raise DataError(f"it has boxes, but no {format_list(absent)}, which fields names")
        if row.length and "keypoints" in fields:
            fields["keypoints"] = _with_visibility(fields["keypoints"])
        return row._replace(size=fields["masks"].shape[1:]) if row.length and "masks" in fields else row

    def _joined(self, rows: Sequence[Row], spec: ObjectsSpec) -> Annotations:
        none, filled = Annotations.of_no_rows(spec), [row.fields for row in rows if row.length]
        fields = {
            name: np.concatenate([empty, *(each[name] for each in filled)])
            for name, empty in none.fields.items()
        }
        sizes = np.array([row.size for row in rows], np.int64)
        objects = replace(none, starts=starts_of([row.length for row in rows]), fields=fields, sizes=sizes)
        if none.polygons is None:
            return objects
        outlines = Polygons.of_pixels(mask for each in filled for mask in each["masks"])
        if self.op.normalized:  # fitting multiplies them with the boxes
            counts = np.diff(outlines.rings[outlines.starts[objects.starts]])
            outlines = replace(outlines, points=outlines.points / sizes[:, ::-1].repeat(counts, axis=0))
        return replace(objects, polygons=outlines)


def single_values(entries: Mapping[str, Any]) -> dict[str, Spec]:
    """Those that are one number or text, such as `image_id`."""
    return {
        key: Column([as_sample(value)]).spec()
        for key, value in entries.items()
        if key not in _SHAPES and (isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0)
    }


def fields_of(rows: Collection[Row], earlier: Mapping[str, Spec]) -> dict[str, Spec]:
    """What some rows show. If they have no objects, the `earlier` fields of the same names know better."""
    filled = [row for row in rows if row.length]
    found: dict[str, Spec] = {}
    for row in filled or rows:
        for name, values in row.fields.items():
            before = found.get(name, Spec(values.dtype, values.shape[1:]))
            found[name] = Spec(np.result_type(before.dtype, values.dtype), before.shape)
    if "keypoints" in found:
        found["keypoints"] = Spec(np.float32, (*(found["keypoints"].shape or (0,))[:1], 3))
    known = KNOWN if filled else {**earlier, **KNOWN}
    return {name: known.get(name, spec) for name, spec in found.items()}


def _by_key(row: int, given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if not (is_empty_list(given) or (is_dicts(given) and all(isinstance(each, Mapping) for each in given))):
        raise RowError(row, f"objects are a dict of arrays, or a list of dicts, not {given!r:.80}")
    keys = dict.fromkeys(key for each in given for key in each)
    return {key: [each[key] for each in given if key in each] for key in keys}


def _array(name: object, given: Any) -> Array:
    if not isinstance(name, str):
        raise DataError(f"a field's name is text, not {name!r:.80}")
    if name == "masks" and isinstance(given, list):
        given = [np.asarray(each) if is_pil(each) else each for each in given]
    try:
        values = np.asarray(as_sample(given))
    except TypeError as error:
        raise DataError(f"{name!r} cannot be a field: {error}. {_CHOOSE}") from None
    if not values.ndim:
        raise DataError(f"{name!r} is one value, but a field has a row for each object. {_CHOOSE}")
    if values.dtype.kind not in "biuf":
        remedy = "Number the classes with a function first" if name == "labels" else _CHOOSE
        raise DataError(f"{name!r} is {Spec(values.dtype)}, but a field holds numbers. {remedy}")
    return values


def _check_shape(name: str, values: Array) -> None:
    fits = {
        "boxes": values.shape[1:] == (4,),
        "labels": values.ndim == 1,
        "masks": values.ndim == 3,
        "keypoints": values.ndim == 3 and values.shape[-1] in (2, 3),
    }
    if not fits.get(name, True):
        raise DataError(f"{name!r} has the shape {values.shape}, but must be {_SHAPES[name]} for n objects")
    if name == "masks" and values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise DataError(
            "'masks' hold fractions, but a pixel is an object's or not. Compare them with a threshold"
        )


def _with_visibility(given: Array) -> Array:
    points = np.full((*given.shape[:2], 3), _SEEN, np.float32)
    points[..., : given.shape[2]] = given
    points[~np.isfinite(points).all(axis=2)] = 0
    return points


def _conformed(row: Row, specs: Mapping[str, Spec]) -> Row:
    """With the column's dtypes, to which no whole number is rounded or wrapped."""
    if not row.length:
        return row
    if row.fields.keys() != specs.keys():
        raise DataError(
            f"it has {format_list(sorted(row.fields))}, but the column has "
            f"{format_list(specs)}. Give every row the same"
        )
    fields = dict(row.fields)
    for name in fields.keys() - {"masks"}:
        given, spec = fields[name], specs[name]
        with np.errstate(invalid="ignore", over="ignore"):
            fields[name] = given.astype(spec.dtype, copy=False)
        if given.shape[1:] != known_shape(spec) or (spec.dtype.kind != "f" and (fields[name] != given).any()):
            raise DataError(
                f"{name!r} is {Spec(given.dtype, given.shape[1:])} for each object, which does not fit the "
                f"column's {spec}. Give every row one dtype and shape"
            )
    return row._replace(fields=fields)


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

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        flat = {name: (values, objects.starts) for name, values in objects.fields.items()}
        if (outlines := objects.polygons) is not None:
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

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (spec,) = self.outputs
        assert isinstance(spec, ObjectsSpec)
        with context.error_context(self.id.title):
            loaded: list[Any] = [column.load(context.buffers).values for column in columns]
            rows = dict(zip(parts_of(spec), loaded, strict=True))
            for row in range(len(context)):
                if not _is_whole({name: values[row] for name, values in rows.items()}):
                    raise RowError(row, "its objects are damaged. Copy or write the file again")
        sizes = np.array(rows.pop(SIZE))
        flat = {name: np.concatenate(values) for name, values in rows.items()}
        outlines = None
        if "masks" in flat:
            outlines = Polygons(flat.pop(POINTS), starts_of(flat.pop(RINGS)), starts_of(flat.pop("masks")))
        starts = starts_of([*map(len, rows["boxes"])])
        return [Column(Annotations(starts, flat, sizes, outlines, spec.box_format, spec.normalized))]


def _is_whole(row: Mapping[str, Array]) -> bool:
    height, width = row[SIZE].tolist()
    lengths = {len(values) for name, values in row.items() if name not in (SIZE, RINGS, POINTS)}
    nested = [("masks", RINGS), (RINGS, POINTS)] if "masks" in row else []
    return (
        len(lengths) == 1
        and min(height, width) > 0
        and height * width <= MAX_PIXELS
        and all((np.abs(row[name]) <= MAX_PIXELS).all() for name in ("boxes", POINTS) if name in row)
        and all(
            row[counts].min(initial=0) >= 0 and sum(row[counts].tolist()) == len(row[of])
            for counts, of in nested
        )
    )
