"""Opening a dataset without naming its format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.dataset.dataset import Dataset
from feedline.formats.memory import mapped
from feedline.formats.sniff import refuse_failed_download
from feedline.sources import cifar, cifar100, cifar_files, cifar_table, image_splits, mnist, mnist_files
from feedline.sources.files import SPLITS, PathLike, contents, existing, naming


class Survey(NamedTuple):
    format: str
    splits: tuple[str, ...]
    """Those that are there. It is empty where the data is not split."""


class _Format(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]
    opened: Callable[[PathLike, str | None], Dataset]
    splits: Callable[[Path], tuple[str, ...]]


def _named(reader: Callable[[PathLike, str], Dataset]) -> Callable[[PathLike, str | None], Dataset]:
    return lambda path, split: reader(path, checks.one_of("split", split or "train", SPLITS))


def _cifar(reader: Callable[[PathLike, str], Dataset], names: cifar_files.Naming) -> _Format:
    splits = partial(cifar_files.splits_in, names=names)
    return _Format(names.title, partial(cifar_table.recognises, names), _named(reader), splits)


def _mnist(reader: Callable[[PathLike, str], Dataset], title: str) -> _Format:
    splits = partial(mnist_files.splits_in, title=title)
    return _Format(title, lambda path: mnist_files.title_at(path) == title, _named(reader), splits)


# The first to recognise a path opens it, so the more particular formats come first.
_FORMATS = (
    _cifar(cifar.cifar10, cifar.NAMING),
    _cifar(cifar100.cifar100, cifar100.NAMING),
    _mnist(mnist.mnist, mnist_files.MNIST),
    _mnist(mnist.fashion_mnist, mnist_files.FASHION),
    _Format("image folder", image_splits.recognises, image_splits.opened, image_splits.splits_in),
)


def open(path: PathLike, split: str | None = None) -> Dataset:
    """The dataset at `path`, in whichever format it is, with its images decoded.

    Args:
        path: A file, folder or archive. For MindRecord, Parquet and tar shards, also a pattern or a URL.
        split: "train", "val", "test" or "all". By default the training split, if there are splits.
    """
    if split is not None:
        checks.one_of("split", split, ("train", "val", "test", "all"))
    return _format_of(existing(path, "a dataset")).opened(path, split)


def survey(path: PathLike) -> Survey:
    """What `open` would find, without reading the rows."""
    full = existing(path, "a dataset")
    found = _format_of(full)
    return Survey(found.name, found.splits(full))


def _format_of(path: Path) -> _Format:
    for candidate in _FORMATS:
        if candidate.recognises(path):
            return candidate
    known = ", ".join(candidate.name for candidate in _FORMATS)
    if path.is_dir():
        raise DataError(f"{path} holds no dataset in a known format ({known}). It holds {contents(path)}.")
    with naming(path):
        refuse_failed_download(mapped(path))
        raise DataError(f"it is damaged, or is not in a known format ({known})")
