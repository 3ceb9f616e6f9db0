"""WebDataset tar shards, indexed so that any sample can be read."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.column import Values
from feedline.batch.deferred import Spans
from feedline.core.atomic import replacing
from feedline.core.errors import DataError, FileChanged, RowError, listing
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.tar import MOST_EXTENSIONS, TarIndex, index_of
from feedline.formats.tar import starts_like as starts_like
from feedline.formats.watch import Watch
from feedline.sources.paths import PathLike, naming
from feedline.sources.shards import search
from feedline.sources.shards.cache import cache_folder
from feedline.sources.shards.names import of_split
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import ShardTable, chosen_columns, holds

LEAST_KEPT = 16 * 2**20
"""Bytes in a local shard whose index is worth keeping."""
MOST_KEPT = 2 * 2**30


def indexed(shard: Shard) -> TarIndex:
    """Kept between runs where making it means a download or a long read."""
    if not shard.is_remote and shard.size < LEAST_KEPT:
        return _made(shard)
    name = hashlib.blake2b(shard.stamp.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    path = _folder() / f"{name}.npz"
    if (index := TarIndex.load(path, shard.size)) is None:
        index = _made(shard)
        with contextlib.suppress(OSError):  # it only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                index.save(temporary)
    return index


def prune() -> None:
    """Delete the oldest, past `MOST_KEPT` bytes."""
    with contextlib.suppress(OSError):  # another process is doing it
        kept, found = 0, [(path.stat(), path) for path in _folder().glob("*.npz")]
        for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
            kept += status.st_size
            if kept > MOST_KEPT:
                path.unlink()


def _folder() -> Path:
    return cache_folder("tar-indexes")


def _made(shard: Shard) -> TarIndex:
    content = shard.content()
    with naming(shard.name):
        index = index_of(content)
    shard.release()  # the walk has touched nearly every page
    return index


_KEY = "__key__"
_IMAGES = {"jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"}
_INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}
_TEXTS = {"txt", "text", "transcript", "json", "jsn"}
_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")


class _Field(NamedTuple):
    """Where a column comes from."""

    extensions: tuple[str, ...]
    """Each sample has a file with one of these."""
    dtype: type = bytes


def webdataset(path_or_paths: Paths, *, columns: str | Sequence[str] | None = None) -> Dataset:
    """Tar shards as stored: `__key__`, and a column of bytes for each extension, such as `jpg` and `cls`.

    `fl.open` decodes them instead, to `image` and `label`.

    Args:
        path_or_paths: A file, folder, glob, brace pattern or URL, or a list of them.
        columns: Only these.
    """
    table = _TarTable(_find(path_or_paths))
    fields = {_KEY: _Field((), str)} | {extension: _Field((extension,)) for extension in table.extensions}
    names = None if columns is None else chosen_columns(columns, fields)
    table.offer({name: fields[name] for name in names or fields})
    arguments = {"path_or_paths": search.given(path_or_paths), "columns": names}
    return dataset_of(table, call=("webdataset", arguments))


def recognises(path: Path) -> bool:
    return holds(path, _belongs, starts_like)


def opened(path: PathLike, split: str | None) -> Dataset:
    table = _TarTable(of_split(_find(path), split))
    images = [extension for extension in table.extensions if _kind(extension) in _IMAGES]
    plain = [extension for extension in images if extension in _IMAGES]  # not "depth.png"
    labels = [extension for extension in table.extensions if extension in ("cls", "class")]
    fields = {_KEY: _Field((), str)}
    for name, extensions, dtype in (("image", plain or images, bytes), ("label", labels, np.int64)):
        if extensions and name not in table.extensions and table.are_alternatives(extensions):
            fields[name] = _Field(tuple(extensions), dtype)
    merged = {extension for field in fields.values() for extension in field.extensions}
    for extension in (each for each in table.extensions if each not in merged):
        kind = _kind(extension)
        fields[extension] = _Field(
            (extension,), np.int64 if kind in _INTEGERS else str if kind in _TEXTS else bytes
        )
    table.offer(fields)
    decode = [name for name, field in fields.items() if field.extensions and field.extensions[0] in images]
    return dataset_of(table, call=("open", {"path": search.given(path), "split": split}), decode=decode)


def _find(paths: Paths) -> list[Shard]:
    return search.find(paths, "tar shards", _belongs)


def _belongs(name: str) -> bool:
    """Compressed ones too, so that they are refused and not passed over."""
    return re.search(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", name.lower()) is not None


def _kind(extension: str) -> str:
    return extension.rpartition(".")[2]


class _TarTable(ShardTable):
    title = "tar shards"

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        super().__init__(shards, [[len(index)] for index in self._indexes])
        prune()
        self.extensions = [*dict.fromkeys(each for index in self._indexes for each in index.extensions)]
        where = listing((shard.name for shard in shards), 3)
        if not len(self):
            raise DataError(f"There are no samples in {where}: no file there is named like 0001.jpg.")
        if len(self.extensions) > MOST_EXTENSIONS:
            raise DataError(
                f"The files in {where} have over {MOST_EXTENSIONS} extensions. Open fewer shards."
            )
        self._fields: Mapping[str, _Field] = {}
        self._places: dict[str, tuple[Array, Array]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in ("_indexes", "_watch")}
        return kept | {"_places": {}}

    def offer(self, fields: Mapping[str, _Field]) -> None:
        self._fields = fields
        self.columns = {name: Spec(field.dtype) for name, field in fields.items()}

    def are_alternatives(self, extensions: Sequence[str]) -> bool:
        """Whether no sample has two of them."""
        return all(
            ((index.starts[np.isin(index.extensions, extensions)] > 0).sum(axis=0) < 2).all()
            for index in self._indexes
        )

    def origin(self, index: int) -> str:
        owner = int(self.owners(np.array(index)))
        return f"{self.shards[owner].name}: {self._key(owner, index)}"

    def read(self, name: str, indices: Array) -> Values:
        owners, field = self.owners(indices), self._fields[name]
        if not field.extensions:
            return [*map(self._key, owners.tolist(), indices.tolist())]
        starts, sizes = (each[indices] for each in self._places_of(name))
        if not starts.all():
            raise RowError(
                int(starts.argmin()),
                f"it has no .{' or .'.join(field.extensions)} file, though other samples do. Leave "
                f'{name!r} out with keep, or such samples with on_error="skip"',
            )
        spans = search.spans(self.shards, owners, starts, sizes)
        self._watch.check(indices)
        return spans if field.dtype is bytes else _texts(spans) if field.dtype is str else _integers(spans)

    @functools.cached_property
    def _indexes(self) -> list[TarIndex]:
        return search.each(indexed, self.shards)

    @functools.cached_property
    def _watch(self) -> Watch:
        return Watch([shard.version for shard in self.shards], self.shard_starts)

    def _key(self, owner: int, index: int) -> str:
        return self._indexes[owner].key(index - int(self.shard_starts[owner]))

    def _places_of(self, name: str) -> tuple[Array, Array]:
        """The start and size of a column's file, for every sample."""
        if name not in self._places:
            wanted = [np.isin(index.extensions, self._fields[name].extensions) for index in self._indexes]
            pairs = [*zip(self._indexes, wanted, strict=True)]
            starts = np.concatenate([index.starts[chosen].sum(axis=0) for index, chosen in pairs])
            sizes = np.concatenate([index.sizes[chosen].sum(axis=0) for index, chosen in pairs])
            # Kernels read these places unchecked, and an index may have come from the cache folder.
            ends = np.repeat([shard.size for shard in self.shards], np.diff(self.shard_starts))
            if starts.shape != ends.shape or (starts + sizes > ends).any():
                raise FileChanged(f"A shard among {listing((shard.name for shard in self.shards), 3)}")
            self._places[name] = starts, sizes
        return self._places[name]


def _integers(spans: Spans) -> Array:
    numbers = []
    for row in range(len(spans)):
        if not (match := _INTEGER.fullmatch(spans[row])):
            raise RowError(row, f"{spans[row][:40]!r} is not a whole number. fl.webdataset gives it as bytes")
        numbers.append(int(match[1]))
    return np.array(numbers, np.int64)


def _texts(spans: Spans) -> list[str]:
    texts = []
    for row in range(len(spans)):
        try:
            texts.append(spans[row].decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise RowError(
                row, f"{spans[row][:40]!r} is not UTF-8. fl.webdataset gives it as bytes"
            ) from None
    return texts
