"""Transforms: their base classes, the built-in ones, and how targets follow an image.

A direct call runs on the engine, which depends on the built-in transforms, so their base class cannot import it. It
is plugged in here, which runs however a transform arrives, even by unpickling in a worker process. So is the
translation of Albumentations' steps.
"""

import functools
from collections.abc import Callable
from typing import Any

from feedline.ops.step import Operation


def _call_directly(op: Operation, inputs: tuple[Any, ...], seed: int | None) -> tuple[Any, ...]:
    return _import_caller()(op, inputs, seed)


@functools.cache
def _import_caller() -> Callable[..., tuple[Any, ...]]:
    from feedline.engine.repeated_calls import call_transform

    return call_transform


def _from_albumentations(pipeline: Any) -> Operation:
    from feedline.interop.from_albumentations import translate

    return translate(pipeline)


Operation._call_directly, Operation._from_albumentations = _call_directly, _from_albumentations
