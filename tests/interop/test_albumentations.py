"""Albumentations' pipelines on datasets with targets, and the parts of them that stay in Python."""

import inspect
import pickle
import random
import warnings

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats
from support import assert_same, noise, reference, run_python
from support.painted import colour_of, samples, scenes

import feedline as fl
from feedline import transforms as T

A, cv2 = reference("albumentations"), reference("cv2")
ops = reference("feedline.interop.albumentations_ops")
IMAGES = fl.from_arrays({"image": noise(12, 40, 50, 3)})


class OwnAffine(A.Affine):
    """A subclass, which could do anything."""


def with_mask(dataset):
    classes = [
        (each["objects"]["masks"].T @ each["objects"]["labels"]).T.astype(np.uint8) for each in dataset
    ]
    return dataset.with_columns(mask=classes).with_targets(mask=fl.targets.Mask())


def boxes_of(rows):
    return fl.from_arrays(rows).with_targets(objects=fl.targets.Objects("xyxy"))


def explain(dataset):
    return fl.Loader(dataset, 2, collate=list).explain()


TURN = {"rotate": (-25, 25)}
PIPELINES = {
    "native": [A.Affine(**TURN), A.D4(), A.RandomCrop(61, 57)],
    "perspective": [A.Perspective(p=1), A.Transpose(), A.PadIfNeeded(150, 150, position="random")],
    "distortions": [A.OneOf([A.GridDistortion(), A.OpticalDistortion(0.4), A.ElasticTransform(150, 9)], p=1)],
    "safe crop": [A.RandomSizedBBoxSafeCrop(131, 140)],
    "foreground crop": [A.CropNonEmptyMaskIfExists(61, 57)],
    "python": [A.HorizontalFlip(), OwnAffine(**TURN), A.RandomCrop(61, 57)],
    "python in OneOf": [
        A.OneOf([OwnAffine(**TURN, p=0.2), A.Affine(**TURN, p=0.2)], p=0.8),
        A.CenterCrop(80, 80),
    ],
    "python in SomeOf": [A.SomeOf([A.VerticalFlip(p=1), OwnAffine(**TURN, p=1), A.Pad(3)], 2)],
    "a container in python": [A.RandomOrder([A.Affine(**TURN, p=1), A.RandomCrop(80, 80)], 2)],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_every_field_stays_with_its_object(name):
    dataset = with_mask(scenes(15)).map(A.Compose(PIPELINES[name]))
    assert ("python" in explain(dataset)) == ("python" in name)
    found, points_checked = samples(dataset), 0
    for sample in found:
        image, objects = sample["image"].astype(int), sample["objects"]
        assert (objects["masks"].any(axis=0) != (sample["mask"] > 0)).mean() < 0.04
        for box, label, mask, points in zip(
            *(objects[key] for key in ("boxes", "labels", "masks", "keypoints")), strict=True
        ):
            core, (y, x) = ndimage.binary_erosion(mask, np.ones((3, 3)), 3), np.nonzero(mask)
            assert (image[core][:, :2] == colour_of(label)[:2]).all()
            assert (sample["mask"][core] == label).all()
            assert (
                (box[0] - 1.5 <= x) & (x <= box[2] + 0.5) & (box[1] - 1.5 <= y) & (y <= box[3] + 0.5)
            ).all()
            blues = [
                image[y, x, 2]
                for x, y, seen in points.astype(int)
                if seen and 0 < x < image.shape[1] - 1 and 0 < y < len(image) - 1
            ]
            assert set(blues) <= {255, 128}
            points_checked += len(blues)
    assert points_checked > 10
    assert_same(samples(dataset, 3, workers=3, executor="threads"), found)
    assert_same(samples(pickle.loads(pickle.dumps(dataset)), 15), found)
    assert [each["image"].tobytes() for each in samples(dataset, epoch=1)] != [
        each["image"].tobytes() for each in found
    ]


def test_python_steps_take_the_loaders_seed_in_processes_too():
    steps = A.Compose(
        [A.OneOf([A.ISONoise(), A.GaussNoise(noise_scale_factor=0.5), A.ThinPlateSpline()], p=1)], seed=5
    )
    dataset = IMAGES.map(steps)
    first = samples(dataset)
    assert_same(samples(dataset, 5, workers=2, executor="processes"), first)
    assert all((a["image"] != b["image"]).any() for a, b in zip(samples(dataset, seed=1), first, strict=True))


@pytest.mark.parametrize("checks_each", [True, False])
@pytest.mark.parametrize(
    "filters",
    [
        {"min_area": 150},
        {"min_visibility": 0.6},
        {"min_width": 14, "min_height": 7},
        {"max_accept_ratio": 2, "min_area": 1},
    ],
)
def test_boxes_are_filtered_as_it_filters_them(filters, checks_each):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (200, 2))
    boxes = np.hstack([corners, corners + rng.uniform(3, 35, (200, 2))]).astype(np.float32)
    steps = [
        A.Resize(130, 110),
        A.Crop(9, 14, 100, 120),
        A.HorizontalFlip(1),
        A.CenterCrop(70, 60),
        A.Resize(50, 80),
    ]
    pipeline = A.Compose(
        steps, A.BboxParams("pascal_voc", ["labels"], check_each_transform=checks_each, **filters)
    )
    image, labels = noise(100, 100, 3), np.arange(200)
    expected = pipeline(image=image, bboxes=boxes, labels=labels)
    dataset = boxes_of({"image": [image], "objects": [{"boxes": boxes, "labels": labels}]}).map(pipeline)
    assert "python" not in explain(dataset)
    assert 10 < len(expected["labels"]) < 200
    assert dataset[0]["objects"]["labels"].tolist() == [*expected["labels"]]
    np.testing.assert_allclose(dataset[0]["objects"]["boxes"], expected["bboxes"], atol=1e-3)


@pytest.mark.parametrize(
    ("step", "tolerance"),
    [
        (A.Affine(0.8, 0.1, None, 20.0, 5.0, p=1), 1e-3),
        (A.OpticalDistortion((0.6, 0.6), mode="fisheye", p=1), 1.6),  # its own boxes are whole pixels
        (A.GridDistortion(3, (-0.2, -0.2), normalized=False, p=1), 1.6),
        (A.Rotate((30, 30), rotate_method="ellipse", p=1), 1e-3),
        (A.PadIfNeeded(150, 150, border_mode=cv2.BORDER_REFLECT_101), 1e-3),
    ],
)
def test_boxes_go_where_its_boxes_go(step, tolerance):
    image, boxes = noise(90, 110, 3), np.float32([[20, 15, 60, 50], [50, 40, 80, 65]])
    pipeline = A.Compose([step], A.BboxParams("pascal_voc"))
    moved = boxes_of({"image": [image], "objects": [{"boxes": boxes}]}).map(pipeline)[0]["objects"]["boxes"]
    np.testing.assert_allclose(moved, pipeline(image=image, bboxes=boxes)["bboxes"], atol=tolerance)


@pytest.mark.parametrize("boxes", [[], [[30, 20, 50, 45]], [[30, 20, 50, 45], [10, 40, 70, 50]]])
@pytest.mark.parametrize("step", [A.BBoxSafeRandomCrop(0.4), A.CropNonEmptyMaskIfExists(20, 30, [2])])
def test_crops_by_targets_have_its_distributions(step, boxes):
    image, mask = (
        np.dstack([*np.mgrid[:64, :90], np.zeros((64, 90))]).astype(np.uint8),
        np.full((64, 90), 2, np.uint8),
    )
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = 1
    boxes, pipeline = np.float32(boxes).reshape(-1, 4), A.Compose([step], A.BboxParams("pascal_voc"))
    pipeline.set_random_state(np.random.default_rng(0), random.Random(0))
    dataset = boxes_of({"image": [image], "objects": [{"boxes": boxes}], "mask": [mask]})
    ours = samples(dataset.with_targets(mask=fl.targets.Mask()).select([0] * 500).map(pipeline), 100)
    theirs = [pipeline(image=image, mask=mask, bboxes=boxes) for _ in ours]
    corners = ([each["image"][[0, -1], [0, -1], :2].ravel() for each in side] for side in (ours, theirs))
    assert stats.ks_2samp(*corners, method="asymp").pvalue.min() > 1e-3


@pytest.mark.parametrize("fill_mask", [None, 7])
@pytest.mark.parametrize("before", [[], [A.Normalize()]])
def test_holes_reach_the_mask_only_with_its_fill(fill_mask, before):
    dataset = fl.from_arrays(
        {"image": np.full((9, 40, 50, 3), 200, np.uint8), "mask": np.ones((9, 40, 50), np.uint16)}
    )
    steps = A.Compose([*before, A.CoarseDropout((2, 5), fill_mask=fill_mask, p=0.7)])
    batch = fl.Loader(dataset.with_targets(mask=fl.targets.Mask()).map(steps), 9, seed=0).peek()
    holes = batch["image"][..., 0] == 0
    assert 0 < holes.any(axis=(1, 2)).sum() < 9
    np.testing.assert_array_equal(batch["mask"], np.where(holes, fill_mask or 1, 1))


def test_a_second_image_gets_the_same_colours_and_a_second_mask_follows():
    images = noise(6, 40, 50, 3)
    columns = {"image": images, "after": images, "mask": images[..., 0] % 5, "edges": images[..., 0] % 5}
    steps = A.Compose(
        [A.Rotate(p=1), A.RandomGamma(p=1)], additional_targets={"after": "image", "edges": "mask"}
    )
    dataset = fl.from_arrays(columns).with_targets(mask=fl.targets.Mask(), edges=fl.targets.Mask())
    with pytest.raises(fl.DataError, match=r"with_targets\(after="):
        dataset.map(steps)
    batch = fl.Loader(dataset.with_targets(after=fl.targets.Aligned()).map(steps), 6).peek()
    assert_same([batch["after"], batch["edges"]], [batch["image"], batch["mask"]])
    assert (batch["image"] != images).any()


UNREPRODUCED = [
    A.Resize(9, 9, area_for_downscale="image"),
    A.Resize(9, 9, mask_interpolation=cv2.INTER_LINEAR),
    A.Resize(9, 9, cv2.INTER_NEAREST_EXACT),
    A.PadIfNeeded(60, 60, border_mode=cv2.BORDER_WRAP),
    A.Affine(rotate=9.0, fit_output=True, p=1),
    A.Affine(rotate=9.0, interpolation=cv2.INTER_CUBIC, p=1),
    A.Rotate((9, 9), crop_border=True, p=1),
    A.OpticalDistortion((0.9, 0.9), fill=200, p=1),
    A.Crop(0, 0, 60, 60, pad_if_needed=True),
    A.RandomBrightnessContrast((0.5, 0.5), (0.5, 0.5), ensure_safe_range=True, p=1),
    A.ToGray(method="max", p=1),
    A.MedianBlur((11, 11), p=1),
    A.Sharpen((0.3, 0.3), method="gaussian", p=1),
    A.ImageCompression("webp", (50, 50), p=1),
    A.Normalize(normalization="min_max"),
    A.ToFloat(100),
    A.Equalize(p=1),
]


@pytest.mark.parametrize("step", UNREPRODUCED, ids=lambda step: type(step).__name__)
def test_what_we_do_not_reproduce_stays_in_python(step):
    dataset = IMAGES.map(step)
    assert f"python: A.{type(step).__name__}" in explain(dataset)
    assert_same(dataset[0]["image"], step(image=IMAGES[0]["image"])["image"])


@pytest.mark.parametrize("name", ops._TRANSLATORS)
def test_each_listed_class_is_native_by_default_and_can_be_saved(name):
    required = {"height": 8, "width": 9, "size": (8, 9), "min_max_height": (5, 9), "max_size": 9}
    parameters = inspect.signature(cls := getattr(A, name)).parameters
    translated = T.from_albumentations(cls(**{key: required[key] for key in required.keys() & parameters}))
    assert T.from_json(translated.to_json()) == translated


@pytest.mark.parametrize("normalize", [A.Normalize(), A.Normalize(0, 1), A.Normalize(0.5, 0.5, 1)])
def test_the_usual_ending_gives_its_tensors_in_one_pass(normalize):
    pipeline = A.Compose([A.CenterCrop(31, 20), normalize, A.HorizontalFlip(1), A.ToTensorV2()])
    dataset = IMAGES.map(pipeline)
    assert (explain(dataset).count("fused"), explain(dataset).count("batched")) == (1, 0)
    np.testing.assert_allclose(
        dataset[3]["image"], pipeline(image=IMAGES[3]["image"])["image"], atol=1e-5, strict=True
    )


def test_its_steps_stand_wherever_ours_do():
    flipped = IMAGES.map([T.RandomApply([A.HorizontalFlip(1)], 1), A.VerticalFlip(1)])[0]["image"]
    assert_same(flipped, IMAGES[0]["image"][::-1, ::-1])
    assert_same(T.from_albumentations(A.Morphological((1, 1), p=1))(flipped), flipped)


def test_the_pipeline_is_left_as_it_was():
    pipeline = A.Compose([A.OneOf([A.ISONoise(p=0.2), OwnAffine(p=0.3)])], seed=3)
    before = pickle.dumps(pipeline)
    samples(IMAGES.map(pipeline))
    assert pickle.dumps(pipeline) == before


def test_another_version_runs_in_python(monkeypatch):
    monkeypatch.setattr(A, "__version__", "2.0.5")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert "python: A.Compose" in explain(IMAGES.map(A.Compose([A.HorizontalFlip()])))
    assert "2.0.5" in str(caught[0].message)


def test_refusals_name_their_remedy():
    with pytest.raises(TypeError, match=r"takes an A\.Compose"):
        T.from_albumentations([A.HorizontalFlip()])
    with pytest.raises(fl.DataError, match="Drop that with keep"):
        IMAGES.with_targets(matrix=fl.targets.Matrix()).map(OwnAffine())
    with pytest.raises(fl.DataError, match="Put that after it"):
        scenes().map(T.RandomOrder([OwnAffine(), T.RandomInvert()]))
    reflecting = A.PadIfNeeded(300, 300, border_mode=cv2.BORDER_REFLECT_101)
    with pytest.raises(fl.DataError, match="BORDER_CONSTANT"):
        samples(scenes().map(A.Compose([reflecting], A.BboxParams("coco"))))


def test_a_translation_needs_neither_library():
    saved = T.from_albumentations(A.Compose([A.ElasticTransform(p=1), A.CLAHE(p=1)])).to_json()
    code = """
        import sys
        sys.modules["cv2"] = sys.modules["albumentations"] = None
        import numpy as np
        from feedline import transforms as T
        print(T.from_json(sys.argv[1])(np.zeros((20, 30, 3), np.uint8)).shape)
    """
    assert run_python(code, saved).stdout.strip() == "(20, 30, 3)"


@pytest.mark.parametrize("step", [A.Resize(20, 30, area_for_downscale="image"), A.ToGray(method="max", p=1)])
def test_python_steps_take_either_layout(step):
    expected = step(image=IMAGES[0]["image"])["image"]
    assert_same(IMAGES.map([T.PILToTensor(), step])[0]["image"], expected.transpose(2, 0, 1))
    assert_same(T.from_albumentations(step)(Image.fromarray(IMAGES[0]["image"])), expected)


@pytest.mark.parametrize(
    "step",
    [A.Resize(9, 9, area_for_downscale="image"), fl.not_random(A.Compose([A.Equalize(p=1), A.ToFloat(9)]))],
)
def test_fixed_python_steps_can_be_cached(step):
    dataset = with_mask(scenes()).map(step)
    assert_same(dataset.cache()[3], dataset[3])


def test_a_keypoint_is_never_replaced_by_its_reflection():
    objects = {"boxes": [[25, 20, 95, 80]], "keypoints": [[[90.5, 50.5, 2]]]}
    step = A.PadIfNeeded(100, 130, position="top_left", border_mode=cv2.BORDER_REFLECT_101)
    with pytest.raises(fl.DataError, match="repeated an object"):
        boxes_of({"image": noise(1, 100, 100, 3), "objects": [objects]}).map(
            A.Compose([step], A.BboxParams("pascal_voc", min_visibility=0.5))
        )
