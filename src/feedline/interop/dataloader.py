"""A subclass of torch's DataLoader that uses feedline's engine wherever that gives what torch would."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.core import checks
from feedline.core.errors import warn
from feedline.core.machine import count_usable_cpus
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.interop.torch_engine import (
    DatasetProxy,
    Engine,
    EngineCache,
    EngineOptions,
    Epoch,
    KeyedBatchSampler,
    State,
    add_keys,
)
from feedline.interop.torchvision_ops import NotTranslatedError, get_callable_name
from feedline.loader.ranks import is_accelerate_running

Sample = TypeVar("Sample", covariant=True)

_TorchLoader = torch.utils.data.DataLoader
_ORDER_ARGUMENTS = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
_WORKER_ARGUMENTS = [
    name for name in inspect.signature(_TorchLoader).parameters if name not in _ORDER_ARGUMENTS
]


class _Route(NamedTuple):
    """How an epoch runs. With no engine, torch runs it unchanged."""

    engine: Engine | None
    rows: Array
    on_threads: bool
    reason: str
    """Why it is not on threads."""


class DataLoader(_TorchLoader[Sample]):
    """A drop-in replacement for `torch.utils.data.DataLoader` that is faster on torchvision's datasets.

    torchvision's datasets and transforms run fused, on threads. Code of your own runs unchanged, in torch's
    workers. `explain()` says which is which.

    It takes all of torch's arguments, with their meanings there. These two mean more.

    Args:
        dataset: Any dataset that torch takes, or a feedline Dataset, whose batches are dicts of tensors.
        num_workers: The number of threads for fused batches, where 0 means this rank's share of the CPUs. For
            code that runs unchanged it is the number of worker processes, as in torch.
    """

    # Lightning makes a loader again from torch's signature and from `vars`, so neither is changed.
    # Private names are mangled, as users' subclasses have an `_epoch` or a `_dataset` of their own.
    __next = State()
    __epoch: Epoch | None = None
    __inner: tuple[bool, _TorchLoader[Any]] | None = None
    __has_begun = False

    @property
    def dataset(self) -> Any:
        """The dataset, or a proxy for Accelerate, which builds a loader from this, `batch_sampler` and `collate_fn`."""
        return self.__for_accelerate[0] if self.__is_for_accelerate() else self.__dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    @property
    def batch_sampler(self) -> Any:
        return self.__for_accelerate[1] if self.__is_for_accelerate() else self.__batches

    @batch_sampler.setter
    def batch_sampler(self, batches: Any) -> None:
        vars(self)["batch_sampler"] = batches

    @property
    def collate_fn(self) -> Any:
        function = vars(self)["collate_fn"]
        return (
            _collate_columns
            if function is default_collate and _holds_feedline_dataset(self.__dataset)
            else function
        )

    @collate_fn.setter
    def collate_fn(self, function: Any) -> None:
        vars(self)["collate_fn"] = function

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_DataLoader__inner": None}

    def __iter__(self) -> Any:
        if not self.__has_indices:
            return super().__iter__()
        route = self.__choose_route()
        self.__epoch = epoch = Epoch(self.__batches, self.generator, self.__next)
        self.__next = State(epoch=epoch.state.epoch + 1)
        # An epoch that is resumed drew its seed before the checkpoint.
        with torch.random.fork_rng(devices=[]) if epoch.is_resumed else contextlib.nullcontext():
            batches = (
                self.__iterate_on_threads(route, epoch)
                if route.on_threads
                else self.__iterate_in_torch(route, epoch)
            )
        self.__has_begun = True
        return _Iterator(batches, epoch, self.__batches)

    def set_epoch(self, epoch: int) -> None:
        """Tell `T.ByEpoch`, and the sampler if it asks, which epoch is next. A position restored in it is kept.

        Args:
            epoch: The epoch's number, from 0.
        """
        if checks.require_int("epoch", epoch) != self.__next.epoch:
            self.__next = State(epoch=int(epoch))
        self.__epoch = None
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch received, as a dict that JSON can hold."""
        if not self.__has_indices or not getattr(self, "in_order", True):
            return {}
        return msgspec.structs.asdict(self.__epoch.snapshot() if self.__epoch else self.__next)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved state.

        Args:
            state_dict: What `state_dict()` returned. The batch size and the world size must be as they were.
        """
        if self.state_dict():
            self.__next, self.__epoch = State.from_dict(state_dict), None
            Epoch.rewind(self.__batches, self.__next)
        else:
            warn(
                "This loader begins its epoch again: only one with indices, batches and in_order=True can resume"
            )

    def explain(self) -> str:
        """Describe what is fused, what runs unchanged, and why."""
        route = self.__choose_route()
        workers = f"in torch's {self.num_workers} worker processes" if self.num_workers else "in this process"
        if route.engine is None:
            return f"Unchanged, {workers}: {route.reason}"
        heading = (
            f"Fused, on {self.__threads} threads"
            if route.on_threads
            else f"Fused, {workers}, as {route.reason}"
        )
        collating = [] if self.__stacks else [f"unchanged: collate_fn ({get_callable_name(self.collate_fn)})"]
        return "\n  ".join([heading, *route.engine.explain(), *collating])

    @property
    def __dataset(self) -> Any:
        return vars(self)["dataset"]

    @property
    def __batches(self) -> Any:
        return vars(self)["batch_sampler"]

    @functools.cached_property
    def __engines(self) -> EngineCache:
        return EngineCache()

    @property
    def __has_indices(self) -> bool:
        return self.__batches is not None and not isinstance(self.__dataset, IterableDataset)

    @property
    def __stacks(self) -> bool:
        return self.collate_fn in (default_collate, _collate_columns)

    @property
    def __threads(self) -> int:
        return self.num_workers or count_usable_cpus()

    @property
    def __worker_options(self) -> EngineOptions:
        return EngineOptions(
            self.batch_size or 1,
            0,
            stacks=False,
            is_persistent=self.persistent_workers or not self.num_workers,
        )

    def __choose_route(self) -> _Route:
        """Choose between threads and torch's workers.

        Users' code runs where torch would run it. But a collate_fn for objects only regroups, which is quicker
        than sending their images between processes.
        """
        try:
            if not self.__has_indices:
                raise NotTranslatedError("it has no batches of indices")
            rows = self.__engines.refresh(self.__dataset, self.__batches)
            engine = self.__engines.get(
                EngineOptions(self.batch_size or 1, self.__threads, self.__stacks, is_persistent=True)
            )
            if not self.num_workers or (not engine.runs_python and (self.__stacks or engine.has_objects)):
                return _Route(engine, rows, True, "")
            reason = "some steps are in Python" if engine.runs_python else "it has a collate_fn"
            return _Route(self.__engines.get(self.__worker_options), rows, False, reason)
        except NotTranslatedError as error:
            return _Route(None, np.empty(0), False, str(error))

    def __iterate_on_threads(self, route: _Route, epoch: Epoch) -> Iterator[Any]:
        engine, dataset, collate = route.engine, self.__dataset, self.collate_fn
        assert engine is not None
        # The seed is drawn, and the sampler begun, when torch would, so that the order is the same.
        if not (self.persistent_workers and self.__has_begun):
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        upcoming = (np.array(indices, np.int64) for indices in epoch.start())
        first = [*itertools.islice(upcoming, 1 if self.num_workers else 0)]
        pin = _make_pin_function() if self.pin_memory and torch.cuda.is_available() else lambda batch: batch

        def finish(batch: Any, indices: Array) -> Any:
            if isinstance(batch, Exception):
                return pin(collate(engine.fall_back(batch, dataset, indices)))
            return batch if engine.stacks else pin(collate(engine.split_samples(batch, route.rows[indices])))

        # Unlike a generator, this goes on after an error, as torch does.
        batches = engine.prefetch(
            epoch.key, itertools.chain(first, upcoming), route.rows, epoch.remaining, pin
        )
        return itertools.starmap(finish, batches)

    def __iterate_in_torch(self, route: _Route, epoch: Epoch) -> Iterator[Any]:
        is_fused = route.engine is not None
        if not (self.persistent_workers and self.__inner and self.__inner[0] == is_fused):
            dataset = (
                DatasetProxy(self.__dataset, self.__engines, self.__worker_options)
                if is_fused
                else self.__dataset
            )
            options = {name: getattr(self, name) for name in _WORKER_ARGUMENTS}
            self.__inner = is_fused, _TorchLoader(dataset, batch_sampler=_Indices(), **options)  # type: ignore[arg-type]
            if route.engine and not self.__has_begun:
                route.engine.warm_up(route.rows[:1])

        def indices() -> Iterator[Sequence[Any]]:
            upcoming = epoch.start()
            yield from add_keys(upcoming, epoch.key) if is_fused else upcoming

        assert self.__inner is not None
        self.__inner[1].batch_sampler.upcoming = indices()  # type: ignore[union-attr]
        return iter(self.__inner[1])

    def __is_for_accelerate(self) -> bool:
        is_built = "_iterator" in vars(self)
        return is_built and is_accelerate_running()

    @functools.cached_property
    def __for_accelerate(self) -> tuple[Any, Any]:
        try:
            if self.__has_indices:
                rows = self.__engines.refresh(self.__dataset, self.__batches)
                self.__engines.get(self.__worker_options).warm_up(rows[:1])
                keyed_sampler = KeyedBatchSampler(self.__batches, self.generator)
                return DatasetProxy(
                    self.__dataset, self.__engines, self.__worker_options, keyed_sampler
                ), keyed_sampler
        except NotTranslatedError:
            pass
        return self.__dataset, self.__batches


class _Indices:
    """The inner loader's batch sampler, whose indices are replaced for each epoch."""

    upcoming: Iterator[Sequence[Any]]

    def __iter__(self) -> Iterator[Sequence[Any]]:
        return self.upcoming


class _Iterator:
    def __init__(self, batches: Iterator[Any], epoch: Epoch, sampler: Any) -> None:
        self._batches, self._epoch, self._sampler = batches, epoch, sampler

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._epoch.finish()
            raise
        except Exception:
            self._epoch.advance()
            raise
        self._epoch.advance()
        return batch


def _holds_feedline_dataset(dataset: Any) -> bool:
    inner = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    is_holder = isinstance(dataset, torch.utils.data.Subset | torch.utils.data.ConcatDataset)
    return isinstance(dataset, Dataset) or (is_holder and _holds_feedline_dataset(inner[0]))


def _collate_columns(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate as torch's default does, except that each image's objects stay a dict of their own."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: values if isinstance(values[0], Mapping) else default_collate(values)
        for name, values in columns.items()
    }


def _make_pin_function() -> Callable[[Any], Any]:
    """Return a function that pins on the current device, since a new thread would make a context on the first."""
    device = torch.cuda.current_device()

    def pin(batch: Any) -> Any:
        with torch.cuda.device(device):
            return pin_memory(batch)  # type: ignore[no-untyped-call]

    return pin
