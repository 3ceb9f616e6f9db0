"""The real MindSpore reads our files, and we read its. It runs once, in an interpreter of its own."""

import contextlib
import gzip
import io
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import absent, assert_same, noise
from support.mindrecords import every_kind, header_of, ids

import feedline as fl
from feedline import transforms as T
from feedline.tools.cli import app

SCHEMA = {
    "data": {"type": "bytes"},
    "id": {"type": "int64"},
    "score": {"type": "float32"},
    "text": {"type": "string"},
    "tokens": {"type": "int64", "shape": [-1]},
    "weights": {"type": "float32", "shape": [2, 3]},
}
ROWS = [
    {
        "data": noise(1 + n * 7 % 1500, seed=n).tobytes(),
        "id": n,
        "score": n + 0.5,
        "text": "\u00e9'x" * (1 + n % 150),
        "tokens": np.array([(-3) ** power for power in range(1 + n % 39)], np.int64),
        "weights": noise(2, 3, seed=n).astype(np.float32) / 7,
    }
    for n in range(300)
]
KINDS = ["image", "label", "photo", "photo_shape_", "mask", "shorts", "half", "double"]
CONVERTED = [
    "cifar10",
    "cifar10_test",
    "cifar100",
    "cifar100_test",
    "mnist_train.mindrecord",
    "mnist_test.mindrecord",
]


def dataset_of(rows):
    columns = {name: [row[name] for row in rows] for name in SCHEMA}
    return fl.from_arrays(columns | {"score": np.array(columns["score"], np.float32)})


def smooth(count, side, channels):
    """Which JPEG changes little."""
    ramp = np.add.outer(np.arange(side), 2 * np.arange(side))[..., None]
    return (ramp + noise(count, 1, 1, channels) // 2).astype(np.uint8)


def write_sources():
    def dump(path, content):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(pickle.dumps(content, protocol=3).replace(b"numpy._core.", b"numpy.core."))

    planes, labels = smooth(6, 32, 3).transpose(0, 3, 1, 2).reshape(6, -1), [3, 1, 4, 1, 5, 9]
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        dump(f"cifar10/{name}", {b"data": planes, b"labels": labels})
    for name in ("train", "test"):
        dump(f"cifar100/{name}", {b"data": planes, b"fine_labels": labels, b"coarse_labels": labels[::-1]})
    os.mkdir("mnist")
    for split in ("train", "t10k"):
        for name, array in {"images-idx3": smooth(6, 28, 1)[..., 0], "labels-idx1": np.uint8(labels)}.items():
            head = np.array([0x800 + array.ndim, *array.shape], ">u4")
            Path(f"mnist/{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(head.tobytes() + array.tobytes())
            )
    for number, name in enumerate(["cat", "dog"]):
        os.makedirs(f"photos/{name}")
        Image.fromarray(smooth(1, 20 + number, 3)[0]).save(f"photos/{name}/1.jpg")
    Path("labels.txt").write_text("cat 0\ndog 1\n")


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    if not (python := os.environ.get("FEEDLINE_MINDSPORE_PYTHON")):
        absent("FEEDLINE_MINDSPORE_PYTHON does not name an interpreter with MindSpore")
    top = tmp_path_factory.mktemp("mindspore")
    with contextlib.chdir(top), contextlib.redirect_stdout(io.StringIO()):
        write_sources()
        for name in ("cifar10", "cifar100", "mnist", "photos"):
            app(["convert", name, f"ours/{name}"], standalone_mode=False)
        fl.write_mindrecord(every_kind(), "ours/kinds", shards=2)
        fl.write_mindrecord(dataset_of(ROWS), "ours/rows", shards=3)
        fl.write_mindrecord(dataset_of(ROWS[:3]), "ours/sparse", shards=11)
        fl.write_mindrecord(dataset_of(ROWS[:130]), "ours/appended")
        Path("given.pickle").write_bytes(pickle.dumps({"rows": ROWS, "schema": SCHEMA, "kinds": KINDS}))
        os.mkdir("theirs")
    script = Path(__file__).with_name("mindspore_side.py")
    done = subprocess.run([python, "-I", script], cwd=top, capture_output=True, text=True, timeout=240)
    assert not done.returncode, done.stderr
    return top


@pytest.fixture(scope="module")
def seen(top):
    """What MindSpore read."""
    return pickle.loads((top / "results.pickle").read_bytes())


def assert_rows(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        for name, value in wanted.items():
            if isinstance(value, bytes):
                assert (got[name] if isinstance(got[name], bytes) else got[name].tobytes()) == value
            else:
                np.testing.assert_array_equal(got[name], value, strict=isinstance(value, np.ndarray))


def test_file_reader_reads_ours(seen):
    assert_rows(seen["reader"]["rows1"], ROWS)
    assert_rows(seen["reader"]["sparse00"], ROWS[:3])
    for got, row in zip(seen["reader"]["kinds0"], every_kind(), strict=True):
        assert_same(np.frombuffer(got["photo"], np.uint8).reshape(got["photo_shape_"]), row["photo"])
        assert_same(
            [got["tokens"], got["boxes"], got["1_caption"]], [row["tokens"], row["boxes"], row["1/caption"]]
        )


def test_mind_dataset_reads_ours(seen):
    assert_rows(seen["dataset"], ROWS)
    assert_rows(seen["indexed"], [{"id": row["id"], "text": row["text"]} for row in ROWS])
    assert [row["id"] for row in seen["by class"]] == [n for n in range(30) if n % 6 in (1, 3)]
    for got, row in zip(seen["kinds"], every_kind(), strict=True):
        assert got["image"].tobytes() == row["image"].tobytes()
        for name in ("label", "mask", "shorts", "half", "double"):
            np.testing.assert_array_equal(got[name], row[name])


def test_mindspore_appends_to_ours(top, seen):
    assert_rows(seen["reader"]["appended"], ROWS)
    assert_rows(fl.mindrecord(top / "ours/appended"), ROWS)


def test_mindspore_decodes_what_convert_wrote(top, seen):
    for name, source in {
        "cifar10": fl.cifar10(top / "cifar10"),
        "mnist": fl.mnist(top / "mnist", "test"),
    }.items():
        for got, row in zip(seen[name], source, strict=True):
            assert_same(got["data"], np.broadcast_to(row["image"], got["data"].shape))
            assert got["label"] == row["label"]
    assert [row["image"].shape for row in seen["photos"]] == [(20, 20, 3), (21, 21, 3)]


@pytest.mark.parametrize("name", ["appended", "linked1", "parallel*"])
def test_we_read_mindspores(top, name):
    dataset = fl.mindrecord(top / "theirs" / name)
    assert_rows(dataset.select(np.argsort(ids(dataset))), ROWS)


def test_its_independent_shards_warn_and_its_encrypted_file_is_refused(top):
    with pytest.warns(UserWarning, match="independent"):
        fl.mindrecord(top / "theirs/parallel0")
    for opener in (fl.mindrecord, fl.open):
        with pytest.raises(fl.DataError, match="encrypted"):
            opener(top / "theirs/secret")


@pytest.mark.parametrize("name", [*CONVERTED, "photos"])
def test_convert_matches_its_converters(top, name):
    paths = top / "ours" / name, top / "theirs" / name
    ours, theirs = map(header_of, paths)
    assert ours["schema"] == theirs["schema"]
    assert sorted(map(str, ours["index_fields"])) == sorted(map(str, theirs["index_fields"]))
    if name == "photos":
        assert_rows(*map(fl.mindrecord, paths))
        return
    ours, theirs = (fl.open(path).arrays() for path in paths)
    assert_same(fl.mindrecord(paths[1]).map(T.Decode(), "data").arrays()["data"], theirs["data"])
    for column in theirs:
        np.testing.assert_allclose(ours[column], theirs[column], atol=5 if column in ("data", "image") else 0)
