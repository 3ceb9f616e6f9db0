"""What writing MindRecord, tar and Parquet shards share: the rows to write, and the workers that write them."""

import contextlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, get_args

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core import checks
from feedline.core.errors import format_list, is_url
from feedline.core.machine import count_usable_cpus
from feedline.core.threads import ordered_map, split_range
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source
from feedline.engine.wrappers import Selected
from feedline.loader.executors import Executor, make_executor
from feedline.loader.order import make_permutation
from feedline.sources.paths import PathLike
from feedline.tools.scan import read_rows

Chunk = TypeVar("Chunk")
Written = TypeVar("Written")

ROWS_MEASURED = 8
_MAX_CHUNK_BYTES, _MAX_CHUNK_ROWS = 2**22, 256
_SECONDS_BETWEEN_REPORTS = 0.1


@dataclass(frozen=True)
class WriteOptions:
    """The arguments that every writer takes."""

    shards: int | None
    overwrite: bool
    executor: Executor
    shuffle: bool
    seed: int

    def __post_init__(self) -> None:
        if self.shards is not None:
            checks.require_int("shards", self.shards, least=1)
        checks.require_bool("overwrite", self.overwrite)
        checks.require_choice("executor", self.executor, get_args(Executor))
        checks.require_bool("shuffle", self.shuffle)
        checks.require_int("seed", self.seed)

    def order_rows(self, source: Source) -> Source:
        return (
            Selected(source, make_permutation(len(source), "export", self.seed)) if self.shuffle else source
        )

    def check_may_replace(self, folder: Path, names: Sequence[str]) -> None:
        if names and not self.overwrite:
            raise FileExistsError(
                f"{folder} already holds {format_list(names, 4)}. Choose another name, or replace them with "
                "overwrite=True (--overwrite)"
            )


def check_dataset(dataset: object) -> None:
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"dataset must be a feedline Dataset, not {type(dataset).__name__}. See fl.from_sequence"
        )
    dataset._check_can_deliver(dataset.columns)


def check_local_path(argument: str, path: PathLike) -> Path:
    """Return a path to write to as an absolute one."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be a str or a Path, not {path!r}")
    if is_url(os.fspath(path)):
        raise ValueError("Shards are written to a local or mounted folder, not a URL. Upload them afterwards")
    return Path(path).expanduser().absolute()


def count_chunk_rows(row_bytes: int) -> int:
    """Return how many rows of this size to encode at once."""
    return min(_MAX_CHUNK_BYTES // max(row_bytes, 1) + 1, _MAX_CHUNK_ROWS)


class ShardFormat(ABC, Generic[Chunk, Written]):
    """How rows become files. It is pickled for workers."""

    @abstractmethod
    def encode(self, columns: dict[str, Column], context: BatchContext) -> Chunk:
        """Encode some consecutive rows. Threads call this at once."""

    @abstractmethod
    def write(self, folder: Path, shard_id: int, chunks: Iterator[Chunk]) -> Written:
        """Write one shard."""

    def make_encoder(self, source: Source, seed: int) -> Callable[[range], Chunk]:
        plan = Plan(source, list(source.columns), Options(exact=True))  # later steps read what is stored

        def encode_rows(rows: range) -> Chunk:
            block = read_rows(plan, rows, seed)
            with block.context.error_context():
                return self.encode(block.columns, block.context)

        return encode_rows


@dataclass(frozen=True)
class ShardWriter(Generic[Chunk, Written]):
    """Writes consecutive rows to one shard after another. Workers call it with a shard's number."""

    source: Source
    format: ShardFormat[Chunk, Written]
    folder: Path
    shards: int
    seed: int
    chunk_rows: int
    executor: Executor

    def run(self, advance: Callable[[int], None]) -> list[Written]:
        """Write every shard, and call `advance` with each number of rows done. A failure takes those back."""
        progress_files = [self._progress_folder / str(shard_id) for shard_id in range(self.shards)]
        self._progress_folder.mkdir()
        for file in progress_files:
            file.touch()
        reported, workers = (
            0,
            self.shards if self.executor == "ray" else min(self.shards, count_usable_cpus()),
        )
        with contextlib.closing(make_executor(self.executor, self, workers, [self.folder])) as run:
            pool = ThreadPoolExecutor(workers, "feedline-shard")
            try:
                pending = {*(futures := [pool.submit(run, shard_id) for shard_id in range(self.shards)])}
                while pending:
                    finished, pending = wait(pending, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    done = sum(file.stat().st_size for file in progress_files)
                    advance(done - reported)
                    reported = done
                return [future.result() for future in futures]
            except Exception:
                advance(-reported)
                raise
            finally:
                shutil.rmtree(self._progress_folder)
                pool.shutdown(cancel_futures=True)

    def __call__(self, shard_id: int) -> Written:
        if not (progress_file := self._progress_folder / str(shard_id)).exists():
            raise FileNotFoundError(
                f"A worker cannot see {self.folder}. Write to a folder that all nodes share"
            )
        total = len(self.source)
        rows = range(-(-total * shard_id // self.shards), -(-total * (shard_id + 1) // self.shards))
        parts = split_range(rows, self.chunk_rows)

        def report_progress(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
            for part, chunk in zip(parts, chunks, strict=True):
                yield chunk
                os.truncate(progress_file, part.stop - rows.start)

        # Even one shard uses every core.
        threads = 1 if self.executor == "ray" else max(count_usable_cpus() // self.shards, 1)
        with ordered_map(self.format.make_encoder(self.source, self.seed), parts, threads) as chunks:
            return self.format.write(self.folder, shard_id, report_progress(chunks))

    @property
    def _progress_folder(self) -> Path:
        """It has a file for each shard, whose length is the rows done. Removing it stops workers everywhere."""
        return self.folder.with_name("progress")
