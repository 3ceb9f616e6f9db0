"""ImageNet and Tiny-ImageNet: class folders to train on, and a flat `val` whose labels lie in a list."""

import io
import tarfile
import zlib
from functools import partial
from pathlib import Path

from feedline.core.errors import DataError
from feedline.sources.folders.published.lists import (
    Split,
    Splits,
    columns_of,
    first_of,
    folders_in,
    has_loose_images,
    labelled,
    looked_up,
)
from feedline.sources.names import SPLITS

_KAGGLE = Path("ILSVRC", "Data", "CLS-LOC")
_SOLUTION, _MAPPING = "LOC_val_solution.csv", "LOC_synset_mapping.txt"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"
_LARGEST_IN_DEVKIT = 1 << 24
_TINY_ANSWERS = "val_annotations.txt"
_VAL_NAME = "ILSVRC2012_val_{:08}.JPEG"


def is_flat_val(folder: Path) -> bool:
    """Whether this is the `val` of either dataset, given alone."""
    return folder.name == "val" and bool(first_of(folder, _VAL_NAME.format(1), _TINY_ANSWERS))


def imagenet(root: Path) -> Splits:
    is_kaggle = (root / _KAGGLE).is_dir()
    images = _KAGGLE if is_kaggle else Path()
    lists = root.parents[2] if root.parts[-3:] == _KAGGLE.parts else root
    answers = first_of(lists, _SOLUTION, f"{_DEVKIT}/data", f"{_DEVKIT}.tar.gz")
    is_flat = (root / images / "val" / _VAL_NAME.format(1)).exists() or (
        answers and has_loose_images(root / images / "val")
    )
    if not is_kaggle and not is_flat:
        return {}

    def read(split: str) -> Split:
        folder, classes = str(images / split), _train_classes(root / images)
        if (is_kaggle or not classes) and (lists / _MAPPING).exists():
            classes = sorted(columns_of(lists / _MAPPING, 1)[0])
        if split != "val" or not is_flat:
            return Split(folder, classes)
        if not answers:
            raise DataError(
                f"The labels of {root / folder} are in another file. Put {_SOLUTION} or {_DEVKIT}.tar.gz in {lists}. "
                f"For the images alone, use fl.image_folder({str(root / folder)!r})"
            )
        names, wnids = _solution(lists / answers) if answers == _SOLUTION else _devkit(lists / answers)
        classes = classes or sorted(set(wnids))
        return Split(folder, classes, names, labelled(wnids, classes, lists / answers))

    return {split: partial(read, split) for split in SPLITS if (root / images / split).is_dir()}


def _train_classes(top: Path) -> list[str] | None:
    return (folders_in(top / "train") or None) if (top / "train").is_dir() else None


def _solution(file: Path) -> tuple[list[str], list[str]]:
    """Each row is an image, then a class and a box for each object. An image's objects are of one class."""
    rows = sorted(zip(*columns_of(file, 2, headings=1), strict=True))
    return [f"{stem}.JPEG" for stem, _ in rows], [wnid for _, wnid in rows]


def _devkit(path: Path) -> tuple[list[str], list[str]]:
    """Its numbers are not the usual labels. Only its MATLAB file says which class each stands for."""
    try:
        from scipy.io import loadmat
        from scipy.io.matlab import MatReadError
    except ImportError as error:
        raise ImportError(
            f"{path} needs SciPy. Run `pip install scipy`, or add Kaggle's {_SOLUTION}"
        ) from error
    try:
        meta, truth = _devkit_files(path)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnid_of = {str(int(each["ILSVRC2012_ID"])): str(each["WNID"]) for each in synsets}
        numbers = truth.decode().split()
    except (MatReadError, tarfile.TarError, zlib.error, EOFError, OSError, LookupError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}. Download it again") from error
    names = [_VAL_NAME.format(row + 1) for row in range(len(numbers))]
    return names, looked_up(numbers, wnid_of, path, "the classes of meta.mat")


def _devkit_files(path: Path) -> list[bytes]:
    if path.is_dir():
        return [(path.parent / name).read_bytes() for name in _DEVKIT_FILES]
    with tarfile.open(path) as archive:
        members = (archive.extractfile(f"{_DEVKIT}/{name}") for name in _DEVKIT_FILES)
        return [member.read(_LARGEST_IN_DEVKIT) for member in members if member]


def tiny_imagenet(root: Path) -> Splits:
    """Classes are sorted, as the folders of `train` are. `wnids.txt` has them in another order."""
    answers = root / "val" / _TINY_ANSWERS
    if not (answers.is_file() and has_loose_images(root / "val" / "images")):
        return {}

    def read(split: str) -> Split:
        classes = _train_classes(root)
        if not classes and (root / "wnids.txt").exists():
            classes = sorted(columns_of(root / "wnids.txt", 1)[0])
        folder = first_of(root, str(Path(split, "images"))) or split
        if split != "val":
            return Split(folder, classes)
        names, wnids = columns_of(answers, 2)
        classes = classes or sorted(set(wnids))
        return Split(folder, classes, names, labelled(wnids, classes, answers))

    return {split: partial(read, split) for split in SPLITS if (root / split).is_dir()}
