"""img2dataset's "files" layout: numbered folders that are shards, not classes, of images and their notes."""

import os
from pathlib import Path

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.deferred import Files
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset
from feedline.sources.folders.scan import Scan
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.format import Format
from feedline.sources.paths import PathLike, absolute, is_hidden
from feedline.sources.shards.search import call_of_open

_NOTES = "txt", "json"


def _recognises(path: Path) -> bool:
    """Each finished shard has its `_stats.json` and its `.parquet` beside it."""
    names = set(os.listdir(path) if path.is_dir() else ())
    if not any(
        f"{name}_stats.json" in names or f"{name}.parquet" in names for name in names if name.isdecimal()
    ):
        return False
    folders = [name for name in names if not is_hidden(name) and name != "_tmp" and (path / name).is_dir()]
    return bool(folders) and all(map(str.isdecimal, folders))


def _open(path: PathLike, split: str | None) -> Dataset:
    top = absolute(path)
    if split not in (None, "train", "all"):
        raise FileNotFoundError(f"Looked for the split {split!r} in {top}. It has no splits, so pass none.")
    scan = Scan(top)
    if not (names := Names(run for folder in scan.folders for run in scan.below(folder))):
        raise FileNotFoundError(f"Looked for images in the numbered folders of {top}, and found none.")
    table = _NotedTable(
        f"img2dataset {top.name}", str(top), os.path.join(os.path.expanduser(path), ""), names, None
    )
    table.columns = {
        **table.columns,
        **{note: Spec(str) for note in _NOTES if os.path.isfile(table.note(0, note))},
    }
    return table.dataset(call_of_open(path, split), True, "RGB")


FORMAT = Format("img2dataset", None, _open, recognises=_recognises)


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
