"""img2dataset's "files" layout: numbered folders that are shards, not classes, of images and their notes."""

import os
from collections.abc import Iterator

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.deferred import Files
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset
from feedline.sources.evidence import Evidence
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.reading import ReaderCall, Reading
from feedline.sources.shards.search import call_of_open
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder

_NOTES = "txt", "json"


def find_img2dataset(view: Evidence) -> Iterator[Reading]:
    """Each finished shard has its `_stats.json` and its `.parquet` beside it."""
    for top in list_wrappers(view.top):
        folders, files = {*top.listing.folders} - {"_tmp"}, {*top.listing.files}
        if all(map(str.isdecimal, folders)) and any(
            {f"{name}_stats.json", f"{name}.parquet"} & files for name in folders
        ):
            yield Reading("img2dataset", ReaderCall.of(_open, top.given, view.asked), splits=())


def _open(path: str, split: str | None) -> Dataset:
    top = Folder.require(path, "img2dataset's folders")
    if split not in (None, "train", "all"):
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {top.path}. It has no splits, so pass none."
        )
    if not (names := Names(filter(None, map(top.name_images, top.sort_below()[1:])))):
        raise FileNotFoundError(f"Looked for images in the numbered folders of {top.path}, and found none.")
    table = _NotedTable(
        f"img2dataset {top.name}", top.path, os.path.join(os.path.expanduser(path), ""), names, None
    )
    table.columns = {
        **table.columns,
        **{note: Spec(str) for note in _NOTES if os.path.isfile(table.note(0, note))},
    }
    return table.dataset(call_of_open(path, split), True, "RGB")


class _NotedTable(ImageTable):
    def note(self, index: int, extension: str) -> str:
        return f"{os.path.splitext(self.origin(index))[0]}.{extension}"

    def read(self, name: str, indices: Array) -> Values:
        if name not in _NOTES:
            return super().read(name, indices)
        files = Files([self.note(index, name) for index in indices.tolist()], lambda: self._folder)
        texts = []
        for row, content in enumerate(files.load(Buffers())):
            try:
                texts.append(content.decode())
            except UnicodeDecodeError:
                raise RowError(row, f"its .{name} file is not UTF-8. Leave {name!r} out with keep") from None
        return texts
