"""Finding the images below a folder, in torchvision's order."""

import os
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import listing
from feedline.sources.folders import packs
from feedline.sources.paths import IMAGE_EXTENSIONS, is_hidden

_EXAMPLES, _RUN = 3, 4096
_NOTES = (".txt", ".md", "license", "readme")


@dataclass
class Skipped:
    """Files that give no row: how many for each reason, and the first few by name."""

    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] += 1
        self.examples[reason] = sorted([*self.examples[reason], name])[:_EXAMPLES]

    def __len__(self) -> int:
        return sum(self.counts.values())

    def __str__(self) -> str:
        return "; ".join(
            f"{count:,} {reason} ({listing(self.examples[reason])}{', ...' * (count > _EXAMPLES)})"
            for reason, count in self.counts.items()
        )


class Folder(NamedTuple):
    prefix: str
    """The path from the top, with a separator at its end. It is empty for the top."""
    real: str
    """The path with links resolved, likewise."""
    is_link: bool = False

    @property
    def name(self) -> str:
        return self.prefix[:-1]


class Scan:
    """The images below `top`, by their paths from it. `ignored` is a file that is expected among them."""

    def __init__(
        self, top: Path, ignored: Path | None = None, extensions: tuple[str, ...] = IMAGE_EXTENSIONS
    ) -> None:
        self.top, self.extensions, self.skipped = top, extensions, Skipped()
        self.broken: list[str] = []
        """What has been seen with an image's name that is no file, such as a link to nothing."""
        self._ignored = ignored and str(ignored)
        self._pack = packs.pack_at(top)
        self._top = Folder("", _resolved(top))
        self.loose, self.folders = self._list(self._top)
        """The images and folders directly in `top`, sorted."""

    def below(self, start: Folder) -> Iterator[str]:
        """The images at any depth in one of `folders`, as runs for `Names`."""
        found = [
            (folder.name.replace(os.sep, "/"), _runs(folder.prefix, images))
            for folder, images in self._walk(start)
        ]
        return (run for _, runs in sorted(found) for run in runs)

    def has_images(self, folder: Folder) -> bool:
        return any(images for _, images in self._walk(folder))

    def everything(self) -> Iterator[str]:
        yield from self.loose
        for folder in self.folders:
            yield from self.below(folder)

    def _walk(self, start: Folder) -> Iterator[tuple[Folder, list[str]]]:
        """Where links give two routes to a folder, one is taken."""
        seen, waiting = set(), deque([start])
        while waiting:
            folder = waiting.pop()
            if folder.real not in seen:
                seen.add(folder.real)
                images, folders = self._list(folder)
                yield folder, images
                for each in folders:  # links wait for the rest, so that a folder goes by its own name
                    (waiting.appendleft if each.is_link else waiting.append)(each)

    def _list(self, folder: Folder) -> tuple[list[str], list[Folder]]:
        images, folders = [], []
        with packs.scandir(self.top, self._pack, folder.prefix) as entries:
            for entry in entries:
                name = entry.name
                try:
                    is_file = entry.is_file()
                    if is_file and name[0] != "." and name.lower().endswith(self.extensions):
                        images.append(name)
                        continue
                    is_folder = entry.is_dir()
                except OSError:  # a link to itself
                    is_file = is_folder = False
                if is_hidden(name):
                    continue
                if is_folder:
                    folders += self._entered(entry, folder)
                elif entry.path != self._ignored and not (is_file and name.lower().endswith(_NOTES)):
                    reason = (
                        "without an image's extension" if is_file else "broken link(s) or special file(s)"
                    )
                    self.skipped.add(reason, folder.prefix + name)
                    if name.lower().endswith(self.extensions):
                        self.broken.append(entry.path)
        images.sort()
        return images, sorted(folders, key=lambda each: each.name)

    def _entered(self, entry: os.DirEntry[str], parent: Folder) -> list[Folder]:
        """The folder, unless it is a link that leads back up."""
        prefix = parent.prefix + entry.name + os.sep
        if not entry.is_symlink() and os.name != "nt":  # Windows' junctions do not count as links
            return [Folder(prefix, parent.real + entry.name + os.sep)]
        real = _resolved(entry.path)
        leads_up = parent.real.startswith(real) or self._top.real.startswith(real)
        return [] if leads_up else [Folder(prefix, real, entry.is_symlink())]


def _runs(prefix: str, names: list[str]) -> list[str]:
    """Paths joined by NULs, which takes a third of the memory and no Python for each."""
    return [prefix + f"\0{prefix}".join(names[at : at + _RUN]) for at in range(0, len(names), _RUN)]


def _resolved(path: str | Path) -> str:
    return os.path.join(os.path.realpath(path), "")
