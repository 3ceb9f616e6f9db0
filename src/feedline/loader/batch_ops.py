"""`batch_ops` that hold a user's function. They run on the finished batch, as a dict of its columns."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import as_sample, layout_of
from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import Array, Spec, image_axes
from feedline.engine.plan import MIXED_COLUMNS, Batch, own
from feedline.loader.output import map_arrays
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.containers import SizeKeepingStep
from feedline.ops.python import PythonStep, adapted, wants
from feedline.ops.step import Step, run_chain
from feedline.ops.transform import BatchedStep

_MIXERS = (
    "For MixUp and CutMix, give batch_ops T.MixUp(alpha, num_classes), T.CutMix(alpha, num_classes) or a "
    "T.RandomChoice of both, which follow the seed"
)


def mixes_labels(steps: Iterable[Step]) -> bool:
    """Whether any takes the image and the label alone."""
    return any(not isinstance(each, PythonStep | Branching) for step in steps for each in step.within())


def has_function(steps: Iterable[Step]) -> bool:
    return any(isinstance(each, PythonStep) for step in steps for each in step.within())


def check(steps: Iterable[Step]) -> None:
    for step in (each for outer in steps for each in outer.within()):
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
    if adapted(function):  # torchvision would pass arrays through untouched
        raise TypeError(
            f"batch_ops cannot take {step.op!r} of torchvision or timm, which needs tensors and draws from global "
            f"state. {_MIXERS}. Or call it on the batches in your loop"
        )
    try:
        inspect.signature(function).bind({}, **dict.fromkeys(wants(function, 1)))
    except ValueError:  # some functions written in C have no signature
        pass
    except TypeError as error:
        raise TypeError(
            f"A function in batch_ops takes the batch, as one dict of columns, and returns it. {step.op!r} "
            f"cannot be called so: {error}. Its other parameters may be rng, epoch and index"
        ) from None


class _Watched(dict[str, Any]):
    """A batch that notes which columns are taken from it. To copy it is to take none."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.taken: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.taken.add(name)
        return super().get(name, default)


@dataclass(frozen=True)
class BatchOps:
    steps: Sequence[Step]
    image: Spec | None
    targets: Sequence[str]
    permuted: Sequence[str]
    """CHW columns that workers hold as HWC, for `channels_last`."""
    wanted: Sequence[str]
    """By `as_tuple`."""

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        ours: list[Array] = []
        for values in batch.values():
            map_arrays(ours.append, values)
        batch = self._with_axis_moved(batch, -1, -3)
        batch = self._with_axis_moved(self._run(self.steps, batch, context, keeps_geometry=False), -3, -1)
        for name in (name for name in self.wanted if name not in batch):
            raise ValueError(
                f"as_tuple: there is no column {name!r}, and batch_ops added none. {suggest_name(name, batch)}"
            )
        return _owned(batch, ours, context.buffers)

    def explain(self) -> list[str]:
        return [f"across the batch: {line}" for step in self.steps for line in step.explain()]

    def _with_axis_moved(self, batch: Batch, old: int, new: int) -> Batch:
        return batch | {
            name: map_arrays(lambda images: np.moveaxis(images, old, new), batch[name])
            for name in self.permuted
        }

    def _run(
        self, steps: Sequence[Step], batch: Batch, context: BatchContext, *, keeps_geometry: bool
    ) -> Batch:
        for step in steps:
            if isinstance(step, RoutedStep):
                for (branch,) in step.op._route(_first(context).draws(step.id.key), context.epoch):
                    batch = self._run(
                        step.branches[int(branch)], batch, context, keeps_geometry=keeps_geometry
                    )
            elif isinstance(step, SizeKeepingStep):
                before = self._sizes(batch)
                batch = self._run(step.branches[0], batch, context, keeps_geometry=True)
                if self._sizes(batch) != before:
                    raise DataError(
                        f"{_title(step)}: it must keep the images' size, as it is in keeps_geometry"
                    )
            elif isinstance(step, PythonStep):
                with context.timing(step.heading, holds_gil=True):
                    batch = self._called(step, batch, context, () if keeps_geometry else self.targets)
            else:
                batch = self._mixed(step, batch, context)
        return batch

    def _called(self, step: PythonStep, batch: Batch, context: BatchContext, targets: Sequence[str]) -> Batch:
        function, given = step.op.lambd, _Watched(batch)
        stream = _first(context).draws(step.id.key).streams.view(np.uint64).item()
        filled = {
            "rng": np.random.Generator(np.random.PCG64(stream)),
            "epoch": context.epoch,
            "index": context.rows.copy(),
        }
        try:
            made = function(given, **{name: filled[name] for name in wants(function, 1)})
        except Exception as error:
            where = f"the batch that begins with {context.name(0)}" if len(context) else "a batch of no rows"
            error.add_note(f"In {_title(step)}, on {where}. It is given a dict of NumPy arrays and lists")
            raise
        if not isinstance(made, Mapping):
            raise DataError(f"{_title(step)}: it returned {type(made).__name__}. Return the batch, as a dict")
        taken, made = set(given.taken), dict(made.items())
        if lost := [name for name in batch if name not in made]:
            raise DataError(
                f"{_title(step)}: it left out {format_list(lost)}. Return every column, and choose with as_tuple"
            )
        taken |= {name for name in made if made[name] is not batch.get(name)}
        if "image" in taken and (left := [name for name in targets if name in batch and name not in taken]):
            raise DataError(
                f"{_title(step)}: it takes the image, but not {format_list(left)}, which would no longer fit if it "
                "moved pixels or rows. Move those too. If it moves nothing, wrap it in fl.keeps_geometry"
            )
        for name in taken & made.keys():
            try:
                made[name] = _adopted(made[name], len(context))
            except TypeError as error:
                raise DataError(f"{_title(step)}: {name!r}: {error}") from None
        return made

    def _mixed(self, step: Step, batch: Batch, context: BatchContext) -> Batch:
        images, labels = (batch[name] for name in MIXED_COLUMNS)
        columns = Column(images, self._spec(images).layout if len(context) else None), Column(labels)
        if len(context):
            made = [each.load(context.buffers).values for each in run_chain([step], columns, context)]
            return batch | dict(zip(MIXED_COLUMNS, made, strict=True))
        assert isinstance(step, BatchedStep)
        assert self.image
        label = step.outputs_for((self.image, columns[1].spec()))[1]
        return batch | {"label": np.empty((0, *(side or 0 for side in label.shape)), label.dtype)}

    def _spec(self, images: Sequence[Array] | Array, row: int = 0) -> Spec:
        """A function may have changed the layout, which shows only where the channels are."""
        image, given = images[row], self.image
        if given and given.layout and image.ndim == 3:
            kept = Spec(image.dtype, image.shape, given.layout)
            if image_axes(kept)[2] == image_axes(given)[2]:
                return kept
        return Spec(image.dtype, image.shape, layout_of(image, given))

    def _sizes(self, batch: Batch) -> list[Any]:
        images = batch.get("image", ())
        return [image_axes(self._spec(images, row))[:2] for row in range(len(images))]


def _title(step: Step) -> str:
    return f"{step.op!r} in batch_ops"


def _first(context: BatchContext) -> BatchContext:
    """It draws for the batch, even for one of no rows."""
    return replace(context, positions=context.positions[:1] if len(context) else np.zeros(1, np.int64))


def _adopted(values: Any, count: int) -> Any:
    """A column in one of the forms that a batch has."""
    if isinstance(values, Mapping):  # objects, which may be flat
        return _row(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "SUO":
        values = values.tolist()
    is_list = isinstance(values, list | tuple) and not (values and isinstance(values[0], Number | np.bool_))
    values = [*map(_row, values)] if is_list else _array(values)
    if (length := len(values) if is_list or values.ndim else "no") != count:
        raise TypeError(f"it has {length} rows, but the batch has {count}. Give a value for each row")
    return values


def _row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _array(field) for name, field in value.items()}
    return value if isinstance(value, str | bytes) else _array(value)


def _array(value: Any) -> Array:
    is_ready = isinstance(value, np.ndarray) and value.dtype.isnative and value.dtype != object
    return np.asarray(value if is_ready else as_sample(value))


def _owned(batch: Batch, ours: Sequence[Array], buffers: Buffers) -> Batch:
    """Whatever a function made is copied, since it may reuse that. So is an array that it gave twice."""
    free = {(each.ctypes.data, each.nbytes) for each in ours}

    def owned(values: Array) -> Any:
        is_free = values.flags.carray and (memory := (values.ctypes.data, values.nbytes)) in free
        if is_free:
            free.remove(memory)
        return own(Column(values, owned=is_free), buffers)

    return {name: map_arrays(owned, values) for name, values in batch.items()}
