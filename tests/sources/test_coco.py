import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from support import reference, shared
from typer.testing import CliRunner

import feedline as fl
from feedline import transforms as T
from feedline.tools.cli import app
from feedline.tools.data import DataArgument

HEIGHT, WIDTH = 13, 17
SQUARE = [2, 3, 8, 3, 8, 9, 2, 9]
CATEGORIES = [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}]


def image(id=1, name="a.png", **more):
    return {"id": id, "file_name": name, "height": HEIGHT, "width": WIDTH, **more}


def thing(**more):
    return {"id": 5, "image_id": 1, "category_id": 7, "bbox": [2, 3, 6, 6], "segmentation": [SQUARE], **more}


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / name)


def document(file, annotations=None, images=None, categories=CATEGORIES):
    annotations = [thing()] if annotations is None else annotations
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        json.dumps({"images": images or [image()], "annotations": annotations, "categories": categories})
    )
    return file


@pytest.fixture
def opened(tmp_path):
    """Opens a file with these entries, beside the images `files`."""

    def opened(annotations=None, images=None, categories=CATEGORIES, files=("a.png",), **options):
        pictures(tmp_path / "images", *files)
        file = document(tmp_path / "file.json", annotations, images, categories)
        return fl.coco(tmp_path / "images", file, **options)

    return opened


def objects(dataset, row=0):
    return dataset.keep("objects")[row]["objects"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' own
@pytest.mark.parametrize(
    ("folder", "file"),
    [
        ("coco-tiny/train2017", "coco-tiny/annotations/instances_train2017.json"),
        ("roboflow-coco-polygons/valid", "roboflow-coco-polygons/valid/_annotations.coco.json"),
    ],
)
def test_real_files_are_read_as_pycocotools_reads_them(folder, file):
    theirs = reference("pycocotools.coco").COCO(shared(f"data/dense/{file}"))
    with warnings.catch_warnings(action="ignore"):
        dataset = fl.coco(
            shared(f"data/dense/{folder}"), shared(f"data/dense/{file}"), masks=True, crowds=True
        )
    assert dataset.keep("image_id").arrays()["image_id"].tolist() == [*theirs.imgs]
    assert dataset.classes == [theirs.cats[each]["name"] for each in dataset.category_ids]
    for row, (image_id, entry) in enumerate(theirs.imgs.items()):
        ours, expected = (
            objects(dataset, row),
            [each for each in theirs.imgToAnns[image_id] if min(each["bbox"][2:])],
        )
        assert [dataset.category_ids[label] for label in ours["labels"]] == [
            each["category_id"] for each in expected
        ]
        assert ours["iscrowd"].tolist() == [each["iscrowd"] for each in expected]
        assert_allclose(ours["area"], [each["area"] for each in expected], rtol=1e-6)
        boxes = np.reshape([each["bbox"] for each in expected], (-1, 2, 2)).cumsum(axis=1)
        assert_allclose(
            ours["boxes"], boxes.clip(0, [entry["width"], entry["height"]]).reshape(-1, 4), atol=1e-3
        )
        for mask, each in zip(ours["masks"], expected, strict=True):
            if each["iscrowd"]:
                assert_array_equal(mask, theirs.annToMask(each))
            elif row < 12:
                assert_only_edges_differ(mask, theirs.annToMask(each), each["segmentation"])


def assert_only_edges_differ(ours, theirs, rings):
    """Each pixel that differs has its centre within half a pixel of the polygon."""
    centres = np.argwhere(ours != theirs)[:, None, ::-1] + 0.5
    starts = np.concatenate([np.reshape(ring, (-1, 2)) for ring in rings])
    edges = np.concatenate([np.roll(np.reshape(ring, (-1, 2)), -1, axis=0) for ring in rings]) - starts
    along = (((centres - starts) * edges).sum(axis=2) / np.maximum((edges**2).sum(axis=1), 1e-9)).clip(0, 1)
    assert (np.linalg.norm(centres - starts - along[..., None] * edges, axis=2).min(axis=1) < 0.5).all()


def test_real_keypoints_and_their_pairs():
    file = shared("data/dense/coco-tiny/annotations/person_keypoints_val2017.json")
    dataset = fl.coco(shared("data/dense/coco-tiny/val2017"), file, keypoints=True)
    content = json.loads(file.read_text())
    flipped, seen = dataset.map(T.RandomHorizontalFlip(1.0)), 0
    for row, entry in enumerate(content["images"]):
        own = [
            each for each in content["annotations"] if each["image_id"] == entry["id"] and not each["iscrowd"]
        ]
        expected = np.reshape([each["keypoints"] for each in own], (-1, 17, 3))
        assert_array_equal(objects(dataset, row)["keypoints"], expected)
        swapped = expected[:, [0, *(number + (1 if number % 2 else -1) for number in range(1, 17))]]
        x = objects(flipped, row)["keypoints"][..., 0]
        assert_array_equal(x, np.where(swapped[..., 2], entry["width"] - swapped[..., 0], 0))
        seen += np.count_nonzero(x)
    assert seen > 100


def test_both_kinds_of_rle_are_exact_among_polygons(opened):
    rng, code = np.random.default_rng(0), reference("pycocotools.mask")
    blobs = ndimage.uniform_filter(rng.random((3, HEIGHT, WIDTH)), (0, 5, 5)) > 0.5
    masks = np.uint8([*blobs, rng.random((HEIGHT, WIDTH)) < 0.5, np.ones((HEIGHT, WIDTH))])
    entries = []
    for mask in masks:
        changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0, append=2))
        for counts in (
            code.encode(np.asfortranarray(mask))["counts"].decode(),
            np.diff(changes, prepend=0).tolist(),
        ):
            entries.append(thing(image_id=2, segmentation={"size": [HEIGHT, WIDTH], "counts": counts}))
        entries += [thing(image_id=2), thing()]
    dataset = opened(entries, [image(), image(2, "b.png", height=None)], files=["a.png", "b.png"], masks=True)
    square = np.pad(np.ones((6, 6)), [(3, 4), (2, 9)])
    for each in dataset, pickle.loads(pickle.dumps(dataset)), dataset.cache():
        first, second = next(iter(fl.Loader(each, 2, workers=0)))["objects"]
        assert_array_equal(first["masks"], [square] * 5)
        assert_array_equal(second["masks"], [made for mask in masks for made in (mask, mask, square)])


def test_polygons_numbers_are_pythons_in_every_spelling(tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(1100, 2, 6)) * 10.0 ** rng.integers(-9, 6, (1100, 2, 6))
    spellings = ["{!r}", "{:.2f}", "{:.0f}", "{:.3E}", "\r\n\t{:.30f} ", "{:e}"]
    texts = [str([[*map(str.format, spellings, ring)] for ring in rings]) for rings in numbers.tolist()]
    texts = [text.replace("'", "").replace(r"\r\n\t", "\r\n\t") for text in texts]
    file = document(
        tmp_path / "file.json", [thing(segmentation="?")] * len(texts) + [thing(segmentation=None)]
    )
    file.write_text(file.read_text().replace('"?"', "%s") % tuple(texts))
    pictures(tmp_path, "a.png")
    outlines = fl.coco(tmp_path, file, masks=True)._pipeline.source.objects.polygons
    assert_array_equal(outlines.points.ravel(), [*np.float32([*map(json.loads, texts)]).ravel(), *SQUARE])
    assert outlines.starts.tolist() == [*range(0, 2201, 2), 2201]


def rle(counts, size=(HEIGHT, WIDTH)):
    return {"segmentation": {"size": size, "counts": counts}}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"bbox": [2, 3, -1, 4]}, "negative"),
        ({"bbox": [2, 3, float("nan"), 4]}, "Expected `float`"),
        ({"bbox": [2, 3, 1e300, 4]}, "its bbox is"),
        ({"bbox": [2, 3, 4, 4, 0.5]}, "oriented boxes"),
        ({"bbox": None, "segmentation": [], "keypoints": []}, "no bbox"),
        ({"category_id": 4}, "category_id is 4, but the categories are 7, 3"),
        ({"category_id": None}, "category_id is None"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "in pairs"),
        ({"segmentation": [1, 2, 3, 4, 5, [6]]}, "neither polygons nor RLE"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e99]]}, "has the number inf"),
        ({"segmentation": [[1, 2, 3, 4, 5, None]]}, "neither polygons nor RLE"),
        ({"segmentation": [[[1, 2], [3, 4], [5, 6]]]}, "neither polygons nor RLE"),
        ({"segmentation": "mask.png"}, "neither polygons nor RLE"),
        (rle([220, 2]), "covers 222 pixels"),
        (rle([220]), "covers 220 pixels"),
        (rle([222, -1]), "neither polygons nor RLE"),
        (rle([221], (WIDTH, HEIGHT)), r"size \[17, 13\]"),
        (rle([], (1 << 20, 1 << 20)), "may have 1 to"),
        (rle("b'm6'"), "damaged"),
        (rle("m6o"), "damaged"),
        (rle("n6O"), "damaged"),
        (rle("o" * 20 + "0"), "damaged"),
        ({"keypoints": [1, 2, 2, 4]}, "4 numbers"),
        ({"keypoints": [[1, 2, 2]]}, "flat list"),
        ({"keypoints": [1, "inf", 2]}, "has the keypoint"),
    ],
)
def test_an_impossible_annotation_is_named(opened, wrong, message):
    sound = thing(keypoints=[3, 4, 2])
    with pytest.raises(fl.DataError, match=rf"file.json: annotation 99 of image 1 \(a.png\): .*{message}"):
        opened([sound, sound | {"id": 99, **wrong}, sound], masks=True, keypoints=True)


def test_masks_and_keypoints_are_not_read_unless_they_are_wanted(opened):
    assert [*objects(opened([thing(segmentation="?", keypoints="?")]))] == [
        "area",
        "boxes",
        "iscrowd",
        "labels",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 0.5}], "list of results"),
        ({"images": [image()], "annotations": [{"image_id": 1, "segments_info": []}]}, "panoptic"),
        ({"shapes": [], "imagePath": "a.png"}, "export it as COCO"),
        ({"images": [{"id": 1}]}, r"`file_name` - at `\$.images\[0\]`"),
        ({"images": []}, "no images"),
        ({"images": [image(), image("1")]}, "both have the id"),
        (
            {"images": [image()], "annotations": [thing(image_id=2)], "categories": CATEGORIES},
            "image 2: no image has",
        ),
        (
            {"images": [image()], "categories": [*CATEGORIES, {"id": 3, "name": "cow"}]},
            "both 'cat' and 'cow'",
        ),
        ('{"images": [{"id": 1', "ends too soon"),
        ('{"images": [],\n}', "line [12]"),
        ('{"info": ' + "[" * 100_000, "not JSON"),
        ("", "empty"),
        ("PK\x03\x04", "Extract it"),
    ],
    ids=lambda given: given[:20] if isinstance(given, str) else "",
)
def test_other_files_are_refused(tmp_path, content, message):
    pictures(tmp_path, "a.png")
    (tmp_path / "file.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(fl.DataError, match=f"file.json: .*{message}"):
        fl.coco(tmp_path, tmp_path / "file.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_and_python_write_it(tmp_path, encoding):
    pictures(tmp_path, "a.png")
    content = {
        "images": [image()],
        "annotations": [thing(area=np.nan)],
        "categories": [{"id": 7, "name": "café"}],
    }
    (tmp_path / "file.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    if encoding == "cp1252":
        with pytest.raises(fl.DataError, match="file.json: line 1 is not UTF-8.*encoding="):
            fl.open(tmp_path)
    dataset = fl.open(tmp_path, encoding=encoding if encoding == "cp1252" else None)
    assert (dataset.classes, objects(dataset)["area"].tolist()) == (["café"], [36])


def test_what_is_left_out_is_counted_in_one_warning(opened):
    entries = [
        thing(bbox=[2, 3, 15.4, 6]),
        thing(id=10, bbox=[2, 3, 30, 6], segmentation=[[1, 1, 5, 5]]),
        thing(id=11, bbox=[2, 3, 0, 6]),
        thing(id=12, bbox=[20, 3, 2, 6]),
        thing(id=13, iscrowd=True),
        thing(id=14, category_id=3),
        thing(image_id=2),
    ]
    options = {"files": ["a.png", "c.png"], "masks": True, "classes": ["dog"], "missing": "skip"}
    with pytest.warns(UserWarning, match="file.json") as caught:
        dataset = opened(entries, [image(2, "gone.png"), image()], **options)
    (warning,) = caught
    lines = str(warning.message).splitlines()[1:]
    expected = [f"annotation {id} of image 1 (a.png)" for id in (11, 12, 10)]
    assert [(line.split()[0], line.partition(": first ")[2]) for line in lines] == [
        ("1", each) for each in expected
    ]
    assert len(dataset) == 1
    assert objects(dataset)["boxes"].tolist() == [[2, 3, WIDTH, 9]] * 2
    assert objects(dataset)["masks"].sum(axis=(1, 2)).tolist() == [36, 90]


def test_a_few_crowds_go_quietly_unless_they_are_cvats_brush_masks(opened):
    entries = [thing()] * 20 + [thing(iscrowd=1)]
    assert len(objects(opened(entries))["boxes"]) == 20
    assert objects(opened(entries, crowds=True))["iscrowd"].tolist() == [0] * 20 + [1]
    from_cvat = opened([each | {"attributes": {"occluded": False}} for each in entries])
    assert objects(from_cvat)["iscrowd"].tolist() == [0] * 21
    with pytest.raises(fl.DataError, match="none would be left.*crowds=True"):
        opened(entries[-1:])


@pytest.mark.parametrize(
    ("options", "classes", "ids", "label"),
    [
        ({}, ["cat", "dog"], [3, 7], 1),
        ({"background": True}, ["background", "cat", "dog"], [-1, 3, 7], 2),
        ({"classes": ["dog", "cow", "cat"]}, ["dog", "cow", "cat"], [7, -1, 3], 0),
        ({"classes": ["dog"], "background": True}, ["background", "dog"], [-1, 7], 1),
        ({"classes": ["background", "dog"], "background": True}, ["background", "dog"], [-1, 7], 1),
        (
            {"classes": "ids"},
            ["N/A"] * 3 + ["cat"] + ["N/A"] * 3 + ["dog"],
            [-1, -1, -1, 3, -1, -1, -1, 7],
            7,
        ),
    ],
)
def test_numbering(opened, options, classes, ids, label):
    dataset = opened(**options)
    assert (dataset.classes, dataset.category_ids, objects(dataset)["labels"].tolist()) == (
        classes,
        ids,
        [label],
    )
    assert opened(classes=classes).category_ids == ids
    again = fl.from_json(dataset.to_json())
    assert (again, again.category_ids) == (dataset, ids)


def test_category_ids_last_as_long_as_the_classes(opened):
    dataset = opened()
    later = dataset.concat(dataset).select([1]).cache().map(T.Resize(8)).keep(["image", "objects"])
    assert pickle.loads(pickle.dumps(later.with_classes(["Katze", "Hund"]))).category_ids == [3, 7]
    assert dataset.with_classes(["a", "b", "c"]).category_ids is None
    other = opened(categories=[{"id": 7, "name": "dog"}, {"id": 1, "name": "cat"}])
    assert (dataset.concat(other).classes, dataset.concat(other).category_ids) == (["cat", "dog"], None)
    assert fl.from_arrays({"label": np.arange(2)}).with_classes(["a", "b"]).category_ids is None


def test_classes_last_until_a_function_renumbers_the_objects(opened):
    dataset = opened([thing(), thing(category_id=3), thing(image_id=2)], [image(), image(2)])
    fewer = dataset.map(lambda found: {name: each[1:] for name, each in found.items()}, "objects")
    assert (fewer.classes, fewer.category_ids) == (["cat", "dog"], [3, 7])
    assert dataset.map(lambda number: number + 1, "image_id").category_ids == [3, 7]
    for renumber in np.negative, lambda labels: 1 - labels:
        other = dataset.map(
            lambda found, change=renumber: found | {"labels": change(found["labels"])}, "objects"
        )
        assert (other.classes, other.category_ids) == (None, None)


def test_check_reports_files_without_partners(tmp_path):
    pictures(tmp_path, "images/a.png", "images/b.png", "images/extra.png")
    document(tmp_path / "train.json", images=[image(), image(2, "gone.png")])
    document(tmp_path / "val.json", images=[image(1, "b.png")])
    report = json.loads(CliRunner().invoke(app, ["check", str(tmp_path), "--json"]).stdout)
    names = {kind: [Path(each["path"]).name for each in report[kind]] for kind in ("unreadable", "unpaired")}
    assert (names, report["rows"]) == (
        {"unreadable": ["gone.png"], "unpaired": ["extra.png"]},
        {"train": 1, "val": 1},
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"classes": "dog"}, ValueError, '"ids" or a list'),
        ({"classes": ["dog", "dog"]}, ValueError, "repeats 'dog'"),
        ({"classes": ["Dog"]}, fl.DataError, "its categories are 'cat', 'dog'"),
        ({"masks": "yes"}, TypeError, "masks must be"),
        ({"flip_pairs": [(0, 1)]}, ValueError, "keypoints=True"),
        ({"keypoints": True}, fl.DataError, "no keypoints"),
        ({"masks": True, "annotations": [thing(segmentation=[])]}, fl.DataError, "masks=False"),
        ({"files": ["b.png"]}, FileNotFoundError, "such as 'a.png', and found none. It holds 'b.png'"),
        (
            {"categories": [*CATEGORIES, {"id": 0, "name": "cow"}], "classes": "ids", "background": True},
            fl.DataError,
            "gives to 'cow'",
        ),
    ],
)
def test_arguments_that_do_not_fit_are_refused(opened, options, error, message):
    with pytest.raises(error, match=message):
        opened(**options)


def test_only_roboflows_dummy_is_dropped(opened):
    dummy, real = (
        {"id": 0, "name": "dog", "supercategory": "none"},
        {"id": 7, "name": "dog", "supercategory": "dog"},
    )
    assert opened(categories=[dummy, real]).category_ids == [7]
    assert opened([thing(category_id=0)], categories=[dummy, real]).category_ids == [0, 7]
    assert opened(categories=[dummy, real | {"supercategory": "none"}]).category_ids == [0, 7]


def test_labelmes_background_is_label_0(opened):
    categories = [{"id": 0, "name": "_background_", "supercategory": None}, CATEGORIES[0]]
    for classes in None, "ids":
        dataset = opened(categories=categories, background=True, classes=classes)
        assert (dataset.classes[0], dataset.category_ids[0]) == ("_background_", 0)


def test_vias_export(opened):
    entry = {"id": 0, "image_id": "27", "segmentation": SQUARE, "bbox": [2, 3, 6, 6]}
    dataset = opened([entry], [image(27)], [], masks=True)
    assert (dataset.classes, dataset[0]["image_id"], objects(dataset)["masks"].sum()) == (["object"], 27, 36)


def test_whole_numbers_as_pandas_writes_them(opened):
    dataset = opened([thing(image_id=1.0, category_id=7.0, iscrowd=0.0)], [image(1.0)])
    assert (dataset[0]["image_id"].dtype, objects(dataset)["labels"].tolist()) == (np.int64, [1])


def test_ids_of_text_numbers_as_text_and_a_box_from_its_polygon(opened):
    dataset = opened([thing(image_id="é", category_id="7", bbox=[], iscrowd="0")], [image("é", width=17.0)])
    assert (dataset[0]["image_id"], objects(dataset)["boxes"].tolist()) == ("é", [[2, 3, 8, 9]])


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["LeftEye", "upright", "RightEye"], [2, 1, 0]),
        (["paw_l", "paw_r", "tail"], [1, 0, 2]),
        (["left_eye", "right_eye", "left_ear"], None),
        (["1", "2", "3"], None),
    ],
)
def test_flip_pairs_come_from_names_or_are_unknown(opened, names, order):
    given = [thing(keypoints=[1, 1, 2, 1, 2, 2, 1, 3, 2]), thing(category_id=3)]
    categories, flip = [CATEGORIES[0] | {"keypoints": names}, CATEGORIES[1]], T.RandomHorizontalFlip(1.0)
    dataset = opened(given, categories=categories, keypoints=True)
    if order is None:
        with pytest.raises(fl.DataError, match="flip_pairs"):
            dataset.map(flip)
        dataset, order = opened(given, categories=categories, keypoints=True, flip_pairs=[(1, 2)]), [0, 2, 1]
    points = objects(fl.from_json(dataset.to_json()).map(flip))["keypoints"]
    assert points[..., 1].tolist() == [[each + 1 for each in order], [0, 0, 0]]


def test_names_from_another_machine_find_their_files(opened, tmp_path):
    names = ["..\\..\\label-studio\\upload\\1\\a.png", "C:\\set\\x\\b.png", "y\\b.png"]
    files = ["a.png", "x/b.png", "y/b.png"]
    dataset = opened(images=[image(*each) for each in enumerate(names)], files=files)
    assert dataset.keep("path").arrays()["path"] == [str(tmp_path / "images" / name) for name in files]
    listed = fl.coco([tmp_path / "images" / name for name in files], tmp_path / "file.json")
    assert_array_equal(listed.keep("path").arrays()["path"], dataset.keep("path").arrays()["path"])
    with pytest.raises(fl.DataError, match="z/a.png: file.json lists it"):
        opened(images=[image(), image(2, "z/a.png")])
    with pytest.raises(fl.DataError, match="'b.png', which could be 'x/b.png', 'y/b.png'"):
        opened(images=[image(1, "b.png")])
    with pytest.raises(fl.DataError, match="'a.png' could be any of the images 'p/a.png', 'q/a.png'"):
        opened(images=[image(1, "p/a.png"), image(2, "q/a.png")])


def test_a_stated_size_that_exif_explains(opened, tmp_path):
    dataset, exif = opened(images=[image(1, "a.jpg")], files=["a.jpg"]), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "images/a.jpg", exif=exif)
    with pytest.raises(fl.DataError, match="a.jpg.*apply_exif=False"):
        dataset[0]
    assert objects(dataset.map(T.Decode(apply_exif=False)))["boxes"].tolist() == [[2, 3, 8, 9]]


LAYOUTS = {
    "official": {
        "train": ("annotations/instances_train2017.json", "train2017"),
        "val": ("annotations/instances_val2017.json", "val2017"),
    },
    "roboflow": {
        "train": ("train/_annotations.coco.json", "train"),
        "val": ("valid/_annotations.coco.json", "valid"),
    },
    "cvat": {None: ("annotations/instances_default.json", "images/default")},
    "cvat with subsets": {
        "train": ("annotations/instances_Train.json", "images/Train"),
        "test": ("annotations/instances_Test.json", "images/Test"),
    },
    "label studio": {None: ("result.json", "images")},
    "labelme": {None: ("annotations.json", "JPEGImages")},
    "unzipped": {"train": ("set/train.json", "set/images"), "val": ("set/val.json", "set/images")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_open_finds_each_layout(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    top, parts = tmp_path / "data", LAYOUTS[layout]
    for split, (file, folder) in parts.items():
        pictures(top / folder, f"{split}.png")
        document(
            top / file,
            images=[image(1, f"JPEGImages/{split}.png" if layout == "labelme" else f"{split}.png")],
        )
    if layout == "official":
        document(top / "annotations/person_keypoints_val2017.json")
        pictures(top / "test2017", "a.png")
    if layout == "labelme":
        pictures(top / "Visualization", "None.png")
    assert DataArgument("data").survey() == ("COCO", {split or "all": split for split in parts})
    for split, (file, folder) in parts.items():
        expected = fl.coco(f"data/{folder}", f"data/{file}")
        assert fl.open("data", split) == DataArgument(f"data/{file}").open(None) == expected
    assert len(fl.open("data", "all")) == len(parts)
    if layout == "official":
        assert [*fl.open("data", "test").columns] == ["image", "path"]
    else:
        with pytest.raises(FileNotFoundError, match="Looked for the split"):
            fl.open("data", "val" if "val" not in parts else "test")
    (tmp_path / "saved.json").write_text(expected.to_json())
    assert DataArgument("saved.json").open(None) == expected


def test_open_does_not_choose_between_readings(tmp_path):
    pictures(tmp_path, "masks/images/a.png", "masks/masks/a.png", "boxes/images/a.png")
    for name in "masks/boxes.json", "boxes/one.json", "boxes/two.json":
        document(tmp_path / name)
    Image.new("L", (WIDTH, HEIGHT), 1).save(tmp_path / "masks/masks/a.png")
    assert "mask" in fl.open(tmp_path / "masks").columns
    with pytest.raises(fl.DataError, match=r"(?s)fl.coco\(.*one.json.*fl.coco\(.*two.json"):
        fl.open(tmp_path / "boxes")
    assert "objects" in fl.open(tmp_path / "boxes/two.json").columns


def test_the_file_of_a_split_comes_before_the_one_that_it_was_cut_from(tmp_path):
    pictures(tmp_path, "images/a.png", "images/b.png", "images/c.png")
    for stem, names in {"all": "abc", "trainval": "ab", "train": "a", "val": "b"}.items():
        document(tmp_path / f"{stem}.json", [], [image(name, f"{name}.png") for name in names])
    assert [[row["image_id"] for row in fl.open(tmp_path, split)] for split in ("train", "val")] == [
        ["a"],
        ["b"],
    ]


def test_a_classification_set_in_cocos_form_keeps_its_class_folders(tmp_path):
    pictures(tmp_path, "train/cat/a.png", "train/dog/b.png")
    document(tmp_path / "train.json", [{"image_id": 1, "category_id": 3}], [image(1, "train/cat/a.png")])
    assert [row["label"] for row in fl.open(tmp_path)] == [0, 1]


@pytest.mark.parametrize(
    ("entry", "box"),
    [
        ({"bbox": None, **rle([2 * HEIGHT + 3, 4, HEIGHT - 4, 5, 14 * HEIGHT - 8])}, [2, 3, 4, 8]),
        ({"bbox": None, "segmentation": None, "keypoints": [2, 3, 2, 0, 0, 0, 9, 5, 1]}, [2, 3, 9, 5]),
        ({"bbox": None, "segmentation": None, "keypoints": [2, 3, 2]}, [1.5, 2.5, 2.5, 3.5]),
        ({"bbox": [2, 3, 8, 9]}, [2, 3, 8, 9]),
        ({"bbox": [2, 3, 8, 9], "segmentation": None, "area": 36}, [2, 3, 8, 9]),
        ({"bbox": [2, 3, 8, 9], "segmentation": None, "area": 72}, [2, 3, 10, 12]),
    ],
)
def test_boxes_that_are_absent_or_are_corners(opened, entry, box):
    assert objects(opened([thing(**entry)]))["boxes"].tolist() == [box]


def test_a_missing_frame_is_not_taken_from_another_video(opened):
    images = [image(1, "one/a.png"), image(2, "one/b.png")]
    assert len(opened(images=images, files=["one/a.png", "two/b.png"], missing="skip")) == 1


@pytest.mark.parametrize("degrees", [0, 30, 90, 200.5])
def test_cvats_rotated_boxes_are_enclosed(opened, degrees):
    corners = (np.array([-3 - 1j, 3 - 1j, 3 + 1j, -3 + 1j]) * np.exp(1j * np.radians(degrees))) + 8 + 6j
    expected = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    turned = thing(bbox=[5, 5, 6, 2], attributes={"rotation": degrees})
    assert_allclose(objects(opened([turned]))["boxes"], [expected], atol=1e-4)


def test_shares_are_not_taken_for_pixels(opened):
    with pytest.raises(fl.DataError, match="file.json.*annotation 5 .*shares of the image"):
        opened([thing(bbox=[0.5, 0.75, 0.25, 0.5])])


def test_lvis_names_its_images_by_their_urls(opened):
    entry = {"id": 1, "height": HEIGHT, "width": WIDTH, "coco_url": "http://127.0.0.1/val2017/a.png"}
    assert Path(opened(images=[entry])[0]["path"]).name == "a.png"


def test_boxes_that_mostly_lie_outside_are_refused(opened):
    with pytest.raises(fl.DataError, match="most boxes reach far outside"):
        opened([thing(bbox=[10, 8, 15, 12], segmentation=None)] * 4)
