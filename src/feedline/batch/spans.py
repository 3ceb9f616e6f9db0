"""Byte strings left where they lie, in a map of their file for instance, so that a kernel can read them."""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.gather import Deferred, take
from feedline.core.spec import Array


@dataclass(frozen=True)
class Spans(Deferred):
    """Whoever makes these has checked that each lies inside memory that `owner` keeps alive."""

    addresses: Array
    lengths: Array
    """int64, for each row."""
    owner: object

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "Spans":
        addresses = [np.frombuffer(string, np.uint8).ctypes.data for string in strings]
        return cls(np.array(addresses, np.int64), np.array([*map(len, strings)], np.int64), tuple(strings))

    @classmethod
    def joined(cls, strings: Sequence[bytes]) -> "Spans":
        """For short strings, which are quicker to copy than to find the address of."""
        memory, lengths = np.frombuffer(b"".join(strings), np.uint8), [*map(len, strings)]
        *addresses, _ = itertools.accumulate(lengths, initial=memory.ctypes.data)
        return cls(np.array(addresses, np.int64), np.array(lengths, np.int64), memory)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> bytes:
        return ctypes.string_at(int(self.addresses[row]), int(self.lengths[row]))

    def take(self, rows: Array) -> "Spans":
        return Spans(take(self.addresses, rows), take(self.lengths, rows), self.owner)

    def load(self, buffers: Buffers) -> list[bytes]:
        return [self[row] for row in range(len(self))]
