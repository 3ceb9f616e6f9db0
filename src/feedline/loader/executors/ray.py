"""Workers on a Ray cluster.

Each call is a task. Ray retries one whose worker or node dies, and an idle loader holds none of the cluster's CPUs.
"""

import functools
import math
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
        self._task = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES, scheduling_strategy="SPREAD")(_call)
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self._nodes = sorted(nodes, key=lambda node: node["NodeID"])
        self.machines = [
            machine
            for machine, node in enumerate(self._nodes)
            for _ in range(math.ceil(node["Resources"]["CPU"]))
        ]
        self._side_task, check = ray.remote(_run_task), ray.remote(_check_node)
        checks = [
            self._pin(check, machine, 0).remote(self._shared, list(paths)) for machine in range(len(nodes))
        ]
        for outcome in ray.get(checks):
            rpc.unpack_result(outcome)

    def __call__(self, argument: Input) -> Output:
        return self._wait_for(self._task, argument)

    def call_on(self, machine: int, argument: Input) -> Output:
        return self._wait_for(self._pin(self._task, machine, 1), argument)

    def _wait_for(self, task: Any, argument: Input) -> Output:
        ray = import_extra("ray", extra="ray")
        try:
            result: Output = rpc.unpack_result(
                ray.get(task.remote(self._shared, Message.from_value(argument)))
            )
        except ray.exceptions.WorkerCrashedError as error:
            raise RuntimeError(
                f"A Ray worker died {_MAX_RETRIES + 1} times on the same work, so a step probably crashes it or "
                "uses up its memory. workers=0 shows where"
            ) from error
        return result

    def run_beside_workers(
        self, machine: int, task: Callable[[threading.Event], TaskOutput], stop: threading.Event
    ) -> TaskOutput | None:
        ray = import_extra("ray", extra="ray")
        if not ray.is_initialized():  # after a shutdown, any of Ray's calls would start it anew
            return None
        pending = self._pin(self._side_task, machine, 0).remote(Message.from_value(task))
        try:
            while ray.is_initialized() and ray.wait([pending], timeout=0)[1]:
                pause(POLL_SECONDS, stop)
            result: TaskOutput | None = rpc.unpack_result(ray.get(pending)) if ray.is_initialized() else None
        finally:
            if stop.is_set() and ray.is_initialized():
                ray.cancel(pending)
        return result

    def _pin(self, task: Any, machine: int, cpus: int) -> Any:
        affinity = import_extra("ray.util.scheduling_strategies", extra="ray").NodeAffinitySchedulingStrategy
        return task.options(
            num_cpus=cpus, scheduling_strategy=affinity(self._nodes[machine]["NodeID"], soft=True)
        )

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
