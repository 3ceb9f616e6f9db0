"""Users' functions, and other libraries' transforms, as steps that run in Python sample by sample."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import (
    as_array,
    check_layout,
    copy_value,
    infer_layout,
    is_dicts,
    is_empty_list,
    is_indexable,
    is_pil,
    is_tensor,
)
from feedline.core.errors import DataError, RowError, SampleError, format_list
from feedline.core.files import is_recording, note_files, running_user_code
from feedline.core.spec import DICTS, Layout, Spec, loosen_spec
from feedline.ops.arguments import must_be
from feedline.ops.serialize import encode_step
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Stage, Step, StepId
from feedline.ops.torchvision_adapter import TorchvisionAdapter, find_library_step
from feedline.ops.value import find_registered_name, freeze, get_arguments

_Layouts: TypeAlias = Sequence[Layout | None]
_RowCaller: TypeAlias = Callable[[int, Sequence[Any]], Any]
"""Calls a user's function, given the number of a row in the batch and that row's inputs."""

_VARY_BY_EPOCH = {"rng", "epoch"}
_INJECTED = _VARY_BY_EPOCH | {"index"}


class Lambda(Operation):
    """Call a function on each sample. Any callable in a list of steps is wrapped in one of these.

    Args:
        lambd: A function that takes a value for each input column, and returns the new value, or a tuple for
            several outputs, or a dict of columns by name. If it has a parameter named `rng`, that is given a NumPy
            Generator seeded for the sample. Likewise `epoch` is given the epoch, and `index` the row number in the
            dataset that was mapped.
        layout: "HWC" or "CHW", for the results that have three axes. By default it is inferred from the first row.
    """

    lambd: Annotated[Callable[..., Any], must_be("a function")]
    layout: Literal["HWC", "CHW"] | None = None

    @property
    def random(self) -> bool:
        return not _is_marked_not_random(self.lambd) or bool(
            _VARY_BY_EPOCH & find_injected_parameters(self.lambd, 1)
        )

    def parts(self) -> tuple[Any, dict[str, Any]]:
        """Return the function or class that may have a registered name, and the keywords that make this step of it."""
        step: Any = self.lambd
        keywords: dict[str, Any] = {}
        while not find_registered_name(step) and isinstance(step, functools.partial) and not step.args:
            step, keywords = step.func, step.keywords | keywords
        is_registered_dataclass = is_dataclass(step) and find_registered_name(type(step))
        if is_registered_dataclass and not keywords and not find_registered_name(step):
            return type(step), get_arguments(step)
        return step, keywords

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lambda) and self._comparison_key() == other._comparison_key()

    def __hash__(self) -> int:
        return hash(self._comparison_key())

    def __repr__(self) -> str:
        factory, _ = self.parts()
        function = factory.func if isinstance(factory, functools.partial) else factory
        return find_registered_name(factory) or getattr(function, "__name__", None) or type(function).__name__

    def _comparison_key(self) -> object:
        factory, keywords = self.parts()
        return freeze([factory, sorted(keywords.items()), self.random, self.layout])

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        return [PythonStep(keys.allocate(self, find_registered_name(self.parts()[0]) or "Lambda"), self)]

    def _to_json_tree(self) -> dict[str, Any]:
        factory, keywords = self.parts()
        flags: dict[str, Any] = {}
        if not self.random and not _is_marked_not_random(factory):
            flags["not_random"] = True
        if self.layout:
            flags["gives_layout"] = self.layout
        return encode_step(self, factory, keywords, **flags)


class JointLambda(Lambda):
    """A function that is mapped over the image alone, but takes and returns all its targets too.

    Their values follow the image's, and its keyword `targets` says what they are.
    """


def not_random(function: Any) -> Any:
    """Declare that a function always gives the same output for the same input, so that it may be cached.

    Args:
        function: A function to map. Or the rows for `fl.from_sequence`, such as a torch Dataset that does not augment.
    """
    if is_indexable(function) and not callable(function):
        return FixedRows(function)
    if isinstance(function, Lambda):
        return Lambda(not_random(function.lambd), function.layout)
    if not callable(function):
        raise TypeError(f"not_random takes a function, not {function!r}")
    if isinstance(function, Operation):
        if function.random:
            raise ValueError(
                f"{function!r} is random. Declare each function of your own, not what holds them"
            )
        return function
    if varying := _VARY_BY_EPOCH & find_injected_parameters(function, 1):
        raise ValueError(f"{Lambda(function)!r} takes {min(varying)}, so its output changes with the epoch")
    marked: Any = function if _can_mark(function) else functools.partial(function)
    marked.random = False
    return marked


@dataclass(frozen=True)
class FixedRows:
    """A sequence that the user has declared to give the same row whenever an index is asked for."""

    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def _is_marked_not_random(function: object) -> bool:
    return getattr(function, "random", True) is False


def _can_mark(function: Callable[..., Any]) -> bool:
    """Whether `random` may be set on it: not on a method, a compiled function or an object that uses that name."""
    if inspect.isfunction(function):
        return True
    is_instance = not hasattr(function, "__name__") and hasattr(function, "__dict__")
    return is_instance and not is_dataclass(function) and getattr(function, "random", False) is False


def find_injected_parameters(function: Callable[..., Any], input_count: int) -> set[str]:
    """Return which of `rng`, `epoch` and `index` a function takes, once the inputs have filled its first parameters."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some functions written in C have no signature
        return set()
    already_bound = function.keywords if isinstance(function, functools.partial) else {}
    unfilled = {
        parameter.name
        for position, parameter in enumerate(parameters)
        if parameter.kind is parameter.KEYWORD_ONLY
        or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position >= input_count)
    }
    return (unfilled & _INJECTED).difference(already_bound)


def find_adapter(function: Callable[..., Any]) -> TorchvisionAdapter | None:
    """Return the adapter through which to call a transform of torchvision or timm, or None for any other function."""
    return TorchvisionAdapter(function) if find_library_step(function) else None


class GivesColumns(DataError):
    """A function has returned a dict of columns, whose names `map` has yet to learn."""

    def __init__(self, step_id: StepId, names: Sequence[Any]) -> None:
        super().__init__(
            f"{step_id.title}: it gives a mapping of {format_list(names)}, as only the last step of a map may"
        )
        self.step_id, self.names = step_id, tuple(names)


@dataclass(frozen=True)
class PythonStep(Step):
    """A `Lambda` in a pipeline. It learns its specs by calling the function on the first row."""

    op: Lambda
    first_row: Specs = field(default=(), kw_only=True, compare=False)
    """The exact specs of what the function gave for the first row."""
    keys: tuple[str, ...] = field(default=(), kw_only=True)
    """If the function returns a dict of columns, those to take."""
    holds_gil = True

    @property
    def random(self) -> bool:
        return self.op.random

    @property
    def runs_python(self) -> bool:
        return True

    @property
    def uses_index(self) -> bool:
        return "index" in find_injected_parameters(self.op.lambd, len(self.inputs))

    def gives_user_objects(self, takes_user_objects: bool, /) -> bool:
        return True

    def explain(self) -> list[str]:
        return PythonRun((self,)).explain()

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        return PythonRun((self,)).run(columns, context)

    def infer(self, inputs: Specs, example: Example) -> Self:
        columns, context = example()
        with context.error_context(self.id.title):
            results = self.run(columns, context)
            first: Any = results[0].values
            is_one_mapping = len(results) == 1 and isinstance(first[0], Mapping) and not self.keys
            if is_one_mapping and not _holds_objects(results[0], inputs):
                raise GivesColumns(self.id, [*first[0]])
            specs = tuple(
                DICTS if _holds_objects(column, inputs) else column.to_numpy().spec() for column in results
            )
        return replace(self, inputs=inputs, outputs=tuple(map(loosen_spec, specs)), first_row=specs)

    def make_caller(self, context: BatchContext, layouts: _Layouts) -> _RowCaller:
        """Return a function that calls the user's on one row of this batch, with `rng` and the like filled in."""
        function = self.op.lambd
        if adapter := find_adapter(function):
            return lambda row, values: adapter(values, layouts)
        names = find_injected_parameters(function, len(layouts))
        if getattr(getattr(function, "func", function), "_takes_hwc_arrays", False):
            function = functools.partial(_call_with_hwc_arrays, function, layouts)
        if not names:
            return lambda row, values: function(*values)
        streams = context.draws(self.id.key).streams.view(np.uint64).tolist() if "rng" in names else []
        providers: dict[str, Callable[[int], Any]] = {
            "rng": lambda row: np.random.Generator(np.random.PCG64(streams[row])),
            "epoch": lambda row: context.epoch,
            "index": lambda row: int(context.indices[row]),
        }
        return lambda row, values: function(*values, **{name: providers[name](row) for name in names})

    def infer_result_specs(self, inputs: Sequence[Any], layouts: _Layouts, results: Sequence[Any]) -> Specs:
        """Return the specs that a batch's results are checked against.

        They are those of the dataset's first row, unless it had other layouts or this is a direct call. Then they
        are those of these `results`.
        """
        if self.first_row and layouts == [spec.layout for spec in self.inputs]:
            return self.first_row
        sources = [_describe_image(value, layout) for value, layout in zip(inputs, layouts, strict=True)]
        if len(sources) != len(results):
            sources = sources[:1] * len(results)
        return tuple(
            _describe_image(result, self._infer_layout(result, source))
            for result, source in zip(results, sources, strict=True)
        )

    def _infer_layout(self, result: Any, source: Spec) -> Layout | None:
        if not (guess := infer_layout(result, source)):
            return None
        is_from_torchvision = is_tensor(result) and find_library_step(self.op.lambd)
        return self.op.layout or ("CHW" if is_from_torchvision else guess)


def _call_with_hwc_arrays(
    function: Callable[..., Any], layouts: _Layouts, *values: Any, **keywords: Any
) -> Any:
    """Call a function that knows only HWC arrays. An array that it returns gets its input's layout back."""
    arrays = (
        as_array(value) if layout or is_pil(value) else value
        for value, layout in zip(values, layouts, strict=True)
    )
    inputs = (
        np.moveaxis(array, 0, 2).copy() if layout == "CHW" else array
        for array, layout in zip(arrays, layouts, strict=True)
    )
    return tuple(
        np.moveaxis(np.atleast_3d(result), 2, 0)
        if layout == "CHW" and isinstance(result, np.ndarray)
        else result
        for result, layout in zip(function(*inputs, **keywords), layouts, strict=True)
    )


def _holds_objects(column: Column, inputs: Specs) -> bool:
    """Whether a function's result is an image's objects. Any other mapping is a mistake, such as a whole sample."""
    values: Any = column.values
    if DICTS in inputs:
        return is_dicts(values[0])
    return isinstance(values[0], Mapping) and "boxes" in values[0]


def _describe_image(value: Any, layout: Layout | None) -> Spec:
    """Return the shape and layout of an image. Other values get neither, as the next function may take anything."""
    if not layout:
        return Spec(object)
    image = value if is_tensor(value) else as_array(value)
    return Spec(object, tuple(image.shape), layout)


@dataclass(frozen=True)
class PythonRun(Stage):
    """A stage of consecutive Python steps. Each sample goes through all of them before the next begins."""

    steps: tuple[PythonStep, ...]
    holds_gil = True

    @property
    def runs_python(self) -> bool:
        return True

    @property
    def results(self) -> list[Specs]:
        return [self.steps[-1].outputs]

    def gives_user_objects(self, takes_user_objects: bool, /) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"python: {' > '.join(repr(step.op) for step in self.steps)}"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.steps[0].id.title):
            inputs = [_load_editable_rows(column, context) for column in columns]
        if is_recording():  # native code, such as cv2.imread, opens the files that it is given unseen
            note_files(
                value
                for values in inputs
                for value in values
                if isinstance(value, str) and os.path.isfile(value)
            )
        with running_user_code():
            return self._run_rows(inputs, [column.layout for column in columns], context)

    def _run_rows(
        self, inputs: Sequence[list[Any]], layouts: list[Layout | None], context: BatchContext
    ) -> list[Column]:
        # Both lists are filled during the first row, since each step's layouts come from the step before.
        callers: list[_RowCaller] = []
        expected: list[Specs] = []
        rows = []
        for row, values in enumerate(zip(*inputs, strict=True)):
            for index, step in enumerate(self.steps):
                if row == 0:
                    callers.append(step.make_caller(context, layouts))
                results = _call_on_row(step, callers[index], row, values, context)
                try:
                    if row == 0:
                        expected.append(step.infer_result_specs(values, layouts, results))
                        layouts = [spec.layout for spec in expected[index]]
                    _check_results(results, expected[index], step.op.layout)
                except (DataError, TypeError) as error:
                    raise context.error(row, error, step.id.title) from None
                values = results
                if len(values) > 1 and step is not self.steps[-1]:
                    values = tuple(map(copy_value, values))  # they may be one array, or views of it
            rows.append([*map(copy_value, values)])  # the function may reuse what it returned
        for index, spec in enumerate(self.steps[-1].outputs):
            for values_of_row in rows if len(spec.shape) == 1 else ():
                if is_empty_list(values_of_row[index]):  # which shows no dtype
                    values_of_row[index] = np.empty(0, spec.dtype)
        dict_columns = {index for index, spec in enumerate(self.steps[-1].outputs) if spec == DICTS}
        return [
            Column(list(values), layouts[index], user_objects=index not in dict_columns, owned=True)
            for index, values in enumerate(zip(*rows, strict=True))
        ]


def _load_editable_rows(column: Column, context: BatchContext) -> list[Any]:
    """Return a column's rows in memory that a user's function may write to."""
    if not column.user_objects:
        column = column.load(context.buffers)
    values: Any = column.values
    is_ready = column.owned and (isinstance(values, list) or values.flags.c_contiguous)  # as OpenCV needs
    return list(values if is_ready else map(copy_value, values))


def _call_on_row(
    step: PythonStep, call: _RowCaller, row: int, values: Sequence[Any], context: BatchContext
) -> tuple[Any, ...]:
    """Return the function's results as a tuple, and name the step and the sample in any error."""
    try:
        result = call(row, values)
    except Exception as error:
        # Whatever sample a feedline call inside the function has named, it is this one that is bad.
        if type(error) in (DataError, RowError, SampleError):
            raise context.error(row, error, step.id.title) from error
        error.add_note(f"In {step.id.title}, on {context.name(row)}")
        raise
    if result is None or (isinstance(result, tuple) and not result):
        raise context.error(row, f"it returned {result}. Return the new sample", step.id.title)
    if step.keys:
        if not isinstance(result, Mapping) or any(key not in result for key in step.keys):
            given = f"a dict of {format_list(result)}" if isinstance(result, Mapping) else f"{result!r:.80}"
            raise context.error(
                row, f"it must give {format_list(step.keys)}, but gave {given}", step.id.title
            )
        return tuple(result[key] for key in step.keys)
    return result if isinstance(result, tuple) else (result,)


def _check_results(results: Sequence[Any], expected: Specs, stated_layout: Layout | None) -> None:
    if len(results) != len(expected):
        raise DataError(f"it gave {len(results)} values, but {len(expected)} for the first row")
    for result, spec in zip(results, expected, strict=True):
        check_layout(result, spec, stated=bool(stated_layout))
