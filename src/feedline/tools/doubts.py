"""The doubts about labels that opening a dataset raises, as findings for a report."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feedline.sources.labels import DoubtfulLabels


@contextmanager
def doubts_of_labels() -> Iterator[list[str]]:
    """Other warnings are shown as usual."""
    doubts: list[str] = []
    show = warnings.showwarning

    def collect(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if isinstance(message, DoubtfulLabels):
            doubts.append(str(message))
        else:
            show(message, *arguments, **options)

    with warnings.catch_warnings(action="always", category=DoubtfulLabels):
        warnings.showwarning = collect
        yield doubts
