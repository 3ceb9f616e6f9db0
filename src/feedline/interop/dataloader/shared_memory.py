"""Sending batches from workers in shared memory that is used again.

torch makes a new segment for every tensor, and the system takes longer to supply its pages than we take to fill
them. Here a worker keeps slots, and the consumer marks one free when it drops its last view. Whatever does not fit
this goes torch's way.
"""

import contextlib
import ctypes
import io
import itertools
import mmap
import os
import pickle
import platform
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch

from feedline.core.spec import Array
from feedline.io.mapping import map_descriptor, populate

_HEADER = mmap.PAGESIZE  # bytes before a slot's data. The first is 1 while the consumer has it
_MIN_SLOT_BYTES = 2**16  # smaller tensors travel in the pipe
_MAX_IDLE_BATCHES = 16  # after which a slot that is not used, or not given back, is forgotten
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_inboxes: "weakref.WeakValueDictionary[int, Inbox]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_forks = 0


@dataclass
class _Mapped:
    """One process's map of a slot."""

    memory: Array
    touched: int = 0

    def lease(self, size: int) -> tuple[Array, torch.UntypedStorage]:
        """Return the start of the data as an array, and as a storage that keeps that array alive."""
        if size > self.touched:  # one call is several times quicker than a fault for each page
            populate(self.memory[: _HEADER + size])
            self.touched = size
        view = self.memory[_HEADER : _HEADER + size]
        return view, torch.from_numpy(view).untyped_storage()


@dataclass
class _Slot:
    number: int
    mapped: _Mapped
    descriptor: int
    close: "weakref.finalize[[int], _Mapped]"
    """Closes the descriptor, once the consumer has been sent it or the slot is dropped."""
    last_used: int = 0
    lease: Callable[[], Array | None] = lambda: None
    """A weak reference to the worker's own view."""


class Outbox:
    """A worker's slots."""

    def __init__(self, inbox: int, worker: int, batches_ahead: int) -> None:
        self._address, self._max_idle = (inbox, worker), batches_ahead + _MAX_IDLE_BATCHES
        self._slots: list[_Slot] = []
        self._free: defaultdict[int, list[_Slot]] | None = None
        """By capacity. They are looked for as late as possible, and once for a batch."""
        self._unsent: dict[int, _Slot] = {}
        """By address, those that a `collate_fn` has stacked into."""
        self._batches = 0

    def collate(self, function: Callable[[Any], Any], samples: Any) -> Any:
        """Call a `collate_fn`, while `default_collate` and `torch.stack` put their large results into slots."""
        allocate, stack = torch.UntypedStorage._new_shared, torch.stack

        def allocate_in_slot(size: int, *, device: Any = "cpu") -> Any:
            if torch.device(device).type != "cpu":
                return allocate(size, device=device)  # type: ignore[no-untyped-call]
            return self._allocate(size)

        def stack_in_slot(*arguments: Any, **keywords: Any) -> Any:
            is_plain = "out" not in keywords and [*arguments[1:], *keywords.values()] in ([], [0])
            if not (arguments and is_plain and _are_alike(tensors := arguments[0])):
                return stack(*arguments, **keywords)
            first, storage = tensors[0], self._allocate(len(tensors) * tensors[0].nbytes)
            return stack(tensors, out=first.new_empty(0).set_(storage, 0, (len(tensors), *first.shape)))

        torch.UntypedStorage._new_shared = staticmethod(allocate_in_slot)  # type: ignore[method-assign]
        torch.stack = stack_in_slot
        try:
            return function(samples)
        finally:
            del torch.UntypedStorage._new_shared
            torch.stack = stack

    def _allocate(self, size: int) -> torch.UntypedStorage:
        if size >= _MIN_SLOT_BYTES:
            with contextlib.suppress(OSError):
                slot, storage = self._take_slot(size)
                self._unsent[storage.data_ptr()] = slot
                return storage
        return _allocate_private(size)

    def pack(self, value: object) -> "Parcel":
        """Return something small that unpickles as `value` in the consumer's process."""
        file = io.BytesIO()
        sent: list[_Slot] = []
        try:
            _Pickler(file, lambda storage: self._place(storage, sent)).dump(value)
        finally:
            self._unsent.clear()
            self._free, self._batches = None, self._batches + 1
        self._slots = [slot for slot in self._slots if slot.last_used + self._max_idle >= self._batches]
        new = {
            slot.number: (DupFd(slot.descriptor), len(slot.mapped.memory))
            for slot in sent
            if slot.close.alive
        }
        for slot in sent:
            slot.mapped.memory[0] = 1
            slot.close()
        return Parcel(*self._address, new, [slot.number for slot in self._slots], file.getvalue())

    def _place(self, storage: torch.UntypedStorage, sent: list[_Slot]) -> Any:
        """Put a storage's bytes where the consumer can reach them, and return how to pickle it."""
        address, size = storage.data_ptr(), storage.nbytes()
        if size < _MIN_SLOT_BYTES:
            return _rebuild_small, (ctypes.string_at(address, size),)
        if not (slot := self._unsent.pop(address, None)):
            try:
                slot, copy = self._take_slot(size)
            except OSError:
                return NotImplemented
            ctypes.memmove(copy.data_ptr(), address, size)
        sent.append(slot)
        return _rebuild_from_slot, (*self._address, slot.number, size)

    def _take_slot(self, size: int) -> tuple[_Slot, torch.UntypedStorage]:
        if self._free is None:
            self._free = defaultdict(list)
            for slot in reversed(self._slots):
                if not slot.mapped.memory[0] and slot.lease() is None:
                    self._free[len(slot.mapped.memory) - _HEADER].append(slot)
        capacity = 1 << (size - 1).bit_length()  # pages that stay untouched cost nothing
        fitting = self._free[capacity] or self._free[2 * capacity]
        slot = fitting.pop() if fitting else self._make_slot(capacity)
        view, storage = slot.mapped.lease(size)
        slot.lease, slot.last_used = weakref.ref(view), self._batches
        return slot, storage

    def _make_slot(self, capacity: int) -> _Slot:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no anonymous files")
        descriptor = os.memfd_create("feedline-batch")
        try:
            os.ftruncate(descriptor, _HEADER + capacity)
            mapped = _Mapped(map_descriptor(descriptor, _HEADER + capacity, is_writable=True))
        except OSError:
            os.close(descriptor)
            raise
        self._slots.append(
            _Slot(next(_numbers), mapped, descriptor, weakref.finalize(mapped, os.close, descriptor))
        )
        return self._slots[-1]


def _are_alike(tensors: Any) -> bool:
    """Return whether these are large, plain and contiguous tensors of one shape and dtype, so that a stack is too."""
    if type(tensors) not in (list, tuple) or {*map(type, tensors)} != {torch.Tensor}:
        return False
    first = tensors[0]
    if torch._C._are_functorch_transforms_active():  # vmap cannot write into a given tensor
        return False
    if first.layout is not torch.strided or first.is_nested or len(tensors) * first.nbytes < _MIN_SLOT_BYTES:
        return False
    kind = first.shape, first.dtype, True, False, False
    return all(
        (each.shape, each.dtype, each.is_cpu, each.requires_grad, each.is_quantized) == kind
        and each.is_contiguous()
        for each in tensors
    )


class _Pickler(ForkingPickler):
    """Pickles as torch's queues do, except for the storages that `place` takes."""

    def __init__(self, file: io.BytesIO, place: Callable[[torch.UntypedStorage], Any]) -> None:
        super().__init__(file)
        self._place = place
        self._mostly_unused: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.UntypedStorage:
            is_ours = value.device.type == "cpu" and value.nbytes() and not value.is_shared()
            return (
                self._place(value)
                if is_ours and value.data_ptr() not in self._mostly_unused
                else NotImplemented
            )
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            # A slice of a dataset's tensor brings all of it along. torch shares that once, and we would copy it.
            with contextlib.suppress(RuntimeError):  # a subclass may have no storage
                storage = value.untyped_storage()
                if storage.nbytes() > 4 * value.nbytes + _MIN_SLOT_BYTES:
                    self._mostly_unused.add(storage.data_ptr())
        return NotImplemented


@dataclass
class Parcel:
    """A pickle that refers to slots, with what the consumer must learn of them."""

    inbox: int
    worker: int
    new_slots: dict[int, tuple[Any, int]]
    kept_slots: list[int]
    payload: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (*vars(self).values(),)


class Inbox:
    """The consumer's maps of its workers' slots. Tensors keep theirs after it has gone."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.slots: defaultdict[int, dict[int, _Mapped]] = defaultdict(dict)
        _inboxes[self.number] = self


def _unpack(inbox: int, worker: int, new: dict[int, tuple[Any, int]], kept: list[int], payload: bytes) -> Any:
    if inbox not in _inboxes:  # torch's pinning thread reads on while the iterator is collected
        return None
    slots = _inboxes[inbox].slots[worker]
    for number, (shared, size) in new.items():
        descriptor = shared.detach()
        try:
            slots[number] = _Mapped(map_descriptor(descriptor, size, is_writable=True))
        finally:
            os.close(descriptor)
    for number in slots.keys() - kept:
        del slots[number]
    return pickle.loads(payload)


def _allocate_private(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]


def _rebuild_small(content: bytes) -> torch.UntypedStorage:
    storage = _allocate_private(len(content))
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage


def _rebuild_from_slot(inbox: int, worker: int, number: int, size: int) -> torch.UntypedStorage:
    mapped = _inboxes[inbox].slots[worker][number]
    view, storage = mapped.lease(size)
    weakref.finalize(view, _release, mapped.memory, _forks).atexit = False
    return storage


def _release(memory: Array, forks: int) -> None:
    if forks == _forks:  # or else another process has inherited the tensor, and may still use it
        memory[0] = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def keep_freed_memory() -> None:
    """Stop glibc from giving each sample's memory back to the system. It is for workers, whose process is ours."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
