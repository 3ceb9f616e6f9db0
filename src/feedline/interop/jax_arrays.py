"""Batches as JAX arrays. On the CPU they share the batch's memory, which is why that is aligned."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.interop.delivery import Delivery
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Batch


class JaxDelivery(Delivery):
    def __init__(self, pipeline: Pipeline, names: Sequence[str], device: Any) -> None:
        super().__init__(pipeline, names)
        self._device = _checked(device)

    def delivered(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        for batch in batches:
            yield {
                name: values
                if isinstance(values, list)
                else jax.device_put(_held(name, values), self._device)
                for name, values in batch.items()
            }

    def explain(self) -> list[str]:
        return ["as JAX arrays" + (f" on {self._device}" if self._device else "")]


def _checked(device: Any) -> Any:
    if isinstance(device, str):
        try:
            return jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise ValueError(f"device={device!r} is not a platform that JAX has here: {error}") from None
    if device is not None and not isinstance(device, (jax.Device, jax.sharding.Sharding)):
        raise TypeError(
            f'device must be a JAX device, a sharding or a platform such as "gpu", not {device!r}'
        )
    return device


def _held(name: str, values: Array) -> Array:
    """JAX narrows 64-bit numbers without a word. That may cost a float its precision, but nothing more."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(values.dtype))
    if dtype == values.dtype:
        return values
    with np.errstate(over="ignore"):
        narrowed = values.astype(dtype)
    lost = narrowed != values if dtype.kind in "iu" else np.isinf(narrowed) & np.isfinite(values)
    if lost.any():
        raise DataError(
            f"The {values.dtype} column {name!r} holds {values[lost][0]}, which does not fit JAX's {dtype}. "
            'Call jax.config.update("jax_enable_x64", True), or leave the column out'
        )
    return narrowed
