"""What a layout says of a split, and the lists of text that it says it in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.sources.tree import Folder, read_lines

Value = TypeVar("Value")


class Split(NamedTuple):
    folder: str
    """Of its images, from the layout's root."""
    classes: Sequence[str] | None
    names: Sequence[str] | None = None
    """Each row's file. Without them, `folder` is read as an image folder."""
    columns: Mapping[str, Array] = {}


Splits: TypeAlias = dict[str, Callable[[], Split]]
"""What reads each split that is there. It is empty for a folder in another layout."""


def first_of(root: Path, *names: str) -> str | None:
    return next((name for name in names if (root / name).exists()), None)


def lines_of(file: Path) -> list[str]:
    """Commas count as spaces, since Kaggle's copies have the same lists as CSV."""
    if not (lines := read_lines(file, None)):
        raise DataError(f"Cannot read {file}: it is empty. Download it again")
    return [line.replace(",", " ") for line in lines]


def folders_in(path: Path) -> list[str]:
    return [*folder.listing.folders] if (folder := Folder.at(path)) else []


def has_loose_images(path: Path) -> bool:
    return bool((folder := Folder.at(path)) and folder.image_count)


def columns_of(file: Path, count: int, headings: int = 0) -> list[list[str]]:
    """The first `count` words of each line."""
    lines = lines_of(file)[headings:]
    words = [word for line in lines for word in line.split(None, count)[:count]]
    if len(words) < count * len(lines):
        short = next(at for at, line in enumerate(lines) if len(line.split()) < count)
        raise DataError(
            f"Cannot read {file}: line {headings + short + 1:,} has fewer than {count} value(s). Download it again"
        )
    return [words[column::count] for column in range(count)]


def looked_up(keys: Iterable[str], values: Mapping[str, Value], file: Path, among: str) -> list[Value]:
    try:
        return [values[key] for key in keys]
    except KeyError as error:
        raise DataError(
            f"{file} has {error.args[0][:200]!r}, which is not among {among}. "
            "Download the dataset again, or list the rows that you have with fl.from_table"
        ) from None


def labelled(texts: Iterable[str], classes: Sequence[str], file: Path) -> dict[str, Array]:
    """The column `label`, with each text's place in `classes`."""
    places = {name: label for label, name in enumerate(classes)}
    return {"label": np.array(looked_up(texts, places, file, "the classes"), np.int64)}
