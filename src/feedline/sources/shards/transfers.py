"""One request for the bytes of a remote file.

fsspec's own `get_file` cannot begin in the middle or be called off, and hides the ETag of what it got. That
tag saves asking for the file's status afterwards, which on Hugging Face's Hub counts against a small limit.
"""

import asyncio
import hashlib
import importlib
import re
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import IO, Any

from feedline.core.extras import need
from feedline.core.stopping import NEVER, outcome, pause

_PATIENCE = 60  # seconds of silence. aiohttp's default is five minutes in all, too few for a large shard
_PIECE, _BLOCK = 1 << 20, 32 << 20


def http_options(protocol: str) -> dict[str, Any]:
    """For fsspec's `HTTPFileSystem`, which by itself ignores `https_proxy` and respells signed URLs."""
    from urllib.request import getproxies

    configured = need("fsspec.config", extra="remote").conf.get(protocol, {}).get("client_kwargs", {})
    timeout = need("aiohttp", extra="remote").ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)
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
        web = need("fsspec", extra="remote").filesystem("https", **http_options("https"))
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
