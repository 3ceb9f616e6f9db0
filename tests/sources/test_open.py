import shutil

import pytest
from support import assert_same, shared

import feedline as fl


@pytest.mark.parametrize(
    "path", ["data", "data/cifar-10-batches-py", "data/cifar-10-batches-bin/test_batch.bin"]
)
def test_opens_cifar10(path):
    assert_same(fl.open(shared(path)).arrays(), fl.cifar10(shared(path), "train").arrays())
    assert_same(fl.open(shared(path), "test").arrays(), fl.cifar10(shared(path), "test").arrays())


def test_goes_by_content(tmp_path):
    python, binary = shared("data/cifar-10-batches-py"), shared("data/cifar-10-batches-bin")
    assert len(fl.open(shutil.copyfile(python / "test_batch", tmp_path / "a.jpg"))) == 256
    assert len(fl.open(shutil.copyfile(binary / "test_batch.bin", tmp_path / "b.zip"))) == 2000
    packed = shutil.make_archive(str(tmp_path / "c"), "tar", python)
    assert len(fl.open(shutil.move(packed, tmp_path / "c.txt"))) == 5 * 256


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes", b"some notes", "not in a known format"),
        ("notes", b"", "empty"),
        ("data.tar.gz", b"<!doctype html>", "HTML"),
        ("data.tar.gz", b"\x1f\x8b\x08\x00", "truncated"),
        ("data_batch_1.bin", bytes(5000), "truncated"),
    ],
)
def test_bad_files(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fl.DataError, match=f"{name}: .*{cause}"):
        fl.open(tmp_path / name)


def test_says_what_it_found(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(fl.DataError, match="CIFAR-10.*'notes.txt'"):
        fl.open(tmp_path)
    with pytest.raises(FileNotFoundError, match="typo.*'notes.txt'"):
        fl.open(tmp_path / "typo")


def test_wrong_arguments(tmp_path):
    with pytest.raises(ValueError, match="split must be one of"):
        fl.open(tmp_path, "val")
    with pytest.raises(TypeError, match="path must be"):
        fl.open(3)
