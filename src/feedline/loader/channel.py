"""Parcels over a socket. Arrays are read straight into the memory that the caller will own."""

import pickle
import socket
import struct

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.core.spec import Array
from feedline.loader.parcels import Parcel

_LENGTH = struct.Struct("<Q")
_WINDOW = 4 << 20


class Channel:
    """Either end raises `ConnectionError` once the other has gone."""

    def __init__(self, connection: socket.socket, buffers: Buffers) -> None:
        self._socket, self._buffers = connection, buffers
        connection.settimeout(None)  # whatever the program's default is
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _WINDOW)

    def send(self, parcel: Parcel) -> None:
        head = pickle.dumps((parcel.pickled, [len(block) for block in parcel.blocks]))
        self._socket.sendall(_LENGTH.pack(len(head)) + head)
        for block in parcel.blocks:
            self._socket.sendall(block.data)

    def receive(self) -> Parcel:
        (length,) = _LENGTH.unpack(self._filled(np.empty(_LENGTH.size, np.uint8)).data)
        pickled, sizes = pickle.loads(self._filled(np.empty(length, np.uint8)).data)
        return Parcel(pickled, [self._filled(self._buffers.empty((size,), np.uint8)) for size in sizes])

    def close(self) -> None:
        self._socket.close()

    def _filled(self, block: Array) -> Array:
        rest = block.data
        while rest:
            # Waiting for all of it takes the GIL back once, and not for each piece.
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other process has closed its end")
            rest = rest[count:]
        return block
