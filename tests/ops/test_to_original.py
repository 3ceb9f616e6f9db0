"""Mapping predictions back to the original image."""

import numpy as np
import pytest
from scipy import ndimage

import feedline as fl
from feedline import transforms as T
from feedline.targets import to_original

SIZES = (101, 157), (143, 90)


def make_batch(steps):
    masks, objects = [], []
    for height, width in SIZES:
        y, x = np.mgrid[:height, :width]
        masks.append(((x - 45) ** 2 + (y - 50) ** 2 < 20**2).astype(np.uint8) * 3)
        objects.append({"boxes": [[25.0, 30, 66, 71]], "keypoints": [[[40.5, 44, 2], [50, 60.25, 1]]]})
    images = [np.zeros((*size, 3), np.uint8) for size in SIZES]
    dataset = fl.from_arrays({"image": images, "mask": masks, "objects": objects}).with_targets(
        mask=fl.targets.Mask(fill=0),
        objects=fl.targets.Objects("xyxy", flip_pairs=[(0, 1)]),
        matrix=fl.targets.Matrix(size_column="size"),
    )
    return fl.Loader(dataset.map(steps), 2, seed=0).peek(), masks, objects


@pytest.mark.parametrize(
    "steps",
    [
        [T.Letterbox(320), T.RandomHorizontalFlip(1.0)],
        [T.Resize((300, 310)), T.RandomRotation(30), T.RandomPerspective(0.2, 1.0)],
        [T.Crop(80, 5, 7), T.RandomRotate90()],
    ],
)
def test_a_batch_comes_back(steps):
    batch, masks, objects = make_batch(steps)
    np.testing.assert_array_equal(batch["size"], SIZES)
    for mask, back in zip(masks, to_original(batch["mask"], batch["matrix"], batch["size"]), strict=True):
        assert (back.dtype, back.shape) == (mask.dtype, mask.shape)
        assert (back != mask).sum() <= (25 if len(steps) == 3 else 0)  # two warps each round to a pixel
    for stored, back in zip(
        objects, to_original(batch["objects"], batch["matrix"], flip_pairs=[(0, 1)]), strict=True
    ):
        np.testing.assert_allclose(back["keypoints"], stored["keypoints"], atol=1e-3)
        if len(steps) < 3:
            np.testing.assert_allclose(back["boxes"], stored["boxes"], atol=1e-3)
    points = np.stack([row["keypoints"][..., :2] for row in batch["objects"]])
    assert to_original(points, batch["matrix"], batch["size"], flip_pairs=()).shape == (2, 1, 2, 2)


def test_floats_are_interpolated_at_the_centres_of_pixels():
    batch, _, _ = make_batch(T.Letterbox(64))
    logits = np.random.default_rng(0).random((2, 3, 64, 64), np.float32)
    back = to_original(logits[0], batch["matrix"][0], SIZES[0])
    y, x = np.mgrid[: SIZES[0][0], : SIZES[0][1]] + 0.5
    places = np.linalg.inv(batch["matrix"][0]) @ np.stack([x.ravel(), y.ravel(), np.ones(x.size)])
    expected = ndimage.map_coordinates(logits[0, 1], places[1::-1] - 0.5, order=1, mode="nearest")
    np.testing.assert_allclose(back[1].ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float16])
def test_stacks_of_masks_keep_their_dtype(dtype):
    shift = [[1, 0, 2], [0, 1, 1], [0, 0, 1]]
    masks = np.ones((2, 3, 5), dtype)
    np.testing.assert_array_equal(
        to_original(masks, shift, (5, 9)), np.pad(masks, [(0, 0), (1, 1), (2, 2)]), strict=True
    )
    assert to_original(masks[:0], shift, (5, 9)).shape == (0, 5, 9)


def test_masks_may_be_smaller_than_their_image():
    small = np.random.default_rng(0).integers(0, 9, (5, 7), np.uint8)
    back = to_original(small, np.eye(3), (10, 21), image_size=(10, 21))
    np.testing.assert_array_equal(back, small.repeat(2, 0).repeat(3, 1))


def test_what_is_unclear_is_refused():
    with pytest.raises(ValueError, match="Pass flip_pairs"):
        to_original(np.zeros((17, 3)), np.diag([-1, 1, 1]))
    with pytest.raises(ValueError, match="need the original's size"):
        to_original(np.zeros((8, 8)), np.eye(3))
    with pytest.raises(ValueError, match="2 matrices, but values for 3 images"):
        to_original(np.zeros((3, 4)), [np.eye(3)] * 2)


def test_boxes_by_their_centres_are_refused():
    with pytest.raises(ValueError, match="from cxcywh"):
        fl.targets.to_original([[0.5, 0.6, 0.2, 0.1]], np.eye(3))
