"""What the Loader asks of an output format."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np

from feedline.core import checks
from feedline.engine.collate import Collation
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch

Output: TypeAlias = Literal["numpy", "torch", "jax"]

# Under these keys, which no column has, a batch says which samples it holds.
ROWS, POSITIONS = "\0rows", "\0positions"


@dataclass(frozen=True)
class Destination:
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
        checks.one_of("output", self.output, get_args(Output))
        for name, given in (("channels_last", self.channels_last), ("resident", self.resident)):
            if checks.flag(name, given) and self.output != "torch":
                raise ValueError(f'{name}=True needs output="torch", but output is {self.output!r}')
        if self.device is not None and self.output == "numpy":
            raise ValueError(
                f'NumPy arrays cannot go to device={self.device!r}. Pass output="torch" or "jax"'
            )
        if self.resident and self.device is None:
            raise ValueError('resident=True keeps the images on a device. Name one, as in device="cuda"')


def each_array(function: Callable[[Any], Any], values: Any) -> Any:
    """Apply a function to every array of numbers in a batch's column. Text stays as it is."""
    if isinstance(values, dict):
        return {name: function(field) for name, field in values.items()}
    if not isinstance(values, list):
        return function(values)
    first = values[0] if values else ""
    is_text = isinstance(first, str | bytes) or (isinstance(first, np.ndarray) and first.dtype.kind in "SUO")
    return values if is_text else [each_array(function, row) for row in values]


class OutputConverter:
    """Gives NumPy arrays as they are. Workers compute the columns `names` of `pipeline`."""

    needs_marks: ClassVar[bool] = False
    """Whether workers must add `ROWS` and `POSITIONS`."""

    def __init__(self, pipeline: Pipeline, names: Sequence[str]) -> None:
        self.pipeline, self.names = pipeline, names

    def begin(self, world_size: int) -> None:
        """Called on the consumer's thread before any batch of an iterator is staged."""

    def staged(self, batch: Batch) -> Batch:
        """Whatever can be done ahead of time, on a worker's thread."""
        return batch

    def delivered(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        """Staged batches as the consumer gets them."""
        return batches

    def explain(self) -> list[str]:
        return []
