"""Arrow's types as specs, and its arrays as NumPy views from which rows can be taken."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.spec import Array, Spec, guess_layout, is_text

_MAX_DEPTH = 32


class Leaf(NamedTuple):
    """A column of a dataset, and the path to it through Arrow's structs."""

    path: tuple[str, ...]
    spec: Spec | None
    """None for a type that no array can hold."""
    is_file: bool = False
    """Whether it is the bytes of Hugging Face's struct of bytes and path."""


@dataclass(frozen=True)
class Chunk:
    """One column of one row group or record batch."""

    values: Array
    """The innermost values. For text and bytes, the bytes of all."""
    offsets: list[Array]
    """For each level of lists, and then for text or bytes, where each item starts in the next level."""
    missing: Array
    """For each row, whether there is a null in it."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.values, self.missing, *self.offsets))

    @classmethod
    def from_column(cls, column: Any, leaf: Leaf) -> "Chunk":
        """Convert the chunked array that `leaf.path[0]` names."""
        chunks = [make_chunk(array, leaf) for array in column.chunks if len(array)]
        if len(chunks) == 1:
            return chunks[0]
        offsets = [  # Arrow splits a column of more than 2 GiB
            np.cumsum(np.concatenate([[0], *map(np.diff, level)]))
            for level in zip(*(chunk.offsets for chunk in chunks), strict=True)
        ]
        values, missing = zip(*((chunk.values, chunk.missing) for chunk in chunks), strict=True)
        return cls(np.concatenate(values), offsets, np.concatenate(missing))

    def read_row(self, row: int, spec: Spec) -> Any:
        """Return one row of text or lists. Raises `ValueError` for lists whose items differ in length."""
        start, stop = row, row + 1
        lengths: list[Any] = []
        for offsets in self.offsets[: len(self.offsets) - is_text(spec)]:
            sizes = set(np.diff(offsets[start : stop + 1]).tolist()) or {0}
            if len(sizes) > 1:
                raise ValueError("its lists differ in length, so they make no array")
            start, stop = offsets[start], offsets[stop]
            lengths += sizes
        if len(lengths) < len(spec.shape):  # a tensor is stored as one flat list
            lengths[-1:] = spec.shape[len(lengths) - 1 :]
        shape = [
            length if fixed is None else fixed for length, fixed in zip(lengths, spec.shape, strict=True)
        ]
        if not is_text(spec):
            return self.values[start:stop].reshape(shape).copy()
        ends = self.offsets[-1]
        texts = [self.values[ends[item] : ends[item + 1]].tobytes().decode() for item in range(start, stop)]
        return np.array(texts, str).reshape(shape) if shape else texts[0]


def make_chunk(array: Any, leaf: Leaf) -> Chunk:
    """Convert one Arrow array. Numbers and bytes are not copied."""
    assert leaf.spec
    arrow, path = import_pyarrow(), [*leaf.path[1:]]
    offsets: list[Array] = []
    missing = np.zeros(len(array), bool)
    while True:
        if array.null_count:
            nulls = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
            for level in reversed(offsets):
                nulls = np.searchsorted(level, nulls, side="right") - 1
            missing[nulls] = True
        if isinstance(array.type, arrow.BaseExtensionType):
            array = array.storage
        elif arrow.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        elif arrow.types.is_struct(array.type):
            array = array.flatten()[array.type.get_field_index(path.pop(0))]  # with the struct's nulls
        elif is_list(array.type):
            lengths = array.value_lengths().fill_null(0).to_numpy()
            offsets.append(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
            array = array.flatten()
        else:
            break
    if is_text(leaf.spec):
        array = array.cast(arrow.large_binary())
        if array.null_count and leaf.spec != Spec(bytes):  # a null's slot may hold anything
            array = array.fill_null(b"")
        _, ends, content = array.buffers()
        ends = (
            np.frombuffer(ends, np.int64)[array.offset : array.offset + len(array) + 1] if len(array) else [0]
        )
        values = np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]]
        return Chunk(values, [*offsets, np.subtract(ends, ends[0])], missing)
    if leaf.spec.dtype.kind == "f" and not arrow.types.is_floating(array.type):
        integers = array.view(f"int{array.type.bit_width}") if arrow.types.is_temporal(array.type) else array
        array = integers.cast(arrow.float64(), safe=False)
    if leaf.spec.dtype == bool:
        return Chunk(array.fill_null(False).to_numpy(zero_copy_only=False), offsets, missing)
    values = np.frombuffer(array.buffers()[1] or b"", leaf.spec.dtype, array.offset + len(array))
    values = values[array.offset :]
    if array.null_count:
        values = values.copy()
        values[array.is_null().to_numpy(zero_copy_only=False)] = np.nan if leaf.spec.dtype.kind == "f" else 0
    return Chunk(values, offsets, missing)


def iter_leaves(name: str, kind: Any) -> Iterator[tuple[str, Leaf]]:
    """Yield the name and leaf of one column, or for a struct one for each of its fields, named `struct.field`."""
    for leaf in _walk_type((name,), kind, ()):
        yield ".".join(leaf.path[:-1] if leaf.is_file else leaf.path), leaf


def _walk_type(path: tuple[str, ...], kind: Any, shape: tuple[int | None, ...]) -> Iterator[Leaf]:
    arrow = import_pyarrow()
    types = arrow.types
    if len(path) + len(shape) > _MAX_DEPTH:
        yield Leaf(path, None)
    elif isinstance(kind, arrow.FixedShapeTensorType):
        is_plain = not kind.permutation or kind.permutation == sorted(kind.permutation)
        if is_plain:
            yield from _walk_type(path, kind.value_type, (*shape, *kind.shape))
        else:
            yield Leaf(path, None)
    elif isinstance(kind, arrow.BaseExtensionType):
        yield from _walk_type(path, kind.storage_type, shape)
    elif types.is_dictionary(kind):
        yield from _walk_type(path, kind.value_type, shape)
    elif is_list(kind):
        yield from _walk_type(path, kind.value_type, (*shape, getattr(kind, "list_size", None)))
    elif types.is_struct(kind) and {part.name for part in kind} == {"bytes", "path"} and not shape:
        yield Leaf((*path, "bytes"), Spec(bytes), is_file=True)
    elif types.is_struct(kind):
        for part in kind:
            yield from _walk_type((*path, part.name), part.type, shape)
    # From arrays of bytes, NumPy would drop trailing zeros.
    elif (dtype := _find_dtype(kind)) is None or (dtype is bytes and shape):
        yield Leaf(path, None)
    else:
        layout = guess_layout([5 if length is None else length for length in shape])
        yield Leaf(path, Spec(dtype, shape, layout))


def _find_dtype(kind: Any) -> Any:
    types, name = import_pyarrow().types, str(kind)
    if is_string(kind):
        return str
    if name in ("binary", "large_binary", "binary_view") or types.is_fixed_size_binary(kind):
        return bytes
    if types.is_boolean(kind):
        return bool
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    if types.is_integer(kind) or types.is_temporal(kind):
        return f"uint{kind.bit_width}" if types.is_unsigned_integer(kind) else f"int{kind.bit_width}"
    return None


def import_pyarrow() -> Any:
    """Import pyarrow at first use, since most programs never need it."""
    import pyarrow as pa

    return pa


def is_list(kind: Any) -> bool:
    types = import_pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_string(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")
