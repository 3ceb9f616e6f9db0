"""Fetching one file from one URL, going on from what has already arrived."""

import hashlib
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urljoin

import urllib3
from urllib3.util import parse_url

from feedline.core.urls import redacted
from feedline.sources.classic.catalogue import Resource

PATIENCE = 10.0
"""Seconds to wait for a connection or a byte, and over which speed is judged."""
_MOST_REDIRECTS, _MOST_TRIES, _CHUNK = 10, 20, 1 << 16


class Failure(Exception):
    """This URL will not do. Another may."""


class Absent(Failure):
    """The server answers, but has no such file."""


class Slow(Failure):
    def __init__(self, rate: float) -> None:
        super().__init__(f"too slow, at {rate / 1000:.1f} kB/s")
        self.rate = rate


class _Broken(Failure):
    """The connection was lost."""


def is_intact(path: Path, resource: Resource) -> bool:
    if size_of(path) != resource.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == resource.sha256


def fetch(url: str, resource: Resource, part: Path, least_rate: float, report: Callable[[int], None]) -> None:
    """Complete `part` and verify it, telling `report` its size as it grows."""
    has_earlier_bytes = size_of(part) > 0
    for tries_left in reversed(range(_MOST_TRIES)):
        before = size_of(part)
        try:
            if before < resource.size:
                _append(url, resource, part, least_rate, report)
        except _Broken:
            if size_of(part) <= before or not tries_left:
                raise
            continue
        if is_intact(part, resource):
            return
        part.unlink()
        if not has_earlier_bytes:
            break
        has_earlier_bytes = False  # they may have been the wrong ones
    raise Failure(f"wrong checksum: the SHA-256 should be {resource.sha256}")


def _append(
    url: str, resource: Resource, part: Path, least_rate: float, report: Callable[[int], None]
) -> None:
    have = size_of(part)
    with _response(url, {"Range": f"bytes={have}-"} if have else {}) as response:
        if response.status not in (200, 206):
            failure = Absent if response.status in (403, 404) else Failure  # S3 says 403 for either
            raise failure(f"HTTP {response.status} {response.reason}")
        if response.status == 200:
            have = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            raise Failure("it sent another range than was asked for")
        elif response.headers["Content-Range"].rpartition("/")[2] not in ("*", str(resource.size)):
            raise Failure(f"wrong checksum: the file should have {resource.size:,} bytes")
        length = response.headers.get("Content-Length", "")
        if response.status == 200 and length.isdecimal() and int(length) != resource.size:
            raise Failure(f"wrong checksum: the file has {int(length):,} bytes, not {resource.size:,}")
        since, had = time.monotonic(), have
        with part.open("ab" if have else "wb") as file:
            while have < resource.size:
                # read1 gives what has arrived, so a trickle cannot hold one call up.
                if not (chunk := response.read1(min(_CHUNK, resource.size - have), decode_content=False)):
                    raise _Broken(f"it ended after {have:,} of {resource.size:,} bytes")
                have += file.write(chunk)
                file.flush()
                report(have)
                if (elapsed := time.monotonic() - since) >= PATIENCE and have < resource.size:
                    if (rate := (have - had) / elapsed) < least_rate:
                        raise Slow(rate)
                    since, had = time.monotonic(), have


@contextmanager
def _response(url: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
    """Redirects are followed here, since each host has its own proxy and password."""
    try:
        for _ in range(_MOST_REDIRECTS):
            with _pool_for(url) as pool:
                response = pool.request(
                    "GET",
                    parse_url(url)._replace(auth=None).url,
                    headers=headers | urllib3.make_headers(user_agent="feedline", basic_auth=_login(url)),
                    timeout=PATIENCE,
                    retries=False,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
                with response:
                    if not (location := response.get_redirect_location()):
                        yield response
                        return
            url = urljoin(url, location)
    except urllib3.exceptions.TimeoutError as error:
        refused = isinstance(error, urllib3.exceptions.NewConnectionError)
        cause = (
            f"cannot connect ({error.__cause__})" if refused else f"timed out after {PATIENCE:g} s of silence"
        )
        raise Failure(cause) from error
    except urllib3.exceptions.ProtocolError as error:
        raise _Broken(f"the connection was lost ({error.args[-1]!r})") from error
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise Failure(redacted(str(error))) from error
    raise Failure("too many redirects")


def _pool_for(url: str) -> urllib3.PoolManager:
    parts, proxies = parse_url(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme or "") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc or ""):
        return urllib3.PoolManager()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return urllib3.ProxyManager(
        redacted(proxy), proxy_headers=urllib3.make_headers(proxy_basic_auth=_login(proxy))
    )


def _login(url: str) -> str | None:
    login = parse_url(url).auth
    return login and unquote(login)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
