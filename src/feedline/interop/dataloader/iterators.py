"""The DataLoader's three iterators: torch's two with our fetcher, and one that runs fused batches on threads."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import profiler
from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from feedline.batch.context import hash_key
from feedline.core.machine import count_usable_cpus
from feedline.core.spec import Array
from feedline.core.threads import RestartingIterator, defer_interrupts
from feedline.interop.dataloader import random_state
from feedline.interop.dataloader.engine import Engine, EngineCache, make_job
from feedline.interop.dataloader.fetching import Fetcher, Reply, WorkerSetup
from feedline.interop.dataloader.shared_memory import Inbox
from feedline.interop.dataloader.state import Epoch, Progress, Task
from feedline.interop.recording.patches import Calls
from feedline.interop.recording.recorder import Recorder
from feedline.loader.work import Job


@dataclass(eq=False)
class Memory:
    """What a loader keeps from one iterator to the next."""

    progress: Progress = field(default_factory=Progress)
    engines: EngineCache = field(default_factory=EngineCache)
    calls: Calls = field(default_factory=Counter)
    last_epoch: tuple[int, int, bool] | None = None
    """Its seed, its length, and whether it was fused."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.progress,)


class _LoaderView:
    """A loader as torch's iterator is to see it."""

    def __init__(self, loader: Any, **changes: Any) -> None:
        vars(self).update(changes, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Tracked(_BaseDataLoaderIter):
    """Reads the sampler through an `Epoch`. It comes between torch's base class and the subclasses, in their MRO."""

    _memory: Memory
    _epoch: Epoch

    def _begin(self, loader: Any, memory: Memory) -> Epoch:
        self._memory, self._epoch = memory, memory.progress.begin(loader)
        return self._epoch

    def __init__(self, loader: Any) -> None:
        epoch = self._epoch
        # A run that was not broken off would draw no seed here.
        with contextlib.nullcontext() if epoch.seed is None else random_state.preserve(epoch.generators):
            super().__init__(loader)
        epoch.seed = self._base_seed = int(self._base_seed) if epoch.seed is None else epoch.seed

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._index_sampler = self._begin(loader, self._memory)
        super()._reset(loader, first_iter)

    def __len__(self) -> int:
        return len(self._epoch.sampler)

    def __next__(self) -> Any:
        try:
            if profiler._is_profiler_enabled or self._dataset_kind != _DatasetKind.Map:
                return super().__next__()
            # torch's method would add only a label for its profiler, which costs as much as a small batch.
            batch: Any = self._next_data()
            self._num_yielded += 1
            return batch
        except StopIteration:
            self._epoch.finish()
            raise


class InlineIterator(_SingleProcessDataLoaderIter, _Tracked):
    """For `num_workers=0`. A batch is made when it is asked for, though a fused one may be cut up among threads."""

    def __init__(self, loader: Any, memory: Memory, is_fused: bool, collate: Callable[[Any], Any]) -> None:
        super().__init__(_LoaderView(loader, _index_sampler=self._begin(loader, memory), collate_fn=collate))
        recorder, engines = Recorder(memory.engines.index, memory.calls), memory.engines if is_fused else None
        self._fetcher = Fetcher(self._dataset_fetcher, recorder, engines, count_usable_cpus())
        self._task: Task | None = None

    def _next_data(self) -> Any:
        self._task = self._task or self._next_index()  # type: ignore[no-untyped-call]
        try:
            batch = self._fetcher.fetch(self._task)  # after Ctrl-C, the same task is tried again
        except Exception:
            self._complete_task()
            raise
        self._complete_task()
        return pin_memory(batch) if self._pin_memory else batch  # type: ignore[no-untyped-call]

    def _complete_task(self) -> None:
        self._task = None
        self._epoch.advance()


class WorkersIterator(_MultiProcessingDataLoaderIter, _Tracked):
    """torch's worker processes."""

    def __init__(self, loader: Any, memory: Memory, is_fused: bool, collate: Callable[[Any], Any]) -> None:
        self._shutdown = True  # torch's finalizer looks at this, even if nothing was started
        epoch, self._inbox = self._begin(loader, memory), Inbox()
        self._received, self._turns_to_skip = [*epoch.workers], epoch.skipped % loader.num_workers
        setup = WorkerSetup(
            loader.worker_init_fn,
            memory.engines,
            is_fused,
            self._inbox.number,
            loader.prefetch_factor,
            epoch.workers,
        )
        super().__init__(_LoaderView(loader, _index_sampler=epoch, worker_init_fn=setup, collate_fn=collate))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._epoch.workers = [*self._received]  # they have drawn for the batches that a `break` left, too

    def _next_index(self) -> Any:
        for _ in range(self._turns_to_skip):  # so that each batch goes to the worker that would have had it
            next(self._worker_queue_idx_cycle)
        self._turns_to_skip = 0
        return super()._next_index()  # type: ignore[no-untyped-call]

    def _get_data(self) -> Any:
        number, reply = super()._get_data()  # type: ignore[no-untyped-call]
        if isinstance(reply, Reply):
            self._received[reply.worker] = reply.random_state
            self._memory.calls.update(reply.calls)
            self._memory.engines.is_stale |= reply.saw_change
        return number, reply

    def _process_data(self, reply: Any, *worker: Any) -> Any:
        self._epoch.advance()
        if isinstance(reply, Reply):
            self._epoch.workers[reply.worker], reply = reply.random_state, reply.batch
        return super()._process_data(reply, *worker)  # type: ignore[no-untyped-call]


class ThreadsIterator(_Tracked):
    """For batches that need none of the user's code. Like a forked worker, it keeps the dataset as it was at first."""

    def __init__(self, loader: Any, memory: Memory, engine: Engine, collate: Callable[[Any], Any]) -> None:
        super().__init__(_LoaderView(loader, _index_sampler=self._begin(loader, memory)))
        assert memory.engines.snapshot
        self._engine, self._find_rows = engine, memory.engines.snapshot.find_rows
        self._depth = loader.num_workers * (loader.prefetch_factor or 0)
        if loader.num_workers and not self._depth:
            raise AssertionError("prefetch_factor must be greater than 0")
        plain = _DatasetKind.create_fetcher(self._dataset_kind, self._dataset, True, collate, self._drop_last)  # type: ignore[no-untyped-call]
        self._fetcher = Fetcher(plain, Recorder(memory.engines.index, memory.calls), None)
        self._pin = _make_pin_function() if self._pin_memory else None
        self._batches: RestartingIterator[Any] | None = None
        if loader.num_workers:
            self._reset(loader, first_iter=True)  # which begins the sampler a second time, as torch does
        else:
            self._start_threads()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._start_threads()

    def _start_threads(self) -> None:
        if self._batches:
            self._batches.close()
        epoch = self._epoch
        unread = epoch.length - epoch.skipped if epoch.is_predetermined and epoch.length else 0
        self._backlog = _Backlog(self._sampler_iter, unread, self._engine, self._find_rows, self._pin)
        self._backlog.fill(self._depth)
        self._batches = RestartingIterator(self._backlog.make_batches)

    def _next_data(self) -> Any:
        assert self._batches
        self._backlog.fill(self._depth + 1)
        if not self._backlog.tasks:
            self._batches.close()
            raise StopIteration
        task, rows = self._backlog.tasks[0]
        batch = None if rows is None else next(self._batches)
        self._backlog.tasks.popleft()
        self._epoch.advance()
        if batch is not None and not isinstance(batch, Exception):
            return batch
        with random_state.preserve():  # a worker would not draw from the loop's generators
            random_state.seed_globals(hash_key(*task.key[:3]))
            batch = (
                self._fetcher.recover(self._engine, batch, task)
                if batch
                else self._fetcher.fetch_unfused(task)
            )
        return pin_memory(batch) if self._pin_memory else batch  # type: ignore[no-untyped-call]


class _Backlog:
    """The tasks that the sampler has given and the loop has not had, each with its rows if it can be fused."""

    def __init__(
        self,
        upcoming: Iterator[Task],
        unread: int,
        engine: Engine,
        find_rows: Callable[[Any], Array | None],
        pin: Callable[[Any], Any] | None,
    ) -> None:
        self._upcoming, self._engine, self._find_rows, self._pin = upcoming, engine, find_rows, pin
        self.tasks: deque[tuple[Task, Array | None]] = deque()
        self._unstarted: deque[tuple[Task, Any]] = deque()
        self._unread = unread
        """How many more the sampler will give, if it may be read early."""

    def fill(self, count: int) -> None:
        """Read the sampler until there are so many tasks."""
        if count <= len(self.tasks):
            return
        with defer_interrupts():  # Ctrl-C would end a sampler that is a generator
            for task in itertools.islice(self._upcoming, count - len(self.tasks)):
                self.tasks.append(pair := (task, self._find_rows(task.indices)))
                self._unread -= 1
                if pair[1] is not None:
                    self._unstarted.append(pair)

    def make_batches(self, _: int) -> Generator[Any, None, None]:
        self._unstarted = deque((task, rows) for task, rows in self.tasks if rows is not None)
        return self._engine.run_ahead(self._make_jobs(), self._pin)

    def _make_jobs(self) -> Iterator[Job | None]:
        while True:
            size = self._engine.choose_job_size(len(self._unstarted) + max(self._unread, 0))
            # Not the last batch, after which a sampler may draw again.
            self.fill(len(self.tasks) + min(size - len(self._unstarted), self._unread - 1))
            chosen = [self._unstarted.popleft() for _ in range(min(size, len(self._unstarted)))]
            yield make_job([(task.key, rows) for task, rows in chosen]) if chosen else None


def _make_pin_function() -> Callable[[Any], Any]:
    """Return a function that pins a batch on another thread, as torch's pinning thread does."""
    device = torch.cuda.current_device() if torch.cuda.is_available() else -1

    def pin(batch: Any) -> Any:
        torch.set_num_threads(1)  # for this thread, or its copy would start a team of its own
        with torch.cuda.device(device):  # a new thread would make a context on the first
            return pin_memory(batch)  # type: ignore[no-untyped-call]

    return pin
