"""What we ask of a remote store, through fsspec: with retries, and with secrets kept out of messages."""

import email.utils
import io
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from feedline.core.extras import need
from feedline.core.stopping import NEVER, pause
from feedline.core.urls import redacted
from feedline.sources.shards.failures import explained, wait_asked
from feedline.sources.shards.transfers import Transfer, http_options

Answer = TypeVar("Answer")

PAUSES = (0.2, 0.5, 1.0, 3.0)
"""Seconds between attempts."""
_quiet_until: dict[str, float] = {}
"""For each server that has asked us to wait, which holds for every thread."""

_RESERVED, _BARE_PERCENT = "%:/?#[]@!$&'()*+,;=", re.compile("%(?![0-9A-Fa-f]{2})")
_CACHE_LAYERS = re.compile(r"^((simplecache|filecache|blockcache)::)+")
_SIGNING = re.compile(
    r"(x-amz-|x-goog-|(signature|expires|awsaccesskeyid|key-pair-id|policy|sig|s[et])=)", re.I
)
# What the stores call the facts that change with a file's content.
_VERSION_FIELDS = {
    *("etag", "content-md5", "digest", "generation", "blob_id", "crc"),
    *("last-modified", "lastmodified", "last_modified", "mtime", "modify", "updated", "created"),
}
# Stores whose listings give a file the same version as asking about it does.
_LISTING_VERSIONS = "s3://", "s3a://", "gs://", "gcs://", "hf://"


class Status(NamedTuple):
    is_folder: bool
    size: int | None
    version: str | None
    """None where the store gives no way to tell that a file has changed."""


@dataclass(frozen=True, repr=False)
class Url:
    """`str` of one holds no password or signature."""

    text: str

    def __post_init__(self) -> None:
        # Shards have a cache of their own. One of fsspec's would hold each again, and may serve it stale.
        object.__setattr__(self, "text", _CACHE_LAYERS.sub("", self.text))

    def __repr__(self) -> str:
        return redacted(self.path)

    @property
    def is_http(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    @property
    def path(self) -> str:
        """Without the query."""
        return self.text.partition("?")[0] if self.is_http else self.text

    @property
    def file_name(self) -> str:
        name = str(self).partition("://")[2].partition("/")[2].rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_http else name

    @property
    def unsigned(self) -> str:
        """The same for each signing of one address. The rest of a query may be what names the file."""
        query = self.text[len(self.path) + 1 :].split("&")
        return "&".join([self.path, *(part for part in query if not _SIGNING.match(part))])

    def parent(self) -> "Url":
        return self.with_path(self.path.rstrip("/").rpartition("/")[0] + "/")

    def child(self, name: str) -> "Url":
        return self.with_path(f"{self.path.removesuffix('/')}/{quote(name) if self.is_http else name}")

    def with_path(self, path: str) -> "Url":
        return Url(path + self.text[len(self.path) :])

    def status(self) -> Status:
        info = self._ask(lambda store, path: store.info(path))
        if modified := email.utils.parsedate_tz(info.get("Last-Modified", "")):
            # HTTP counts whole seconds, so until this one is over the file could change unnoticed.
            age = time.time() - email.utils.mktime_tz(modified)
            time.sleep(1.05 - age if 0 <= age < 1.05 else 0)
        is_index_page = info.get("mimetype") == "text/html" and (
            self.path.endswith("/") or "." not in self.file_name or info.get("url", "").endswith("/")
        )
        return Status(info["type"] == "directory" or is_index_page, info["size"], _version(info))

    def listing(self) -> dict[str, Status]:
        """What is in this folder, by name. fsspec's own walk passes over failures."""

        def listed(store: Any, path: str) -> dict[str, Status]:
            found = {}
            for entry in store.ls(path, detail=True):
                name = entry["name"].strip("/").removeprefix(path.strip("/")).strip("/").removeprefix("./")
                if name and "/" not in name and not (self.is_http and re.search("[?#]", name)):
                    version = _version(entry) if self.text.startswith(_LISTING_VERSIONS) else None
                    status = Status(entry["type"] == "directory", entry.get("size"), version)
                    found[unquote(name) if self.is_http else name] = status
            return found

        return self._ask(listed)

    def whole(self, most: int) -> bytes:
        """A small file, in one request. A `ValueError` if it has more bytes than that."""
        transfer = Transfer(out := _Bounded(most), None)
        self._ask(transfer.run, transfer)
        return out.getvalue()

    def write(self, content: bytes) -> None:
        self._ask(lambda store, path: store.pipe_file(path, content))

    def read(self, start: int, length: int, status: Status) -> tuple[bytes, bool]:
        """Part of the file, or nothing if the server cannot send parts. And whether it is proven to be of
        the version in `status`."""
        transfer = Transfer(out := io.BytesIO(), status.version, start, start + length)
        self._ask(transfer.run, transfer)
        return out.getvalue(), transfer.is_proven

    def download(self, target: Path, status: Status, stop: threading.Event = NEVER) -> bool:
        """Whether all of it is proven to be of the version in `status`."""

        def rest(store: Any, path: str) -> None:
            if not status.size or out.tell() < status.size:
                transfer.run(store, path)
            if transfer.is_proven and out.tell() < (status.size or 0):
                raise ConnectionError(f"it sent {out.tell():,} of {status.size:,} bytes")

        with target.open("wb") as out:
            transfer = Transfer(out, status.version, stop=stop)
            self._ask(rest, transfer)
        return transfer.is_proven

    def _ask(self, request: Callable[[Any, str], Answer], transfer: Transfer | None = None) -> Answer:
        """An attempt that takes a `transfer` further than any before is not counted."""
        protocol, _, rest = self.text.partition("://")
        options = http_options(protocol.lower()) if self.is_http else {}
        if protocol == "s3":
            need("s3fs", extra="remote")
        locate = need("fsspec", extra="remote").url_to_fs
        server, stop = f"{protocol}://{rest.partition('/')[0]}", transfer.stop if transfer else NEVER
        pauses, furthest = iter(PAUSES), 0
        while True:
            pause(_quiet_until.get(server, 0) - time.monotonic(), stop)
            try:
                store, path = locate(_escaped(self.text) if self.is_http else self.text, **options)
                if not transfer:
                    store.invalidate_cache()  # or it would answer from an earlier listing
                return request(store, path)
            except ImportError:
                raise
            except Exception as error:  # each store's client has errors of its own
                # fsspec reports every failure of HTTP as a missing file.
                is_masked = self.is_http and isinstance(error, FileNotFoundError)
                cause = (error.__cause__ or error) if is_masked else error
                failure, asked = explained(cause, self.text, str(self), len(PAUSES) + 1), wait_asked(cause)
            if transfer and transfer.out.tell() > furthest:
                pauses, furthest = iter(PAUSES), transfer.out.tell()
            if not isinstance(failure, ConnectionError) or (seconds := next(pauses, None)) is None:
                raise failure  # outside the handler, as the client's error quotes the whole URL
            if asked > 0:
                _quiet_until[server] = time.monotonic() + asked
            pause(seconds, stop)


def _escaped(url: str) -> str:
    """With spaces and the like escaped. Escapes that are there stay, since a signature covers the spelling."""
    scheme, _, rest = url.partition("://")
    host, slash, rest = rest.partition("/")
    return f"{scheme}://{host}{slash}{quote(_BARE_PERCENT.sub('%25', rest), safe=_RESERVED)}"


def _version(info: dict[str, Any]) -> str | None:
    facts = sorted(f"{key}={fact}" for key, fact in info.items() if fact and key.lower() in _VERSION_FIELDS)
    return ",".join(facts) or None


class _Bounded(io.BytesIO):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def write(self, piece: Any) -> int:
        if self.tell() + len(piece) > self._most:
            raise ValueError(f"it has more than {self._most:,} bytes")
        return super().write(piece)
