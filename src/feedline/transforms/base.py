"""The base of all transforms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.draws import Draws
from feedline.batch.foreign import as_sample, is_pil, is_tensor, layout_of
from feedline.batch.samples import Samples
from feedline.core.checks import whole_number
from feedline.core.errors import DataError
from feedline.core.keys import fresh_seed
from feedline.core.spec import Array, Spec
from feedline.transforms import names
from feedline.transforms.stage import Binder, Step, run_chain
from feedline.transforms.value import Value
from feedline.transforms.vectorised import VectorisedStep


class Operation(Value, ABC):
    """What can be mapped, called and saved. Containers and users' functions share this with `Transform`."""

    @property
    @abstractmethod
    def random(self) -> bool:
        """Whether the same input can give different outputs."""

    @abstractmethod
    def _bind(self, binder: Binder) -> Sequence[Step]:
        """The steps that run this at one place in a pipeline."""

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        """Transform one sample. Draws are fresh unless `seed` fixes them."""
        if not inputs:
            raise DataError(f"{self!r} was called with no input. Pass it an array or an image")
        samples = Samples.alone(fresh_seed() if seed is None else whole_number("seed", seed))
        given = [value if is_pil(value) or is_tensor(value) else as_sample(value) for value in inputs]
        columns = [Column([value], layout_of(value), foreign=True) for value in given]
        outputs = run_chain(self._bind(Binder()), columns, samples)
        results = tuple(_only_sample(column, samples) for column in outputs)
        return results if len(results) > 1 else results[0]

    def to_json(self) -> str:
        """The text from which `T.from_json` makes an equal transform."""
        from feedline.transforms.serial import to_json  # which imports every transform

        return to_json(self)


class Transform(Operation):
    """A step that works on a whole batch at once.

    A subclass lists its arguments as annotated fields and defines `apply`. It adds `draw` if it is random,
    and `spec` if it changes the dtype, shape or layout. The samples of a batch have one shape.
    """

    _several_inputs: ClassVar[bool] = False
    """The methods get a tuple of specs and a tuple of batches."""
    _column_by_column: ClassVar[bool] = False
    """Given several columns, a step that is not random does the same to each."""
    _gives_foreign: ClassVar[bool] = False
    _runs_user_code: ClassVar[bool] = False
    _across_batch: ClassVar[bool] = False
    """It mixes samples, so it is only for a Loader's `batch_ops`."""

    def spec(self, spec: Spec) -> Spec | tuple[Spec, ...]:
        """What one sample becomes. Raise `DataError` for input that this step cannot take."""
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Any:
        """Random parameters for every sample of a batch, taken from `draws` alone."""
        return None

    @abstractmethod
    def apply(self, batch: Array, drawn: Any, spec: Spec) -> Any:
        """The transformed batch, or a tuple of them. `spec` describes one sample of `batch`."""

    def _apply_to(self, samples: Samples, batch: Array, drawn: Any, spec: Spec) -> Any:
        """For a step that warns of samples by name."""
        return self.apply(batch, drawn, spec)

    @property
    def random(self) -> bool:
        return type(self).draw is not Transform.draw

    def _bind(self, binder: Binder) -> Sequence[Step]:
        if self._across_batch and not binder.whole_batch:
            raise ValueError(f"{self!r} mixes the samples of a batch. Pass it as Loader(..., batch_ops=...)")
        return [VectorisedStep(binder.place(self, names.name_of(self)), self)]


def _only_sample(column: Column, samples: Samples) -> Any:
    """The result of a direct call, in memory that the input does not share."""
    values: Any = column.values
    if column.asked_for:
        return values[0]
    with samples.blaming():
        values = column.loaded(samples.buffers).values
    return values[0] if isinstance(values[0], str | bytes) else np.array(values[0], order="C")
