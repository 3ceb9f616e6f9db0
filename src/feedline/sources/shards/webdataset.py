"""WebDataset tar shards, indexed so that any sample can be read."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline.batch.column import Values
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, FileChanged, RowError, format_list, warn
from feedline.core.files import make_private_folder, replacing
from feedline.core.machine import local_ranks, total_memory
from feedline.core.progress import explaining
from feedline.core.spec import Array, Spec
from feedline.core.threads import Lock
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.disk_cache import cache_folder
from feedline.io.remote import Url
from feedline.io.tar import MAX_EXTENSIONS, TarIndex, index_of
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, name_file_in_errors
from feedline.sources.shards import manifest, search
from feedline.sources.shards.manifest import Entry, Stated
from feedline.sources.shards.search import MAX_MAPPED, Paths, choose_shards
from feedline.sources.shards.shard import Shard, shared_listings
from feedline.sources.shards.table import ShardTable, chosen_columns, spans_in

MIN_KEPT = 16 * 2**20
"""Bytes in a local shard whose index is worth keeping."""
MAX_KEPT = 2 * 2**30

_FOLDER = "tar-indexes"
_WRITES_BETWEEN_PRUNINGS = 256
_writes = itertools.count()

_KEY = "__key__"
_IMAGES = {extension.removeprefix(".") for extension in IMAGE_EXTENSIONS}
_INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}
_TEXTS = {"txt", "text", "transcript", "json", "jsn"}
_RECOUNT = "Run `feedline index` on the shards, or set FEEDLINE_IGNORE_COUNTS=1 to read them all at opening"
_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")


@dataclass(frozen=True)
class Held:
    shard: Shard
    index: TarIndex
    _places: dict[tuple[str, ...], Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """With the places of every column."""
        return 4 * self.index.starts.nbytes + self.index.keys.nbytes + self.index.key_bounds.nbytes

    def places(self, extensions: tuple[str, ...]) -> Array:
        """The start and size of each sample's file with one of these. The start is 0 for none, and -1 for several."""
        if (places := self._places.get(extensions)) is None:
            chosen = np.array([each in extensions for each in self.index.extensions], bool)
            starts, sizes = self.index.starts[chosen], self.index.sizes[chosen]
            # Kernels read these places unchecked, and an index may have come from the cache folder.
            if (starts + sizes > self.shard.size).any():
                raise FileChanged(self.shard.name)
            firsts = np.where((starts > 0).sum(axis=0) > 1, -1, starts.sum(axis=0))
            places = self._places[extensions] = np.stack([firsts, sizes.sum(axis=0)], axis=1)
        return places


class TarIndexes:
    """The oldest leave memory first, and with them the maps of their shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards, self._limit = shards, total_memory() // 4 // local_ranks()
        self._lock = Lock()
        self._held: dict[int, Held] = {}
        self._bytes = 0

    def of(self, owners: Sequence[int], check: Callable[[int, TarIndex], None]) -> Mapping[int, Held]:
        """Those that are absent pass `check` before anyone reads by them.

        They are made on this thread, as a pool's would delay exit and go uncounted. A Loader fetches ahead.
        """

        def made(owner: int) -> Held:
            index = indexed(self._shards[owner])
            check(owner, index)
            return self.keep(owner, index)

        return {owner: self._held.get(owner) or made(owner) for owner in dict.fromkeys(owners)}

    def keep(self, owner: int, index: TarIndex) -> Held:
        with self._lock:
            if (held := self._held.get(owner)) is None:
                held = self._held[owner] = Held(self._shards[owner], index)
                self._bytes += held.nbytes
            while len(self._held) > MAX_MAPPED or self._bytes > self._limit:
                oldest = self._held.pop(next(iter(self._held)))
                self._bytes -= oldest.nbytes
                oldest.shard.release()
            return held


def indexed(shard: Shard) -> TarIndex:
    """Kept between runs where making it means a download or a long read."""
    if not shard.is_remote and shard.size < MIN_KEPT:
        return _new_index(shard)
    name = hashlib.blake2b(shard.stamp.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    path = cache_folder(_FOLDER) / f"{name}.npz"
    if (index := TarIndex.load(path, shard.size)) is None:
        index = _new_index(shard)
        with contextlib.suppress(OSError):  # it only saves time
            make_private_folder(path.parent)
            with replacing(path) as temporary:
                index.save(temporary)
        if next(_writes) % _WRITES_BETWEEN_PRUNINGS == _WRITES_BETWEEN_PRUNINGS - 1:
            prune()
    return index


def prune() -> None:
    """Delete the oldest, past `MAX_KEPT` bytes."""
    with contextlib.suppress(OSError):  # another process is doing it
        kept, found = 0, [(path.stat(), path) for path in cache_folder(_FOLDER).glob("*.npz")]
        for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
            kept += status.st_size
            if kept > MAX_KEPT:
                path.unlink()


def _new_index(shard: Shard) -> TarIndex:
    content = shard.content()
    with name_file_in_errors(shard.name):
        index = index_of(content)
    shard.release()  # the walk has touched nearly every page
    return index


# Extensions that make one column, if no sample has two of them.
_FAMILIES: dict[str, Callable[[str], bool]] = {
    "image": lambda extension: extension in _IMAGES,
    "dotted image": lambda extension: extension not in _IMAGES and _kind(extension) in _IMAGES,  # "depth.png"
    "label": lambda extension: extension in ("cls", "class"),
}


class _Members(NamedTuple):
    """Where a column comes from."""

    extensions: tuple[str, ...]
    """Each sample has a file with one of these."""
    dtype: type = bytes


def webdataset(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Tar shards as stored: `__key__`, and a column of bytes for each extension, such as `jpg` and `cls`.

    Args:
        path_or_paths: A file, folder, glob, brace pattern or URL, or a list of them. Or a manifest.
        columns: The columns to read. By default all.
        split: "train", "val", "test" or "all", by the files' names. Without one, a folder must hold only one.
        decode: Give `image` as pixels, `label` as a number, and text as text, as `fl.open` does.
        missing: "skip" goes on without the shards that a numbering or a list shows to be absent.
    """
    arguments = search.record_arguments(path_or_paths, columns, split, decode, missing)
    table = _open_table(path_or_paths, split, missing)
    stored = {extension: _Members((extension,)) for extension in table.extensions}
    fields = {_KEY: _Members((), str)} | (_decode_fields(table) if decode else stored)
    fields = {name: fields[name] for name in (fields if columns is None else chosen_columns(columns, fields))}
    table.offer(fields)
    images = [name for name, field in fields.items() if _IMAGES.intersection(map(_kind, field.extensions))]
    return make_dataset(table, call=("webdataset", arguments), decode=images if decode else ())


def _decode_fields(table: "_TarTable") -> dict[str, _Members]:
    """Merge the extensions of images into `image` and those of classes into `label`, and type the rest."""
    if table.misread:
        raise DataError(
            f"A sample's name ends at its first dot, so the files in {table.shards[0].name} would make {len(table):,} "
            f"sample(s) with columns such as {format_list(table.misread, 3)}. If each image is a sample, "
            "take the other dots out of the names, or read the tar with fl.image_folder. For those columns, use "
            "fl.webdataset without decode."
        )
    images = [extension for extension in table.extensions if _kind(extension) in _IMAGES]
    pictures = "image" if _IMAGES.intersection(images) else "dotted image"
    fields = {}
    for name, family, dtype in (("image", pictures, bytes), ("label", "label", np.int64)):
        extensions = [*filter(_FAMILIES[family], table.extensions)]
        if extensions and name not in table.extensions and family not in table.doubled:
            unseen = sorted(filter(_FAMILIES[family], {*_IMAGES, "cls", "class"} - {*extensions}))
            fields[name] = _Members((*extensions, *unseen), dtype)
    merged = {extension for field in fields.values() for extension in field.extensions}
    for extension in (each for each in table.extensions if each not in merged):
        kind = _kind(extension)
        fields[extension] = _Members(
            (extension,), np.int64 if kind in _INTEGERS else str if kind in _TEXTS else bytes
        )
    return fields


def misread_extensions(files: Mapping[str, int], samples: int) -> list[str]:
    """Those that look like the rest of a name, as in `cat.7.jpg`. `files` counts those with each.

    True ones, such as `depth.png`, are few and come with most samples.
    """
    dotted = [each for each in files if "." in each and _kind(each) in _IMAGES]
    are_rare = 2 * sum(files[each] for each in dotted) <= len(dotted) * samples
    numbered = sum(any(map(str.isdigit, each.rpartition(".")[0])) for each in dotted)
    if len(dotted) < 2 or not (are_rare or numbered > samples):
        return []
    return [each for each in files if "." in each]


def is_manifest(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Url(os.fspath(path)).path.endswith(".manifest")


def find(paths: Paths, missing: Missing = "error") -> list[Shard]:
    if is_manifest(given := search.given(paths)):
        return manifest.listed_in(str(given))[0]
    return search.find(paths, "tar shards", belongs, missing)


def entry_of(name: str, size: int, index: TarIndex) -> Entry:
    present = index.starts > 0
    files = dict(zip(index.extensions, present.sum(axis=1).tolist(), strict=True))
    doubled = [
        family
        for family, is_member in _FAMILIES.items()
        if (present[np.array([*map(is_member, index.extensions)], bool)].sum(axis=0) > 1).any()
    ]
    return Entry(name, size, len(index), files, tuple(doubled))


def _open_table(paths: Paths, split: str | None, missing: Missing) -> "_TarTable":
    if is_manifest(given := search.given(paths)):
        stated = dict(zip(*manifest.listed_in(str(given)), strict=True))
        shards = choose_shards([*stated], split, missing)
        return _TarTable(shards, [stated[shard] for shard in shards])
    with shared_listings() as listings:
        shards = choose_shards(find(paths, missing), split, missing)
        return _TarTable(shards, manifest.stated_for(shards, listings))


def belongs(name: str) -> bool:
    """Compressed ones too, so that they are refused and not passed over."""
    return re.search(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", name.lower()) is not None


def _kind(extension: str) -> str:
    return extension.rpartition(".")[2]


class _TarTable(ShardTable):
    title = "tar shards"

    def __init__(self, shards: Sequence[Shard], stated: Sequence[Stated | None]) -> None:
        """Only shards with no count are read, and one more if it takes that to know the columns."""
        self.shards = shards
        self._stated_by = [each and each.by for each in stated]
        entries = {owner: each.entry for owner, each in enumerate(stated) if each and each.entry}
        entries |= self._read_entries([owner for owner, each in enumerate(stated) if not each])
        rows = [each.rows if each else entries[owner].rows for owner, each in enumerate(stated)]
        super().__init__(shards, [[count] for count in rows])
        if first := [owner for owner in range(len(shards)) if owner not in entries][:1]:
            entries |= self._read_entries(first)
            self._check_count(first[0], entries[first[0]].rows)
        prune()
        files = Counter[str]()
        for owner in sorted(entries):
            files.update(entries[owner].files)
        self.extensions = [*files]
        self.doubled = {family for entry in entries.values() for family in entry.doubled}
        self._has_local = not all(shard.is_remote for shard in shards)
        where = format_list((shard.name for shard in shards), 3)
        if not len(self):
            raise DataError(f"There are no samples in {where}: no file there is named like 0001.jpg.")
        if len(self.extensions) > MAX_EXTENSIONS:
            raise DataError(f"The files in {where} have over {MAX_EXTENSIONS} extensions. Open fewer shards.")
        self._fields: Mapping[str, _Members] = {}
        self.misread = misread_extensions(files, sum(entry.rows for entry in entries.values()))

    def offer(self, fields: Mapping[str, _Members]) -> None:
        self._fields = fields
        self.columns = {name: Spec(field.dtype) for name, field in fields.items()}

    def origin(self, index: int) -> str:
        (key,) = self._keys(np.array([index]))
        return f"{self.shards[self.owner(index)].name}: {key}"

    def read(self, name: str, indices: Array) -> Values:
        if not (field := self._fields[name]).extensions:
            return self._keys(indices)
        owners = self.owners(indices)
        held = self._indexes.of(owners.tolist(), self._check)
        places = {owner: each.places(field.extensions) for owner, each in held.items()}
        if len(places) == 1:
            starts, sizes = places[int(owners[0])][indices - self.shard_starts[owners]].T.copy()
        else:
            rows = zip(owners.tolist(), (indices - self.shard_starts[owners]).tolist(), strict=True)
            starts, sizes = (
                np.array([places[owner][row] for owner, row in rows], np.int64).reshape(-1, 2).T.copy()
            )
        if (starts <= 0).any():
            raise self._lacking(name, starts)
        spans = spans_in(self.shards, owners, starts, sizes)
        if self._has_local:
            self._watch.check(indices)
        return spans if field.dtype is bytes else _texts(spans) if field.dtype is str else _integers(spans)

    @functools.cached_property
    def _indexes(self) -> TarIndexes:
        return TarIndexes(self.shards)

    def _keys(self, indices: Array) -> list[str]:
        owners = self.owners(indices)
        held = self._indexes.of(owners.tolist(), self._check)
        rows = zip(owners.tolist(), (indices - self.shard_starts[owners]).tolist(), strict=True)
        return [held[owner].index.key(row) for owner, row in rows]

    def _read_entries(self, owners: Sequence[int]) -> dict[int, Entry]:
        def entry(owner: int) -> Entry:
            shard = self.shards[owner]
            index = indexes.keep(owner, indexed(shard)).index
            advance()
            return entry_of(shard.file_name, shard.size, index)

        indexes, is_remote = self._indexes, any(self.shards[owner].is_remote for owner in owners)
        why = (
            f"feedline is reading {len(owners):,} tar shards to count their samples. "
            "Run `feedline index` on them once, and they will open without that."
        )
        with (
            explaining(why, "Indexing", len(owners))
            if len(owners) > 1
            else nullcontext(lambda: None) as advance
        ):
            entries = search.side_by_side(entry, owners, search.DOWNLOADS_AT_ONCE if is_remote else 1)
        return dict(zip(owners, entries, strict=True))

    def _check(self, owner: int, index: TarIndex) -> None:
        self._check_count(owner, len(index))
        merged = {each for field in self._fields.values() for each in field.extensions}
        if unknown := [
            each for each in index.extensions if each not in merged and each not in self.extensions
        ]:
            warn(
                f"Some shards have files ending in {format_list(unknown, 3)}, which make no column, as those that "
                f"were read at opening have none. {_RECOUNT}."
            )

    def _check_count(self, owner: int, rows: int) -> None:
        name, by, stated = self.shards[owner].name, self._stated_by[owner], self.blocks[owner][0]
        if rows != stated:
            if not by:
                raise FileChanged(name)
            raise DataError(f"{name} holds {rows:,} samples, but {by} says {stated:,}. {_RECOUNT}.")

    def _lacking(self, name: str, starts: Array) -> RowError:
        row = int((starts <= 0).argmax())
        if starts[row]:
            return RowError(row, f"it has several files for {name!r}, which need a column each. {_RECOUNT}")
        seen = [each for each in self._fields[name].extensions if each in self.extensions]
        return RowError(
            row,
            f"it has no .{' or .'.join(seen)} file, though other samples do. Leave "
            f'{name!r} out with keep, or such samples with on_error="skip"',
        )


def _integers(spans: ByteRanges) -> Array:
    numbers = []
    for row in range(len(spans)):
        if not (match := _INTEGER.fullmatch(spans[row])):
            raise RowError(row, f"{spans[row][:40]!r} is not a whole number. fl.webdataset gives it as bytes")
        numbers.append(int(match[1]))
    return np.array(numbers, np.int64)


def _texts(spans: ByteRanges) -> list[str]:
    texts = []
    for row in range(len(spans)):
        try:
            texts.append(spans[row].decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise RowError(
                row, f"{spans[row][:40]!r} is not UTF-8. fl.webdataset gives it as bytes"
            ) from None
    return texts
