"""`fl.webdataset`: WebDataset tar shards, indexed so that any sample can be read."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import tarfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, FileChanged, RowError, format_list, warn
from feedline.core.progress import show_progress_if_slow
from feedline.core.spec import Array, Spec, is_text, unify_specs
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.raw import view_npy
from feedline.io.tar import MAX_EXTENSIONS, TarIndex
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing
from feedline.sources.shards import manifest, search
from feedline.sources.shards.manifest import ManifestEntry, StatedCount
from feedline.sources.shards.notes import MAX_BYTES, NAME, Notes, refuse_different_notes
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import MAX_DOWNLOADS, RemoteShard, Shard, map_in_threads, shared_listings
from feedline.sources.shards.splits import select_split
from feedline.sources.shards.table import ShardTable, check_columns
from feedline.sources.shards.tar_indexes import IndexedShard, TarIndexCache, load_index, prune_saved_indexes

_KEY = "__key__"
_IMAGES = {extension.removeprefix(".") for extension in IMAGE_EXTENSIONS}
_LABELS = {"cls", "class"}
_INTEGERS = {*_LABELS, "cls2", "count", "index", "inx", "id"}
_TEXTS = {"txt", "text", "transcript", "json", "jsn"}
_FAMILIES: dict[str, Callable[[str], bool]] = {
    "image": lambda extension: extension in _IMAGES,
    "dotted image": lambda extension: extension not in _IMAGES and _is_image(extension),  # "depth.png"
    "label": lambda extension: extension in _LABELS,
}
"""Groups of extensions that make one column, if no sample has two of them. Manifests store these names."""

_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")
_RECOUNT = "Run `feedline index` on the shards, or set FEEDLINE_IGNORE_COUNTS=1 to read them all at opening"


class _Field(NamedTuple):
    """Where a column comes from, and how it is parsed."""

    extensions: tuple[str, ...]
    """Each sample has a file with one of these. The key has none."""
    spec: Spec = Spec(bytes)
    is_noted: bool = False
    """Whether feedline wrote it, so that a .json file has it under its name, and a .npy file is an array."""


def webdataset(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Open tar shards as stored: `__key__`, and a column of bytes for each extension, such as `jpg` and `cls`.

    Args:
        path_or_paths: A file, folder, glob, brace pattern or URL, or a list of them. Or the path or URL of a
            manifest that `feedline index` wrote.
        columns: The name or names of the columns to read, as they are called after `decode`. By default all.
        split: "train", "val", "test" or "all", chosen by the files' names. Without it, a folder must hold only
            one split.
        decode: Whether to give `image` as pixels, `label` as a number, and text as text, as `fl.open` does.
        missing: "error" or "skip", for the shards that a numbering or a list shows to be absent.

    Notes:
        The files of a sample share their name up to its first dot, so `fl.open` refuses names such as `cat.7.jpg`.
        A pickle is never loaded. Shards must be uncompressed, with no links or sparse files. A shard is indexed
        once, and then any sample can be read directly.

        For remote shards, counts come from a manifest, a wids index, timm's `_info.json`, OpenCLIP's `sizes.json`
        or img2dataset's `_stats.json`, beside them or one folder up. The columns are then those of the first shard.
        A count that proves wrong is an error.
    """
    arguments = search.record_arguments(path_or_paths, columns, split, decode, missing)
    table = _open_table(path_or_paths, split, missing)
    if decode and (notes := table.read_notes()):
        noted = {name: notes.columns[name] for name in notes.list_stored(columns)}
        table.set_fields(
            {name: _Field((column.extension,), column.spec, True) for name, column in noted.items()}
        )
        return notes.make_dataset(table, ("webdataset", arguments))
    stored = {extension: _Field((extension,)) for extension in table.extensions}
    fields = {_KEY: _Field((), Spec(str))} | (_make_decoded_fields(table) if decode else stored)
    if columns is not None:
        fields = {name: fields[name] for name in check_columns(columns, fields)}
    table.set_fields(fields)
    images = [name for name, field in fields.items() if any(map(_is_image, field.extensions))]
    return make_dataset(table, call=("webdataset", arguments), decode=images if decode else ())


def list_shards(paths: Paths, missing: Missing = "error") -> list[Shard]:
    if manifest.is_manifest(paths):
        return manifest.list_shards(paths)[0]
    return search.list_shards(paths, "tar shards", is_tar_name, missing)


def is_tar_name(name: str) -> bool:
    """Whether a file is named as a tar. Compressed ones count, so that they are refused and not passed over."""
    return re.search(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", name.lower()) is not None


def make_manifest_entry(name: str, shard: Shard, index: TarIndex) -> ManifestEntry:
    # The notes take a header and a block at least, so the index tells whether to look. That spares remote requests.
    may_have_notes = len(index) and index.starts[index.starts > 0].min() >= 3 * tarfile.BLOCKSIZE
    notes = _read_notes(shard) if may_have_notes else b""
    is_present = index.starts > 0  # by extension and sample
    files = dict(zip(index.extensions, is_present.sum(axis=1).tolist(), strict=True))
    doubled = find_doubled_families(index.extensions, is_present)
    return ManifestEntry(name, shard.size, len(index), files, doubled, digest_notes(notes))


def find_doubled_families(extensions: Sequence[str], is_present: Array) -> tuple[str, ...]:
    """Return the families of which some sample has two files. `is_present` is by extension and sample."""
    return tuple(
        family
        for family, is_member in _FAMILIES.items()
        if (is_present[np.array([*map(is_member, extensions)], bool)].sum(axis=0) > 1).any()
    )


def digest_notes(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest() if content else ""


def _read_notes(shard: Shard) -> bytes:
    """Return the content of a tar's first member if that is feedline's notes, and otherwise nothing."""
    if not (header := shard.read_head()).startswith(NAME.encode() + b"\0"):
        return b""
    size = tarfile.TarInfo.frombuf(header, "utf-8", "replace").size
    return shard.read(tarfile.BLOCKSIZE, min(size, MAX_BYTES))


def find_false_extensions(file_counts: Mapping[str, int], samples: int) -> list[str]:
    """Return the extensions that look like the rest of a name, as `7.jpg` does in `cat.7.jpg`.

    True ones, such as `depth.png`, are few and come with most samples. `file_counts` is by extension.
    """
    dotted = [extension for extension in file_counts if "." in extension]
    images = [*filter(_is_image, dotted)]
    are_rare = 2 * sum(file_counts[extension] for extension in images) <= len(images) * samples
    numbered = sum(any(map(str.isdigit, extension.rpartition(".")[0])) for extension in images)
    return dotted if len(images) > 1 and (are_rare or numbered > samples) else []


class _TarTable(ShardTable):
    """Tar shards as a table, which has no columns until `set_fields`.

    Opening reads only the shards with no stated count, and one more if it takes that to learn the extensions.
    """

    title = "tar shards"

    def __init__(self, shards: Sequence[Shard], counts: Sequence[StatedCount | None]) -> None:
        self.shards = shards
        self._stated_by = [count and count.stated_by for count in counts]
        entries = {shard_id: count.entry for shard_id, count in enumerate(counts) if count and count.entry}
        entries |= self._read_entries([shard_id for shard_id, count in enumerate(counts) if not count])
        super().__init__(
            shards, [[(count or entries[shard_id]).rows] for shard_id, count in enumerate(counts)]
        )
        unread = next((shard_id for shard_id in range(len(shards)) if shard_id not in entries), None)
        if unread is not None:
            entries |= self._read_entries([unread])
            self._check_count(unread, entries[unread].rows)
        prune_saved_indexes()
        file_counts = Counter[str]()
        for shard_id in sorted(entries):
            file_counts.update(entries[shard_id].files)
        self.extensions = [*file_counts]
        where = format_list((shard.name for shard in shards), 3)
        if not len(self):
            raise DataError(f"There are no samples in {where}: no file there is named like 0001.jpg.")
        if len(self.extensions) > MAX_EXTENSIONS:
            raise DataError(f"The files in {where} have over {MAX_EXTENSIONS} extensions. Open fewer shards.")
        self.doubled_families = {family for entry in entries.values() for family in entry.doubled}
        self.false_extensions = find_false_extensions(
            file_counts, sum(entry.rows for entry in entries.values())
        )
        self._digests = {shard_id: entry.notes for shard_id, entry in entries.items()}
        self._has_local = not all(shard.is_remote for shard in shards)
        self._fields: Mapping[str, _Field] = {}

    def set_fields(self, fields: Mapping[str, _Field]) -> None:
        self._fields = fields
        self.columns = {name: field.spec for name, field in fields.items()}

    def origin(self, index: int) -> str:
        (key,) = self._read_keys(np.array([index]))
        return f"{self.shards[self.find_shard_id(index)].name}: {key}"

    def read(self, name: str, indices: Array) -> Values:
        if not (field := self._fields[name]).extensions:
            return self._read_keys(indices)
        shard_ids = self.find_shard_ids(indices)
        ids, rows = shard_ids.tolist(), indices - self.shard_starts[shard_ids]
        by_shard = {key: indexed.locate(field.extensions) for key, indexed in self._get_indexes(ids).items()}
        if len(by_shard) == 1:
            located = by_shard[ids[0]][rows]
        else:
            pairs = zip(ids, rows.tolist(), strict=True)
            located = np.array([by_shard[shard_id][row] for shard_id, row in pairs], np.int64).reshape(-1, 2)
        starts, sizes = located.T.copy()
        if (starts <= 0).any():
            raise self._make_row_error(name, starts)
        ranges = self._map_ranges(ids, starts, sizes)
        if self._has_local:
            self._watch.check(indices)
        if field.spec == Spec(bytes):
            return ranges
        if field.is_noted and field.extensions[0].endswith(("json", "npy")):
            return _parse_values(ranges, name, field)
        return (
            _parse_texts(ranges)
            if field.spec == Spec(str)
            else _parse_integers(ranges).astype(field.spec.dtype, copy=False)
        )

    def read_notes(self) -> Notes | None:
        """Return the notes of shards that feedline wrote."""
        if not any(self._digests.values()):
            return None
        refuse_different_notes(
            {self.shards[shard_id].name: digest for shard_id, digest in self._digests.items()}
        )
        shard = self.shards[min(self._digests)]
        return Notes.from_json(_read_notes(shard), shard.name)

    def _read_keys(self, indices: Array) -> list[str]:
        shard_ids = self.find_shard_ids(indices)
        indexes = self._get_indexes(shard_ids.tolist())
        pairs = zip(shard_ids.tolist(), (indices - self.shard_starts[shard_ids]).tolist(), strict=True)
        return [indexes[shard_id].index.key(row) for shard_id, row in pairs]

    def _map_ranges(self, shard_ids: list[int], starts: Array, sizes: Array) -> ByteRanges:
        """Return each row's bytes in its shard's map, or copies if the disk cache cannot hold all those shards."""
        shards = {shard_id: self.shards[shard_id] for shard_id in dict.fromkeys(shard_ids)}
        remote = [shard for shard in shards.values() if isinstance(shard, RemoteShard)]
        if len(remote) < 2 or sum(shard.size for shard in remote) <= remote[0].cache_bytes:
            maps = {shard_id: shard.content() for shard_id, shard in shards.items()}
            bases = {shard_id: content.ctypes.data for shard_id, content in maps.items()}
            return ByteRanges(
                np.array([bases[shard_id] for shard_id in shard_ids], np.int64) + starts, sizes, maps
            )
        copies = [b""] * len(shard_ids)
        for row in np.argsort(shard_ids, kind="stable").tolist():
            copies[row] = shards[shard_ids[row]].content()[starts[row] : starts[row] + sizes[row]].tobytes()
        return ByteRanges.from_bytes(copies)

    @functools.cached_property
    def _cache(self) -> TarIndexCache:
        return TarIndexCache()

    def _get_indexes(self, shard_ids: Sequence[int]) -> dict[int, IndexedShard]:
        """Return the indexes of these shards. One that is absent is checked before anyone reads by it.

        They are loaded on this thread, as a pool's would delay exit and go uncounted. A Loader fetches ahead.
        """
        cache = self._cache
        return {
            shard_id: cache.peek(shard_id)
            or cache.get_or_load(shard_id, functools.partial(self._load, shard_id))
            for shard_id in dict.fromkeys(shard_ids)
        }

    def _load(self, shard_id: int) -> IndexedShard:
        index = load_index(self.shards[shard_id])
        self._check_count(shard_id, len(index))
        known = {extension for field in self._fields.values() for extension in field.extensions}
        known.update(self.extensions)
        if unknown := [extension for extension in index.extensions if extension not in known]:
            warn(
                f"Some shards have files ending in {format_list(unknown, 3)}, which make no column, as those that "
                f"were read at opening have none. {_RECOUNT}."
            )
        return IndexedShard(self.shards[shard_id], index)

    def _read_entries(self, shard_ids: Sequence[int]) -> dict[int, ManifestEntry]:
        """Index shards while opening, to learn their samples and extensions."""
        cache = self._cache

        def read_entry(shard_id: int) -> ManifestEntry:
            shard = self.shards[shard_id]
            indexed = cache.get_or_load(shard_id, lambda: IndexedShard(shard, load_index(shard)))
            advance()
            return make_manifest_entry(shard.file_name, shard, indexed.index)

        why = (
            f"feedline is reading {len(shard_ids):,} tar shards to count their samples. "
            "Run `feedline index` on them once, and they will open without that."
        )
        progress = (
            show_progress_if_slow(why, "Indexing", len(shard_ids)) if len(shard_ids) > 1 else nullcontext(int)
        )
        threads = MAX_DOWNLOADS if any(self.shards[shard_id].is_remote for shard_id in shard_ids) else 1
        with progress as advance:
            return dict(zip(shard_ids, map_in_threads(read_entry, shard_ids, threads), strict=True))

    def _check_count(self, shard_id: int, rows: int) -> None:
        if rows == (expected := self.blocks[shard_id][0]):
            return
        name = self.shards[shard_id].name
        if stated_by := self._stated_by[shard_id]:
            raise DataError(f"{name} holds {rows:,} samples, but {stated_by} says {expected:,}. {_RECOUNT}.")
        raise FileChanged(name)

    def _make_row_error(self, name: str, starts: Array) -> RowError:
        """Return the error for the first row that has no file for a column, or several."""
        row = int((starts <= 0).argmax())
        if starts[row]:
            return RowError(row, f"it has several files for {name!r}, which need a column each. {_RECOUNT}")
        seen = [extension for extension in self._fields[name].extensions if extension in self.extensions]
        return RowError(
            row,
            f"it has no .{' or .'.join(seen)} file, though other samples do. Leave "
            f'{name!r} out with keep, or such samples with on_error="skip"',
        )


def _open_table(paths: Paths, split: str | None, missing: Missing) -> _TarTable:
    if manifest.is_manifest(paths):
        counts = dict(zip(*manifest.list_shards(paths), strict=True))
        shards = select_split([*counts], split, missing)
        return _TarTable(shards, [counts[shard] for shard in shards])
    with shared_listings() as listings:
        shards = select_split(list_shards(paths, missing), split, missing)
        return _TarTable(shards, manifest.find_counts(shards, listings))


def _make_decoded_fields(table: _TarTable) -> dict[str, _Field]:
    """Merge the extensions of images into `image` and those of classes into `label`, and type the rest."""
    if table.false_extensions:
        raise DataError(
            f"A sample's name ends at its first dot, so the files in {table.shards[0].name} would make {len(table):,} "
            f"sample(s) with columns such as {format_list(table.false_extensions, 3)}. If each image is a sample, "
            "take the other dots out of the names, or read the tar with fl.image_folder. For those columns, use "
            "fl.webdataset without decode."
        )
    image_family = "image" if _IMAGES.intersection(table.extensions) else "dotted image"
    fields = {}
    for name, family, dtype in (("image", image_family, bytes), ("label", "label", np.int64)):
        extensions = [*filter(_FAMILIES[family], table.extensions)]
        if extensions and name not in table.extensions and family not in table.doubled_families:
            # Shards that were not read at opening may use others of the family.
            unseen = sorted(filter(_FAMILIES[family], (_IMAGES | _LABELS) - {*extensions}))
            fields[name] = _Field((*extensions, *unseen), Spec(dtype))
    merged = {extension for field in fields.values() for extension in field.extensions}
    for extension in table.extensions:
        if extension not in merged:
            last = extension.rpartition(".")[2]
            parsed_as = np.int64 if last in _INTEGERS else str if last in _TEXTS else bytes
            fields[extension] = _Field((extension,), Spec(parsed_as))
    return fields


def _is_image(extension: str) -> bool:
    return extension.rpartition(".")[2] in _IMAGES


def _parse_integers(ranges: ByteRanges) -> Array:
    numbers = []
    for row in range(len(ranges)):
        if not (match := _INTEGER.fullmatch(ranges[row])):
            raise RowError(
                row, f"{ranges[row][:40]!r} is not a whole number. fl.webdataset gives it as bytes"
            )
        numbers.append(int(match[1]))
    return np.array(numbers, np.int64)


def _parse_values(ranges: ByteRanges, name: str, field: _Field) -> list[Any]:
    """Read what `fl.write_webdataset` has stored as an entry of each JSON file, or as a .npy file."""
    values, spec = [], field.spec
    for row in range(len(ranges)):
        try:
            if field.extensions[0].endswith("npy"):
                value = view_npy(ranges[row]).copy()
            elif not isinstance(value := json.loads(ranges[row])[name], str) and spec == Spec(str):
                raise ValueError("it is no text")
            elif spec != Spec(str):
                value = np.array(value, spec.dtype).reshape(
                    [-1 if side is None else side for side in spec.shape]
                )
            if (
                spec != Spec(str)
                and unify_specs(Column([value], spec.layout).spec(), spec) != spec
                and not is_text(spec)
            ):
                raise ValueError(f"it is not {spec}")
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise RowError(
                row, f"{name!r} is absent or damaged ({error}). Write or copy the shard again"
            ) from None
        values.append(value)
    return values


def _parse_texts(ranges: ByteRanges) -> list[str]:
    texts = []
    for row in range(len(ranges)):
        try:
            texts.append(ranges[row].decode("utf-8-sig"))
        except UnicodeDecodeError:
            problem = f"{ranges[row][:40]!r} is not UTF-8. fl.webdataset gives it as bytes"
            raise RowError(row, problem) from None
    return texts
