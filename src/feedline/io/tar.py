"""An index of a WebDataset shard: a tar archive in which a sample's files share a name up to the dot."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from feedline import kernels
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.io.sniff import refuse_failed_download

_VERSION = 1
MAX_EXTENSIONS = 256

_MEMBERS_AT_ONCE, _KEY_BYTES_AT_ONCE = 1 << 16, 1 << 22
_ARRAYS = "starts", "sizes", "keys", "key_bounds"
_COMPRESSED = b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"


@dataclass(frozen=True)
class TarIndex:
    """Where the files of each sample lie in a shard."""

    extensions: list[str]
    """The extensions in lower case, in order of appearance."""
    starts: Array
    sizes: Array
    """Where each file lies, by extension and then sample. A sample that lacks one has the start 0."""
    keys: Array
    key_bounds: Array
    """The bytes of the keys, and where each sample's begins and ends."""

    def __len__(self) -> int:
        return len(self.key_bounds)

    def key(self, row: int) -> str:
        start, end = self.key_bounds[row].tolist()
        return self.keys[start:end].tobytes().decode(errors="backslashreplace")

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, version=_VERSION, **vars(self))

    @classmethod
    def load(cls, path: Path, tar_size: int) -> "TarIndex | None":
        """Read a saved index. Returns None if it is absent, damaged or of another version."""
        try:
            with path.open("rb") as file, np.load(file) as stored:
                # NumPy would trust a damaged shape, and stop before the checksum that follows the data.
                if stored.zip.testzip() or stored["version"] != _VERSION:
                    return None
                index = cls(stored["extensions"].tolist(), *(stored[name] for name in _ARRAYS))
                return index if index._is_consistent(tar_size) else None
        except Exception:  # zipfile, its decompressors and NumPy fail in many ways, and a new index mends all
            return None

    def _is_consistent(self, tar_size: int) -> bool:
        return (
            isinstance(self.extensions, list)
            and all(isinstance(extension, str) for extension in self.extensions)
            and self.starts.shape == self.sizes.shape == (len(self.extensions), len(self))
            and self.keys.dtype == np.uint8
            and self.keys.ndim == 1
            and self.key_bounds.max(initial=0) <= len(self.keys)
            and self.starts.dtype == self.sizes.dtype == self.key_bounds.dtype == np.int64
            and self.key_bounds.shape[1:] == (2,)
            and bool(((self.starts >= 0) & (self.sizes >= 0) & (self.sizes <= tar_size - self.starts)).all())
        )


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def build_index(tar: Array) -> TarIndex:
    """Group the files of a mapped tar into samples."""
    members, keys = _read_members(tar)
    extensions, columns = _number_extensions(tar, members)
    begins_run = np.diff(members["key"], prepend=~members["key"][:1]) != 0
    firsts, rows = np.flatnonzero(begins_run), np.cumsum(begins_run) - 1
    ends = members["key_end"]
    key_bounds = np.stack([np.concatenate([[0], ends])[firsts], ends[firsts]], axis=1)
    if len(members) < len(firsts) * len(extensions):
        rows, key_bounds = _merge_runs(members["key"][firsts], rows, columns, key_bounds)
    starts, sizes = np.zeros((2, len(extensions), len(key_bounds)), np.int64)
    starts[columns, rows], sizes[columns, rows] = members["start"], members["size"]
    index = TarIndex(extensions, starts, sizes, keys, key_bounds)
    if len(lost := np.flatnonzero(starts[columns, rows] != members["start"])):
        name = f"{index.key(rows[lost[0]])}.{extensions[columns[lost[0]]]}"
        raise DataError(f"it holds {name!r} twice. Give each sample a name of its own")
    return index


def list_entries(tar: Array, max_entries: int | None = None) -> tuple[list[str], Array]:
    """Return the name and the `MEMBER` of every entry, or of the first few. Folders and links are among them."""
    members, names = _read_members(tar, everything=True, max_entries=max_entries)
    text, bounds = names.tobytes(), pairwise([0, *members["key_end"].tolist()])
    return [text[start:end].decode(errors="surrogateescape") for start, end in bounds], members


def _read_members(
    tar: Array, everything: bool = False, max_entries: int | None = None
) -> tuple[Array, Array]:
    """Return the members, and their keys end to end. With `everything`, a key is a whole name."""
    walker = kernels.tar
    blocks: list[Array] = []
    keys: list[Array] = []
    offset = filled = 0
    outcome = walker.FULL
    while outcome == walker.FULL and not (max_entries and blocks):
        members = np.empty(max_entries or _MEMBERS_AT_ONCE, walker.MEMBER)
        text = np.empty(_KEY_BYTES_AT_ONCE, np.uint8)
        outcome, offset, count = walker.walk(tar, offset, members, text, everything)
        members = members[:count].copy()
        keys.append(text[: members["key_end"].max(initial=0)].copy())
        members["key_end"] += filled
        filled += len(keys[-1])
        blocks.append(members)
    if outcome not in (walker.DONE, walker.FULL):
        raise DataError(_describe_problem(tar, outcome, offset))
    return np.concatenate(blocks), np.concatenate(keys)


def _describe_problem(tar: Array, outcome: int, offset: int) -> str:
    walker = kernels.tar
    header = tar[offset : offset + 512].tobytes()
    if not offset and not is_tar(header):
        refuse_failed_download(header)
        if header.startswith(_COMPRESSED):
            return (
                "it is compressed, so its samples cannot be reached at random. Decompress it to a .tar file"
            )
        if outcome == walker.DAMAGED or len(header) < walker.BLOCK:
            return "it is not a tar archive"
    name = header[:100].partition(b"\0")[0].decode(errors="replace")
    return {
        walker.DAMAGED: f"the header at byte {offset:,} is damaged. Download or copy it again",
        walker.CUT_SHORT: f"it is cut short, at {len(tar):,} bytes. Download or copy it again",
        walker.LONG_NAME: f"the name at byte {offset:,} is longer than {walker.MAX_NAME_BYTES:,} bytes",
        walker.LINK: f"{name!r} is a link or a sparse file. Pack with tar --dereference --hard-dereference",
    }[outcome]


def _number_extensions(tar: Array, members: Array) -> tuple[list[str], Array]:
    """Return the distinct extensions, and each member's index among them."""
    numbers: dict[str, int] = {}
    columns, remaining = np.empty(len(members), np.int64), np.arange(len(members))
    hashes = np.ascontiguousarray(members["extension"])
    for _ in range(MAX_EXTENSIONS + 1):
        if not len(remaining):
            return list(numbers), columns
        start, size = members["name"][remaining[0]], members["name_size"][remaining[0]]
        text = tar[start : start + size].tobytes().decode(errors="backslashreplace").lower()
        same = hashes[remaining] == hashes[remaining[0]]
        columns[remaining[same]] = numbers.setdefault(text, len(numbers))
        remaining = remaining[~same]
    raise DataError(
        f"its files have more than {MAX_EXTENSIONS} extensions, such as {format_list(numbers, 3)}. An extension "
        "begins at the first dot of a file's name, so take the other dots out of the names"
    )


def _merge_runs(keys: Array, runs: Array, columns: Array, key_bounds: Array) -> tuple[Array, Array]:
    """Join runs of files that share a key, as `tar` packs a folder in no order. Keys that truly repeat stay apart."""
    _, firsts, same_as = np.unique(keys, return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    rows = np.searchsorted(kept, firsts[same_as])[runs]
    cells = np.sort(rows * MAX_EXTENSIONS + columns)
    return (runs, key_bounds) if (cells[1:] == cells[:-1]).any() else (rows, key_bounds[kept])
