"""Transforms: their base classes, the built-in ones, and how targets follow an image.

A direct call runs on the engine, which depends on the built-in transforms, so their base class cannot import it. It
is plugged in here, which runs however a transform arrives, even by unpickling in a worker process. So is the
translation of Albumentations' steps.
"""

import sys
from typing import Any

from feedline.batch.context import BatchContext
from feedline.ops.step import KeyAllocator, Operation


def _call_directly(op: Operation, inputs: tuple[Any, ...], context: BatchContext) -> tuple[Any, ...]:
    if sys.modules.get("torch"):
        from feedline.engine.tensor_calls import call_transform

        return call_transform(op, inputs, context)
    from feedline.engine.direct_calls import call_on_columns

    return call_on_columns(op._bind(KeyAllocator()), inputs, context, [None] * len(inputs))


def _from_albumentations(pipeline: Any) -> Operation:
    from feedline.interop.from_albumentations import translate

    return translate(pipeline)


Operation._call_directly, Operation._from_albumentations = _call_directly, _from_albumentations
