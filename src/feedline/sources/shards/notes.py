"""What feedline adds to the shards that it writes, so that they open with their classes, targets and dtypes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import msgspec

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.spec import Layout, ObjectsSpec, Spec, is_image
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Table
from feedline.engine.targets import attach_stored_target
from feedline.io.mindrecord_header import StoredTarget
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.following import AttachedTarget, AttachedTargets
from feedline.ops.move_targets import MATRIX
from feedline.ops.object_dicts import (
    POINTS,
    RINGS,
    SIZE,
    FromColumnsStep,
    ToColumnsStep,
    from_column_specs,
    to_column_specs,
)
from feedline.ops.step import StepId
from feedline.ops.targets import InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.ops.value import get_changed_arguments
from feedline.sources.shards.table import IMAGE_NUMBER, check_columns

NAME = "__feedline__"
"""Of the notes' member in a tar, which readers of WebDataset skip, and of their key in Parquet's metadata."""
MAX_BYTES = 2**26

_VERSION = 1
_TARGET_TYPES = {kind.__name__: kind for kind in (*get_args(Target), InstanceNumbers)}


class StoredColumn(msgspec.Struct, frozen=True, omit_defaults=True):
    """A column as it is stored, which for an image may be its file."""

    dtype: str
    shape: tuple[int | None, ...] = ()
    layout: Layout | None = None
    decode: dict[str, Any] | None = None
    """The arguments of the `Decode` that gives its pixels, if it has to be decoded."""
    extension: str = ""
    """In a tar, that of its files."""

    @classmethod
    def from_spec(cls, spec: Spec, decode: Decode | None) -> "StoredColumn":
        dtype = {"U": "str", "S": "bytes"}.get(spec.dtype.kind, spec.dtype.name)
        return cls(dtype, spec.shape, spec.layout, get_changed_arguments(decode) if decode else None)

    @property
    def spec(self) -> Spec:
        return Spec({"str": str, "bytes": bytes}.get(self.dtype, self.dtype), self.shape, self.layout)


class Notes(msgspec.Struct, frozen=True):
    """What tar and Parquet shards say of their dataset. Every version that was ever written must keep loading."""

    columns: dict[str, StoredColumn]
    classes: Sequence[str] | None
    category_ids: Sequence[int] | None
    targets: Sequence[StoredTarget]
    version: int = _VERSION

    @classmethod
    def from_json(cls, content: bytes, file_name: str) -> "Notes":
        try:
            version = msgspec.json.decode(content, type=dict).get("version")
            if version == _VERSION:
                notes = msgspec.json.decode(content, type=cls)
                for column in notes.columns.values():
                    if column.spec.dtype.kind not in "biufSU":
                        raise ValueError(f"{column.dtype} is no dtype of a column")
                    Decode(**column.decode or {})
                return notes
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
            raise DataError(
                f"feedline's notes in {file_name} are damaged ({error}). Copy it again."
            ) from None
        raise DataError(
            f"The notes in {file_name} are of version {version!r:.20}, from a later feedline. Upgrade it."
        )

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def list_stored(self, columns: str | Sequence[str] | None) -> list[str]:
        """Return the stored columns to read for a reader's argument `columns`."""
        if columns is None:
            return [*self.columns]
        names = list_stored_columns(checks.require_names("columns", columns), self.targets)
        return [*check_columns(names, self.columns), *self.columns.keys() & {IMAGE_NUMBER} - {*names}]

    def make_dataset(self, table: Table, call: tuple[str, Mapping[str, Any]]) -> Dataset:
        """Decode the images of a table with some of these columns, and attach its targets."""
        pipeline = Pipeline(table).keep([name for name in table.columns if name != IMAGE_NUMBER])
        for name in table.columns:
            if (decode := self.columns[name].decode) is not None:
                pipeline = add_decoding(pipeline, name, Decode(**decode))
        pipeline, targets = restore_targets(pipeline, self.targets)
        return make_dataset(
            pipeline, classes=self.classes, category_ids=self.category_ids, call=call, attached=targets
        )


def refuse_different_notes(by_file: Mapping[str, object]) -> None:
    """Raise unless the shards' notes, or digests of them, are equal."""
    (first, expected), *others = by_file.items()
    if other := next((name for name, notes in others if notes != expected), None):
        raise DataError(
            f"{first} and {other} were written with different columns, classes or targets. "
            "Open each dataset by itself, and concat them."
        )


def flatten_targets(
    pipeline: Pipeline, attached: AttachedTargets, encoded_masks: Mapping[str, Spec]
) -> tuple[Pipeline, list[StoredTarget]]:
    """Prepare a pipeline for writing: split its objects into plain columns, and describe each target for the header.

    `encoded_masks` has the masks that are to be stored as image files.
    """
    targets = {name: attachment.target for name, attachment in attached.items()}
    for name, spec in pipeline.columns.items():
        if isinstance(spec, ObjectsSpec):  # also those whose image has been dropped
            pipeline, targets[name] = _split_objects(pipeline, name, spec, targets.get(name))
    notes = []
    for name, target in targets.items():
        if isinstance(target, Mask):  # its `values` must not be applied again
            fill = 0 if target.fill is None and target.values == "binary" else target.fill
            target = Mask(fill, None, target.flip_pairs)
        note = {"name": name, "kind": type(target).__name__, "arguments": get_changed_arguments(target)}
        scale = attached[name].scale if name in attached else 1
        dtype = encoded_masks[name].dtype.name if name in encoded_masks else None
        notes.append(StoredTarget.from_dict(note | {"scale": scale, "encoded": dtype}))
    return pipeline, notes


def restore_targets(pipeline: Pipeline, notes: Sequence[StoredTarget]) -> tuple[Pipeline, AttachedTargets]:
    """Undo `flatten_targets`, for the targets that are among the columns. They are attached only if `image` is."""
    attached = {}
    for note in notes:
        with _report_damage(note):
            if (fields := _get_object_fields(note)) and {*fields.values()} <= pipeline.columns.keys():
                objects = Objects(**note.arguments)
                pipeline = _join_objects(pipeline, note.name, fields, objects)
                attached[note.name] = AttachedTarget(
                    note.name, Objects("xyxy", flip_pairs=objects.flip_pairs)
                )
                pipeline = attach_stored_target(pipeline, attached[note.name], None)
            elif {"image", note.name} <= pipeline.columns.keys():
                attached[note.name] = _parse_target(note, pipeline.columns[note.name])
                pipeline = attach_stored_target(pipeline, attached[note.name], note.encoded)
    return pipeline, attached if "image" in pipeline.columns else {}


def _split_objects(
    pipeline: Pipeline, name: str, spec: ObjectsSpec, target: object
) -> tuple[Pipeline, Objects]:
    """Replace a column of objects by one column for each field. Return too the target that joins them again."""
    field_specs = to_column_specs(spec)
    columns = {field: f"{name}.{field}" for field in field_specs}
    reserved = {f"{name}.{field}" for field in (SIZE, RINGS, POINTS) if field in spec.fields}
    if taken := reserved | (pipeline.columns.keys() & columns.values()):
        raise DataError(f"Storing {name!r} takes the name {min(taken)!r}. Rename or drop the column or field")
    pairs = target.flip_pairs if isinstance(target, Objects) else None
    objects = Objects(
        spec.box_format, normalized=spec.normalized, fields=[*columns.items()], flip_pairs=pairs
    )
    step = ToColumnsStep(
        StepId(0, f"storing {name!r}"), objects, inputs=(spec,), outputs=(*field_specs.values(),)
    )
    order = [new for old in pipeline.columns for new in (columns.values() if old == name else [old])]
    return pipeline.map([name], [step], [*columns.values()]).keep(order), objects


def _join_objects(pipeline: Pipeline, name: str, fields: Mapping[str, str], objects: Objects) -> Pipeline:
    """Replace the columns that hold these fields by one column of objects."""
    spec = from_column_specs({field: pipeline.columns[column] for field, column in fields.items()}, objects)
    field_specs = to_column_specs(spec)
    inputs = [fields[field] for field in field_specs]
    step = FromColumnsStep(
        StepId(0, f"the target {name!r}"), objects, inputs=(*field_specs.values(),), outputs=(spec,)
    )
    order = dict.fromkeys(name if column in inputs else column for column in pipeline.columns)
    return pipeline.map(inputs, [step], [name]).keep([*order])


def list_stored_columns(names: Sequence[str], notes: Sequence[StoredTarget]) -> list[str]:
    """Return the stored columns that hold these columns. Objects take one for each field."""
    stored = {}
    for note in notes:
        with _report_damage(note):
            stored[note.name] = [*_get_object_fields(note).values()]
    return [*dict.fromkeys(column for name in names for column in stored.get(name) or [name])]


def _get_object_fields(note: StoredTarget) -> dict[str, str]:
    """Return the stored column of each field of a target. It has none unless it is objects."""
    return dict(Objects(**note.arguments).fields or ()) if note.kind == "Objects" else {}


def _parse_target(note: StoredTarget, spec: Spec) -> AttachedTarget:
    """Return the target that a note describes, after checking that its one stored column can be that."""
    if not (kind := _TARGET_TYPES.get(note.kind)):
        raise ValueError(f"there is no kind {note.kind!r:.80}. Upgrade feedline")
    if note.encoded:
        fits = kind is Mask and spec == ENCODED
    else:
        fits = spec == MATRIX if kind is Matrix else kind is not Objects and is_image(spec)
    if not fits:
        raise ValueError(f"{spec} is no {note.kind}")
    return AttachedTarget(note.name, kind(**note.arguments), note.scale)


@contextlib.contextmanager
def _report_damage(note: StoredTarget) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise DataError(f"its header is damaged at the target {note.name!r:.80}: {error}") from None
