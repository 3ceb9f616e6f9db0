import contextlib
import decimal
import io
import pickle
import warnings

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise, reference, run_python
from support.shards import CLASSES, picture, write_images, write_table, write_tar

import feedline as fl
from feedline import transforms as T
from feedline.io.arrow import Chunk, iter_leaves
from feedline.sources.shards.parquet import RowGroups


@pytest.fixture
def pa():
    return reference("pyarrow")


@pytest.fixture
def reads(monkeypatch):
    """The columns of each row group that pyarrow is asked for."""
    file, asked = reference("pyarrow.parquet").ParquetFile, []
    read = file.read_row_group

    def counted(self, group, columns, **options):
        asked.extend(columns)
        return read(self, group, columns, **options)

    monkeypatch.setattr(file, "read_row_group", counted)
    return asked


@pytest.fixture
def large(tmp_path, monkeypatch):
    """48 row groups of 20 KB, of which the cache holds 20."""
    monkeypatch.setenv("FEEDLINE_PARQUET_CACHE_BYTES", "420KB")
    for number, rows in enumerate(np.arange(960).reshape(12, 80).tolist()):
        write_table(
            tmp_path / f"{number}.parquet", {"data": [b"%1000d" % row for row in rows]}, row_group_size=20
        )
    return fl.parquet(tmp_path)


def test_reads_what_the_datasets_library_writes(tmp_path):
    reference("datasets")
    code = """
        import sys, numpy as np, datasets as d
        features = d.Features(img=d.Image(), label=d.ClassLabel(names=["b", "a"]),
                              grid=d.Array2D((2, 2), "int16"),
                              objects={"bbox": d.List(d.List(d.Value("float32"), length=4))})
        images = np.random.default_rng(0).integers(0, 256, (3, 5, 7, 3), np.uint8)
        columns = dict(img=list(images), label=[1, 0, 1], grid=np.arange(12).reshape(3, 2, 2).tolist(),
                       objects=[{"bbox": [[1, 2, 3, 4]] * row} for row in range(3)])
        d.Dataset.from_dict(columns, features).to_parquet(sys.argv[1], batch_size=2)
    """
    path = tmp_path / "data/train-00000-of-00001.parquet"
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "USE_TORCH": "0",
        "HF_HOME": str(tmp_path / ".hf"),
    }
    run_python(code, path, env=offline)
    assert list(fl.parquet(path).columns) == ["img", "label", "grid", "objects.bbox"]
    dataset = fl.open(tmp_path)
    assert dataset.classes == ["b", "a"]
    assert_same(
        dataset.keep(["image", "label", "grid"]).arrays(),
        {
            "image": noise(3, 5, 7, 3),
            "label": np.array([1, 0, 1]),
            "grid": np.arange(12, dtype="i2").reshape(3, 2, 2),
        },
    )
    assert [row["objects.bbox"].shape for row in dataset] == [(0, 4), (1, 4), (2, 4)]


def test_rows_come_as_stored_across_files_and_row_groups(tmp_path):
    write_images(tmp_path / "a.parquet", range(7), row_group_size=3)
    write_table(tmp_path / "b.parquet", reference("pyarrow.parquet").read_table(tmp_path / "a.parquet")[:0])
    write_images(tmp_path / "c.PARQUET", range(7, 11))
    dataset, rows = fl.parquet(tmp_path), [10, 0, 7, 6, 3, 3]
    assert dataset.classes == CLASSES
    assert_same(dataset.select(rows).arrays(), {"image": [*map(picture, rows)], "label": np.array(rows) % 3})
    assert pickle.loads(pickle.dumps(dataset))[9] == dataset[9]
    assert_same(dataset.map(T.Decode())[8]["image"], noise(9, 13, 3, seed=8))


def test_every_type(tmp_path, pa):
    cubes, dtypes = noise(3, 6, 4, 3), ["bool", "int8", "uint16", "uint64", "float16", "float64"]
    expected = {name: np.array([1, 0, 200]).astype(name) for name in dtypes}
    columns = expected | {
        "text": ["", "é\0", "c"],
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "raw": pa.array([b"a\0", b"bb", b"\0\0"], pa.binary(2)),
        "time": pa.array([1, 2, 3], pa.timestamp("ms")),
        "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "pair": [{"a": row, "b": {"c": [row, 0.5]}} for row in range(3)],
        "words": [["a", "bc"], [], ["é"]],
    }
    dataset = fl.parquet(write_table(tmp_path / "a.parquet", columns, row_group_size=2))
    expected |= {"text": columns["text"], "kind": ["x", "y", "x"], "raw": [b"a\0", b"bb", b"\0\0"]}
    expected |= {"time": np.array([1, 2, 3]), "cube": cubes, "pair.a": np.arange(3)}
    expected |= {"pair.b.c": np.array([[0, 0.5], [1, 0.5], [2, 0.5]])}
    assert_same(dataset.keep(list(expected)).arrays(), expected)
    assert [row["words"].tolist() for row in dataset] == columns["words"]
    assert dataset.columns["cube"] == fl.Spec("uint8", (6, 4, 3), "HWC")


def test_a_column_that_arrow_has_split(pa):
    rows = [["a"], ["b", "cd"], [], ["e"]]
    column = pa.chunked_array([pa.array([["x"], *rows[:2]])[1:], pa.array(rows[2:])])
    [(_, field)] = iter_leaves("words", column.type)
    assert [Chunk.from_column(column, field).read_row(row, field.spec).tolist() for row in range(4)] == rows


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None, 3], "is null"),
        ([True, None, False], "is null"),
        (["a", None, "c"], "is null"),
        ([[1], [2, None], [3]], "is null"),
        ([[[1]], [[2], [3, 4]], [[5]]], "lists differ in length"),
        ([{"bytes": content, "path": "p"} for content in (b"a", None, b"c")], "holds no bytes"),
    ],
)
def test_a_bad_value_is_blamed_on_its_row(tmp_path, values, message):
    dataset = fl.parquet(write_table(tmp_path / "a.parquet", {"x": values}))
    with pytest.raises(fl.DataError, match=rf"sample 1 \(.*a.parquet: row 1\): .*{message}"):
        dataset.arrays()
    last = values[2]["bytes"] if isinstance(values[2], dict) else values[2]
    np.testing.assert_array_equal(dataset[2]["x"], last)


def test_a_type_that_fits_no_array(tmp_path):
    path = write_table(tmp_path / "a.parquet", {"x": [1], "price": [decimal.Decimal("1.5")]})
    with pytest.warns(UserWarning, match="'price' .* left out"):
        assert list(fl.parquet(path).columns) == ["x"]
    assert fl.parquet(path, columns="x")[0] == {"x": 1}
    with pytest.raises(fl.DataError, match="No array can hold"):
        fl.parquet(path, columns="price")


def test_files_that_disagree(tmp_path):
    first = write_images(tmp_path / "a.parquet", [0])
    with pytest.raises(fl.DataError, match="classes of 'label' differ between .*a.parquet and .*b.parquet"):
        fl.parquet([first, write_images(tmp_path / "b.parquet", [0], CLASSES[::-1])])
    both = [first, write_table(tmp_path / "c.parquet", {"label": [5]})]
    with pytest.raises(fl.DataError, match="'image' is absent in .*c.parquet"):
        fl.parquet(both)
    assert fl.parquet(both, columns=["label"]).arrays()["label"].tolist() == [0, 5]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[:-9], "cut short"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (lambda content: b"a,b\n1,2\n", "not a Parquet file"),
        (lambda content: content[:-600] + bytes(592) + content[-8:], "footer is damaged"),
        (lambda content: content[:4] + bytes(40) + content[44:], "row group 0 is damaged"),
    ],
)
def test_damage(tmp_path, spoil, message):
    path = write_images(tmp_path / "a.parquet", range(4))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(fl.DataError, match=f"a.parquet: .*{message}"):
        fl.parquet(path).arrays()


def test_fuzzed_files_give_rows_or_a_clear_error(tmp_path):
    columns = {"a": [b"xy", b"z"] * 3, "b": [[1.5], [2, 3]] * 3, "c": ["é", ""] * 3, "d": range(6)}
    original = write_table(tmp_path / "a", columns, compression="none", store_schema=False).read_bytes()
    random, refused = np.random.default_rng(0), 0
    for number in range(300):
        content = bytearray(original)
        content[random.integers(len(content))] = random.integers(256)
        (path := tmp_path / str(number)).write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                list(fl.parquet(path))
        except fl.DataError:
            refused += 1
    assert 30 < refused < 270


def test_splits_go_by_file_and_folder_names(tmp_path):
    def labels(path, split=None):
        return fl.open(path, split).keep("label").arrays()["label"].tolist()

    top = tmp_path / "my-test-set"
    for label, name in enumerate(["train-00000-of-00001", "validation-00000-of-00001", "test/0000"]):
        write_images(top / f"data/{name}.parquet", [label])
    assert [labels(top, split) for split in (None, "train", "test", "all")] == [[0], [0], [2], [0, 1, 2]]
    assert labels(top / "data/test") == labels(top / "data/test", "test") == [2]
    with pytest.raises(fl.DataError, match="No file is named as the train split"):
        labels(top / "data/test", "train")
    assert labels(write_images(top / "plain.parquet", [1]), "train") == [1]
    assert labels(top) == [0]


@pytest.mark.parametrize(
    ("names", "absent"),
    [
        (["train-00001-of-00003"], "train-00000-of-00003"),
        (["part-00", "part-01", "part-03"], "part-02.parquet"),
        (["a-1-of-2", "a-2-of-2"], None),
        (["00000", "01000", "02000"], None),
        (["2019", "2021"], None),
    ],
)
def test_a_folder_that_lacks_a_numbered_file(tmp_path, names, absent):
    for name in names:
        write_images(tmp_path / f"{name}.parquet", [0])
    for reader in fl.parquet, fl.open:
        with pytest.raises(fl.DataError, match=absent) if absent else contextlib.nullcontext():
            reader(tmp_path)
        assert len(reader(tmp_path, missing="skip")) == len(reader(tmp_path / "*")) == len(names)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["train-00000-of-00001", "train_extra-00000-of-00001"], 1),
        (["train/0", "train_extra/0", "test/0"], 1),
        (["train_a", "train_b", "train_cats"], 3),
        (["train-00000-of-00002-abc12", "train-00001-of-00002-12abc"], 2),
        (["train_abcdef", "train_012abc"], 2),
        (["part-0", "_temporary/0/part-0", "_scratch"], 1),
        (["fit-0", "holdout-0"], None),
    ],
)
def test_which_files_are_the_training_split(tmp_path, names, rows):
    for name in names:
        write_images(tmp_path / f"{name}.parquet", [0])
    with contextlib.nullcontext() if rows else pytest.raises(fl.DataError, match="'fit', 'holdout'"):
        assert len(fl.open(tmp_path, "train")) == rows


def test_open_knows_images_without_metadata(tmp_path):
    row = fl.open(write_table(tmp_path / "a", {"hash": [b"12"], "jpg": [picture(0, "JPEG")]}))[0]
    assert_same(row, {"hash": b"12", "image": np.asarray(Image.open(io.BytesIO(picture(0, "JPEG"))))})


def test_photos_take_the_same_route_as_from_a_folder(tmp_path):
    photos = [picture(row, "JPEG", (90 + row, 131)) for row in range(4)]
    for row, photo in enumerate(photos):
        (tmp_path / f"{row}.jpg").write_bytes(photo)
    sources = [
        fl.image_files([tmp_path / f"{row}.jpg" for row in range(4)]),
        fl.open(write_table(tmp_path / "a.parquet", {"image": photos}, row_group_size=3)),
        fl.open(write_tar(tmp_path / "a.tar", [(f"{row}.jpg", photo) for row, photo in enumerate(photos)])),
    ]
    results = []
    for source in sources:
        loader = fl.Loader(
            source.keep("image").map(T.RandomResizedCrop(16)), 4, shuffle=True, seed=0, workers=0
        )
        results.append(([joined(loader) for _ in range(3)], dict(loader.stats()["counts"])))
    assert any("sought" in name for name in results[0][1])
    assert_same(results[1:], results[:1] * 2)


def test_labels_are_read_without_the_images_and_once(tmp_path, reads):
    dataset = fl.open(write_images(tmp_path / "a.parquet", range(40), row_group_size=10))
    loader = fl.Loader(dataset, 3, shuffle=True, workers=4, executor="threads", as_tuple=("label",))
    assert len([*loader, *loader]) == 28
    assert reads == ["label"] * 4


@pytest.mark.parametrize("workers", [0, 3])
def test_blocks_read_each_row_group_once_an_epoch(large, reads, workers):
    loader = fl.Loader(large, 8, sampler=fl.samplers.Blocks(), seed=0, workers=workers, executor="threads")
    rows = [int(data) for data in joined(loader)["data"]]
    assert sorted(rows) == [*range(960)] != rows
    assert len({row // 20 for row in rows[:32]}) > 4
    # Threads may run a window apart, and then a group can be read again.
    assert 48 <= len(reads) <= (96 if workers else 48)


def test_blocks_keep_to_row_groups_after_a_split(large, reads):
    part, _ = large.select(np.random.default_rng(0).permutation(960)).split([0.9, 0.1])
    assert (
        len(set(joined(fl.Loader(part, 8, sampler=fl.samplers.Blocks(), seed=0, workers=0))["data"])) == 864
    )
    assert len(reads) == 48


def test_a_plain_shuffle_that_thrashes_is_right_and_names_the_remedy_once(large, reads):
    with warnings.catch_warnings(record=True, action="always") as caught:
        rows = joined(fl.Loader(large, 32, shuffle=True, seed=0, workers=0))["data"]
    expected = joined(fl.Loader(fl.from_arrays({"row": np.arange(960)}), 32, shuffle=True, seed=0))["row"]
    assert [*map(int, rows)] == expected.tolist()
    assert len(reads) > 300
    assert ["fl.samplers.Blocks()" in str(each.message) for each in caught] == [True]


def test_epochs_in_order_do_not_warn_and_memory_stays_bounded(large, pa):
    before, loader = pa.total_allocated_bytes(), fl.Loader(large, 50, workers=0)
    assert [len(joined(loader)["data"]) for _ in range(5)] == [960] * 5
    assert pa.total_allocated_bytes() - before < 600_000


def test_columns_that_are_wholly_in_memory_are_read_without_their_groups(tmp_path, monkeypatch):
    data = [b"x" * (row % 7) + b"%d" % row for row in range(700)]
    columns = {"data": data, "half": np.arange(700, dtype=np.float32) / 2, "odd": [False, True] * 350}
    for number, rows in enumerate([slice(0, 333), slice(333, 700)]):
        part = {name: values[rows] for name, values in columns.items()}
        write_table(tmp_path / f"{number}.parquet", part, row_group_size=30)
    loader = fl.Loader(fl.parquet(tmp_path), 600, shuffle=True, seed=0, workers=0)
    list(loader)
    monkeypatch.delattr(RowGroups, "get")
    found = joined(loader)
    rows = (2 * found["half"]).astype(int)
    assert sorted(rows) == [*range(700)] != [*rows]
    assert [*found["data"]] == [data[row] for row in rows]
    assert_same(found["odd"], rows % 2 == 1)


def test_a_null_is_named_in_a_column_that_is_wholly_in_memory(tmp_path):
    write_table(tmp_path / "a.parquet", {"data": [b"a", b"b", None, b"c"]}, row_group_size=2)
    dataset = fl.parquet(tmp_path)
    for _ in range(2):
        with pytest.raises(fl.DataError, match="row 2.*is null"):
            dataset.arrays()


def test_fl_open_is_the_explicit_call_with_a_split_and_decoding(pa, tmp_path):
    import pyarrow.parquet as pq

    for split, labels in ("train", [0, 1, 2]), ("validation", [3]):
        encoded = io.BytesIO()
        Image.new("RGB", (5, 3), (labels[0], 0, 0)).save(encoded, "PNG")
        table = pa.table({"img": [encoded.getvalue()] * len(labels), "label": labels})
        pq.write_table(table, tmp_path / f"{split}-0.parquet")
    held_out = fl.parquet(tmp_path, split="valid", decode=True)
    assert [(row["label"], row["image"][2, 4, 0]) for row in held_out] == [(3, 3)]
    assert isinstance(fl.parquet(tmp_path, split="val")[0]["img"], bytes)
    assert [row["label"] for row in fl.parquet(tmp_path, split="all")] == [0, 1, 2, 3]
    assert fl.open(tmp_path).to_json() == fl.parquet(tmp_path, split="train", decode=True).to_json()
