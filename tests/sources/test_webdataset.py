import io
import pickle
import warnings

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise, reference, run_python
from support.shards import picture, tar_samples, write_tar

import feedline as fl
from feedline.sources.shards import tar_indexes


def keys(dataset):
    return [int(key) for key in dataset.keep("__key__").arrays()["__key__"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    for number in (8, 9, 10):
        write_tar(tmp_path / f"data/shard-{number}.tar", tar_samples([2 * number, 2 * number + 1]))
    (tmp_path / "data/README.md").write_text("Not a shard")
    return tmp_path / "data"


def test_agrees_with_the_webdataset_library(tmp_path):
    library, path, images = reference("webdataset"), tmp_path / "a.tar", noise(5, 7, 11, 3)
    with path.open("wb") as file, library.TarWriter(file) as writer:
        for row, image in enumerate(images):
            sample = {
                "png": image,
                "cls": row,
                "json": {"é": row},
                "depth.png": image[::-1],
                "txt": "ü" * row,
            }
            writer.write({"__key__": f"n0{row}/{'long' * 9 * row}x", **sample})
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        readers = library.tariterators
        theirs = list(readers.group_by_keys(readers.tar_file_expander([{"url": "", "stream": file}])))
    assert list(fl.webdataset(path)) == [{k: v for k, v in row.items() if k != "__url__"} for row in theirs]
    decoded = fl.open(path).arrays()
    assert_same([decoded["image"], decoded["label"]], [images, np.arange(5)])
    assert_same(decoded["depth.png"], images[:, ::-1])
    assert decoded["txt"] == ["ü" * row for row in range(5)]


@pytest.mark.parametrize(
    "name", ["", "shard-*.tar", "shard-{8..10}.tar", "shard-{8,{9..10}}.tar", "**/*.tar"]
)
@pytest.mark.parametrize("opens", [fl.webdataset, fl.open])
def test_folders_globs_and_braces(folder, name, opens):
    assert keys(opens(folder / name)) == [*range(16, 22)]


def test_a_list_keeps_its_order_and_a_real_name_is_no_pattern(folder):
    odd = write_tar(folder / "[a]{1,2}.tar", tar_samples([5]))
    assert keys(fl.webdataset([folder / "shard-9.tar", str(odd), (folder / "shard-8.tar").as_uri()])) == [
        18,
        19,
        5,
        16,
        17,
    ]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("shard-{8..11}.tar", FileNotFoundError, "shard-11.tar, which does not exist"),
        ("shard-{08..09}.tar", FileNotFoundError, "shard-08.tar, which does not exist"),
        ("*.md", FileNotFoundError, "found only 'README.md'"),
        ("README.md", fl.DataError, "README.md: it is not a tar"),
        ("{0..999999999999}.tar", ValueError, "more than 250,000 shards"),
        ("{a,b}" * 20, ValueError, "more than 250,000 shards"),
    ],
)
def test_wrong_paths(folder, name, error, message):
    with pytest.raises(error, match=message):
        fl.webdataset(folder / name)


def test_columns(folder):
    assert fl.webdataset(folder, columns=["cls", "png"])[1] == {"cls": b"2", "png": picture(17)}
    with pytest.raises(ValueError, match="Did you mean 'png'"):
        fl.webdataset(folder, columns="pngs")


def test_open_takes_any_image_extension_and_labels_as_people_write_them(tmp_path):
    files = [
        ("0.png", picture(0)),
        ("0.cls", b"\xef\xbb\xbf 4\r\n"),
        ("1.JPEG", picture(1, "JPEG")),
        ("1.cls", b"-1"),
    ]
    batch = fl.open(write_tar(tmp_path / "a.tar", files)).arrays()
    assert_same(batch["image"], np.stack([Image.open(io.BytesIO(content)) for _, content in files[::2]]))
    assert batch["label"].tolist() == [4, -1]


def test_a_missing_or_bad_file_is_blamed_on_its_sample(tmp_path):
    files = [
        *tar_samples([0]),
        ("1.png", picture(1)),
        ("2.png", picture(2)),
        ("2.cls", b"cat"),
        *tar_samples([4]),
    ]
    dataset = fl.open(write_tar(tmp_path / "a.tar", files))
    with pytest.raises(fl.DataError, match=r"sample 1 \(.*a.tar: 1\): it has no .cls file"):
        dataset[1]
    with pytest.raises(fl.DataError, match="sample 2 .*'cat' is not a whole number"):
        dataset[2]
    with pytest.warns(UserWarning, match="Skipped"):
        assert joined(fl.Loader(dataset, 4, on_error="skip"))["label"].tolist() == [0, 1]


def test_splits(tmp_path):
    write_tar(tmp_path / "set-train-0.tar", tar_samples([1]))
    write_tar(tmp_path / "val/0.tar", tar_samples([2]))
    assert [keys(fl.open(tmp_path, split)) for split in (None, "val", "all")] == [[1], [2], [1, 2]]
    with pytest.raises(fl.DataError, match="splits there: 'train', 'val'"):
        fl.open(tmp_path, "test")


def test_pickles_are_small_and_notice_a_changed_file(tmp_path):
    dataset = fl.webdataset(
        write_tar(tmp_path / "a.tar", [(f"{row}.cls", b"%d" % row) for row in range(900)])
    )
    assert dataset[899]["cls"] == b"899"
    saved = pickle.dumps(dataset)
    assert len(saved) < 3000
    assert pickle.loads(saved)[899]["cls"] == b"899"
    write_tar(tmp_path / "b.tar", tar_samples([0])).replace(tmp_path / "a.tar")
    with pytest.raises(fl.DataError, match="a.tar has changed"):
        pickle.loads(saved)[0]


def test_an_index_is_kept_until_its_shard_changes(folder, monkeypatch):
    made, build_index = [], tar_indexes.build_index
    monkeypatch.setattr(tar_indexes, "_MIN_SHARD_BYTES", 0)
    monkeypatch.setattr(tar_indexes, "build_index", lambda content: made.append(1) or build_index(content))
    assert keys(fl.webdataset(folder)) == keys(fl.webdataset(folder))
    write_tar(folder / "shard-8.tar", tar_samples([3]))
    assert keys(fl.webdataset(folder)) == [3, 18, 19, 20, 21]
    assert len(made) == 4
    monkeypatch.setattr(tar_indexes, "_MAX_SAVED_BYTES", 0)
    fl.webdataset(folder)
    assert not list(folder.parent.rglob("*.npz"))


def test_more_shards_than_file_descriptors(tmp_path):
    pytest.importorskip("resource")
    for number in range(150):
        write_tar(tmp_path / f"{number}.tar", [("a.cls", b"%d" % number)])
    code = """
        import resource, sys, feedline as fl
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(map(int, fl.webdataset(sys.argv[1]).arrays()["cls"])))
    """
    assert int(run_python(code, tmp_path).stdout) == sum(range(150))
