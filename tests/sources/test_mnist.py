import gzip
import pickle
import shutil
import struct

import numpy as np
import pytest
from support import assert_same, noise, reference, shared

import feedline as fl

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


def rows(seed):
    return {"image": noise(3 + seed, 28, 28, 1, seed=seed), "label": (np.arange(3 + seed) * 3 + seed) % 10}


def write(folder, seed=0, images=IMAGES, labels=LABELS):
    for name, array in (images, rows(seed)["image"][..., 0]), (labels, rows(seed)["label"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(idx(array)) if name.endswith(".gz") else idx(array))
    return folder


@pytest.mark.parametrize(("name", "theirs"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST")])
def test_real_files_equal_torchvision(tmp_path, name, theirs):
    raw = write(tmp_path / theirs / "raw")
    for path in shared(f"data/{name.replace('_', '-')}").glob("*.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    expected = getattr(reference("torchvision.datasets"), theirs)(str(tmp_path), train=False)
    for path in tmp_path, shared("data"):
        dataset = getattr(fl, name)(path, "test")
        assert_same(
            dataset.arrays(), {"image": expected.data.numpy()[..., None], "label": expected.targets.numpy()}
        )
    assert dataset.classes == [each.partition(" - ")[0] for each in expected.classes]


@pytest.mark.parametrize(
    "pattern",
    [
        "train-{}-idx{}-ubyte.gz",
        "train-{}.idx{}-ubyte",
        "MNIST_Data/train/TRAIN_{}_idx{}_ubyte",
        "train-{0}-idx{1}-ubyte/train-{0}-idx{1}-ubyte",
    ],
)
def test_names_in_use(tmp_path, pattern):
    write(tmp_path, 1, pattern.format("images", 3), pattern.format("labels", 1))
    assert_same(fl.mnist(tmp_path).arrays(), rows(1))
    assert fl.open(tmp_path) == fl.mnist(tmp_path)
    with pytest.raises(FileNotFoundError, match="t10k-images.*Found only"):
        fl.mnist(tmp_path, "all")


def test_all_and_one_file(tmp_path):
    write(write(tmp_path), 2, "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte")
    both = {name: np.concatenate([rows(0)[name], rows(2)[name]]) for name in rows(0)}
    assert_same(pickle.loads(pickle.dumps(fl.mnist(tmp_path, "all"))).arrays(), both)
    assert_same(fl.open(tmp_path / "t10k-images-idx3-ubyte.gz").arrays(), rows(2))
    with pytest.raises(FileNotFoundError, match="Pass their folder"):
        fl.mnist(tmp_path / IMAGES, "test")


def test_folders_tell_the_sets_apart(tmp_path):
    for seed, name in enumerate(["FashionMNIST", "KMNIST", "MNIST"]):
        write(tmp_path / name / "raw", seed)
    assert_same(fl.fashion_mnist(tmp_path).arrays(), rows(0))
    assert_same(fl.mnist(tmp_path).arrays(), rows(2))
    assert fl.open(tmp_path / "FashionMNIST/raw").classes[-1] == "Ankle boot"
    write(tmp_path / "MNIST/copy")
    with pytest.raises(fl.DataError, match="several copies"):
        fl.mnist(tmp_path)


def test_content_tells_them_apart_under_any_name(tmp_path):
    for path in shared("data/fashion-mnist").glob("*.gz"):
        shutil.copyfile(path, tmp_path / path.name)
    assert fl.open(tmp_path, "test").classes[0] == "T-shirt/top"
    with pytest.raises(fl.DataError, match="holds? Fashion-MNIST, not MNIST"):
        fl.mnist(tmp_path, "test")


GOOD = idx(noise(3, 28, 28))
BAD = {
    "is truncated: ": (IMAGES, GOOD[:-1]),
    "truncated in its header": (IMAGES, GOOD[:9]),
    "too long": (IMAGES, gzip.compress(GOOD + b"x")),
    "truncated or damaged": (IMAGES, gzip.compress(GOOD)[:-3]),
    "promises over 1 GiB": (IMAGES, gzip.compress(GOOD[:4] + b"\xff" + GOOD[5:])),
    "HTML": (IMAGES, b"<html>403"),
    "not an idx file": (IMAGES, b"\0\0\x0d" + GOOD[3:]),
    "shape .32, 32": (IMAGES, idx(noise(3, 32, 32))),
    "3 axes, but labels have 1": (LABELS, GOOD),
    "2 labels": (LABELS, idx(np.array([1, 2]))),
    "label 10": (LABELS, idx(np.array([1, 2, 10]))),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files_name_the_file_and_the_cause(tmp_path, cause):
    name, content = BAD[cause]
    (write(tmp_path) / name).write_bytes(content)
    with pytest.raises(fl.DataError, match=f"{name}.*{cause}"):
        fl.mnist(tmp_path)
