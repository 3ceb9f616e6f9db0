"""What the contract test runs, and how. Each `cases_*.py` beside this file has a list named `CASES`."""

import functools
import pickle
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from support import joined

import feedline as fl
from feedline import transforms as T

ALL_ROWS = 1000  # a batch size above any case's length

# These need a dataset with objects, so they have a contract of their own, in engine/test_partners.py.
ON_OBJECTS = [
    T.Blend(),
    T.Blend(1, 0.5),
    T.BoxesFromMasks(),
    T.ClampBoundingBoxes(),
    T.ClampKeyPoints(),
    T.ConvertBoundingBoxFormat("CXCYWH", normalize=True),
    T.CopyPaste(0.8),
    T.InstanceMap(4),
    T.Mosaic(77),
    T.Mosaic(64, (0.1, 1.9), 0.3, (1, 2, 3), 0.6),
    T.RandomBoxSafeCrop(0.3),
    T.RandomIoUCrop(),
    T.SanitizeBoundingBoxes(35, min_visibility=0.5, max_aspect=3),
    T.SanitizeKeyPoints(),
    T.SetClampingMode("hard"),
]


@dataclass(frozen=True)
class Case:
    """A transform, and inputs to run it on."""

    op: Any
    inputs: Any
    """Several rows of one column (an array, or a list), or a tuple of such columns."""
    layout: str = "HWC"
    across_batch: bool = False
    """It is one of a Loader's `batch_ops`, and the inputs are (images, labels)."""
    has_one_outcome: bool = False
    """It counts as random, but these arguments leave it no choice."""


@functools.cache  # running the files again would register their functions again
def all_cases():
    paths = sorted(Path(__file__).parent.glob("cases_*.py"))
    return [case for path in paths for case in runpy.run_path(str(path))["CASES"]]


def columns_of(case):
    inputs = case.inputs if isinstance(case.inputs, tuple) else (case.inputs,)
    return dict(zip(("image", "label"), inputs, strict=False))


def call_directly(case, row, seed=0):
    """Call the transform on one row of the inputs, and return a tuple of its outputs."""
    results = case.op(*(column[row] for column in columns_of(case).values()), seed=seed)
    return results if isinstance(results, tuple) else (results,)


def make_dataset(case):
    """Return the inputs as a Dataset, with the transform mapped over it unless that is for `batch_ops`."""
    source = fl.from_arrays(columns_of(case), layout=case.layout)
    if case.across_batch:
        return source
    outputs = [f"output {number}" for number in range(len(call_directly(case, 0)))]
    return source.map(case.op, list(source.columns), outputs).keep(outputs)


def to_plain(value):
    return value if isinstance(value, str | bytes) else np.asarray(value)


def rows_of(case, batch_size=ALL_ROWS, seed=0, rows=slice(None), **options):
    """Run the case through a Loader, and return a list of samples for each output.

    Samples that vary in shape cross the Loader as pickles.
    """
    dataset = make_dataset(case).select(rows)
    varying = [name for name, spec in dataset.columns.items() if None in spec.shape]
    for name in varying:
        dataset = dataset.map(lambda value: pickle.dumps(to_plain(value)), name)
    mixing = case.op if case.across_batch else None
    batch = joined(fl.Loader(dataset, batch_size, seed=seed, workers=0, batch_ops=mixing, **options))
    return {name: list(map(pickle.loads if name in varying else to_plain, batch[name])) for name in batch}
