import pickle
import shutil

import numpy as np
import pytest
from support import assert_same, noise, reference, shared

import feedline as fl

ALL = {"image": noise(8, 32, 32, 3), "label": np.arange(8) * 14 + 1, "coarse_label": 19 - np.arange(8) * 2}
ROWS = {"train": slice(5), "test": slice(5, 8), "all": slice(8)}


def rows(split):
    return {name: values[ROWS[split]] for name, values in ALL.items()}


def encoded(batch, form):
    planes = batch["image"].transpose(0, 3, 1, 2).reshape(-1, 3072)
    if form == "binary":
        return np.column_stack([batch["coarse_label"], batch["label"], planes]).astype(np.uint8).tobytes()
    labels = {"fine_labels": batch["label"].tolist(), "coarse_labels": batch["coarse_label"].tolist()}
    return pickle.dumps({"data": planes, **labels}, 3)


def write(folder, form):
    folder.mkdir(parents=True, exist_ok=True)
    for split in "train", "test":
        (folder / f"{split}{'.bin' * (form == 'binary')}").write_bytes(encoded(rows(split), form))
    return folder


both_forms = pytest.mark.parametrize("form", ["binary", "python"])


@both_forms
def test_folders_files_and_archives(tmp_path, form):
    folder = write(tmp_path / "above/inner", form)
    packed = shutil.make_archive(str(tmp_path / "packed"), "gztar", folder.parent)
    for path in folder, folder.parent, packed:
        for split in ROWS:
            assert_same(fl.cifar100(path, split).arrays(), rows(split))
            assert fl.open(path, split) == fl.cifar100(path, split)
    alone = next(folder.glob("test*")).rename(tmp_path / "renamed")
    assert_same(fl.open(alone).arrays(), rows("test"))
    assert len(fl.cifar100(folder)) == 5
    with pytest.raises(FileNotFoundError, match="CIFAR-100's test.*download=True"):
        fl.cifar100(folder, "test")


def test_equals_torchvision(tmp_path, monkeypatch):
    folder = write(tmp_path / "cifar-100-python", "python")
    usual = fl.cifar100(tmp_path).classes
    shutil.copyfile(shared("data/cifar-100-python/meta"), folder / "meta")
    module = reference("torchvision.datasets.cifar")
    monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    theirs, ours = module.CIFAR100(str(tmp_path)), fl.cifar100(tmp_path)
    assert ours.classes == usual == theirs.classes
    assert_same(ours.arrays()["image"], theirs.data)
    assert ours.arrays()["label"].tolist() == theirs.targets


def test_names_from_the_binary_form(tmp_path):
    names = [f"n{number}" for number in range(100)]
    (write(tmp_path, "binary") / "fine_label_names.txt").write_text("\n".join(names) + "\n\n")
    assert fl.cifar100(tmp_path).classes == names


@both_forms
@pytest.mark.parametrize(("column", "value"), [("label", 100), ("coarse_label", 20)])
def test_labels_out_of_range(tmp_path, form, column, value):
    (tmp_path / "train").write_bytes(encoded(ALL | {column: np.full(8, value)}, form))
    with pytest.raises(fl.DataError, match=f"train: record 0 has {column.replace('_', ' ')} {value}"):
        fl.cifar100(tmp_path)


@pytest.mark.parametrize("path", ["bin", "bin/test_batch.bin", "py/test_batch"])
def test_cifar10_is_named_as_such(path):
    with pytest.raises(fl.DataError, match="CIFAR-10\\b.* not CIFAR-100"):
        fl.cifar100(shared(f"data/cifar-10-batches-{path}"))
