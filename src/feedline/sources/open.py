"""Opening a dataset without naming its format."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.dataset.dataset import Dataset
from feedline.formats.memory import mapped
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.cifar import cifar10, is_cifar10
from feedline.sources.files import PathLike, contents, existing, naming


class _Format(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]
    opens: Callable[[PathLike, str | None], Dataset]


# The first to recognise a path opens it, so the more particular formats come first.
_FORMATS = (_Format("CIFAR-10", is_cifar10, lambda path, split: cifar10(path, split or "train")),)


def open(path: PathLike, split: str | None = None) -> Dataset:
    """The dataset at `path`, in whichever format it is. By default the training split, if it has splits."""
    if split is not None:
        checks.one_of("split", split, ("train", "test", "all"))
    full = existing(path, "a dataset")
    for candidate in _FORMATS:
        if candidate.recognises(full):
            return candidate.opens(path, split)
    known = ", ".join(candidate.name for candidate in _FORMATS)
    if full.is_dir():
        raise DataError(f"{full} holds no dataset in a known format ({known}). It holds {contents(full)}.")
    with naming(full):
        refuse_failed_download(mapped(full))
        raise DataError(f"it is damaged, or is not in a known format ({known})")
