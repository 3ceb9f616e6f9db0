"""Worker processes that last as long as their executor.

They are new interpreters. A fork would copy locks that other threads hold, and CUDA and JAX do not survive it.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from feedline.batch.buffers import ALIGNMENT, Buffers
from feedline.io.append_log import ScratchFiles
from feedline.loader.executors import rpc
from feedline.loader.executors.base import BaseExecutor, Input, Output
from feedline.loader.executors.rpc import Message
from feedline.loader.executors.worker import Channel

# Ctrl-C reaches every process of a terminal, and is the parent's to handle.
_PROGRAM = """\
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:], sys.argv[:] = pickle.load(sys.stdin.buffer)
from feedline.loader.executors.worker import main
main(*pickle.load(sys.stdin.buffer))
"""


class ProcessExecutor(BaseExecutor[Input, Output]):
    """Runs the function in worker processes on this machine."""

    uses_threads = False

    def __init__(self, function: Callable[[Input], Output], workers: int) -> None:
        super().__init__(function, workers)
        self._pools = {os.getpid(): _Pool(function, workers)}

    def __call__(self, argument: Input) -> Output:
        if (process := os.getpid()) not in self._pools:  # a fork must not talk to its parent's workers
            self._pools.setdefault(process, _Pool(self.function, self.workers))
        result: Output = rpc.unpack_result(self._pools[process].call(Message.from_value(argument)))
        return result

    def describe(self) -> str:
        return f"on {self.workers} processes"

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.close()


class _Pool:
    """Starts each worker when it is first needed, and replaces one that has died. A file holds the function."""

    def __init__(self, function: Callable[[Any], Any], workers: int) -> None:
        self._file = ScratchFiles(1)
        self._extents: list[tuple[int, int]] = []
        message = rpc.pickle_function(function, "processes")
        with self._file.paths[0].open("wb") as file:
            for block in [memoryview(message.pickled), *(block.data for block in message.blocks)]:
                file.write(bytes(-file.tell() % ALIGNMENT))
                start = file.tell()
                self._extents.append((start, start + file.write(block)))
        self._buffers = Buffers(2 * workers + 6)
        self._started: set[_Worker] = set()
        self._idle: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()
        for _ in range(workers):
            self._idle.put(None)
        self.close = weakref.finalize(self, _stop_all, self._started, os.getpid())

    def call(self, request: Message) -> Message:
        worker = self._idle.get()
        try:
            if worker is None:
                worker = _Worker(self._buffers, self._file.paths[0], self._extents)
                self._started.add(worker)
            return worker.call(request)
        except BaseException:
            if worker:  # dead, or part of the way through a message
                self._started.discard(worker)
                worker.stop()
            worker = None
            raise
        finally:
            self._idle.put(worker)


def _stop_all(workers: set["_Worker"], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers.copy():
            worker.stop()


class _Worker:
    def __init__(self, buffers: Buffers, path: Path, extents: Sequence[tuple[int, int]]) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours, buffers)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                env=os.environ | rpc.ONE_THREAD_ENV,
                **_make_inheritance_options(theirs),
            )
            assert self._process.stdin
            with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:  # `call` reports it
                pickle.dump((sys.path, sys.argv), stdin)
                pickle.dump((os.getpid(), theirs.fileno(), path, extents), stdin)

    def call(self, request: Message) -> Message:
        try:
            self._channel.send(request)
            return self._channel.receive()
        except ConnectionError:
            raise RuntimeError(
                f"Worker process {self._process.pid} died: {self._describe_exit()}. The system kills processes when "
                "memory runs out: if so, use fewer workers. If a step crashes, workers=0 shows where"
            ) from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _describe_exit(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        if status >= 0:
            return f"it exited with status {status}"
        names = {known.value: known.name for known in signal.Signals}
        return f"it was killed by {names.get(-status, -status)}"


def _make_inheritance_options(connection: socket.socket) -> dict[str, Any]:
    """Return the arguments with which `Popen` gives a child this socket, under the same number."""
    if sys.platform == "win32":
        connection.set_inheritable(True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [connection.fileno()]})}
    return {"pass_fds": [connection.fileno()]}
