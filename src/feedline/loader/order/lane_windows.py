"""One pass through a source, cut into lanes that are each shuffled a few blocks at a time."""

from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.deferred import take
from feedline.batch.draws import Draws, permuted
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.plan.source import BlockLayout

NEIGHBOURS = 256


class LaneWindows(NamedTuple):
    """A place counts through the lanes, laid end to end. A piece is the part of a block that is in one lane."""

    windows: Array
    starts: Array
    """The place at which each window and each piece starts, and then the end."""
    firsts: Array
    """Where each piece is stored."""
    stored_rows: Array | None
    key: int

    @classmethod
    def of(cls, layout: BlockLayout, edges: Array, window: int, key: int) -> "LaneWindows":
        """Shuffle the files, and cut their rows into lanes at `edges`."""
        sizes, files, stored_rows = layout
        blocks = _shuffled(len(sizes), key, "blocks")
        blocks = blocks[np.argsort(_shuffled(files.max() + 1, key, "files")[files[blocks]], kind="stable")]
        block_starts = np.r_[0, np.cumsum(sizes[blocks])]
        cuts = np.union1d(block_starts, edges)
        owners, lanes = (np.searchsorted(each, cuts[:-1], side="right") - 1 for each in (block_starts, edges))
        firsts = (np.cumsum(sizes) - sizes)[blocks[owners]] + cuts[:-1] - block_starts[owners]
        pieces, opens_window = _in_windows(lanes, files[blocks[owners]], window, key)
        starts = np.r_[0, np.cumsum(np.diff(cuts)[pieces])]
        return cls(starts[np.r_[opens_window, True]], starts, firsts[pieces], stored_rows, key)

    def rows(self, places: Array) -> Array:
        out = np.empty(len(places), np.int64)
        kernels.orders.windowed(out, places, self.windows, self.starts, self.firsts, self.key)
        return out if self.stored_rows is None else take(self.stored_rows, out)

    def neighbours(self, places: Array) -> Array:
        """For each place, its own row and then random ones of its window."""
        windows = np.searchsorted(self.windows, places, side="right").repeat(NEIGHBOURS)
        start, stop = self.windows[windows - 1], self.windows[windows]
        numbers = (places[:, None] * NEIGHBOURS + np.arange(NEIGHBOURS)).ravel()
        drawn = start + Draws(key_of("neighbours", self.key), numbers).integers(0, stop - start)
        drawn[::NEIGHBOURS] = places
        return self.rows(drawn).reshape(-1, NEIGHBOURS)


def _in_windows(lanes: Array, files: Array, window: int, key: int) -> tuple[Array, Array]:
    """The order of the pieces, and which of those open a window."""
    # Odd lanes run backwards, so that two lanes need the file that they share at the same time.
    pieces = np.lexsort((np.arange(len(lanes)) * np.where(lanes % 2, -1, 1), lanes))
    opens_lane = _changes(lanes)
    opens_file = opens_lane | _changes(files[pieces])
    turns = _counted(opens_file, opens_lane)
    # Long lanes move on to their next files at different times, which evens out the fetching.
    turns += lanes % window * (np.bincount(lanes, opens_file)[lanes] > window)
    opens_group = opens_lane | _changes(turns // window)
    pieces = pieces[np.lexsort((_shuffled(len(pieces), key, "pieces"), np.cumsum(opens_group)))]
    return pieces, _counted(np.ones(len(pieces), bool), opens_group) % window == 0


def _shuffled(count: int, key: int, purpose: str) -> Array:
    return permuted(np.arange(count), int(count), key_of(purpose, key))


def _changes(values: Array) -> Array:
    return np.asarray(np.diff(values, prepend=-1) != 0)


def _counted(marks: Array, restarts: Array) -> Array:
    """How many marks have come since the last restart, not counting its own."""
    totals = np.cumsum(marks)
    return np.asarray(totals - totals[restarts][np.cumsum(restarts) - 1])
