"""The folder of downloaded shards, which threads and processes share, and which is kept under a size."""

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from feedline.core.files import make_private_folder
from feedline.core.spec import Array
from feedline.core.threads import NEVER_STOP, POLL_SECONDS, DeferredInterrupt, defer_interrupts, pause
from feedline.io.mapping import map_array

_DEFAULT_LIMIT = 50 * 2**30
_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)(\.part)?")  # its size is in its name, so one in the making counts
_LOCK_DIGITS = 2  # entries share 256 locks, as a lock file cannot safely be deleted

_parts: dict[Path, int] = {}
"""The partial files that are being written, and the id of the process that writes each."""


@dataclass(frozen=True)
class ShardCache:
    """Files by key and size. The least recently used go first. One that is larger than the limit is kept, alone."""

    folder: Path
    limit: int

    @classmethod
    def from_environment(cls) -> "ShardCache":
        folder, limit = get_cache_folder("shards-v1"), read_size_setting("FEEDLINE_REMOTE_CACHE_BYTES")
        try:
            make_private_folder(folder / "locks")
        except OSError as error:
            raise OSError(
                f"Cannot keep remote shards in {folder} ({error.strerror}). "
                "Set FEEDLINE_CACHE to another folder."
            ) from error
        if limit is None:
            used = sum(cls(folder, 0)._list_entries().values())
            limit = min((shutil.disk_usage(folder).free + used) // 2, _DEFAULT_LIMIT)
        return cls(folder, limit)

    def __reduce__(self) -> tuple[object, ...]:
        return ShardCache.from_environment, ()  # it may be loaded on another machine

    def path(self, key: str, size: int) -> Path:
        digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).hexdigest()
        return self.folder / f"{digest}-{size}"

    def find(self, key: str, size: int) -> Array | None:
        """Return a map of the entry, or None if it is not there."""
        with contextlib.suppress(FileNotFoundError):
            content = map_array(self.path(key, size))
            self.touch(key, size)
            return content if len(content) == size else None
        return None

    def touch(self, key: str, size: int, age: float = 0) -> None:
        """Mark the entry as last used `age` seconds ago."""
        with contextlib.suppress(OSError):  # it was evicted, or is another user's
            os.utime(self.path(key, size), ns=(time.time_ns() - int(age * 1e9),) * 2)

    def get(
        self, key: str, size: int, write: Callable[[Path], object], stop: threading.Event = NEVER_STOP
    ) -> Array:
        """Return a map of the entry, calling `write` if it is absent. Of callers who ask together, only one writes."""
        if (content := self.find(key, size)) is not None:
            return content
        with defer_interrupts() as interrupt:
            return self._write_once(key, size, write, interrupt, stop)

    def _write_once(
        self,
        key: str,
        size: int,
        write: Callable[[Path], object],
        interrupt: DeferredInterrupt,
        stop: threading.Event,
    ) -> Array:
        path = self.path(key, size)
        part = path.with_suffix(".part")
        with contextlib.ExitStack() as locks:
            while True:
                with contextlib.suppress(TimeoutError):
                    locks.enter_context(self._lock(path.name[:_LOCK_DIGITS], timeout=0))
                    break
                interrupt.call_interruptibly(pause, POLL_SECONDS, stop)
            if (content := self.find(key, size)) is not None:
                return content
            pause(0, stop)  # before anything is evicted for it
            for abandoned in self.folder.glob(f"{path.name[:_LOCK_DIGITS]}*.part"):
                abandoned.unlink(missing_ok=True)
            try:
                _parts[part] = os.getpid()
                while not self._reserve(part, size):
                    interrupt.call_interruptibly(pause, POLL_SECONDS, stop)
                interrupt.call_interruptibly(write, part)
                with part.open("rb+") as file:
                    os.fsync(file.fileno())  # or a power cut could leave zeros under the final name
                with self._lock("folder"):  # so that nobody evicts it before we have it mapped
                    part.replace(path)
                    self.touch(key, size)
                    return map_array(path)
            finally:
                part.unlink(missing_ok=True)
                _parts.pop(part, None)

    def _reserve(self, part: Path, size: int) -> bool:
        """Evict entries to make room, and claim it. Returns False while others' partial files leave too little."""
        with self._lock("folder"):
            entries = self._list_entries()
            in_progress = {path for path in entries if path.suffix and self._is_being_written(path)}
            excess = sum(entries.values()) + size - self.limit
            # What a killed process left goes first, and even if there is room.
            for path, length in sorted(entries.items(), key=lambda entry: not entry[0].suffix):
                if path in in_progress or (excess <= 0 and not path.suffix):
                    continue
                with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped
                    path.unlink(missing_ok=True)
                    excess -= length
            if excess > 0 and in_progress:
                return False
            part.touch()
            return True

    def _list_entries(self) -> dict[Path, int]:
        """Return the size of each file, the least recently used first."""
        entries = []
        for path in self.folder.iterdir():
            if match := _ENTRY.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    entries.append((path.stat().st_mtime_ns, path, int(match[1])))
        return {path: size for _, path, size in sorted(entries)}

    def _is_being_written(self, part: Path) -> bool:
        """Whether a partial file's lock is held. The system frees that of a writer that was killed."""
        try:
            with self._lock(part.name[:_LOCK_DIGITS], timeout=0):
                return False
        except TimeoutError:
            return True

    def _lock(self, name: str, timeout: float = -1) -> contextlib.AbstractContextManager[object]:
        import filelock

        return filelock.FileLock(self.folder / "locks" / name).acquire(timeout, poll_interval=0.005)


def get_cache_folder(name: str) -> Path:
    """Return a subfolder of `FEEDLINE_CACHE`, or of the user's cache folder."""
    import platformdirs

    top = os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_path("feedline")
    return Path(top).expanduser().absolute() / name


def read_size_setting(variable: str) -> int | None:
    """Return the bytes that an environment variable states, as in "20GiB", or None if it is not set."""
    import pydantic

    if not (text := os.environ.get(variable)):
        return None
    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except pydantic.ValidationError:
        raise ValueError(f"{variable} must be a size, such as 500MB or 20GiB, not {text!r}") from None


@atexit.register
def _remove_parts() -> None:
    """Remove this process's partial files, since exit does not wait for the threads that write them."""
    for part, process in _parts.copy().items():
        if process == os.getpid():
            with contextlib.suppress(OSError):
                part.unlink()
