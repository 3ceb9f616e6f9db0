"""Parquet files: what their footers say, and their row groups."""

from dataclasses import dataclass
from typing import Any

from feedline.core.errors import DataError
from feedline.formats.arrow import Chunk, Leaf, pyarrow
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.paths import naming
from feedline.sources.shards.arrow_schemas import Schema, parsing
from feedline.sources.shards.shard import Shard

MAGIC = b"PAR1"

_TAIL = 64 * 2**10  # most footers fit, so one request gets them


@dataclass(frozen=True)
class Footer:
    schema: Schema
    groups: list[int]
    """The rows in each."""
    metadata: Any

    @classmethod
    def of(cls, shard: Shard) -> "Footer":
        from pyarrow import parquet

        tail = shard.read(max(shard.size - _TAIL, 0), _TAIL)
        size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(MAGIC) or size + len(MAGIC) > shard.size:
            _refuse(shard)
        tail = tail[-size:] if size <= len(tail) else shard.read(shard.size - size, size)
        with parsing(shard.name, "its footer"):
            file = parquet.ParquetFile(pyarrow().BufferReader(MAGIC + tail))
            schema, metadata = file.schema_arrow, file.metadata
            groups = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            if min(groups, default=0) < 0 or sum(groups) != metadata.num_rows:
                raise ValueError("its counts of rows disagree")
        return cls(Schema.of(shard.name, schema), groups, metadata)

    def may_have_nulls(self, group: int, field: Leaf) -> bool:
        """False if the group is empty, or its statistics count none."""
        stored = self.metadata.row_group(group)
        columns = map(stored.column, range(stored.num_columns))
        counts = next(
            (each.statistics for each in columns if each.path_in_schema == ".".join(field.path)), None
        )
        return bool(self.groups[group]) and not (counts and counts.has_null_count and not counts.null_count)

    def counts_nulls(self, group: int, field: Leaf) -> bool:
        """Whether its statistics say that there are some."""
        stored = self.metadata.row_group(group)
        columns = (stored.column(index) for index in range(stored.num_columns))
        return any(
            each.path_in_schema == ".".join(field.path) and each.statistics and each.statistics.null_count
            for each in columns
        )

    def read(self, shard: Shard, group: int, field: Leaf) -> Chunk:
        from pyarrow import parquet

        source = pyarrow().BufferReader(pyarrow().py_buffer(shard.content()))
        # So the next read checks the file again, and pages that were read do not count against this process.
        shard.release()
        with parsing(shard.name, f"row group {group}"):
            file = parquet.ParquetFile(source, metadata=self.metadata, page_checksum_verification=True)
            column = file.read_row_group(group, [field.path[0]], use_threads=False).column(field.path[0])
            column.validate(full=True)  # kernels trust its offsets
            if len(column) != self.groups[group]:
                raise ValueError(f"it has {len(column):,} of its {self.groups[group]:,} rows")
            return Chunk.of(column, field)


def _refuse(shard: Shard) -> None:
    head = shard.read(0, 256)
    with naming(shard.name):
        refuse_failed_download(head)
        if head.startswith(MAGIC):
            raise DataError("it is cut short or damaged at its end. Download or copy it again")
        raise DataError("it is encrypted" if head.startswith(b"PARE") else "it is not a Parquet file")
