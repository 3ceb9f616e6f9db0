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
from feedline.io import plugins

ONE_THREAD_ENV = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
"""The workers already fill the cores, so torch and BLAS must start no pools of their own."""
_MIN_OUT_OF_BAND_BYTES = 32 * 1024
_registry_lock = Lock()


class Message(NamedTuple):
    """A pickled value, with its large arrays kept out of band."""

    pickled: bytes
    blocks: Sequence[Array]
    """The arrays' bytes. Blocks that are aligned and writable become the loaded arrays, with no copy."""

    @classmethod
    def from_value(cls, value: object, tables: list[Table] | None = None) -> "Message":
        """Pickle a value, and append to `tables` every table that it holds."""
        blocks: list[Array] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _MIN_OUT_OF_BAND_BYTES:
                return True
            blocks.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        file = io.BytesIO()
        with _registry_lock, contextlib.ExitStack() as cleanup:
            pickler = _Pickler(file, protocol=5, buffer_callback=is_in_band)
            pickler.cleanup = cleanup
            pickler.tables = [] if tables is None else tables
            pickler.dump(value)
        return cls(file.getvalue(), blocks)

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.blocks)


def pickle_function(function: Callable[[Any], Any], executor: str) -> Message:
    """Return a message that loads as the function and a list of the tables that it reads."""
    tables: list[Table] = []  # filled while the function is pickled, and pickled after it
    try:
        return Message.from_value(_DeferredCall(_set_up, plugins.list_openers(), function, tables), tables)
    except Exception as error:
        raise TypeError(
            f'executor="{executor}" sends the dataset and its steps to other processes, but they hold '
            f"something that cannot be pickled ({error}). Open files, locks and connections at first use "
            'in the worker, or pass executor="threads"'
        ) from error


def _set_up(openers: plugins.Openers, function: Any, tables: list[Table]) -> tuple[Any, list[Table]]:
    """Give a worker its parent's Pillow plugins, which a script's main block may have registered."""
    plugins.register_openers(openers)
    return function, tables


def serve(load: Callable[[], Callable[[Any], Any]], request: Message) -> Message:
    """Call the function that `load` returns on a request, and return its result or error for `unpack_result`."""
    try:
        function = load()
        _seed_global_generators(request.pickled)
        return Message.from_value((function(request.load()), None))
    except BaseException as error:  # a step that calls sys.exit is reported like any other
        return Message.from_value((None, error))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()


def unpack_result(outcome: Message) -> Any:
    result, error = outcome.load()
    if error is not None:
        raise error
    return result


class WorkerTraceback(Exception):
    """The traceback of an error in a worker, which is attached as the error's cause."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    cleanup: contextlib.ExitStack
    tables: list[Table]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject and value.dtype.itemsize:
            return _reduce_array(value)
        if isinstance(value, BaseException):
            return _reduce_error(value)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Table):
            self.tables.append(value)
        elif isinstance(value, type | types.FunctionType):
            self._pickle_by_value_if_needed(value.__module__)
        return super().reducer_override(value)

    def _pickle_by_value_if_needed(self, name: str) -> None:
        """Pickle a module by value if workers could not import it, as cloudpickle does for `__main__`."""
        module = sys.modules.get(name)
        is_source = str(getattr(module, "__file__", "")).endswith(".py") and name != "__main__"
        if is_source and not _is_importable(name) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


@functools.cache
def _is_importable(name: str) -> bool:
    parent = name.rpartition(".")[0]
    if parent and not _is_importable(parent):
        return False
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    return any(finder.find_spec(name, path) for finder in sys.meta_path)


def _reduce_array(array: Array) -> tuple[Any, ...]:
    """Pickle an array with no copy. NumPy would copy transposed arrays and custom dtypes, and align nothing."""
    axes = list(range(array.ndim))
    if not array.flags.c_contiguous:
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    dense = np.asarray(array.transpose(axes), order="C")
    content = pickle.PickleBuffer(dense.reshape(-1).view(np.uint8).data)
    return _rebuild_array, (content, dense.dtype, dense.shape, axes)


def _rebuild_array(content: Any, dtype: np.dtype[Any], shape: tuple[int, ...], axes: list[int]) -> Array:
    array: Array = np.ndarray(shape, dtype, buffer=content)
    if not (array.flags.writeable and is_aligned(array)):
        aligned = aligned_empty(shape, dtype)
        aligned[...] = array
        array = aligned
    return array if axes == sorted(axes) else array.transpose(np.argsort(axes))


def _reduce_error(error: BaseException) -> tuple[Any, ...]:
    """Pickle an error in the first form that keeps its message, with its notes and the text of its traceback."""
    notes = list(getattr(error, "__notes__", []))
    text = "".join(traceback.format_exception(error)).rstrip()
    forms = (
        error,
        _DeferredCall(_rebuild_without_init, type(error), error.args, vars(error)),
        _DeferredCall(_rebuild_without_init, type(error), (str(error),), {}),
    )
    for form in forms:
        with contextlib.suppress(Exception):
            if str(pickle.loads(pickled := cloudpickle.dumps(form))) == str(error):
                return _rebuild_error, (pickled, notes, text)
    return _rebuild_error, (pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")), notes, text)


class _DeferredCall:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _rebuild_without_init(
    kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _rebuild_error(pickled: bytes, notes: list[str], text: str) -> BaseException:
    error: BaseException = pickle.loads(pickled)
    error.__cause__ = WorkerTraceback(f"\n{text}")
    if notes:
        error.__notes__ = notes
    return error


def _seed_global_generators(request: bytes) -> None:
    """Seed `random`, NumPy and torch from a request. It holds a seed, epoch and positions, so each batch differs."""
    words = np.frombuffer(hashlib.blake2b(request, digest_size=48).digest(), "<u4").reshape(3, 4)
    random.seed(words[0].tobytes())
    np.random.seed(words[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int(words[2, 0]))
