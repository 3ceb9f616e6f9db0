"""What users do, once each, with a call into every dependency. `.ci/wheel` and `.ci/newest` run it."""

import functools
import gzip
import hashlib
import http.server
import json
import os
import platform
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import feedline as fl
from feedline import transforms as T
from feedline.sources.classic.downloads import PUBLISHED, Resource
from feedline.tools.cli import app

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 37, 45, 3), np.uint8)
ARRAYS = fl.from_arrays({"image": PIXELS, "label": np.arange(6)})


def first(dataset, **arguments):
    return next(iter(fl.Loader(dataset, 6, seed=0, workers=1, **arguments)))["image"]


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "feedline", *arguments], text=True)


@functools.cache
def photos():
    """The JPEGs of the folder `photos`."""
    Path("photos/noise").mkdir(parents=True)
    paths = [Path(f"photos/noise/{number}.jpg") for number in range(6)]
    for path, pixels in zip(paths, PIXELS, strict=True):
        Image.fromarray(pixels).save(path)
    return paths


def decoded():
    return np.stack([Image.open(path) for path in photos()])


@functools.cache
def server():
    """The URL of the current folder."""
    serving = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=serving.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{serving.server_port}/"


def check_packaging():
    package = Path(fl.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    for name in "py.typed", "schema.json", "kernels/compiling/signatures.txt":
        assert (package / name).exists(), name


def check_commands():
    for each in app.registered_commands:
        assert f"feedline {each.callback.__name__}" in command(each.callback.__name__, "--help")
    bare = subprocess.run([sys.executable, "-m", "feedline", "convert"], capture_output=True, text=True)
    assert "Missing argument" in bare.stderr, bare.stderr


def check_arrays():
    dataset = ARRAYS.map([T.RandomHorizontalFlip(1.0), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)])
    assert "fused" in fl.Loader(dataset, 6).explain()
    expected = (PIXELS[:, :, ::-1].transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25
    assert_allclose(first(dataset), expected, atol=1e-5)
    assert_allclose(first(dataset, executor="processes"), expected, atol=1e-5)
    assert T.TypeCast("bfloat16")(np.float32([257])).tolist() == [256]


def check_jpegs():
    expected = np.stack([Image.open(path).resize((20, 16), Image.BILINEAR) for path in photos()])
    assert_allclose(first(fl.open("photos").map(T.Resize((16, 20)))), expected.astype(int), atol=1)
    crops = fl.open("photos").map([T.RandomResizedCrop(16), T.ToTensor()])
    assert_allclose(first(crops), first(crops, fuse=False), atol=1e-5)


def check_deep_pixels():
    bands = np.dstack(PIXELS[:2]) * np.uint16(257)
    tifffile.imwrite("bands.tif", bands, photometric="minisblack", planarconfig="contig", compression="lzw")
    turned = fl.image_files(["bands.tif"], mode="raw").map(T.RandomRotation((180, 180), "bilinear"))
    assert_array_equal(first(turned)[0], bands[::-1, ::-1])


def check_coco():
    things = [
        {
            "image_id": "1",
            "category_id": 3.0,
            "bbox": [1, 2, 3, 4],
            "segmentation": [[1, 2, 4, 2, 4, 6, 1, 6]],
        }
    ]
    images = [{"id": 1, "file_name": photos()[0].name}]
    content = {"images": images, "annotations": things, "categories": [{"id": 3, "name": "noise"}]}
    Path("coco.json").write_text(json.dumps(content))
    assert fl.coco(photos()[0].parent, "coco.json", masks=True)[0]["objects"]["masks"].sum() == 12


def check_json():
    crops = fl.image_folder(photos()[0].parents[1]).map([T.RandomResizedCrop(16), T.ToTensor()])
    assert_array_equal(first(fl.from_json(crops.to_json())), first(crops))
    resumed = fl.Loader(crops, 2)
    resumed.set_epoch(3)
    loader = fl.Loader(crops, 2)
    loader.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    assert (loader.epoch, loader.seed) == (3, resumed.seed)


def check_caches():
    for folder in (None, "cache"):
        dataset = fl.image_files(photos()).cache(folder)
        for _ in range(2):
            assert_array_equal(first(dataset), decoded())


def check_mindrecord():
    (path,) = fl.write_mindrecord(ARRAYS, "arrays.mindrecord")
    assert_array_equal(fl.open(path).arrays()["image"], PIXELS)
    assert "Wrote 6 rows" in command("convert", photos()[0].parents[1], "photos.mindrecord")
    assert_array_equal(first(fl.open("photos.mindrecord")), decoded())


def check_parquet():
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in photos()]
    pq.write_table(pa.table({"image": images, "label": range(6)}), "photos.parquet", row_group_size=4)
    for place in ("", server()):
        assert_array_equal(first(fl.open(f"{place}photos.parquet")), decoded())


def check_table():
    Path("table.csv").write_text("id,tags,score\n" + "".join(f"{path.stem},a b,1.5\n" for path in photos()))
    listed = fl.from_table("table.csv", image="id", label=["tags"], root="photos")
    assert_array_equal(listed.keep("label").arrays()["label"], np.ones((6, 2)))


def check_download():
    published, digits = PUBLISHED["mnist"], PIXELS[:, :28, :28, 0]
    contents = (
        struct.pack(">4I", 0x803, 6, 28, 28) + digits.tobytes(),
        struct.pack(">2I", 0x801, 6) + bytes(6),
    )
    files = []
    for real, content in zip(published.files["test"], map(gzip.compress, contents), strict=True):
        Path(real.name).write_bytes(content)
        files.append(Resource(real.name, len(content), hashlib.sha256(content).hexdigest()))
    PUBLISHED["mnist"] = published._replace(sites=(server(),), files={"test": files})
    assert_array_equal(fl.mnist("downloads", "test", download=True).arrays()["image"][..., 0], digits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"FEEDLINE_CACHE": f"{scratch}/own", "FEEDLINE_MIRROR": "", "no_proxy": "127.0.0.1"}
        for name, check in [*globals().items()]:
            if name.startswith("check_"):
                print(f"Python {platform.python_version()}: {name}", flush=True)
                check()
