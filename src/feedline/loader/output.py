"""The interface through which the Loader converts batches to NumPy, torch or JAX."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np

from feedline.core import checks
from feedline.engine.collate import Collation
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch

Output: TypeAlias = Literal["numpy", "torch", "jax"]

# The keys under which a batch lists its samples, for steps that run on a device. No column has such a name.
ROWS, POSITIONS = "\0rows", "\0positions"


@dataclass(frozen=True)
class OutputOptions:
    """The Loader's arguments that say where batches go."""

    output: Output
    device: Any
    channels_last: bool
    resident: bool
    batch_size: int
    always_full: bool
    """Whether every batch has `batch_size` rows."""
    workers: int
    on_host: Collection[str]
    """Columns that the workers must finish themselves."""
    collation: Collation

    def __post_init__(self) -> None:
        checks.require_choice("output", self.output, get_args(Output))
        for name, value in (("channels_last", self.channels_last), ("resident", self.resident)):
            if checks.require_bool(name, value) and self.output != "torch":
                raise ValueError(f'{name}=True needs output="torch", but output is {self.output!r}')
        if self.device is not None and self.output == "numpy":
            raise ValueError(
                f'NumPy arrays cannot go to device={self.device!r}. Pass output="torch" or "jax"'
            )
        if self.resident and self.device is None:
            raise ValueError('resident=True keeps the images on a device. Name one, as in device="cuda"')


class OutputConverter:
    """Turns the workers' batches into what the consumer gets. This base class gives NumPy arrays as they are.

    Workers compute the columns `names` of `pipeline`. A subclass may change both, to take over some of the work.
    """

    needs_row_ids: ClassVar[bool] = False
    """Whether workers must add `ROWS` and `POSITIONS`."""

    def __init__(self, pipeline: Pipeline, names: Sequence[str]) -> None:
        self.pipeline, self.names = pipeline, names

    def start(self, world_size: int) -> None:
        """Prepare for an iterator, on the consumer's thread, before any of its batches is staged."""

    def stage(self, batch: Batch) -> Batch:
        """Do whatever can be done to a batch ahead of time, on a worker's thread."""
        return batch

    def deliver(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        """Convert one epoch's staged batches, on the consumer's thread."""
        return batches

    def explain(self) -> list[str]:
        return []


def map_arrays(function: Callable[[Any], Any], values: Any) -> Any:
    """Apply a function to every array of numbers in a batch's column. Text stays as it is."""
    if not isinstance(values, (dict, list)):
        return function(values)
    if isinstance(values, dict):
        return {name: function(field) for name, field in values.items()}
    first = values[0] if values else ""
    is_text = isinstance(first, str | bytes) or (isinstance(first, np.ndarray) and first.dtype.kind in "SUO")
    return values if is_text else [map_arrays(function, row) for row in values]


def list_arrays(batch: Batch) -> list[Any]:
    """Return every array or tensor of numbers in a batch."""
    arrays: list[Any] = []
    for values in batch.values():
        map_arrays(arrays.append, values)
    return arrays
