"""Remote stores on loopback, which count what they are asked and can misbehave.

with serving(folder) as store:  # HTTP
    fl.open(f"{store.url}/a.tar")
with serving_s3() as store:  # a real S3 server, with the environment pointing at it
    fl.open(store.upload(folder, "set"))
"""

import hashlib
import http.client
import http.server
import io
import os
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from support import reference


class Store(http.server.ThreadingHTTPServer):
    latency = 0.0
    """Seconds added to each request."""
    cuts = 0
    """How many of the next downloads break off half way."""
    retry_after = None
    """The header that goes with each failure."""
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.failures = []
        """Statuses for the next requests, such as 429. None lets one through."""
        self.stalled = {}
        """For a file's name, an event that its downloads wait for half way."""
        self.reset()

    def reset(self):
        self.requests, self.downloads, self.sent = [], [], 0
        """Each request's method and path, the name of each file asked for whole, and the bytes of all bodies."""

    def handle_error(self, *_):
        """Clients hang up on an answer that they do not want."""


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        store = self.server
        with store.lock:
            store.requests.append((self.command, self.path))
            status = store.failures.pop(0) if store.failures else None
        time.sleep(store.latency)
        self.file_name, self.is_download = unquote(urlsplit(self.path).path).rpartition("/")[2], False
        if status:
            return self.answer(status, {"Content-Length": 0, "Retry-After": store.retry_after}, b"")
        return self.served()

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        return io.BytesIO(content)

    def note_download(self):
        """A range with no end resumes one."""
        part = self.headers["Range"]
        self.is_download = self.command == "GET" and (not part or part.endswith("-"))
        self.server.downloads += [self.file_name] * (self.is_download and part in (None, "bytes=0-"))

    def copyfile(self, source, out):
        store, content = self.server, memoryview(source.read())
        with store.lock:
            is_cut = self.is_download and store.cuts > 0
            store.cuts -= is_cut
            store.sent += len(content) // 2 if is_cut else len(content)
        out.write(content[: len(content) // 2])
        if self.is_download and (event := store.stalled.get(self.file_name)):
            event.wait()
        if not is_cut:
            out.write(content[len(content) // 2 :])


class _FolderHandler(_Handler):
    def served(self):
        store, path = self.server, Path(self.translate_path(urlsplit(self.path).path))  # as a proxy, too
        if store.plain or not path.is_file():
            store.downloads += [path.name] * (self.command == "GET" and path.exists())
            return http.server.SimpleHTTPRequestHandler.send_head(self)
        self.note_download()
        content = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"' if store.versions else None}
        if part := store.ranges and self.headers["Range"]:
            first, last = part.removeprefix("bytes=").split("-")
            size = len(content)
            start, stop = (int(first), int(last or size) + 1) if first else (max(size - int(last), 0), size)
            headers["Content-Range"] = f"bytes {start}-{min(stop, size) - 1}/{size}"
            content = content[start:stop]
        headers["Content-Length"] = len(content) if store.lengths else None
        return self.answer(206 if part else 200, headers, content)


class FolderStore(Store):
    plain = False
    """As `python -m http.server`: no ranges, and no version but a time in seconds."""
    versions = lengths = ranges = True

    def __init__(self, folder):
        super().__init__(lambda *given: _FolderHandler(*given, directory=folder))
        self.folder = folder


class _S3Handler(_Handler):
    def served(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            reply = connection.getresponse()
            if reply.status < 300 and reply.headers["ETag"]:
                self.note_download()
            return self.answer(reply.status, dict(reply.headers) | {"Connection": "close"}, reply.read())


class S3Store(Store):
    """A proxy for reading. `client` goes past it, so what that writes is not counted."""

    def __init__(self, port):
        super().__init__(_S3Handler)
        self.behind = port
        self.client = reference("boto3").client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket="data")

    def upload(self, folder, prefix):
        """Gives the folder's URL."""
        for path in filter(Path.is_file, folder.rglob("*")):
            key = f"{prefix}/{path.relative_to(folder).as_posix()}"
            self.client.put_object(Bucket="data", Key=key, Body=path.read_bytes())
        return f"s3://data/{prefix}"


def eventually(condition):
    """Wait for what another thread or process is bringing about."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def _running(store):
    with store:
        thread = threading.Thread(target=store.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield store
        finally:
            for event in store.stalled.values():
                event.set()
            store.shutdown()
            thread.join()


def serving(folder):
    folder.mkdir(exist_ok=True)
    return _running(FolderStore(folder))


@contextmanager
def serving_s3():
    """It takes seconds to start, so share one in a module and call `reset`."""
    s3fs = reference("s3fs")
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
        settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in (settings | {"DEFAULT_REGION": "us-east-1"}).items():
            patch.setenv(f"AWS_{name}", value)
        server = reference("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            with _running(S3Store(server.get_host_and_port()[1])) as store, closing(store.client):
                patch.setenv("AWS_ENDPOINT_URL", store.url)
                s3fs.S3FileSystem.clear_instance_cache()  # one would keep an earlier server's address
                yield store
        finally:
            server.stop()
