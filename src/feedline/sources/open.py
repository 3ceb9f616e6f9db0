"""Opening a dataset without naming its format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.dataset.dataset import Dataset
from feedline.formats.archive import is_archive
from feedline.formats.mapping import mapped
from feedline.formats.sniff import refuse_failed_download
from feedline.sources import open_shards, shard_splits
from feedline.sources.classic import cifar, cifar_search, mnist
from feedline.sources.classic import cifar as cifar100
from feedline.sources.classic import cifar as cifar_table
from feedline.sources.classic import mnist as mnist_files
from feedline.sources.folders import image_folder
from feedline.sources.folders.scan import SPLIT_WORDS
from feedline.sources.paths import SPLITS, PathLike, absolute, contents, existing, naming
from feedline.sources.shards import mindrecord, parquet, search, webdataset


class Survey(NamedTuple):
    format: str
    splits: tuple[str, ...]
    """Those that are there. It is empty where the data is not split."""


class _Format(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]
    opened: Callable[[PathLike, str | None], Dataset]
    splits: Callable[[PathLike], tuple[str, ...]]


def _named(reader: Callable[[PathLike, str], Dataset]) -> Callable[[PathLike, str | None], Dataset]:
    return lambda path, split: reader(path, checks.one_of("split", split or "train", SPLITS))


def _cifar(reader: Callable[[PathLike, str], Dataset], names: cifar_search.Naming) -> _Format:
    def splits(path: PathLike) -> tuple[str, ...]:
        return cifar_search.splits_in(absolute(path), names)

    return _Format(names.title, partial(cifar_table.recognises, names), _named(reader), splits)


def _mnist(reader: Callable[[PathLike, str], Dataset], title: str) -> _Format:
    def splits(path: PathLike) -> tuple[str, ...]:
        return mnist_files.splits_in(absolute(path), title)

    return _Format(title, lambda path: mnist_files.title_at(path) == title, _named(reader), splits)


def _records(name: str, source: ModuleType) -> _Format:
    def opened(path: PathLike, split: str | None) -> Dataset:
        dataset: Dataset = source.opened(path, "validation" if split == "val" else split)
        return dataset

    return _Format(name, source.recognises, opened, partial(shard_splits.splits_in, source))


_IMAGES = _Format("image folder", image_folder.recognises, image_folder.opened, image_folder.splits_in)
_RECORDS = {
    mindrecord: _records("MindRecord", mindrecord),
    parquet: _records("Parquet", parquet),
    webdataset: _records("WebDataset", webdataset),
}
# The first to recognise a path opens it. Images come before the archive that they were extracted from.
_FORMATS = (
    _cifar(cifar.cifar10, cifar.NAMES_10),
    _cifar(cifar100.cifar100, cifar100.NAMES_100),
    _mnist(mnist.mnist, mnist_files.MNIST),
    _mnist(mnist.fashion_mnist, mnist_files.FASHION),
    _IMAGES._replace(recognises=image_folder.is_evident),
    *_RECORDS.values(),
    _IMAGES,
)


def open(path: PathLike, split: str | None = None) -> Dataset:
    """The dataset at `path`, in whichever format it is, with its images decoded.

    Args:
        path: A file, folder or archive. For MindRecord, Parquet and tar shards, also a pattern or a URL.
        split: "train", "val", "test" or "all". By default the training split, if there are splits.
    """
    if split is not None:
        split = SPLIT_WORDS.get(split, split) if isinstance(split, str) else split
        checks.one_of("split", split, ("train", "val", "test", "all"))
    return _format_of(path).opened(path, split)


def survey(path: PathLike) -> Survey:
    """What `open` would find, without reading the rows."""
    found = _format_of(path)
    return Survey(found.name, found.splits(path))


def _format_of(given: PathLike) -> _Format:
    if search.is_url_or_pattern(given):
        return _RECORDS[open_shards.source_of(given)]
    if _is_stem_of_shards(absolute(given)):
        return _RECORDS[mindrecord]
    path = existing(given, "a dataset")
    for candidate in _FORMATS:
        if candidate.recognises(path):
            return candidate
    known = ", ".join(dict.fromkeys(candidate.name for candidate in _FORMATS))
    if path.is_dir():
        raise DataError(f"{path} holds no dataset in a known format ({known}). It holds {contents(path)}.")
    with naming(path):
        refuse_failed_download(mapped(path))
        hint = ". If it is an archive of images, extract it" if is_archive(path) else ""
        raise DataError(f"it is damaged, or is not in a known format ({known}){hint}")


def _is_stem_of_shards(path: Path) -> bool:
    """The path that was given to a writer of several MindRecord shards names no file."""
    firsts = (Path(f"{path}{zeros}") for zeros in ("0", "00", "000"))
    return not path.exists() and any(first.is_file() and mindrecord.recognises(first) for first in firsts)
