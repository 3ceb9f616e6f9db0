"""Secrets stay out of all that is written or said, and users' files stay as they are."""

import contextlib
import http.server
import stat
import sys
import threading
import traceback
from pathlib import Path

import pytest
from support import reference, run_python
from support.commanding import Commands, write_images
from support.shards import picture, tar_samples, write_table, write_tar
from support.stores import serving

import feedline as fl

SECRET = "MADEUP"
NAMES = [f"{split}/{kind}/{n}.png" for split in ("train", "val") for kind in ("cat", "dog") for n in (0, 1)]
PHOTOS = {name: seed for seed, name in enumerate(NAMES)}


@pytest.fixture
def url(tmp_path, monkeypatch):
    reference("fsspec")
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    write_tar(tmp_path / "site/train.tar", tar_samples(range(3)))
    with serving(tmp_path / "site") as store:
        yield f"{store.url}/train.tar?X-Amz-Signature={SECRET}".replace("://", f"://reader:{SECRET}@")


@pytest.mark.parametrize(
    "call",
    [
        lambda url: fl.open(url).to_json(),
        lambda url: fl.webdataset([url]).concat(fl.webdataset(url)).to_json(),
        lambda url: fl.open(url, "test"),
        lambda url: fl.open(url.replace("train.tar", "absent.tar")),
        lambda url: fl.open(url).cache(url),
        lambda url: fl.Loader(fl.open(url), 1, seek_index=url),
        lambda url: fl.write_mindrecord(fl.open(url), url),
        lambda url: fl.image_files([url])[0],
        lambda url: fl.from_table(url, image=0),
        lambda url: fl.from_table({"file": [url]}, image="file"),
        lambda url: fl.coco(url, url),
        lambda url: fl.mask_folder(url, url),
        fl.image_folder,
        fl.cifar10,
        fl.yolo,
        fl.voc,
        fl.parquet,
        fl.mindrecord,
    ],
)
def test_no_error_holds_a_secret(url, call):
    with pytest.raises((ValueError, OSError)) as caught:
        call(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_url_with_no_secret_is_saved(url):
    plain = url.replace(f"reader:{SECRET}@", "").partition("?")[0] + "?download=true"
    assert fl.from_json(fl.open(plain).to_json()) == fl.open(plain)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_fetched_shards_are_private(url, tmp_path):
    fl.open(url)[0]
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(url, tmp_path):
    write_tar(tmp_path / "site/train.tar", [("0.bin", bytes(4 << 20))])
    script = """
        import resource, signal, sys, feedline as fl
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        fl.webdataset(sys.argv[1])[0]
    """
    assert "OSError: The cache on disk cannot take" in run_python(script, url, check=False).stderr


@pytest.mark.parametrize(
    "asked", ["/a%20b.parquet?name=%27x%2A%3A", "/a b.parquet?name=%27x%2A%3A", "/moved.parquet"]
)
def test_a_signed_url_is_sent_as_it_is_spelt(asked, tmp_path):
    reference("fsspec")
    signed, content = (
        "/a%20b.parquet?name=%27x%2A%3A",
        write_table(tmp_path / "a", {"id": [1, 2]}).read_bytes(),
    )

    class Signing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status := {signed: 200, "/moved.parquet": 302}.get(self.path, 403))
            for name, value in ("Location", signed), ("Content-Length", len(content) * (status == 200)):
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content * (status == 200 and self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Signing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert fl.parquet(f"http://127.0.0.1:{server.server_port}{asked}").arrays()["id"].tolist() == [
                1,
                2,
            ]
        finally:
            server.shutdown()


class TestCommands(Commands):
    @pytest.mark.parametrize(
        "command",
        [
            "check --html out.html",
            "check --json",
            "info",
            "info --masks",
            "info --boxes",
            "stats",
            "preview --json",
            "run --epochs 1",
            "index -o a.manifest",
            "convert out",
        ],
    )
    def test_no_output_holds_a_secret(self, url, command):
        name, *options = command.split()
        done = self.feedline(name, url, *options)
        written = b"".join(path.read_bytes() for path in Path().iterdir() if path.is_file())
        assert SECRET.encode() not in (done.out + done.err).encode() + written

    def test_a_preview_is_not_written_among_the_images(self, tmp_path):
        write_images(tmp_path, {"a.png": 1, "b.png": 2})
        assert "among the images" in self.feedline("preview", ".").err
        assert len(fl.open(".")) == 2

    def test_a_preview_replaces_only_a_preview(self, tmp_path):
        write_images(tmp_path / "photos", PHOTOS)
        assert [self.feedline("preview", "photos").status for _ in range(2)] == [0, 0]
        Path("preview.png").write_bytes(picture(0))
        assert "--output" in self.feedline("preview", "photos").err
        assert Path("preview.png").read_bytes() == picture(0)

    def test_convert_writes_every_split(self, tmp_path):
        write_images(tmp_path / "photos", PHOTOS | {"test/cat/0.png": 99})
        assert self.feedline("convert", "photos", "out/photos.mindrecord").status == 0
        assert [len(fl.open("out", split)) for split in (None, "train", "val", "test", "all")] == [
            4,
            4,
            4,
            1,
            9,
        ]

    @pytest.mark.parametrize("command", ["info", "check"])
    def test_one_split_can_be_chosen(self, tmp_path, command):
        write_images(tmp_path / "photos", PHOTOS)
        done = self.feedline(command, "photos", "--split", "val")
        assert (done.status, "val" in done.out, "train" in done.out) == (0, True, False)
