"""A Loader's `batch_ops`: MixUp, CutMix and users' functions, which workers run on each collated batch."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import as_array, infer_layout
from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import Array, Spec, image_axes
from feedline.engine.collate import VALID_PIXELS, stack_rows, to_owned
from feedline.engine.columns import infer_steps
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Batch
from feedline.engine.source import Source
from feedline.loader.output import list_arrays, map_arrays
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.containers import Mappable, SizeKeepingStep, as_operations, bind_all
from feedline.ops.python import PythonStep, find_adapter, find_injected_parameters
from feedline.ops.step import KeyAllocator, Operation, Step, no_example, run_chain
from feedline.ops.transform import BatchedStep

MIXED_COLUMNS = ("image", "label")
"""The columns that a transform in `batch_ops` takes and gives."""


@dataclass(frozen=True)
class BatchOps:
    """Runs the steps on a batch. A transform takes `MIXED_COLUMNS`, and a function takes the whole batch as a dict."""

    operations: Sequence[Operation] = ()
    steps: Sequence[Step] = ()
    has_function: bool = False
    has_transform: bool = False
    image_spec: Spec | None = None
    targets: Sequence[str] = ()
    """The columns that a function must take if it takes the image."""
    required: Sequence[str] = ()
    """The columns that `as_tuple` names, which a function may add."""
    permuted: Sequence[str] = ()
    """The CHW columns that workers hold as HWC, for `channels_last`. Functions must still see them as CHW."""
    in_place: bool = False
    """Whether transforms may overwrite the images, which saves the largest copy of a recipe."""

    @classmethod
    def from_argument(cls, batch_ops: Mappable | None, dataset: Dataset) -> "BatchOps":
        """Check the Loader's argument against its dataset. Call `prepare` on the result before running it."""
        if batch_ops is None or batch_ops in ([], ()):
            return cls()
        operations = as_operations(batch_ops, "batch_ops")
        steps = bind_all(operations, KeyAllocator(",".join(MIXED_COLUMNS), whole_batch=True))
        nested = [inner for step in steps for inner in step.iter_steps()]
        has_function = any(isinstance(step, PythonStep) for step in nested)
        has_transform = any(not isinstance(step, PythonStep | Branching) for step in nested)
        if has_function:
            _check_steps(nested)
        if has_transform and not set(MIXED_COLUMNS) <= set(dataset.columns):
            raise ValueError(
                f"batch_ops need the columns {format_list(MIXED_COLUMNS)}, not {format_list(dataset.columns)}"
            )
        if has_transform and dataset._image_targets:
            raise ValueError(
                f"The targets {format_list(dataset._image_targets)} cannot follow batch_ops. Drop them with keep"
            )
        targets = [*dataset._image_targets, *([] if VALID_PIXELS in dataset.columns else [VALID_PIXELS])]
        return cls(operations, steps, has_function, has_transform, dataset.columns.get("image"), targets)

    def prepare(self, dataset: Dataset, computed: Source, required: Sequence[str]) -> "BatchOps":
        """Fit the steps to `computed`, the dataset's columns as workers compute them for the output format."""
        if self.has_function:
            specs = dataset.columns
            permuted = [name for name, spec in specs.items() if computed.columns[name].layout != spec.layout]
            return replace(self, required=required, permuted=permuted)
        if not self.steps:
            return self
        # With no function among them the steps' specs can be inferred, so a mistake is raised now.
        steps = infer_steps(computed, self.steps, MIXED_COLUMNS)
        return replace(self, steps=steps, in_place=not any(step.runs_python for step in steps))

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        owned = list_arrays(batch)
        batch = self._move_channels(batch, -1, -3)
        batch = self._run(self.steps, batch, context, self.targets)
        batch = self._move_channels(batch, -3, -1)
        for name in self.required:
            if name not in batch:
                raise ValueError(
                    f"as_tuple: there is no column {name!r}, and batch_ops added none. {suggest_name(name, batch)}"
                )
        return _copy_new_arrays(batch, owned, context.buffers)

    def explain(self) -> list[str]:
        return [f"across the batch: {line}" for step in self.steps for line in step.explain()]

    def _move_channels(self, batch: Batch, old: int, new: int) -> Batch:
        return batch | {
            name: map_arrays(lambda images: np.moveaxis(images, old, new), batch[name])
            for name in self.permuted
        }

    def _run(
        self, steps: Sequence[Step], batch: Batch, context: BatchContext, targets: Sequence[str]
    ) -> Batch:
        for step in steps:
            if isinstance(step, RoutedStep):
                for (branch,) in step.op._route(_first_sample(context).draws(step.id.key), context.epoch):
                    batch = self._run(step.branches[int(branch)], batch, context, targets)
            elif isinstance(step, SizeKeepingStep):
                sizes = self._list_sizes(batch)
                batch = self._run(step.branches[0], batch, context, targets=())
                if self._list_sizes(batch) != sizes:
                    raise _make_error(step, "it must keep the images' size, as it is in keeps_geometry")
            elif isinstance(step, PythonStep):
                with context.timer(step.heading, holds_gil=True):
                    batch = _call_function(step, batch, context, targets)
            elif len(context):
                batch = batch | self._transform(step, batch, context)
            else:
                batch = batch | self._transform_no_rows(step, batch)
        return batch

    def _transform(self, step: Step, batch: Batch, context: BatchContext) -> Batch:
        images, labels = (batch[name] for name in MIXED_COLUMNS)
        layouts = [spec.layout for spec in step.inputs] or [self._guess_spec(images[0]).layout, None]
        inputs = Column(images, layouts[0], owned=self.in_place), Column(labels, layouts[1])
        outputs = [column.load(context.buffers) for column in run_chain([step], inputs, context)]
        if step.outputs:  # a user's transform may give lists
            columns = zip(MIXED_COLUMNS, outputs, step.outputs, strict=True)
            outputs = [stack_rows(name, column, spec, context) for name, column, spec in columns]
        return {name: column.values for name, column in zip(MIXED_COLUMNS, outputs, strict=True)}

    def _transform_no_rows(self, step: Step, batch: Batch) -> Batch:
        """Return an empty array for each column whose dtype or shape the step would change."""
        if not step.outputs:
            assert self.image_spec
            step = step.infer((self.image_spec, Column(batch["label"]).spec()), no_example)
        return {
            name: np.empty((0, *(length or 0 for length in after.shape)), after.dtype)
            for name, before, after in zip(MIXED_COLUMNS, step.inputs, step.outputs, strict=True)
            if after != before
        }

    def _guess_spec(self, image: Array) -> Spec:
        """Return an image's spec. A function may have changed its layout, which shows only in the channels' axis."""
        original = self.image_spec
        if original and original.layout and image.ndim == 3:
            unchanged = Spec(image.dtype, image.shape, original.layout)
            if image_axes(unchanged)[2] == image_axes(original)[2]:
                return unchanged
        return Spec(image.dtype, image.shape, infer_layout(image, original))

    def _list_sizes(self, batch: Batch) -> list[Any]:
        return [image_axes(self._guess_spec(image))[:2] for image in batch.get("image", ())]


def _check_steps(steps: Iterable[Step]) -> None:
    """Check steps that include a function. Their specs cannot be inferred, so only their kinds can be checked."""
    for step in steps:
        if isinstance(step, PythonStep):
            _check_function(step)
        elif not (isinstance(step, RoutedStep | SizeKeepingStep) or _is_mixer(step)):
            raise TypeError(f"batch_ops takes MixUp, CutMix and functions, not {step.op!r}. Give it to map")


def _is_mixer(step: Step) -> bool:
    return isinstance(step, BatchedStep) and (
        step.op._across_batch if step.built_in else step.op.several_inputs
    )


def _check_function(step: PythonStep) -> None:
    function = step.op.lambd
    if find_adapter(function):  # torchvision would pass arrays through untouched
        raise TypeError(
            f"batch_ops cannot take {step.op!r} of torchvision or timm, which needs tensors and draws from global "
            "state. For MixUp and CutMix, give batch_ops T.MixUp(alpha, num_classes), T.CutMix(alpha, num_classes) "
            "or a T.RandomChoice of both, which follow the seed. Or call it on the batches in your loop"
        )
    try:
        inspect.signature(function).bind({}, **dict.fromkeys(find_injected_parameters(function, 1)))
    except ValueError:  # some functions written in C have no signature
        pass
    except TypeError as error:
        raise TypeError(
            f"A function in batch_ops takes the batch, as one dict of columns, and returns it. {step.op!r} "
            f"cannot be called so: {error}. Its other parameters may be rng, epoch and index"
        ) from None


class _TrackedBatch(dict[str, Any]):
    """A batch that records which columns are read from it. Copying it counts as reading none."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.accessed: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.accessed.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.accessed.add(name)
        return super().get(name, default)


def _call_function(step: PythonStep, batch: Batch, context: BatchContext, targets: Sequence[str]) -> Batch:
    """Call a user's function on the batch, and check and convert what it returns."""
    function, tracked = step.op.lambd, _TrackedBatch(batch)
    stream = _first_sample(context).draws(step.id.key).streams.view(np.uint64).item()
    optional = {
        "rng": np.random.Generator(np.random.PCG64(stream)),
        "epoch": context.epoch,
        "index": context.rows.copy(),
    }
    try:
        result = function(tracked, **{name: optional[name] for name in find_injected_parameters(function, 1)})
    except Exception as error:
        where = f"the batch that begins with {context.name(0)}" if len(context) else "a batch of no rows"
        error.add_note(
            f"In {step.op!r} in batch_ops, on {where}. It is given a dict of NumPy arrays and lists"
        )
        raise
    if not isinstance(result, Mapping):
        raise _make_error(step, f"it returned {type(result).__name__}. Return the batch, as a dict")
    touched = set(tracked.accessed)
    result = dict(result.items())
    if lost := [name for name in batch if name not in result]:
        raise _make_error(
            step, f"it left out {format_list(lost)}. Return every column, and choose with as_tuple"
        )
    touched |= {name for name in result if result[name] is not batch.get(name)}
    forgotten = [name for name in targets if name in batch and name not in touched]
    if "image" in touched and forgotten:
        raise _make_error(
            step,
            f"it takes the image, but not {format_list(forgotten)}, which would no longer fit if it "
            "moved pixels or rows. Move those too. If it moves nothing, wrap it in fl.keeps_geometry",
        )
    for name in touched & result.keys():
        try:
            result[name] = _convert_column(result[name], len(context))
        except TypeError as error:
            raise _make_error(step, f"{name!r}: {error}") from None
    return result


def _make_error(step: Step, problem: str) -> DataError:
    return DataError(f"{step.op!r} in batch_ops: {problem}")


def _first_sample(context: BatchContext) -> BatchContext:
    """Return the context of the sample that draws for the whole batch. A batch of no rows draws at position 0."""
    return replace(context, positions=context.positions[:1] if len(context) else np.zeros(1, np.int64))


def _convert_column(values: Any, count: int) -> Any:
    """Convert a column that a function gave to one of the forms that a batch has, and check its length."""
    if isinstance(values, Mapping):  # objects, which may be flat
        return _convert_row(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "SUO":
        values = values.tolist()
    is_list = isinstance(values, list | tuple) and not (values and isinstance(values[0], Number | np.bool_))
    values = [*map(_convert_row, values)] if is_list else as_array(values)
    length = len(values) if is_list or values.ndim else "no"
    if length != count:
        raise TypeError(f"it has {length} rows, but the batch has {count}. Give a value for each row")
    return values


def _convert_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: as_array(field) for name, field in value.items()}
    return value if isinstance(value, str | bytes) else as_array(value)


def _copy_new_arrays(batch: Batch, owned: Sequence[Array], buffers: Buffers) -> Batch:
    """Copy each array that is not one of `owned`, since a function may reuse it, and each that appears twice."""
    unclaimed = {(array.ctypes.data, array.nbytes) for array in owned}

    def claim(array: Array) -> Any:
        is_owned = array.flags.carray and (memory := (array.ctypes.data, array.nbytes)) in unclaimed
        if is_owned:
            unclaimed.remove(memory)
        return to_owned(Column(array, owned=is_owned), buffers)

    return {name: map_arrays(claim, values) for name, values in batch.items()}
