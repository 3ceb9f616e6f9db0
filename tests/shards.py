"""Shards for tests, and an HTTP server on loopback that can misbehave."""

import hashlib
import http.server
import io
import json
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from support import noise, reference

CLASSES = ["cat", "dog", "éland"]


def picture(seed, form="PNG", size=(9, 13)):
    out = io.BytesIO()
    Image.fromarray(noise(*size, 3, seed=seed)).save(out, form)
    return out.getvalue()


def write_tar(path, files, form=tarfile.PAX_FORMAT):
    """`files` are pairs of name and content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=form) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def tar_samples(rows):
    pairs = [((f"{row:04}.png", picture(row)), (f"{row:04}.cls", b"%d" % (row % 3))) for row in rows]
    return [file for pair in pairs for file in pair]


def write_table(path, columns, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = reference("pyarrow").table(columns, metadata=metadata)
    reference("pyarrow.parquet").write_table(table, path, **options)
    return path


def write_images(path, rows, classes=CLASSES, column="image", form="PNG", **options):
    """As Hugging Face's `datasets` does."""
    features = {column: {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    columns = {
        column: [{"bytes": picture(row, form), "path": f"{row}.png"} for row in rows],
        "label": [row % 3 for row in rows],
    }
    return write_table(
        path, columns, {"huggingface": json.dumps({"info": {"features": features}})}, **options
    )


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        server, path = self.server, Path(self.translate_path(self.path))
        if server.failures and (status := server.failures.pop(0)):
            return self.send_error(status)
        if server.plain or not path.is_file():
            server.downloads += [path.name] * (self.command == "GET")
            return super().send_head()
        content = whole = path.read_bytes()
        if part := self.headers["Range"]:
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            content = whole[first : last + 1]
        self.send_response(206 if part else 200)
        if server.versions:
            self.send_header("ETag", f'"{hashlib.sha1(whole).hexdigest()}"')
        if server.lengths:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET" and not part:
            server.downloads.append(path.name)
            if server.cuts:
                server.cuts -= 1
                content = content[: len(content) // 2]
        return io.BytesIO(content)


class Server(http.server.ThreadingHTTPServer):
    plain = False
    """As `python -m http.server`: no ranges, and no version but a time in seconds."""
    versions = lengths = True
    cuts = 0
    """How many of the next downloads break off."""
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *given: Handler(*given, directory=folder))
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.failures, self.downloads = [], []

    def handle_error(self, *_):
        """Clients hang up on an answer that they do not want."""


@contextmanager
def serving(folder):
    folder.mkdir(exist_ok=True)
    with Server(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
