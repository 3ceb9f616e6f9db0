"""Batches as JAX arrays. On the CPU they share the batch's memory, which is why that is aligned."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch
from feedline.loader.output import Destination, OutputConverter, each_array


class JaxOutput(OutputConverter):
    def __init__(self, pipeline: Pipeline, names: Sequence[str], destination: Destination) -> None:
        super().__init__(pipeline, names)
        self._device, self._always_full = _checked(destination.device), destination.always_full
        self._parts = 1  # how many ranks' batches make one array
        collation = destination.collation
        uneven = [
            *collation.listed,
            *(name for name, each in collation.objects.items() if each.kind != "pad"),
        ]
        if uneven and isinstance(self._device, jax.sharding.Sharding):
            raise ValueError(
                f"A sharding splits stacked arrays, but collate leaves {format_list(uneven)} as lists, or flat. "
                'Use "pad", or name one device'
            )
        self._sizes_vary = None in [each.to for each in collation.padded.values()] + [
            each.to for each in collation.objects.values()
        ]

    def begin(self, world_size: int) -> None:
        is_global = isinstance(self._device, jax.sharding.Sharding) and not self._device.is_fully_addressable
        self._parts = world_size if is_global else 1
        if self._parts > 1 and not self._always_full:
            raise ValueError(
                "A sharding over several processes needs as many rows from each rank as from the others. "
                'Pass last="drop" or last="pad", and leave on_error="skip" out'
            )
        if self._parts > 1 and self._sizes_vary:
            raise ValueError(
                "A sharding over several processes needs one size on every rank. Pad with fl.collate.Pad(to=size)"
            )

    def delivered(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        for batch in batches:
            yield {name: each_array(partial(self._placed, name), values) for name, values in batch.items()}

    def _placed(self, name: str, values: Array) -> Any:
        values = _held(name, values)
        if self._parts == 1:
            return jax.device_put(values, self._device)
        # Left to infer the shape, JAX would take the ranks' different rows for replicas of each other.
        shape = len(values) * self._parts, *values.shape[1:]
        try:
            return jax.make_array_from_process_local_data(self._device, values, shape)  # type: ignore[no-untyped-call]
        except ValueError as error:
            error.add_note(
                f"The sharding given as device must split the first axis among {self._parts} ranks"
            )
            raise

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
