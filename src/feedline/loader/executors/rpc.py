"""Calling a function in another process: pickling it, its results and its errors."""

import contextlib
import functools
import hashlib
import io
import marshal
import pickle
import random
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline.batch.buffers import aligned_empty, is_aligned
from feedline.core.spec import Array
from feedline.core.threads import Lock
from feedline.engine.source import Table

_SMALLEST_APART = 32 * 1024
_registry_lock = Lock()


class Message(NamedTuple):
    pickled: bytes
    blocks: Sequence[Array]
    """Of bytes. Those that are aligned and writable become the arrays, with no copy."""

    @classmethod
    def of(cls, value: object, tables: list[Table] | None = None) -> "Message":
        """`tables` is given each one that the value holds."""
        blocks: list[Array] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if small := buffer.raw().nbytes < _SMALLEST_APART:
                return small
            blocks.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        file = io.BytesIO()
        with _registry_lock, contextlib.ExitStack() as afterwards:
            pickler = _Pickler(file, protocol=5, buffer_callback=is_in_band)
            pickler.afterwards, pickler.tables = afterwards, [] if tables is None else tables
            pickler.dump(value)
        return cls(file.getvalue(), blocks)

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.blocks)


class WorkerTraceback(Exception):
    """Where an error arose in a worker. It stands as the error's cause."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    afterwards: contextlib.ExitStack
    tables: list[Table]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject and value.dtype.itemsize:
            return _reduced_array(value)
        if isinstance(value, BaseException):
            return _reduced_error(value)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Table):
            self.tables.append(value)
        elif isinstance(value, type | types.FunctionType):
            self._send_whole_if_need_be(value.__module__)
        return super().reducer_override(value)

    def _send_whole_if_need_be(self, name: str) -> None:
        """cloudpickle does this for `__main__`. A module that was loaded from a path needs it too."""
        module = sys.modules.get(name)
        is_source = str(getattr(module, "__file__", "")).endswith(".py") and name != "__main__"
        if is_source and not _is_importable(name) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.afterwards.callback(cloudpickle.unregister_pickle_by_value, module)


@functools.cache
def _is_importable(name: str) -> bool:
    parent = name.rpartition(".")[0]
    if parent and not _is_importable(parent):
        return False
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    return any(finder.find_spec(name, path) for finder in sys.meta_path)


def _reduced_array(array: Array) -> tuple[Any, ...]:
    """NumPy's own pickle copies what is transposed or of a foreign dtype, and aligns nothing."""
    axes = list(range(array.ndim))
    if not array.flags.c_contiguous:
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    dense = np.asarray(array.transpose(axes), order="C")
    return _array, (
        pickle.PickleBuffer(dense.reshape(-1).view(np.uint8).data),
        dense.dtype,
        dense.shape,
        axes,
    )


def _array(content: Any, dtype: np.dtype[Any], shape: tuple[int, ...], axes: list[int]) -> Array:
    array: Array = np.ndarray(shape, dtype, buffer=content)
    if not (array.flags.writeable and is_aligned(array)):
        array, given = aligned_empty(shape, dtype), array
        array[...] = given
    return array if axes == sorted(axes) else array.transpose(np.argsort(axes))


def _reduced_error(error: BaseException) -> tuple[Any, ...]:
    """Many exceptions do not survive a pickle, and none keeps its traceback."""
    notes = list(getattr(error, "__notes__", []))
    text = "".join(traceback.format_exception(error)).rstrip()
    ways = (
        error,
        _Reduced(_uninitialised, type(error), error.args, vars(error)),
        _Reduced(_uninitialised, type(error), (str(error),), {}),
    )
    for way in ways:
        with contextlib.suppress(Exception):
            if str(pickle.loads(pickled := cloudpickle.dumps(way))) == str(error):
                return _error, (pickled, notes, text)
    return _error, (pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")), notes, text)


class _Reduced:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _uninitialised(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _error(pickled: bytes, notes: list[str], text: str) -> BaseException:
    error: BaseException = pickle.loads(pickled)
    error.__cause__ = WorkerTraceback(f"\n{text}")
    if notes:
        error.__notes__ = notes
    return error


ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
"""The workers already fill the cores, so torch and BLAS must start no pools of their own."""


def function_message(function: Callable[[Any], Any], executor: str) -> Message:
    """Loads as the function, and the tables that it reads."""
    tables: list[Table] = []  # filled while the function is pickled, and pickled after it
    try:
        return Message.of((function, tables), tables)
    except Exception as error:
        raise TypeError(
            f'executor="{executor}" sends the dataset and its steps to other processes, but they hold '
            f"something that cannot be pickled ({error}). Open files, locks and connections at first use "
            'in the worker, or pass executor="threads"'
        ) from error


def run(load: Callable[[], Callable[[Any], Any]], request: Message) -> Message:
    """The outcome of one call, for `result_of`."""
    try:
        function = load()
        _seed_globals(request.pickled)
        return Message.of((function(request.load()), None))
    except BaseException as error:  # a step that calls sys.exit is reported like any other
        return Message.of((None, error))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()


def result_of(outcome: Message) -> Any:
    result, error = outcome.load()
    if error is not None:
        raise error
    return result


def _seed_globals(request: bytes) -> None:
    """A loader's request holds its seed, epoch and positions, so no two batches share a global stream."""
    words = np.frombuffer(hashlib.blake2b(request, digest_size=48).digest(), "<u4").reshape(3, 4)
    random.seed(words[0].tobytes())
    np.random.seed(words[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int(words[2, 0]))
