"""Published datasets that their own marker files identify, such as ImageNet, CUB-200 and CelebA.

Each has a function in `_LAYOUTS` that looks for those files in a folder, and returns a reader for each split.
"""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import compress
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.engine.arrays import ArraysTable
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.inventory import Request
from feedline.sources.names import SPLITS
from feedline.sources.paths import Missing, make_absolute, refuse_missing
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder, read_lines

Value = TypeVar("Value")

_KAGGLE_IMAGES = Path("ILSVRC", "Data", "CLS-LOC")
_KAGGLE_LABELS, _KAGGLE_CLASSES = "LOC_val_solution.csv", "LOC_synset_mapping.txt"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"
_MAX_DEVKIT_FILE_BYTES = 1 << 24
_IMAGENET_VAL_NAME = "ILSVRC2012_val_{:08}.JPEG"
_TINY_IMAGENET_LABELS = "val_annotations.txt"
_CUB_LISTS = "images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt"
_FOOD101_LINE = re.compile(rb"[a-z_]+/\d+\s*")
# Each split, its list, and its folders as torchvision and as the archives name them. The large images come first.
_PLACES365_SPLITS = (
    ("train", "train_standard", ("data_large_standard", "data_large", "data_256_standard", "data_256")),
    ("train", "train_challenge", ("data_large_challenge", "data_large", "data_256_challenge", "data_256")),
    ("val", "val", ("val_large", "val_256")),
    ("test", "test", ("test_large", "test_256")),
)
_CELEBA_IMAGES = "img_align_celeba"


class _Rows(NamedTuple):
    """What a dataset's lists say about one split."""

    folder: str
    """The folder of the images, from the dataset's root."""
    classes: Sequence[str] | None
    names: Sequence[str] | None = None
    """Each row's file. If it is None, `folder` is read as an image folder."""
    columns: Mapping[str, Array] = {}


_SplitReaders: TypeAlias = dict[str, Callable[[], _Rows]]
"""A function for each split that is there. It is empty for a folder in another layout."""


def find_published(request: Request) -> Iterator[Candidate]:
    """Recognise a published dataset in the folder, or in one that it only wraps."""
    if not (view := request.inventory) or not view.is_folder_on_disk:
        return
    top, split = Path(view.top.path), view.requested
    roots = [(Path(folder.path), folder.given) for folder in list_wrappers(view.top)]
    # The `val` of ImageNet or Tiny-ImageNet may be opened alone, though its labels and classes lie above it.
    if is_val := top.name == "val" and _find_first(top, _IMAGENET_VAL_NAME.format(1), _TINY_IMAGENET_LABELS):
        parent = os.path.dirname(view.path.rstrip(os.sep)) if Path(view.path).name else os.pardir
        roots = [(top.parent, parent)]
        split = "val" if split in (None, "train") else split
    for title, find_layout in _LAYOUTS.items():
        for root, given_root in roots:
            if readers := {
                name: read for name, read in find_layout(root).items() if name == "val" or not is_val
            }:
                reader = partial(_open, title, os.path.expanduser(given_root), readers)
                yield Candidate(
                    title, ReaderCall.from_function(reader, view.path, split), splits=tuple(readers)
                )
                break


def _open(
    title: str, root: str, readers: _SplitReaders, path: str, split: str | None, missing: Missing = "error"
) -> Dataset:
    splits = [*readers] if split == "all" else [split or "train"]
    if splits[0] not in readers:
        raise FileNotFoundError(
            f"Looked for the split {splits[0]!r} of {title} in {make_absolute(path)}. "
            f"It has the splits {format_list(readers)}."
        )
    datasets = {name: _open_split(title, root, readers[name](), path, name, missing) for name in splits}
    unlabelled = [name for name, dataset in datasets.items() if "label" not in dataset.columns]
    if 0 < len(unlabelled) < len(datasets):
        raise DataError(
            f"{title} has no labels for {format_list(unlabelled)}. Open the other splits, and concat them"
        )
    return reduce(Dataset.concat, datasets.values())


def _open_split(title: str, root: str, rows: _Rows, path: str, split: str, missing: Missing) -> Dataset:
    folder = os.path.join(root, rows.folder)
    if rows.names is None:
        return image_folder(folder, classes=rows.classes, missing=missing)
    all_names = "\n".join(["", *rows.names])
    if any(escape in all_names for escape in ("\n/", "../", "\\", "\0")):
        raise DataError(
            f"The list of {title}'s {split} images has a name that is not in {folder}. Download it again"
        )
    kept = _find_present(folder, rows.names, missing)
    names = StringArray(["\0".join(map(rows.names.__getitem__, kept.tolist()))] if len(kept) else [])
    columns = {column: values[kept] for column, values in rows.columns.items()}
    labels = columns.pop("label") if "label" in columns and columns["label"].ndim == 1 else None
    table = ImageTable(
        f"{title} {split}", str(make_absolute(folder)), os.path.join(folder, ""), names, labels
    )
    pipeline = add_decoding(Pipeline(table), "image", table.make_decoder("RGB"))
    if columns:
        pipeline = pipeline.join(ArraysTable(columns, "HWC"))
    call = "open", {"path": path, "split": split, "missing": missing}
    return make_dataset(pipeline, classes=rows.classes, call=call)


def _find_present(folder: str, names: Sequence[str], missing: Missing) -> Array:
    """Return the rows whose files are there. A published list is exact, so no name is matched loosely."""
    present: set[str] = set()
    for prefix in {name[: name.rfind("/") + 1] for name in names}:
        if inner := Folder.from_path(os.path.join(folder, prefix)):
            present.update(prefix + name for name in inner.images)
    absent = (os.path.join(folder, name) for name in names if name not in present)
    refuse_missing(
        dict.fromkeys(absent, "it is listed, but is not there. Download or extract it again."), missing
    )
    return np.flatnonzero([name in present for name in names])


def _find_imagenet(root: Path) -> _SplitReaders:
    """Find Kaggle's layout, or one whose `val` has no class folders. Any other is a plain image folder."""
    is_kaggle = (root / _KAGGLE_IMAGES).is_dir()
    images = _KAGGLE_IMAGES if is_kaggle else Path()
    lists = root.parents[2] if root.parts[-3:] == _KAGGLE_IMAGES.parts else root
    labels = _find_first(lists, _KAGGLE_LABELS, f"{_DEVKIT}/data", f"{_DEVKIT}.tar.gz")
    val = root / images / "val"
    is_flat = (val / _IMAGENET_VAL_NAME.format(1)).exists() or (labels and _has_loose_images(val))
    if not is_kaggle and not is_flat:
        return {}

    def read(split: str) -> _Rows:
        folder, classes = str(images / split), _list_training_classes(root / images)
        if (is_kaggle or not classes) and (lists / _KAGGLE_CLASSES).exists():
            classes = sorted(_read_columns(lists / _KAGGLE_CLASSES, 1)[0])
        if split != "val" or not is_flat:
            return _Rows(folder, classes)
        if not labels:
            raise DataError(
                f"The labels of {root / folder} are in another file. Put {_KAGGLE_LABELS} or {_DEVKIT}.tar.gz in "
                f"{lists}. For the images alone, use fl.image_folder({str(root / folder)!r})"
            )
        names, wnids = (_read_kaggle_labels if labels == _KAGGLE_LABELS else _read_devkit)(lists / labels)
        classes = classes or sorted(set(wnids))
        return _Rows(folder, classes, names, _make_label_column(wnids, classes, lists / labels))

    return {split: partial(read, split) for split in SPLITS if (root / images / split).is_dir()}


def _read_kaggle_labels(file: Path) -> tuple[list[str], list[str]]:
    """Read each image's name and WordNet id. A row has a class and a box for each object, and all are of one class."""
    rows = sorted(zip(*_read_columns(file, 2, header_lines=1), strict=True))
    return [f"{stem}.JPEG" for stem, _ in rows], [wnid for _, wnid in rows]


def _read_devkit(path: Path) -> tuple[list[str], list[str]]:
    """Read each image's name and WordNet id. The devkit has numbers of its own, which only its MATLAB file explains."""
    try:
        from scipy.io import loadmat
        from scipy.io.matlab import MatReadError
    except ImportError as error:
        raise ImportError(
            f"{path} needs SciPy. Run `pip install scipy`, or add Kaggle's {_KAGGLE_LABELS}"
        ) from error
    try:
        meta, ground_truth = _read_devkit_files(path)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
        numbers = ground_truth.decode().split()
    except (MatReadError, tarfile.TarError, zlib.error, EOFError, OSError, LookupError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}. Download it again") from error
    names = [_IMAGENET_VAL_NAME.format(row + 1) for row in range(len(numbers))]
    return names, _look_up(numbers, wnids, path, "the classes of meta.mat")


def _read_devkit_files(path: Path) -> list[bytes]:
    if path.is_dir():
        return [(path.parent / name).read_bytes() for name in _DEVKIT_FILES]
    with tarfile.open(path) as archive:
        members = (archive.extractfile(f"{_DEVKIT}/{name}") for name in _DEVKIT_FILES)
        return [member.read(_MAX_DEVKIT_FILE_BYTES) for member in members if member]


def _find_tiny_imagenet(root: Path) -> _SplitReaders:
    """Find Tiny-ImageNet. Its classes are sorted, as the folders of `train` are, and not in `wnids.txt`'s order."""
    labels = root / "val" / _TINY_IMAGENET_LABELS
    if not (labels.is_file() and _has_loose_images(root / "val" / "images")):
        return {}

    def read(split: str) -> _Rows:
        classes = _list_training_classes(root)
        if not classes and (root / "wnids.txt").exists():
            classes = sorted(_read_columns(root / "wnids.txt", 1)[0])
        folder = _find_first(root, str(Path(split, "images"))) or split
        if split != "val":
            return _Rows(folder, classes)
        names, wnids = _read_columns(labels, 2)
        classes = classes or sorted(set(wnids))
        return _Rows(folder, classes, names, _make_label_column(wnids, classes, labels))

    return {split: partial(read, split) for split in SPLITS if (root / split).is_dir()}


def _find_cub200(root: Path) -> _SplitReaders:
    images, labels, partition, categories = lists = [root / name for name in _CUB_LISTS]
    if not (all(map(Path.is_file, lists)) and (root / "images").is_dir()):
        return {}

    def read(split: str) -> _Rows:
        ids, names = _read_columns(images, 2)
        splits = _look_up(_join(ids, images, partition), {"1": "train", "0": "test"}, partition, "0 and 1")
        is_kept = [row_split == split for row_split in splits]
        numbers, classes = _read_columns(categories, 2)
        columns = _make_label_column(_join([*compress(ids, is_kept)], images, labels), numbers, labels)
        return _Rows("images", classes, [*compress(names, is_kept)], columns)

    return {split: partial(read, split) for split in ("train", "test")}


def _find_food101(root: Path) -> _SplitReaders:
    """Find Food-101. Its classes are sorted, as torchvision's are, and not in `classes.txt`'s order."""

    def is_list(file: Path) -> bool:  # other datasets have a meta/train.txt too
        with file.open("rb") as stream:
            return bool(_FOOD101_LINE.fullmatch(stream.readline(200)))

    def read(file: Path) -> _Rows:
        class_list = root / "meta" / "classes.txt"
        classes = (
            sorted(_read_columns(class_list, 1)[0]) if class_list.exists() else _list_folders(root / "images")
        )
        (stems,) = _read_columns(file, 1)
        columns = _make_label_column((stem.partition("/")[0] for stem in stems), classes, file)
        return _Rows("images", classes, [f"{stem}.jpg" for stem in stems], columns)

    files = {split: root / "meta" / f"{split}.txt" for split in SPLITS if (root / "images").is_dir()}
    return {split: partial(read, file) for split, file in files.items() if file.is_file() and is_list(file)}


def _find_places365(root: Path) -> _SplitReaders:
    if not (categories := root / "categories_places365.txt").is_file():
        return {}

    def read(split: str, file: Path, folder: str) -> _Rows:
        classes, numbers = _read_columns(categories, 2)
        names, *labels = _read_columns(file, 1 if split == "test" else 2)
        columns = _make_label_column(labels[0], numbers, file) if labels else {}
        return _Rows(folder, classes, [name.lstrip("/") for name in names], columns)

    readers: _SplitReaders = {}
    for split, name, folders in _PLACES365_SPLITS:
        if (file := root / f"places365_{name}.txt").is_file() and (folder := _find_first(root, *folders)):
            readers.setdefault(split, partial(read, split, file, folder))
    return readers


def _find_aircraft(root: Path) -> _SplitReaders:
    """Find FGVC-Aircraft. Its classes are the variants, in the order of `variants.txt`, as in torchvision."""
    if not (variants := root / "variants.txt").is_file():
        return {}

    def read(file: Path) -> _Rows:
        classes, rows = _read_list(variants), [line.partition(" ") for line in _read_list(file)]
        columns = _make_label_column((variant for _, _, variant in rows), classes, file)
        return _Rows("images", classes, [f"{stem}.jpg" for stem, _, _ in rows], columns)

    files = {split: root / f"images_variant_{split}.txt" for split in SPLITS}
    return {split: partial(read, file) for split, file in files.items() if file.is_file()}


def _find_celeba(root: Path) -> _SplitReaders:
    """Find CelebA as its authors, torchvision or Kaggle lay it out. Its label is the multi-hot attributes."""

    def find_list(folder: str, stem: str) -> Path | None:
        name = _find_first(root, f"{stem}.txt", f"{stem}.csv", f"{folder}/{stem}.txt")
        return root / name if name else None

    attributes, partition = find_list("Anno", "list_attr_celeba"), find_list("Eval", "list_eval_partition")
    folder = _find_first(
        root, *(os.path.join(parent, _CELEBA_IMAGES) for parent in (_CELEBA_IMAGES, "", "Img"))
    )
    if not (attributes and partition and folder):
        return {}

    def read(split: str) -> _Rows:
        names, numbers = _read_columns(partition, 2, header_lines=int(partition.suffix == ".csv"))
        splits = _look_up(numbers, dict(zip("012", SPLITS, strict=True)), partition, "0, 1 and 2")
        names = [*compress(names, (row_split == split for row_split in splits))]
        classes, values_by_name = _read_attributes(attributes)
        lines = _look_up(names, values_by_name, partition, f"the rows of {attributes.name}")
        try:
            signs = np.loadtxt(lines, np.int8, ndmin=2) if lines else np.empty((0, len(classes)))
            columns = {"label": (signs > 0).astype(np.float32).reshape(len(names), len(classes))}
        except ValueError as error:
            raise DataError(f"Cannot read {attributes}: {error}. Download it again") from error
        if (identities := find_list("Anno", "identity_CelebA")) and identities.suffix == ".txt":
            columns["identity"] = np.array(_join(names, partition, identities), np.int64)
        return _Rows(folder, classes, names, columns)

    return {split: partial(read, split) for split in SPLITS}


def _read_attributes(file: Path) -> tuple[list[str], dict[str, str]]:
    """Read the names of CelebA's attributes, and each image's line of values."""
    lines = _read_list(file)
    if file.suffix == ".csv":
        names, rows = lines[0].split()[1:], lines[1:]
    else:  # it starts with a count, and has no header over the files' names
        names, rows = "".join(lines[1:2]).split(), lines[2:]
    return names, dict(row.partition(" ")[::2] for row in rows)


_LAYOUTS = {
    "ImageNet": _find_imagenet,
    "Tiny-ImageNet": _find_tiny_imagenet,
    "CUB-200": _find_cub200,
    "Food-101": _find_food101,
    "Places365": _find_places365,
    "FGVC-Aircraft": _find_aircraft,
    "CelebA": _find_celeba,
}


def _find_first(root: Path, *names: str) -> str | None:
    return next((name for name in names if (root / name).exists()), None)


def _list_folders(path: Path) -> list[str]:
    return [*folder.listing.folders] if (folder := Folder.from_path(path)) else []


def _list_training_classes(root: Path) -> list[str] | None:
    return (_list_folders(root / "train") or None) if (root / "train").is_dir() else None


def _has_loose_images(path: Path) -> bool:
    return bool((folder := Folder.from_path(path)) and folder.image_count)


def _read_list(file: Path) -> list[str]:
    """Read a list's lines. Commas become spaces, since Kaggle's copies have the same lists as CSV."""
    if not (lines := read_lines(file, None)):
        raise DataError(f"Cannot read {file}: it is empty. Download it again")
    return [line.replace(",", " ") for line in lines]


def _read_columns(file: Path, count: int, header_lines: int = 0) -> list[list[str]]:
    """Read the first `count` words of each line, as `count` columns."""
    lines = _read_list(file)[header_lines:]
    words = [word for line in lines for word in line.split(None, count)[:count]]
    if len(words) < count * len(lines):
        short = next(
            number for number, line in enumerate(lines, header_lines + 1) if len(line.split()) < count
        )
        raise DataError(
            f"Cannot read {file}: line {short:,} has fewer than {count} value(s). Download it again"
        )
    return [words[column::count] for column in range(count)]


def _look_up(keys: Iterable[str], values: Mapping[str, Value], keys_file: Path, among: str) -> list[Value]:
    """Return the value of each key. `among` describes the known keys, for the error."""
    try:
        return [values[key] for key in keys]
    except KeyError as error:
        raise DataError(
            f"{keys_file} has {error.args[0][:200]!r}, which is not among {among}. "
            "Download the dataset again, or list the rows that you have with fl.from_table"
        ) from None


def _join(keys: list[str], keys_file: Path, file: Path) -> list[str]:
    """Return the second word of each key's line in `file`."""
    return _look_up(
        keys, dict(zip(*_read_columns(file, 2), strict=True)), keys_file, f"the rows of {file.name}"
    )


def _make_label_column(names: Iterable[str], classes: Sequence[str], file: Path) -> dict[str, Array]:
    """Make the column `label`, which has each name's index in `classes`."""
    labels = {name: label for label, name in enumerate(classes)}
    return {"label": np.array(_look_up(names, labels, file, "the classes"), np.int64)}
