"""Users' own functions as steps, called sample by sample."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any, Self

import numpy as np

from feedline.batch.column import Column
from feedline.batch.foreign import private_copy
from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, loose
from feedline.transforms.arguments import meaning
from feedline.transforms.base import Operation, Transform
from feedline.transforms.image import as_hwc, require_image
from feedline.transforms.names import built_in, given_name
from feedline.transforms.stage import Binder, Example, Specs, Stage, Step
from feedline.transforms.value import arguments_of, frozen

_FILLED = ("rng", "epoch", "index")


@built_in
class Lambda(Operation):
    """Call a function on each sample. Any callable in a list of steps is taken as one of these.

    A parameter named `rng` is given a NumPy Generator keyed by the sample, `epoch` the epoch, and `index` the
    row number in the dataset that was mapped. A tuple that it returns is several outputs.
    """

    lambd: Annotated[Callable[..., Any], meaning("a function")]

    @property
    def random(self) -> bool:
        return getattr(self.lambd, "random", True) is not False or bool(
            {"rng", "epoch"} & _wants(self.lambd, 1)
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
        return frozen([named, sorted(keywords.items()), self.random])

    def __repr__(self) -> str:
        named = self.parts()[0]
        function = named.func if isinstance(named, functools.partial) else named
        return given_name(named) or getattr(function, "__name__", None) or type(function).__name__

    def _bind(self, binder: Binder) -> Sequence[Step]:
        if binder.whole_batch:
            raise TypeError(
                f"batch_ops takes MixUp and CutMix, not {self!r}. Call it on the batches in your loop"
            )
        return [PythonStep(binder.place(self, given_name(self.parts()[0]) or "Lambda"), self)]


def not_random(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare that a function always gives the same output for the same input, so that it may be cached."""
    if isinstance(function, Lambda):
        return Lambda(not_random(function.lambd))
    if not callable(function):
        raise TypeError(f"not_random takes a function, not {function!r}")
    if isinstance(function, Operation):
        if function.random:
            raise ValueError(
                f"{function!r} is random. Declare each function of your own, not what holds them"
            )
        return function
    if varying := {"rng", "epoch"} & _wants(function, 1):
        raise ValueError(f"{Lambda(function)!r} takes {min(varying)}, so its output changes with the epoch")
    marked: Any = function if _can_mark(function) else functools.partial(function)
    marked.random = False
    return marked  # type: ignore[no-any-return]


def _can_mark(function: Callable[..., Any]) -> bool:
    """Not a method or one of a library's compiled functions, nor an object that uses the attribute itself."""
    if inspect.isfunction(function):
        return True
    is_instance = not hasattr(function, "__name__") and hasattr(function, "__dict__")
    return is_instance and not is_dataclass(function) and getattr(function, "random", False) is False


def _wants(function: Callable[..., Any], inputs: int) -> set[str]:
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

    @property
    def random(self) -> bool:
        return self.op.random

    @property
    def runs_python(self) -> bool:
        return True

    @property
    def uses_index(self) -> bool:
        return "index" in _wants(self.op.lambd, len(self.inputs))

    def gives_foreign(self, given_foreign: bool) -> bool:
        return True

    def explain(self) -> list[str]:
        return PythonRun((self,)).explain()

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        return PythonRun((self,)).run(columns, samples)

    def infer(self, inputs: Specs, example: Example) -> Self:
        columns, samples = example()
        with samples.blaming(self.place.title):
            seen = [column.adopted().spec() for column in self.run(columns, samples)]
        return replace(self, inputs=inputs, outputs=tuple(map(loose, seen)))

    def caller(self, samples: Samples, inputs: int) -> Callable[[int, Sequence[Any]], Any]:
        """A function of a row and that row's inputs."""
        function, wanted = self.op.lambd, _wants(self.op.lambd, inputs)
        streams = samples.draws(self.place.key).streams.view(np.uint64).tolist() if "rng" in wanted else []
        fill: dict[str, Callable[[int], Any]] = {
            "rng": lambda row: np.random.Generator(np.random.PCG64(streams[row])),
            "epoch": lambda row: samples.epoch,
            "index": lambda row: int(samples.indices[row]),
        }
        if not wanted:
            return lambda row, values: function(*values)
        return lambda row, values: function(*values, **{name: fill[name](row) for name in wanted})


@dataclass(frozen=True)
class PythonRun(Stage):
    """Neighbouring functions. Each sample goes through all of them before the next begins."""

    steps: tuple[PythonStep, ...]

    @property
    def runs_python(self) -> bool:
        return True

    def gives_foreign(self, given_foreign: bool) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"python: {' > '.join(repr(step.op) for step in self.steps)}"]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        with samples.blaming(self.steps[0].place.title):
            inputs = [_editable(column, samples) for column in columns]
        callers = [step.caller(samples, len(step.inputs or columns)) for step in self.steps]
        results = []
        for row, values in enumerate(zip(*inputs, strict=True)):
            for step, call in zip(self.steps, callers, strict=True):
                try:
                    result = call(row, values)
                except Exception as error:
                    error.add_note(f"In {step.place.title}, on {samples.name(row)}")
                    raise
                values = result if isinstance(result, tuple) else (result,)
                if result is None or not values:
                    raise samples.error(row, f"it returned {result}. Return the new sample", step.place.title)
                if step.outputs and len(values) != len(step.outputs):
                    problem = f"it gave {len(values)} values, but {len(step.outputs)} for the first row"
                    raise samples.error(row, problem, step.place.title)
                if len(values) > 1 and step is not self.steps[-1]:
                    values = tuple(map(private_copy, values))  # they may be one array, or views of it
            results.append([*map(private_copy, values)])  # the function may reuse what it returned
        return [Column(list(values), foreign=True, owned=True) for values in zip(*results, strict=True)]


def _editable(column: Column, samples: Samples) -> list[Any]:
    if not column.foreign:
        column = column.loaded(samples.buffers)
    values: Any = column.values
    return list(values if column.owned else map(private_copy, values))


@built_in
class ToPIL(Transform):
    """A PIL image, for Pillow code and torchvision's transforms. Built-in steps take it back as it is."""

    _column_by_column = True
    _gives_foreign = True

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        height, width, channels = image_axes(spec)
        if spec.dtype != np.uint8 or (channels or 1) > 4:
            raise DataError(
                f'it takes uint8 of up to 4 channels, not {spec}. See T.ConvertImageDtype("uint8")'
            )
        return Spec(np.uint8, (height, width, channels), "HWC")

    def apply(self, batch: Array, drawn: None, spec: Spec) -> list[Any]:
        from PIL import Image

        images = np.array(as_hwc(batch, spec), order="C")  # Pillow may keep looking at the memory
        return [Image.fromarray(image[..., 0] if image.shape[2] == 1 else image) for image in images]
