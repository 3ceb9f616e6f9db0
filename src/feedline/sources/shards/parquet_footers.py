"""Parquet files: what their footers say, whether they agree, and their row groups."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.core.errors import DataError, listing, warn
from feedline.core.extras import need
from feedline.core.spec import Spec
from feedline.formats.arrow import Chunk, Leaf, fields_of, pyarrow
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.paths import naming
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import chosen_columns

MAGIC = b"PAR1"

_TAIL = 64 * 2**10  # most footers fit, so one request gets them


@dataclass(frozen=True)
class Footer:
    fields: dict[str, Leaf]
    features: dict[str, Any]
    """What Hugging Face's `datasets` says of each column, if it wrote the file."""
    groups: list[int]
    """The rows in each."""
    metadata: Any

    @classmethod
    def of(cls, shard: Shard) -> "Footer":
        parquet = need("pyarrow.parquet", extra="parquet")
        tail = shard.read(max(shard.size - _TAIL, 0), _TAIL)
        size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(MAGIC) or size + len(MAGIC) > shard.size:
            _refuse(shard)
        tail = tail[-size:] if size <= len(tail) else shard.read(shard.size - size, size)
        with _parsing(shard, "its footer"):
            file = parquet.ParquetFile(pyarrow().BufferReader(MAGIC + tail))
            schema, metadata = file.schema_arrow, file.metadata
            pairs = [pair for column in schema for pair in fields_of(column.name, column.type)]
            groups = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            if min(groups, default=0) < 0 or sum(groups) != metadata.num_rows:
                raise ValueError("its counts of rows disagree")
        if len(fields := dict(pairs)) < len(pairs):
            raise DataError(f"Cannot read {shard.name}: two of its columns have the same name. Rename one.")
        return cls(fields, _features(schema.metadata or {}), groups, metadata)

    def feature(self, column: str) -> dict[str, Any]:
        """That of the column's innermost values, through any structs and lists."""
        feature: Any = self.features
        leaf = self.fields[column]
        for part in leaf.path[: len(leaf.path) - leaf.is_file]:
            feature = _item_of(feature.get(part))
        return dict(feature)

    def classes(self, column: str) -> list[str] | None:
        feature = self.feature(column)
        names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
        return [*map(str, names)] if isinstance(names, list) else None

    def read(self, shard: Shard, group: int, field: Leaf) -> Chunk:
        parquet = need("pyarrow.parquet", extra="parquet")
        source = pyarrow().BufferReader(pyarrow().py_buffer(shard.content()))
        # So the next read checks the file again, and pages that were read do not count against this process.
        shard.release()
        with _parsing(shard, f"row group {group}"):
            file = parquet.ParquetFile(source, metadata=self.metadata, page_checksum_verification=True)
            column = file.read_row_group(group, [field.path[0]], use_threads=False).column(field.path[0])
            column.validate(full=True)  # kernels trust its offsets
            if len(column) != self.groups[group]:
                raise ValueError(f"it has {len(column):,} of its {self.groups[group]:,} rows")
            return Chunk.of(column, field)


def agreed_columns(
    shards: Sequence[Shard], footers: Sequence[Footer], columns: str | Sequence[str] | None
) -> dict[str, Spec]:
    fields = {name: field for footer in footers for name, field in footer.fields.items()}
    names = list(fields) if columns is None else chosen_columns(columns, fields)
    specs = {name: spec for name in names if (spec := fields[name].spec)}
    if odd := [name for name in names if name not in specs]:
        problem = f"No array can hold the type of {listing(odd)} in {shards[0].name}"
        if columns is not None or not specs:
            raise DataError(f"{problem}. Choose other columns, or store it as numbers, text or bytes.")
        warn(f"{problem}, so it is left out. Choose with columns=.")
    if not specs:
        raise DataError(f"Cannot read {shards[0].name}: it has no columns.")
    for shard, footer in zip(shards, footers, strict=True):
        for name, spec in specs.items():
            if (found := name in footer.fields and footer.fields[name].spec) != spec:
                raise DataError(
                    f"The column {name!r} is {found or 'absent'} in {shard.name}, but {spec} in another file. "
                    "Open files of one dataset, or name the columns that they share in columns=."
                )
    return specs


def agreed_classes(
    shards: Sequence[Shard], footers: Sequence[Footer], columns: Mapping[str, Spec]
) -> list[str] | None:
    """Those of `label`, or else of the first column that has any and is no list or part of a struct."""
    plain = [name for name in columns if len(footers[0].fields[name].path) == 1 and not columns[name].shape]
    found = {name: classes_in(shards, footers, name) for name in plain}
    return found.get("label") if "label" in columns else next(filter(None, found.values()), None)


def classes_in(shards: Sequence[Shard], footers: Sequence[Footer], name: str) -> list[str] | None:
    named = [
        (shard, names) for shard, each in zip(shards, footers, strict=True) if (names := each.classes(name))
    ]
    for shard, names in named:
        if names != named[0][1]:
            raise DataError(
                f"The classes of {name!r} differ between {named[0][0].name} and {shard.name}, so a label "
                "would mean two things. Open files of one dataset."
            )
    return named[0][1] if named else None


def _item_of(feature: Any) -> dict[str, Any]:
    """A list is written as one, or as a "feature" beside its "_type"."""
    while True:
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict) and isinstance(feature.get("_type"), str) and "feature" in feature:
            feature = feature["feature"]
        else:
            return feature if isinstance(feature, dict) else {}


def _refuse(shard: Shard) -> None:
    head = shard.read(0, 256)
    with naming(shard.name):
        refuse_failed_download(head)
        if head.startswith(MAGIC):
            raise DataError("it is cut short or damaged at its end. Download or copy it again")
        raise DataError("it is encrypted" if head.startswith(b"PARE") else "it is not a Parquet file")


@contextlib.contextmanager
def _parsing(shard: Shard, part: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, LookupError, pyarrow().ArrowException) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(
            f"Cannot read {shard.name}: {part} is damaged ({cause}). Download or copy it again."
        ) from error


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"].items())
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
