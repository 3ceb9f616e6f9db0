"""A worker process, and the channel to it. It never imports the user's script, which so needs no guard."""

import contextlib
import functools
import mmap
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.core.spec import Array
from feedline.core.threads import exit_with_parent
from feedline.loader.executors import rpc
from feedline.loader.executors.rpc import Message

_LENGTH = struct.Struct("<Q")
_SEND_BUFFER_BYTES = 4 << 20


class Channel:
    """Sends messages over a socket. Either end raises `ConnectionError` once the other has gone."""

    def __init__(self, connection: socket.socket, buffers: Buffers) -> None:
        self._socket, self._buffers = connection, buffers
        connection.settimeout(None)  # whatever the program's default is
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    def send(self, message: Message) -> None:
        head = pickle.dumps((message.pickled, [len(block) for block in message.blocks]))
        self._socket.sendall(_LENGTH.pack(len(head)) + head)
        for block in message.blocks:
            self._socket.sendall(block.data)

    def receive(self) -> Message:
        (length,) = _LENGTH.unpack(self._read_into(np.empty(_LENGTH.size, np.uint8)).data)
        pickled, sizes = pickle.loads(self._read_into(np.empty(length, np.uint8)).data)
        return Message(pickled, [self._read_into(self._buffers.empty((size,), np.uint8)) for size in sizes])

    def close(self) -> None:
        self._socket.close()

    def _read_into(self, block: Array) -> Array:
        rest = block.data
        while rest:
            # Waiting for all of it takes the GIL back once, and not for each piece.
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other process has closed its end")
            rest = rest[count:]
        return block


def main(parent: int, handle: int, path: Path, extents: Sequence[tuple[int, int]]) -> None:
    """Serve calls on the inherited socket `handle` until the parent closes it or ends."""
    threading.Thread(target=exit_with_parent, args=(parent,), daemon=True).start()
    connection = socket.socket(fileno=handle)
    # Were a step's own child to hold this end open, the parent would not see us die.
    connection.set_inheritable(False)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=connection.close)
    channel = Channel(connection, Buffers())
    load = functools.cache(lambda: _load_function(path, extents))
    with contextlib.suppress(ConnectionError):
        while True:
            channel.send(rpc.serve(load, channel.receive()))
    os._exit(0)


def _load_function(path: Path, extents: Sequence[tuple[int, int]]) -> Callable[[Any], Any]:
    """Load the function. Its arrays stay in the file, where workers share each page that none of them writes to."""
    with path.open("rb") as file:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    pickled, *blocks = (content[start:stop] for start, stop in extents)
    function: Callable[[Any], Any] = Message(pickled.tobytes(), blocks).load()[0]
    return function
