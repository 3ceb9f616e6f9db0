"""Finding what steps give, by running them on one row where their specs cannot say."""

import functools
from collections.abc import Sequence

import numpy as np

from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, SampleError
from feedline.plan.program import Program
from feedline.plan.source import Options, Source
from feedline.steps.step import Step, infer_chain

_ROWS_TRIED = 16


def inferred_over(source: Source, steps: Sequence[Step], names: Sequence[str]) -> list[Step]:
    """The steps with their specs. A bad first row is not yet an error: a Loader may be told to skip it."""
    specs, failures = tuple(source.columns[name] for name in names), []
    for row in range(max(min(len(source), _ROWS_TRIED), 1)):
        try:
            return infer_chain(steps, specs, functools.cache(functools.partial(_example, source, names, row)))
        except SampleError as error:
            failures.append(error)
    raise failures[0]


def _example(source: Source, names: Sequence[str], row: int) -> tuple[list[Column], Samples]:
    if not len(source):
        raise DataError("A function cannot be mapped over a dataset with no rows")
    program = Program(source, names, Options(fuse=False))
    samples = program.samples(np.array([row]), np.array([row]), seed=0)
    with samples.blaming():
        read = [
            each if each.foreign else each.loaded(samples.buffers) for each in program.read(samples).values()
        ]
    return [Column(each.values, each.layout, foreign=each.foreign) for each in read], samples
