"""Transforms: their base classes, the built-in ones, and how targets follow an image.

Calls on tensors depend on many of the built-in transforms, so the base class cannot import them. They are plugged in
here, which runs however a transform arrives, even by unpickling in a worker process.
"""

from typing import Any

from feedline.batch.context import BatchContext
from feedline.ops.step import Operation


def _call_with_torch(op: Operation, inputs: tuple[Any, ...], context: BatchContext) -> tuple[Any, ...]:
    from feedline.ops.tensor_calls import call_transform  # imports torch

    return call_transform(op, inputs, context)


Operation._call_with_torch = _call_with_torch
