"""The main program of a worker process. It never imports the user's script, which so needs no guard."""

import contextlib
import functools
import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from feedline.batch.buffers import Buffers
from feedline.loader import errands
from feedline.loader.channel import Channel
from feedline.loader.parcels import Parcel

_SECONDS_BETWEEN_LOOKS = 0.25


def main(parent: int, handle: int, path: Path, extents: Sequence[tuple[int, int]]) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    connection = socket.socket(fileno=handle)
    # Were a step's own child to hold this end open, the parent would not see us die.
    connection.set_inheritable(False)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=connection.close)
    channel = Channel(connection, Buffers())
    load = functools.cache(lambda: _function(path, extents))
    with contextlib.suppress(ConnectionError):
        while True:
            channel.send(errands.run(load, channel.receive()))
    os._exit(0)


def _function(path: Path, extents: Sequence[tuple[int, int]]) -> Callable[[Any], Any]:
    """Its arrays stay in the file, where all workers share each page that none of them writes to."""
    with path.open("rb") as file:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    pickled, *blocks = (content[start:stop] for start, stop in extents)
    function: Callable[[Any], Any] = Parcel(pickled.tobytes(), blocks).opened()[0]
    return function


def _end_with(parent: int) -> None:
    """An idle worker learns of its parent's death from the socket, but one in a long step would not."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)
