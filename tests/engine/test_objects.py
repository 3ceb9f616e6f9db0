"""Objects follow their image: checked against the pixels that they were painted as, and against torchvision."""

import random

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, reference
from support.painted import colour_of, samples, scenes

import feedline as fl
from feedline import transforms as T

MOVES = [
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.RandomRotate90(),
    T.RandomResizedCrop((101, 123), scale=(0.4, 1)),
    T.RandomCrop((81, 87), padding=7, pad_if_needed=True),
    T.CenterCrop((95, 111)),
    T.RandomResize(100, 160),
    T.ScaleJitter(150, (0.8, 1.3)),
    T.Letterbox((131, 117), fill=0),
    T.PadTo(multiple=32),
    T.RandomZoomOut(side_range=(1, 1.4)),
    T.RandomIoUCrop(min_scale=0.6),
    T.RandomRotation(40, "bilinear", expand=True),
    T.RandomAffine(20, (0.1, 0.2), (0.9, 1.3), 8, "bilinear"),
    T.RandomPerspective(0.2, 0.8),
    T.RandomApply([T.RandomIoUCrop(min_scale=0.6), T.SanitizeBoundingBoxes()], 0.7),
    T.RandomChoice([T.Pad(9), T.RandomHorizontalFlip(1)]),
    T.Mosaic(129, (0.9, 1.4), fill=0),
    T.Mosaic(140, (0.9, 1.4), fill=0, prob=0.5),
    T.ByEpoch({0: T.RandomApply([T.RandomHorizontalFlip(), T.Mosaic(150, (1, 1.2), fill=0)]), 9: T.Pad(1)}),
]


def core(mask, depth=2):
    return ndimage.binary_erosion(mask, np.ones((3, 3)), depth)


def assert_fits_pixels(sample, depth=3, has_all=True):
    """Returns how many keypoints it could check."""
    image, objects, checked = sample["image"].astype(int), sample["objects"], 0
    assert objects["masks"].shape == (len(objects["boxes"]), *image.shape[:2])
    assert not (has_all and (core(image[..., 0] > 0, depth + 2) & ~objects["masks"].any(axis=0)).any())
    for box, label, mask, points in zip(
        *(objects[key] for key in ("boxes", "labels", "masks", "keypoints")), strict=True
    ):
        assert (abs(image[core(mask, depth)][:, :2] - colour_of(label)[:2]) <= 8).all()
        assert 0 <= box[0] < box[2] <= image.shape[1]
        assert 0 <= box[1] < box[3] <= image.shape[0]
        y, x = np.nonzero(mask)
        assert ((box[0] - 1 <= x) & (x <= box[2]) & (box[1] - 1 <= y) & (y <= box[3])).all()
        for x, y, seen in points:
            if seen and core(mask, depth)[min(int(y), len(mask) - 1), min(int(x), mask.shape[1] - 1)]:
                assert image[int(y), int(x), 2] > 90
                checked += 1
            assert seen or x == y == 0
    return checked


@pytest.mark.parametrize("seed", range(24))
def test_every_field_fits_the_pixels_after_random_steps(seed):
    steps = [MOVES[seed % len(MOVES)], *random.Random(seed).sample(MOVES, 2)]
    dataset = scenes().map(steps)
    fused = samples(dataset)
    assert sum(assert_fits_pixels(each, has_all="IoU" not in repr(steps)) for each in fused)
    assert_same(samples(dataset, 3, fuse=False), fused)
    assert_same(
        [each["image"] for each in samples(dataset.keep("image"), 7)], [each["image"] for each in fused]
    )
    assert_same(
        [each["objects"] for each in samples(dataset.keep("objects"))], [each["objects"] for each in fused]
    )


def test_masks_and_points_follow_an_elastic_transform():
    assert sum(
        map(assert_fits_pixels, samples(scenes().map([T.ElasticTransform(60, 9), T.BoxesFromMasks()])))
    )


@pytest.mark.parametrize(
    "step", [T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1), T.RandomRotate90()], ids=repr
)
def test_a_mirror_swaps_pairs_and_a_turn_does_not(step):
    first = 255 if isinstance(step, T.RandomRotate90) else 128
    for sample in samples(scenes().map(step)):
        x, y = sample["objects"]["keypoints"][:, 0, :2].T.astype(int)
        assert (sample["image"][y, x, 2] == first).all()


def test_a_mirror_is_refused_while_pairs_are_unknown():
    dataset = scenes(flip_pairs=None)
    dataset.map(T.RandomRotate90())
    with pytest.raises(fl.DataError, match="flip_pairs"):
        dataset.map(T.RandomApply([T.RandomHorizontalFlip()]))
    dataset.with_targets(objects=fl.targets.Objects("xyxy", flip_pairs=())).map(T.RandomHorizontalFlip())
    with pytest.raises(ValueError, match="keypoint 2, but an object has 2"):
        dataset.with_targets(objects=fl.targets.Objects("xyxy", flip_pairs=[(0, 2)]))


SAME_AS_TORCHVISION = [
    lambda t: t.Resize((71, 157)),
    lambda t: t.Resize(61),
    lambda t: t.CenterCrop((57, 63)),
    lambda t: t.Pad((1, 2, 3, 4)),
    lambda t: t.RandomHorizontalFlip(1),
    lambda t: t.RandomVerticalFlip(1),
    lambda t: t.RandomRotation((33, 33)),
    lambda t: t.RandomAffine((-20, -20), scale=(1.4, 1.4), shear=(9, 9)),
    lambda t: t.Compose([t.CenterCrop(60), t.Pad(20), t.RandomRotation((45, 45))]),
    lambda t: t.Compose(
        [t.CenterCrop(40), t.SanitizeBoundingBoxes(9, 90), t.ConvertBoundingBoxFormat("CXCYWH")]
    ),
    lambda t: t.Compose([t.ConvertBoundingBoxFormat("XYWH"), t.ClampBoundingBoxes()]),
]


@pytest.mark.parametrize("make", SAME_AS_TORCHVISION, ids=lambda make: repr(make(T)))
def test_boxes_are_torchvisions(make):
    v2, tv, torch = map(reference, ["torchvision.transforms.v2", "torchvision.tv_tensors", "torch"])
    dataset = scenes(masks=False, keypoints=False)
    for before, after in zip(samples(dataset), samples(dataset.map(make(T))), strict=True):
        boxes = tv.BoundingBoxes(
            before["objects"]["boxes"], format="XYXY", canvas_size=before["image"].shape[:2]
        )
        image, labels = (
            tv.Image(before["image"].transpose(2, 0, 1)),
            torch.tensor(before["objects"]["labels"]),
        )
        if len(boxes):
            steps = v2.Compose([make(v2), v2.SanitizeBoundingBoxes(1e-3 + 1, 1)])
            expected = steps({"image": image, "boxes": boxes, "labels": labels})
            kept = np.isin(after["objects"]["labels"], expected["labels"])
            np.testing.assert_allclose(after["objects"]["boxes"][kept], expected["boxes"], atol=1e-3)
            assert (~kept).sum() <= sum(
                np.ptp(after["objects"]["boxes"].reshape(-1, 2, 2), axis=1).min(axis=1) <= 1.01
            )


def test_iou_crops_have_torchvisions_distribution():
    v2, tv, torch = map(reference, ["torchvision.transforms.v2", "torchvision.tv_tensors", "torch"])
    from scipy.stats import ks_2samp

    dataset = scenes(masks=False, keypoints=False).select([3] * 500)
    image, boxes = dataset[0]["image"], dataset[0]["objects"]["boxes"]
    ours = [
        (*each["image"].shape[:2], len(each["objects"]["boxes"]))
        for each in samples(dataset.map(T.RandomIoUCrop()), 100)
    ]
    given = (
        tv.Image(image.transpose(2, 0, 1)),
        tv.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[:2]),
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = [v2.RandomIoUCrop()(*given) for _ in ours]
    theirs = [(*image.shape[1:], int(boxes.any(dim=1).sum())) for image, boxes in made]
    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.01


def test_crops_that_look_at_the_mask_and_at_objects_share_a_map():
    dataset = scenes()
    masks = [(each["image"][..., 0] > 0).astype(np.uint8) for each in dataset]
    dataset = dataset.with_columns(mask=masks).with_targets(mask=fl.targets.Mask(fill=0))
    steps = [
        T.RandomIoUCrop(0.8, sampler_options=[0]),
        T.RandomCrop(60, max_class_share=0.6),
        T.Mosaic(99, fill=0),
    ]
    for sample in samples(dataset.map(steps[:2])):
        np.testing.assert_array_equal(sample["mask"], sample["image"][..., 0] > 0)
    for sample in samples(dataset.map(steps)):
        assert sample["image"][core(sample["mask"]), 0].all()
        assert not sample["image"][core(sample["mask"] == 0), 0].any()
        assert sample["mask"][core(sample["objects"]["masks"].any(axis=0))].all()


def test_sanitizing_by_visibility_and_aspect():
    dataset = scenes(size=(100, 120))
    cut = dataset.map([T.Resize((200, 240)), T.CenterCrop((200, 100)), T.Resize((100, 50))])
    kept = [
        samples(cut.map(T.SanitizeBoundingBoxes(**each)))
        for each in ({"min_visibility": 0.37}, {"max_aspect": 2.5})
    ]
    counts = np.zeros(3, int)
    for whole, part, visible, stout in zip(samples(dataset), samples(cut), *kept, strict=True):
        own, sides = (np.ptp(each["objects"]["boxes"].reshape(-1, 2, 2), axis=1) for each in (whole, part))
        labels = part["objects"]["labels"]
        assert_same(visible["objects"]["labels"], labels[sides.prod(axis=1) / own.prod(axis=1) >= 0.37])
        assert_same(stout["objects"]["labels"], labels[sides.max(axis=1) <= 2.5 * sides.min(axis=1)])
        counts += [len(each["objects"]["masks"]) for each in (part, visible, stout)]
    assert 0 < counts[1:].min() <= counts[1:].max() < counts[0]


def test_sanitizing_keypoints_removes_whole_objects():
    cut = scenes(size=(100, 120)).map([T.Pad((0, 0, 30, 0)), T.CenterCrop((100, 90))])
    for before, after in zip(samples(cut), samples(cut.map(T.SanitizeKeyPoints())), strict=True):
        whole = before["objects"]["keypoints"][..., 2].all(axis=1)
        assert_same(after["objects"], {name: field[whole] for name, field in before["objects"].items()})
    assert any((each["objects"]["keypoints"][..., 2] == 0).any() for each in samples(cut))


def test_boxes_from_masks_are_tight():
    for sample in samples(scenes().map([T.RandomRotation(45), T.BoxesFromMasks()])):
        for box, mask in zip(sample["objects"]["boxes"], sample["objects"]["masks"], strict=True):
            rows, columns = ndimage.find_objects(mask)[0]
            assert box.tolist() == [columns.start, rows.start, columns.stop, rows.stop]


def test_normalizing_is_by_the_size_at_that_step_and_collation_never_rescales():
    dataset = scenes()
    made = dataset.map([T.ConvertBoundingBoxFormat("cxcywh", normalize=True), T.ToTensor()])
    batch = fl.Loader(made, 10, collate={"image": "pad"}, workers=0).peek()
    for sample, objects in zip(dataset, batch["objects"], strict=True):
        (height, width, _), (x1, y1, x2, y2) = sample["image"].shape, sample["objects"]["boxes"].T
        expected = (
            np.column_stack([x1 + x2, y1 + y2, 2 * (x2 - x1), 2 * (y2 - y1)]) / 2 / ([width, height] * 2)
        )
        np.testing.assert_allclose(objects["boxes"], expected, rtol=1e-6)
        np.testing.assert_allclose(
            objects["keypoints"], sample["objects"]["keypoints"] / [width, height, 1], rtol=1e-6
        )


@pytest.mark.parametrize("stride", [1, 3])
def test_an_instance_map_has_smaller_objects_on_top(stride):
    dataset = scenes(size=(99, 111)).map(T.Blend())
    among_steps = samples(dataset.map([T.InstanceMap(stride), T.ToTensor()]))
    overlaps = 0
    for sample, other in zip(
        samples(dataset.map(T.InstanceMap(stride), "objects", "map")), among_steps, strict=True
    ):
        masks, expected = (
            sample["objects"]["masks"][:, stride // 2 :: stride, stride // 2 :: stride],
            np.zeros_like(sample["map"]),
        )
        for number in np.argsort(-masks.sum(axis=(1, 2), dtype=int), kind="stable"):
            expected[masks[number] > 0] = number + 1
        assert (sample["map"] != expected).mean() < 0.002
        assert_same(other["instance_map"], sample["map"])
        assert "masks" not in other["objects"]
        overlaps += (masks.sum(axis=0) > 1).sum()
    assert overlaps


def test_a_cache_changes_no_value(tmp_path):
    first, rest = (
        [T.Resize(77), T.CenterCrop(60)],
        [T.RandomRotation(30), T.SanitizeBoundingBoxes(min_visibility=0.3)],
    )
    for dataset in scenes(), scenes(masks=False):
        expected = samples(dataset.map(first).map(rest))
        for cached in dataset.map(first).cache(), dataset.map(first).cache(tmp_path):
            samples(cached.select([1, 5]))
            for _ in range(2):
                assert_same(samples(cached.map(rest)), expected)


def test_concat_and_select_keep_objects_in_place():
    one, other = scenes(), scenes().map(T.RandomHorizontalFlip(1))
    assert sum(map(assert_fits_pixels, samples(one.concat(other).select(range(3, 19)), shuffle=True)))


def test_objects_do_not_break_the_images_fusion():
    dataset = scenes().map(
        [T.Resize((50, 60)), T.SanitizeBoundingBoxes(), T.RandomHorizontalFlip(), T.ToTensor()]
    )
    assert (
        "fused: Decode() > Resize(size=(50, 60)) > RandomHorizontalFlip() > ToTensor()"
        in fl.Loader(dataset, 2).explain()
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.Pad(3, padding_mode="reflect")], "objects that have no box"),
        ([T.AugMix()], "cannot follow"),
        ([lambda image: image], "keeps_geometry"),
        ([T.ConvertBoundingBoxFormat("xywh"), T.RandomHorizontalFlip()], "no longer move"),
        ([T.ConvertBoundingBoxFormat("xyxy", normalize=True), T.Blend()], "no longer move"),
        ([T.RandomApply([T.ConvertBoundingBoxFormat("xywh")])], "cannot share a batch"),
        ([T.InstanceMap(), T.RandomHorizontalFlip()], "Put T.InstanceMap after it"),
        ([T.InstanceMap(), T.SanitizeBoundingBoxes()], "Put T.InstanceMap after it"),
        ([T.InstanceMap(), T.Mosaic(64)], "cannot follow"),
        ([T.InstanceMap(), T.BoxesFromMasks()], "InstanceMap|masks=True"),
        ([T.RandomApply([T.InstanceMap()])], "cannot hold"),
        ([T.RandomOrder([T.Mosaic(64), T.Pad(1)])], "cannot hold"),
    ],
)
def test_what_objects_cannot_follow_is_refused_at_map(steps, message):
    with pytest.raises(fl.DataError, match=message):
        scenes().map(steps)


def test_steps_for_objects_need_them():
    for step in T.SanitizeBoundingBoxes(), T.RandomIoUCrop(), T.CopyPaste():
        with pytest.raises(fl.DataError, match="objects"):
            scenes().keep("image").map(step)
    with pytest.raises(fl.DataError, match="masks=True"):
        scenes(masks=False).map(T.BoxesFromMasks())
    with pytest.raises(fl.DataError, match="moves only with its image"):
        scenes().map(T.Resize(9), "objects")
    with pytest.raises(fl.DataError, match="cannot take the objects"):
        scenes().map(T.TypeCast("float32"), "objects")
    with pytest.raises((TypeError, ValueError), match="always clipped"):
        T.SetClampingMode(None)
