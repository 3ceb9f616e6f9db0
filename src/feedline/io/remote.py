"""Listing and fetching remote files, with retries, and with secrets kept out of messages.

`Url` reads any store through fsspec, and `fetch` downloads over HTTP without the `remote` extra. Both resume
through `_Transfer`, and retry through `_retry`.

fsspec's own `get_file` cannot resume or be cancelled, and hides the ETag of what it got. That tag saves asking
for the file's status afterwards, which on Hugging Face's Hub counts against a small limit.
"""

import asyncio
import base64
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
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from feedline.core.errors import redact_urls
from feedline.core.imports import import_extra
from feedline.core.threads import NEVER_STOP, pause, wait_for_result

RETRY_DELAYS = (0.2, 0.5, 1.0, 3.0)
"""Seconds between attempts."""
_MAX_RETRY_AFTER = 600  # seconds, whatever a server asks for
_TIMEOUT = 60  # seconds of silence. aiohttp's default is five minutes in all, too few for a large shard
_SOCKET_BYTES, _STREAM_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 20, 32 << 20  # read at a time
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO

_RESERVED = "%:/?#[]@!$&'()*+,;="
_BARE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")
_CACHE_LAYERS = re.compile(r"^((simplecache|filecache|blockcache)::)+")
_SIGNATURE_PARAMETER = re.compile(
    r"(x-amz-|x-goog-|(signature|expires|awsaccesskeyid|key-pair-id|policy|sig|s[et])=)", re.I
)
# What the stores call the fields that change with a file's content.
_VERSION_FIELDS = {
    *("etag", "content-md5", "digest", "generation", "blob_id", "crc"),
    *("last-modified", "lastmodified", "last_modified", "mtime", "modify", "updated", "created"),
}
# Stores whose listings give a file the same version as asking about it does.
_VERSIONED_LISTINGS = "s3://", "s3a://", "gs://", "gcs://", "hf://"

Result = TypeVar("Result")

_quiet_until: dict[str, float] = {}
"""For each server that has asked us to wait, the time until which every thread does."""


class Status(NamedTuple):
    """What a store says about a file or folder."""

    is_folder: bool
    size: int | None
    version: str | None
    """None where the store gives no way to tell that a file has changed."""


@dataclass(frozen=True, repr=False)
class Url:
    """The address of a remote file or folder. Its `str` holds no password or signature."""

    text: str

    def __post_init__(self) -> None:
        # Shards have a cache of their own. One of fsspec's would hold each again, and may serve it stale.
        object.__setattr__(self, "text", _CACHE_LAYERS.sub("", self.text))

    def __repr__(self) -> str:
        return redact_urls(self.path)

    @property
    def is_http(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    @property
    def path(self) -> str:
        """The URL without its query."""
        return self.text.partition("?")[0] if self.is_http else self.text

    @property
    def file_name(self) -> str:
        name = str(self).partition("://")[2].partition("/")[2].rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_http else name

    @property
    def unsigned(self) -> str:
        """The URL without its signature. The rest of the query stays, as it may be what names the file."""
        query = self.text[len(self.path) + 1 :].split("&")
        return "&".join([self.path, *(part for part in query if not _SIGNATURE_PARAMETER.match(part))])

    def parent(self) -> "Url":
        return self.with_path(self.path.rstrip("/").rpartition("/")[0] + "/")

    def child(self, name: str) -> "Url":
        return self.with_path(f"{self.path.removesuffix('/')}/{quote(name) if self.is_http else name}")

    def with_path(self, path: str) -> "Url":
        """Return another URL with the same query."""
        return Url(path + self.text[len(self.path) :])

    def status(self) -> Status:
        """Ask the store about this file or folder."""
        info = self._request(lambda store, path: store.info(path))
        if modified := email.utils.parsedate_tz(info.get("Last-Modified", "")):
            # HTTP counts whole seconds, so until this one is over the file could change unnoticed.
            age = time.time() - email.utils.mktime_tz(modified)
            time.sleep(1.05 - age if 0 <= age < 1.05 else 0)
        is_index_page = info.get("mimetype") == "text/html" and (
            self.path.endswith("/") or "." not in self.file_name or info.get("url", "").endswith("/")
        )
        return Status(info["type"] == "directory" or is_index_page, info["size"], _format_version(info))

    def list_folder(self) -> dict[str, Status]:
        """List this folder, by name. fsspec's own walk would pass over failures."""

        def list_entries(store: Any, path: str) -> dict[str, Status]:
            statuses = {}
            for entry in store.ls(path, detail=True):
                name = entry["name"].strip("/").removeprefix(path.strip("/")).strip("/").removeprefix("./")
                if name and "/" not in name and not (self.is_http and re.search("[?#]", name)):
                    version = _format_version(entry) if self.text.startswith(_VERSIONED_LISTINGS) else None
                    status = Status(entry["type"] == "directory", entry.get("size"), version)
                    statuses[unquote(name) if self.is_http else name] = status
            return statuses

        return self._request(list_entries)

    def read_bytes(self, max_bytes: int) -> bytes:
        """Read a small file in one request. Raises `ValueError` if it is over `max_bytes`."""
        out = _BoundedBuffer(max_bytes)
        transfer = _Transfer(out, None)
        self._request(transfer.run, transfer)
        return out.getvalue()

    def write(self, content: bytes) -> None:
        self._request(lambda store, path: store.pipe_file(path, content))

    def read(self, start: int, length: int, status: Status) -> tuple[bytes, bool]:
        """Return part of the file, and whether it is verified to be of the version in `status`.

        The part is empty if the server cannot send ranges.
        """
        out = io.BytesIO()
        transfer = _Transfer(out, status.version, start, start + length)
        self._request(transfer.run, transfer)
        return out.getvalue(), transfer.is_verified

    def download(self, target: Path, status: Status, stop: threading.Event = NEVER_STOP) -> bool:
        """Save the file, and return whether all of it is verified to be of the version in `status`."""

        def fetch_rest(store: Any, path: str) -> None:
            if not status.size or out.tell() < status.size:
                transfer.run(store, path)
            if transfer.is_verified and out.tell() < (status.size or 0):
                raise ConnectionError(f"it sent {out.tell():,} of {status.size:,} bytes")

        with target.open("wb") as out:
            transfer = _Transfer(out, status.version, stop=stop)
            self._request(fetch_rest, transfer)
        return transfer.is_verified

    def _request(self, request: Callable[[Any, str], Result], transfer: "_Transfer | None" = None) -> Result:
        """Call `request` with fsspec's file system and the path in it, with retries."""
        protocol = self.text.partition("://")[0]
        options = _make_http_options(protocol.lower()) if self.is_http else {}
        if protocol == "s3":
            import_extra("s3fs", extra="remote")
        url_to_fs = import_extra("fsspec", extra="remote").url_to_fs

        def attempt() -> Result:
            store, path = url_to_fs(_escape(self.text) if self.is_http else self.text, **options)
            if not transfer:
                store.invalidate_cache()  # or it would answer from an earlier listing
            return request(store, path)

        return _retry(self.text, attempt, lambda error: _translate_store_error(error, self), transfer)


class DownloadError(Exception):
    """A URL did not give the file to `fetch`. The message is only the cause, with no secret in it."""


class NotOnServer(DownloadError):
    """The server answers, but has no such file."""


def fetch(url: str, out: IO[bytes], size: int, timeout: float, on_progress: Callable[[int], None]) -> None:
    """Append the rest of an HTTP file to `out`, telling `on_progress` how long that is as it grows.

    The caller has other mirrors to try, so only a lost connection is retried, and in the end raises
    `ConnectionError`. Other failures raise `DownloadError`. The caller must check the content.
    """
    transfer = _Transfer(out, None)

    def attempt() -> None:
        with _open_http(url, transfer.range_header, timeout) as response:
            if response.status == 206:
                length = response.headers.get("Content-Range", "").rpartition("/")[2]
            else:
                length = response.headers.get("Content-Length", "")
            if length.isdecimal() and int(length) != size:
                raise DownloadError(f"wrong checksum: the file has {int(length):,} bytes, not {size:,}")
            transfer.accept(response.status, response.headers)
            while out.tell() < size:
                # read1 gives what has arrived, so a trickle cannot hold one call up.
                if not (piece := response.read1(min(_SOCKET_BYTES, size - out.tell()))):
                    raise ConnectionError(f"it ended after {out.tell():,} of {size:,} bytes")
                out.write(piece)
                out.flush()
                on_progress(out.tell())

    if out.tell() < size:
        _retry(url, attempt, lambda error: _translate_urllib_error(error, timeout), transfer)


@dataclass
class _Transfer:
    """A copy of a remote file's bytes from `start` to `end` into `out`, which each attempt resumes."""

    out: IO[bytes]
    version: str | None
    """Identifies the file's content, as in a `Status`."""
    start: int = 0
    end: int | None = None
    stop: threading.Event = NEVER_STOP
    is_verified: bool = True
    """Whether every response has named that version."""

    @property
    def position(self) -> int:
        return self.start + self.out.tell()

    @property
    def range_header(self) -> dict[str, str]:
        last = "" if self.end is None else self.end - 1
        return {"Range": f"bytes={self.position}-{last}"} if self.position or self.end else {}

    def accept(self, status: int, headers: Mapping[str, str]) -> None:
        """Prepare `out` for an HTTP response, which may hold the whole file though a range was asked for."""
        if status != 206:
            self._restart()
        elif not headers.get("Content-Range", "").startswith(f"bytes {self.position}-"):
            raise ValueError("it sent another range than was asked for")

    def run(self, store: Any, path: str) -> None:
        """Make one attempt, from one of fsspec's file systems."""
        if self.version is None:  # nothing would show that two pieces are of one file
            self._restart()
        protocols = [store.protocol] if isinstance(store.protocol, str) else store.protocol
        if "http" in protocols:
            self._copy(store, self._read_from_http(store, path, {}))
        elif "s3" in protocols:
            self._copy(store, self._read_from_s3(store, path))
        elif "hf" in protocols and hasattr(resolved := store.resolve_path(path), "repo_id"):
            self._copy_from_hub(store, resolved)
        else:
            self._copy_from_store(store, path)

    def _restart(self) -> None:
        self.out.seek(0)
        self.out.truncate()

    def _copy(self, store: Any, pieces: AsyncGenerator[bytes, None]) -> None:
        """Write pieces on this thread. One event loop receives for every transfer, so writes there would take turns."""

        async def receive() -> bytes:
            return await anext(pieces, b"")

        async def close() -> None:
            with contextlib.suppress(RuntimeError):  # it is still running, and has been cancelled
                await pieces.aclose()

        try:
            while piece := wait_for_result(
                asyncio.run_coroutine_threadsafe(receive(), store.loop), self.stop
            ):
                self.out.write(piece)
                pause(0, self.stop)
        except BaseException:
            asyncio.run_coroutine_threadsafe(close(), store.loop)
            raise

    def _verify(self, *etags: str | None) -> None:
        expected = {field.partition("=")[2].strip('"') for field in (self.version or "").split(",")}
        self.is_verified &= any(etag.strip('"') in expected for etag in etags if etag)

    async def _read_from_http(
        self, store: Any, url: str, headers: dict[str, str]
    ) -> AsyncGenerator[bytes, None]:
        options = {"read_bufsize": _STREAM_BYTES} | store.kwargs
        options["headers"] = (
            options.get("headers", {}) | headers | {"Accept-Encoding": "identity"} | self.range_header
        )
        session = await store.set_session()
        async with session.get(store.encode_url(url), **options) as response:
            response.raise_for_status()
            self.accept(response.status, response.headers)
            if response.status != 206 and self.end is not None:
                return  # the server can only send the whole
            self._verify(response.headers.get("ETag"), *map(_compute_blob_id, (*response.history, response)))
            async for piece in response.content.iter_any():
                yield piece

    async def _read_from_s3(self, store: Any, path: str) -> AsyncGenerator[bytes, None]:
        bucket, key, version = store.split_path(path)
        options = store.req_kw | self.range_header | ({"VersionId": version} if version else {})
        # fsspec names each coroutine with an underscore. The blocking `call_s3` could not be cancelled.
        response = await store._call_s3("get_object", Bucket=bucket, Key=key, **options)
        try:
            self._verify(response.get("ETag"))
            while piece := await response["Body"].read(_STREAM_BYTES):
                yield piece
        finally:
            response["Body"].close()

    def _copy_from_hub(self, store: Any, resolved: Any) -> None:
        hub = importlib.import_module("huggingface_hub")
        options = {"repo_type": resolved.repo_type, "revision": resolved.revision, "endpoint": store.endpoint}
        url = hub.hf_hub_url(resolved.repo_id, resolved.path_in_repo, **options)
        https = import_extra("fsspec", extra="remote").filesystem("https", **_make_http_options("https"))
        self._copy(https, self._read_from_http(https, url, hub.utils.build_hf_headers(token=store.token)))

    def _copy_from_store(self, store: Any, path: str) -> None:
        self.is_verified = False
        if self.end is not None:
            self.out.write(store.cat_file(path, start=self.position, end=self.end))
            return
        with store.open(path) as file:
            file.seek(self.out.tell())
            while block := file.read(_BLOCK_BYTES):
                self.out.write(block)
                pause(0, self.stop)


class _BoundedBuffer(io.BytesIO):
    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = max_bytes

    def write(self, piece: Any) -> int:
        if self.tell() + len(piece) > self._max_bytes:
            raise ValueError(f"it has more than {self._max_bytes:,} bytes")
        return super().write(piece)


def _retry(
    url: str,
    attempt: Callable[[], Result],
    translate: Callable[[Exception], Exception],
    transfer: _Transfer | None,
) -> Result:
    """Call `attempt`, and again after each error that `translate` turns into a `ConnectionError`.

    The count of attempts starts afresh whenever one takes the `transfer` further than any before.
    """
    server = "/".join(url.split("/")[:3])
    stop = transfer.stop if transfer else NEVER_STOP
    delays, furthest = iter(RETRY_DELAYS), 0
    while True:
        pause(_quiet_until.get(server, 0) - time.monotonic(), stop)
        try:
            return attempt()
        except ImportError:
            raise
        except Exception as error:  # each client has errors of its own
            failure, retry_after = translate(error), _parse_retry_after(error)
        if transfer and transfer.out.tell() > furthest:
            delays, furthest = iter(RETRY_DELAYS), transfer.out.tell()
        delay = next(delays, None)
        if delay is None or not isinstance(failure, ConnectionError):
            raise failure  # outside the handler, as the client's error quotes the whole URL
        if retry_after > 0:
            _quiet_until[server] = time.monotonic() + retry_after
        pause(delay, stop)


def _translate_store_error(error: BaseException, url: Url) -> Exception:
    """Return the error to show for one of fsspec's clients: a `ConnectionError` if a retry may succeed."""
    if url.is_http and isinstance(error, FileNotFoundError):  # as which fsspec reports every failure of HTTP
        error = error.__cause__ or error
    status, _ = _find_response(error)
    cause = f"HTTP {status}" if status else str(error) or type(error).__name__
    cause = redact_urls(cause.replace(url.text, str(url))).rstrip(".")
    is_transient = status is not None and (status >= 500 or status in (408, 429))
    is_refused = isinstance(error, PermissionError) or "Credential" in type(error).__name__
    if status in (401, 403) or is_refused or cause.startswith("Forbidden"):  # gcsfs gives only the word
        return PermissionError(
            f"Access to {url} was refused ({cause}). Check the credentials, or sign the URL again."
        )
    if status == 407:
        return PermissionError(f"The proxy refused access to {url} ({cause}). Check its credentials.")
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not is_transient):
        return FileNotFoundError(f"{url} does not exist.")
    if not is_transient and (status or isinstance(error, ValueError | TypeError)):
        return ValueError(f"Cannot ask for {url} ({cause}). Check the URL.")
    if type(error) is OSError and error.errno in _DISK_ERRORS:
        return OSError(
            f"The cache on disk cannot take {url} ({os.strerror(error.errno)}). Lower FEEDLINE_REMOTE_CACHE_BYTES, "
            "or set FEEDLINE_CACHE to another folder."
        )
    remedy = "Check the address and the network"
    if status == 429:
        remedy = "The server limits requests: sign in to it, or try later"
    return ConnectionError(f"Cannot reach {url} in {len(RETRY_DELAYS) + 1} attempts ({cause}). {remedy}.")


def _translate_urllib_error(error: Exception, timeout: float) -> Exception:
    """Return the error for `fetch` to raise. One that is not the network's, such as a full disk, stays as it is."""
    from http.client import HTTPException, InvalidURL
    from ssl import SSLError
    from urllib.error import HTTPError, URLError

    if isinstance(error, HTTPError):
        error.close()
        kind = NotOnServer if error.code in (403, 404) else DownloadError  # S3 says 403 for either
        return kind(redact_urls(" ".join(f"HTTP {error.code} {error.reason}".split())))
    if isinstance(error, InvalidURL):  # whose message may quote part of a password
        return DownloadError("it, or its proxy, is not a valid URL")
    if isinstance(error.reason if isinstance(error, URLError) else error, TimeoutError):
        return DownloadError(f"timed out after {timeout:g} s of silence")
    if isinstance(error, URLError):
        return DownloadError(redact_urls(f"cannot connect ({error.reason})"))
    if isinstance(error, ConnectionError | HTTPException | SSLError):
        return ConnectionError(redact_urls(f"the connection was lost ({error})"))
    return DownloadError(redact_urls(str(error))) if isinstance(error, ValueError) else error


def _parse_retry_after(error: BaseException) -> float:
    """Return the seconds that a server asks us to wait, in `Retry-After` or in Hugging Face's `RateLimit`."""
    status, headers = _find_response(error)
    headers = {name.lower(): value for name, value in headers.items()}
    retry_after = headers.get("retry-after", "").strip()
    seconds = 0.0
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        seconds = float(retry_after)
    elif date := email.utils.parsedate_tz(retry_after):
        with contextlib.suppress(ValueError, OverflowError):
            seconds = email.utils.mktime_tz(date) - time.time()
    elif status == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))):
        seconds = float(reset[1])
    return min(seconds, _MAX_RETRY_AFTER)


def _find_response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """Return the HTTP status and headers behind an error."""
    for source in filter(None, (error, error.__cause__)):
        response: Any = getattr(source, "response", None)
        if isinstance(response, dict):  # botocore
            metadata = response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        elif response is not None:  # requests and httpx
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        else:  # aiohttp and gcsfs. The cause of a response that broke off has a `code` too
            status = source.status if hasattr(source, "status") else getattr(error, "code", None)
            headers = getattr(source, "headers", None)
        if isinstance(status, int) and 400 <= status < 600:
            return status, headers or {}
    return None, {}


def _open_http(url: str, headers: dict[str, str], timeout: float) -> Any:
    """Send a GET with urllib, which follows redirects and chooses each host's proxy."""
    import urllib.request

    class RedirectHandler(urllib.request.HTTPRedirectHandler):
        """Keeps passwords from following a redirect to another host, as by default they would."""

        def redirect_request(self, req: Any, *args: Any, **kwargs: Any) -> Any:
            redirected: Any = super().redirect_request(req, *args, **kwargs)
            redirected.remove_header("Proxy-authorization")  # added again if that host has a proxy
            if urlsplit(redirected.full_url)[:2] != urlsplit(req.full_url)[:2]:
                redirected.remove_header("Authorization")
            return redirected

    parts = urlsplit(_escape(url))
    login, _, host = parts.netloc.rpartition("@")
    headers = headers | {"User-Agent": "feedline"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
    proxies = urllib.request.getproxies()
    if "all" in proxies:  # which urllib ignores
        proxies = dict.fromkeys(("http", "https"), proxies["all"]) | proxies
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), RedirectHandler)
    return opener.open(
        urllib.request.Request(parts._replace(netloc=host).geturl(), None, headers), None, timeout
    )


def _make_http_options(protocol: str) -> dict[str, Any]:
    """Return options for fsspec's `HTTPFileSystem`, which by itself ignores proxies and respells signed URLs."""
    from urllib.request import getproxies

    configured = import_extra("fsspec.config", extra="remote").conf.get(protocol, {}).get("client_kwargs", {})
    timeout = import_extra("aiohttp", extra="remote").ClientTimeout(sock_connect=_TIMEOUT, sock_read=_TIMEOUT)
    client = {"trust_env": bool(getproxies()), "requote_redirect_url": False}
    return {"timeout": timeout, "encoded": True, "client_kwargs": client | configured}


def _escape(url: str) -> str:
    """Escape spaces and the like. Escapes that are there stay, since a signature covers the spelling."""
    scheme, _, rest = url.partition("://")
    host, slash, rest = rest.partition("/")
    return f"{scheme}://{host}{slash}{quote(_BARE_PERCENT.sub('%25', rest), safe=_RESERVED)}"


def _format_version(info: dict[str, Any]) -> str | None:
    fields = sorted(
        f"{key}={value}" for key, value in info.items() if value and key.lower() in _VERSION_FIELDS
    )
    return ",".join(fields) or None


def _compute_blob_id(response: Any) -> str | None:
    """Return the id that the Hub lists a file by. For a large one that is git's hash of its LFS pointer."""
    etag: str = response.headers.get("X-Linked-Etag", "").strip('"')
    if not re.fullmatch("[0-9a-f]{64}", etag):
        return etag
    size = response.headers.get("X-Linked-Size")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode(), usedforsecurity=False).hexdigest()
