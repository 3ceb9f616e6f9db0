"""CIFAR-100."""

from functools import partial

from feedline.dataset.dataset import Dataset
from feedline.formats.cifar import CIFAR100
from feedline.sources import cifar_table
from feedline.sources.cifar_files import Naming
from feedline.sources.files import PathLike
from feedline.sources.named import named_dataset

NAMING = Naming(
    variant=CIFAR100,
    splits={"train": r"train(?:\.bin)?", "test": r"test(?:\.bin)?"},
    meta=r"meta|fine_label_names\.txt",
    archive=r"cifar-100-(binary|python)\.tar\.gz",
    examples={"train": "train[.bin]", "test": "test[.bin]"},
    rival=("CIFAR-10", r"(data_batch_\d+|test_batch)(\.bin)?|cifar-10-[\w-]+\.tar\.gz"),
)


def cifar100(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """CIFAR-100, with the columns `image` (uint8, 32 x 32 x 3), `label` (fine) and `coarse_label`.

    Args:
        path: The folder of binary or pickled files, a folder above it, one of the files, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
    """
    return named_dataset("cifar100", partial(cifar_table.load, NAMING), path, split, download)
