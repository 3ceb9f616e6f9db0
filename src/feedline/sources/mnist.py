"""MNIST and Fashion-MNIST."""

from functools import partial
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.formats import idx
from feedline.formats.watch import Version
from feedline.sources import mnist_files
from feedline.sources.files import SPLITS, File, PathLike, existing, stamp
from feedline.sources.mnist_files import FASHION, MNIST, Pair
from feedline.sources.named import Loaded, named_dataset

_CLASSES = {
    MNIST: tuple("0123456789"),
    FASHION: (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}


def mnist(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """MNIST, with the columns `image` (uint8, 28 x 28 x 1) and `label` (int64).

    Args:
        path: The folder of idx files, gzipped or not, or a folder above it.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
    """
    return named_dataset("mnist", partial(_load, MNIST), path, split, download)


def fashion_mnist(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """Fashion-MNIST, with the columns and arguments of `mnist`."""
    return named_dataset("fashion_mnist", partial(_load, FASHION), path, split, download)


def _load(title: str, path: Path, split: str) -> Loaded:
    splits = SPLITS[split] if existing(path, title).is_dir() else SPLITS[split][:1]
    pairs = [mnist_files.find(path, title, each) for each in splits]
    stamps = [stamp(file) for pair in pairs for file in (pair.images, pair.labels)]
    versions = [Version.of(pair.images) for pair in pairs]
    images, labels = zip(*map(_arrays, pairs), strict=True)
    return Loaded(
        title=f"{title} {split if len(pairs) > 1 else pairs[0].split}",
        images=images,
        labels={"label": np.concatenate(labels, dtype=np.int64)},
        classes=_CLASSES[title],
        origins=[str(pair.images) for pair in pairs],
        versions=versions,
        stamps=stamps,
    )


def _arrays(pair: Pair) -> tuple[Array, Array]:
    images = File.on_disk(pair.images).parse(partial(idx.parse, row_shape=(28, 28)))
    labels = File.on_disk(pair.labels).parse(partial(idx.parse, row_shape=()))
    if len(images) != len(labels):
        raise DataError(
            f"{pair.images} has {len(images):,} images, but {pair.labels} {len(labels):,} labels."
        )
    if len(wrong := np.flatnonzero(labels > 9)):
        raise DataError(f"Row {wrong[0]} of {pair.labels} has label {labels[wrong[0]]}, not one of 0 to 9.")
    return images.reshape(-1, 28, 28, 1), labels
