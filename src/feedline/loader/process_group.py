"""The process group of torch or JAX that this process is in, and the key-value store that its ranks share.

Neither library has a public name for its store. This file holds the private ones.
"""

import contextlib
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ProcessGroup(ABC):
    """No method waits for another rank. A store that cannot be reached, as after rank 0 has ended, holds nothing."""

    rank: int
    size: int

    @abstractmethod
    def set_default(self, key: str, value: str) -> str:
        """Store a value unless a rank already has, and return the one that stands."""

    @abstractmethod
    def get(self, key: str) -> str | None:
        """The value of a key, or None if no rank has set it yet."""

    @property
    def has_store(self) -> bool:
        return True


class _TorchGroup(ProcessGroup):
    def set_default(self, key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError, ValueError):
            return str(self._store.compare_set(key, "", value).decode())
        return value

    def get(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError, ValueError):
            return self._store.get(key).decode() if self._store.check([key]) else None
        return None

    @property
    def has_store(self) -> bool:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):
            return self._store is not None
        return False

    @property
    def _store(self) -> Any:
        return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


class _JaxGroup(ProcessGroup):
    def set_default(self, key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError):  # it is set already
            _jax_client().key_value_set(f"{key}/value", value)
            return value
        return self.get(key) or value

    def get(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            return next((value for _, value in _jax_client().key_value_dir_get(f"{key}/")), None)
        return None

    @property
    def has_store(self) -> bool:
        return _jax_client() is not None


def _jax_client() -> Any:
    return getattr(getattr(sys.modules.get("jax._src.distributed"), "global_state", None), "client", None)


def find_process_group() -> ProcessGroup | None:
    """torch's group, else JAX's processes. It imports neither, and starts no backend of a lone JAX process."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return _TorchGroup(distributed.get_rank(), distributed.get_world_size())
    has_backends = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)
    if (_jax_client() is not None or has_backends()) and (jax := sys.modules["jax"]).process_count() > 1:
        return _JaxGroup(jax.process_index(), jax.process_count())
    return None
