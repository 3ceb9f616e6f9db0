"""The list of formats, and opening a dataset without naming its format."""

import warnings
from typing import NamedTuple

from feedline.core import checks
from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset
from feedline.formats.archive import is_archive
from feedline.formats.mapping import mapped
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.classic import cifar, idx_pairs, mnist
from feedline.sources.detection import yolo
from feedline.sources.detection.coco import layouts as coco
from feedline.sources.folders import archives, image_files, image_folder, img2dataset, layouts, pairs, voc
from feedline.sources.folders.packs import existing_folder
from feedline.sources.folders.published import source as published
from feedline.sources.format import Format
from feedline.sources.huggingface import saved
from feedline.sources.paths import PathLike, absolute, contents, naming
from feedline.sources.shards import mindrecord, parquet, search, webdataset
from feedline.sources.shards.listings import shared_listings
from feedline.sources.splits import SPLIT_WORDS, SPLITS
from feedline.sources.tables import metadata
from feedline.sources.tables import source as tables

# The first to recognise a path opens it. Images come before the archive that they were extracted from.
FORMATS = (
    *cifar.FORMATS,
    *mnist.FORMATS,
    *published.FORMATS,
    voc.FORMAT,
    yolo.FORMAT,
    layouts.FORMAT,
    coco.FORMAT,
    pairs.FORMAT,
    img2dataset.FORMAT,
    metadata.FORMAT,
    image_folder.FORMAT,
    archives.FORMAT,
    image_files.FORMAT,
    tables.FORMAT,
    mindrecord.FORMAT,
    parquet.FORMAT,
    webdataset.FORMAT,
    saved.FORMAT,
    idx_pairs.FORMAT,
)

_NOTES = (".db", ".md", ".json", ".txt", ".yaml", ".yml", ".csv", ".py", ".html", ".jpg", ".png", ".manifest")
_MOST_SHARDS_TRIED = 16


class Survey(NamedTuple):
    format: str
    splits: tuple[str, ...]
    """Those that are there. It is empty where the data is not split."""


def open(path: PathLike, split: str | None = None) -> Dataset:
    """The dataset at `path`, in whichever format it is, with its images decoded.

    Args:
        path: A file, folder or archive. For MindRecord, Parquet and tar shards, also a pattern or a URL.
        split: "train", "val", "test" or "all". By default the training split, if there are splits.
    """
    with shared_listings():
        split, opener = split_of(split), _format_of(path).open
        assert opener, "a format that recognises a path must open it"
        return opener(path, split)


def split_of(given: str | None) -> str | None:
    if given is None:
        return None
    split = SPLIT_WORDS.get(given, given) if isinstance(given, str) else given
    return checks.one_of("split", split, (*SPLITS, "all"))


FUNCTIONS = {
    function.__name__: function for function in (open, *(each.function for each in FORMATS)) if function
}
"""Those that a saved dataset may call."""


def survey(path: PathLike) -> Survey:
    """What `open` would find, without reading the rows."""
    with shared_listings():
        found = _format_of(path)
        with warnings.catch_warnings(action="ignore"):  # opening gives them
            return Survey(found.name, found.splits(path))


def _format_of(given: PathLike) -> Format:
    if webdataset.is_manifest(given):
        return webdataset.FORMAT
    if search.is_url_or_pattern(given):
        return _format_of_shards(given)
    if mindrecord.is_stem_of_shards(absolute(given)):
        return mindrecord.FORMAT
    path = absolute(given) if absolute(given).exists() else existing_folder(given, "a dataset")
    if not path.exists():  # it lies in an archive
        return archives.FORMAT
    found = next((each for each in FORMATS if each.recognises(path)), None)
    if found := found or next((each for each in FORMATS if each.resembles(path)), None):
        return found
    known = ", ".join(each.name for each in FORMATS if each.open)
    if path.is_dir():
        raise DataError(f"{path} holds no dataset in a known format ({known}). It holds {contents(path)}.")
    with naming(path):
        refuse_failed_download(mapped(path))
        hint = ". Only a zip or a plain tar of images is read in place, so extract it" * is_archive(path)
        raise DataError(f"it is damaged, or is not in a known format ({known}){hint}")


def _format_of_shards(path: PathLike) -> Format:
    with warnings.catch_warnings(action="ignore"):  # the format's own search gives them
        shards = search.find(path, "Parquet, tar or MindRecord files", lambda name: not name.endswith(_NOTES))
    tried = shards[:_MOST_SHARDS_TRIED]
    if any(shard.file_name.endswith(".tar") for shard in shards):
        pairs = zip(tried, search.each(parquet.describes_a_tar, tried), strict=True)
        tried = [shard for shard, describes in pairs if not describes]
    for head in (shard.head() for shard in tried):
        if found := next((each for each in FORMATS if each.starts_like(head)), None):
            return found
    with naming(shards[0].name):
        refuse_failed_download(shards[0].head())
    raise DataError(
        "Only Parquet, uncompressed tar and MindRecord can be opened by a URL or a pattern, and none of "
        f"these is one: {listing((shard.name for shard in shards), 3)}. Give others as a local folder."
    )
