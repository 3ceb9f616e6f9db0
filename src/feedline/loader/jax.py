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
from feedline.loader.output import OutputConverter, OutputOptions, map_arrays


class JaxOutput(OutputConverter):
    """Puts batches on a JAX device, or on a sharding that may span several ranks."""

    def __init__(self, pipeline: Pipeline, names: Sequence[str], options: OutputOptions) -> None:
        super().__init__(pipeline, names)
        self._device = _parse_device(options.device)
        self._always_full = options.always_full
        self._ranks_per_array = 1
        collation = options.collation
        unpadded = [name for name, layout in collation.objects.items() if layout.kind != "pad"]
        uneven = [*collation.listed, *unpadded]
        if uneven and isinstance(self._device, jax.sharding.Sharding):
            raise ValueError(
                f"A sharding splits stacked arrays, but collate leaves {format_list(uneven)} as lists, or flat. "
                'Use "pad", or name one device'
            )
        padded_to = [padding.to for padding in collation.padded.values()]
        self._sizes_vary = None in padded_to or any(
            layout.to is None for layout in collation.objects.values()
        )

    def start(self, world_size: int) -> None:
        is_global = isinstance(self._device, jax.sharding.Sharding) and not self._device.is_fully_addressable
        self._ranks_per_array = world_size if is_global else 1
        if self._ranks_per_array > 1 and not self._always_full:
            raise ValueError(
                "A sharding over several processes needs as many rows from each rank as from the others. "
                'Pass last="drop" or last="pad", and leave on_error="skip" out'
            )
        if self._ranks_per_array > 1 and self._sizes_vary:
            raise ValueError(
                "A sharding over several processes needs one size on every rank. Pad with fl.collate.Pad(to=size)"
            )

    def deliver(self, batches: Iterator[Batch], seed: int, epoch: int) -> Iterator[Batch]:
        for batch in batches:
            yield {
                name: map_arrays(partial(self._put_on_device, name), values) for name, values in batch.items()
            }

    def _put_on_device(self, name: str, values: Array) -> Any:
        values = _narrow_dtype(name, values)
        if self._ranks_per_array == 1:
            return jax.device_put(values, self._device)
        # Left to infer the shape, JAX would take the ranks' different rows for replicas of each other.
        shape = len(values) * self._ranks_per_array, *values.shape[1:]
        try:
            return jax.make_array_from_process_local_data(self._device, values, shape)  # type: ignore[no-untyped-call]
        except ValueError as error:
            error.add_note(
                f"The sharding given as device must split the first axis among {self._ranks_per_array} ranks"
            )
            raise

    def explain(self) -> list[str]:
        return ["as JAX arrays" + (f" on {self._device}" if self._device else "")]


def _parse_device(device: Any) -> Any:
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


def _narrow_dtype(name: str, values: Array) -> Array:
    """Narrow 64-bit numbers as JAX silently would, but raise if that loses more than a float's precision."""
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
