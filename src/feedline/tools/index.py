"""Writing the manifest by which tar shards open without being read."""

from pathlib import Path

from feedline.core.files import atomic_write
from feedline.io.remote import Url
from feedline.sources.shards import manifest, webdataset
from feedline.sources.shards.manifest import ManifestEntry
from feedline.sources.shards.shard import MAX_DOWNLOADS, map_in_threads
from feedline.sources.shards.tar_indexes import load_index
from feedline.tools.scan import Progress


def write_manifest(path: str, output: Path | None, progress: Progress) -> tuple[str, list[ManifestEntry]]:
    """Index the shards at `path`, and return where their manifest was written and its entries.

    It goes into the lowest folder that holds all the shards, or else to `output`, to be copied there.
    """
    shards = webdataset.list_shards(path)
    if not (common := manifest.find_common_folder(shards)):
        raise ValueError("These shards lie in different stores. Index each store by itself")
    folder, by_path = common
    if len(by_path) < len(shards):
        raise ValueError(
            "A manifest names shards by their paths, which some of these share. Give each its own"
        )
    if isinstance(folder, Url) and not output and folder.text.lower().startswith(("http", "hf://")):
        raise ValueError(
            f"Cannot write to {folder}. Pass --output {manifest.FILE_NAME}, and put that file there"
        )

    def make_entry(name: str) -> ManifestEntry:
        entry = webdataset.make_manifest_entry(name, by_path[name], load_index(by_path[name]))
        advance(1)
        return entry

    with progress("Indexing", len(by_path)) as advance:
        entries = map_in_threads(make_entry, [*by_path], MAX_DOWNLOADS)
    target = output or manifest.join_path(folder, manifest.FILE_NAME)
    if isinstance(target, Url):
        target.write(manifest.encode(entries))
    else:
        with atomic_write(target) as temporary:
            temporary.write_bytes(manifest.encode(entries))
    return str(target), entries
