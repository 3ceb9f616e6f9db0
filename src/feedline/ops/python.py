"""Users' functions, and other libraries' transforms, as steps that run sample by sample.

Version 2 passes anything else through untouched, and so would silently do nothing.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import (
    as_sample,
    check_layout,
    is_dicts,
    is_pil,
    is_tensor,
    layout_of,
    private_copy,
)
from feedline.core.errors import DataError, RowError, SampleError
from feedline.core.files import is_recording, note_files, running_user_code
from feedline.core.spec import DICTS, Layout, Spec, loose
from feedline.ops.arguments import meaning
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Stage, Step
from feedline.ops.value import arguments_of, frozen, given_name

_PACKAGES = ("torchvision.transforms", "timm.data")
_DECIDE_THE_INPUT = {"__call__", "forward", "_transformed_types"}
_TAKE_ARRAYS = {"ToTensor", "MaybeToTensor", "ToImage", "ToPILImage", "to_tensor", "to_image", "to_pil_image"}
_FROM_PIL = {"ToTensor", "MaybeToTensor", "ToImage", "PILToTensor", "MaybePILToTensor", "ToNumpy"}
_NEED_TENSORS = {
    *("ConvertImageDtype", "GaussianNoise", "LinearTransformation", "Normalize", "RandomErasing"),
    *("ToDtype", "ToPILImage", "convert_image_dtype", "erase", "gaussian_noise", "normalize", "to_dtype"),
}

Layouts: TypeAlias = Sequence[Layout | None]

_FILLED = ("rng", "epoch", "index")


def library_name(step: object) -> str | None:
    """What torchvision or timm calls a step or its nearest base. None where users' code meets the input first."""
    while isinstance(step, functools.partial):
        step = step.func
    step = getattr(step, "__self__", step)
    for named in (step,) if hasattr(step, "__name__") else type(step).__mro__:
        if (getattr(named, "__module__", None) or "").startswith(_PACKAGES):
            name: str = named.__name__
            return None if name == "Lambda" else name
        if isinstance(named, type) and not _DECIDE_THE_INPUT.isdisjoint(vars(named)):
            break
    return None


def adapted(step: Callable[..., Any]) -> Callable[[Sequence[Any], Sequence[Layout | None]], Any] | None:
    """For a library's step, a function of one sample's values and their layouts."""
    if not any(map(library_name, _leaves(step))):
        return None
    parts = [
        (
            part,
            next(filter(None, map(library_name, _leaves(part))), None),
            _needs_tensor(part),
        )
        for part in _in_sequence(step)
    ]

    def call(values: Sequence[Any], layouts: Sequence[Layout | None]) -> Any:
        image, *others = values
        if any(isinstance(value, np.ndarray) and value.ndim >= 2 for value in others):
            raise TypeError(
                "torchvision cannot tell which of several images is a mask. Call it in a function that wraps "
                "each in one of torchvision.tv_tensors"
            )
        if any(isinstance(value, Mapping) and isinstance(value.get("boxes"), np.ndarray) for value in values):
            raise TypeError(
                "torchvision would leave the objects' arrays as they are. Use the step of that name in "
                "feedline.transforms, or call it in a function that wraps them in torchvision.tv_tensors"
            )
        if others:
            return step(_as_expected(image, layouts[0], None, _needs_tensor(step)), *others)
        layout = layouts[0]
        for part, name, needs_tensor in parts:
            given = _as_expected(image, layout, name, needs_tensor) if name else image
            image = part(given)
            layout = (
                "CHW"
                if name and is_tensor(image)
                else layout
                if _same_shape(image, given)
                else layout_of(image)
            )
        return image

    return call


def _children(step: object) -> Sequence[Any]:
    torch = sys.modules.get("torch")
    if torch and type(step) is torch.nn.Sequential:
        return list(step)  # type: ignore[call-overload, no-any-return]
    held = getattr(step, "transforms", ()) if library_name(step) else ()
    return (
        list(held)
        if isinstance(held, list | tuple) or (torch and isinstance(held, torch.nn.ModuleList))
        else ()
    )


def _leaves(step: object) -> Iterator[Any]:
    children = _children(step)
    yield from (leaf for child in children for leaf in _leaves(child)) if children else (step,)


def _in_sequence(step: Any) -> list[Any]:
    """A plain Compose is taken apart, as users' functions in it may give arrays."""
    is_plain = type(step).__module__.startswith((*_PACKAGES, "torch.nn"))
    if is_plain and type(step).__name__ in ("Compose", "Sequential"):
        return [part for child in _children(step) for part in _in_sequence(child)]
    return [step]


def _needs_tensor(step: object) -> bool:
    """Whether a step that ignores or refuses PIL images comes before any that converts them."""
    deciding = (name for name in map(library_name, _leaves(step)) if name in _FROM_PIL | _NEED_TENSORS)
    return next(deciding, None) in _NEED_TENSORS


def _same_shape(one: object, other: object) -> bool:
    return hasattr(one, "shape") and one.shape == getattr(other, "shape", None)


def _as_expected(image: Any, layout: Layout | None, name: str | None, needs_tensor: bool) -> Any:
    import torch
    from PIL import Image

    if isinstance(image, str | bytes):
        raise DataError("it takes pixels, not bytes or text. Put T.Decode() before it")
    if is_pil(image) and needs_tensor:
        image, layout = as_sample(image).copy(), "HWC"  # type: ignore[union-attr]
    if not isinstance(image, np.ndarray) or image.ndim < 2 or (name in _TAKE_ARRAYS and layout != "CHW"):
        return image
    if layout == "CHW" or image.ndim > 3:
        return torch.from_numpy(image.copy())
    image = np.atleast_3d(image)
    if needs_tensor or image.dtype != np.uint8 or image.shape[2] > 4:
        return torch.from_numpy(image.transpose(2, 0, 1).copy())
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


class Lambda(Operation):
    """Call a function on each sample. Any callable in a list of steps is taken as one of these.

    A parameter named `rng` is given a NumPy Generator keyed by the sample, `epoch` the epoch, and `index` the
    row number in the dataset that was mapped. A tuple that it returns is several outputs. `layout` states
    that of the results with three axes, which is otherwise learned from the first row.
    """

    lambd: Annotated[Callable[..., Any], meaning("a function")]
    layout: Literal["HWC", "CHW"] | None = None

    @property
    def random(self) -> bool:
        return getattr(self.lambd, "random", True) is not False or bool(
            {"rng", "epoch"} & wants(self.lambd, 1)
        )

    def parts(self) -> tuple[Any, dict[str, Any]]:
        """What may have a registered name, and the keyword arguments that make this step from it."""
        step: Any = self.lambd
        keywords: dict[str, Any] = {}
        while not given_name(step) and isinstance(step, functools.partial) and not step.args:
            step, keywords = step.func, step.keywords | keywords
        if not (keywords or given_name(step)) and given_name(type(step)) and is_dataclass(step):
            return type(step), arguments_of(step)
        return step, keywords

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lambda) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def _value(self) -> object:
        named, keywords = self.parts()
        return frozen([named, sorted(keywords.items()), self.random, self.layout])

    def __repr__(self) -> str:
        named = self.parts()[0]
        function = named.func if isinstance(named, functools.partial) else named
        return given_name(named) or getattr(function, "__name__", None) or type(function).__name__

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        return [PythonStep(keys.allocate(self, given_name(self.parts()[0]) or "Lambda"), self)]


def not_random(function: Any) -> Any:
    """Declare that a function always gives the same output for the same input, so that it may be cached.

    Args:
        function: A function to map. Or the rows for `fl.from_sequence`, such as a torch Dataset that does not augment.
    """
    if (
        hasattr(type(function), "__getitem__")
        and hasattr(type(function), "__len__")
        and not callable(function)
    ):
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
    if varying := {"rng", "epoch"} & wants(function, 1):
        raise ValueError(f"{Lambda(function)!r} takes {min(varying)}, so its output changes with the epoch")
    marked: Any = function if _can_mark(function) else functools.partial(function)
    marked.random = False
    return marked


@dataclass(frozen=True)
class FixedRows:
    """Rows whose owner has declared that each is the same whenever it is asked for."""

    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def _can_mark(function: Callable[..., Any]) -> bool:
    """Not a method or one of a library's compiled functions, nor an object that uses the attribute itself."""
    if inspect.isfunction(function):
        return True
    is_instance = not hasattr(function, "__name__") and hasattr(function, "__dict__")
    return is_instance and not is_dataclass(function) and getattr(function, "random", False) is False


def wants(function: Callable[..., Any], inputs: int) -> set[str]:
    """The parameters to fill by name, once the inputs have taken the first ones."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some functions written in C have no signature
        return set()
    given = function.keywords if isinstance(function, functools.partial) else {}
    return {
        each.name
        for place, each in enumerate(parameters)
        if each.name in _FILLED and each.name not in given
        if each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and place >= inputs)
    }


@dataclass(frozen=True)
class PythonStep(Step):
    op: Lambda
    first_row: Specs = field(default=(), kw_only=True, compare=False)
    """What it gave for that."""
    holds_gil = True

    @property
    def random(self) -> bool:
        return self.op.random

    @property
    def runs_python(self) -> bool:
        return True

    @property
    def uses_index(self) -> bool:
        return "index" in wants(self.op.lambd, len(self.inputs))

    def gives_user_objects(self, given_foreign: bool) -> bool:
        return True

    def explain(self) -> list[str]:
        return PythonRun((self,)).explain()

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        return PythonRun((self,)).run(columns, context)

    def infer(self, inputs: Specs, example: Example) -> Self:
        columns, context = example()
        with context.error_context(self.id.title):
            seen = [
                DICTS if _are_objects(column, inputs) else column.to_numpy().spec()
                for column in self.run(columns, context)
            ]
        return replace(self, inputs=inputs, outputs=tuple(map(loose, seen)), first_row=tuple(seen))

    def caller(self, context: BatchContext, layouts: Layouts) -> Callable[[int, Sequence[Any]], Any]:
        """A function of a row and that row's inputs."""
        if call := adapted(self.op.lambd):
            return lambda row, values: call(values, layouts)
        function, wanted = self.op.lambd, wants(self.op.lambd, len(layouts))
        streams = context.draws(self.id.key).streams.view(np.uint64).tolist() if "rng" in wanted else []
        fill: dict[str, Callable[[int], Any]] = {
            "rng": lambda row: np.random.Generator(np.random.PCG64(streams[row])),
            "epoch": lambda row: context.epoch,
            "index": lambda row: int(context.indices[row]),
        }
        if not wanted:
            return lambda row, values: function(*values)
        return lambda row, values: function(*values, **{name: fill[name](row) for name in wanted})

    def results_for(self, given: Sequence[Any], layouts: Layouts, made: Sequence[Any]) -> Specs:
        """What its columns are held to: the first row's results, or these if it has not seen such inputs."""
        if self.first_row and layouts == [spec.layout for spec in self.inputs]:
            return self.first_row
        images = [_described(value, layout) for value, layout in zip(given, layouts, strict=True)]
        paired = images if len(images) == len(made) else images[:1] * len(made)
        return tuple(
            _described(value, self._layout(value, image)) for value, image in zip(made, paired, strict=True)
        )

    def _layout(self, result: Any, given: Spec) -> Layout | None:
        found = layout_of(result, given)
        if found and is_tensor(result) and adapted(self.op.lambd):
            found = "CHW"
        return found and (self.op.layout or found)


def _are_objects(made: Column, inputs: Specs) -> bool:
    """Any other mapping is a mistake, such as a whole sample."""
    values: Any = made.values
    if DICTS in inputs:
        return is_dicts(values[0])
    return isinstance(values[0], Mapping) and "boxes" in values[0]


def _described(value: Any, layout: Layout | None) -> Spec:
    """The shape of an image. Other values may be anything that the next function takes."""
    if not layout:
        return Spec(object)
    image = value if is_tensor(value) else np.asarray(as_sample(value))
    return Spec(object, tuple(image.shape), layout)


@dataclass(frozen=True)
class PythonRun(Stage):
    """Neighbouring functions. Each sample goes through all of them before the next begins."""

    steps: tuple[PythonStep, ...]
    holds_gil = True

    @property
    def runs_python(self) -> bool:
        return True

    @property
    def results(self) -> list[Specs]:
        return [self.steps[-1].outputs]

    def gives_user_objects(self, given_foreign: bool) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"python: {' > '.join(repr(step.op) for step in self.steps)}"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.steps[0].id.title):
            inputs = [_editable(column, context) for column in columns]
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
        callers: list[Callable[[int, Sequence[Any]], Any]] = []
        expected: list[Specs] = []
        results = []
        for row, values in enumerate(zip(*inputs, strict=True)):
            for number, step in enumerate(self.steps):
                if not row:
                    callers.append(step.caller(context, layouts))
                given, values = values, _called(step, callers[number], row, values, context)
                try:
                    if not row:
                        expected.append(step.results_for(given, layouts, values))
                        layouts = [spec.layout for spec in expected[number]]
                    _check_results(values, expected[number], step.op.layout)
                except (DataError, TypeError) as error:
                    raise context.error(row, error, step.id.title) from None
                if len(values) > 1 and step is not self.steps[-1]:
                    values = tuple(map(private_copy, values))  # they may be one array, or views of it
            results.append([*map(private_copy, values)])  # the function may reuse what it returned
        dicts = {number for number, spec in enumerate(self.steps[-1].outputs) if spec == DICTS}
        return [
            Column(list(values), layouts[number], user_objects=number not in dicts, owned=True)
            for number, values in enumerate(zip(*results, strict=True))
        ]


def _called(
    step: PythonStep,
    call: Callable[[int, Sequence[Any]], Any],
    row: int,
    values: Sequence[Any],
    context: BatchContext,
) -> tuple[Any, ...]:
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
    return result if isinstance(result, tuple) else (result,)


def _check_results(values: Sequence[Any], first_row: Specs, stated: Layout | None) -> None:
    if len(values) != len(first_row):
        raise DataError(f"it gave {len(values)} values, but {len(first_row)} for the first row")
    for value, first in zip(values, first_row, strict=True):
        check_layout(value, first, stated=bool(stated))


def _editable(column: Column, context: BatchContext) -> list[Any]:
    if not column.user_objects:
        column = column.load(context.buffers)
    values: Any = column.values
    is_ready = column.owned and (isinstance(values, list) or values.flags.c_contiguous)  # as OpenCV needs
    return list(values if is_ready else map(private_copy, values))
