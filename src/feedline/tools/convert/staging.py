"""Putting many files in place together, so that a failure or a kill spares the ones that they replace."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

_SUFFIX = ".writing"


@contextlib.contextmanager
def staged(path: Path, replaced: Callable[[], Sequence[str]]) -> Iterator[Path]:
    """A hidden folder, whose files move to beside `path` unless the block fails.

    `replaced` names the files there that must go, or raises. It is asked before the block and after it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}."
    for abandoned in path.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{_SUFFIX}"):
        _clear_away(abandoned)
    replaced()
    stage = path.with_name(f"{prefix}{secrets.token_hex(4)}{_SUFFIX}")
    stage.mkdir()
    try:
        with filelock.FileLock(stage / "lock"):
            (stage / "new").mkdir()
            yield stage / "new"
            _swap(stage, replaced())
    finally:
        _clear_away(stage)


def _swap(stage: Path, replaced: Sequence[str]) -> None:
    """All the old files leave before any new one arrives, so that shards of the two never lie together."""
    home, new = stage.parent, sorted(os.listdir(stage / "new"))  # a data file comes before its index
    (stage / "old").mkdir()
    for name in sorted(replaced, reverse=True):
        if name == new[0] and len(new) == len(replaced) == 2:
            with contextlib.suppress(OSError):  # a lone shard can stay until the instant that it is replaced
                (stage / "old" / name).hardlink_to(home / name)
                continue
        (home / name).replace(stage / "old" / name)
    (stage / "arrived").mkdir()
    for name in new:
        (stage / "arrived" / name).touch()
        (stage / "new" / name).replace(home / name)
    (stage / "new").rmdir()


def _clear_away(stage: Path) -> None:
    """Undo a swap that did not finish, and remove the folder. One that a writer has locked is left alone."""
    with contextlib.suppress(filelock.Timeout):
        with filelock.FileLock(stage / "lock", timeout=0):
            if (stage / "new").exists():
                for note in [*stage.glob("arrived/*")]:
                    if not (stage / "new" / note.name).exists():
                        (stage.parent / note.name).unlink(missing_ok=True)
                    note.unlink()
                for old in sorted(stage.glob("old/*")):
                    shutil.move(old, stage.parent / old.name)
        shutil.rmtree(stage, ignore_errors=True)
