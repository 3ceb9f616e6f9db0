"""Replacing several files in a folder all at once, so that a kill leaves none half-written."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

_STAGING_SUFFIX = ".writing"


@contextlib.contextmanager
def stage_files(path: Path, list_replaced: Callable[[], Sequence[str]]) -> Iterator[Path]:
    """Yield a hidden folder, whose files move to beside `path` unless the block fails.

    `list_replaced` names the files there that must go, or raises. It is called before the block and after it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}."
    for abandoned in path.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{_STAGING_SUFFIX}"):
        _remove_stage(abandoned)
    list_replaced()
    stage = path.with_name(f"{prefix}{secrets.token_hex(4)}{_STAGING_SUFFIX}")
    stage.mkdir()
    try:
        with filelock.FileLock(stage / "lock"):
            (stage / "new").mkdir()
            yield stage / "new"
            _swap_files(stage, list_replaced())
    finally:
        _remove_stage(stage)


def _swap_files(stage: Path, replaced: Sequence[str]) -> None:
    """Move out all the old files before any new one arrives, so that shards of the two never lie together."""
    folder, new_names = stage.parent, sorted(os.listdir(stage / "new"))  # a data file comes before its index
    (stage / "old").mkdir()
    for name in sorted(replaced, reverse=True):
        if name == new_names[0] and len(new_names) == len(replaced) == 2:
            with contextlib.suppress(OSError):  # a lone shard can stay until the instant that it is replaced
                (stage / "old" / name).hardlink_to(folder / name)
                continue
        (folder / name).replace(stage / "old" / name)
    (stage / "arrived").mkdir()
    for name in new_names:
        (stage / "arrived" / name).touch()
        (stage / "new" / name).replace(folder / name)
    (stage / "new").rmdir()


def _remove_stage(stage: Path) -> None:
    """Undo a swap that did not finish, and remove the folder. One that a writer has locked is left alone."""
    with contextlib.suppress(filelock.Timeout):
        with filelock.FileLock(stage / "lock", timeout=0):
            if (stage / "new").exists():
                for marker in [*stage.glob("arrived/*")]:
                    if not (stage / "new" / marker.name).exists():
                        (stage.parent / marker.name).unlink(missing_ok=True)
                    marker.unlink()
                for old in sorted(stage.glob("old/*")):
                    shutil.move(old, stage.parent / old.name)
        shutil.rmtree(stage, ignore_errors=True)
