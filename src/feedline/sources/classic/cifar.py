"""CIFAR-10 and CIFAR-100."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.formats import idx, pickle
from feedline.formats.cifar import CIFAR10, CIFAR100, Batch, Variant, parse_batch, parse_classes, variant_of
from feedline.formats.mapping import mapped
from feedline.sources.classic import cifar_search
from feedline.sources.classic.cifar_search import Found, Naming
from feedline.sources.classic.table import Loaded, classic_dataset
from feedline.sources.missing import Missing, check_missing, refuse_missing
from feedline.sources.names import TRAIN_AND_TEST
from feedline.sources.paths import File, PathLike, absolute, existing
from feedline.sources.reading import ReaderCall, Reading

NAMES_10 = Naming(
    variant=CIFAR10,
    splits={"train": r"data_batch_(\d{1,9})(?:\.bin)?", "test": r"test_batch(?:\.bin)?"},
    meta=r"batches\.meta(\.txt)?",
    archive=r"cifar-10-(binary|python|batches-py)\.tar\.gz",
    examples={"train": "data_batch_1[.bin]", "test": "test_batch[.bin]"},
    rival=("CIFAR-100", r"meta|fine_label_names\.txt|train\.bin|cifar-100-\w+\.tar\.gz"),
)


NAMES_100 = Naming(
    variant=CIFAR100,
    splits={"train": r"train(?:\.bin)?", "test": r"test(?:\.bin)?"},
    meta=r"meta|fine_label_names\.txt",
    archive=r"cifar-100-(binary|python)\.tar\.gz",
    examples={"train": "train[.bin]", "test": "test[.bin]"},
    rival=("CIFAR-10", r"(data_batch_\d+|test_batch)(\.bin)?|cifar-10-[\w-]+\.tar\.gz"),
)


class Cifar10Arrays(NamedTuple):
    train_images: Array
    train_labels: Array
    test_images: Array
    test_labels: Array


def cifar10(
    path: PathLike, split: str = "train", *, download: bool = False, missing: Missing = "error"
) -> Dataset:
    """CIFAR-10, with the columns `image` (uint8, 32 x 32 x 3) and `label` (int64).

    Args:
        path: The folder of binary or pickled batches, a folder above it, one batch file, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
        missing: "skip" goes on without the numbered batches that are absent.
    """
    loads = partial(load, NAMES_10, missing=check_missing(missing))
    return classic_dataset("cifar10", loads, path, split, download, missing=missing)


def cifar100(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """CIFAR-100, with the columns `image` (uint8, 32 x 32 x 3), `label` (fine) and `coarse_label`.

    Args:
        path: The folder of binary or pickled files, a folder above it, one of the files, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
    """
    return classic_dataset("cifar100", partial(load, NAMES_100), path, split, download)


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

    splits, classes = read(
        cifar_search.find(existing(path, "CIFAR-10"), NAMES_10, TRAIN_AND_TEST["all"]), CIFAR10
    )
    if "test" not in splits:
        raise ValueError(f"{path} is one batch, but load_cifar10 needs both splits. Pass its folder.")
    arrays = []
    for batches in splits.values():
        labels = np.concatenate([batch.labels["label"] for batch in batches])
        arrays.append(_drain(batches, layout, dtype, scale))
        arrays.append(np.eye(len(classes), dtype=np.float32)[labels] if one_hot else labels)
    return Cifar10Arrays(*arrays)


def _drain(batches: list[Batch], layout: str, dtype: np.dtype[Any], scale: bool) -> Array:
    """The images as one array. Each batch is let go once copied, so the data is never in memory twice."""
    count = sum(len(batch.planes) for batch in batches)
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


def load(names: Naming, path: Path, split: str, missing: Missing = "error") -> Loaded:
    found = cifar_search.find(existing(path, names.title), names, TRAIN_AND_TEST[split])
    splits, classes = read(found, names.variant, missing)
    files = [file for each in found.batches.values() for file in each]
    batches = [batch for each in splits.values() for batch in each]
    return Loaded(
        title=f"{names.title} {files[0].path.name if files[0].path == path else split}",
        images=[batch.planes.transpose(0, 2, 3, 1) for batch in batches],
        labels={
            label.column: np.concatenate([batch.labels[label.column] for batch in batches])
            for label in reversed(names.variant.labels)
        },
        classes=classes,
        image_files=files,
        files=files,
    )


def read(
    found: Found, variant: Variant, missing: Missing = "error"
) -> tuple[dict[str, list[Batch]], list[str]]:
    """Each split's batches, and the classes."""
    meta, parse = found.meta, partial(parse_batch, variant=variant)
    splits = {split: [file.parse(parse) for file in files] for split, files in found.batches.items()}
    if found.is_whole and variant == CIFAR10 and "train" in splits:
        refuse_missing(_list_absent(found.batches["train"], splits["train"][0].batches), missing)
    if not meta:
        return splits, list(variant.classes)
    classes = meta.parse(partial(parse_classes, variant=variant))
    for split, files in found.batches.items():
        for file, batch in zip(files, splits[split], strict=True):
            if (label := batch.labels["label"].max(initial=0)) >= len(classes):
                raise DataError(
                    f"{file.path} has label {label}, but {meta.path} names only {len(classes)} classes."
                )
    return splits, classes


def _list_absent(files: list[File], count: int) -> dict[str, str]:
    numbers = {int(re.sub(r"\D", "", file.path.name)) for file in files}
    last = min(max(count, *numbers), len(numbers) + 100)
    paths = {
        number: files[0].path.with_name(f"data_batch_{number}{files[0].path.suffix}")
        for number in range(1, last + 1)
    }
    problem = "batch {} of {} is missing. Download it again, or to read one batch alone pass its file.".format
    return {str(path): problem(number, last) for number, path in paths.items() if number not in numbers}


def _recognises(names: Naming, path: Path) -> bool:
    if path.is_file():
        if idx.is_idx(path):  # gzipped, it would pass for a damaged archive
            return False
        content = mapped(path)
        if variant := variant_of(content):
            return variant == names.variant
        # A damaged batch is claimed, so that the damage is reported.
        if names.variant == CIFAR10 and (pickle.is_pickle(content) or names.split_of(path)):
            return True
    return cifar_search.is_in(path, names)


def find_cifar(path: str, split: str | None) -> Iterator[Reading]:
    for function, names in (cifar10, NAMES_10), (cifar100, NAMES_100):
        if _recognises(names, absolute(path)):
            call = ReaderCall.of(function, path, split or "train")
            yield Reading(names.title, call, splits=cifar_search.splits_in(absolute(path), names))
