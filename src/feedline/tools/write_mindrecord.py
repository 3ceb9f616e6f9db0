"""`fl.write_mindrecord`: writing any dataset as MindRecord shards, which replace the old ones all at once."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import filelock

from feedline.batch.context import make_seed
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import DataError, format_list, is_url
from feedline.core.machine import count_usable_cpus
from feedline.core.threads import ordered_map, split_range
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source
from feedline.io.mindrecord import (
    EncodedRows,
    LayoutTooSmall,
    choose_index_fields,
    encode_rows,
    fit_layout,
    write_shard,
)
from feedline.io.mindrecord_header import LENGTH_BYTES, Schema, ShardLayout, StoredTarget, name_shards
from feedline.loader.executors import Executor, make_executor
from feedline.sources.paths import PathLike
from feedline.sources.shards.mindrecord import flatten_targets
from feedline.sources.shards.mindrecord_search import FIRST_NUMBERS, MindRecordFile
from feedline.sources.shards.shard import LocalShard
from feedline.tools.scan import read_rows

_MAX_SHARDS = 1000
_ROWS_MEASURED = 8
_MAX_CHUNK_BYTES, _MAX_CHUNK_ROWS = 2**22, 256
_SECONDS_BETWEEN_REPORTS = 0.1
_STAGING_SUFFIX = ".writing"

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
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"dataset must be a feedline Dataset, not {type(dataset).__name__}. See fl.from_sequence"
        )
    if index_fields is not None:
        index_fields = checks.require_names("index_fields", index_fields) if index_fields else ()
    target = check_destination(path)
    dataset._check_can_deliver(dataset.columns)
    pipeline, notes = flatten_targets(dataset._pipeline, dataset._image_targets, {})
    export = Export(
        target.name,
        pipeline,
        dataset.classes,
        index_fields=index_fields,
        targets=notes,
        category_ids=dataset.category_ids,
    )
    return write_exports(target, [export], shards, overwrite, executor)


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
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {path!r}")
    if is_url(os.fspath(path)):
        raise ValueError(
            "MindRecord is written to a local or mounted folder, not a URL. Upload it afterwards"
        )
    target = Path(path).expanduser().absolute()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(
            f"{target} is a folder. Name a file in it, such as {target / 'data.mindrecord'}"
        )
    if match := _REFUSED_BY_MINDSPORE.search(target.name):
        raise ValueError(f"MindSpore cannot open a file named {target.name!r}. Leave out the {match[0]!r}")
    if match := _SUFFIXES_OF_OTHER_FORMATS.search(target.name):
        stem = _SUFFIXES_OF_OTHER_FORMATS.sub("", target.stem)  # as of .tar.gz
        raise ValueError(
            f"feedline writes only MindRecord, but {target.name!r} is the name of a {match[0]} file. "
            f"Name it {stem}.mindrecord, or write that format with its own library"
        )
    return target


def write_exports(
    target: Path,
    exports: Sequence[Export],
    shards: int,
    overwrite: bool,
    executor: Executor,
    advance: Callable[[int], None] = lambda rows: None,
) -> list[Path]:
    """Write all of the exports into the folder of `target`, or none of them, and return the shards' paths.

    `advance` is called with each number of rows done.
    """
    if (shards := checks.require_int("shards", shards, least=1)) > _MAX_SHARDS:
        raise ValueError(f"shards must be at most {_MAX_SHARDS}, as in MindSpore, not {shards}")
    checks.require_bool("overwrite", overwrite)
    checks.require_choice("executor", executor, get_args(Executor))
    layouts = [export.make_layout(shards) for export in exports]

    def list_replaced() -> list[str]:
        names = [name for export in exports for name in _list_old_files(target.parent, export.name, shards)]
        if names and not overwrite:
            raise FileExistsError(
                f"{target.parent} already holds {format_list(names, 4)}. Choose another name, or replace them with "
                "overwrite=True (--overwrite)"
            )
        return names

    with _stage_files(target, list_replaced) as folder:
        for export, layout in zip(exports, layouts, strict=True):
            _write_shards(export.source, layout, folder, executor, advance)
    return [target.with_name(name) for layout in layouts for name in layout.shard_names]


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
    """Write consecutive rows to one shard after another, in pages whose size the first rows suggest."""
    seed, sizes = make_seed(), [(0, 0)]
    if first_rows := range(min(len(source), _ROWS_MEASURED)):
        encoded = _make_encoder(source, layout, seed)(first_rows)
        sizes = [(len(raw), len(blob)) for raw, blob in zip(encoded.raws, encoded.blobs, strict=True)]
    mean_size = sum(map(sum, sizes)) // len(sizes) + 2 * LENGTH_BYTES
    max_size = max(map(max, sizes))
    cpus, shards = count_usable_cpus(), len(layout.shard_names)
    workers = shards if executor == "ray" else min(shards, cpus)
    threads = 1 if executor == "ray" else cpus // workers  # so that even one shard uses every core
    while True:
        chunk_rows = min(_MAX_CHUNK_BYTES // max(mean_size, max_size) + 1, _MAX_CHUNK_ROWS)
        writer = _ShardWriter(
            source, fit_layout(layout, mean_size, max_size), folder, seed, chunk_rows, threads
        )
        try:
            return _run_writer(writer, executor, workers, advance)
        except (
            LayoutTooSmall
        ) as error:  # rare, as pages leave ample space. All the shards must agree on their size
            mean_size, max_size = 8 * mean_size, max(max_size, 2 * error.args[0])


@dataclass(frozen=True)
class _ShardWriter:
    """Writes the shard whose number it is called with. It is pickled for workers."""

    source: Source
    layout: ShardLayout
    folder: Path
    seed: int
    chunk_rows: int
    threads: int

    @property
    def progress_folder(self) -> Path:
        """It has a file for each shard, whose length is the rows done. Removing it stops workers everywhere."""
        return self.folder.with_name("progress")

    def __call__(self, shard_id: int) -> None:
        if not (progress_file := self.progress_folder / str(shard_id)).exists():
            raise FileNotFoundError(
                f"A worker cannot see {self.folder}. Write to a folder that all nodes share"
            )
        total, shards = len(self.source), len(self.layout.shard_names)
        rows = range(-(-total * shard_id // shards), -(-total * (shard_id + 1) // shards))
        parts = split_range(rows, self.chunk_rows)

        def report_progress(encoded_parts: Iterator[EncodedRows]) -> Iterator[EncodedRows]:
            for part, encoded in zip(parts, encoded_parts, strict=True):
                yield encoded
                os.truncate(progress_file, part.stop - rows.start)

        with ordered_map(_make_encoder(self.source, self.layout, self.seed), parts, self.threads) as results:
            write_shard(self.folder, self.layout, shard_id, report_progress(results))


def _make_encoder(source: Source, layout: ShardLayout, seed: int) -> Callable[[range], EncodedRows]:
    plan = Plan(source, list(source.columns), Options(exact=True))  # later steps read what is stored

    def encode(rows: range) -> EncodedRows:
        block = read_rows(plan, rows, seed)
        with block.context.error_context():
            return encode_rows(block.columns, layout.schema, layout.index_fields)

    return encode


def _run_writer(
    writer: _ShardWriter, executor: Executor, workers: int, advance: Callable[[int], None]
) -> None:
    """Write every shard on an executor, and pass on the workers' progress."""
    shard_ids = range(len(writer.layout.shard_names))
    progress_files = [writer.progress_folder / str(shard_id) for shard_id in shard_ids]
    writer.progress_folder.mkdir()
    for file in progress_files:
        file.touch()
    reported = 0
    with contextlib.closing(make_executor(executor, writer, workers, [writer.folder])) as run:
        pool = ThreadPoolExecutor(workers, "feedline-shard")
        try:
            pending = {pool.submit(run, shard_id) for shard_id in shard_ids}
            while pending:
                finished, pending = wait(pending, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                done = sum(file.stat().st_size for file in progress_files)
                advance(done - reported)
                reported = done
        except LayoutTooSmall:
            advance(-reported)
            raise
        finally:
            shutil.rmtree(writer.progress_folder)
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _stage_files(path: Path, list_replaced: Callable[[], Sequence[str]]) -> Iterator[Path]:
    """Yield a hidden folder, whose files move to beside `path` unless the block fails.

    `list_replaced` names the files there that must go, or raises. It is called before the block and after it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}."
    for abandoned in path.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{_STAGING_SUFFIX}"):
        _remove_stage(abandoned)
    list_replaced()
    stage = path.with_name(f"{prefix}{secrets.token_hex(4)}{_STAGING_SUFFIX}")
    stage.mkdir()
    try:
        with filelock.FileLock(stage / "lock"):
            (stage / "new").mkdir()
            yield stage / "new"
            _swap_files(stage, list_replaced())
    finally:
        _remove_stage(stage)


def _swap_files(stage: Path, replaced: Sequence[str]) -> None:
    """Move out all the old files before any new one arrives, so that shards of the two never lie together."""
    folder, new_names = stage.parent, sorted(os.listdir(stage / "new"))  # a data file comes before its index
    (stage / "old").mkdir()
    for name in sorted(replaced, reverse=True):
        if name == new_names[0] and len(new_names) == len(replaced) == 2:
            with contextlib.suppress(OSError):  # a lone shard can stay until the instant that it is replaced
                (stage / "old" / name).hardlink_to(folder / name)
                continue
        (folder / name).replace(stage / "old" / name)
    (stage / "arrived").mkdir()
    for name in new_names:
        (stage / "arrived" / name).touch()
        (stage / "new" / name).replace(folder / name)
    (stage / "new").rmdir()


def _remove_stage(stage: Path) -> None:
    """Undo a swap that did not finish, and remove the folder. One that a writer has locked is left alone."""
    with contextlib.suppress(filelock.Timeout):
        with filelock.FileLock(stage / "lock", timeout=0):
            if (stage / "new").exists():
                for marker in [*stage.glob("arrived/*")]:
                    if not (stage / "new" / marker.name).exists():
                        (stage.parent / marker.name).unlink(missing_ok=True)
                    marker.unlink()
                for old in sorted(stage.glob("old/*")):
                    shutil.move(old, stage.parent / old.name)
        shutil.rmtree(stage, ignore_errors=True)
