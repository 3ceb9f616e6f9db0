"""Mapped files that change while a dataset is open."""

import os
import pickle
import shutil
import struct

import numpy as np
import pytest
from support import assert_same, noise
from support.shards import write_table, write_tar

import feedline as fl
from feedline.io import mapping
from feedline.io.mindrecord import ShardMaps
from feedline.tools.check import check_dataset
from feedline.tools.data import DataArgument
from feedline.tools.scan import hide_progress


def cifar(folder, rows, seed):
    records = noise(rows, 3073, seed=seed)
    records[:, 0] = 1
    (path := folder / "data_batch_1.bin").write_bytes(records.tobytes())
    return path, lambda: fl.cifar10(folder)


def mnist(folder, rows, seed):
    path = folder / "train-images-idx3-ubyte"
    path.write_bytes(struct.pack(">4I", 0x803, rows, 28, 28) + noise(rows, 784, seed=seed).tobytes())
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, rows) + bytes(rows))
    return path, lambda: fl.mnist(folder)


def tar(folder, rows, seed, shards=1):
    for shard in range(shards):
        files = [(f"{row:03}.bin", noise(600, seed=seed + row).tobytes()) for row in range(rows)]
        write_tar(path := folder / f"{shard:02}.tar", files)
    return path, lambda: fl.webdataset(folder)


def many_tars(folder, rows, seed):
    return tar(folder, rows, seed, shards=11)


def mindrecord(folder, rows, seed):
    fl.write_mindrecord(fl.from_arrays({"x": noise(rows, 900, seed=seed)}), path := folder / "a.mindrecord")
    return path, lambda: fl.mindrecord(path)


@pytest.fixture(params=[True, False], ids=["statx", "stat"])
def either_call(request, monkeypatch):
    monkeypatch.setattr(mapping, "_HAS_STATX", mapping._HAS_STATX and request.param)


def old_and_new(write, folder, new_rows):
    for name in "old", "new":
        (folder / name).mkdir()
    path, opener = write(folder / "old", 40, 0)
    os.utime(path, (1e9, 1e9))  # the clock of a file system is coarse
    return opener(), path, write(folder / "new", new_rows, 1)[0]


every_format = pytest.mark.parametrize("write", [cifar, mnist, tar, many_tars, mindrecord])


@every_format
@pytest.mark.parametrize("new_rows", [40, 2])
def test_overwriting_is_an_error_that_is_not_skipped(write, new_rows, tmp_path, either_call):
    dataset, path, new = old_and_new(write, tmp_path, new_rows)
    loader = fl.Loader(dataset, 7, shuffle=True, seed=0, workers=1, on_error="skip")
    assert len(list(loader)) == len(loader)
    shutil.copyfile(new, path)
    for read in lambda: list(loader), lambda: dataset[-1], dataset.arrays:
        with pytest.raises(fl.DataError, match=f"{path.name} has changed"):
            read()
    assert not loader.skipped


@every_format
@pytest.mark.skipif(os.name != "posix", reason="a mapped file cannot be replaced")
def test_renaming_over_a_file_or_deleting_it_leaves_the_old_rows(write, tmp_path, either_call):
    dataset, path, new = old_and_new(write, tmp_path, 2)
    before = dataset.arrays()
    new.replace(path)
    assert_same(dataset.arrays(), before)
    path.unlink()
    assert_same(dataset.arrays(), before)


@every_format
def test_unchanged_files_cost_no_call_from_python(write, tmp_path, monkeypatch):
    if not mapping._HAS_STATX:
        pytest.skip("only on Linux")
    dataset, _, _ = old_and_new(write, tmp_path, 2)
    before = dataset.arrays()
    monkeypatch.delattr(mapping.FileVersion, "read_current")
    assert_same(dataset.arrays(), before)


def test_check_stops_at_a_file_that_is_overwritten(tmp_path):
    path, _ = cifar(tmp_path, 40, 0)
    os.utime(path, (1e9, 1e9))

    def overwriting(title, total):
        cifar(tmp_path, 40, 1)
        return hide_progress(title, total)

    with pytest.raises(fl.DataError, match=r"data_batch_1\.bin has changed"):
        check_dataset(DataArgument(str(tmp_path)), None, overwriting)


def test_an_overwritten_parquet_file_is_not_skipped(tmp_path):
    write_table(path := tmp_path / "a.parquet", {"x": list(range(50))})
    loader = fl.Loader(fl.parquet(path), 7, workers=0, on_error="skip")
    write_table(path, {"x": [1]})
    with pytest.raises(fl.DataError, match=r"a\.parquet has changed"):
        list(loader)


@pytest.mark.parametrize("write", [cifar, mnist])
def test_another_machine_may_have_its_own_copy(write, tmp_path):
    dataset, path, _ = old_and_new(write, tmp_path, 2)
    sent, expected, identity = pickle.dumps(dataset), dataset.arrays(), dataset._pipeline.source.identity()
    content = path.read_bytes()
    del dataset
    path.unlink()
    path.write_bytes(content)
    copy = pickle.loads(sent)
    assert_same(copy.arrays(), expected)
    assert copy._pipeline.source.identity() == identity  # so it shares a cache folder
    del copy
    path.unlink()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(fl.DataError, match="changed since it was opened"):
        pickle.loads(sent)


def test_mindrecord_kernels_get_only_memory_that_is_there(tmp_path):
    table = mindrecord(tmp_path, 5, 0)[1]()._pipeline.source
    records, column, content = table._records, table._stored["x"], table.shards[0].content()
    with pytest.raises(IndexError):
        records.collect_maps({0: content[:100]})
    for row, maps in (5, table._maps), (-1, table._maps), (0, ShardMaps(np.zeros(1, np.int64), ())):
        with pytest.raises(IndexError):
            records.read(column, np.array([row]), maps)


def test_a_dataset_read_as_a_sequence_is_not_skipped(tmp_path):
    dataset, path, new = old_and_new(cifar, tmp_path, 40)
    loader = fl.Loader(fl.from_sequence(dataset, columns=["image", "label"]), 7, workers=0, on_error="skip")
    shutil.copyfile(new, path)
    with pytest.raises(fl.DataError, match="has changed"):
        list(loader)
