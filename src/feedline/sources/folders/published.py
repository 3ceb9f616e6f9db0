"""Published datasets that their own marker files identify, such as ImageNet, CUB-200 and CelebA."""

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
from feedline.engine.columns import with_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.sources.evidence import Evidence, ReaderCall, Reading
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.names import SPLITS
from feedline.sources.paths import Missing, make_absolute, refuse_missing
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder, read_lines

Value = TypeVar("Value")

_KAGGLE = Path("ILSVRC", "Data", "CLS-LOC")
_SOLUTION, _MAPPING = "LOC_val_solution.csv", "LOC_synset_mapping.txt"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"
_LARGEST_IN_DEVKIT = 1 << 24
_TINY_ANSWERS = "val_annotations.txt"
_VAL_NAME = "ILSVRC2012_val_{:08}.JPEG"

_CUB_LISTS = "images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt"
_FOOD_LINE = re.compile(rb"[a-z_]+/\d+\s*")
# Each list, and its folders as torchvision and as the archives name them. The large images come first.
_PLACES = (
    ("train", "train_standard", ("data_large_standard", "data_large", "data_256_standard", "data_256")),
    ("train", "train_challenge", ("data_large_challenge", "data_large", "data_256_challenge", "data_256")),
    ("val", "val", ("val_large", "val_256")),
    ("test", "test", ("test_large", "test_256")),
)
_FACES = "img_align_celeba"


class Split(NamedTuple):
    folder: str
    """Of its images, from the layout's root."""
    classes: Sequence[str] | None
    names: Sequence[str] | None = None
    """Each row's file. Without them, `folder` is read as an image folder."""
    columns: Mapping[str, Array] = {}


Splits: TypeAlias = dict[str, Callable[[], Split]]
"""What reads each split that is there. It is empty for a folder in another layout."""


def first_of(root: Path, *names: str) -> str | None:
    return next((name for name in names if (root / name).exists()), None)


def lines_of(file: Path) -> list[str]:
    """Commas count as spaces, since Kaggle's copies have the same lists as CSV."""
    if not (lines := read_lines(file, None)):
        raise DataError(f"Cannot read {file}: it is empty. Download it again")
    return [line.replace(",", " ") for line in lines]


def folders_in(path: Path) -> list[str]:
    return [*folder.listing.folders] if (folder := Folder.at(path)) else []


def has_loose_images(path: Path) -> bool:
    return bool((folder := Folder.at(path)) and folder.image_count)


def columns_of(file: Path, count: int, headings: int = 0) -> list[list[str]]:
    """The first `count` words of each line."""
    lines = lines_of(file)[headings:]
    words = [word for line in lines for word in line.split(None, count)[:count]]
    if len(words) < count * len(lines):
        short = next(at for at, line in enumerate(lines) if len(line.split()) < count)
        raise DataError(
            f"Cannot read {file}: line {headings + short + 1:,} has fewer than {count} value(s). Download it again"
        )
    return [words[column::count] for column in range(count)]


def looked_up(keys: Iterable[str], values: Mapping[str, Value], file: Path, among: str) -> list[Value]:
    try:
        return [values[key] for key in keys]
    except KeyError as error:
        raise DataError(
            f"{file} has {error.args[0][:200]!r}, which is not among {among}. "
            "Download the dataset again, or list the rows that you have with fl.from_table"
        ) from None


def labelled(texts: Iterable[str], classes: Sequence[str], file: Path) -> dict[str, Array]:
    """The column `label`, with each text's place in `classes`."""
    places = {name: label for label, name in enumerate(classes)}
    return {"label": np.array(looked_up(texts, places, file, "the classes"), np.int64)}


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


def _joined(keys: list[str], asking: Path, file: Path) -> list[str]:
    """The second word of each key's line in `file`."""
    return looked_up(keys, dict(zip(*columns_of(file, 2), strict=True)), asking, f"the rows of {file.name}")


def cub200(root: Path) -> Splits:
    images, labels, sides, categories = lists = [root / name for name in _CUB_LISTS]
    if not (all(map(Path.is_file, lists)) and (root / "images").is_dir()):
        return {}

    def read(split: str) -> Split:
        ids, names = columns_of(images, 2)
        splits = looked_up(_joined(ids, images, sides), {"1": "train", "0": "test"}, sides, "0 and 1")
        ids, names = ([*compress(column, (each == split for each in splits))] for column in (ids, names))
        numbers, classes = columns_of(categories, 2)
        return Split("images", classes, names, labelled(_joined(ids, images, labels), numbers, labels))

    return {split: partial(read, split) for split in ("train", "test")}


def food101(root: Path) -> Splits:
    """Classes are sorted, as torchvision's are. `classes.txt` has them in another order."""

    def is_list(file: Path) -> bool:  # other datasets have a meta/train.txt too
        with file.open("rb") as stream:
            return bool(_FOOD_LINE.fullmatch(stream.readline(200)))

    def read(file: Path) -> Split:
        named = root / "meta" / "classes.txt"
        classes = sorted(columns_of(named, 1)[0]) if named.exists() else folders_in(root / "images")
        (stems,) = columns_of(file, 1)
        labels = labelled((stem.partition("/")[0] for stem in stems), classes, file)
        return Split("images", classes, [f"{stem}.jpg" for stem in stems], labels)

    files = {split: root / "meta" / f"{split}.txt" for split in SPLITS if (root / "images").is_dir()}
    return {split: partial(read, file) for split, file in files.items() if file.is_file() and is_list(file)}


def places365(root: Path) -> Splits:
    if not (categories := root / "categories_places365.txt").is_file():
        return {}

    def read(split: str, file: Path, folder: str) -> Split:
        classes, numbers = columns_of(categories, 2)
        names, *labels = columns_of(file, 1 if split == "test" else 2)
        columns = labelled(labels[0], numbers, file) if labels else {}
        return Split(folder, classes, [name.lstrip("/") for name in names], columns)

    splits: Splits = {}
    for split, name, folders in _PLACES:
        if (file := root / f"places365_{name}.txt").is_file() and (folder := first_of(root, *folders)):
            splits.setdefault(split, partial(read, split, file, folder))
    return splits


def aircraft(root: Path) -> Splits:
    """FGVC-Aircraft's variants, in the order of `variants.txt`, as torchvision gives them by default."""

    def read(file: Path) -> Split:
        classes, rows = lines_of(root / "variants.txt"), [line.partition(" ") for line in lines_of(file)]
        labels = labelled((name for _, _, name in rows), classes, file)
        return Split("images", classes, [f"{stem}.jpg" for stem, _, _ in rows], labels)

    files = {
        split: root / f"images_variant_{split}.txt" for split in SPLITS if (root / "variants.txt").is_file()
    }
    return {split: partial(read, file) for split, file in files.items() if file.is_file()}


def celeba(root: Path) -> Splits:
    """As its authors, torchvision and Kaggle each lay it out."""

    def found(folder: str, stem: str) -> Path | None:
        name = first_of(root, f"{stem}.txt", f"{stem}.csv", f"{folder}/{stem}.txt")
        return root / name if name else None

    attributes, sides = found("Anno", "list_attr_celeba"), found("Eval", "list_eval_partition")
    folder = first_of(root, str(Path(_FACES, _FACES)), _FACES, str(Path("Img", _FACES)))
    if not (attributes and sides and folder):
        return {}

    def read(split: str) -> Split:
        names, numbers = columns_of(sides, 2, headings=int(sides.suffix == ".csv"))
        splits = looked_up(numbers, dict(zip("012", SPLITS, strict=True)), sides, "0, 1 and 2")
        names = [*compress(names, (each == split for each in splits))]
        classes, lines = _attributes(attributes)
        chosen = looked_up(names, lines, sides, f"the rows of {attributes.name}")
        identities = found("Anno", "identity_CelebA")
        try:
            signs = np.loadtxt(chosen, np.int8, ndmin=2) if chosen else np.empty((0, len(classes)))
            columns = {"label": (signs > 0).astype(np.float32).reshape(len(names), len(classes))}
        except ValueError as error:
            raise DataError(f"Cannot read {attributes}: {error}. Download it again") from error
        if identities and identities.suffix == ".txt":
            columns["identity"] = np.array(_joined(names, sides, identities), np.int64)
        return Split(folder, classes, names, columns)

    return {split: partial(read, split) for split in SPLITS}


def _attributes(file: Path) -> tuple[list[str], dict[str, str]]:
    """Their names, and each image's values. The text file starts with a count, and does not head its files."""
    lines, is_csv = lines_of(file), file.suffix == ".csv"
    heading, *rows = lines if is_csv else lines[1:] or [""]
    return heading.split()[is_csv:], dict(row.partition(" ")[::2] for row in rows)


_LAYOUTS = {
    "ImageNet": imagenet,
    "Tiny-ImageNet": tiny_imagenet,
    "CUB-200": cub200,
    "Food-101": food101,
    "Places365": places365,
    "FGVC-Aircraft": aircraft,
    "CelebA": celeba,
}


def find_published(view: Evidence) -> Iterator[Reading]:
    top, asked = Path(view.top.path), view.asked
    roots = [(Path(folder.path), folder.given) for folder in list_wrappers(view.top)]
    if is_val := is_flat_val(top):
        above = os.path.dirname(view.path.rstrip(os.sep)) if Path(view.path).name else os.pardir
        roots, asked = [(top.parent, above)], "val" if asked in (None, "train") else asked
    for name, layout in _LAYOUTS.items():
        for path, given in roots:
            if splits := {
                split: read for split, read in layout(path).items() if split == "val" or not is_val
            }:
                call = ReaderCall(
                    "open", partial(_open, name, os.path.expanduser(given), splits), (view.path, asked)
                )
                yield Reading(name, call, splits=tuple(splits))
                break


def _open(
    name: str, root: str, splits: Splits, path: str, split: str | None, missing: Missing = "error"
) -> Dataset:
    wanted = [*splits] if split == "all" else [split or "train"]
    if wanted[0] not in splits:
        raise FileNotFoundError(
            f"Looked for the split {wanted[0]!r} of {name} in {make_absolute(path)}. "
            f"It has the splits {format_list(splits)}."
        )
    parts = {each: _read_split(name, root, splits[each](), path, each, missing) for each in wanted}
    if 0 < len(bare := [each for each in parts if "label" not in parts[each].columns]) < len(parts):
        raise DataError(
            f"{name} has no labels for {format_list(bare)}. Open the other splits, and concat them"
        )
    return reduce(Dataset.concat, parts.values())


def _read_split(name: str, root: str, rows: Split, path: str, split: str, missing: Missing) -> Dataset:
    folder = os.path.join(root, rows.folder)
    if rows.names is None:
        return image_folder(folder, classes=rows.classes, missing=missing)
    if any(way in "\n".join(["", *rows.names]) for way in ("\n/", "../", "\\", "\0")):
        raise DataError(
            f"The list of {name}'s {split} images has a name that is not in {folder}. Download it again"
        )
    kept = _find_present(folder, rows.names, missing)
    names = StringArray(["\0".join(map(rows.names.__getitem__, kept.tolist()))] if len(kept) else [])
    columns = {column: values[kept] for column, values in rows.columns.items()}
    labels = columns.pop("label") if "label" in columns and columns["label"].ndim == 1 else None
    table = ImageTable(f"{name} {split}", str(make_absolute(folder)), os.path.join(folder, ""), names, labels)
    pipeline = with_decoding(Pipeline(table), "image", table.decoding("RGB"))
    if columns:
        pipeline = pipeline.joined(ArraysTable(columns, "HWC"))
    return make_dataset(
        pipeline, classes=rows.classes, call=("open", {"path": path, "split": split, "missing": missing})
    )


def _find_present(folder: str, names: Sequence[str], missing: Missing) -> Array:
    """The rows whose files are there."""
    present: set[str] = set()
    for prefix in {name[: name.rfind("/") + 1] for name in names}:
        if inner := Folder.at(os.path.join(folder, prefix)):
            present.update(prefix + name for name in inner.images)
    absent = (os.path.join(folder, name) for name in names if name not in present)
    refuse_missing(
        dict.fromkeys(absent, "it is listed, but is not there. Download or extract it again."), missing
    )
    return np.flatnonzero([name in present for name in names])
