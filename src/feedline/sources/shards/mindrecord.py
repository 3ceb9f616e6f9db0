"""`fl.mindrecord`: MindRecord files, read without MindSpore, and how their headers describe targets."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import get_args

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values, merge_columns
from feedline.batch.lazy import ByteRanges
from feedline.core import checks
from feedline.core.errors import DataError, renumber_errors, suggest_name
from feedline.core.spec import Array, ObjectsSpec, Spec, is_image
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.targets import attach_stored_target
from feedline.io.codecs import DecodeOptions, read_size
from feedline.io.mindrecord import RecordReader, ShardMaps, guess_blob_offsets
from feedline.io.mindrecord_header import StoredTarget
from feedline.ops.decoding import ENCODED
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
from feedline.sources.names import check_split
from feedline.sources.paths import Missing, name_file_in_errors
from feedline.sources.shards.mindrecord_search import MindRecordFile, find_files
from feedline.sources.shards.search import Paths, record_arguments
from feedline.sources.shards.shard import LocalShard
from feedline.sources.shards.table import ShardTable

_TARGET_TYPES = {kind.__name__: kind for kind in (*get_args(Target), InstanceNumbers)}
_CONVERTER_DESCRIPTIONS = {"img_train", "img_test", "mnist_schema"}  # of MindSpore's, for CIFAR and MNIST
_ROWS_SNIFFED = 8


def mindrecord(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Open MindRecord files, with their columns as stored. An image is its file's bytes, unless `decode` is set.

    Args:
        path_or_paths: A file, which brings the shards that it lists; a folder or glob; or a list of exactly
            the files to read. Any may be an fsspec URL.
        columns: The name or names of the stored columns to read. By default all.
        split: "train", "val", "test" or "all", chosen by the files' names. Without it, a folder must hold only
            one split.
        decode: Whether to decode the columns of images as RGB, and name a sole one `image`, as `fl.open` does.
        missing: "error" or "skip", for the shards that a numbering or a list shows to be absent.
    """
    call = "mindrecord", record_arguments(path_or_paths, columns, split, decode, missing)
    files = find_files(path_or_paths, check_split(split), missing)
    shard, header = files[0]
    with name_file_in_errors(shard.name):
        stored = (
            None
            if columns is None
            else _list_stored_columns(checks.require_names("columns", columns), header.targets)
        )
    table = MindRecordTable(files, stored)
    pipeline = _decode_images(table, {note.name for note in header.targets}) if decode else Pipeline(table)
    with name_file_in_errors(shard.name):
        pipeline, targets = _restore_targets(pipeline, header.targets)
    return make_dataset(
        pipeline, classes=header.classes, category_ids=header.category_ids, call=call, attached=targets
    )


class MindRecordTable(ShardTable):
    """MindRecord shards as a table of the columns `names`, or of all their columns."""

    def __init__(self, files: Sequence[MindRecordFile], names: Sequence[str] | None) -> None:
        super().__init__([file.shard for file in files], [[file.header.rows] for file in files])
        shard, header = files[0]
        self._stored = {column.name: column for column in header.schema.columns}
        for name in names or ():
            if name not in self._stored:
                problem = f"{shard.name} has no column {name!r}"
                raise ValueError(f"columns: {problem}. {suggest_name(name, self._stored)}")
        self.columns = {name: self._stored[name].spec for name in names or self._stored}
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        self.title = f"MindRecord {shard.file_name}{more}"
        self.description = header.description
        self._headers = [replace(file.header, schema=header.schema, classes=None) for file in files]

    def read(self, name: str, indices: Array) -> Values:
        if not self.is_remote:
            maps = self._maps
            self._watch.check(indices)
            return self._records.read(self._stored[name], indices, maps)
        shard_ids, parts = self.find_shard_ids(indices), []
        for shard_id in np.unique(shard_ids).tolist():
            positions = np.flatnonzero(shard_ids == shard_id)
            with renumber_errors(positions):
                parts.append((positions, self._copy_rows(name, shard_id, indices[positions])))
        return merge_columns(parts, Buffers()).values

    def origin(self, index: int) -> str:
        return self.shards[self.find_shard_id(index)].name

    def holds_images(self, name: str) -> bool:
        """Whether any of a column's first rows is an image file."""
        if self.columns[name] != ENCODED:
            return False
        for index in range(min(len(self), _ROWS_SNIFFED)):
            with contextlib.suppress(DataError):
                contents = self.read(name, np.array([index]))
                assert isinstance(contents, ByteRanges | list)
                return bool(read_size(contents[0], DecodeOptions()))
        return False

    @cached_property
    def _records(self) -> RecordReader:
        records = RecordReader(self._headers)
        offsets_by_shard = np.split(records.blob_offsets, self.shard_starts[1:-1])
        for shard, header, offsets in zip(self.shards, self._headers, offsets_by_shard, strict=True):
            if isinstance(shard, LocalShard):
                guess_blob_offsets(shard.path, header, offsets)
        return records

    @cached_property
    def _maps(self) -> ShardMaps:
        return self._records.collect_maps(
            {shard_id: shard.content() for shard_id, shard in enumerate(self.shards)}
        )

    def _copy_rows(self, name: str, shard_id: int, indices: Array) -> Column:
        """Copy rows of one shard, holding on to nothing that the cache of remote shards may want to free."""
        maps = self._records.collect_maps({shard_id: self.shards[shard_id].content()})
        self._watch.check(indices)
        return Column(self._records.read(self._stored[name], indices, maps)).load(Buffers())


def _decode_images(table: MindRecordTable, targets: set[str]) -> Pipeline:
    """Decode the columns of encoded images that are not targets, and name a sole one `image`."""
    pipeline = Pipeline(table)
    images = [name for name in table.columns if name not in targets and table.holds_images(name)]
    for name in images:
        pipeline = add_decoding(pipeline, name)
    is_converted = table.description in _CONVERTER_DESCRIPTIONS
    if is_converted and "data" in table.columns and table.columns["data"].layout:
        images.append("data")  # it is stored as raw pixels
    if len(images) == 1 and "image" not in table.columns:
        slots = {"image" if name in images else name: slot for name, slot in pipeline.slots.items()}
        if is_converted:  # MindSpore's scripts know the column as `data`
            slots[images[0]] = slots["image"]
        pipeline = Pipeline(table, pipeline.nodes, slots)
    return pipeline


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


def _restore_targets(pipeline: Pipeline, notes: Sequence[StoredTarget]) -> tuple[Pipeline, AttachedTargets]:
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


def _list_stored_columns(names: Sequence[str], notes: Sequence[StoredTarget]) -> list[str]:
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
