"""Holding Ctrl-C back from code that it would leave locked or half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends, or at once if it is pressed again.

    A lock that is written in Python, as Numba's and filelock's are, stays locked if `KeyboardInterrupt` is
    raised while it is being taken or released.
    """
    is_main = threading.current_thread() is threading.main_thread()  # the only one that handlers run on
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            held.clear()
            handler(number, frame)
        else:
            held.append(frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())
