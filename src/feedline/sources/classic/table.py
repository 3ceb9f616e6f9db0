"""What CIFAR and MNIST share: small images held in a few arrays, two splits, and a download."""

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.batch.lazy import Gather, Stack
from feedline.core import checks
from feedline.core.errors import DataError, FileChanged
from feedline.core.spec import Array, Spec
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.source import RowGetter, Table
from feedline.io import mapping
from feedline.io.mapping import FileVersion, OverwriteDetector
from feedline.sources.paths import PathLike, make_absolute, name_file_in_errors, read_stamp

Parsed = TypeVar("Parsed")

STORED_SPLITS = {"train": ("train",), "test": ("test",), "all": ("train", "test")}
"""The values of the argument `split`, and the stored splits that each means."""
_CHECKSUM_ROWS = 256


@dataclass(frozen=True)
class DataFile:
    """A file on disk, or one that was read out of an archive, whose path then goes through the archive's."""

    path: Path
    stamp: str
    content: mapping.Bytes | None = None
    """The bytes of a file from an archive."""
    version: FileVersion | None = None
    """The version of a file on disk."""

    @classmethod
    def from_disk(cls, path: Path) -> "DataFile":
        return cls(path, read_stamp(path), version=FileVersion.from_path(path))

    def parse(self, parser: Callable[[mapping.Bytes], Parsed]) -> Parsed:
        """Run `parser` on the file's bytes, and name the file in its errors."""
        with name_file_in_errors(self.path):
            if self.content is not None:
                return parser(self.content)
            content = mapping.map_file(self.path)
            parsed = parser(content)
            mapping.evict(content)  # a look at every label has touched nearly every page
            return parsed


class ClassicData(NamedTuple):
    """The arrays of a split, and the files that they came from."""

    title: str
    images: Sequence[Array]
    """An NHWC array for each of `image_files`."""
    labels: Mapping[str, Array]
    classes: Sequence[str]
    image_files: Sequence[DataFile]
    files: Sequence[DataFile]
    """Every file that images or labels came from."""


def open_classic(
    name: str,
    load: Callable[[Path, str], ClassicData],
    path: PathLike,
    split: str,
    download: bool,
    **options: Any,
) -> Dataset:
    """Load a split, after downloading it if that is asked for and needed.

    Args:
        name: The public reader's name, such as "cifar10".
        load: Reads a split from a path. It is pickled for worker processes, which open the files again.
        options: The reader's arguments after `path`, `split` and `download`, to be recorded with the dataset.
    """
    checks.require_choice("split", split, STORED_SPLITS)
    absolute = make_absolute(path)
    load_split = partial(load, absolute, split)
    if checks.require_bool("download", download):
        from feedline.sources.classic.downloads import load_or_download

        data = load_or_download(name, absolute, STORED_SPLITS[split], load_split)
    else:
        try:
            data = load_split()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error} To fetch it, call fl.{name} with download=True.") from None
    call = name, {"path": os.fspath(path), "split": split, **options}
    return make_dataset(ClassicTable(data, load_split), classes=data.classes, call=call)


class ClassicTable(Table):
    """Images and labels in memory or in mapped files. It pickles as `reload`, and not as its pixels."""

    def __init__(self, data: ClassicData, reload: Callable[[], ClassicData]) -> None:
        self.title, self._reload = data.title, reload
        self._origins = [str(file.path) for file in data.image_files]
        self._identity = "\n".join([data.title, *(file.stamp for file in data.files)])
        self._stacks = {"image": Stack(data.images)}
        self._stacks |= {name: Stack([labels]) for name, labels in data.labels.items()}
        self._watch = OverwriteDetector(
            [file.version for file in data.image_files], self._stacks["image"].starts
        )
        image = Spec(np.uint8, self._stacks["image"].row_shape, "HWC")
        self.columns = {"image": image, **dict.fromkeys(data.labels, Spec(np.int64))}

    def __len__(self) -> int:
        return len(self._stacks["label"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._reload, self._identity, self._checksum)

    def read(self, name: str, indices: Array) -> Gather:
        if name == "image":  # the labels were copied
            self._watch.check(indices)
        return Gather(self._stacks[name], indices)

    def make_row_getter(self, name: str) -> RowGetter:
        def get_image(row: int) -> Any:
            self._watch.check_row(row)
            return stack.get_row(row)

        stack = self._stacks[name]
        return get_image if name == "image" else stack.parts[0].__getitem__

    def origin(self, index: int) -> str:
        return self._origins[int(np.searchsorted(self._stacks["image"].starts, index, side="right")) - 1]

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _checksum(self) -> int | None:
        """The CRC of every row, or None if the files have changed and can no longer be read."""
        try:
            self._watch.check(self._stacks["image"].starts[:-1])
        except FileChanged:
            return None
        checksum = 0
        for part in (part for stack in self._stacks.values() for part in stack.parts):
            planes = np.moveaxis(part, -1, 1) if part.ndim > 1 else part  # as stored, so quick to copy
            for start in range(0, len(planes), _CHECKSUM_ROWS):
                checksum = zlib.crc32(planes[start : start + _CHECKSUM_ROWS].tobytes(), checksum)
        return checksum


def _reopen(reload: Callable[[], ClassicData], identity: str, checksum: int | None) -> ClassicTable:
    """Unpickle a table. The checksum admits another machine's copy, whose files differ in their times alone."""
    table = ClassicTable(reload(), reload)
    if table.identity() != identity and (checksum is None or table._checksum != checksum):
        folder = os.path.dirname(table.origin(0))
        raise DataError(f"{table.title} in {folder} has changed since it was opened. Open it again.")
    table._identity, table._checksum = identity, checksum
    return table
