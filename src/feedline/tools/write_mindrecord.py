"""`fl.write_mindrecord`: writing any dataset as MindRecord shards, which replace the old ones all at once."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from feedline.batch.column import Column
from feedline.batch.context import BatchContext, make_seed
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.progress import show_progress_if_slow
from feedline.engine.dataset import Dataset
from feedline.engine.source import Source
from feedline.io.mindrecord import (
    EncodedRows,
    LayoutTooSmall,
    choose_index_fields,
    encode_rows,
    fit_layout,
    write_shard,
)
from feedline.io.mindrecord_header import LENGTH_BYTES, Schema, ShardLayout, StoredTarget, name_shards
from feedline.loader.executors import Executor
from feedline.sources.paths import PathLike
from feedline.sources.shards.mindrecord_search import FIRST_NUMBERS, MindRecordFile
from feedline.sources.shards.notes import flatten_targets
from feedline.sources.shards.shard import LocalShard
from feedline.tools.export import (
    ROWS_MEASURED,
    ShardFormat,
    ShardWriter,
    WriteOptions,
    check_dataset,
    check_local_path,
    count_chunk_rows,
)
from feedline.tools.staging import stage_files

_MAX_SHARDS = 1000

_REFUSED_BY_MINDSPORE = re.compile(r"""[\\:*?"<>|`&';]|^ | $""")
_SUFFIXES_OF_OTHER_FORMATS = re.compile(
    r"\.(parquet|parq|pq|arrow|feather|tar|tgz|gz|bz2|xz|zst|zip|tfrecords?|array_record|beton|lance|l?mdb|mds"
    r"|npy|npz|h5|hdf5|zarr|pt|pth|pkl|pickle|safetensors|csv|tsv|jsonl?|jpe?g|png|webp|tiff?)$",
    re.IGNORECASE,
)


def write_mindrecord(
    dataset: Dataset,
    path: PathLike,
    *,
    shards: int = 1,
    index_fields: str | Sequence[str] | None = None,
    overwrite: bool = False,
    executor: Executor = "auto",
    shuffle: bool = False,
    seed: int = 0,
) -> list[Path]:
    """Write files that both `fl.mindrecord` and MindSpore read, and return their paths.

    Rows keep their order, dtypes, shapes, class names and targets. Random steps draw afresh each time.

    Args:
        dataset: The dataset to write. It is streamed, so it may be larger than memory.
        path: The file to write, in a local or mounted folder. Several shards add their numbers to its name.
        shards: The number of files, from 1 to 1,000. They are written in parallel.
        index_fields: The columns of single numbers or text by which MindSpore can select rows. By default
            those of integers and text.
        overwrite: Whether to replace a dataset at `path`, once the new one is complete.
        executor: Where shards are written: "auto", "threads", "processes" or "ray".
        shuffle: Whether to write the rows in a random order, so that neighbouring rows differ.
        seed: An int from 0 up, which decides that order.
    """
    check_dataset(dataset)
    options = WriteOptions(checks.require_int("shards", shards, least=1), overwrite, executor, shuffle, seed)
    if index_fields is not None:
        index_fields = checks.require_names("index_fields", index_fields) if index_fields else ()
    target = check_destination(path)
    pipeline, notes = flatten_targets(dataset._pipeline, dataset._image_targets, {})
    export = Export(
        target.name,
        pipeline,
        dataset.classes,
        index_fields=index_fields,
        targets=notes,
        category_ids=dataset.category_ids,
    )
    with show_progress_if_slow(f"feedline is writing {target}.", "Writing", len(dataset)) as advance:
        return write_exports(target, [export], options, advance)[0]


@dataclass(frozen=True)
class Export:
    """One dataset to write, with its file name and what its headers are to say."""

    name: str
    source: Source
    classes: Sequence[str] | None
    description: str = "feedline"
    index_fields: Sequence[str] | None = None
    targets: Sequence[StoredTarget] = ()
    category_ids: Sequence[int] | None = None

    def make_layout(self, shards: int) -> ShardLayout:
        refuse_dicts(self.source.columns)
        schema = Schema.from_columns(self.source.columns)
        return ShardLayout(
            schema,
            self.description,
            self.classes,
            choose_index_fields(schema, self.index_fields),
            name_shards(self.name, shards),
            len(self.source),
            self.targets,
            self.category_ids,
        )


def check_destination(path: PathLike) -> Path:
    """Check that a MindRecord file can have this path, and return it as an absolute one."""
    target = check_local_path("path", path)
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(
            f"{target} is a folder. Name a file in it, such as {target / 'data.mindrecord'}"
        )
    if match := _REFUSED_BY_MINDSPORE.search(target.name):
        raise ValueError(f"MindSpore cannot open a file named {target.name!r}. Leave out the {match[0]!r}")
    if match := _SUFFIXES_OF_OTHER_FORMATS.search(target.name):
        stem = _SUFFIXES_OF_OTHER_FORMATS.sub("", target.stem)  # as of .tar.gz
        raise ValueError(
            f"This writes MindRecord, but {target.name!r} is the name of a {match[0]} file. Name it "
            f"{stem}.mindrecord. For tars or Parquet, see fl.write_webdataset and fl.write_parquet (--format)"
        )
    return target


def write_exports(
    target: Path, exports: Sequence[Export], options: WriteOptions, advance: Callable[[int], None]
) -> list[list[Path]]:
    """Write all of the exports into the folder of `target`, or none of them, and return the paths of each one's shards.

    `advance` is called with each number of rows done.
    """
    if (shards := options.shards or 1) > _MAX_SHARDS:
        raise ValueError(f"shards must be at most {_MAX_SHARDS}, as in MindSpore, not {shards}")
    layouts = [export.make_layout(shards) for export in exports]

    def list_replaced() -> list[str]:
        names = [name for export in exports for name in _list_old_files(target.parent, export.name, shards)]
        options.check_may_replace(target.parent, names)
        return names

    with stage_files(target, list_replaced) as folder:
        for export, layout in zip(exports, layouts, strict=True):
            _write_shards(options.order_rows(export.source), layout, folder, options.executor, advance)
    return [[target.with_name(name) for name in layout.shard_names] for layout in layouts]


def _list_old_files(folder: Path, name: str, shards: int) -> list[str]:
    """Return the existing files with the new names, and those of a dataset that was written to this path before."""
    names = {*name_shards(name, shards)}
    for first in (name + zeros for zeros in ("", *FIRST_NUMBERS)):
        with contextlib.suppress(DataError, OSError):
            listed = MindRecordFile.from_shard(LocalShard(folder / first)).header.shard_names
            if (first == name and len(listed) == 1) or [*listed] == name_shards(name, len(listed)):
                names.update([first] if first == name else listed)
    paths = [folder / f"{shard}{suffix}" for shard in sorted(names) for suffix in ("", ".db")]
    if folders := [path for path in paths if path.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder, but a shard needs that name. Choose another")
    return [path.name for path in paths if os.path.lexists(path)]


def _write_shards(
    source: Source, layout: ShardLayout, folder: Path, executor: Executor, advance: Callable[[int], None]
) -> None:
    """Write the shards in pages whose size the first rows suggest."""
    seed, sizes = make_seed(), [(0, 0)]
    if first_rows := range(min(len(source), ROWS_MEASURED)):
        encoded = _MindRecordFormat(layout).make_encoder(source, seed)(first_rows)
        sizes = [(len(raw), len(blob)) for raw, blob in zip(encoded.raws, encoded.blobs, strict=True)]
    mean_size = sum(map(sum, sizes)) // len(sizes) + 2 * LENGTH_BYTES
    max_size = max(map(max, sizes))
    while True:
        format, chunk_rows = (
            _MindRecordFormat(fit_layout(layout, mean_size, max_size)),
            count_chunk_rows(max(mean_size, max_size)),
        )
        try:
            ShardWriter(source, format, folder, len(layout.shard_names), seed, chunk_rows, executor).run(
                advance
            )
        except (
            LayoutTooSmall
        ) as error:  # rare, as pages leave ample space. All shards must have one size of page
            mean_size, max_size = 8 * mean_size, max(max_size, 2 * error.args[0])
        else:
            return


@dataclass(frozen=True)
class _MindRecordFormat(ShardFormat[EncodedRows, None]):
    layout: ShardLayout

    def encode(self, columns: dict[str, Column], context: BatchContext) -> EncodedRows:
        return encode_rows(columns, self.layout.schema, self.layout.index_fields)

    def write(self, folder: Path, shard_id: int, chunks: Iterator[EncodedRows]) -> None:
        write_shard(folder, self.layout, shard_id, chunks)
