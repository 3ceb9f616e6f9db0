"""Listing and fetching remote files, with retries, and with secrets kept out of messages.

fsspec's own `get_file` cannot begin in the middle or be called off, and hides the ETag of what it got. That
tag saves asking for the file's status afterwards, which on Hugging Face's Hub counts against a small limit.
"""

import asyncio
import contextlib
import email.utils
import errno
import hashlib
import importlib
import io
import os
import re
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from feedline.core.errors import redacted
from feedline.core.imports import import_extra
from feedline.core.threads import NEVER, outcome, pause

_FAULTS_OF_THE_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO
LONGEST_WAIT = 600
"""Seconds, whatever a server asks for."""

_PATIENCE = 60  # seconds of silence. aiohttp's default is five minutes in all, too few for a large shard
_PIECE, _BLOCK = 1 << 20, 32 << 20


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


def explained(error: BaseException, text: str, name: str, attempts: int) -> Exception:
    """A `ConnectionError` if another attempt may succeed. `text` is the URL, and `name` that without secrets."""
    status, _ = _reply(error)
    said = f"HTTP {status}" if status else str(error) or type(error).__name__
    said = redacted(said.replace(text, name)).rstrip(".")
    is_refused = isinstance(error, PermissionError) or "Credential" in type(error).__name__
    if status in (401, 403) or is_refused or said.startswith("Forbidden"):  # gcsfs gives only the word
        return PermissionError(
            f"Access to {name} was refused ({said}). Check the credentials, or sign the URL again."
        )
    if status == 407:
        return PermissionError(f"The proxy refused access to {name} ({said}). Check its credentials.")
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not _may_pass(status)):
        return FileNotFoundError(f"{name} does not exist.")
    if not _may_pass(status) and (status or isinstance(error, ValueError | TypeError)):
        return ValueError(f"Cannot ask for {name} ({said}). Check the URL.")
    if (number := getattr(error, "errno", None)) in _FAULTS_OF_THE_DISK and type(error) is OSError:
        return OSError(
            f"The cache on disk cannot take {name} ({os.strerror(number)}). Lower FEEDLINE_REMOTE_CACHE_BYTES, "
            "or set FEEDLINE_CACHE to another folder."
        )
    remedy = "Check the address and the network"
    if status == 429:
        remedy = "The server limits requests: sign in to it, or try later"
    return ConnectionError(f"Cannot reach {name} in {attempts} attempts ({said}). {remedy}.")


def wait_asked(error: BaseException) -> float:
    """Seconds, from `Retry-After`, or from the `RateLimit` that Hugging Face sends."""
    status, given = _reply(error)
    headers = {name.lower(): value for name, value in given.items()}
    after, seconds = headers.get("retry-after", "").strip(), 0.0
    if re.fullmatch(r"\d+(\.\d+)?", after):
        seconds = float(after)
    elif date := email.utils.parsedate_tz(after):
        with contextlib.suppress(ValueError, OverflowError):
            seconds = email.utils.mktime_tz(date) - time.time()
    elif status == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))):
        seconds = float(reset[1])
    return min(seconds, LONGEST_WAIT)


def _may_pass(status: int | None) -> bool:
    return status is not None and (status >= 500 or status in (408, 429))


def _reply(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error."""
    for each in filter(None, (error, error.__cause__)):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            facts = response.get("ResponseMetadata", {})
            status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders")
        elif response is not None:  # requests and httpx
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        else:  # aiohttp and gcsfs. The cause of a reply that broke off has a `code` too
            status = each.status if hasattr(each, "status") else getattr(error, "code", None)
            headers = getattr(each, "headers", None)
        if isinstance(status, int) and 400 <= status < 600:
            return status, headers or {}
    return None, {}


def http_options(protocol: str) -> dict[str, Any]:
    """For fsspec's `HTTPFileSystem`, which by itself ignores `https_proxy` and respells signed URLs."""
    from urllib.request import getproxies

    configured = import_extra("fsspec.config", extra="remote").conf.get(protocol, {}).get("client_kwargs", {})
    timeout = import_extra("aiohttp", extra="remote").ClientTimeout(
        sock_connect=_PATIENCE, sock_read=_PATIENCE
    )
    client = {"trust_env": bool(getproxies()), "requote_redirect_url": False}
    return {"timeout": timeout, "encoded": True, "client_kwargs": client | configured}


@dataclass
class Transfer:
    """Bytes from `start` on, into a file. Each `run` goes on from where the last broke off."""

    out: IO[bytes]
    version: str | None
    """As in a `Status`."""
    start: int = 0
    end: int | None = None
    stop: threading.Event = NEVER
    is_proven: bool = True
    """Whether every reply has named that version."""

    def run(self, store: Any, path: str) -> None:
        """A part is left empty if the server can only send the whole."""
        if self.version is None:  # nothing would show that two pieces are of one file
            self._start_again()
        protocols = [store.protocol] if isinstance(store.protocol, str) else store.protocol
        if "http" in protocols:
            self._wait(store, self._from_http(store, path, {}))
        elif "s3" in protocols:
            self._wait(store, self._from_s3(store, path))
        elif "hf" in protocols and hasattr(found := store.resolve_path(path), "repo_id"):
            self._from_hub(store, found)
        else:
            self._from_any(store, path)

    @property
    def _range(self) -> dict[str, str]:
        first, last = self.start + self.out.tell(), "" if self.end is None else self.end - 1
        return {"Range": f"bytes={first}-{last}"} if first or self.end else {}

    def _start_again(self) -> None:
        self.out.seek(0)
        self.out.truncate()

    def _wait(self, store: Any, request: Coroutine[Any, Any, None]) -> None:
        outcome(asyncio.run_coroutine_threadsafe(request, store.loop), self.stop)

    def _compare(self, *tags: str | None) -> None:
        named = {fact.partition("=")[2].strip('"') for fact in (self.version or "").split(",")}
        self.is_proven &= any(tag.strip('"') in named for tag in tags if tag)

    async def _from_http(self, store: Any, url: str, headers: dict[str, str]) -> None:
        options = {"read_bufsize": _PIECE} | store.kwargs
        options["headers"] = (
            options.get("headers", {}) | headers | {"Accept-Encoding": "identity"} | self._range
        )
        session = await store.set_session()
        async with session.get(store.encode_url(url), **options) as reply:
            reply.raise_for_status()
            if reply.status != 206:
                self._start_again()
                if self.end is not None:
                    return
            self._compare(reply.headers.get("ETag"), *map(_git_blob, (*reply.history, reply)))
            async for piece in reply.content.iter_any():
                self.out.write(piece)

    async def _from_s3(self, store: Any, path: str) -> None:
        bucket, key, version = store.split_path(path)
        options = store.req_kw | self._range | ({"VersionId": version} if version else {})
        reply = await store._call_s3("get_object", Bucket=bucket, Key=key, **options)
        try:
            self._compare(reply.get("ETag"))
            while piece := await reply["Body"].read(_PIECE):
                self.out.write(piece)
        finally:
            reply["Body"].close()

    def _from_hub(self, store: Any, found: Any) -> None:
        hub = importlib.import_module("huggingface_hub")
        where = {"repo_type": found.repo_type, "revision": found.revision, "endpoint": store.endpoint}
        url = hub.hf_hub_url(found.repo_id, found.path_in_repo, **where)
        web = import_extra("fsspec", extra="remote").filesystem("https", **http_options("https"))
        self._wait(web, self._from_http(web, url, hub.utils.build_hf_headers(token=store.token)))

    def _from_any(self, store: Any, path: str) -> None:
        self.is_proven = False
        if self.end is not None:
            self.out.write(store.cat_file(path, start=self.start + self.out.tell(), end=self.end))
            return
        with store.open(path) as file:
            file.seek(self.out.tell())
            while block := file.read(_BLOCK):
                self.out.write(block)
                pause(0, self.stop)


def _git_blob(reply: Any) -> str | None:
    """What the Hub lists a file by. For a large one that is git's name for its LFS pointer."""
    tag: str = reply.headers.get("X-Linked-Etag", "").strip('"')
    if not re.fullmatch("[0-9a-f]{64}", tag):
        return tag
    size = reply.headers.get("X-Linked-Size")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{tag}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode(), usedforsecurity=False).hexdigest()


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
            import_extra("s3fs", extra="remote")
        locate = import_extra("fsspec", extra="remote").url_to_fs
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
