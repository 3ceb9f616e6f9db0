"""The third file of a cache: which files its rows were computed from, and their stamps at that time.

Each line is a JSON list of `[path, stamp]` pairs. It is written before the rows that it covers, so a line that a
kill cut short covers none, and is passed over.
"""

import contextlib
import json
from pathlib import Path

from feedline.core.file_reads import stamp_of
from feedline.core.parallel import chunks
from feedline.core.progress import explaining

Stamps = list[tuple[str, str]]
_FILES_AT_ONCE = 4096


def append_stamps(journal: Path, stamps: Stamps) -> None:
    """The caller holds the cache's lock for writing."""
    with journal.open("a", encoding="ascii") as file:
        file.write(f"\n{json.dumps([*dict.fromkeys(stamps)])}\n")


def read_stamps(journal: Path, start: int = 0) -> tuple[Stamps, int]:
    """The stamps from the byte `start` on, and the byte from which to go on next time."""
    stamps: Stamps = []
    with journal.open("rb") as file:
        file.seek(start)
        for line in file:
            if line.endswith(b"\n"):  # else it is still being written
                start += len(line)
                with contextlib.suppress(ValueError, TypeError):
                    stamps += [(str(path), stamp) for path, stamp in json.loads(line)]
    return stamps, start


def find_changed_file(journal: Path) -> str | None:
    """A file that has changed since rows were computed from it, if any has."""
    stamps, _ = read_stamps(journal)

    def check(rows: range) -> str | None:
        advance()
        return next((path for path, stamp in stamps[rows.start : rows.stop] if stamp_of(path) != stamp), None)

    if len(groups := chunks(range(len(stamps)), _FILES_AT_ONCE)) < 2:
        return next((path for path, stamp in stamps if stamp_of(path) != stamp), None)
    with explaining(
        f"Checking {len(stamps):,} files behind the cache for changes", "Checking", len(groups)
    ) as advance:
        return next(filter(None, map(check, groups)), None)
