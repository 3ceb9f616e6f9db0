import errno
import io
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise, reference, shared

import feedline as fl
from feedline.sources.open import survey

PIXELS = noise(5, 7, 3)


def png():
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def fill(top, *names):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(png())
    return top


def write_tar(path, count):
    with tarfile.open(path, "w") as tar:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.png")
            member.size = len(png())
            tar.addfile(member, io.BytesIO(png()))


def write_parquet(path, count):
    table = reference("pyarrow").table({"image": [{"bytes": png(), "path": "a.png"}] * count})
    reference("pyarrow.parquet").write_table(table, path)


def write_mindrecord(path, count, **options):
    fl.write_mindrecord(fl.from_arrays({"image": [png()] * count}), path, **options)


@pytest.mark.parametrize("path", ["data/cifar-10-batches-py", "data/cifar-10-batches-bin/test_batch.bin"])
def test_opens_cifar10(path):
    assert_same(fl.open(shared(path)).arrays(), fl.cifar10(shared(path), "train").arrays())
    assert_same(fl.open(shared(path), "test").arrays(), fl.cifar10(shared(path), "test").arrays())


def test_a_folder_of_several_datasets_is_not_chosen_from():
    with pytest.raises(fl.DataError, match=r"(?s)fl.cifar10\(.*fl.mnist\(.*fl.image_folder\("):
        fl.open(shared("data"))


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
    with pytest.raises(fl.DataError, match="CIFAR.*'notes.txt'"):
        fl.open(tmp_path)
    with pytest.raises(FileNotFoundError, match="typo.*'notes.txt'"):
        fl.open(tmp_path / "typo")


def test_wrong_arguments(tmp_path):
    with pytest.raises(ValueError, match="split must be one of"):
        fl.open(tmp_path, "tarin")
    with pytest.raises(TypeError, match="path must be"):
        fl.open(3)


def test_a_folder_of_splits_has_the_training_classes(tmp_path):
    fill(tmp_path, "train/ant/1.png", "train/bee/1.png", "train/cat/1.png", "Valid/cat/1.png", "test/1.png")
    assert survey(tmp_path) == ("image folder", ("train", "val", "test"))
    assert len(fl.open(tmp_path)) == 3
    for split in "val", "valid", "validation":
        assert_same(
            fl.open(tmp_path, split).keep(["image", "label"])[0], {"image": PIXELS, "label": np.int64(2)}
        )
    assert list(fl.open(tmp_path, "test").columns) == ["image", "path"]
    shutil.rmtree(tmp_path / "test")
    assert fl.open(tmp_path, "all").arrays()["label"].tolist() == [0, 1, 2, 2]
    with pytest.raises(FileNotFoundError, match="split 'test'.*has the splits 'train', 'val'"):
        fl.open(tmp_path, "test")


def test_splits_that_were_unzipped_into_folders_of_their_names(tmp_path):
    fill(tmp_path, "seg_train/seg_train/a/1.png", "seg_train/seg_train/b/1.png", "seg_test/seg_test/b/1.png")
    assert (fl.open(tmp_path, "test").classes, fl.open(tmp_path, "test")[0]["label"]) == (["a", "b"], 1)


def test_a_folder_without_splits_is_no_test_set(tmp_path):
    assert survey(fill(tmp_path, "a/1.png")) == ("image folder", ())
    assert fl.open(tmp_path) == fl.open(tmp_path, "train") == fl.image_folder(tmp_path)
    with pytest.raises(FileNotFoundError, match="no splits"):
        fl.open(tmp_path, "test")


def test_images_come_before_their_archive_but_illustrations_do_not(tmp_path):
    write_tar(fill(tmp_path, "assets/banner.png", "logo.png") / "all.tar", 3)
    assert survey(tmp_path) == ("WebDataset", ())
    assert survey(fill(tmp_path, "train/a/1.png", "val/a/1.png")).format == "image folder"


@pytest.mark.parametrize(
    ("name", "suffix", "write"),
    [
        ("WebDataset", "tar", write_tar),
        ("Parquet", "parquet", write_parquet),
        ("MindRecord", "mindrecord", write_mindrecord),
    ],
)
def test_record_formats_by_folder_file_and_pattern(tmp_path, name, suffix, write):
    for stem, count in {"train-0": 1, "train-1": 2, "val-0": 4}.items():
        write(tmp_path / f"{stem}.{suffix}", count)
    assert survey(tmp_path) == survey(tmp_path / f"*.{suffix}") == (name, ("train", "val"))
    assert [len(fl.open(tmp_path, split)) for split in (None, "val", "all")] == [3, 4, 7]
    for pattern in "train-*.", "train-{0..1}.":
        assert len(fl.open(tmp_path / (pattern + suffix))) == 3
    val = fl.open(tmp_path, "val")
    assert fl.from_json(val.to_json()) == val
    assert_same(fl.open(tmp_path / f"val-0.{suffix}")[3]["image"], PIXELS)


def test_the_path_that_several_shards_were_written_to(tmp_path):
    write_mindrecord(tmp_path / "a.mindrecord", 5, shards=2)
    assert len(fl.open(tmp_path / "a.mindrecord")) == 5


def test_survey_of_named_sets(tmp_path):
    python = shared("data/cifar-10-batches-py")
    assert survey(python) == ("CIFAR-10", ("train", "test"))
    assert survey(shutil.make_archive(str(tmp_path / "a"), "zip", python)) == survey(python)
    assert survey(python / "test_batch") == ("CIFAR-10", ())
    assert survey(shared("data/fashion-mnist")) == ("Fashion-MNIST", ("test",))


def test_a_lack_of_descriptors_is_not_a_damaged_archive(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    packed = shutil.make_archive(str(tmp_path / "out/a"), "zip", fill(tmp_path / "in", "test_batch"))
    monkeypatch.setattr("zipfile.ZipFile", fail)
    for path in packed, tmp_path / "out":
        with pytest.raises(OSError, match="Too many open files"):
            fl.cifar10(path, "test")


@pytest.mark.parametrize(("extension", "kind"), [("jp2", "JPEG2000"), ("pnm", "PPM")])
def test_what_is_an_image_in_a_folder_is_one_in_a_tar(tmp_path, extension, kind):
    (folder := tmp_path / "images").mkdir()
    Image.fromarray(PIXELS).save(folder / f"1.{extension}", kind)
    for path in folder, shutil.make_archive(str(tmp_path / "shard"), "tar", folder):
        assert_same(fl.open(path)[0]["image"], PIXELS)
