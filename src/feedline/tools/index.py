"""Writing the manifest by which tar shards open without being read."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from feedline.core.files import replacing
from feedline.io.remote import Url
from feedline.sources.shards import manifest, search, webdataset
from feedline.sources.shards.manifest import Entry
from feedline.sources.shards.webdataset import indexed


class Written(NamedTuple):
    path: str
    shards: int
    rows: int


def write_manifest(
    data: str,
    output: Path | None,
    progress: Callable[[str, int], AbstractContextManager[Callable[[int], None]]],
) -> Written:
    """Into the lowest folder that holds all the shards, or else to `output`, to be copied there."""
    if not (common := manifest.common_folder(every := webdataset.find(data))):
        raise ValueError("These shards lie in different stores. Index each store by itself")
    folder, shards = common
    if len(shards) < len(every):
        raise ValueError(
            "A manifest names shards by their paths, which some of these share. Give each its own"
        )
    if isinstance(folder, Url) and not output and folder.text.lower().startswith(("http", "hf://")):
        raise ValueError(f"Cannot write to {folder}. Pass --output {manifest.NAME}, and put that file there")
    target = output or (folder.child(manifest.NAME) if isinstance(folder, Url) else folder / manifest.NAME)

    def entry(name: str) -> Entry:
        found = webdataset.entry_of(name, shards[name].size, indexed(shards[name]))
        advance(1)
        return found

    with progress("Indexing", len(shards)) as advance:
        entries = search.side_by_side(entry, [*shards], search.DOWNLOADS_AT_ONCE)
    if isinstance(target, Url):
        target.write(manifest.encoded(entries))
    else:
        with replacing(target) as temporary:
            temporary.write_bytes(manifest.encoded(entries))
    return Written(str(target), len(entries), sum(each.rows for each in entries))
