"""Image datasets to augmented training batches: fast, reproducible and resumable."""

import importlib
from typing import TYPE_CHECKING

# Each public name and its module, which is imported when the name is first used.
_HOMES = {
    "DataError": "core.errors",
    "Dataset": "dataset.dataset",
    "Loader": "loader.loader",
    "Spec": "core.spec",
    "cifar10": "sources.cifar",
    "from_arrays": "sources.arrays",
    "load_cifar10": "sources.cifar",
    "not_random": "transforms.python",
    "open": "sources.open",
}

if TYPE_CHECKING:
    from feedline import transforms as transforms
    from feedline.core.errors import DataError as DataError
    from feedline.core.spec import Spec as Spec
    from feedline.dataset.dataset import Dataset as Dataset
    from feedline.loader.loader import Loader as Loader
    from feedline.sources.arrays import from_arrays as from_arrays
    from feedline.sources.cifar import cifar10 as cifar10
    from feedline.sources.cifar import load_cifar10 as load_cifar10
    from feedline.sources.open import open as open
    from feedline.transforms.python import not_random as not_random
else:
    _MODULES = ["transforms"]
    __all__ = sorted({*_HOMES, *_MODULES} - {"open"})  # a star import must not hide the built-in

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"feedline.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("feedline")
        if name not in _HOMES:
            raise AttributeError(f"module 'feedline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"feedline.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*_HOMES, *_MODULES])
