"""Writing any dataset as MindRecord shards, which replace the old ones all at once."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import filelock
import numpy as np

from feedline.batch.context import fresh_seed
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import DataError, format_list, is_url
from feedline.core.machine import share_of_cpus
from feedline.core.threads import chunks, ordered_map
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source, loaded
from feedline.io.mindrecord import Encoded, Outgrown, encode, fields_to_index, sized, write_shard
from feedline.io.mindrecord_header import PREFIX, Blueprint, Schema, TargetNote, shard_names
from feedline.loader.executors import Executor, runner
from feedline.sources.paths import PathLike
from feedline.sources.shards.mindrecord import to_store
from feedline.sources.shards.mindrecord_search import Part
from feedline.sources.shards.shard import LocalShard

_SUFFIX = ".writing"

_ROWS_MEASURED = 8
_CHUNK_BYTES, _CHUNK_ROWS = 2**22, 256
_SECONDS_BETWEEN_REPORTS = 0.1


MAX_SHARDS = 1000

_REFUSED_BY_MINDSPORE = re.compile(r"""[\\:*?"<>|`&';]|^ | $""")
_SUFFIXES_OF_OTHER_FORMATS = re.compile(
    r"\.(parquet|parq|pq|arrow|feather|tar|tgz|gz|bz2|xz|zst|zip|tfrecords?|array_record|beton|lance|l?mdb|mds"
    r"|npy|npz|h5|hdf5|zarr|pt|pth|pkl|pickle|safetensors|csv|tsv|jsonl?|jpe?g|png|webp|tiff?)$",
    re.IGNORECASE,
)


@contextlib.contextmanager
def staged(path: Path, replaced: Callable[[], Sequence[str]]) -> Iterator[Path]:
    """A hidden folder, whose files move to beside `path` unless the block fails.

    `replaced` names the files there that must go, or raises. It is asked before the block and after it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}."
    for abandoned in path.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{_SUFFIX}"):
        _clear_away(abandoned)
    replaced()
    stage = path.with_name(f"{prefix}{secrets.token_hex(4)}{_SUFFIX}")
    stage.mkdir()
    try:
        with filelock.FileLock(stage / "lock"):
            (stage / "new").mkdir()
            yield stage / "new"
            _swap(stage, replaced())
    finally:
        _clear_away(stage)


def _swap(stage: Path, replaced: Sequence[str]) -> None:
    """All the old files leave before any new one arrives, so that shards of the two never lie together."""
    home, new = stage.parent, sorted(os.listdir(stage / "new"))  # a data file comes before its index
    (stage / "old").mkdir()
    for name in sorted(replaced, reverse=True):
        if name == new[0] and len(new) == len(replaced) == 2:
            with contextlib.suppress(OSError):  # a lone shard can stay until the instant that it is replaced
                (stage / "old" / name).hardlink_to(home / name)
                continue
        (home / name).replace(stage / "old" / name)
    (stage / "arrived").mkdir()
    for name in new:
        (stage / "arrived" / name).touch()
        (stage / "new" / name).replace(home / name)
    (stage / "new").rmdir()


def _clear_away(stage: Path) -> None:
    """Undo a swap that did not finish, and remove the folder. One that a writer has locked is left alone."""
    with contextlib.suppress(filelock.Timeout):
        with filelock.FileLock(stage / "lock", timeout=0):
            if (stage / "new").exists():
                for note in [*stage.glob("arrived/*")]:
                    if not (stage / "new" / note.name).exists():
                        (stage.parent / note.name).unlink(missing_ok=True)
                    note.unlink()
                for old in sorted(stage.glob("old/*")):
                    shutil.move(old, stage.parent / old.name)
        shutil.rmtree(stage, ignore_errors=True)


def write_shards(
    source: Source, blueprint: Blueprint, folder: Path, executor: Executor, advance: Callable[[int], None]
) -> None:
    """Shard after shard holds consecutive rows. `advance` is told how many more are done."""
    seed, sizes = fresh_seed(), [(0, 0)]
    if first_rows := range(min(len(source), _ROWS_MEASURED)):
        first = _encoder(source, blueprint, seed)(first_rows)
        sizes = [(len(raw), len(blob)) for raw, blob in zip(first.raws, first.blobs, strict=True)]
    mean, largest = sum(map(sum, sizes)) // len(sizes) + 2 * PREFIX, max(map(max, sizes))
    cpus, shards = share_of_cpus(), len(blueprint.shard_names)
    workers = shards if executor == "ray" else min(shards, cpus)
    threads = 1 if executor == "ray" else cpus // workers  # so that even one shard uses every core
    while True:
        rows_at_once = min(_CHUNK_BYTES // max(mean, largest) + 1, _CHUNK_ROWS)
        writer = _ShardWriter(source, sized(blueprint, mean, largest), folder, seed, rows_at_once, threads)
        try:
            return _run(writer, executor, workers, advance)
        except Outgrown as error:  # rare, as pages leave ample room. All the shards must agree on their size
            mean, largest = 8 * mean, max(largest, 2 * error.args[0])


@dataclass(frozen=True)
class _ShardWriter:
    source: Source
    blueprint: Blueprint
    folder: Path
    seed: int
    rows_at_once: int
    threads: int

    @property
    def gauges(self) -> Path:
        """A file for each shard, whose length is the rows done. Removing them stops workers, wherever they are."""
        return self.folder.with_name("progress")

    def __call__(self, shard: int) -> None:
        if not (gauge := self.gauges / str(shard)).exists():
            raise FileNotFoundError(
                f"A worker cannot see {self.folder}. Write to a folder that all nodes share"
            )
        rows, shards = len(self.source), len(self.blueprint.shard_names)
        its_rows = range(-(-rows * shard // shards), -(-rows * (shard + 1) // shards))
        parts = chunks(its_rows, self.rows_at_once)

        def reported(encoded: Iterator[Encoded]) -> Iterator[Encoded]:
            for part, each in zip(parts, encoded, strict=True):
                yield each
                os.truncate(gauge, part.stop - its_rows.start)

        with ordered_map(_encoder(self.source, self.blueprint, self.seed), parts, self.threads) as encoded:
            write_shard(self.folder, self.blueprint, shard, reported(encoded))


def _encoder(source: Source, blueprint: Blueprint, seed: int) -> Callable[[range], Encoded]:
    plan = Plan(source, list(source.columns), Options(exact=True))  # later steps read what is stored

    def encoded(rows: range) -> Encoded:
        indices = np.arange(rows.start, rows.stop)
        context = plan.make_context(indices, indices, seed)
        with context.error_context():
            return encode(loaded(plan.read, context), blueprint.schema, blueprint.index_fields)

    return encoded


def _run(writer: _ShardWriter, executor: Executor, workers: int, advance: Callable[[int], None]) -> None:
    gauges = [writer.gauges / str(shard) for shard in range(len(writer.blueprint.shard_names))]
    writer.gauges.mkdir()
    for gauge in gauges:
        gauge.touch()
    reported = 0
    with closing(runner(executor, writer, workers, [writer.folder])) as run:
        pool = ThreadPoolExecutor(workers, "feedline-shard")
        try:
            waiting = {pool.submit(run, shard) for shard in range(len(gauges))}
            while waiting:
                finished, waiting = wait(waiting, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                done = sum(gauge.stat().st_size for gauge in gauges)
                advance(done - reported)
                reported = done
        except Outgrown:
            advance(-reported)
            raise
        finally:
            shutil.rmtree(writer.gauges)
            pool.shutdown(cancel_futures=True)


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
        dataset: What to write. It is streamed, so it may be larger than memory.
        path: The file. Several shards add their numbers to its name.
        shards: From 1 to 1,000. They are written in parallel.
        index_fields: Columns of single numbers or text, which MindSpore can select rows by. By default
            those of integers and text.
        overwrite: Replace a dataset at `path`, once the new one is complete.
        executor: Where shards are written: "threads", "processes" or "ray".
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"dataset must be a feedline Dataset, not {type(dataset).__name__}. See fl.from_sequence"
        )
    indexed = (
        None if index_fields is None else checks.names("index_fields", index_fields) if index_fields else ()
    )
    target = destination(path)
    dataset._check_can_deliver(dataset.columns)
    pipeline, notes = to_store(dataset._pipeline, dataset._followers, {})
    output = Export(
        target.name,
        pipeline,
        dataset.classes,
        index_fields=indexed,
        targets=notes,
        category_ids=dataset.category_ids,
    )
    return write(target, [output], shards, overwrite, executor)


@dataclass(frozen=True)
class Export:
    """One dataset to write."""

    name: str
    source: Source
    classes: Sequence[str] | None
    description: str = "feedline"
    index_fields: Sequence[str] | None = None
    targets: Sequence[TargetNote] = ()
    category_ids: Sequence[int] | None = None

    def blueprint(self, shards: int) -> Blueprint:
        refuse_dicts(self.source.columns)
        schema, names = Schema.of_columns(self.source.columns), shard_names(self.name, shards)
        indexed = fields_to_index(schema, self.index_fields)
        return Blueprint(
            schema,
            self.description,
            self.classes,
            indexed,
            names,
            len(self.source),
            self.targets,
            self.category_ids,
        )


def destination(path: PathLike) -> Path:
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
    if found := _REFUSED_BY_MINDSPORE.search(target.name):
        raise ValueError(f"MindSpore cannot open a file named {target.name!r}. Leave out the {found[0]!r}")
    if found := _SUFFIXES_OF_OTHER_FORMATS.search(target.name):
        stem = _SUFFIXES_OF_OTHER_FORMATS.sub("", target.stem)  # as of .tar.gz
        raise ValueError(
            f"feedline writes only MindRecord, but {target.name!r} is the name of a {found[0]} file. "
            f"Name it {stem}.mindrecord, or write that format with its own library"
        )
    return target


def write(
    target: Path,
    outputs: Sequence[Export],
    shards: int,
    overwrite: bool,
    executor: Executor,
    advance: Callable[[int], None] = lambda rows: None,
) -> list[Path]:
    """All of the outputs, into the folder of `target`, or none of them."""
    if (shards := checks.whole_number("shards", shards, least=1)) > MAX_SHARDS:
        raise ValueError(f"shards must be at most {MAX_SHARDS}, as in MindSpore, not {shards}")
    checks.flag("overwrite", overwrite)
    checks.one_of("executor", executor, get_args(Executor))
    blueprints = [output.blueprint(shards) for output in outputs]

    def replaced() -> list[str]:
        names = [name for output in outputs for name in _in_the_way(target.parent, output.name, shards)]
        if names and not overwrite:
            raise FileExistsError(
                f"{target.parent} already holds {format_list(names, 4)}. Choose another name, or replace them with "
                "overwrite=True (--overwrite)"
            )
        return names

    with staged(target, replaced) as folder:
        for output, blueprint in zip(outputs, blueprints, strict=True):
            write_shards(output.source, blueprint, folder, executor, advance)
    return [target.with_name(name) for blueprint in blueprints for name in blueprint.shard_names]


def _in_the_way(folder: Path, name: str, shards: int) -> list[str]:
    """Files with the new names, and the shards of a dataset that was written to this path before."""
    names = {*shard_names(name, shards)}
    for first in (name, f"{name}0", f"{name}00", f"{name}000"):
        with contextlib.suppress(DataError, OSError):
            listed = Part.of(LocalShard(folder / first)).header.shard_names
            if (first == name and len(listed) == 1) or [*listed] == shard_names(name, len(listed)):
                names.update([first] if first == name else listed)
    paths = [folder / f"{each}{suffix}" for each in sorted(names) for suffix in ("", ".db")]
    if folders := [path for path in paths if path.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder, but a shard needs that name. Choose another")
    return [path.name for path in paths if os.path.lexists(path)]
