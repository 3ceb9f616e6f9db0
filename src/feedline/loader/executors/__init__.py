"""Where a function runs: on the calling thread, in a worker process, or on a Ray cluster."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from feedline.core import checks
from feedline.loader.executors.base import Given, Made, Runner

Executor: TypeAlias = Literal["auto", "threads", "processes", "ray"]


def runner(
    executor: Executor, function: Callable[[Given], Made], workers: int, paths: Sequence[Path] = ()
) -> Runner[Given, Made]:
    """With no workers it is always inline. Every Ray node must see `paths`, and the function's tables.

    "auto" is threads. Built-in steps release the GIL, and only users know whether their own steps still
    work when copied to another process, where their side effects would be lost without a sign.
    """
    if checks.one_of("executor", executor, get_args(Executor)) in ("auto", "threads") or not workers:
        return Runner(function, workers)
    if executor == "processes":
        from feedline.loader.executors.processes import ProcessRunner

        return ProcessRunner(function, workers)
    from feedline.loader.executors.ray import RayRunner

    return RayRunner(function, workers, paths)
