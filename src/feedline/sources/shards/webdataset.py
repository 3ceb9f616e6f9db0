"""WebDataset tar shards, indexed so that any sample can be read."""

import contextlib
import functools
import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedline.batch.column import Values
from feedline.batch.deferred import Spans
from feedline.core.atomic import replacing
from feedline.core.errors import DataError, FileChanged, RowError, listing, warn
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.tar import MOST_EXTENSIONS, TarIndex, index_of, starts_like
from feedline.sources.format import Format
from feedline.sources.paths import IMAGE_EXTENSIONS, PathLike, naming
from feedline.sources.shards import search
from feedline.sources.shards.cache import cache_folder
from feedline.sources.shards.names import of_split
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import ShardTable, chosen_columns, spans_in

LEAST_KEPT = 16 * 2**20
"""Bytes in a local shard whose index is worth keeping."""
MOST_KEPT = 2 * 2**30

_INDEXES = "tar-indexes"
_KEY = "__key__"
_IMAGES = {extension.removeprefix(".") for extension in IMAGE_EXTENSIONS}
_INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}
_TEXTS = {"txt", "text", "transcript", "json", "jsn"}
_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")


class _Members(NamedTuple):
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
    fields = {_KEY: _Members((), str)} | {extension: _Members((extension,)) for extension in table.extensions}
    names = None if columns is None else chosen_columns(columns, fields)
    table.offer({name: fields[name] for name in names or fields})
    arguments = {"path_or_paths": search.given(path_or_paths), "columns": names}
    return dataset_of(table, call=("webdataset", arguments))


def _open(path: PathLike, split: str | None) -> Dataset:
    table = _TarTable(of_split(_find(path), split))
    images = [extension for extension in table.extensions if _kind(extension) in _IMAGES]
    plain = [extension for extension in images if extension in _IMAGES]  # not "depth.png"
    labels = [extension for extension in table.extensions if extension in ("cls", "class")]
    fields = {_KEY: _Members((), str)}
    for name, extensions, dtype in (("image", plain or images, bytes), ("label", labels, np.int64)):
        if extensions and name not in table.extensions and table.are_alternatives(extensions):
            fields[name] = _Members(tuple(extensions), dtype)
    merged = {extension for field in fields.values() for extension in field.extensions}
    for extension in (each for each in table.extensions if each not in merged):
        kind = _kind(extension)
        fields[extension] = _Members(
            (extension,), np.int64 if kind in _INTEGERS else str if kind in _TEXTS else bytes
        )
    table.offer(fields)
    decode = [name for name, field in fields.items() if field.extensions and field.extensions[0] in images]
    return dataset_of(table, call=search.call_of_open(path, split), decode=decode)


def misread_extensions(counts: Mapping[str, int], samples: int) -> list[str]:
    """Those that look like the rest of a name, as in `cat.7.jpg`. `counts` has the files with each.

    True ones, such as `depth.png`, are few and come with most samples.
    """
    dotted = [each for each in counts if "." in each and _kind(each) in _IMAGES]
    are_rare = 2 * sum(counts[each] for each in dotted) <= len(dotted) * samples
    numbered = sum(any(map(str.isdigit, each.rpartition(".")[0])) for each in dotted)
    if len(dotted) < 2 or not (are_rare or numbered > samples):
        return []
    return [each for each in counts if "." in each]


def _find(paths: Paths) -> list[Shard]:
    return search.find(paths, "tar shards", _belongs)


def _belongs(name: str) -> bool:
    """Compressed ones too, so that they are refused and not passed over."""
    return re.search(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", name.lower()) is not None


def _kind(extension: str) -> str:
    return extension.rpartition(".")[2]


FORMAT = Format(
    "WebDataset",
    webdataset,
    _open,
    splits=lambda path: search.splits_at(path, starts_like),
    recognises=lambda path: search.holds(path, _belongs, starts_like),
    starts_like=starts_like,
)


class _TarTable(ShardTable):
    title = "tar shards"

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        super().__init__(shards, [[len(index)] for index in self._indexes])
        _prune_indexes()
        self.extensions = [*dict.fromkeys(each for index in self._indexes for each in index.extensions)]
        where = listing((shard.name for shard in shards), 3)
        if not len(self):
            raise DataError(f"There are no samples in {where}: no file there is named like 0001.jpg.")
        if len(self.extensions) > MOST_EXTENSIONS:
            raise DataError(
                f"The files in {where} have over {MOST_EXTENSIONS} extensions. Open fewer shards."
            )
        self._fields: Mapping[str, _Members] = {}
        counts = Counter[str]()
        for index in self._indexes:
            counts.update(dict(zip(index.extensions, (index.starts > 0).sum(axis=1).tolist(), strict=True)))
        if misread := misread_extensions(counts, len(self)):
            warn(
                f"A sample's name ends at its first dot, so the {counts.total():,} files in {where} make "
                f"{len(self):,} sample(s) with columns such as {listing(misread, 3)}. If each image is a sample, "
                "take the other dots out of the names, or read the tar with fl.image_folder."
            )

    def offer(self, fields: Mapping[str, _Members]) -> None:
        self._fields = fields
        self.columns = {name: Spec(field.dtype) for name, field in fields.items()}

    def are_alternatives(self, extensions: Sequence[str]) -> bool:
        """Whether no sample has two of them."""
        return all(
            ((index.starts[np.isin(index.extensions, extensions)] > 0).sum(axis=0) < 2).all()
            for index in self._indexes
        )

    def origin(self, index: int) -> str:
        owner = self.owner(index)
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
        spans = spans_in(self.shards, owners, starts, sizes)
        self._watch.check(indices)
        return spans if field.dtype is bytes else _texts(spans) if field.dtype is str else _integers(spans)

    @functools.cached_property
    def _indexes(self) -> list[TarIndex]:
        return search.each(_indexed, self.shards)

    @functools.cached_property
    def _places(self) -> dict[str, tuple[Array, Array]]:
        """What `_places_of` has found so far."""
        return {}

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


def _indexed(shard: Shard) -> TarIndex:
    """Kept between runs where making it means a download or a long read."""
    if not shard.is_remote and shard.size < LEAST_KEPT:
        return _new_index(shard)
    name = hashlib.blake2b(shard.stamp.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    path = cache_folder(_INDEXES) / f"{name}.npz"
    if (index := TarIndex.load(path, shard.size)) is None:
        index = _new_index(shard)
        with contextlib.suppress(OSError):  # it only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                index.save(temporary)
    return index


def _prune_indexes() -> None:
    """Delete the oldest, past `MOST_KEPT` bytes."""
    with contextlib.suppress(OSError):  # another process is doing it
        kept, found = 0, [(path.stat(), path) for path in cache_folder(_INDEXES).glob("*.npz")]
        for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
            kept += status.st_size
            if kept > MOST_KEPT:
                path.unlink()


def _new_index(shard: Shard) -> TarIndex:
    content = shard.content()
    with naming(shard.name):
        index = index_of(content)
    shard.release()  # the walk has touched nearly every page
    return index
