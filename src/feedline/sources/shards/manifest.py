"""The file that `feedline index` writes: what opening needs to know of each tar shard."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from feedline.core.errors import DataError

NAME = "feedline.manifest"
VERSION = 1
MOST_BYTES = 256 * 2**20

Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    """Its path from the manifest's folder."""
    size: Annotated[int, msgspec.Meta(ge=0, le=2**60)]
    rows: Count
    files: dict[str, Count]
    """How many have each extension."""
    doubled: tuple[str, ...] = ()
    """The families of extensions, such as "image", of which some sample has two."""


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    shards: list[Entry]


def encoded(entries: Sequence[Entry]) -> bytes:
    return msgspec.json.encode(_Manifest(VERSION, [*entries])) + b"\n"


def decoded(content: bytes, where: str) -> list[Entry]:
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        entries = msgspec.json.decode(content, type=_Manifest).shards if version == VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{where} is damaged ({error}). Run `feedline index` again.") from None
    if entries is None:
        raise DataError(f"{where} is of version {version}, and this feedline reads {VERSION}. Upgrade it.")
    for entry in entries:
        if {"", ".", ".."} & {*entry.name.replace("\\", "/").split("/")} or entry.name[1:3] in (":/", ":\\"):
            raise DataError(f"{where} names {entry.name!r:.200}, which is not a file below its folder.")
    return entries
