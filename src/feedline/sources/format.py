"""What a source declares, so that `fl.open`, the commands and JSON can use it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from feedline.dataset.dataset import Dataset
from feedline.sources.paths import PathLike


class Format(NamedTuple):
    """One way that a dataset lies in files. A name and a function are enough, unless `fl.open` is to find it."""

    name: str
    function: Callable[..., Dataset] | None
    """The public one, if any. JSON calls it by its name, with the arguments that it gave to `dataset_of`."""
    open: Callable[[PathLike, str | None], Dataset] | None = None
    """With images decoded. The split is one of `SPLITS`, "all", or None for the default."""
    splits: Callable[[PathLike], tuple[str, ...]] = lambda path: ()
    """Those that are there, or none if the data is not split."""
    recognises: Callable[[Path], bool] = lambda path: False
    resembles: Callable[[Path], bool] = lambda path: False
    """A weaker claim, which counts only if no format recognises the path."""
    starts_like: Callable[[bytes], bool] = lambda head: False
    """For shards, which a URL or a pattern may name: whether these are the first bytes of one."""
