"""Finding a YOLO dataset's images, by paths that were mostly written on another machine, and their labels."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from feedline.core.errors import DataError, listing
from feedline.sources.detection.yolo_config import Config
from feedline.sources.folders.sides import side_of
from feedline.sources.matching import drop_extension, fold_case, match_names
from feedline.sources.names import SPLIT_WORDS, parse_name
from feedline.sources.paths import IMAGE_EXTENSIONS, contents
from feedline.sources.tree import Folder, read_lines

_IMAGES_FOLDER = re.compile(r"(?is)(.*[/\\](?:\w*[-_])?)((?:jpeg)?images)((?:[-_]\w*)?(?:[/\\].*)?)")
_NOTES = re.compile(rf"(?i)(classes|_?labels|readme.*|licen[cs]e|source|{'|'.join(SPLIT_WORDS)})\.txt")


# Label Studio writes a space as %20, and some tools keep the image's extension.
_LABEL_NAMES = str, lambda name: fold_case(drop_extension(unquote(name)))


class Finder:
    """Paths are absolute. Links are left unresolved, as labels lie beside a link to images."""

    def __init__(self, config: Config, encoding: str | None = None) -> None:
        self._config, self._encoding = config, encoding
        self._listing = functools.cache(_listing)
        self._scanned: set[str] = set()
        """The folders all of whose images were taken."""
        self.problems: dict[str, str] = {}
        """For `refuse_missing`."""

    def has(self, split: str) -> bool:
        return all(any(map(os.path.exists, self._guesses(entry))) for entry in self._config.splits[split])

    def images(self, split: str) -> list[str]:
        found = []
        for entry in self._config.splits[split]:
            if os.path.isdir(path := self._located(split, entry)):
                found += (images := [*(side := side_of("images", path)).paths()])
                self.problems |= side.unreadable
                self._scanned.update(map(os.path.dirname, images))
            else:
                found += [path] if path.lower().endswith(IMAGE_EXTENSIONS) else self._listed(path)
        return found

    def labels(self, images: Sequence[str]) -> list[str | None]:
        """The label file of each image. One that is left over in a folder that was taken whole is a problem."""
        rows_in = defaultdict(list)
        for row, image in enumerate(images):
            rows_in[image.rpartition(os.sep)[0]].append(row)
        found: list[str | None] = [None] * len(images)
        for folder, rows in rows_in.items():
            for place in label_folders(folder):
                if not (files := [name for name in self._listing(place) if name.lower().endswith(".txt")]):
                    continue
                stems = [images[row].rpartition(os.sep)[2].rpartition(".")[0] for row in rows]
                indices = match_names(stems, [name[:-4] for name in files], _LABEL_NAMES, place).tolist()
                for row, index in zip(rows, indices, strict=True):
                    if index >= 0 and not found[row]:
                        found[row] = place + os.sep + files[index]
                lone = {*files}.difference(files[index] for index in indices if index >= 0)
                for name in sorted(lone) if folder in self._scanned else ():
                    if not _NOTES.fullmatch(name):
                        self.problems[place + os.sep + name] = (
                            "it has no image. Add that, or remove the file."
                        )
        return found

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
        lines = [*map(_slashed, read_lines(file, self._encoding))]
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
                problem = (
                    f"{os.path.basename(file)} lists it, but it is not there. Add it, or remove its line."
                )
                self.problems[os.path.join(places(folder)[0], name)] = problem
        if not found:
            raise DataError(
                f"None of the images in {file} is there: {listing(lines, 2):.300}. Mend the paths"
            )
        return found


def label_folders(images: str) -> list[str]:
    """Where the labels of a folder of images may be. Darknet keeps them beside the images."""
    match = _IMAGES_FOLDER.fullmatch(images)
    found = [f"{match[1]}{name}{match[3]}" for name in ("labels", "Labels", "LABELS")] if match else []
    return [*([each for each in found if os.path.isdir(each)] or found)[:1], images]


def _listing(folder: str) -> frozenset[str]:
    listed = Folder.at(folder) if os.path.isdir(folder) else None
    return frozenset([*listed.images, *listed.listing.files] if listed else ())


def _slashed(path: str) -> str:
    return os.path.expanduser(path.replace("\\", "/").replace("\0", "?"))


def _tails(path: str, siblings: Sequence[str]) -> Iterator[str]:
    """A path less ever more of its start, but never less what tells its split from its siblings'."""
    parts = path.split("/")[-64:]
    for count in range(1, len(parts) + 1):
        head, tail = "/".join(parts[:count]), "/".join(parts[count:])
        is_shared = all(f"{each}/".startswith(f"{head}/") for each in siblings)
        if parse_name(tail).split or (is_shared and not parse_name(head).split):
            yield tail
