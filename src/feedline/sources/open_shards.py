"""`fl.open` of a URL or a pattern, which only the record formats take."""

import warnings
from types import ModuleType

from feedline.core.errors import DataError, listing
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.paths import PathLike, naming
from feedline.sources.shards import mindrecord, parquet, search, webdataset
from feedline.sources.shards.table import HEAD

_NOTES = (".db", ".md", ".json", ".txt", ".yaml", ".yml", ".csv", ".py", ".html", ".jpg", ".png")
_MOST_TRIED = 16


def source_of(path: PathLike) -> ModuleType:
    """The module that reads these files."""
    with warnings.catch_warnings(action="ignore"):  # the format's own search gives them
        shards = search.find(path, "Parquet, tar or MindRecord files", lambda name: not name.endswith(_NOTES))
    for shard in shards[:_MOST_TRIED]:
        head = shard.read(0, HEAD)
        for source in (parquet, webdataset, mindrecord):
            if source.starts_like(head):
                return source
    with naming(shards[0].name):
        refuse_failed_download(shards[0].read(0, HEAD))
    raise DataError(
        "Only Parquet, uncompressed tar and MindRecord can be opened by a URL or a pattern, and none of "
        f"these is one: {listing((shard.name for shard in shards), 3)}. Give others as a local folder."
    )
