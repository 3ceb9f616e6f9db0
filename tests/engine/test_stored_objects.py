"""Objects in JSON, MindRecord and a cache's files."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, assert_same, reference, shared
from support.commanding import Commands
from support.mindrecords import edit_header
from support.painted import samples, scenes

import feedline as fl
from feedline import transforms as T
from feedline.batch.buffers import Buffers
from feedline.io.append_log import get_cache_paths
from feedline.io.cache import CellStore
from feedline.targets import Objects

MOVES = [T.RandomHorizontalFlip(), T.RandomRotation(30), T.Mosaic(71)]
NAMES = [str(number) for number in range(64)]


def moved(dataset):
    return samples(dataset.map(MOVES))


def small():
    """What tests/stored holds. It draws nothing at random."""
    mask = np.tri(9, 11, dtype=np.uint8)
    one = {
        "boxes": [[0, 0, 9, 9]],
        "labels": [1],
        "masks": [mask],
        "keypoints": [[(1, 2, 2), (3, 4, 1)]],
        "crowd": [True],
    }
    two = {name: values * 2 for name, values in one.items()} | {
        "labels": [0, 1],
        "masks": [mask.T[:9, :1] * mask, 1 - mask],
    }
    rows = {
        "image": np.arange(3 * 9 * 11 * 3).reshape(3, 9, 11, 3).astype(np.uint8),
        "objects": [one, {}, two],
    }
    return fl.from_arrays(rows, classes=["a", "b"]).with_targets(objects=Objects("xyxy", flip_pairs=[(0, 1)]))


@pytest.mark.parametrize("source", [fl.mindrecord, fl.open])
@pytest.mark.parametrize("make", [small, lambda: scenes().map(T.Pad(1)).with_classes(NAMES)])
def test_objects_survive_mindrecord(tmp_path, source, make):
    fl.write_mindrecord(dataset := make(), tmp_path / "a", shards=2)
    stored = source(tmp_path / "a")
    assert (stored.columns, stored.classes) == (dataset.columns, dataset.classes)
    assert_same(moved(stored), moved(dataset))


def test_masks_are_stored_as_outlines_and_fields_as_columns(tmp_path):
    fl.write_mindrecord(scenes(), tmp_path / "a")
    stored = fl.mindrecord(tmp_path / "a", columns=["objects.labels", "objects.masks.points"])[3]
    assert stored["objects.masks.points"].shape == (3 * 4, 2)
    assert_same(stored["objects.labels"], scenes()[3]["objects"]["labels"])


@pytest.mark.parametrize("columns", [None, ["objects"], ["objects", "image"]])
def test_the_format_and_an_instance_map_are_kept(tmp_path, columns):
    dataset = (
        scenes().map(T.InstanceMap(2), "objects", "numbers").map(T.ConvertBoundingBoxFormat("cxcywh", True))
    )
    expected = dataset.keep(columns) if columns else dataset
    fl.write_mindrecord(dataset, tmp_path / "all")
    fl.write_mindrecord(expected, tmp_path / "some")
    for stored in fl.mindrecord(tmp_path / "all", columns=columns), fl.open(tmp_path / "some"):
        assert_same(samples(stored), samples(expected))
    with pytest.raises(fl.DataError, match="'numbers' behind"):
        fl.open(tmp_path / "all").map(T.SanitizeBoundingBoxes())


def test_the_stored_mindrecord():
    assert_same(moved(fl.mindrecord(ROOT / "tests/stored/objects-2.mindrecord")), moved(small()))


def test_the_stored_cache(tmp_path):
    paths = get_cache_paths(shutil.copytree(ROOT / "tests/stored/cache-v1", tmp_path / "copy"), "objects")
    store = CellStore(paths, small().keep("objects").columns, 3, max_bytes=0, salt=1)
    assert store.has_rows("objects", np.arange(3)).all()
    found = store.get("objects", np.arange(3)).values.to_dicts(Buffers())
    assert_same(found, [each["objects"] for each in small()])


@pytest.mark.parametrize(
    "change",
    [
        {"boxes": "objects.labels"},
        {"masks.points": "objects.boxes"},
        {"masks": "objects.labels"},
        {"masks.rings": "objects.masks"},
    ],
)
def test_damaged_objects(tmp_path, change):
    def edit(header):
        arguments = header["feedline"]["targets"][0]["arguments"]
        arguments["fields"] = dict(arguments["fields"]) | change

    (path,) = fl.write_mindrecord(small(), tmp_path / "a.mindrecord")
    edit_header(path, edit)
    with pytest.raises(fl.DataError, match=r"a.mindrecord.*damaged"):
        samples(fl.mindrecord(path))


def test_json(tmp_path):
    fl.write_mindrecord(scenes(flip_pairs=None), tmp_path / "a")
    steps = [
        T.ByEpoch({0: [T.Mosaic(71), T.Blend(), T.CopyPaste()], 1: T.Letterbox(71)}),
        T.RandomHSV(),
        T.RandomHorizontalFlip(),
        T.RandomIoUCrop(),
        T.SetClampingMode("hard"),
        T.ClampBoundingBoxes(),
        T.BoxesFromMasks(),
        T.SanitizeBoundingBoxes(2, min_visibility=0.1, max_aspect=9),
        T.SanitizeKeyPoints(),
        T.InstanceMap(2),
        T.ConvertBoundingBoxFormat("CXCYWH", normalize=True),
    ]
    tied = fl.open(tmp_path / "a").with_targets(objects=Objects("xyxy", flip_pairs=[(0, 1)]))
    dataset, schema = tied.map(steps), json.loads((ROOT / "src/feedline/schema.json").read_text())
    for text in dataset.to_json(), T.Compose(steps).to_json():
        reference("jsonschema").validate(json.loads(text), schema)
    assert fl.from_json(dataset.to_json()) == dataset
    for same in fl.from_json(dataset.to_json()), tied.map(T.from_json(T.Compose(steps).to_json())):
        for epoch in 0, 1:
            assert_same(samples(same, epoch=epoch), samples(dataset, epoch=epoch))


def test_dicts_in_json(tmp_path):
    fl.write_mindrecord(scenes(3).keep("image"), tmp_path / "a")
    rows = [{"boxes": np.array([[1.0, 2, 3, 4]])}, {}, {"boxes": [[5, 6, 7, 8]]}]
    dataset = fl.open(tmp_path / "a").with_columns(objects=rows).with_targets(objects=Objects("xywh"))
    assert fl.from_json(dataset.to_json()) == dataset
    assert_same(moved(fl.from_json(dataset.to_json())), moved(dataset))


class TestConvert(Commands):
    @pytest.mark.parametrize(
        ("options", "step"), [([], T.Pad(0)), (["--resize", "41", "--encode", "png"], T.Resize(41))]
    )
    def test_objects_follow(self, options, step):
        fl.write_mindrecord(scenes(), "a")
        assert self.feedline("convert", "a", "b", *options).status == 0
        assert_same(moved(fl.open("b")), moved(scenes().map(step)))

    def test_coco_keeps_its_files_classes_and_ids(self):
        folder = shared("data/dense/roboflow-coco-polygons")
        self.feedline("convert", folder, "a", "--split", "val", "--shards", "2")
        self.feedline("convert", "a", "b")
        source, stored = fl.open(folder, "val"), fl.open("b")
        assert source.category_ids
        assert (stored.classes, stored.category_ids) == (source.classes, source.category_ids)
        assert_same(stored[1], source[1])
