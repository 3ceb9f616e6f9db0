"""The terminal. Markup is off, so a file's name is printed as it is."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from feedline.core.errors import printable


class _Terminal(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """An escape sequence in a name is shown, not obeyed, and so is a letter that the encoding lacks."""
        safe = "\n".join(map(printable, text.split("\n"))).encode(self.encoding, "backslashreplace")
        return super().render_str(safe.decode(self.encoding), **options)


out = _Terminal(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Terminal(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. Yields the function that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)
