"""Steps that convert objects to and from users' dicts, and to and from the plain columns in which files store them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import MASKS, Annotations, Polygons, counts_to_starts, starts_to_counts
from feedline.batch.user_values import as_array, as_sample, is_dicts, is_empty_list, is_pil
from feedline.core.errors import DataError, RowError, format_list
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec, is_fixed, known_shape
from feedline.io.codecs import MAX_PIXELS
from feedline.ops.step import Example, Specs, Step
from feedline.ops.targets import Objects

_STANDARD_FIELDS = {"boxes": Spec(np.float32, (4,)), "labels": Spec(np.int64), "masks": MASKS}
"""The fields whose spec is the same in every dataset."""
_SHAPES = {"boxes": "(n, 4)", "labels": "(n,)", "masks": "(n, H, W)", "keypoints": "(n, K, 2 or 3)"}
_VISIBLE_KEYPOINT = 2  # in COCO's numbering
_OMIT_HINT = "To leave it out, name only the others in Objects(fields=...), or have your function omit it"

# Besides one for each field, these are the plain columns. There `masks` holds each object's number of rings.
SIZE = "image.size"
"""The image's height and width."""
RINGS = "masks.rings"
"""The number of points in each ring of the masks' polygons."""
POINTS = "masks.points"
"""The x and y of those points."""
_COUNTS = Spec(np.int64, (None,))


class ImageObjects(NamedTuple):
    """One image's objects, as arrays. If there are no objects, any field may be absent."""

    fields: dict[str, Array]
    size: Sequence[int]
    """The image's height and width, if masks or torchvision's boxes tell them, or else zeros."""

    @property
    def length(self) -> int:
        return len(self.fields.get("boxes", ()))


@dataclass(frozen=True)
class _ConversionStep(Step):
    """A step that changes the form of objects. It draws nothing, and whoever makes it gives it its `outputs`."""

    description: ClassVar[str]

    @property
    def random(self) -> bool:
        return False

    def explain(self) -> list[str]:
        return [f"objects: {self.description}"]

    def infer(self, inputs: Specs, example: Example | None = None) -> Self:
        return replace(self, inputs=inputs)


@dataclass(frozen=True)
class ToDictsStep(_ConversionStep):
    """Converts objects to the dicts that users' functions take."""

    description = "as dicts"

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        return [Column(objects.to_dicts(context.buffers), owned=True)]


@dataclass(frozen=True)
class ExtractKeyStep(_ConversionStep):
    """Makes a column of one entry of each dict, such as `image_id`, which describes the image and not its objects."""

    key: str

    def explain(self) -> list[str]:
        return [f"objects: taking out {self.key!r}"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        dicts: Any = columns[0].values
        with context.error_context(self.id.title):
            for row, entries in enumerate(dicts):
                if not isinstance(entries, Mapping) or self.key not in entries:
                    raise RowError(row, f"it has no {self.key!r}, which other rows have. {_OMIT_HINT}")
            return [Column([entries[self.key] for entries in dicts], user_objects=True).to_numpy()]


@dataclass(frozen=True)
class ToObjectsStep(_ConversionStep):
    """Converts dicts, or one column for each of `op.fields`, to objects that are not yet fitted to their image."""

    op: Objects
    extracted_keys: tuple[str, ...] = ()
    """The keys that have become columns of their own, and so are not fields."""
    holds_gil = True

    def explain(self) -> list[str]:
        return ["objects: from " + ("dicts" if self.inputs == (DICTS,) else "columns")]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (spec,), rows = self.outputs, list[ImageObjects]()
        assert isinstance(spec, ObjectsSpec)
        with context.error_context(self.id.title):
            for number, entries in enumerate(self.read_entries(columns, context)):
                try:
                    rows.append(_cast_row(self.parse_row(entries), spec.fields))
                except DataError as error:
                    raise RowError(number, str(error)) from None
        return [Column(self._concat_rows(rows, spec))]

    def read_entries(self, columns: Sequence[Column], context: BatchContext) -> list[Mapping[str, Any]]:
        """Return each row's raw values, by the names of the fields that they will become."""
        keys = dict(self.op.fields or ())
        values: list[Any] = [column.load(context.buffers).values for column in columns]
        if self.inputs != (DICTS,):
            return [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]
        dicts = [_to_dict_of_lists(row, value) for row, value in enumerate(values[0])]
        if keys:
            return [{name: entries[key] for name, key in keys.items() if key in entries} for entries in dicts]
        return [{key: entries[key] for key in entries if key not in self.extracted_keys} for entries in dicts]

    def parse_row(self, entries: Mapping[str, Any]) -> ImageObjects:
        """Convert one row's raw values to arrays, or raise a `DataError` that says what is wrong with them."""
        fields = {name: _to_field(name, value) for name, value in entries.items()}
        boxes = entries.get("boxes")  # which may be torchvision's BoundingBoxes
        row = ImageObjects(fields, getattr(boxes, "canvas_size", (0, 0)))
        stated = getattr(getattr(boxes, "format", None), "name", self.op.box_format).lower()
        if stated != self.op.box_format:
            raise DataError(
                f"its BoundingBoxes say that they are {stated}, but box_format is {self.op.box_format}"
            )
        if "boxes" not in fields and any(map(len, fields.values())):
            raise DataError(
                f"it has {format_list(fields)}, but no 'boxes'. Say where those are, as in fields={{'boxes': 'bbox'}}"
            )
        if row.length:
            for name, values in fields.items():
                _check_shape(name, values)
        for name, values in fields.items():
            if len(values) != row.length:
                raise DataError(
                    f"it has {row.length} boxes, but {name!r} has {len(values)} rows. Give every field a row for "
                    f"each object. {_OMIT_HINT}"
                )
        if not row.length:
            return row
        if absent := [key for name, key in self.op.fields or () if name not in fields]:
            raise DataError(f"it has boxes, but no {format_list(absent)}, which fields names")
        if "keypoints" in fields:
            fields["keypoints"] = _add_visibility(fields["keypoints"])
        return row._replace(size=fields["masks"].shape[1:]) if "masks" in fields else row

    def _concat_rows(self, rows: Sequence[ImageObjects], spec: ObjectsSpec) -> Annotations:
        no_rows, filled = Annotations.empty(spec), [row.fields for row in rows if row.length]
        fields = {
            name: np.concatenate([empty, *(row_fields[name] for row_fields in filled)])
            for name, empty in no_rows.fields.items()
        }
        sizes = np.array([row.size for row in rows], np.int64)
        objects = replace(
            no_rows, starts=counts_to_starts([row.length for row in rows]), fields=fields, sizes=sizes
        )
        if no_rows.polygons is None:
            return objects
        polygons = Polygons.from_masks(mask for row_fields in filled for mask in row_fields["masks"])
        if self.op.normalized:  # fitting multiplies them with the boxes
            counts = np.diff(polygons.rings[polygons.starts[objects.starts]])
            polygons = replace(polygons, points=polygons.points / sizes[:, ::-1].repeat(counts, axis=0))
        return replace(objects, polygons=polygons)


def find_scalars(entries: Mapping[str, Any]) -> dict[str, Spec]:
    """Return the specs of the entries that are one number or string, such as `image_id`."""
    return {
        key: Column([as_sample(value)]).spec()
        for key, value in entries.items()
        if key not in _SHAPES and (isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0)
    }


def infer_fields(rows: Collection[ImageObjects], earlier: Mapping[str, Spec]) -> dict[str, Spec]:
    """Infer each field's spec from some rows. If none has objects, the `earlier` specs take precedence."""
    filled = [row for row in rows if row.length]
    specs: dict[str, Spec] = {}
    for row in filled or rows:
        for name, values in row.fields.items():
            before = specs.get(name, Spec(values.dtype, values.shape[1:]))
            specs[name] = Spec(np.result_type(before.dtype, values.dtype), before.shape)
    if "keypoints" in specs:
        specs["keypoints"] = _make_keypoints_spec(specs["keypoints"])
    known = _STANDARD_FIELDS if filled else {**earlier, **_STANDARD_FIELDS}
    return {name: known.get(name, spec) for name, spec in specs.items()}


def to_column_specs(spec: ObjectsSpec) -> dict[str, Spec]:
    """Return the specs of the plain columns in which files store such objects."""
    columns = {name: Spec(field.dtype, (None, *field.shape)) for name, field in spec.fields.items()}
    if "masks" in columns:
        columns |= {"masks": _COUNTS, RINGS: _COUNTS, POINTS: Spec(np.float64, (None, 2))}
    return columns | {SIZE: Spec(np.int64, (2,))}


def from_column_specs(columns: Mapping[str, Spec], target: Objects) -> ObjectsSpec:
    """Return the spec of the objects that these plain columns store, or raise `ValueError` if they store none."""
    fields = {
        name: _STANDARD_FIELDS.get(name, Spec(column.dtype, column.shape[1:]))
        for name, column in columns.items()
        if name not in (SIZE, RINGS, POINTS)
    }
    if "keypoints" in fields:
        fields["keypoints"] = _make_keypoints_spec(fields["keypoints"])
    spec = ObjectsSpec(fields, target.box_format, target.normalized)
    are_numbers = all(
        field is MASKS or (is_fixed(field) and field.dtype.kind in "biuf") for field in fields.values()
    )
    if "boxes" not in fields or not are_numbers or to_column_specs(spec) != columns:
        raise ValueError("its columns are not those of objects")
    return spec


@dataclass(frozen=True)
class ToColumnsStep(_ConversionStep):
    """Converts objects to the plain columns of `to_column_specs`."""

    description = "as columns"

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        flat = {name: (values, objects.starts) for name, values in objects.fields.items()}
        if (polygons := objects.polygons) is not None:
            rings = polygons.starts[objects.starts]
            flat["masks"] = starts_to_counts(polygons.starts), objects.starts
            flat[RINGS] = starts_to_counts(polygons.rings), rings
            flat[POINTS] = polygons.points.astype(np.float64, copy=False), polygons.rings[rings]
        outputs = {name: Column(np.split(values, starts[1:-1])) for name, (values, starts) in flat.items()}
        return [
            Column(objects.sizes) if name == SIZE else outputs[name] for name in to_column_specs(objects.spec)
        ]


@dataclass(frozen=True)
class FromColumnsStep(_ConversionStep):
    """Converts plain columns back to objects. It checks them, as they come from a file and kernels trust them."""

    description = "from columns"

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (spec,) = self.outputs
        assert isinstance(spec, ObjectsSpec)
        with context.error_context(self.id.title):
            loaded: list[Any] = [column.load(context.buffers).values for column in columns]
            rows = dict(zip(to_column_specs(spec), loaded, strict=True))
            for row in range(len(context)):
                if not _is_intact({name: values[row] for name, values in rows.items()}):
                    raise RowError(row, "its objects are damaged. Copy or write the file again")
        sizes = np.array(rows.pop(SIZE))
        flat = {name: np.concatenate(values) for name, values in rows.items()}
        polygons = None
        if "masks" in flat:
            polygons = Polygons(
                flat.pop(POINTS), counts_to_starts(flat.pop(RINGS)), counts_to_starts(flat.pop("masks"))
            )
        starts = counts_to_starts([*map(len, rows["boxes"])])
        return [Column(Annotations(starts, flat, sizes, polygons, spec.box_format, spec.normalized))]


def _to_dict_of_lists(row: int, objects: Any) -> Mapping[str, Any]:
    """Convert a list with a dict for each object to a dict with a list for each field. A dict stays as it is."""
    if isinstance(objects, Mapping):
        return objects
    if not (
        is_empty_list(objects) or (is_dicts(objects) and all(isinstance(item, Mapping) for item in objects))
    ):
        raise RowError(row, f"objects are a dict of arrays, or a list of dicts, not {objects!r:.80}")
    keys = dict.fromkeys(key for item in objects for key in item)
    return {key: [item[key] for item in objects if key in item] for key in keys}


def _to_field(name: object, value: Any) -> Array:
    if not isinstance(name, str):
        raise DataError(f"a field's name is text, not {name!r:.80}")
    if name == "masks" and isinstance(value, list):
        value = [np.asarray(mask) if is_pil(mask) else mask for mask in value]
    try:
        values = as_array(value)
    except TypeError as error:
        raise DataError(f"{name!r} cannot be a field: {error}. {_OMIT_HINT}") from None
    if not values.ndim:
        raise DataError(f"{name!r} is one value, but a field has a row for each object. {_OMIT_HINT}")
    if values.dtype.kind not in "biuf":
        remedy = "Number the classes with a function first" if name == "labels" else _OMIT_HINT
        raise DataError(f"{name!r} is {Spec(values.dtype)}, but a field holds numbers. {remedy}")
    return values


def _check_shape(name: str, values: Array) -> None:
    is_valid = {
        "boxes": values.shape[1:] == (4,),
        "labels": values.ndim == 1,
        "masks": values.ndim == 3,
        "keypoints": values.ndim == 3 and values.shape[-1] in (2, 3),
    }
    if not is_valid.get(name, True):
        raise DataError(f"{name!r} has the shape {values.shape}, but must be {_SHAPES[name]} for n objects")
    if name == "masks" and values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise DataError(
            "'masks' hold fractions, but a pixel is an object's or not. Compare them with a threshold"
        )


def _make_keypoints_spec(stored: Spec) -> Spec:
    """Return the spec of as many keypoints as are stored, each as x, y and visibility."""
    return Spec(np.float32, (stored.shape[0] if stored.shape else 0, 3))


def _add_visibility(keypoints: Array) -> Array:
    """Give keypoints a third number if they lack it, and zero those that are not finite."""
    points = np.full((*keypoints.shape[:2], 3), _VISIBLE_KEYPOINT, np.float32)
    points[..., : keypoints.shape[2]] = keypoints
    points[~np.isfinite(points).all(axis=2)] = 0
    return points


def _cast_row(row: ImageObjects, specs: Mapping[str, Spec]) -> ImageObjects:
    """Cast a row's fields to the column's dtypes, refusing to round or wrap a whole number."""
    if not row.length:
        return row
    if row.fields.keys() != specs.keys():
        raise DataError(
            f"it has {format_list(sorted(row.fields))}, but the column has "
            f"{format_list(specs)}. Give every row the same"
        )
    fields = dict(row.fields)
    for name in fields.keys() - {"masks"}:
        values, spec = fields[name], specs[name]
        with np.errstate(invalid="ignore", over="ignore"):
            fields[name] = values.astype(spec.dtype, copy=False)
        if values.shape[1:] != known_shape(spec) or (
            spec.dtype.kind != "f" and (fields[name] != values).any()
        ):
            raise DataError(
                f"{name!r} is {Spec(values.dtype, values.shape[1:])} for each object, which does not fit the "
                f"column's {spec}. Give every row one dtype and shape"
            )
    return row._replace(fields=fields)


def _is_intact(row: Mapping[str, Array]) -> bool:
    """Whether a stored row's lengths and counts agree, and its sizes and coordinates are within bounds."""
    height, width = row[SIZE].tolist()
    lengths = {len(values) for name, values in row.items() if name not in (SIZE, RINGS, POINTS)}
    nested = [("masks", RINGS), (RINGS, POINTS)] if "masks" in row else []
    return (
        len(lengths) == 1
        and min(height, width) > 0
        and height * width <= MAX_PIXELS
        and all((np.abs(row[name]) <= MAX_PIXELS).all() for name in ("boxes", POINTS) if name in row)
        and all(
            row[counts].min(initial=0) >= 0 and sum(row[counts].tolist()) == len(row[counted])
            for counts, counted in nested
        )
    )
