"""`Calls`: kernels that are planned in Python, and then run together without it."""

from collections.abc import Callable

import numpy as np

from feedline import kernels


class Calls:
    """Calls of `by_rows` kernels on the same rows. Each row goes through them all before the next begins.

    So the GIL is given up once, and what one kernel hands to the next needs the memory of one row.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._table = np.empty((16, kernels.calls.CALL_WORDS), np.int64)
        self._arguments: list[object] = []  # which the table points into
        self._owners: list[object] = []
        self._actions: list[Callable[[], None]] = []

    def add(self, kernel: Callable[..., None], *arguments: object) -> None:
        """Plan a call. Memory that its arguments name only by address must outlive it: see `keep`."""
        if (count := len(self._arguments)) == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        kernel(arguments, self._table[count])
        self._arguments.append(arguments)

    def keep(self, owner: object) -> None:
        """Keep some memory alive for as long as the calls."""
        self._owners.append(owner)

    def then(self, action: Callable[[], None]) -> None:
        """Plan some Python that needs every row's result."""
        self._actions.append(action)

    def run(self) -> None:
        """Make the calls, and then take the actions."""
        if self._arguments:
            kernels.rows.run_calls(self._table, len(self._arguments), 0, self.rows)
        while self._actions:  # they are dropped, since they may refer to this object
            self._actions.pop(0)()

    def run_row(self, row: int) -> None:
        """Make the calls for one row."""
        kernels.rows.run_calls(self._table, len(self._arguments), row, row + 1)


def run_kernel(
    kernel: Callable[..., None], *arguments: object, rows: int = 1, is_brief: bool = False
) -> None:
    """Run one `by_rows` kernel now. A brief one keeps the GIL, as `kernels.jit.with_gil` explains."""
    call = np.empty((1, kernels.calls.CALL_WORDS), np.int64)
    kernel(arguments, call[0])
    if is_brief:
        kernels.rows.run_brief_call(call[0], rows)
    else:
        kernels.rows.run_calls(call, 1, 0, rows)
