"""The folders that img2dataset writes: numbered shards, where each image may have a caption and a JSON file."""

import os
from collections.abc import Iterator

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.lazy import Files
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec
from feedline.engine.dataset import Dataset
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.inventory import Request
from feedline.sources.shards.search import record_open_call
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder

_SIDECAR_COLUMNS = "txt", "json"


def find_img2dataset(request: Request) -> Iterator[Candidate]:
    """Recognise numbered folders by the `_stats.json` or the `.parquet` beside a finished one."""
    if not (view := request.inventory) or not view.is_folder_on_disk:
        return
    for top in list_wrappers(view.top):
        folders, files = {*top.listing.folders} - {"_tmp"}, {*top.listing.files}
        if all(map(str.isdecimal, folders)) and any(
            {f"{name}_stats.json", f"{name}.parquet"} & files for name in folders
        ):
            yield Candidate(
                "img2dataset", ReaderCall.from_function(_open, top.given, view.requested), splits=()
            )


def _open(path: str, split: str | None) -> Dataset:
    top = Folder.require(path, "img2dataset's folders")
    if split not in (None, "train", "all"):
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {top.path}. It has no splits, so pass none."
        )
    if not (names := StringArray(top.join_image_paths(top.walk_sorted()[1:]))):
        raise FileNotFoundError(f"Looked for images in the numbered folders of {top.path}, and found none.")
    return _SidecarTable(top, names).to_dataset(record_open_call(path, split))


class _SidecarTable(ImageTable):
    """Images, with a text column for each kind of sidecar file that the first image has."""

    def __init__(self, top: Folder, names: StringArray) -> None:
        super().__init__(f"img2dataset {top.name}", top.path, top.path_prefix, names, None)
        present = [column for column in _SIDECAR_COLUMNS if os.path.isfile(self._get_sidecar(0, column))]
        self.columns = {**self.columns, **dict.fromkeys(present, Spec(str))}

    def read(self, name: str, indices: Array) -> Values:
        if name not in _SIDECAR_COLUMNS:
            return super().read(name, indices)
        files = Files([self._get_sidecar(index, name) for index in indices.tolist()], lambda: self._folder)
        texts = []
        for row, content in enumerate(files.load(Buffers())):
            try:
                texts.append(content.decode())
            except UnicodeDecodeError:
                raise RowError(row, f"its .{name} file is not UTF-8. Leave {name!r} out with keep") from None
        return texts

    def _get_sidecar(self, index: int, extension: str) -> str:
        return f"{os.path.splitext(self.origin(index))[0]}.{extension}"
