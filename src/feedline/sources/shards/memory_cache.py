"""A bounded cache in memory for what is costly to load from shards: row groups and tar indexes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from feedline.core.machine import count_local_ranks, total_memory
from feedline.core.threads import Lock


class _Measured(Protocol):
    @property
    def nbytes(self) -> int: ...


Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value", bound=_Measured)


class MemoryCache(Generic[Key, Value]):
    """A thread-safe cache that evicts the least recently used values to stay within `limit` bytes.

    The limit starts as this rank's share of a quarter of the machine's memory.
    """

    def __init__(self) -> None:
        self.limit = total_memory() // 4 // count_local_ranks()
        self._lock = Lock()
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._loading: dict[Key, Lock] = {}
        self._nbytes = 0

    def peek(self, key: Key) -> Value | None:
        """Return the value if it is cached. This takes no lock, and does not count as a use."""
        return self._values.get(key)

    def get_or_load(self, key: Key, load: Callable[[], Value]) -> Value:
        """Return the cached value, or load it. Of the threads that want an absent value, only one loads it."""
        if (value := self._use(key)) is not None:
            return value
        with self._loading.setdefault(key, Lock()):
            if (value := self._use(key)) is None:
                value = load()
                self._add(key, value)
            return value

    def _use(self, key: Key) -> Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def _add(self, key: Key, value: Value) -> None:
        with self._lock:
            self._values[key] = value
            self._nbytes += value.nbytes
            self._on_add(key)
            while self._is_over_limit():
                oldest = next(filter(self._can_evict, self._values), None)
                if oldest is None:
                    break
                evicted = self._values.pop(oldest)
                self._nbytes -= evicted.nbytes
                self._on_evict(oldest, evicted)

    # Subclasses adjust the policy with these four, which are called with the lock held.

    def _is_over_limit(self) -> bool:
        return self._nbytes > self.limit

    def _can_evict(self, key: Key) -> bool:
        return True

    def _on_add(self, key: Key) -> None:
        pass

    def _on_evict(self, key: Key, value: Value) -> None:
        pass
