"""Streaming a source into MindRecord shards, each of which is one job for an executor."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feedline.core.keys import fresh_seed
from feedline.core.machine import share_of_cpus
from feedline.core.parallel import chunks, ordered_map
from feedline.formats.mindrecord.header import PREFIX, Blueprint
from feedline.formats.mindrecord.writing import Encoded, Outgrown, encode, sized, write_shard
from feedline.loader.executors import Executor, runner
from feedline.plan.program import Program
from feedline.plan.source import Options, Source, loaded

_ROWS_MEASURED = 8
_CHUNK_BYTES, _CHUNK_ROWS = 2**22, 256
_SECONDS_BETWEEN_REPORTS = 0.1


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
    program = Program(source, list(source.columns), Options(exact=True))  # later steps read what is stored

    def encoded(rows: range) -> Encoded:
        indices = np.arange(rows.start, rows.stop)
        samples = program.samples(indices, indices, seed)
        with samples.blaming():
            return encode(loaded(program.read, samples), blueprint.schema, blueprint.index_fields)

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
