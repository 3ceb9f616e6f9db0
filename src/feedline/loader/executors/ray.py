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
from feedline.core.threads import GLANCE, NEVER, pause
from feedline.engine.source import Options, Table, loaded
from feedline.loader.executors import rpc
from feedline.loader.executors.base import Answer, Given, Made, Runner
from feedline.loader.executors.rpc import Message

_RETRIES, _ROWS_PROBED, _FUNCTIONS_KEPT = 3, 8, 4


class RayRunner(Runner[Given, Made]):
    on_threads = False

    def __init__(self, function: Callable[[Given], Made], workers: int, paths: Sequence[Path]) -> None:
        super().__init__(function, workers)
        ray = _connected()
        self._sent = _Sent(ray.put(rpc.function_message(function, "ray")))
        self._task = ray.remote(_call).options(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")
        self._nodes = [
            node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        ]
        self._errand = ray.remote(_run_errand)
        checks = self._on_nodes(ray.remote(_check_node), self._sent, list(paths))
        for outcome in ray.get(checks):
            rpc.result_of(outcome)

    def __call__(self, given: Given) -> Made:
        ray = import_extra("ray", extra="ray")
        try:
            made: Made = rpc.result_of(ray.get(self._task.remote(self._sent, Message.of(given))))
        except ray.exceptions.WorkerCrashedError as error:
            raise RuntimeError(
                f"A Ray worker died {_RETRIES + 1} times on the same work, so a step probably crashes it or "
                "uses up its memory. workers=0 shows where"
            ) from error
        return made

    def on_each_machine(
        self, errand: Callable[[threading.Event], Answer], stop: threading.Event
    ) -> list[Answer]:
        ray = import_extra("ray", extra="ray")
        # After a shutdown, any of Ray's calls would start it anew.
        tasks = self._on_nodes(self._errand, Message.of(errand)) if ray.is_initialized() else []
        try:
            while ray.is_initialized() and ray.wait(tasks, num_returns=len(tasks), timeout=0)[1]:
                pause(GLANCE, stop)
            return [*map(rpc.result_of, ray.get(tasks))] if ray.is_initialized() else []
        finally:
            for task in tasks if stop.is_set() and ray.is_initialized() else ():
                ray.cancel(task)

    def _on_nodes(self, task: Any, *arguments: object) -> list[Any]:
        on = import_extra("ray.util.scheduling_strategies", extra="ray").NodeAffinitySchedulingStrategy
        return [
            task.options(num_cpus=0, scheduling_strategy=on(node, soft=True)).remote(*arguments)
            for node in self._nodes
        ]

    def describe(self) -> str:
        return f"on Ray, {self.workers} tasks at a time over {len(self._nodes)} node(s)"


def _connected() -> Any:
    """Starting Ray opens ports and makes requests of its own, so that is left to the user."""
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
class _Sent:
    """A function in Ray's object store, which each worker fetches only once."""

    reference: Any = field(compare=False)
    token: str = field(default_factory=lambda: secrets.token_hex(16))


@functools.lru_cache(_FUNCTIONS_KEPT)
def _fetched(sent: _Sent) -> tuple[Callable[[Any], Any], list[Table]]:
    function, tables = import_extra("ray", extra="ray").get(sent.reference).load()
    return function, tables


def _call(sent: _Sent, request: Message) -> Message:
    return rpc.run(lambda: _fetched(sent)[0], request)


def _run_errand(errand: Message) -> Message:
    """Cancelling the task interrupts it, so it needs no `stop`."""
    return rpc.run(lambda: lambda _: errand.load()(NEVER), Message.of(None))


def _check_node(sent: _Sent, paths: Sequence[Path]) -> Message:
    return rpc.run(lambda: functools.partial(_check, sent), Message.of(paths))


def _check(sent: _Sent, paths: Sequence[Path]) -> None:
    node = f"The Ray node {socket.gethostname()}"
    try:
        for path in paths:
            path.stat()
        for table in _fetched(sent)[1]:
            _probe(table)
    except (OSError, DataError) as error:
        absent = any(isinstance(each, FileNotFoundError) for each in (error, error.__cause__))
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
    rows = np.unique(np.linspace(0, len(table) - 1, min(_ROWS_PROBED, len(table)), dtype=np.int64))
    for row in rows[:, None]:
        context = BatchContext(row, row, row, 0, label=lambda index: table.origin(index) or f"sample {index}")
        try:
            loaded(read, context)
            return
        except SampleError:
            if row == rows[-1]:
                raise
