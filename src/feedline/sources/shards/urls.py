"""What we ask of a remote store, through fsspec: with retries, and with secrets kept out of messages."""

import email.utils
import errno
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from feedline.core.extras import need
from feedline.sources.paths import redacted

Answer = TypeVar("Answer")

PAUSES = (0.2, 0.5, 1.0, 3.0)
"""Seconds between attempts."""
_PATIENCE = 60  # seconds of silence. aiohttp's default is five minutes in all, too few for a large shard

_SCHEME = re.compile(r"[a-z][a-z0-9+._-]+://", re.IGNORECASE)
_SIGNING = re.compile(
    r"(x-amz-|x-goog-|(signature|expires|awsaccesskeyid|key-pair-id|policy|sig|s[et])=)", re.I
)
# What the stores call the facts that change with a file's content.
_VERSION_FIELDS = {
    *("etag", "content-md5", "digest", "generation", "blob_id", "crc"),
    *("last-modified", "lastmodified", "last_modified", "mtime", "modify", "updated", "created"),
}


class Status(NamedTuple):
    is_folder: bool
    size: int | None
    version: str | None
    """None where the store gives no way to tell that a file has changed."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


@dataclass(frozen=True, repr=False)
class Url:
    """`str` of one holds no password or signature."""

    text: str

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
        facts = sorted(
            f"{key}={fact}" for key, fact in info.items() if fact and key.lower() in _VERSION_FIELDS
        )
        is_index_page = info.get("mimetype") == "text/html" and (
            self.path.endswith("/") or "." not in self.file_name or info.get("url", "").endswith("/")
        )
        return Status(info["type"] == "directory" or is_index_page, info["size"], ",".join(facts) or None)

    def entries(self) -> dict[str, bool]:
        """The names in this folder, and whether each is a folder. fsspec's own walk passes over failures."""

        def listed(store: Any, path: str) -> dict[str, bool]:
            found = {}
            for entry in store.ls(path, detail=True):
                name = entry["name"].strip("/").removeprefix(path.strip("/")).strip("/").removeprefix("./")
                if name and "/" not in name and not (self.is_http and re.search("[?#]", name)):
                    found[unquote(name) if self.is_http else name] = entry["type"] == "directory"
            return found

        return self._ask(listed)

    def read(self, start: int, length: int, size: int) -> bytes | None:
        """Part of a file of `size` bytes, or None if the server cannot send parts."""

        def part(store: Any, path: str) -> bytes | None:
            if not self.is_http:
                return bytes(store.cat_file(path, start=start, end=start + length))
            with store.open(path, size=size, cache_type="none") as file:
                file.seek(start)
                try:
                    return bytes(file.read(length))
                except ValueError:  # it began to send the whole file
                    return None

        return self._ask(part)

    def download(self, target: Path) -> None:
        self._ask(lambda store, path: store.get_file(path, str(target)))

    def _ask(self, request: Callable[[Any, str], Answer]) -> Answer:
        options = {}
        if self.is_http:
            aiohttp = need("aiohttp", extra="remote")
            options["timeout"] = aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)
        elif self.text.startswith("s3://"):
            need("s3fs", extra="remote")
        locate = need("fsspec", extra="remote").url_to_fs
        for pause in (*PAUSES, None):
            try:
                store, path = locate(self.text, **options)
                store.invalidate_cache()  # or it would answer from an earlier listing
                return request(store, path)
            except ImportError:
                raise
            except Exception as error:  # each store's client has errors of its own
                failure = self._explained(error)
            if pause is None or not isinstance(failure, ConnectionError):
                break
            time.sleep(pause)
        raise failure  # outside the handler, as the client's error quotes the whole URL

    def _explained(self, error: BaseException) -> Exception:
        """A `ConnectionError` if another attempt may succeed."""
        if self.is_http and isinstance(error, FileNotFoundError):
            error = error.__cause__ or error  # fsspec reports every failure as a missing file
        status = getattr(error, "status", None)
        said = f"HTTP {status}" if status else str(error) or type(error).__name__
        said = redacted(said.replace(self.text, str(self))).rstrip(".")
        if status in (404, 410) or isinstance(error, FileNotFoundError):
            return FileNotFoundError(f"{self} does not exist.")
        if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return PermissionError(
                f"Access to {self} was refused ({said}). Check the credentials, or sign the URL again."
            )
        if isinstance(error, ValueError | TypeError) or (
            status and status < 500 and status not in (408, 429)
        ):
            return ValueError(f"Cannot ask for {self} ({said}). Check the URL.")
        if getattr(error, "errno", None) == errno.ENOSPC:
            return OSError(f"The disk is too full to fetch {self}. Lower FEEDLINE_REMOTE_CACHE_BYTES.")
        return ConnectionError(
            f"Cannot reach {self} in {len(PAUSES) + 1} attempts ({said}). Check the address and the network."
        )
