"""Downloading a named dataset once, however many processes ask, from the first mirror that works."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock
from rich import progress
from rich.console import Console

from feedline.core.errors import DataError, listing
from feedline.core.urls import redacted
from feedline.formats import archive
from feedline.sources.classic import transfer
from feedline.sources.classic.catalogue import PUBLISHED, Published, Resource
from feedline.sources.paths import OtherDataset, is_hidden

Loaded = TypeVar("Loaded")

# Bytes a second. A mirror under the first is left for the next. If none is faster, the user's own line
# must be slow, and the best of them is given another try down to the second.
GOOD_RATE, LEAST_RATE = 50_000, 2_000
# A public site is also left if the whole file would take longer than this.
GOOD_SECONDS = 180

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def load_or_download(name: str, top: Path, splits: Sequence[str], load: Callable[[], Loaded]) -> Loaded:
    published = PUBLISHED[name]
    resources = list(dict.fromkeys(each for split in splits for each in published.files[split]))
    folder = _folder(top, published)
    if loaded := _present(load, folder, resources):
        return loaded
    if top.is_file():
        raise NotADirectoryError(
            f"{top} is a file, and not {published.title}. Pass a folder to download into"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / f".{name}.lock", published.title):
        if loaded := _present(load, folder, resources):
            return loaded
        lacking = [each for each in resources if not transfer.is_intact(folder / each.name, each)]
        if others := [each.name for each in lacking if transfer.size_of(folder / each.name)]:
            raise FileExistsError(
                f"{folder} already holds {listing(others)}, but with other content than {published.title}'s. It may "
                "be another dataset, or a download that broke off. Move or delete it, or choose another folder"
            )
        for resource in lacking:
            _download(published, resource, folder)
    return load()


def _folder(top: Path, published: Published) -> Path:
    """MNIST and Fashion-MNIST each need their own, having the same file names. `top` may be it already."""
    letters = [re.sub("[^a-z]", "", name.lower()) for name in (top.name, published.folder)]
    return top if letters[0] == letters[1] else top / published.folder


def _present(load: Callable[[], Loaded], folder: Path, resources: Sequence[Resource]) -> Loaded | None:
    """Damage is the user's to mend, unless it is in a file that a download would bring."""
    try:
        return load()
    except (FileNotFoundError, OtherDataset):
        return None
    except DataError:
        there = [each for each in resources if (folder / each.name).exists()]
        if all(transfer.is_intact(folder / each.name, each) for each in there):
            raise
        return None


@contextmanager
def _locked(path: Path, title: str) -> Iterator[None]:
    """The system's own lock, which dies with its holder."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        _console.print(f"Waiting for another process, which is downloading {title}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _download(published: Published, resource: Resource, folder: Path) -> None:
    part = folder / f".{resource.name}.part"
    failures: dict[str, transfer.Failure] = {}

    def succeeds(url: str, least_rate: float) -> bool:
        _console.print(f"Downloading {redacted(url)}")
        try:
            with _bar(resource) as report:
                transfer.fetch(url, resource, part, least_rate, report)
        except transfer.Failure as failure:
            _console.print(f"  failed: {failure}")
            failures[url] = failure
            return False
        return True

    def attempts() -> Iterator[tuple[str, float]]:
        for mirror in _own_mirrors():
            nested = f"{mirror}{published.folder}/{resource.name}"
            if published.folder:
                yield nested, GOOD_RATE
            if not published.folder or isinstance(failures[nested], transfer.Absent):
                yield mirror + resource.name, GOOD_RATE
        good_rate = max(GOOD_RATE, resource.size / GOOD_SECONDS)
        yield from ((site + resource.name, good_rate) for site in published.sites)
        rates = {url: each.rate for url, each in failures.items() if isinstance(each, transfer.Slow)}
        for url in sorted(rates, key=rates.__getitem__, reverse=True):
            if rates[url] >= LEAST_RATE:
                yield url, LEAST_RATE

    if not any(succeeds(*attempt) for attempt in attempts()):
        reasons = "".join(f"\n  {redacted(url)}: {failure}" for url, failure in failures.items())
        raise OSError(
            f"Could not download {published.title}'s {resource.name}:{reasons}\n"
            f"Try again, set FEEDLINE_MIRROR to a server that has it, or fetch it by hand and put it at "
            f"{folder / resource.name}"
        )
    if resource.name.endswith(".tar.gz"):
        _unpack(part, folder)  # first, so that no other process takes the archive for the only copy
    part.replace(folder / resource.name)


def _own_mirrors() -> list[str]:
    mirrors = os.environ.get("FEEDLINE_MIRROR", "").replace(",", " ").split()
    if not all(re.match(r"https?://[^/]", mirror, re.IGNORECASE) for mirror in mirrors):
        raise ValueError("FEEDLINE_MIRROR must be one or more URLs that start with http:// or https://")
    return [mirror.rstrip("/") + "/" for mirror in mirrors]


def _unpack(packed: Path, folder: Path) -> None:
    """Extracted batches open at once. The folder appears whole, and never in place of one that is there."""
    files = archive.read(packed, lambda name: len(name.parts) == 2 and not any(map(is_hidden, name.parts)))
    contents = {name: content for name, content in files.items() if content is not None}
    target = folder / next(iter(contents)).parts[0]
    if target.exists():
        return
    temporary = target.with_name(f".{target.name}.tmp")
    with suppress(FileNotFoundError):
        shutil.rmtree(temporary)  # left by a process that was killed
    temporary.mkdir()
    for name, content in contents.items():
        (temporary / name.name).write_bytes(content)
    temporary.rename(target)


@contextmanager
def _bar(resource: Resource) -> Iterator[Callable[[int], None]]:
    with progress.Progress(
        *(progress.BarColumn(), progress.DownloadColumn()),
        *(progress.TransferSpeedColumn(), progress.TimeRemainingColumn()),
        console=_console,
        disable=not (_console.is_terminal or _console.is_jupyter),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(resource.name, total=resource.size)
        yield lambda done: bar.update(task, completed=done)
