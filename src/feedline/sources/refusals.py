"""What `fl.open` says when no reading of a path fits, or several do."""

import os
from collections import Counter
from operator import itemgetter

from feedline.core.errors import DataError, listing
from feedline.formats.archive import is_archive
from feedline.formats.mapping import mapped
from feedline.formats.sniff import identify_unread, refuse_failed_download
from feedline.sources.evidence import TABLES, Evidence
from feedline.sources.folders.find import CLASS_FOLDERS
from feedline.sources.paths import PathLike, absolute, existing, naming
from feedline.sources.reading import Reading
from feedline.sources.shards import find as shards
from feedline.sources.tree import Folder, read_file


def explain_readings(view: Evidence | None, rejected: dict[str, list[Reading]]) -> DataError:
    """Say what is there, what each reading could not place, and the calls to choose from."""
    start = f"Cannot tell how to read {view.top.path if view else 'this file'}."
    if view and view.image_folders:
        folders = listing((os.path.relpath(each.path, view.top.path) for each in view.image_folders), 4)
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
    full = absolute(path)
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
    with naming(existing(path, "a dataset")):
        refuse_failed_download(content := mapped(full))
        if kind := identify_unread(content[:512], full.name):
            raise DataError(f"it is {kind}")
        if full.suffix.lower() in TABLES:
            raise DataError(
                "it is no table of the images beside it. Name its columns and their folder in fl.from_table"
            )
        hint = ". Only a zip or a plain tar of images is read in place, so extract it" * is_archive(full)
        raise DataError(f"it is not in a known format ({known}){hint}")
