"""`write_webdataset` and `write_parquet`, read back by feedline and by each format's own library."""

import io
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import ROOT, reference

import feedline as fl
from feedline import transforms as T

WRITERS = pytest.mark.parametrize("write", [fl.write_webdataset, fl.write_parquet], ids=["tar", "parquet"])
RNG = np.random.default_rng(0)


def list_names(dataset):
    """The paths below the images' common folder, which is all that shards keep."""
    paths = [row["path"] for row in dataset.keep("path")]
    return [os.path.relpath(path, os.path.commonpath(map(os.path.dirname, paths))) for path in paths]


@pytest.fixture
def photos(tmp_path):
    for number in range(7):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(RNG.integers(0, 256, (20 + number, 31, 3), np.uint8)).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"photo of café no. {number}", "utf-8")
    return fl.open(tmp_path / "photos")


def make_annotated():
    rng, counts = np.random.default_rng(1), [2, 0, 1]
    objects = [
        {
            "boxes": np.tile(np.float32([1.1, 2, 7, 8.3]), (count, 1)),
            "labels": np.arange(count),
            "keypoints": rng.random((count, 2, 3), np.float32) * 8,
            "masks": rng.integers(0, 2, (count, 9, 11), np.uint8),
        }
        for count in counts
    ]
    columns = {
        "image": rng.integers(0, 256, (3, 9, 11, 3), np.uint8),
        "mask": rng.integers(0, 3, (3, 9, 11), np.uint8),
        "depth": rng.random((3, 9, 11, 1), np.float32),
        "objects": objects,
        "Score": np.float32([0.1, np.inf, np.nan]),
        "score": [True, False, True],
        "tokens": [np.arange(count, dtype=np.int16) for count in counts],
        "vector": rng.random((3, 40)),
        "words": [["a", "bc"], ["d", ""], ["é", "f"]],
        "blob": [b"\0", b"", b"abc"],
    }
    targets = {
        "mask": fl.targets.Mask(fill=255),
        "depth": fl.targets.Aligned("nearest"),
        "objects": fl.targets.Objects("xyxy", flip_pairs=[(0, 1)]),
    }
    return fl.from_arrays(columns).with_targets(**targets).with_classes(["cat", "dog"])


def assert_same(actual, expected):
    assert (actual.classes, [*actual.columns]) == (expected.classes, [*expected.columns])
    assert [spec.dtype for spec in actual.columns.values()] == [
        spec.dtype for spec in expected.columns.values()
    ]
    for stored, row in zip(actual, expected, strict=True):
        if "path" in row:
            assert not os.path.isabs(name := stored.pop("path"))
            assert row.pop("path").endswith(os.sep + name)
        np.testing.assert_equal(stored, row)


@WRITERS
def test_photos_are_copied_and_come_back(write, photos, tmp_path):
    paths = write(photos, tmp_path / "out", shards=3)
    assert [path.stem for path in paths] == [f"data-0000{number}-of-00003" for number in range(3)]
    assert_same(back := fl.open(tmp_path / "out"), photos)
    assert_same(fl.from_json(back.to_json()), photos)
    assert (tmp_path / "photos/a/0.jpg").read_bytes() in paths[0].read_bytes()


@WRITERS
@pytest.mark.parametrize("options", [{}, {"encode": "raw", "executor": "processes"}], ids=str)
def test_targets_and_dtypes_come_back_and_follow(write, tmp_path, options):
    dataset = make_annotated()
    write(dataset, tmp_path, shards=2, **options)
    assert_same(back := fl.open(tmp_path), dataset)
    steps = [T.RandomHorizontalFlip(1.0), T.Pad(2)]
    assert_same(back.map(steps), dataset.map(steps))
    reader = fl.webdataset if write is fl.write_webdataset else fl.parquet
    assert_same(
        reader(tmp_path, columns=["image", "objects"], decode=True), dataset.keep(["image", "objects"])
    )


@WRITERS
def test_other_modes_tiles_and_tensors_come_back(write, photos, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RNG.integers(0, 4096, (20, 30), np.uint16))
    raw = fl.image_files([tmp_path / "a.tif"], mode="raw")
    grey = photos.map(T.Decode("L"))
    for number, dataset in enumerate([raw, raw.tiles(16), grey, grey.tiles(16), photos.map(T.ToTensor())]):
        write(dataset, tmp_path / str(number))
        assert_same(back := fl.open(tmp_path / str(number)), dataset)
        assert back.columns["image"].layout == dataset.columns["image"].layout


@WRITERS
def test_tiles_of_one_image_still_stay_on_one_side(write, photos, tmp_path):
    write(photos.tiles(8), tmp_path / "out", shuffle=True, shards=2)
    first, second = ({row["path"] for row in part} for part in fl.open(tmp_path / "out").split([0.5, 0.5]))
    assert sorted([*first, *second]) == list_names(photos)


@pytest.mark.parametrize("apply_exif", [True, False])
def test_a_turned_photo_is_stored_as_its_targets_see_it(tmp_path, apply_exif):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(RNG.integers(0, 256, (20, 31, 3), np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    dataset = fl.image_files([tmp_path / "a.jpg"]).with_columns(objects=[{"boxes": [[1.0, 2, 9, 15]]}])
    dataset = dataset.with_targets(objects=fl.targets.Objects("xyxy")).map(T.Decode(apply_exif=apply_exif))
    fl.write_parquet(dataset, tmp_path / "out")
    assert_same(fl.open(tmp_path / "out"), dataset)
    stored = Image.open(io.BytesIO(fl.parquet(tmp_path / "out")[0]["image"]))
    assert not stored.getexif()
    np.testing.assert_array_equal(stored, dataset[0]["image"])


@WRITERS
def test_splits_share_a_folder_and_are_replaced_only_on_request(write, photos, tmp_path):
    train, val = photos.split([5, 2])
    out = tmp_path / "out"
    write(photos, out, split="train", shards=3)
    write(val, out, split="val")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(train, out, split="train")
    write(train, out, split="train", shards=2, overwrite=True)
    assert_same(fl.open(out, "train"), train)
    assert_same(fl.open(out, "val"), val)
    write(val.with_classes(["x", "y"]), out, split="test")
    with pytest.raises(fl.DataError, match="different columns, classes or targets"):
        fl.open(out, "all")


@WRITERS
def test_a_shuffle_follows_its_seed(write, photos, tmp_path):
    orders = []
    for number, seed in enumerate([1, 1, 2]):
        write(photos, tmp_path / str(number), shuffle=True, seed=seed, shards=2)
        orders.append([row["path"] for row in fl.open(tmp_path / str(number))])
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[0]) == list_names(photos) != orders[0]


@WRITERS
def test_a_kill_leaves_the_old_shards(write, photos, tmp_path):
    write(photos, out := tmp_path / "out", shards=2)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    script = (
        "import os, feedline as fl, numpy as np\n"
        "rows = fl.from_arrays({'x': np.arange(5000)}).map(lambda x: os._exit(9) if x == 4000 else x)\n"
        f"fl.{write.__name__}(rows, {str(out)!r}, shards=2, overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == before
    assert_same(fl.open(out), photos)
    write(photos, out, shards=2, overwrite=True)
    assert {path.name for path in out.iterdir()} == {*before}


def test_the_manifest_is_the_one_that_index_writes(photos, tmp_path):
    fl.write_webdataset(make_annotated(), out := tmp_path / "out", shards=2)
    written = json.loads((manifest := out / "feedline.manifest").read_text())
    manifest.unlink()
    assert_same(fl.open(out), make_annotated())
    subprocess.run([sys.executable, "-m", "feedline", "index", out], check=True, capture_output=True)
    assert json.loads(manifest.read_text()) == written


def test_tarfile_and_webdataset_read_the_tars(photos, tmp_path):
    (path,) = fl.write_webdataset(photos, tmp_path / "out")
    with tarfile.open(path) as tar:
        assert tar.getnames()[:5] == [
            "__feedline__",
            *(f"000000000.{end}" for end in ("jpg", "cls", "txt", "json")),
        ]
    webdataset = reference("webdataset")
    with path.open("rb") as file:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": io.BytesIO(file.read())}])
    samples = map(
        webdataset.autodecode.Decoder([webdataset.imagehandler("rgb8")]),
        webdataset.tariterators.group_by_keys(files),
    )
    for sample, row in zip(samples, photos, strict=True):
        np.testing.assert_array_equal(sample["jpg"], row["image"])
        assert (sample["cls"], sample["txt"], sample["json"]) == (
            row["label"],
            row["caption"],
            {"path": os.path.relpath(row["path"], tmp_path / "photos")},
        )


@WRITERS
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_hugging_face_reads_them(write, photos, tmp_path, monkeypatch):
    datasets = reference("datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name, dataset in ("photos", photos), ("objects", make_annotated().keep(["image", "mask", "objects"])):
        write(dataset, tmp_path / f"{name}-out", split="train", shards=2)
        loaded = datasets.load_dataset(
            str(tmp_path / f"{name}-out"), split="train", cache_dir=str(tmp_path / "cache")
        )
        for sample, row in zip(loaded, dataset, strict=True):
            image = next(sample[key] for key in ("image", "jpg", "png") if key in sample)
            np.testing.assert_array_equal(image, row["image"])
            if name == "objects":
                np.testing.assert_array_equal(sample.get("mask") or sample["mask.png"], row["mask"])
                boxes = sample["json"]["objects.boxes"] if "json" in sample else sample["objects"]["boxes"]
                assert boxes == row["objects"]["boxes"].tolist()
        if write is fl.write_parquet:
            label = (
                loaded.features["label"] if name == "photos" else loaded.features["objects"]["labels"].feature
            )
            assert label.names == dataset.classes


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_the_first_version_of_the_notes_opens(format):
    assert_same(fl.open(ROOT / f"tests/stored/{format}-notes-1"), make_annotated())


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_convert_writes_them(photos, tmp_path, format):
    command = ["convert", tmp_path / "photos", tmp_path / "out", "--format", format, "--resize", "8x9"]
    result = subprocess.run(
        [sys.executable, "-m", "feedline", *command], check=True, capture_output=True, text=True
    )
    assert "Wrote 7 rows" in result.stdout
    assert_same(fl.open(tmp_path / "out"), photos.map(T.Resize((8, 9))))


@WRITERS
def test_bad_arguments_are_named(write, photos, tmp_path):
    with pytest.raises(NotADirectoryError, match="into a folder"):
        write(photos, tmp_path / "out.parquet")
    with pytest.raises(fl.DataError, match="no rows"):
        write(photos.select([]), tmp_path / "out")
    with pytest.raises(fl.DataError, match="encode needs"):
        write(photos.map(T.ToTensor()), tmp_path / "out", encode="jpeg")
