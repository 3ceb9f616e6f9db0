"""The entry of a direct call, which notices calls that repeat on images of one size and draws ahead for them."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.batch.context import BatchContext, make_seed
from feedline.batch.user_values import as_sample, infer_layout, is_pil, is_tensor, to_pil
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout, Spec
from feedline.engine.direct_calls import are_built_in, call_on_columns
from feedline.engine.draw_ahead import DrawnAhead
from feedline.engine.planner import plan_stages
from feedline.engine.source import Options
from feedline.kernels.compiling import background
from feedline.ops.step import KeyAllocator, Operation, infer_chain, no_example

_MAX_REPEATS = 32  # each may hold a few megabytes
_CALLS_BEFORE_PLANNING = 8


@dataclass
class _Repeat:
    """The latest unseeded calls of a transform, which all took one image of one kind."""

    op: Operation
    kind: object
    count: int = 0
    ahead: DrawnAhead | None = None
    wrap: Callable[[Array], Any] = np.asarray
    """Gives a result the type that the usual route gave."""


_repeats: dict[int, _Repeat] = {}


def call_transform(op: Operation, inputs: tuple[Any, ...], seed: int | None) -> tuple[Any, ...]:
    """Make a direct call. Where one is like those before it, its draws were made ahead."""
    kind = _describe_image(inputs[0]) if seed is None and len(inputs) == 1 else None
    if kind is None:
        return _call_once(op, inputs, seed)
    if not (repeat := _repeats.get(id(op))) or repeat.kind != kind:
        if len(_repeats) >= _MAX_REPEATS:
            _repeats.clear()
        repeat = _repeats[id(op)] = _Repeat(op, kind)
    if (
        repeat.ahead
        and repeat.ahead.is_possible
        and (result := repeat.ahead(_to_pixels(inputs[0]))) is not None
    ):
        return (repeat.wrap(result),)
    results = _call_once(op, inputs, seed)
    repeat.count += 1
    if repeat.count % _CALLS_BEFORE_PLANNING == 0 and not repeat.ahead and len(results) == 1:
        ahead = _plan_ahead(op, inputs[0], results[0])
        if background.are_scheduled_ready():
            repeat.wrap, repeat.ahead = _find_wrapper(results[0]) or np.asarray, ahead
    return results


def _call_once(op: Operation, inputs: tuple[Any, ...], seed: int | None) -> tuple[Any, ...]:
    context = BatchContext.for_direct_call(make_seed() if seed is None else seed)
    if sys.modules.get("torch"):
        from feedline.engine.tensor_calls import call_with_tensors

        return call_with_tensors(op, inputs, context)
    return call_on_columns(op._bind(KeyAllocator()), inputs, context, [None] * len(inputs))


def _describe_image(value: Any) -> object:
    """Return all that decides the route of a plain image, or None for any other value."""
    kind, imports = type(value), ("torch" in sys.modules, "torchvision.tv_tensors" in sys.modules)
    if kind is np.ndarray:
        return (kind, value.shape, value.dtype, imports) if value.ndim == 3 else None
    if is_tensor(value):
        return (
            (kind, value.shape, value.dtype, imports)
            if value.ndim == 3 and value.is_cpu and not value.requires_grad
            else None
        )
    return (value.mode, value.size, imports) if is_pil(value) else None


def _to_pixels(image: Any) -> Any:
    return image if type(image) is np.ndarray else image.numpy() if is_tensor(image) else as_sample(image)


def _plan_ahead(op: Operation, image: Any, example: Any) -> DrawnAhead:
    """Plan calls on such images, if that gives what the usual route has just given as `example`."""
    steps = op._bind(KeyAllocator())
    if _find_wrapper(image) and _find_wrapper(example) and are_built_in(steps):
        with contextlib.suppress(DataError, TypeError):  # NumPy lacks some of torch's dtypes
            pixels, result = _to_pixels(image), _to_pixels(example)
            spec = Spec(pixels.dtype, pixels.shape, _guess_layout(image))
            steps = infer_chain(steps, (spec,), no_example)
            outputs = [(output.dtype, output.shape) for step in steps[-1:] for output in step.outputs]
            # A PIL image that becomes a tensor gets its channels first. Equal sides would hide that.
            if outputs == [(result.dtype, result.shape)] and result.shape[0] != result.shape[-1]:
                return DrawnAhead(plan_stages(steps, Options(exact=True)), spec)
    return DrawnAhead((), Spec(np.uint8))


def _guess_layout(image: Any) -> Layout | None:
    if not is_tensor(image):
        return infer_layout(image)
    from feedline.engine.tensor_calls import guess_image_layout

    return guess_image_layout(image)


def _find_wrapper(image: Any) -> Callable[[Array], Any] | None:
    """Return what makes an array into the type of this image, or None if it is no plain image."""
    torch, tv_tensors = sys.modules.get("torch"), sys.modules.get("torchvision.tv_tensors")
    wrappers: dict[type, Callable[[Array], Any]] = {np.ndarray: np.asarray}
    if torch:
        wrappers[torch.Tensor] = torch.from_numpy
        if tv_tensors:
            wrappers[tv_tensors.Image] = lambda pixels: torch.from_numpy(pixels).as_subclass(tv_tensors.Image)
    return to_pil if is_pil(image) else wrappers.get(type(image))
