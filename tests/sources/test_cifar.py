import gzip
import os
import pickle
import shutil
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from support import assert_same, noise, reference, run_python, shared

import feedline as fl
from feedline.io import archive
from feedline.io.cifar import CLASSES

NAMES = [f"class {number}" for number in range(10)]


def rows(*seeds):
    """Batches of differing lengths, joined."""
    return {
        "image": np.concatenate([noise(3 + seed % 4, 32, 32, 3, seed=seed) for seed in seeds]),
        "label": np.concatenate([(np.arange(3 + seed % 4) * 3 + seed) % 10 for seed in seeds]),
    }


TRAIN, TEST, ALL = rows(1, 2), rows(0), rows(1, 2, 0)


def planar(batch):
    return batch["image"].transpose(0, 3, 1, 2).reshape(-1, 3072)


def binary(batch):
    return np.column_stack([batch["label"].astype(np.uint8), planar(batch)]).tobytes()


def pickled(batch, protocol=4, **changes):
    return pickle.dumps({"data": planar(batch), "labels": batch["label"].tolist()} | changes, protocol)


def write(folder, form="binary", batches=2, shift=0):
    folder.mkdir(parents=True, exist_ok=True)
    encode, suffix = (binary, ".bin") if form == "binary" else (pickled, "")
    for number in range(batches + 1):
        name = f"data_batch_{number}" if number else "test_batch"
        (folder / f"{name}{suffix}").write_bytes(encode(rows(number + shift)))
    if form == "binary":
        (folder / "batches.meta.txt").write_text("\n".join(NAMES))
    else:
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}))
    return folder


def pack(folder, target, kind="gztar"):
    packed = shutil.make_archive(str(folder.parent / "packed"), kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.move(packed, target)


def assert_reads(path):
    for split, expected in {"train": TRAIN, "test": TEST, "all": ALL}.items():
        dataset = fl.cifar10(path, split)
        assert_same(dataset.arrays(), expected)
        assert dataset.classes == NAMES


both_forms = pytest.mark.parametrize("form", ["binary", "python"])


def test_real_files_in_both_forms():
    dataset = fl.cifar10(shared("data"))
    data = dataset.arrays()
    assert dataset.classes == list(CLASSES)
    assert data["label"][:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
    assert data["image"][0, 0, 0].tolist() == [59, 62, 63]
    assert np.bincount(data["label"]).tolist() == [981, 1003, 994, 982, 1033, 969, 999, 988, 1045, 1006]
    python = fl.cifar10(shared("data/cifar-10-batches-py"))
    assert python.classes == list(CLASSES)
    assert_same(python.arrays(), dataset.select(np.flatnonzero(np.arange(10_000) % 2000 < 256)).arrays())


@pytest.mark.filterwarnings("ignore")  # torchvision's unpickling warns
def test_equals_torchvision(monkeypatch):
    cifar = reference("torchvision.datasets.cifar")
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)  # these batches are shortened
    train, test = (cifar.CIFAR10(shared("data"), train=train) for train in (True, False))
    expected = (train.data, np.array(train.targets), test.data, np.array(test.targets))
    assert_same(tuple(fl.load_cifar10(shared("data/cifar-10-batches-py"))), expected)


@both_forms
@pytest.mark.parametrize(
    "below", [".", "any name", "cifar-10-batches-py-target/cifar-10-batches-py", "a/b/c/d"]
)
def test_folders(tmp_path, form, below):
    folder = write(tmp_path / below, form)
    for litter in ("._data_batch_1", "._data_batch_1.bin", "data_batch_1.bin.part", "readme.html"):
        (folder / litter).write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "cifar-10-python.tar.gz").write_bytes(b"never opened")
    assert_reads(tmp_path)


@both_forms
@pytest.mark.parametrize("kind", ["gztar", "tar", "bztar", "xztar", "zip"])
def test_archives_are_read_in_place(tmp_path, form, kind):
    assert_reads(pack(write(tmp_path / "inner", form), tmp_path / "no suffix", kind))
    assert os.listdir(tmp_path) == ["no suffix"]


@pytest.mark.parametrize("name", ["cifar-10-python.tar.gz", "input/cifar10-python/archive.zip", "x_archive"])
def test_folder_above_an_archive(tmp_path, name):
    pack(write(tmp_path / "inner", "python"), tmp_path / name, "zip" if "zip" in name else "gztar")
    (tmp_path / "other.tar.gz").write_bytes(gzip.compress(b"something else"))
    assert_reads(tmp_path)


def test_binary_is_preferred_then_the_nearest(tmp_path):
    write(tmp_path / "a", "python", shift=5)
    write(tmp_path / "b", "python", shift=5)
    write(tmp_path / "a" / "deeper", shift=5)
    write(tmp_path / "b")
    assert_reads(tmp_path)
    write(tmp_path / "c")
    with pytest.raises(fl.DataError, match="several copies.*b'.*c'"):
        fl.cifar10(tmp_path)


def test_batches_are_in_numeric_order_in_any_case(tmp_path):
    write(tmp_path, batches=11)
    (tmp_path / "data_batch_3.bin").rename(tmp_path / "DATA_BATCH_3.BIN")
    assert_same(fl.cifar10(tmp_path).arrays(), rows(*range(1, 12)))


@pytest.mark.parametrize("missing", [1, 2])
def test_a_gap_is_an_error(tmp_path, missing):
    (write(tmp_path, batches=3) / f"data_batch_{missing}.bin").unlink()
    with pytest.raises(fl.DataError, match=f"batch {missing} of 3 is missing"):
        fl.cifar10(tmp_path)
    assert_same(fl.open(tmp_path, missing="skip").arrays(), rows(3 - missing, 3))
    assert_same(fl.cifar10(tmp_path, "test").arrays(), TEST)


def test_only_the_split_asked_for_is_needed(tmp_path):
    (write(tmp_path) / "test_batch.bin").unlink()
    assert_same(fl.cifar10(tmp_path).arrays(), TRAIN)
    with pytest.raises(FileNotFoundError, match="Looked for.*test_batch.*Found only.*data_batch_1"):
        fl.cifar10(tmp_path, "all")
    with pytest.raises(FileNotFoundError, match="typo, which does not exist.*data_batch_1"):
        fl.cifar10(tmp_path / "typo")


def test_a_folder_for_each_split(tmp_path):
    for split, pattern in {"train": "data_*", "test": "test_*"}.items():
        (write(tmp_path) / split).mkdir()
        for path in [*tmp_path.glob(pattern), tmp_path / "batches.meta.txt"]:
            path.rename(tmp_path / split / path.name)
    for path in tmp_path.glob("*.bin"):
        path.unlink()
    assert_reads(tmp_path)


def test_one_batch_file(tmp_path):
    write(tmp_path)
    renamed = (tmp_path / "test_batch.bin").rename(tmp_path / "mine")
    assert_same(fl.cifar10(renamed).arrays(), TEST)
    assert_same(fl.cifar10(tmp_path / "data_batch_2.bin").arrays(), rows(2))
    assert fl.cifar10(renamed, "test").classes == NAMES
    with pytest.raises(ValueError, match="training batch"):
        fl.cifar10(tmp_path / "data_batch_2.bin", "test")
    with pytest.raises(ValueError, match="both splits"):
        fl.load_cifar10(renamed)


def test_read_only_folder_under_home(tmp_path, monkeypatch):
    folder = write(tmp_path / ".keras" / "datasets")
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    before = folder.stat().st_mtime_ns
    assert_reads("~/.keras")
    assert folder.stat().st_mtime_ns == before


def test_class_names(tmp_path):
    meta = write(tmp_path) / "batches.meta.txt"
    meta.write_bytes(("\ufeff" + " \r\n\r\n".join(NAMES) + "\r\n\r\n").encode())
    assert fl.cifar10(tmp_path).classes == NAMES
    meta.write_text("cat\ndog\n")
    with pytest.raises(fl.DataError, match="batches.meta.txt names only 2"):
        fl.cifar10(tmp_path)
    meta.unlink()
    assert fl.cifar10(tmp_path).classes == list(CLASSES)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("key", [str, str.encode])
@pytest.mark.parametrize("labels", [np.ndarray.tolist, list, np.uint8])
def test_pickles_as_people_save_them(tmp_path, protocol, key, labels):
    batch = {"image": noise(1201, 32, 32, 3) // 2, "label": np.arange(1201) % 10}
    fields = {"data": planar(batch), "labels": labels(batch["label"])}
    fields["filenames"] = [key(f"{row}.png") for row in range(1201)]
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({key(k): v for k, v in fields.items()}, protocol))
    assert_same(fl.cifar10(tmp_path).arrays(), batch)


BAD = {
    "truncated, or": binary(TEST)[:-1],
    "pickle is truncated": pickled(TEST)[:5000],
    "empty": b"",
    "record 1 has label 10": binary(TEST | {"label": np.array([0, 10, 1])}),
    "record 2 has label -1": pickled(TEST, labels=[0, 1, -1]),
    "CIFAR-100 file": (bytes([19, 99]) + bytes(3072)) * 3,
    "a CIFAR-100": pickle.dumps({b"data": planar(TEST), b"fine_labels": [1, 2, 3]}),
    "HTML": b"\n<!DOCTYPE html><title>404</title>".ljust(3073),
    "3 images but 2 labels": pickled(TEST, labels=[1, 2]),
    "one integer for each": pickled(TEST, labels=[1.5, 2, 3]),
    "not a float64 array": pickled(TEST, data=planar(TEST) / 255),
    "lacks 'data', 'labels'": pickle.dumps({"x": 1}),
    "protocol 0 or 1": pickled(TEST, 0),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_batches_name_the_file_and_the_cause(tmp_path, cause):
    folder = write(tmp_path / "inner")
    (folder / "data_batch_2.bin").write_bytes(BAD[cause])
    with pytest.raises(fl.DataError, match=f"data_batch_2.bin: .*{cause}"):
        fl.cifar10(folder)
    with pytest.raises(fl.DataError, match=f"a.tgz.inner.data_batch_2.bin: .*{cause}"):
        fl.cifar10(pack(folder, tmp_path / "a.tgz"))


def test_cifar100_folder_and_archive(tmp_path):
    folder = shutil.copytree(
        shared("data/cifar-100-python"), tmp_path / "inner", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    with pytest.raises(fl.DataError, match="CIFAR-100"):
        fl.cifar10(folder)
    with pytest.raises(fl.DataError, match="CIFAR-100"):
        fl.cifar10(pack(folder, tmp_path / "a.tgz"))


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_truncated_archives(tmp_path, kind):
    path = pack(write(tmp_path / "inner"), tmp_path / "download", kind)
    content = path.read_bytes()
    for end in range(512, len(content.rstrip(b"\0")) - 1, 512):
        path.write_bytes(content[:end])
        with pytest.raises(fl.DataError, match="download: .*truncated"):
            fl.cifar10(path)


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_a_changed_pixel_fails_the_archives_checksum(tmp_path, kind):
    path = pack(write(tmp_path / "inner"), tmp_path / "download", kind)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(fl.DataError, match="damaged"):
        fl.cifar10(path, "all")


def test_an_error_page_saved_as_the_archive(tmp_path):
    (tmp_path / "cifar-10-python.tar.gz").write_text("<html>403</html>")
    with pytest.raises(fl.DataError, match="cifar-10-python.tar.gz: .*HTML"):
        fl.cifar10(tmp_path)


def test_archives_cannot_expand_without_bound(tmp_path, monkeypatch):
    path = tmp_path / "small"
    header = tarfile.TarInfo("data_batch_1.bin")
    header.size = 2**32
    path.write_bytes(gzip.compress(header.tobuf()))
    with pytest.raises(fl.DataError, match="expands to more than 300 MiB"):
        fl.cifar10(path)

    monkeypatch.setattr(archive, "_EXPANSION_FLOOR", 1 << 20)
    header.type = tarfile.GNUTYPE_LONGNAME
    path.write_bytes(gzip.compress(header.tobuf() + bytes(2 << 20)))
    with pytest.raises(fl.DataError, match="expands to more than 1 MiB"):
        fl.cifar10(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("data_batch_1.bin", bytes(3073 * 1000))
    with pytest.raises(fl.DataError, match="expands to more than 1 MiB"):
        fl.cifar10(path)
    path.write_bytes(gzip.compress(tarfile.TarInfo("x").tobuf() * 1001))
    with pytest.raises(fl.DataError, match="more than 1,000 entries"):
        fl.cifar10(path)


@both_forms
def test_the_three_shapes(tmp_path, form):
    write(tmp_path, form)
    plain = fl.load_cifar10(tmp_path)
    assert_same(tuple(plain), (*TRAIN.values(), *TEST.values()))
    assert all(array.flags.c_contiguous and array.flags.writeable for array in plain)
    hot = fl.load_cifar10(tmp_path, one_hot=True).train_labels
    assert_same(hot, (TRAIN["label"][:, None] == np.arange(10)).astype(np.float32))
    floats = TEST["image"].transpose(0, 3, 1, 2).astype(np.float32)
    assert_same(fl.load_cifar10(tmp_path, layout="NCHW", dtype="float32").test_images, floats)
    assert_same(
        fl.load_cifar10(tmp_path, layout="NCHW", dtype="float32", scale=True).test_images, floats / 255
    )


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"scale": True}, ValueError),
        ({"dtype": "int8"}, ValueError),
        ({"dtype": "floaty"}, TypeError),
        ({"layout": "HWC"}, ValueError),
        ({"one_hot": 10}, TypeError),
    ],
)
def test_wrong_arguments(tmp_path, arguments, error):
    with pytest.raises(error, match=f"{next(iter(arguments))}|floaty"):
        fl.load_cifar10(write(tmp_path), **arguments)


def test_workers_reopen_by_path_and_notice_changes(tmp_path):
    dataset = fl.cifar10(write(tmp_path), "all")
    sent = pickle.dumps(dataset)
    assert len(sent) < 3072
    assert_same(pickle.loads(sent).arrays(), ALL)
    origins = [os.path.basename(dataset._pipeline.origin(row)) for row in (3, 4, 9)]
    assert origins == ["data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"]
    (tmp_path / "new").write_bytes(binary(rows(4)))
    del dataset
    os.replace(tmp_path / "new", tmp_path / "test_batch.bin")
    with pytest.raises(fl.DataError, match="changed since it was opened"):
        pickle.loads(sent)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["binary", "python", "protocol 2", "archive"])
def test_memory_at_full_size(tmp_path, form):
    batch = {"image": noise(10_000, 32, 32, 3), "label": np.arange(10_000) % 10}
    path = tmp_path / "inner"
    path.mkdir()
    content = binary(batch) if form == "binary" else pickled(batch, 2 if form == "protocol 2" else 3)
    (path / "test_batch").write_bytes(content)
    for number in range(1, 6):
        shutil.copyfile(path / "test_batch", path / f"data_batch_{number}")
    if form == "archive":
        path = pack(path, tmp_path / "archive", "tar")
    code = """
        import re, sys
        from feedline import cifar10, load_cifar10
        status = lambda: open("/proc/self/status").read()
        memory = lambda field: int(re.search(field + r":\\s*(\\d+)", status())[1]) * 1024
        before = memory("VmRSS")
        assert len(load_cifar10(sys.argv[1]).train_images) == 50_000
        peak = memory("VmHWM")
        dataset = cifar10(sys.argv[1], "all")
        print(peak - before, memory("VmRSS") - before)
    """
    peak, opened = (int(size) / (60_000 * 3072) for size in run_python(code, path).stdout.split())
    shutil.rmtree(tmp_path)
    assert peak < 1.5
    assert opened < (0.1 if form in ("binary", "python") else 1.1)


def test_a_last_batch_that_is_absent_is_known_from_the_first(tmp_path):
    shutil.copytree(shared("data/cifar-10-batches-py"), tmp_path / "a", ignore=lambda *_: ["data_batch_5"])
    with pytest.raises(fl.DataError, match="batch 5 of 5 is missing"):
        fl.cifar10(tmp_path)
