"""Scratch files that the processes of one machine share, and that need no /dev/shm."""

import contextlib
import os
import platform
import secrets
import shutil
import tempfile
import weakref
from pathlib import Path

from feedline.core.keys import key_of

IN_MEMORY = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


class ScratchFiles:
    """Empty files that last as long as this object. A fork or a pickle of it leads to the same ones.

    On Linux they are memory that goes with its last user, even after a kill. Elsewhere they are temporary
    files. A kill leaves those, and so does Windows if they are open at exit, so the next process removes them.
    """

    def __init__(self, count: int) -> None:
        self._token = f"feedline-{secrets.token_hex(8)}"
        if IN_MEMORY:
            files = [os.memfd_create(self._token) for _ in range(count)]
            for file in files:
                weakref.finalize(self, os.close, file).atexit = False
            self.paths = [Path(os.path.realpath("/proc/self"), "fd", str(file)) for file in files]
        else:
            machine = f"feedline-{key_of(platform.node()) % 2**32:08x}"  # the folder may be shared
            _remove_abandoned(machine)
            folder = Path(tempfile.mkdtemp(prefix=f"{machine}-{os.getpid()}-{self._token}"))
            weakref.finalize(self, _remove, folder, os.getpid())
            self.paths = [folder / str(number) for number in range(count)]
            for path in self.paths:
                path.touch()

    def reachable(self) -> bool:
        """False on another machine, or once the owner has ended: paths under /proc then mean other files."""
        try:
            return all(
                self._token in os.path.realpath(path) and os.access(path, os.W_OK) for path in self.paths
            )
        except OSError:
            return False


def _remove_abandoned(machine: str) -> None:
    import psutil

    for folder in Path(tempfile.gettempdir()).glob(f"{machine}-*-feedline-*"):
        with contextlib.suppress(ValueError):
            if not psutil.pid_exists(int(folder.name.split("-")[2])):
                shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
