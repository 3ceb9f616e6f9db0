"""Objects that users declare: in dicts, in torchvision's Datasets and in Hugging Face's Parquet files."""

import json
import pickle

import numpy as np
import pytest
from support import assert_same, noise, reference
from support.painted import FLIP_PAIRS, samples, scene, scenes

import feedline as fl
from feedline import transforms as T
from feedline.targets import Objects

ROWS = samples(scenes())
IMAGES, DICTS = ([row[name] for row in ROWS] for name in ("image", "objects"))
MOVES = [T.RandomHorizontalFlip(), T.RandomCrop((81, 87), padding=7, pad_if_needed=True)]
BOX = [[1, 2, 5, 7]]


def moved(dataset, *fields, **options):
    found = [each["objects"] for each in samples(dataset.map(MOVES), **options)]
    return [{name: each[name] for name in fields or each} for each in found]


def declared(rows, *arguments, **keywords):
    columns = {"image": noise(len(rows), 9, 11, 3), "objects": rows}
    return fl.from_arrays(columns).with_targets(objects=Objects(*arguments or ["xyxy"], **keywords))


@pytest.mark.parametrize(
    "source",
    [
        lambda: fl.from_arrays({"image": IMAGES, "objects": DICTS}),
        lambda: fl.from_arrays({"image": IMAGES}).with_columns(objects=DICTS),
        lambda: fl.from_sequence([*zip(IMAGES, DICTS, strict=True)]),
        lambda: fl.from_sequence(ROWS, ["image", "objects"]),
    ],
)
def test_dicts_move_as_a_sources_objects_do(source, tmp_path):
    dataset = source().with_targets(objects=Objects("xyxy", flip_pairs=FLIP_PAIRS))
    assert list(dataset.columns) == ["image", "objects"]
    for same in dataset, pickle.loads(pickle.dumps(dataset)), dataset.cache(tmp_path):
        assert_same(
            moved(same, "boxes", "labels", "keypoints"), moved(scenes(), "boxes", "labels", "keypoints")
        )
    assert_same([each["objects"] for each in samples(dataset, workers=2)], DICTS)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("normalized", [False, True])
def test_formats(box_format, normalized):
    boxes = {"xyxy": [1, 2, 5, 7], "xywh": [1, 2, 4, 5], "cxcywh": [3, 4.5, 4, 5]}[box_format]
    sides, masks = np.array([11, 9] if normalized else [1, 1]), noise(1, 9, 11) > 99
    row = {"boxes": [boxes / np.tile(sides, 2)], "keypoints": [[(3, 4) / sides, (np.nan, 0)]], "masks": masks}
    found = declared([row, {}], box_format, normalized=normalized)[0]["objects"]
    np.testing.assert_allclose(found["boxes"], BOX, atol=1e-5)
    np.testing.assert_allclose(found["keypoints"], [[[3, 4, 2], [0, 0, 0]]], atol=1e-5)
    assert_same(found["masks"], masks.astype(np.uint8))


def test_the_penn_fudan_tutorials_dataset():
    torch, tv_tensors = reference("torch"), reference("torchvision.tv_tensors")
    rows = [
        (
            tv_tensors.Image(image.transpose(2, 0, 1)),
            {
                "boxes": tv_tensors.BoundingBoxes(each["boxes"], format="XYXY", canvas_size=image.shape[:2]),
                "masks": tv_tensors.Mask(each["masks"]),
                "labels": torch.tensor(each["labels"]),
                "image_id": row,
                "iscrowd": torch.zeros(len(each["boxes"]), dtype=torch.int64),
            },
        )
        for row, (image, each) in enumerate(zip(IMAGES, DICTS, strict=True))
    ]
    dataset = fl.from_sequence(rows, ("image", "target"))
    tied = dataset.with_targets(objects=Objects("xyxy"))
    assert [each["image_id"] for each in samples(tied)] == [*range(10)]
    assert list(tied.columns["objects"].fields) == ["boxes", "iscrowd", "labels", "masks"]
    assert_same(moved(tied, "boxes", "masks"), moved(scenes(), "boxes", "masks"))
    with pytest.raises(fl.DataError, match="say that they are xyxy, but box_format is xywh"):
        dataset.with_targets(objects=Objects("xywh"))


@pytest.mark.parametrize("wrapped", [False, True])
def test_torchvisions_coco_detection(tmp_path, wrapped):
    reference("pycocotools")
    datasets, images, annotations = reference("torchvision.datasets"), [], []
    for row in range(10):  # the first has no objects
        picture, found = scene(row)
        picture.save(tmp_path / f"{row}.png")
        images.append({"id": row, "file_name": f"{row}.png"})
        for each in found:
            x, y, right, bottom = map(int, each["boxes"])
            own = {"bbox": [x, y, right - x, bottom - y], "category_id": int(each["labels"])}
            annotations.append({"id": len(annotations), "image_id": row, "segmentation": [], **own})
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    rows, target = datasets.CocoDetection(tmp_path, tmp_path / "a.json"), Objects("xyxy")
    if wrapped:
        rows = datasets.wrap_dataset_for_transforms_v2(rows)
    else:
        target = Objects("xywh", fields={"boxes": "bbox", "labels": "category_id"})
    assert_same(
        moved(fl.from_sequence(rows).with_targets(objects=target)), moved(scenes(), "boxes", "labels")
    )


@pytest.mark.parametrize("form", ["struct of lists", "list of structs"])
def test_hugging_faces_objects(tmp_path, form):
    d, names = reference("datasets"), [f"class {number}" for number in range(64)]
    kinds = {
        "id": d.Value("int64"),
        "bbox": d.List(d.Value("float64")),
        "attribute": d.ClassLabel(names=["a"]),
        "category": d.ClassLabel(names=names),
    }
    rows = [
        {
            "id": each["labels"].tolist(),
            "bbox": np.hstack([each["boxes"][:, :2], each["boxes"][:, 2:] - each["boxes"][:, :2]]).tolist(),
            "attribute": [0] * len(each["boxes"]),
            "category": each["labels"].tolist(),
        }
        for each in DICTS
    ]
    feature = {key: d.List(kind) for key, kind in kinds.items()}
    if form == "list of structs":
        rows = [
            [dict(zip(row, each, strict=True)) for each in zip(*row.values(), strict=True)] for row in rows
        ]
        feature = d.List(kinds)
    columns = {"image": [scene(row)[0] for row in range(10)], "objects": rows}
    written = d.Dataset.from_dict(columns, d.Features({"image": d.Image(), "objects": feature}))
    written.to_parquet(tmp_path / "a.parquet")
    target = Objects("xywh", fields={"boxes": "objects.bbox", "labels": "objects.category"})
    dataset = fl.open(tmp_path / "a.parquet").with_targets(objects=target)
    assert (list(dataset.columns), dataset.classes) == (["image", "objects"], names)
    for same in (
        dataset,
        fl.from_json(dataset.to_json()),
        fl.from_sequence(written, ["image", "objects"]).with_targets(objects=target),
    ):
        assert_same(moved(same), moved(scenes(), "boxes", "labels"))
    with pytest.raises(fl.DataError, match="fields=.*There are 'image', 'objects.id'"):
        fl.open(tmp_path / "a.parquet").with_targets(objects=Objects("xywh"))
    with pytest.raises(ValueError, match="Did you mean 'objects.bbox'"):
        fl.open(tmp_path / "a.parquet").with_targets(objects=Objects("xywh", fields={"boxes": "objects.box"}))


@pytest.mark.parametrize(
    "use",
    [
        lambda dataset, path: fl.Loader(dataset, 2),
        lambda dataset, path: dataset[0],
        lambda dataset, path: dataset.cache(),
        fl.write_mindrecord,
    ],
)
def test_dicts_that_are_not_declared_are_refused(use, tmp_path):
    dataset = fl.from_sequence(ROWS, ["image", "objects"])
    with pytest.raises(
        fl.DataError, match=r"'objects' holds dicts.*with_targets\(objects=fl.targets.Objects"
    ):
        use(dataset, tmp_path / "a")
    use(dataset.keep("image"), tmp_path / "a")


def test_objects_are_declared_before_the_image_moves_and_again_when_replaced():
    with pytest.raises(ValueError, match="would miss"):
        fl.from_sequence(ROWS, ["image", "objects"]).map(MOVES).with_targets(objects=Objects("xyxy"))
    with pytest.raises(fl.DataError, match="holds dicts"):
        scenes().with_columns(objects=DICTS)[0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            {"boxes": [*BOX, [5, 2, 4, 5]], "labels": [0, 0]},
            "object 1 .*negative.*box_format='xyxy' and normalized",
        ),
        ({"boxes": [[1, 2, np.nan, 5]], "labels": [0]}, "object 0 .*no number"),
        ({"boxes": BOX, "labels": [1, 2]}, "1 boxes, but 'labels' has 2 rows"),
        ({"boxes": BOX, "labels": [1.5]}, "'labels' is float64"),
        ({"boxes": BOX, "labels": ["cat"]}, "Number the classes"),
        ({"boxes": BOX, "labels": 1}, "'labels' is one value"),
        ({"boxes": BOX[0], "labels": [1] * 4}, r"must be \(n, 4\)"),
        ({"boxes": BOX}, "but the column has 'boxes', 'labels'"),
        ({"labels": [1]}, "no 'boxes'"),
        (7, "a dict of arrays"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(bad, message):
    good = {"boxes": BOX, "labels": [1]}
    dataset = declared([good, good, bad])
    with pytest.raises(fl.DataError, match=f"sample 2.*{message}"):
        samples(dataset)
    with pytest.warns(UserWarning, match="sample 2"):
        assert len(samples(dataset, on_error="skip")) == 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"image_id": np.array([7])}, "2 boxes, but 'image_id' has 1 rows.*fields"),
        ({"keypoints": np.ones((2, 6))}, r"\(n, K, 2 or 3\)"),
        ({"masks": np.full((2, 9, 11), 0.5)}, "fractions"),
        ({"masks": np.ones((2, 11, 9))}, "the image is 9x11, but its annotation says 11x9"),
        ({"image": 3}, "that name is taken"),
    ],
)
def test_entries_are_not_guessed_at(entry, message):
    rows = [{"boxes": BOX * 2, **entry}]
    with pytest.raises(fl.DataError, match=message):
        declared(rows)[0]
    assert list(declared(rows, fields={"boxes": "boxes"})[0]["objects"]) == ["boxes"]


def test_pixels_are_not_taken_for_shares():
    with pytest.raises(fl.DataError, match="object 0 .*no shares.*normalized=True"):
        declared([{"boxes": BOX}], normalized=True)[0]


@pytest.mark.parametrize(
    ("box", "cause"), [([1, 2, 30, 7], "far outside.*box_format"), ([0.1, 0.2, 0.5, 0.7], "normalized=True")]
)
def test_boxes_that_are_mostly_in_other_units_are_refused(box, cause):
    sound = {"boxes": [[-0.5, 2, 11.5, 7]]}
    with pytest.raises(fl.DataError, match=cause):
        declared([sound, *[{"boxes": [box]}] * 8])
    assert samples(declared([{"boxes": [box]}, *[sound] * 8]))[1]["objects"]["boxes"].tolist() == [
        [0, 2, 11, 7]
    ]


def test_fields_are_learned_past_rows_with_no_objects():
    rows = [{}] * 50 + [{"boxes": BOX, "area": [2.5]}] + [{}] * 49
    assert_same(declared(rows)[0]["objects"], {"area": np.empty(0), "boxes": np.empty((0, 4), np.float32)})
    with pytest.raises(fl.DataError, match="none of 9 rows"):
        declared([{}] * 9)


def test_repr_gives_the_current_format():
    text = repr(scenes().map(T.ConvertBoundingBoxFormat("cxcywh", normalize=True)))
    assert "as Objects(box_format='cxcywh', normalized=True" in text


def test_places_that_would_not_move_bar_geometry():
    rows = [{"boxes": BOX, "landmarks": [[[2, 3]]], "box_id": [4]}]
    assert "landmarks" in declared(rows).map(T.ToTensor())[0]["objects"]
    with pytest.raises(fl.DataError, match="leave 'landmarks' of 'objects' behind.*fields"):
        declared(rows).map(T.Resize(5))
    for field in "landmarks", "keypoints":
        assert field in declared(rows, fields={"boxes": "boxes", field: "landmarks"})[0]["objects"]
