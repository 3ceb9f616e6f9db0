"""CIFAR-10, as a Dataset or as arrays."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from feedline.batch.gather import Gather, Stack
from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats import pickle
from feedline.formats.cifar import CLASSES, RECORD, Batch, parse_batch, parse_classes
from feedline.formats.memory import mapped
from feedline.plan.source import Table
from feedline.sources import cifar_files
from feedline.sources.cifar_files import Found, Naming
from feedline.sources.files import PathLike, existing

_SPLITS = {"train": ("train",), "test": ("test",), "all": ("train", "test")}
_CIFAR10 = Naming(
    title="CIFAR-10",
    splits={"train": r"data_batch_(\d{1,9})(?:\.bin)?", "test": r"test_batch(?:\.bin)?"},
    meta=r"batches\.meta(\.txt)?",
    archive=r"cifar-10-(binary|python|batches-py)\.tar\.gz",
    examples={"train": "data_batch_1[.bin]", "test": "test_batch[.bin]"},
    rival=("CIFAR-100", r"meta|fine_label_names\.txt|train\.bin|cifar-100-\w+\.tar\.gz"),
)


class Cifar10Arrays(NamedTuple):
    train_images: Array
    train_labels: Array
    test_images: Array
    test_labels: Array


def cifar10(path: PathLike, split: str = "train") -> Dataset:
    """CIFAR-10, with the columns `image` (uint8, 32 x 32 x 3) and `label` (int64).

    Args:
        path: The folder of binary or pickled batches, a folder above it, one batch file, or the archive.
        split: "train", "test" or "all" (train, then test).
    """
    checks.one_of("split", split, _SPLITS)
    table = _Cifar10Table(existing(path, "CIFAR-10"), split)
    return dataset_of(
        table, classes=table.classes, call=("cifar10", {"path": os.fspath(path), "split": split})
    )


def load_cifar10(
    path: PathLike,
    *,
    one_hot: bool = False,
    layout: str = "NHWC",
    dtype: npt.DTypeLike = "uint8",
    scale: bool = False,
) -> Cifar10Arrays:
    """All of CIFAR-10 in memory: `(train_images, train_labels, test_images, test_labels)`.

    Args:
        path: A folder or archive with both splits, as for `cifar10`.
        one_hot: Give labels as float32 rows with a column for each class, instead of as int64.
        layout: "NHWC" or "NCHW".
        dtype: Of the images. It must hold 0 to 255.
        scale: Divide pixels by 255. It needs a float dtype.
    """
    one_hot, scale = checks.flag("one_hot", one_hot), checks.flag("scale", scale)
    checks.one_of("layout", layout, ("NHWC", "NCHW"))
    dtype = np.dtype(dtype)
    if dtype.kind not in "iuf" or not np.can_cast(np.uint8, dtype):
        raise ValueError(f"dtype must be a number type that holds 0 to 255, not {dtype}")
    if scale and dtype.kind != "f":
        raise ValueError(f'scale=True needs a float dtype, not {dtype}. Pass dtype="float32".')

    splits, classes = _read(cifar_files.find(existing(path, "CIFAR-10"), _CIFAR10, _SPLITS["all"]))
    if "test" not in splits:
        raise ValueError(f"{path} is one batch, but load_cifar10 needs both splits. Pass its folder.")
    arrays = []
    for batches in splits.values():
        labels = np.concatenate([batch.labels for batch in batches])
        arrays.append(_drain(batches, layout, dtype, scale))
        arrays.append(np.eye(len(classes), dtype=np.float32)[labels] if one_hot else labels)
    return Cifar10Arrays(*arrays)


def is_cifar10(path: Path) -> bool:
    """Whether `cifar10` is the reader for this file or folder."""
    if path.is_file():
        content = mapped(path)
        is_records = len(content) % RECORD == 0 and b"\x00" <= content[:1] <= b"\x09"
        if is_records or pickle.is_pickle(content) or _CIFAR10.split_of(path):
            return True
    return cifar_files.is_in(path, _CIFAR10)


def _read(found: Found) -> tuple[dict[str, list[Batch]], list[str]]:
    classes = found.meta.parse(parse_classes) if found.meta else list(CLASSES)
    splits = {split: [file.parse(parse_batch) for file in files] for split, files in found.batches.items()}
    for split, files in found.batches.items():
        for file, batch in zip(files, splits[split], strict=True):
            if found.meta and (label := batch.labels.max(initial=0)) >= len(classes):
                raise DataError(
                    f"{file.path} has label {label}, but {found.meta.path} names only {len(classes)} classes."
                )
    return splits, classes


def _drain(batches: list[Batch], layout: str, dtype: np.dtype[Any], scale: bool) -> Array:
    """The images as one array. Each batch is let go once copied, so the data is never in memory twice."""
    count = sum(len(batch.labels) for batch in batches)
    images = np.empty((count, 32, 32, 3) if layout == "NHWC" else (count, 3, 32, 32), dtype)
    rest = images.transpose(0, 3, 1, 2) if layout == "NHWC" else images
    while batches:
        planes = batches.pop(0).planes
        out, rest = rest[: len(planes)], rest[len(planes) :]
        for channel in range(3):  # all at once, NumPy's inner loop would be three elements long
            out[:, channel] = planes[:, channel]
    if scale:
        images /= 255
    return images


class _Cifar10Table(Table):
    def __init__(self, path: Path, split: str) -> None:
        found = cifar_files.find(path, _CIFAR10, _SPLITS[split])
        splits, self.classes = _read(found)
        files = [file for each in found.batches.values() for file in each]
        batches = [batch for each in splits.values() for batch in each]
        self.title = f"CIFAR-10 {split}" if len(files) > 1 else f"CIFAR-10 {files[0].path.name}"
        self.columns = {"image": Spec(np.uint8, (32, 32, 3), "HWC"), "label": Spec(np.int64)}
        self._path, self._split = path, split
        self._origins = [str(file.path) for file in files]
        self._identity = "\n".join(["cifar10", *(file.stamp for file in files)])
        self._stacks = {
            "image": Stack([batch.planes.transpose(0, 2, 3, 1) for batch in batches]),
            "label": Stack([np.concatenate([batch.labels for batch in batches])]),
        }

    def __len__(self) -> int:
        return len(self._stacks["label"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._path, self._split, self._identity)

    def read(self, name: str, indices: Array) -> Gather:
        return Gather(self._stacks[name], indices)

    def origin(self, index: int) -> str:
        return self._origins[np.searchsorted(self._stacks["image"].starts, index, side="right") - 1]

    def identity(self) -> str:
        """Text that differs whenever the rows could."""
        return self._identity


def _reopen(path: Path, split: str, identity: str) -> _Cifar10Table:
    table = _Cifar10Table(existing(path, "CIFAR-10"), split)
    if table.identity() != identity:
        raise DataError(f"CIFAR-10 at {path} has changed since it was opened. Open it again.")
    return table
