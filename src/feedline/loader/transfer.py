"""Sending arrays to a torch device. All that depends on CUDA's streams is here."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from feedline.batch.tensors import as_tensor
from feedline.core.spec import Array


def checked_device(given: Any) -> torch.device:
    if isinstance(given, bool) or not isinstance(given, str | int | torch.device):
        raise TypeError(f'device must be a torch.device, or a name such as "cuda:0", not {given!r}')
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except RuntimeError as error:
        raise ValueError(f"device={given!r} is not one that torch knows: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={given!r} is not available: torch {torch.__version__} finds {count} CUDA devices. "
            "Name one that it has, or leave device out"
        )
    return device


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def transfer_to(device: torch.device) -> "Transfer":
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)


class Transfer:
    """For a device that does its work in the order given, such as the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def staged(self, array: Array) -> torch.Tensor:
        """A contiguous array, ready to be sent. Any thread may call this."""
        return as_tensor(array)

    def send(self, values: Array | torch.Tensor) -> torch.Tensor:
        """An array or a staged tensor, on the device. Call it inside `aside`."""
        return (self.staged(values) if isinstance(values, np.ndarray) else values).to(self.device)

    def aside(self) -> AbstractContextManager[Any]:
        """Work queued inside does not wait for the consumer's, nor hold it up."""
        return contextlib.nullcontext()

    def mark(self) -> Any:
        """Stands for all the work queued aside so far."""

    def hand_over(self, tensors: Iterable[torch.Tensor], mark: Any) -> None:
        """Make tensors from before the mark safe for the consumer to use and to drop."""


class CudaTransfer(Transfer):
    """Pinned memory and a side stream. Three things could go wrong, and each has one guard.

    - Pinned memory is rewritten during its copy. It comes from torch's allocator, which notes an event at
      each asynchronous copy and withholds the block until that has passed.
    - The consumer reads too early. Its stream waits for the event that follows the batch, and for no more.
    - A batch is dropped while the consumer's kernels are still queued, and the side stream reuses its memory.
      `record_stream` withholds it until they have run.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(
            torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        )
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def staged(self, array: Array) -> torch.Tensor:
        like = as_tensor(array)
        with torch.cuda.device(self.device):  # a new thread would otherwise make a context on GPU 0
            pinned = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
        if array.size:  # torch's own copy would start a team of threads for each worker
            np.copyto(pinned.view(-1).view(torch.uint8).numpy(), array.reshape(-1).view(np.uint8))
        return pinned

    def send(self, values: Array | torch.Tensor) -> torch.Tensor:
        pinned = self.staged(values) if isinstance(values, np.ndarray) else values
        return pinned.to(self.device, non_blocking=True)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        # Leaving a stream restores that of the device that was current, which would make a context on GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def mark(self) -> Any:
        return self._stream.record_event()

    def hand_over(self, tensors: Iterable[torch.Tensor], mark: Any) -> None:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(mark)
        for tensor in tensors:
            tensor.record_stream(consumer)
