"""MindRecord files, read without MindSpore."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import get_args

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values, merge
from feedline.batch.lazy import ByteRanges
from feedline.core import checks
from feedline.core.errors import DataError, renumber_errors, suggest_name
from feedline.core.spec import Array, ObjectsSpec, Spec, is_image
from feedline.engine.columns import with_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.targets import tied_as_before
from feedline.io.codecs import Decoding, size_of
from feedline.io.mindrecord import Maps, Records, guess_blob_offsets, index_path
from feedline.io.mindrecord_header import TargetNote, is_encrypted, starts_like
from feedline.ops.decoding import ENCODED
from feedline.ops.following import MATRIX, AttachedTarget, AttachedTargets
from feedline.ops.object_dicts import POINTS, RINGS, SIZE, JoiningStep, SplittingStep, parts_of, spec_of
from feedline.ops.step import StepId
from feedline.ops.targets import InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.ops.value import changed_arguments
from feedline.sources.names import check_split
from feedline.sources.paths import Missing, name_file_in_errors
from feedline.sources.shards import search
from feedline.sources.shards.mindrecord_search import FIRST_NUMBERS, USUAL_NAME, Part, find
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import LocalShard
from feedline.sources.shards.table import ShardTable
from feedline.sources.tree import search as search_folder

_KINDS = {kind.__name__: kind for kind in (*get_args(Target), InstanceNumbers)}

_CONVERTERS = {"img_train", "img_test", "mnist_schema"}  # how MindSpore's describe their schemas
_FILES_SNIFFED, _ROWS_SNIFFED = 64, 8


def to_store(
    pipeline: Pipeline, followers: AttachedTargets, encoded: Mapping[str, Spec]
) -> tuple[Pipeline, list[TargetNote]]:
    """With objects as plain columns, and the notes. `encoded` has the masks that are stored as image files."""
    targets = {name: each.target for name, each in followers.items()}
    for name, spec in pipeline.columns.items():
        if isinstance(spec, ObjectsSpec):  # also those whose image has been dropped
            pipeline, targets[name] = _split(pipeline, name, spec, targets.get(name))
    notes = []
    for name, target in targets.items():
        if isinstance(target, Mask):  # without its values, which must not be applied again
            target = Mask(
                0 if target.fill is None and target.values == "binary" else target.fill,
                None,
                target.flip_pairs,
            )
        note = {"name": name, "kind": type(target).__name__, "arguments": changed_arguments(target)}
        scale = followers[name].scale if name in followers else 1
        dtype = encoded[name].dtype.name if name in encoded else None
        notes.append(TargetNote.model_validate(note | {"scale": scale, "encoded": dtype}))
    return pipeline, notes


def _split(pipeline: Pipeline, name: str, spec: ObjectsSpec, tied: object) -> tuple[Pipeline, Objects]:
    parts = parts_of(spec)
    columns = {part: f"{name}.{part}" for part in parts}
    own = {f"{name}.{part}" for part in (SIZE, RINGS, POINTS) if part in spec.fields}
    if taken := own | (pipeline.columns.keys() & columns.values()):
        raise DataError(f"Storing {name!r} takes the name {min(taken)!r}. Rename or drop the column or field")
    pairs = tied.flip_pairs if isinstance(tied, Objects) else None
    target = Objects(spec.box_format, normalized=spec.normalized, fields=[*columns.items()], flip_pairs=pairs)
    step = SplittingStep(
        StepId(0, f"storing {name!r}"), target, inputs=(spec,), outputs=tuple(parts.values())
    )
    order = [new for old in pipeline.columns for new in (columns.values() if old == name else [old])]
    return pipeline.map([name], [step], [*columns.values()]).keep(order), target


def stored_names(names: Sequence[str], notes: Sequence[TargetNote]) -> list[str]:
    """The columns that hold these."""
    parts = {}
    for note in notes:
        with _as_damage(note):
            parts[note.name] = [*_parts(note).values()]
    return [*dict.fromkeys(each for name in names for each in parts.get(name) or [name])]


def declared(pipeline: Pipeline, notes: Sequence[TargetNote]) -> tuple[Pipeline, AttachedTargets]:
    """With those targets tied again that are among the columns, if `image` is."""
    followers = {}
    for note in notes:
        with _as_damage(note):
            if (parts := _parts(note)) and {*parts.values()} <= pipeline.columns.keys():
                pipeline = _joined(pipeline, note.name, parts, target := Objects(**note.arguments))
                follower = AttachedTarget(note.name, Objects("xyxy", flip_pairs=target.flip_pairs))
                pipeline = tied_as_before(pipeline, follower, None)
            elif {"image", note.name} <= pipeline.columns.keys():
                follower = _follower(note, pipeline.columns[note.name])
                pipeline = tied_as_before(pipeline, follower, note.encoded)
            else:
                continue
        followers[note.name] = follower
    return pipeline, followers if "image" in pipeline.columns else {}


@contextlib.contextmanager
def _as_damage(note: TargetNote) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise DataError(f"its header is damaged at the target {note.name!r:.80}: {error}") from None


def _parts(note: TargetNote) -> dict[str, str]:
    return dict(Objects(**note.arguments).fields or ()) if note.kind == "Objects" else {}


def _joined(pipeline: Pipeline, name: str, parts: Mapping[str, str], target: Objects) -> Pipeline:
    spec = spec_of({part: pipeline.columns[column] for part, column in parts.items()}, target)
    inputs, specs = [parts[part] for part in parts_of(spec)], tuple(parts_of(spec).values())
    step = JoiningStep(StepId(0, f"the target {name!r}"), target, inputs=specs, outputs=(spec,))
    order = dict.fromkeys(name if each in inputs else each for each in pipeline.columns)
    return pipeline.map(inputs, [step], [name]).keep([*order])


def _follower(note: TargetNote, spec: Spec) -> AttachedTarget:
    if not (kind := _KINDS.get(note.kind)):
        raise ValueError(f"there is no kind {note.kind!r:.80}. Upgrade feedline")
    as_array = spec == MATRIX if kind is Matrix else is_image(spec)
    if kind is Objects or not (kind is Mask and spec == ENCODED if note.encoded else as_array):
        raise ValueError(f"{spec} is no {note.kind}")
    return AttachedTarget(note.name, kind(**note.arguments), note.scale)


def mindrecord(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """MindRecord files, with their columns as stored. An image is its file's bytes, unless `decode` is set.

    Args:
        path_or_paths: A file, which brings the shards that it lists; a folder or glob; or a list of exactly
            the files to read. Any may be an fsspec URL.
        columns: The stored columns to read. By default all.
        split: "train", "val", "test" or "all", by the files' names. Without one, a folder must hold only one.
        decode: Decode the columns of images as RGB, and name a sole one `image`, as `fl.open` does.
        missing: "skip" goes on without the shards that a numbering or a list shows to be absent.
    """
    call = "mindrecord", search.record_arguments(path_or_paths, columns, split, decode, missing)
    parts = find(path_or_paths, check_split(split), missing)
    shard, header = parts[0]
    with name_file_in_errors(shard.name):
        stored = None if columns is None else stored_names(checks.names("columns", columns), header.targets)
    table = MindRecordTable(parts, stored)
    pipeline = (
        _decode_images(table, {target.name for target in header.targets}) if decode else Pipeline(table)
    )
    with name_file_in_errors(shard.name):
        pipeline, followers = declared(pipeline, header.targets)
    return make_dataset(
        pipeline, classes=header.classes, category_ids=header.category_ids, call=call, tied=followers
    )


def is_stem_of_shards(path: Path) -> bool:
    """The path that was given to a writer of several shards names no file."""
    firsts = (Path(f"{path}{zeros}") for zeros in FIRST_NUMBERS)
    return not path.exists() and any(first.is_file() and _is_shard(first) for first in firsts)


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return is_stem_of_shards(path) or (path.is_file() and _is_shard(path))
    files = [file for level in search_folder(path) for file in level]
    named = (file for file in files if ".mindrecord" in file.name.lower())
    return any(map(_is_shard, chain(islice(named, _FILES_SNIFFED), files[:_FILES_SNIFFED])))


def _decode_images(table: "MindRecordTable", targets: set[str]) -> Pipeline:
    """Decode the columns of encoded images that are no targets, and name a sole one `image`."""
    pipeline = Pipeline(table)
    images = [name for name in table.columns if name not in targets and table.holds_images(name)]
    for name in images:
        pipeline = with_decoding(pipeline, name)
    if table.description in _CONVERTERS and "data" in table.columns and table.columns["data"].layout:
        images.append("data")  # converted to raw pixels
    if len(images) == 1 and "image" not in table.columns:
        slots = {"image" if name in images else name: slot for name, slot in pipeline.slots.items()}
        if table.description in _CONVERTERS:  # scripts for these know the column as `data`
            slots[images[0]] = slots["image"]
        pipeline = Pipeline(table, pipeline.nodes, slots)
    return pipeline


def _is_shard(path: Path) -> bool:
    """Or one that is too damaged to tell, so that it is this reader that says what is wrong."""
    shard = LocalShard(path)
    with contextlib.suppress(PermissionError):
        if starts_like(shard.head()) or (is_encrypted(shard.read, shard.size) and path.suffix != ".db"):
            return True
    return bool(USUAL_NAME.search(path.name)) and index_path(path).is_file()


class MindRecordTable(ShardTable):
    def __init__(self, parts: Sequence[Part], names: Sequence[str] | None) -> None:
        super().__init__([part.shard for part in parts], [[part.header.rows] for part in parts])
        schema = parts[0].header.schema
        self._stored = {column.name: column for column in schema.columns}
        for name in names or ():
            if name not in self._stored:
                problem = f"{parts[0].shard.name} has no column {name!r}"
                raise ValueError(f"columns: {problem}. {suggest_name(name, self._stored)}")
        self.columns = {name: self._stored[name].spec for name in names or self._stored}
        others = f" and {len(parts) - 1} more" if parts[1:] else ""
        self.title = f"MindRecord {parts[0].shard.file_name}{others}"
        self.description = parts[0].header.description
        self._headers = [replace(part.header, schema=schema, classes=None) for part in parts]

    def read(self, name: str, indices: Array) -> Values:
        if not self.is_remote:
            maps = self._maps
            self._watch.check(indices)
            return self._records.read(self._stored[name], indices, maps)
        owners = self.owners(indices)
        groups = [(owner, np.flatnonzero(owners == owner)) for owner in np.unique(owners).tolist()]
        pieces = [(rows, self._copied(name, owner, indices, rows)) for owner, rows in groups]
        return merge(pieces, Buffers()).values

    def origin(self, index: int) -> str:
        return self.shards[self.owner(index)].name

    def identity(self) -> str:
        return "\n".join(["mindrecord", *(shard.stamp for shard in self.shards)])

    def holds_images(self, name: str) -> bool:
        """Whether any of the first rows is an image file."""
        if self.columns[name] != Spec(bytes):
            return False
        for index in range(min(len(self), _ROWS_SNIFFED)):
            with contextlib.suppress(DataError):
                contents = self.read(name, np.array([index]))
                assert isinstance(contents, ByteRanges | list)
                return bool(size_of(contents[0], Decoding()))
        return False

    @cached_property
    def _records(self) -> Records:
        records = Records(self._headers)
        offsets = np.split(records.blob_offsets, self.shard_starts[1:-1])
        for shard, header, its_offsets in zip(self.shards, self._headers, offsets, strict=True):
            if isinstance(shard, LocalShard):
                guess_blob_offsets(shard.path, header, its_offsets)
        return records

    @cached_property
    def _maps(self) -> Maps:
        return self._records.maps({number: shard.content() for number, shard in enumerate(self.shards)})

    def _copied(self, name: str, owner: int, indices: Array, rows: Array) -> Column:
        """Rows of one shard, holding on to nothing that the cache of remote shards may want to free."""
        maps = self._records.maps({owner: self.shards[owner].content()})
        self._watch.check(indices[rows])
        with renumber_errors(rows):
            return Column(self._records.read(self._stored[name], indices[rows], maps)).load(Buffers())
