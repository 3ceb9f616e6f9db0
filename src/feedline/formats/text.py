"""Bytes as text, for every file that people write or that tools write for them."""

import codecs
import json

from feedline.core.errors import DataError


class NotTextError(DataError):
    """A file is not in the encoding that it was read in."""


def decode_text(content: bytes, encoding: str | None = None, *, errors: str = "strict") -> str:
    """In `encoding`, or else as UTF-8 or as the byte-order mark says. Code pages cannot be told apart."""
    try:
        return (
            content.decode(encoding or json.detect_encoding(content), errors).lstrip("\ufeff").rstrip("\x1a")
        )
    except UnicodeDecodeError as error:
        line = len((content[: error.start] + b".").splitlines())
        raise NotTextError(
            f"line {line:,} is not {encoding or error.encoding.upper()} text. Save the file as UTF-8, or name its "
            'encoding, as in encoding="cp1252", "cp1251", "shift_jis" or "mac_roman"'
        ) from error


def check_encoding(encoding: str | None) -> str | None:
    try:
        if encoding is not None:
            "a".encode(codecs.lookup(encoding).name)
    except (LookupError, TypeError):
        raise ValueError(
            f'encoding must name one that Python knows, such as "cp1252", not {encoding!r:.80}'
        ) from None
    return encoding
