"""What the datasets known by name share: small images held in a few arrays, two splits, and a download."""

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.lazy import Gather, Stack
from feedline.core import checks
from feedline.core.errors import DataError, FileChanged
from feedline.core.spec import Array, Spec
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.source import Table
from feedline.io.mapping import MapWatch
from feedline.sources.names import TRAIN_AND_TEST
from feedline.sources.paths import File, PathLike, make_absolute

_ROWS_AT_ONCE = 256


class Loaded(NamedTuple):
    title: str
    images: Sequence[Array]
    """NHWC, for each file."""
    labels: Mapping[str, Array]
    classes: Sequence[str]
    image_files: Sequence[File]
    """The file of each of `images`."""
    files: Sequence[File]
    """Every file that rows come from."""


def classic_dataset(
    name: str,
    load: Callable[[Path, str], Loaded],
    path: PathLike,
    split: str,
    download: bool,
    **recorded: Any,
) -> Dataset:
    """`name` is the public function's. `load` is sent to worker processes, which open the files again."""
    checks.one_of("split", split, TRAIN_AND_TEST)
    full = make_absolute(path)
    again = partial(load, full, split)
    if checks.flag("download", download):
        from feedline.sources.classic.downloads import load_or_download

        loaded = load_or_download(name, full, TRAIN_AND_TEST[split], again)
    else:
        try:
            loaded = again()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error} To fetch it, call fl.{name} with download=True.") from None
    call = name, {"path": os.fspath(path), "split": split, **recorded}
    return make_dataset(ClassicTable(loaded, again), classes=loaded.classes, call=call)


class ClassicTable(Table):
    def __init__(self, loaded: Loaded, again: Callable[[], Loaded]) -> None:
        self.title, self._again = loaded.title, again
        self._origins = [str(file.path) for file in loaded.image_files]
        self._identity = "\n".join([loaded.title, *(file.stamp for file in loaded.files)])
        self._stacks = {"image": Stack(loaded.images)}
        self._stacks |= {name: Stack([labels]) for name, labels in loaded.labels.items()}
        self._watch = MapWatch([file.version for file in loaded.image_files], self._stacks["image"].starts)
        image = Spec(np.uint8, self._stacks["image"].row_shape, "HWC")
        self.columns = {"image": image, **dict.fromkeys(loaded.labels, Spec(np.int64))}

    def __len__(self) -> int:
        return len(self._stacks["label"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._again, self._identity, self._checksum)

    def read(self, name: str, indices: Array) -> Gather:
        if name == "image":  # labels were copied
            self._watch.check(indices)
        return Gather(self._stacks[name], indices)

    def origin(self, index: int) -> str:
        return self._origins[int(np.searchsorted(self._stacks["image"].starts, index, side="right")) - 1]

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _checksum(self) -> int | None:
        """Of every row. None if they can no longer be read."""
        try:
            self._watch.check(self._stacks["image"].starts[:-1])
        except FileChanged:
            return None
        checksum = 0
        for part in (part for stack in self._stacks.values() for part in stack.parts):
            planes = np.moveaxis(part, -1, 1) if part.ndim > 1 else part  # as stored, so quick to copy
            for start in range(0, len(planes), _ROWS_AT_ONCE):
                checksum = zlib.crc32(planes[start : start + _ROWS_AT_ONCE].tobytes(), checksum)
        return checksum


def _reopen(again: Callable[[], Loaded], identity: str, checksum: int | None = None) -> ClassicTable:
    """Another machine may have a copy of its own, whose files differ in their times alone."""
    table = ClassicTable(again(), again)
    if table.identity() != identity and (checksum is None or table._checksum != checksum):
        folder = os.path.dirname(table.origin(0))
        raise DataError(f"{table.title} in {folder} has changed since it was opened. Open it again.")
    table._identity, table._checksum = identity, checksum
    return table
