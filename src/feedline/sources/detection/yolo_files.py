"""Finding a YOLO dataset's images, by paths that were mostly written on another machine, and their labels."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from feedline.core.errors import DataError, listing
from feedline.formats.sheet import text_of
from feedline.sources.detection.yolo_config import Config
from feedline.sources.folders.sides import side_of
from feedline.sources.paths import IMAGE_EXTENSIONS, contents, is_hidden, naming
from feedline.sources.splits import SPLIT_WORDS, split_of_shard

_IMAGES_FOLDER = re.compile(r"(?is)(.*[/\\])(?:jpeg)?images((?:[/\\].*)?)")
_TXT = ".txt", ".TXT"
_NOTES = re.compile(rf"(?i)(classes|_?labels|readme.*|licen[cs]e|source|{'|'.join(SPLIT_WORDS)})\.txt")


class Finder:
    """Paths are absolute. Links are left unresolved, as labels lie beside a link to images."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._listing = functools.cache(_listing)
        self._scanned: set[str] = set()
        """The folders all of whose images were taken."""
        self.absent: list[str] = []
        """Images that a list names in vain."""

    def has(self, split: str) -> bool:
        return all(any(map(os.path.exists, self._guesses(entry))) for entry in self._config.splits[split])

    def images(self, split: str) -> list[str]:
        found = []
        for entry in self._config.splits[split]:
            if os.path.isdir(path := self._located(split, entry)):
                found += (images := [*side_of("images", path).paths()])
                self._scanned.update(map(os.path.dirname, images))
            else:
                found += [path] if path.lower().endswith(IMAGE_EXTENSIONS) else self._listed(path)
        return found

    def labels(self, images: Sequence[str]) -> list[str | None]:
        places = functools.cache(
            lambda folder: [(at + os.sep, self._listing(at)) for at in label_folders(folder)]
        )
        found: list[str | None] = []
        for image in images:
            folder, _, name = image.rpartition(os.sep)
            stem = name.rpartition(".")[0]
            files = (at + stem + end for at, names in places(folder) for end in _TXT if stem + end in names)
            found.append(next(files, None))
        return found

    def lone_labels(self, taken: Sequence[str | None]) -> list[str]:
        """Of folders that were taken whole."""
        folders = {each for folder in self._scanned for each in label_folders(folder)}
        files = {f"{at}{os.sep}{name}" for at in folders for name in self._listing(at) if name.endswith(_TXT)}
        names = ((path, os.path.basename(path)) for path in files.difference(taken))
        return sorted(path for path, name in names if not is_hidden(name) and not _NOTES.fullmatch(name))

    def _located(self, split: str, entry: str) -> str:
        for path in (tried := [*dict.fromkeys(map(os.path.normpath, self._guesses(entry)))]):
            if os.path.exists(path):
                return path
        folder = self._config.folder
        raise FileNotFoundError(
            f"{self._config.source} gives {entry!r:.200} for {split}. Looked for that at {listing(tried, 3)}. "
            f"{folder} holds {contents(folder)}. Mend the path, or fetch the data: feedline never runs `download`."
        )

    def _guesses(self, entry: str) -> Iterator[str]:
        top, base, entry = self._config.folder, _slashed(self._config.base), _slashed(entry)
        if entry.startswith("../") and not base:  # Roboflow's. What does lie above may be another dataset
            yield os.path.join(top, entry[3:])
        yield os.path.join(top, base, entry)
        yield os.path.join(top, "datasets", base, entry)
        entries = [
            os.path.join(base, _slashed(each)) for split in self._config.splits.values() for each in split
        ]
        for tail in _tails(os.path.join(base, entry), entries):
            yield os.path.join(top, tail)

    def _listed(self, file: str) -> list[str]:
        with naming(file):
            lines = [_slashed(line.strip()) for line in text_of(Path(file)).splitlines() if line.strip()]
        tops = os.path.dirname(file), self._config.folder

        @functools.cache
        def places(folder: str) -> list[str]:
            tails = [folder, *_tails(folder, [folder])]
            return [os.path.normpath(os.path.join(top, tail)) for tail in tails for top in tops]

        found = []
        for line in lines:
            folder, _, name = line.rpartition("/")
            if place := next((each for each in places(folder) if name in self._listing(each)), None):
                found.append(place + os.sep + name)
            else:
                self.absent.append(os.path.join(places(folder)[0], name))
        if not found:
            raise DataError(
                f"None of the images in {file} is there: {listing(lines, 2):.300}. Mend the paths"
            )
        return found


def label_folders(images: str) -> list[str]:
    """Where the labels of a folder of images may be. Darknet keeps them beside the images."""
    match = _IMAGES_FOLDER.fullmatch(images)
    found = [f"{match[1]}{name}{match[2]}" for name in ("labels", "Labels")] if match else []
    return [*([each for each in found if os.path.isdir(each)] or found)[:1], images]


def _listing(folder: str) -> frozenset[str]:
    return frozenset(os.listdir(folder) if os.path.isdir(folder) else ())


def _slashed(path: str) -> str:
    return os.path.expanduser(path.replace("\\", "/").replace("\0", "?"))


def _tails(path: str, siblings: Sequence[str]) -> Iterator[str]:
    """A path less ever more of its start, but never less what tells its split from its siblings'."""
    parts = path.split("/")[-64:]
    for count in range(1, len(parts) + 1):
        head, tail = "/".join(parts[:count]), "/".join(parts[count:])
        is_shared = all(f"{each}/".startswith(f"{head}/") for each in siblings)
        if split_of_shard(tail) or (is_shared and not split_of_shard(head)):
            yield tail
