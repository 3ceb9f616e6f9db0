"""`fl.open`: ask every format for its reading of a tree, and take the one that accounts for all of it."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from feedline.core.errors import DataError, format_list
from feedline.engine.dataset import Dataset
from feedline.io.archive import is_archive
from feedline.io.mapping import mapped
from feedline.io.sniff import identify_unread, refuse_failed_download
from feedline.io.text import check_encoding
from feedline.sources.classic import cifar, mnist
from feedline.sources.detection import voc, yolo
from feedline.sources.detection.coco import coco, find_coco
from feedline.sources.detection.yolo_config import YAML
from feedline.sources.evidence import TABLES, Evidence, ReaderCall, Reading, find_split_of
from feedline.sources.folders.find import CLASS_FOLDERS, find_class_folders, find_img2dataset, find_masks
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.pairs import image_pairs, mask_folder
from feedline.sources.folders.published import find_published
from feedline.sources.folders.table import image_files
from feedline.sources.names import SPLITS, check_split, parse_name
from feedline.sources.paths import (
    Missing,
    PathLike,
    check_missing,
    make_absolute,
    name_file_in_errors,
    require_path,
)
from feedline.sources.shards import find as shards
from feedline.sources.shards import huggingface
from feedline.sources.shards.mindrecord import mindrecord
from feedline.sources.shards.parquet import parquet
from feedline.sources.shards.shard import shared_listings
from feedline.sources.shards.webdataset import webdataset
from feedline.sources.splits import SplitView
from feedline.sources.tables.find import find_tables
from feedline.sources.tables.source import from_table
from feedline.sources.tree import MAX_ILLUSTRATIONS, File, Folder, read_file

Format: TypeAlias = Callable[[Evidence], Iterable[Reading]]
"""One whose images are files. It says how it would read one split of a tree."""
RecordFormat: TypeAlias = Callable[[str, str | None], Iterable[Reading]]
"""One whose files hold their images. It is given a path, which may be a file, and the split."""

_KNOWN_SETS: Sequence[RecordFormat] = cifar.find_cifar, mnist.find_mnist
_RECORDS: Sequence[RecordFormat] = shards.find_shards, huggingface.find_saved, mnist.find_idx
_PUBLISHED: Sequence[Format] = find_published, find_img2dataset
# A later group is asked only if no earlier one accounts for the tree, since VOC is also a folder of masks.
_ANNOTATED: Sequence[Sequence[Format]] = (voc.find_voc,), (yolo.find_yolo, find_coco, find_masks, find_tables)
# These lie beside the images, and not above them.
_ANNOTATION_FOLDERS = "annotations", "annotation", "labels", "meta", "lists", "splits"
_ANNOTATION_FILES = ".json", ".yaml", ".yml", *TABLES


def explain_readings(view: Evidence | None, rejected: dict[str, list[Reading]]) -> DataError:
    """Say what is there, what each reading could not place, and the calls to choose from."""
    start = f"Cannot tell how to read {view.top.path if view else 'this file'}."
    if view and view.image_folders:
        folders = format_list((os.path.relpath(each.path, view.top.path) for each in view.image_folders), 4)
        start += f" It has {view.image_count:,} image(s) in {folders}."
    lines = [f"{start} These calls do as they are told:"]
    for problem, readings in filter(itemgetter(1), rejected.items()):
        lines += [f"  {reading.offer or reading.call}" for reading in readings]
        lines.append(f"      {problem}." if problem[0].isupper() else f"      That {problem}.")
    formats = {reading.format for readings in rejected.values() for reading in readings}
    if view and view.top.archive:
        lines.append(
            "Only images, class folders and tables of labels are read inside an archive. Extract it."
        )
    elif view and formats == {CLASS_FOLDERS} and (view.lists or view.sidecars):
        lines.append(
            "If a labelling tool wrote those files, export as COCO, YOLO or VOC. For a table, see fl.from_table."
        )
    return DataError("\n".join(lines + (view.remarks if view else [])))


def explain_no_dataset(path: PathLike) -> DataError:
    """Name what is there, where no format sees a dataset."""
    known = "images, COCO, YOLO, VOC, CIFAR, MNIST, MindRecord, Parquet, Arrow or tar shards"
    full = make_absolute(path)
    if top := Folder.at(path):
        files = [file for folder in top.walk() for file in folder.files]
        for suffix, count in Counter(file.suffix for file in files).most_common(3):
            first = next(file for file in files if file.suffix == suffix)
            if kind := identify_unread(read_file(first.path, 512), first.name):
                return DataError(
                    f"{full} holds no images, but {count:,} {suffix} file(s). {first.path} is {kind}."
                )
        for file in shards.list_compressed_shards(full)[:1]:
            return DataError(
                f"{file} is compressed, so no sample can be read from its middle. Decompress or extract it."
            )
        remedy = " If it holds records or shards, extract it." * bool(top.archive)
        return DataError(f"Found no dataset in a known format ({known}). {top.describe()}.{remedy}")
    with name_file_in_errors(require_path(path, "a dataset")):
        refuse_failed_download(content := mapped(full))
        if kind := identify_unread(content[:512], full.name):
            raise DataError(f"it is {kind}")
        if full.suffix.lower() in TABLES:
            raise DataError(
                "it is no table of the images beside it. Name its columns and their folder in fl.from_table"
            )
        hint = ". Only a zip or a plain tar of images is read in place, so extract it" * is_archive(full)
        raise DataError(f"it is not in a known format ({known}){hint}")


class Survey(NamedTuple):
    format: str
    splits: tuple[str, ...]
    """Those that are there. It is empty where the data is not split."""


def open(
    path: PathLike, split: str | None = None, *, missing: Missing = "error", encoding: str | None = None
) -> Dataset:
    """The dataset at `path`, in whichever format accounts for its files, with its images decoded.

    If no format does, or two do, the error lists the explicit calls to choose from.

    Args:
        path: A folder, a zip, a tar, or a file of records or annotations. For shards, also a pattern or a URL.
        split: "train", "val", "test" or "all". By default the training split, or everything if there are no splits.
        missing: "skip" leaves out the rows whose files are absent or of a kind that cannot be read.
        encoding: Of label files that are not Unicode, such as "cp1252" or "shift_jis".
    """
    options = {"missing": check_missing(missing), "encoding": check_encoding(encoding)}
    with shared_listings():
        return run_calls(
            [reading.call.with_options(**options) for reading in choose_readings(path, split, encoding)]
        )


FUNCTIONS: dict[str, Callable[..., Dataset]] = {
    function.__name__: function
    for function in (
        *(open, cifar.cifar10, cifar.cifar100, mnist.mnist, mnist.fashion_mnist, voc.voc, yolo.yolo, coco),
        *(image_folder, image_files, mask_folder, image_pairs, from_table, mindrecord, parquet, webdataset),
    )
}
"""Those that a saved dataset may call."""


def run_calls(calls: Iterable[ReaderCall]) -> Dataset:
    """The rows of each, one after another. An error says which call it came from."""
    datasets = []
    for call in calls:
        try:
            datasets.append(call.run())
        except DataError as error:
            if call.name not in ("open", "from_json"):
                error.args = (f"{str(error).rstrip('.')}. It was opened as {call}",)
            raise
    return functools.reduce(Dataset.concat, datasets)


@shared_listings()
def choose_readings(path: PathLike, split: str | None, encoding: str | None = None) -> list[Reading]:
    """The one reading of a split, or for "all" that of each."""
    if (split := check_split(split)) != "all":
        return [_require(path, split, encoding)]
    return [*_read_each_split(path, encoding, "all").values()]


@shared_listings()
def survey(path: PathLike, encoding: str | None = None) -> Survey:
    """What `open` would find, without reading the rows."""
    readings = _read_each_split(path, encoding, None)
    first = next(iter(readings.values()))
    return Survey(first.format, first.list_splits(*filter(None, readings)))


def _read_each_split(path: PathLike, encoding: str | None, whole: str | None) -> dict[str | None, Reading]:
    """By split, or by None where the data is not split or its format chooses for itself."""
    first = _choose(path, whole, encoding)
    if first and first.splits is not None:
        return {None: first}
    view = _look_at(path, None, encoding)
    held_out = [] if not view or view.only or view.named_split or view.split != "train" else SPLITS[1:]
    chosen = {"train": first} | {split: _choose(path, split, encoding) for split in held_out}
    readings: dict[str | None, Reading] = {split: reading for split, reading in chosen.items() if reading}
    if not readings:
        raise explain_no_dataset(path)
    if (leading := next(iter(readings.values()))).has_targets:
        # A test set whose annotations are not public is opened only if it is asked for.
        readings = {split: reading for split, reading in readings.items() if reading.format == leading.format}
    is_split = [*readings] != ["train"] or (
        view and view.split == "train" and (view.splits or any(map(view.split_of_file, view.lists)))
    )
    return readings if is_split else {None: leading}


def _require(path: PathLike, split: str | None, encoding: str | None) -> Reading:
    if reading := _choose(path, split, encoding):
        return reading
    try:
        splits = survey(path, encoding).splits
    except DataError:  # which is about another split, if there are any
        if not ((view := _look_at(path, split, encoding)) and (splits := view.splits)):
            raise
    there = f"It has the splits {format_list(splits)}" if splits else "It has no splits, so pass none"
    raise FileNotFoundError(f"Looked for the split {split or 'train'!r} in {make_absolute(path)}. {there}.")


def _look_at(path: PathLike, split: str | None, encoding: str | None) -> Evidence | None:
    """None for a file that is neither a folder of images in an archive nor one of annotations."""
    given, full = os.fspath(path), make_absolute(path)
    if not full.is_file():
        folder = Folder.require(path, "a dataset")
        own = parse_name(folder.name).split
        is_doubled = (
            own in ("val", "test")
            and split in (None, "train", "all")
            and SplitView(folder, None).splits == (own,)
        )
        return Evidence(folder, given, own if is_doubled else split, encoding)
    if full.suffix.lower() not in _ANNOTATION_FILES:
        top = Folder.at(path) if shards.is_folder_of_images(full) else None
        return Evidence(top, given, split, encoding) if top else None
    base, name = os.path.split(given)
    file = File(str(full.parent), base, name)
    if full.parent.name.lower() in _ANNOTATION_FOLDERS:
        base = os.path.normpath(os.path.join(base, os.pardir))
    own = None if file.suffix in YAML else find_split_of(file)
    if own and split not in (None, "train", "all", own):
        return None
    return Evidence(Folder.require(base or os.curdir, "a dataset"), given, own or split, encoding, only=file)


def _choose(path: PathLike, split: str | None, encoding: str | None) -> Reading | None:
    """The reading that accounts for a split. None if no format sees anything of it."""
    if shards.is_named_remotely_or_by_pattern(path):
        return shards.read_named(os.fspath(path), split)
    known = _ask_records(_KNOWN_SETS, path, split)
    if not (view := None if known and make_absolute(path).is_file() else _look_at(path, split, encoding)):
        return _pick_one(None, known or _ask_records(_RECORDS, path, split))
    if known and view.image_count > MAX_ILLUSTRATIONS:
        raise explain_readings(
            view, {"leaves out the images": known, "leaves out the rest": [*find_class_folders(view)]}
        )
    is_on_disk = not (view.only or view.top.archive)
    if marked := known or [reading for find in _PUBLISHED if is_on_disk for reading in find(view)]:
        return _pick_one(view, marked)
    rejected: dict[str, list[Reading]] = defaultdict(list)
    for formats in _ANNOTATED:
        if readings := _account(view, formats, rejected):
            return _pick_one(view, readings)
    records = functools.cache(lambda: _ask_records(_RECORDS, path, split) if is_on_disk else [])
    # Images come before the archive that they were extracted from, unless they are only illustrations.
    if not view.has_many_images and records():
        return _pick_one(view, records())
    if (readings := _account(view, [find_class_folders], rejected)) or not rejected:
        return _pick_one(view, [_number_as_training(view, reading) for reading in readings])
    if records() and view.image_count <= MAX_ILLUSTRATIONS:
        return _pick_one(view, records())
    raise explain_readings(view, rejected | {"leaves out the images": records()})


def _number_as_training(view: Evidence, reading: Reading) -> Reading:
    """A reader finds a training split of its own format. This is for class folders beside a training table."""
    is_held_out = reading.format == CLASS_FOLDERS and view.split != "train" and view.splits
    if (
        is_held_out
        and view.list_filled(view.find_class_root())
        and any(file.suffix in TABLES for file in view.files)
    ):
        with suppress(DataError):
            training = _choose(view.path, "train", view.encoding)
            if training and training.format != CLASS_FOLDERS:
                classes = training.call.with_options(missing="skip", encoding=view.encoding).run().classes
                return replace(reading, call=reading.call.with_options(classes=classes))
    return reading


def _ask_records(formats: Sequence[RecordFormat], path: PathLike, split: str | None) -> list[Reading]:
    return [
        reading
        for find in formats
        if make_absolute(path).exists()
        for reading in find(os.fspath(path), split)
    ]


def _account(view: Evidence, formats: Sequence[Format], rejected: dict[str, list[Reading]]) -> list[Reading]:
    """The readings that account for the split, or those of them that read every list.

    The others are added to `rejected`, under the reason.
    """
    accepted: list[Reading] = []
    for reading in (reading for find in formats for reading in find(view)):
        if reading.splits is None and not view.is_present:
            continue
        problem = " and ".join(view.find_unplaced(reading)) or reading.doubt
        if problem and view.split in ("val", "test") and view.split not in reading.list_splits(view.split):
            continue
        if view.top.archive and reading.call.name != "image_folder":
            problem = "cannot be read inside an archive"
        (rejected[problem] if problem else accepted).append(reading)
    return [reading for reading in accepted if {*view.lists} <= {*reading.files}] or accepted


def _pick_one(view: Evidence | None, readings: list[Reading]) -> Reading | None:
    if len(readings) > 1:
        raise explain_readings(view, {"Each of these fits": readings})
    return readings[0] if readings else None
