"""Image datasets to augmented training batches: fast, reproducible and resumable."""

import importlib
from typing import TYPE_CHECKING

# Each public name and its module, which is imported when the name is first used.
_HOMES = {
    "DataError": "core.errors",
    "Dataset": "engine.dataset",
    "Draws": "batch.context",
    "Loader": "loader.loader",
    "Spec": "core.spec",
    "cifar10": "sources.classic.cifar",
    "cifar100": "sources.classic.cifar",
    "coco": "sources.detection.coco",
    "fashion_mnist": "sources.classic.mnist",
    "from_arrays": "sources.memory",
    "from_huggingface": "sources.shards.huggingface",
    "from_json": "interop.dataset_json",
    "from_sequence": "sources.memory",
    "from_table": "sources.tables.source",
    "image_files": "sources.folders.table",
    "image_folder": "sources.folders.image_folder",
    "image_pairs": "sources.folders.pairs",
    "keeps_geometry": "ops.containers",
    "load_cifar10": "sources.classic.cifar",
    "mask_folder": "sources.folders.pairs",
    "mindrecord": "sources.shards.mindrecord",
    "mnist": "sources.classic.mnist",
    "not_random": "ops.python",
    "open": "sources.open",
    "parquet": "sources.shards.parquet",
    "stats": "tools.stats",
    "voc": "sources.detection.voc",
    "webdataset": "sources.shards.webdataset",
    "write_mindrecord": "tools.write_mindrecord",
    "yolo": "sources.detection.yolo",
}

if TYPE_CHECKING:
    from feedline import collate as collate
    from feedline import samplers as samplers
    from feedline import targets as targets
    from feedline import transforms as transforms
    from feedline.batch.context import Draws as Draws
    from feedline.core.errors import DataError as DataError
    from feedline.core.spec import Spec as Spec
    from feedline.engine.dataset import Dataset as Dataset
    from feedline.interop.dataset_json import from_json as from_json
    from feedline.loader.loader import Loader as Loader
    from feedline.ops.containers import keeps_geometry as keeps_geometry
    from feedline.ops.python import not_random as not_random
    from feedline.sources.classic.cifar import cifar10 as cifar10
    from feedline.sources.classic.cifar import cifar100 as cifar100
    from feedline.sources.classic.cifar import load_cifar10 as load_cifar10
    from feedline.sources.classic.mnist import fashion_mnist as fashion_mnist
    from feedline.sources.classic.mnist import mnist as mnist
    from feedline.sources.detection.coco import coco as coco
    from feedline.sources.detection.voc import voc as voc
    from feedline.sources.detection.yolo import yolo as yolo
    from feedline.sources.folders.image_folder import image_folder as image_folder
    from feedline.sources.folders.pairs import image_pairs as image_pairs
    from feedline.sources.folders.pairs import mask_folder as mask_folder
    from feedline.sources.folders.table import image_files as image_files
    from feedline.sources.memory import from_arrays as from_arrays
    from feedline.sources.memory import from_sequence as from_sequence
    from feedline.sources.open import open as open
    from feedline.sources.shards.huggingface import from_huggingface as from_huggingface
    from feedline.sources.shards.mindrecord import mindrecord as mindrecord
    from feedline.sources.shards.parquet import parquet as parquet
    from feedline.sources.shards.webdataset import webdataset as webdataset
    from feedline.sources.tables.source import from_table as from_table
    from feedline.tools.stats import stats as stats
    from feedline.tools.write_mindrecord import write_mindrecord as write_mindrecord

    __version__: str
else:
    _MODULES = ["collate", "samplers", "targets", "transforms"]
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
