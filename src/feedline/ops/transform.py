"""The base class of transforms, and running one by itself over each group of samples with one shape."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from feedline.batch.column import Column, from_dense, group_by_spec, merge_columns
from feedline.batch.context import BatchContext, Draws
from feedline.core.errors import DataError
from feedline.core.files import running_user_code
from feedline.core.spec import Array, ObjectsSpec, Spec, is_text, unify_specs
from feedline.ops import value
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step


class Transform(Operation):
    """A step that works on a whole batch at once.

    A subclass lists its arguments as annotated fields and defines `apply`. It adds `draw` if it is random,
    and `spec` if it changes the dtype, shape or layout. The samples of a batch have one shape.
    """

    several_inputs: ClassVar[bool] = False
    """Set it to take several columns. The methods then get a tuple of specs and a tuple of batches."""
    _column_by_column: ClassVar[bool] = False
    """Whether it may be given several columns, and then does the same to each. A random one may not."""
    _keeps_geometry: ClassVar[bool] = False
    """Whether it moves no pixel, so that an image's targets stay as they are."""
    _gives_user_objects: ClassVar[bool] = False
    _runs_user_code: ClassVar[bool] = False
    _across_batch: ClassVar[bool] = False
    """Whether it mixes samples, and so is only for a Loader's `batch_ops`."""

    def spec(self, spec: Spec) -> Spec | tuple[Spec, ...]:
        """Return the spec of one output sample, or a tuple of specs for several outputs.

        Args:
            spec: Of one input sample. Raise `DataError` if this transform cannot take it.
        """
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Any:
        """Return the random parameters of a whole batch, which `apply` is then given.

        Args:
            draws: The only source of randomness. Each of its calls gives one number for every sample.

            spec: Of one input sample.
        """
        return None

    @abstractmethod
    def apply(self, batch: Array, drawn: Any, spec: Spec) -> Any:
        """Return the transformed batch, or a tuple of batches.

        Args:
            batch: The samples, stacked along a first axis.

            drawn: What `draw` returned, or None.
            spec: Of one sample of `batch`.
        """

    def _apply_to(self, context: BatchContext, batch: Array, drawn: Any, spec: Spec) -> Any:
        """Call `apply`. A transform that warns of samples by name overrides this."""
        return self.apply(batch, drawn, spec)

    def _take_params(self, drawn: Any, row: int) -> Any:
        """Return what `draw` gave one sample, as for a batch of one. Edits and rectangles have a column for each."""
        return drawn[:, row : row + 1].copy() if drawn.dtype.names else drawn[row : row + 1]

    @property
    def random(self) -> bool:
        return type(self).draw is not Transform.draw

    @property
    def _has_params(self) -> bool:
        """Whether `apply` needs what `draw` returns."""
        return self.random

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        if self._across_batch and not (keys.whole_batch or keys.given_batch):
            raise ValueError(
                f"{self!r} mixes the samples of a batch. Pass it as Loader(..., batch_ops=...), "
                "or call it on a tensor of images and one of labels"
            )
        return [BatchedStep(keys.allocate(self, value.get_op_name(self)), self)]


@dataclass(frozen=True)
class BatchedStep(Step):
    """A `Transform` at its place in a pipeline. Unless it is fused, it calls `draw` and `apply`."""

    op: Transform

    @property
    def random(self) -> bool:
        return self.op.random

    @property
    def built_in(self) -> bool:
        return value.is_built_in(type(self.op))

    @property
    def runs_python(self) -> bool:
        return not self.built_in or self.op._runs_user_code

    def gives_user_objects(self, given_user_objects: bool) -> bool:
        return self.op._gives_user_objects

    def explain(self) -> list[str]:
        return [f"batched: {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        try:
            if any(isinstance(spec, ObjectsSpec) for spec in inputs):
                raise DataError(
                    "it cannot take objects. Map geometry over 'image', and they follow. Else use a function"
                )
            groups = [(spec,) for spec in inputs] if self._runs_by_column(len(inputs)) else [inputs]
            return replace(self, inputs=inputs, outputs=sum(map(self.infer_outputs, groups), ()))
        except DataError as error:
            raise DataError(f"{self.id.title}: {error}") from None

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        try:
            by_column = self._runs_by_column(len(columns))
        except DataError as error:
            raise DataError(f"{self.id.title}: {error}") from None
        if by_column:
            return [output for column in columns for output in self.run([column], context)]
        context = context.with_paths(columns[0].paths)
        with context.error_context(self.id.title):
            groups = group_by_spec([column.load(context.buffers) for column in columns])
            pieces = []
            for rows, specs, batches in groups:
                if rows is None:
                    return self._run_group(tuple(specs), batches, context)
                pieces.append((rows, self._run_group(tuple(specs), batches, context.take(rows))))
            return [
                merge_columns([(rows, outputs[n]) for rows, outputs in pieces], context.buffers)
                for n in range(len(pieces[0][1]))
            ]

    def _runs_by_column(self, count: int) -> bool:
        """Whether the transform is applied to each of `count` columns in turn. Raises if it cannot take them."""
        if count == 1 or self.op.several_inputs:
            return False
        if not self.op._column_by_column:
            remedy = "" if self.built_in else ", or set several_inputs = True in its class"
            raise DataError(f"it takes one input, not {count}. Name one column in map{remedy}")
        if self.op.random:
            raise DataError(
                f"a random image step takes one column, not {count}. Mapped over each in turn it would draw "
                "afresh, and a mask would no longer fit its image. Tie the mask to the image with with_targets"
            )
        return True

    def infer_outputs(self, specs: Specs) -> Specs:
        """Return the output specs for these input specs, always as a tuple."""
        outputs = self.op.spec(self._pack(specs))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def _pack(self, values: Sequence[Any]) -> Any:
        """Return a value for each input column as the transform takes them: a tuple, or the only one."""
        return tuple(values) if self.op.several_inputs else values[0]

    def _run_group(self, specs: Specs, batches: list[Array], context: BatchContext) -> list[Column]:
        spec = self._pack(specs)
        try:
            outputs = self.infer_outputs(specs)
            drawn = self.op.draw(context.draws(self.id.key), spec) if self.op._has_params else None
            batch = self._pack(batches if self.built_in else [batch.copy() for batch in batches])
            with context.buffers.activate() if self.built_in else running_user_code():
                results = self.op._apply_to(context, batch, drawn, spec)
        except DataError as error:
            raise self._locate_error(error, specs, batches, context) from error.__cause__
        except Exception as error:
            error.add_note(f"In {self.id.title}, on the batch that begins with {context.name(0)}")
            raise
        results = results if isinstance(results, tuple) else (results,)
        if not self.built_in:
            self._check_results(results, outputs, len(context))
        columns = [from_dense(result, output) for result, output in zip(results, outputs, strict=True)]
        if self.op._gives_user_objects:
            return [replace(column, user_objects=True, owned=True, is_pil_output=True) for column in columns]
        if self.built_in and self.op._column_by_column and is_new_array(results[0], batches[0]):
            return [replace(columns[0], owned=True)]
        return columns

    def _locate_error(
        self, error: DataError, specs: Specs, batches: list[Array], context: BatchContext
    ) -> DataError:
        """Return the error with its sample's name. If the step names no row, each is tried alone to find it."""
        if len(context) == 1:
            return context.error(0, error, self.id.title)
        if error.row is not None and 0 <= error.row < len(context):
            return context.error(error.row, error, self.id.title)
        for row in range(len(context)):
            try:
                self._run_group(
                    specs, [batch[row : row + 1] for batch in batches], context.part(row, row + 1)
                )
            except DataError as alone:
                return alone
        return DataError(
            f"{self.id.title}: the batch that begins with {context.name(0)} fails, though none of its "
            f"samples does alone: {error}"
        )

    def _check_results(self, results: tuple[Any, ...], outputs: Specs, count: int) -> None:
        """Hold a user's transform to its `spec`, which later steps and kernels trust."""
        lengths = [len(result) if isinstance(result, list | np.ndarray) else None for result in results]
        if lengths != [count] * len(outputs):
            raise DataError(f"{self.id.title}: apply must return {len(outputs)} batch(es) of {count} rows")
        for result, promised in zip(results, outputs, strict=True):
            for sample in result if isinstance(result, list) else result[:1]:
                dtype = promised.dtype if is_text(promised) else np.asarray(sample).dtype
                actual = Spec(dtype, np.shape(sample))
                if unify_specs(actual, expected := replace(promised, layout=None)) != expected:
                    raise DataError(
                        f"{self.id.title}: apply gave {actual}, but its spec method promises {promised}. "
                        "Define spec to say what it gives"
                    )


def is_new_array(result: Any, batch: Array) -> bool:
    """Whether a step's result is an array that shares no memory with its input."""
    return (
        isinstance(result, np.ndarray) and result.flags.writeable and not np.may_share_memory(result, batch)
    )
