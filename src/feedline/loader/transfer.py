"""Sending arrays to a torch device. All that depends on CUDA's streams is here."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from feedline.batch.tensors import as_tensor
from feedline.core.spec import Array


def parse_device(value: Any) -> torch.device:
    if isinstance(value, bool) or not isinstance(value, str | int | torch.device):
        raise TypeError(f'device must be a torch.device, or a name such as "cuda:0", not {value!r}')
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"device={value!r} is not one that torch knows: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={value!r} is not available: torch {torch.__version__} finds {count} CUDA devices. "
            "Name one that it has, or leave device out"
        )
    return device


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def make_transfer(device: torch.device) -> "Transfer":
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)


class Transfer:
    """Sends arrays to a device that does its work in order, such as the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stage(self, array: Array) -> torch.Tensor:
        """Make a contiguous array ready to be sent. Any thread may call this."""
        return as_tensor(array)

    def send(self, values: Array | torch.Tensor) -> torch.Tensor:
        """Copy an array or a staged tensor to the device. Call it inside `use_side_stream`."""
        return (self.stage(values) if isinstance(values, np.ndarray) else values).to(self.device)

    def use_side_stream(self) -> AbstractContextManager[Any]:
        """Return a context in which queued work neither waits for the consumer's nor holds it up."""
        return contextlib.nullcontext()

    def record_event(self) -> Any:
        """Return an event that follows all the work queued on the side stream so far."""

    def hand_over(self, tensors: Iterable[torch.Tensor], event: Any) -> None:
        """Make tensors from before the event safe for the consumer to use and to drop."""


class CudaTransfer(Transfer):
    """Sends arrays through pinned memory, on a side stream. Three things could go wrong, and each has one guard.

    - Pinned memory is rewritten during its copy. It comes from torch's allocator, which notes an event at
      each asynchronous copy and withholds the block until that has passed.
    - The consumer reads too early. Its stream waits for the event that follows the batch, and for no more.
    - A batch is dropped while the consumer's kernels are still queued, and the side stream reuses its memory.
      `record_stream` withholds it until they have run.
    """

    def __init__(self, device: torch.device) -> None:
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(device)
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def stage(self, array: Array) -> torch.Tensor:
        tensor = as_tensor(array)
        with torch.cuda.device(self.device):  # a new thread would otherwise make a context on GPU 0
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        if array.size:  # torch's own copy would start a team of threads for each worker
            np.copyto(pinned.view(-1).view(torch.uint8).numpy(), array.reshape(-1).view(np.uint8))
        return pinned

    def send(self, values: Array | torch.Tensor) -> torch.Tensor:
        pinned = self.stage(values) if isinstance(values, np.ndarray) else values
        return pinned.to(self.device, non_blocking=True)

    @contextlib.contextmanager
    def use_side_stream(self) -> Iterator[None]:
        # Leaving a stream restores that of the device that was current, which would make a context on GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def record_event(self) -> Any:
        return self._stream.record_event()

    def hand_over(self, tensors: Iterable[torch.Tensor], event: Any) -> None:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(consumer)
