"""`fl.open`: ask every format how it would read a path, and take the one that accounts for all of its files.

To add a format, write a finder that turns a `Request` into `Candidate`s, and give it a line in `FORMATS`.
"""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from feedline.core.errors import DataError, format_list
from feedline.engine.dataset import Dataset
from feedline.io.archive import is_archive
from feedline.io.mapping import map_file
from feedline.io.sniff import describe_unsupported, refuse_failed_download
from feedline.io.text import check_encoding
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.classic.cifar import cifar10, cifar100, find_cifar
from feedline.sources.classic.mnist import fashion_mnist, find_idx, find_mnist, mnist
from feedline.sources.detection.coco import coco, find_coco
from feedline.sources.detection.voc import find_voc, voc
from feedline.sources.detection.yolo import find_yolo, yolo
from feedline.sources.folders.find import CLASS_FOLDERS, find_class_folders, find_masks
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.img2dataset import find_img2dataset
from feedline.sources.folders.pairs import image_pairs, mask_folder
from feedline.sources.folders.published import find_published
from feedline.sources.folders.table import image_files
from feedline.sources.inventory import Inventory, Request
from feedline.sources.names import SPLITS, check_split
from feedline.sources.paths import (
    TABLE_EXTENSIONS,
    Missing,
    PathLike,
    check_missing,
    make_absolute,
    name_file_in_errors,
    require_path,
)
from feedline.sources.shards import find as shards
from feedline.sources.shards.huggingface import find_saved_dataset
from feedline.sources.shards.mindrecord import mindrecord
from feedline.sources.shards.parquet import parquet
from feedline.sources.shards.shard import shared_listings
from feedline.sources.shards.webdataset import webdataset
from feedline.sources.tables.find import find_tables
from feedline.sources.tables.source import from_table
from feedline.sources.tree import MAX_ILLUSTRATIONS, Folder, read_file

Finder: TypeAlias = Callable[[Request], Iterable[Candidate]]
_Rejected: TypeAlias = dict[str, list[Candidate]]
"""The candidates that were not chosen, by the reason."""


class Rank(Enum):
    """The order in which formats are asked. A rank is asked only if no earlier one has a candidate that fits."""

    CLASSIC = auto()
    PUBLISHED = auto()
    VOC = auto()
    """It comes before the other annotated formats, since it is also a folder of masks."""
    ANNOTATED = auto()
    RECORDS = auto()
    """Files that hold their images. They give way to more images than would illustrate them."""
    PLAIN = auto()


class Format(NamedTuple):
    rank: Rank
    find: Finder
    readers: tuple[Callable[..., Dataset], ...] = ()
    """The public functions that read the format."""


def _by_path(find: Callable[[str, str | None], Iterable[Candidate]]) -> Finder:
    """Adapt a finder that takes only a path and a split."""
    return lambda request: find(request.given, request.split)


FORMATS = (
    Format(Rank.CLASSIC, find_cifar, (cifar10, cifar100)),
    Format(Rank.CLASSIC, find_mnist, (mnist, fashion_mnist)),
    Format(Rank.PUBLISHED, find_published),
    Format(Rank.PUBLISHED, find_img2dataset),
    Format(Rank.VOC, find_voc, (voc,)),
    Format(Rank.ANNOTATED, find_yolo, (yolo,)),
    Format(Rank.ANNOTATED, find_coco, (coco,)),
    Format(Rank.ANNOTATED, find_masks, (mask_folder, image_pairs)),
    Format(Rank.ANNOTATED, find_tables, (from_table,)),
    Format(Rank.RECORDS, _by_path(shards.find_shards), (mindrecord, parquet, webdataset)),
    Format(Rank.RECORDS, _by_path(find_saved_dataset)),
    Format(Rank.RECORDS, find_idx),
    Format(Rank.PLAIN, find_class_folders, (image_folder, image_files)),
)


def open(
    path: PathLike, split: str | None = None, *, missing: Missing = "error", encoding: str | None = None
) -> Dataset:
    """Open the dataset at `path`, in whichever format accounts for its files, with its images decoded.

    If no format does, or two do, the error lists the explicit calls to choose from.

    Args:
        path: A folder, a zip, a tar, or a file of records or annotations. For shards, also a pattern or a URL.
        split: "train", "val", "test" or "all". By default the training split, or everything if there are no splits.
        missing: "error" refuses a dataset whose files are absent or of a kind that cannot be read. "skip" leaves
            out their rows.
        encoding: The encoding of label files that are not Unicode, such as "cp1252" or "shift_jis".

    Examples:
        >>> import feedline as fl
        >>> photos = fl.open("photos")
        >>> len(photos), photos.classes
        (24, ['cat', 'dog', 'fox'])

    Notes:
        A format must account for the whole split. Each image has to be a row, a target, part of another split, or
        left out by a list. Each file that names those images has to be read. READMEs, licences, lists of classes,
        predictions and up to five stray images do not count. Nor does a file that lists every image alike, if it
        repeats the class folders or lies beside masks or objects.

        Folders are not taken for classes if they hold the same files, pair up as images and masks, are named like
        `images`, or are contradicted by a table. Images win over a tar or Parquet files beside them, unless they
        are only illustrations. A tar is a WebDataset shard if its images are not in class folders, or if most come
        with another file of their name.

        A split is named `train` or `training`; `val`, `valid`, `validation` or `dev`; or `test`, `testing` or
        `eval`. The case is free, and so is a prefix or suffix that the splits share. The name may stand at any
        level: `val/images`, `images/val`, `val_images`, `cat/val`, `val2017`, `val.csv` or `instances_val.json`.
        `trainval` serves where there is no `train`. A `train` among `bus` and `car` is a class, unless it holds
        classes itself.

        Images beside the splits' folders, as in `unlabeled`, are in no split. A test set without annotations opens
        as bare images. The commands and "all" leave it out of COCO, VOC and masks.

        A held-out split has the numbering of the training split beside it, also through its own reader. Only class
        folders beside a training table need `fl.open` for that. Classes that the training split lacks come last.
        Splits that have several classes and none in common, as in few-shot learning, each count from 0.
    """
    options = {"missing": check_missing(missing), "encoding": check_encoding(encoding)}
    with shared_listings():
        candidates = choose_candidates(path, split, encoding)
        return run_calls([candidate.call.with_options(**options) for candidate in candidates])


READERS: dict[str, Callable[..., Dataset]] = {
    "open": open,
    **{reader.__name__: reader for format in FORMATS for reader in format.readers},
}
"""The functions that a saved dataset may call, by name."""


def run_calls(calls: Iterable[ReaderCall]) -> Dataset:
    """Run the calls and concatenate their rows. An error says which call it came from."""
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
def choose_candidates(path: PathLike, split: str | None, encoding: str | None = None) -> list[Candidate]:
    """Return the one candidate that reads a split, or for "all" that of each split."""
    request = Request(path, check_split(split), encoding)
    if request.split == "all":
        return [*_choose_for_each_split(request).values()]
    if candidate := _choose(request):
        return [candidate]
    raise _explain_missing_split(request)


class Survey(NamedTuple):
    format: str
    splits: tuple[str, ...]
    """The splits that are there. It is empty if the data is not split."""


@shared_listings()
def survey(path: PathLike, encoding: str | None = None) -> Survey:
    """Find the format and the splits that `open` would, without reading the rows."""
    by_split = _choose_for_each_split(Request(path, None, encoding))
    first = next(iter(by_split.values()))
    return Survey(first.format, first.list_splits(*filter(None, by_split)))


def _choose(request: Request) -> Candidate | None:
    """Return the one candidate of the first rank that accounts for a split, or None if no format sees the split."""
    if shards.can_only_name_shards(request.path):
        return shards.identify_shards(request.given, request.split)
    if classic := [*_find(Rank.CLASSIC, request)]:
        return _pick_classic(request, classic)
    view = request.inventory
    rejected: _Rejected = defaultdict(list)
    for rank in Rank.PUBLISHED, Rank.VOC, Rank.ANNOTATED, Rank.RECORDS, Rank.PLAIN:
        if rank is Rank.RECORDS and view and view.has_many_images:
            continue  # images come before the records that they were extracted from
        if fitting := _keep_fitting(view, _find(rank, request), rejected):
            return _number_like_training(request, _pick_one(view, fitting))
    if not (view and rejected):
        return None
    records = [*_find(Rank.RECORDS, request)]
    if records and view.image_count <= MAX_ILLUSTRATIONS:
        return _pick_one(view, records)  # the images were illustrations after all
    raise _explain_candidates(view, rejected | {"leaves out the images": records})


def _choose_for_each_split(request: Request) -> dict[str | None, Candidate]:
    """Return each split's candidate. The one key is None if the data is not split, or its format names the splits."""
    first = _choose(request)
    if first and first.splits is not None:
        return {None: first}
    view = request.inventory
    chosen = {"train": first}
    if view and view.split == "train" and not (view.opened_file or view.top_split):
        chosen |= {split: _choose(replace(request, split=split)) for split in SPLITS[1:]}
    by_split: dict[str | None, Candidate] = {split: choice for split, choice in chosen.items() if choice}
    if not by_split:
        raise _explain_no_dataset(request.path)
    if (leading := next(iter(by_split.values()))).has_targets:
        # A test set whose annotations are not public is opened only if it is asked for.
        by_split = {split: choice for split, choice in by_split.items() if choice.format == leading.format}
    is_split = [*by_split] != ["train"] or (
        view and view.split == "train" and (view.splits or any(map(view.get_file_split, view.lists)))
    )
    return by_split if is_split else {None: leading}


def _find(rank: Rank, request: Request) -> Iterator[Candidate]:
    """Yield the candidates of every format of a rank."""
    if rank is Rank.RECORDS and request.inventory and not request.inventory.is_folder_on_disk:
        return  # an archive of images, or a file of annotations, holds no records
    for format in FORMATS:
        if format.rank is rank:
            yield from format.find(request)


def _keep_fitting(
    view: Inventory | None, candidates: Iterable[Candidate], rejected: _Rejected
) -> list[Candidate]:
    """Return the candidates that account for the split, and add the others to `rejected`.

    If some of them read every list, only those are returned.
    """
    fitting: list[Candidate] = []
    for candidate in candidates:
        if not (view and candidate.folders):
            fitting.append(candidate)
            continue
        if candidate.splits is None and not view.is_present:
            continue
        problem = " and ".join(view.list_omissions(candidate)) or candidate.ambiguity
        if problem and view.split in ("val", "test") and view.split not in candidate.list_splits(view.split):
            continue
        if view.top.archive and not candidate.reads_archives:
            problem = "cannot be read inside an archive"
        (rejected[problem] if problem else fitting).append(candidate)
    thorough = [choice for choice in fitting if view and choice.folders and {*view.lists} <= {*choice.files}]
    return thorough or fitting


def _pick_one(view: Inventory | None, candidates: list[Candidate]) -> Candidate:
    if len(candidates) > 1:
        raise _explain_candidates(view, {"Each of these fits": candidates})
    return candidates[0]


def _pick_classic(request: Request, candidates: list[Candidate]) -> Candidate:
    """Pick CIFAR or MNIST, unless its folder also has too many images to ignore."""
    view = None if make_absolute(request.path).is_file() else request.inventory
    if view and view.image_count > MAX_ILLUSTRATIONS:
        folders = [*find_class_folders(request)]
        raise _explain_candidates(view, {"leaves out the images": candidates, "leaves out the rest": folders})
    return _pick_one(view, candidates)


def _number_like_training(request: Request, candidate: Candidate) -> Candidate:
    """Give held-out class folders the classes of a training split that is read from a table.

    Each reader shares classes between splits of its own format. Only `_choose` can tell that the formats differ.
    """
    view = request.inventory
    if not (view and candidate.format == CLASS_FOLDERS and view.split != "train" and view.splits):
        return candidate
    if view.list_nonempty(view.find_class_root()) and any(
        file.suffix in TABLE_EXTENSIONS for file in view.files
    ):
        with suppress(DataError):
            training = _choose(replace(request, split="train"))
            if training and training.format != CLASS_FOLDERS:
                classes = training.call.with_options(missing="skip", encoding=view.encoding).run().classes
                return replace(candidate, call=candidate.call.with_options(classes=classes))
    return candidate


def _explain_missing_split(request: Request) -> FileNotFoundError:
    """Make the error that lists the splits that are there. If nothing is, `survey` raises its own."""
    try:
        splits = survey(request.path, request.encoding).splits
    except DataError:  # which is about another split, if there are any
        if not (request.inventory and (splits := request.inventory.splits)):
            raise
    advice = f"It has the splits {format_list(splits)}" if splits else "It has no splits, so pass none"
    return FileNotFoundError(
        f"Looked for the split {request.split or 'train'!r} in {make_absolute(request.path)}. {advice}."
    )


def _explain_candidates(view: Inventory | None, rejected: _Rejected) -> DataError:
    """Make the error that says what is there, what each candidate omits, and the calls to choose from."""
    start = f"Cannot tell how to read {view.top.path if view else 'this file'}."
    if view and view.image_folders:
        folders = format_list(
            (os.path.relpath(folder.path, view.top.path) for folder in view.image_folders), 4
        )
        start += f" It has {view.image_count:,} image(s) in {folders}."
    lines = [f"{start} These calls do as they are told:"]
    for problem, candidates in rejected.items():
        if candidates:
            lines += [f"  {candidate.offer or candidate.call}" for candidate in candidates]
            lines.append(f"      {problem}." if problem[0].isupper() else f"      That {problem}.")
    formats = {candidate.format for candidates in rejected.values() for candidate in candidates}
    if view and view.top.archive:
        lines.append(
            "Only images, class folders and tables of labels are read inside an archive. Extract it."
        )
    elif view and formats == {CLASS_FOLDERS} and (view.lists or view.sidecars):
        lines.append(
            "If a labelling tool wrote those files, export as COCO, YOLO or VOC. For a table, see fl.from_table."
        )
    return DataError("\n".join(lines + (view.hints if view else [])))


def _explain_no_dataset(path: PathLike) -> DataError:
    """Make the error that names what is at a path where no format sees a dataset."""
    formats = "images, COCO, YOLO, VOC, CIFAR, MNIST, MindRecord, Parquet, Arrow or tar shards"
    absolute = make_absolute(path)
    if top := Folder.from_path(path):
        files = [file for folder in top.walk() for file in folder.files]
        for suffix, count in Counter(file.suffix for file in files).most_common(3):
            first = next(file for file in files if file.suffix == suffix)
            if kind := describe_unsupported(read_file(first.path, 512), first.name):
                return DataError(
                    f"{absolute} holds no images, but {count:,} {suffix} file(s). {first.path} is {kind}."
                )
        if compressed := shards.list_compressed_shards(absolute):
            return DataError(
                f"{compressed[0]} is compressed, so no sample can be read from its middle. Decompress or extract it."
            )
        advice = " If it holds records or shards, extract it." if top.archive else ""
        return DataError(f"Found no dataset in a known format ({formats}). {top.describe()}.{advice}")
    with name_file_in_errors(require_path(path, "a dataset")):
        refuse_failed_download(content := map_file(absolute))
        if kind := describe_unsupported(content[:512], absolute.name):
            raise DataError(f"it is {kind}")
        if absolute.suffix.lower() in TABLE_EXTENSIONS:
            raise DataError(
                "it is no table of the images beside it. Name its columns and their folder in fl.from_table"
            )
        advice = ". Only a zip or a plain tar of images is read in place, so extract it"
        raise DataError(f"it is not in a known format ({formats}){advice if is_archive(absolute) else ''}")
