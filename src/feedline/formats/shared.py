"""Scratch files that the processes of one machine share, and that need no /dev/shm."""

import os
import secrets
import shutil
import tempfile
import weakref
from pathlib import Path

IN_MEMORY = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


class ScratchFiles:
    """Empty files that last as long as this object. A fork or a pickle of it leads to the same ones.

    On Linux they are memory that goes with its last user, even after a kill.
    """

    def __init__(self, count: int) -> None:
        self._token = f"feedline-{secrets.token_hex(8)}"
        if IN_MEMORY:
            files = [os.memfd_create(self._token) for _ in range(count)]
            for file in files:
                weakref.finalize(self, os.close, file).atexit = False
            self.paths = [Path(os.path.realpath("/proc/self"), "fd", str(file)) for file in files]
        else:
            folder = Path(tempfile.mkdtemp(prefix=self._token))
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


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
