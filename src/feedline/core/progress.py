"""Telling the user why something takes long."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

DELAY_SECONDS = 2.0  # seconds before anything is shown


@contextlib.contextmanager
def show_progress_if_slow(why: str, title: str, total: int) -> Iterator[Callable[..., None]]:
    """If the block is slow, print `why` to stderr, with a progress bar if that is a terminal.

    Yields a function to call, from any thread, as each of the `total` items is done, or with a number of them.
    """
    done, finished = list[int](), threading.Event()

    def show() -> None:
        if DELAY_SECONDS and finished.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress

        print(why, file=sys.stderr)
        console = Console(stderr=True)
        if console.is_terminal:
            with Progress(console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task(title, total=total)
                while not finished.wait(0.1):
                    bar.update(task, completed=sum(done))

    thread = threading.Thread(target=show, name="feedline-progress", daemon=True)
    thread.start()
    try:
        yield lambda count=1: done.append(count)
    finally:
        finished.set()
        thread.join()
