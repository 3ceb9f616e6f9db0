"""Making one batch, in torch's worker or in the loop's own process: fused if that is right, else recorded."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data._utils.worker import _worker_loop

from feedline.core.errors import warn
from feedline.interop.dataloader import random_state, shared_memory
from feedline.interop.dataloader.engine import Engine, EngineCache, collate_columns
from feedline.interop.dataloader.state import Task
from feedline.interop.recording.patches import Calls
from feedline.interop.recording.recorder import Recorder
from feedline.interop.torchvision_ops import NotTranslatedError

_MAX_REFRESHES = 2  # in an epoch, since each takes time in proportion to the dataset


class Fetcher:
    """Stands in for `plain`, a fetcher of torch's. With `engines` it fuses what it can, on so many threads."""

    def __init__(self, plain: Any, recorder: Recorder, engines: EngineCache | None, threads: int = 0) -> None:
        self._plain, self._recorder, self._engines, self._threads = plain, recorder, engines, threads
        self._stacks = plain.collate_fn in (torch.utils.data.default_collate, collate_columns)
        self.refreshes = 0

    def fetch(self, task: Task) -> Any:
        engine, rows = self._find_engine(task.indices)
        if not engine:
            return self.fetch_unfused(task)
        try:
            batch = engine.make_batch(task.key, rows, self._threads)
        except Exception as error:
            return self.recover(engine, error, task)
        return batch if engine.stacks else self._plain.collate_fn(batch)

    def fetch_unfused(self, task: Task) -> Any:
        return self._recorder.run(self._plain.fetch, task.indices)

    def recover(self, engine: Engine, error: Exception, task: Task) -> Any:
        """Read a failed batch from the user's dataset. If that fails too, its error is the one that scripts catch."""
        if engine.is_feedline:
            raise error
        try:
            batch = self.fetch_unfused(task)
        except Exception as original:
            original.add_note(f"In feedline's words: {error}")
            raise
        warn(f"A batch ran unfused, as it failed when fused: {error}")
        return batch

    def _find_engine(self, indices: Any) -> tuple[Engine | None, Any]:
        """Return an engine for the dataset as it is now, and its rows for these indices."""
        try:
            if not (engines := self._engines):
                return None, None
            snapshot = engines.snapshot or engines.refresh(self._plain.dataset)
            if not snapshot.is_current(indices):
                self.refreshes, engines.is_stale = self.refreshes + 1, True
                if self.refreshes > _MAX_REFRESHES:
                    raise NotTranslatedError("it keeps changing")
                snapshot = engines.refresh(self._plain.dataset)
            engine, rows = engines.get(self._stacks), snapshot.find_rows(indices)
        except NotTranslatedError:
            self._engines = None
            return None, None
        return (engine, rows) if rows is not None and engine.can_fuse(rows) else (None, None)


@dataclass
class Reply:
    """A worker's batch, and what the loader keeps track of."""

    batch: Any
    worker: int
    random_state: str
    calls: Calls
    saw_change: bool

    def pin_memory(self) -> "Reply":
        return replace(self, batch=pin_memory(self.batch))  # type: ignore[no-untyped-call]


@dataclass
class WorkerSetup:
    """The `worker_init_fn` that torch is given. It calls the user's, and makes the worker's loop use a `Fetcher`."""

    user_function: Callable[[int], object] | None
    engines: EngineCache
    is_fused: bool
    inbox: int
    batches_ahead: int
    random_states: list[str | None]

    def __call__(self, worker: int) -> None:
        shared_memory.keep_freed_memory()
        outbox = shared_memory.Outbox(self.inbox, worker, self.batches_ahead)
        recorder, create = Recorder(self.engines.index), _DatasetKind.create_fetcher

        def create_fetcher(kind: int, dataset: Any, *options: Any) -> Any:
            plain = create(kind, dataset, *options)  # type: ignore[no-untyped-call]
            if sys._getframe(1).f_code is not _worker_loop.__code__:  # the dataset runs a loader of its own
                return plain
            return _WorkerFetcher(plain, recorder, self.engines if self.is_fused else None, outbox, worker)

        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
        if self.user_function:
            self.user_function(worker)
        if captured := self.random_states[worker]:
            random_state.restore(captured)


class _WorkerFetcher(Fetcher):
    def __init__(
        self,
        plain: Any,
        recorder: Recorder,
        engines: EngineCache | None,
        outbox: shared_memory.Outbox,
        worker: int,
    ) -> None:
        super().__init__(plain, recorder, engines)
        plain.collate_fn = functools.partial(outbox.collate, plain.collate_fn)
        self._outbox, self._worker = outbox, worker

    def fetch(self, task: Task) -> shared_memory.Parcel:
        batch = super().fetch(task)
        calls, self._recorder.calls = self._recorder.calls, Counter()
        return self._outbox.pack(
            Reply(batch, self._worker, random_state.capture(), calls, self.refreshes > 0)
        )
