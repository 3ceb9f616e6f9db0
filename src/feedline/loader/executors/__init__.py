"""Where a function runs: on the calling thread, in a worker process, or on a Ray cluster."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from feedline.core import checks
from feedline.loader.executors.base import BaseExecutor, Input, Output

Executor: TypeAlias = Literal["auto", "threads", "processes", "ray"]


def make_executor(
    executor: Executor, function: Callable[[Input], Output], workers: int, paths: Sequence[Path] = ()
) -> BaseExecutor[Input, Output]:
    """Build the named executor, or with no workers an inline one.

    Every Ray node must be able to read `paths`, and the tables that the function holds.

    "auto" is threads. Built-in steps release the GIL, and only users know whether their own steps still
    work when copied to another process, where their side effects would be lost without a sign.
    """
    if checks.require_choice("executor", executor, get_args(Executor)) in ("auto", "threads") or not workers:
        return BaseExecutor(function, workers)
    if executor == "processes":
        from feedline.loader.executors.processes import ProcessExecutor

        return ProcessExecutor(function, workers)
    from feedline.loader.executors.ray import RayExecutor

    return RayExecutor(function, workers, paths)
