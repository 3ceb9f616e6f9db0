"""Workers on a Ray cluster.

Each call is a task. Ray retries one whose worker or node dies, and an idle loader holds none of the cluster's CPUs.
"""

import functools
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, SampleError
from feedline.core.imports import import_extra
from feedline.core.threads import NEVER_STOP, POLL_SECONDS, pause
from feedline.engine.source import Options, Table, load_columns
from feedline.loader.executors import rpc
from feedline.loader.executors.base import BaseExecutor, Input, Output, TaskOutput
from feedline.loader.executors.rpc import Message

_MAX_RETRIES, _MAX_PROBED_ROWS, _MAX_CACHED_FUNCTIONS = 3, 8, 4


class RayExecutor(BaseExecutor[Input, Output]):
    """Runs the function as Ray tasks, once every node has shown that it can read the data."""

    uses_threads = False

    def __init__(self, function: Callable[[Input], Output], workers: int, paths: Sequence[Path]) -> None:
        super().__init__(function, workers)
        ray = _connect()
        self._shared = _SharedFunction(ray.put(rpc.pickle_function(function, "ray")))
        self._task = ray.remote(_call).options(
            num_cpus=1, max_retries=_MAX_RETRIES, scheduling_strategy="SPREAD"
        )
        self._nodes = [
            node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        ]
        self._side_task = ray.remote(_run_task)
        checks = self._submit_to_each_node(ray.remote(_check_node), self._shared, list(paths))
        for outcome in ray.get(checks):
            rpc.unpack_result(outcome)

    def __call__(self, argument: Input) -> Output:
        ray = import_extra("ray", extra="ray")
        try:
            result: Output = rpc.unpack_result(
                ray.get(self._task.remote(self._shared, Message.from_value(argument)))
            )
        except ray.exceptions.WorkerCrashedError as error:
            raise RuntimeError(
                f"A Ray worker died {_MAX_RETRIES + 1} times on the same work, so a step probably crashes it or "
                "uses up its memory. workers=0 shows where"
            ) from error
        return result

    def run_on_each_machine(
        self, task: Callable[[threading.Event], TaskOutput], stop: threading.Event
    ) -> list[TaskOutput]:
        ray = import_extra("ray", extra="ray")
        # After a shutdown, any of Ray's calls would start it anew.
        pending = (
            self._submit_to_each_node(self._side_task, Message.from_value(task))
            if ray.is_initialized()
            else []
        )
        try:
            while ray.is_initialized() and ray.wait(pending, num_returns=len(pending), timeout=0)[1]:
                pause(POLL_SECONDS, stop)
            return [*map(rpc.unpack_result, ray.get(pending))] if ray.is_initialized() else []
        finally:
            if stop.is_set() and ray.is_initialized():
                for reference in pending:
                    ray.cancel(reference)

    def _submit_to_each_node(self, task: Any, *arguments: object) -> list[Any]:
        affinity = import_extra("ray.util.scheduling_strategies", extra="ray").NodeAffinitySchedulingStrategy
        return [
            task.options(num_cpus=0, scheduling_strategy=affinity(node, soft=True)).remote(*arguments)
            for node in self._nodes
        ]

    def describe(self) -> str:
        return f"on Ray, {self.workers} tasks at a time over {len(self._nodes)} node(s)"


def _connect() -> Any:
    """Connect to a running Ray. Starting one opens ports and makes requests, so that is left to the user."""
    ray = import_extra("ray", extra="ray")
    if not ray.is_initialized():
        try:
            ray.init(address="auto")
        except ConnectionError as error:
            raise ConnectionError(
                'executor="ray" found no running Ray. Call ray.init() first, set RAY_ADDRESS, or run: '
                "ray start --head"
            ) from error
    return ray


@dataclass(frozen=True)
class _SharedFunction:
    """A function in Ray's object store, which each worker fetches only once."""

    reference: Any = field(compare=False)
    token: str = field(default_factory=lambda: secrets.token_hex(16))


@functools.lru_cache(_MAX_CACHED_FUNCTIONS)
def _fetch_function(shared: _SharedFunction) -> tuple[Callable[[Any], Any], list[Table]]:
    function, tables = import_extra("ray", extra="ray").get(shared.reference).load()
    return function, tables


def _call(shared: _SharedFunction, request: Message) -> Message:
    return rpc.serve(lambda: _fetch_function(shared)[0], request)


def _run_task(task: Message) -> Message:
    # Cancelling a Ray task interrupts it, so it needs no `stop`.
    return rpc.serve(lambda: lambda _: task.load()(NEVER_STOP), Message.from_value(None))


def _check_node(shared: _SharedFunction, paths: Sequence[Path]) -> Message:
    return rpc.serve(lambda: functools.partial(_check_data, shared), Message.from_value(paths))


def _check_data(shared: _SharedFunction, paths: Sequence[Path]) -> None:
    node = f"The Ray node {socket.gethostname()}"
    try:
        for path in paths:
            path.stat()
        for table in _fetch_function(shared)[1]:
            _probe(table)
    except (OSError, DataError) as error:
        absent = isinstance(error, FileNotFoundError) or isinstance(error.__cause__, FileNotFoundError)
        raise (FileNotFoundError if absent else DataError)(
            f"{node} cannot read the data: {str(error).rstrip('.')}. Every node needs the same files at the "
            "same paths, as on a shared file system"
        ) from error
    except ImportError as error:
        raise ImportError(
            f"{node} lacks code that the dataset needs: {error}. Install it there, or send it with "
            "ray.init(runtime_env=...)"
        ) from error


def _probe(table: Table) -> None:
    """Read rows from all over a table until one works. A few bad ones are for `on_error` to deal with."""
    read = table.reader(list(table.columns), Options())
    rows = np.unique(np.linspace(0, len(table) - 1, min(_MAX_PROBED_ROWS, len(table)), dtype=np.int64))
    for row in rows[:, None]:
        context = BatchContext(row, row, row, 0, label=lambda index: table.origin(index) or f"sample {index}")
        try:
            load_columns(read, context)
            return
        except SampleError:
            if row == rows[-1]:
                raise
