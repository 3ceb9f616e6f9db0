"""Errors and warnings, the wording that they share, and keeping the secrets in URLs out of messages."""

import difflib
import errno
import inspect
import operator
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from feedline.core.spec import Array

_PER_FILE_ERRNOS = {
    errno.EACCES,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
}

# Controls, line breaks, marks that reorder text, and the surrogates of a name that is not UTF-8.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_SCHEME = re.compile(r"(\w+::)*[a-z][a-z0-9+._-]+://", re.IGNORECASE)
_PASSWORD = re.compile(r"^https?://[^/]*@|://[^/]*:[^/]*@", re.IGNORECASE)
_PLAIN_QUERY = re.compile(r"(download|dl|raw|alt|ref|revision|version(id)?|generation)(=|$)", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s=?/]+=\S*")


class DataError(ValueError):
    """Bad data or a bad file. The message names the file, the sample and the step, where there are any.

    A traceback may show a subclass, such as `SampleError`.

    A `T.Transform` that refuses one sample gives its index in the batch as `row`.
    """

    def __init__(self, *args: object, row: int | None = None) -> None:
        super().__init__(*args)
        self.row = None if row is None else operator.index(row)


class RowError(DataError):
    """The row at this index of a batch is bad. `BatchContext.error_context` turns it into a `SampleError`."""

    row: int

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem, row=row)
        self.problem = problem

    def __str__(self) -> str:
        return self.problem


class FileChanged(DataError):
    """The named file is not the one that was opened. No sample is to blame, so none is skipped for it."""

    def __str__(self) -> str:
        return f"{self.args[0]} has changed or gone since the dataset was opened. Open it again."


class SampleError(DataError):
    """The sample at `position` in the epoch is bad, and the message names it. The rest of its batch may be fine."""

    def __init__(self, message: str, position: int, problem: str) -> None:
        super().__init__(message, position, problem)
        self.position, self.problem = position, problem

    def __str__(self) -> str:
        return str(self.args[0])


class NarrowRange(str):
    """The warning for a 16-bit image that uses little of its range: it is a dark photo, or has fewer bits than 16."""


@contextmanager
def renumber_errors(rows: Sequence[int] | Array) -> Iterator[None]:
    """Around work on some `rows` of a batch, renumber a `RowError` so that it counts in the whole batch."""
    try:
        yield
    except RowError as error:
        raise RowError(int(rows[error.row]), error.problem) from error.__cause__


def is_file_error(error: OSError) -> bool:
    """Whether an error concerns one file only. Others, such as EMFILE, ENOMEM and EIO, would hit good files too."""
    if error.errno is None:  # Pillow's for a damaged image, or a client's for a server that does not answer
        return type(error) in (OSError, FileNotFoundError) or type(error).__module__ == "PIL"
    return error.errno in _PER_FILE_ERRNOS


def warn(message: str | Warning) -> None:
    """Issue a warning that points at the user's line, however deep in feedline it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("feedline."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def format_list(names: Iterable[object], most: int = 12) -> str:
    """List values briefly for a message, as in `'a', 'b' and 3 more`."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        return f"{', '.join(shown[:most])} and {len(shown) - most:,} more"
    return ", ".join(shown) or "none"


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name nearest to a mistyped one, or else lists them all."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Known: {format_list(by_lower_case.values())}."


def escape_controls(text: str) -> str:
    """Escape line breaks and control characters, so that text is one line and safe to show in a terminal or a page."""
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_url(path: object) -> bool:
    """Whether a path is a string with a scheme, such as `s3://` or fsspec's `simplecache::s3://`."""
    return isinstance(path, str) and _SCHEME.match(path) is not None


def has_secret(url: str) -> bool:
    """Whether a URL has a password, or a query that may be a signature or a token."""
    address, _, query = url.partition("?")
    is_plain = not url.lower().startswith("http") or all(
        map(_PLAIN_QUERY.match, filter(None, query.split("&")))
    )
    return _PASSWORD.search(address) is not None or not is_plain


def redact_urls(text: str) -> str:
    """Remove the password and the query from every URL in some text."""
    return _SECRETS.sub("", text)


def refuse_url(path: object) -> None:
    """Raise if a path that must be local is a URL. As a path it would be quoted in errors, secrets and all."""
    if is_url(path):
        raise ValueError(
            f"{redact_urls(str(path))} is a URL, but this must be a path on this machine. Only Parquet, tar and "
            "MindRecord shards are read from URLs. Download or mount anything else"
        )
