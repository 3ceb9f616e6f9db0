"""Every test replaces the catalogue's sites with servers on loopback."""

import base64
import contextlib
import gzip
import hashlib
import io
import os
import pickle
import struct
import subprocess
import sys
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import noise, reference, shared

import feedline as fl
from feedline.sources.classic import downloads
from feedline.sources.classic.downloads import PUBLISHED, Resource

REAL = dict(PUBLISHED)
IMAGES, LABELS = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"
PIXELS = noise(50, 28, 28)


def packed(folder, **members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, value in members.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content := pickle.dumps({"data": noise(2, 3072), **value}))
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


FINE = {"fine_labels": [99, 0], "coarse_labels": [19, 0]}
FILES = {
    IMAGES: gzip.compress(struct.pack(">4I", 0x803, 50, 28, 28) + PIXELS.tobytes()),
    LABELS: gzip.compress(struct.pack(">2I", 0x801, 50) + bytes(50)),
    "cifar-10-python.tar.gz": packed(
        "cifar-10-batches-py", data_batch_1={"labels": [1, 2]}, test_batch={"labels": [3, 4]}
    ),
    "cifar-100-python.tar.gz": packed("cifar-100-python", train=FINE, test=FINE),
}
HALF = len(FILES[IMAGES]) // 2


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        mood, content = self.server.mood, FILES[self.path.rpartition("/")[2]]
        if mood in ("404", "503") or (mood == "flat" and self.path.count("/") > 1):
            return self.send_error(503 if mood == "503" else 404)
        if mood == "elsewhere":
            self.send_response(302)
            self.send_header("Location", self.server.target + self.path.rpartition("/")[2])
            return self.end_headers()
        if mood == "redirect" and "moved" not in self.path:
            self.send_response(302)
            self.send_header("Location", f"/moved{self.path}")
            return self.end_headers()
        content = {"corrupt": content[::-1], "page": b"<html>Sign in"}.get(mood, content)
        start = 0 if mood == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.send_header("Content-Encoding", "gzip")  # as servers say of any .gz
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.send(content[start:], mood)
        return None

    def send(self, body, mood):
        step = {"trickle": 1, "slow": 1000}.get(mood, len(body))
        body = body[:HALF] if mood in ("cut", "stall") else body
        for start in range(0, len(body), step):
            self.wfile.write(body[start : start + step])
            if step < len(body) and self.server.closing.wait(0.02):
                return
        if mood == "stall":
            self.server.closing.wait()


@pytest.fixture(autouse=True)
def serve(monkeypatch):
    """Start a server, which is the next of every dataset's sites unless `listed` is false."""
    servers, sites = [], []
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "FEEDLINE_MIRROR"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "none.invalid")  # so that the system's own settings are not read
    ours = {name: Resource(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in FILES.items()}
    for name, real in REAL.items():
        files = {split: [ours.get(each.name) for each in both] for split, both in real.files.items()}
        monkeypatch.setitem(PUBLISHED, name, real._replace(sites=sites, files=files))

    def serve(mood="good", listed=True):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.mood, server.requests, server.closing = mood, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        sites.extend([server.url] * listed)
        return server

    yield serve
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT", 0.5)


def assert_downloads(path):
    assert (fl.mnist(path, "test", download=True).arrays()["image"][..., 0] == PIXELS).all()


def ranges(server):
    return [headers["Range"] for path, headers in server.requests if path.endswith(IMAGES)]


def command(path, name="mnist"):
    code = "import pickle, sys; from feedline.sources.classic.downloads import PUBLISHED;"
    code += "from feedline.tools.cli import main;"
    code += f"PUBLISHED.update(pickle.loads({pickle.dumps(PUBLISHED)!r})); main()"
    arguments = [sys.executable, "-c", code, "download", name, str(path), "--split", "test"]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_pins_match_the_real_files(name):
    for resource in REAL[name].files["test"]:
        assert downloads.is_intact(shared(f"data/{REAL[name].folder}/{resource.name}"), resource)


def test_names_and_sites_include_torchvisions():
    datasets = reference("torchvision.datasets")
    for name, theirs in ("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100):
        assert REAL[name].sites[-1] + REAL[name].files["train"][0].name == theirs.url
    for name, theirs in ("mnist", datasets.MNIST), ("fashion_mnist", datasets.FashionMNIST):
        assert set(theirs.mirrors) <= set(REAL[name].sites)
        assert [each.name for both in REAL[name].files.values() for each in both] == [*dict(theirs.resources)]


def test_all_four_share_a_folder_and_are_fetched_once(tmp_path, serve):
    server = serve()
    with pytest.raises(FileNotFoundError, match="download=True"):
        fl.cifar10(tmp_path / "new")
    assert not server.requests
    for _ in range(2):
        lengths = [len(getattr(fl, name)(tmp_path / "new", "test", download=True)) for name in PUBLISHED]
        assert (lengths, len(server.requests)) == ([2, 2, 50, 50], 6)
    assert (tmp_path / "new/cifar-10-batches-py/data_batch_1").exists()
    assert not [*tmp_path.rglob("*.part"), *tmp_path.rglob("*.tmp")]


def test_no_file_is_replaced(tmp_path, serve):
    serve()
    archive = tmp_path / "cifar-10-python.tar.gz"
    archive.write_bytes(start := FILES[archive.name][:900])
    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(b"mine")
    with pytest.raises(FileExistsError, match="already holds 'cifar-10-python.tar.gz'.*Move or delete"):
        fl.cifar10(tmp_path, download=True)
    assert archive.read_bytes() == start
    archive.unlink()
    assert fl.cifar10(tmp_path, download=True)[1]["label"] == 2
    with pytest.raises(fl.DataError, match="test_batch"):
        fl.cifar10(tmp_path, "test", download=True)
    assert (tmp_path / "cifar-10-batches-py/test_batch").read_bytes() == b"mine"


@pytest.mark.parametrize("mood", ["404", "503", "corrupt", "page", "trickle", "stall"])
def test_the_next_mirror_is_tried(tmp_path, serve, impatient, mood):
    bad, good = serve(mood), serve("redirect")
    assert_downloads(tmp_path)
    assert bad.requests
    assert bool(ranges(good)[0]) == (mood in ("trickle", "stall"))


def test_resumes_after_a_cut(tmp_path, serve):
    server = serve("cut")
    assert_downloads(tmp_path)
    assert ranges(server)[:2] == [None, f"bytes={HALF}-"]


@pytest.mark.parametrize("mood", ["good", "no ranges"])
@pytest.mark.parametrize("left", [FILES[IMAGES][:99], bytes(99), bytes(99_999)], ids=["good", "bad", "long"])
def test_whatever_was_left_behind(tmp_path, serve, mood, left):
    serve(mood)
    (tmp_path / "mnist").mkdir()
    (tmp_path / f"mnist/.{IMAGES}.part").write_bytes(left)
    assert_downloads(tmp_path / "mnist")
    assert (tmp_path / "mnist" / IMAGES).read_bytes() == FILES[IMAGES]


def test_a_slow_line_still_gets_there(tmp_path, serve, impatient, monkeypatch):
    monkeypatch.setattr(downloads, "GOOD_RATE", 10**9)
    server = serve("slow")
    assert_downloads(tmp_path)
    assert len(ranges(server)) == 2


def test_a_site_that_would_take_long_is_left_unless_it_is_the_users(tmp_path, serve, impatient, monkeypatch):
    monkeypatch.setattr(downloads, "GOOD_RATE", 1)
    monkeypatch.setattr(downloads, "GOOD_SECONDS", 0.1)
    throttled, quick = serve("slow"), serve()
    assert_downloads(tmp_path / "a")
    (resumed,) = ranges(quick)
    assert resumed.startswith("bytes=")
    monkeypatch.setenv("FEEDLINE_MIRROR", throttled.url)
    assert_downloads(tmp_path / "b")
    assert ranges(quick) == [resumed]


def test_when_all_fail(tmp_path, serve, impatient, monkeypatch):
    servers = [serve(mood) for mood in ("503", "corrupt", "trickle", "good")]
    servers[-1].shutdown()
    servers[-1].server_close()
    monkeypatch.setenv("FEEDLINE_MIRROR", serve("404", listed=False).url.replace("//", "//me:secret@"))
    with pytest.raises(OSError, match="Could not download MNIST") as caught:
        assert_downloads(tmp_path)
    for server, cause in zip(
        servers, ["HTTP 503", "wrong checksum", "too slow", "cannot connect"], strict=True
    ):
        assert f"{server.url}{IMAGES}: {cause}" in str(caught.value)
    assert str(tmp_path / "mnist" / IMAGES) in str(caught.value)
    assert "secret" not in str(caught.value)
    for name in IMAGES, LABELS:
        (tmp_path / "mnist" / name).write_bytes(FILES[name])
    assert_downloads(tmp_path)


@pytest.mark.parametrize("mood", ["good", "flat"])
def test_a_users_mirror_comes_first(tmp_path, serve, monkeypatch, mood):
    official, own = serve(), serve(mood, listed=False)
    monkeypatch.setenv("FEEDLINE_MIRROR", own.url.replace("//", "//me:p%40ss@").rstrip("/"))
    assert_downloads(tmp_path)
    assert not official.requests
    assert own.requests[0][0] == f"/mnist/{IMAGES}"
    assert own.requests[0][1]["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_password_follows_a_redirect_only_on_its_own_server(tmp_path, serve, monkeypatch):
    own, other = serve("redirect", listed=False), serve(listed=False)
    monkeypatch.setenv("FEEDLINE_MIRROR", own.url.replace("//", "//me:secret@"))
    assert_downloads(tmp_path / "a")
    own.mood, own.target = "elsewhere", other.url
    assert_downloads(tmp_path / "b")
    assert [bool(headers["Authorization"]) for _, headers in own.requests] == [True] * 6
    assert [headers["Authorization"] for _, headers in other.requests] == [None] * 2


def test_a_proxys_password_does_not_follow_a_redirect_past_it(tmp_path, serve, monkeypatch):
    serve()
    proxy, direct = serve("elsewhere", listed=False), serve(listed=False)
    proxy.target = direct.url
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:secret@"))
    monkeypatch.setenv("no_proxy", f"127.0.0.1:{direct.server_port}")
    assert_downloads(tmp_path)
    assert [bool(headers["Proxy-Authorization"]) for _, headers in proxy.requests] == [True] * 2
    assert [headers["Proxy-Authorization"] for _, headers in direct.requests] == [None] * 2


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_proxy_settings(tmp_path, serve, monkeypatch, variable):
    site, proxy = serve(), serve(listed=False)
    monkeypatch.setenv(variable, proxy.url)
    assert_downloads(tmp_path / "a")
    assert ([path for path, _ in proxy.requests], site.requests) == (
        [site.url + IMAGES, site.url + LABELS],
        [],
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert_downloads(tmp_path / "b")
    assert len(site.requests) == len(proxy.requests) == 2


def test_eight_processes_download_once_after_one_was_killed(tmp_path, serve):
    server, part = serve("stall"), tmp_path / f"mnist/.{IMAGES}.part"
    with command(tmp_path) as first:
        while not (part.exists() and part.stat().st_size == HALF):
            assert first.poll() is None, first.stdout.read()
            time.sleep(0.02)
        first.kill()
    server.mood = "slow"
    for process in [command(tmp_path) for _ in range(8)]:
        assert "MNIST is in" in process.communicate()[0]
        assert process.returncode == 0
    assert ranges(server) == [None, f"bytes={HALF}-"]
    assert len(server.requests) == 3


def test_an_unknown_name(tmp_path):
    process = command(tmp_path, "imagenet")
    assert "must be one of cifar10, cifar100, mnist, fashion_mnist" in process.communicate()[0]
    assert process.returncode == 1
