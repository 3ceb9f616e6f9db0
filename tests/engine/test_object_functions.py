"""Users' functions of objects."""

import numpy as np
import pytest
from support import assert_same, reference
from support.painted import samples, scenes

import feedline as fl
from feedline import transforms as T

BOTH = ["image", "objects"]
NAMES = [str(number) for number in range(64)]


def upside_down(image, objects):
    objects["boxes"][:, [1, 3]] = len(image) - objects["boxes"][:, [3, 1]]
    return image[::-1], objects | {"masks": objects["masks"][:, ::-1]}


def odd_only(objects):
    return {name: values[objects["labels"] % 2 == 1] for name, values in objects.items()}


def as_pixels():
    """An outline's edge pixels may fall either way once it has moved, but a mask's pixels do not."""
    return scenes(keypoints=False).map(fl.not_random(lambda objects: objects), "objects")


def test_a_function_of_both_is_followed_by_later_steps():
    later = [T.RandomCrop(61), T.RandomHorizontalFlip()]
    expected = samples(as_pixels().map([T.RandomVerticalFlip(1), *later]))
    assert_same(samples(scenes(keypoints=False).map(upside_down, BOTH).map(later), 3, workers=2), expected)


def test_functions_in_containers():
    plain, flipped = samples(as_pixels()), samples(as_pixels().map(T.RandomVerticalFlip(1)))
    found = samples(as_pixels().map([T.RandomApply([upside_down]), lambda *both: both], BOTH))
    turned = [not np.array_equal(a["image"], b["image"]) for a, b in zip(found, plain, strict=True)]
    assert 0 < sum(turned) < 8
    assert_same(found, [(flipped if each else plain)[row] for row, each in enumerate(turned)])


def test_a_function_gets_and_gives_the_current_format():
    def halved(objects):
        assert (objects["boxes"] < 1).all()
        return objects | {"boxes": objects["boxes"] * [1, 1, 0.5, 0.5]}

    dataset = scenes().map(T.ConvertBoundingBoxFormat("cxcywh", normalize=True))
    for found, before in zip(samples(dataset.map(halved, "objects")), samples(dataset), strict=True):
        for name, expected in halved(before["objects"]).items():
            np.testing.assert_allclose(found["objects"][name], expected, atol=1e-6)


def test_filtering_with_built_in_steps_in_the_list():
    steps = [T.SanitizeBoundingBoxes(36), odd_only, T.ConvertBoundingBoxFormat("xywh")]
    expected = [odd_only(each["objects"]) for each in samples(scenes().map(steps[::2]))]
    assert_same([each["objects"] for each in samples(scenes().map(steps, "objects"))], expected)
    assert_same(
        [each["objects"] for each in samples(scenes().keep("objects").map(odd_only))][3],
        odd_only(scenes()[3]["objects"]),
    )


def test_fields_may_come_and_go():
    dataset = scenes().map(lambda each: {"boxes": each["boxes"], "twice": each["labels"] * 2}, "objects")
    for found, before in zip(samples(dataset.map(T.Pad(1))), samples(scenes()), strict=True):
        assert_same(
            found["objects"],
            {"boxes": before["objects"]["boxes"] + 1, "twice": before["objects"]["labels"] * 2},
        )


def test_from_objects_to_another_column_and_back():
    counted = scenes().map(lambda objects: len(objects["boxes"]), "objects", "count")
    assert counted.keep("count").arrays()["count"].tolist() == [row % 5 for row in range(10)]
    made = counted.keep(["image", "count"]).map(lambda n: {"boxes": [[1, 2, 3, 4]] * n}, "count", "found")
    assert (
        made.with_targets(found=fl.targets.Objects("xywh"))[2]["found"]["boxes"].tolist()
        == [[1, 2, 4, 6]] * 2
    )


def test_a_function_runs_once_for_each_partner():
    calls = []
    dataset = scenes(keypoints=False).map(lambda *both: calls.append(1) or upside_down(*both), BOTH)
    dataset = dataset.map(T.Mosaic(129))
    calls.clear()
    samples(dataset.keep("image"))
    for_images = len(calls)
    found = samples(dataset)
    assert 3 * len(dataset) < len(calls) - for_images == for_images <= 4 * len(dataset)
    expected = samples(as_pixels().map([T.RandomVerticalFlip(1), T.Mosaic(129)]))
    assert_same([each["image"] for each in found], [each["image"] for each in expected])
    assert_same([each["objects"]["boxes"] for each in found], [each["objects"]["boxes"] for each in expected])


@pytest.mark.parametrize(
    ("steps", "columns", "message"),
    [
        (lambda image, objects: (image[:50], objects), BOTH, "the image is 50x.*annotation says"),
        (
            lambda each: each | {"boxes": each["boxes"][:, ::-1] * -1 + [99, 0, 0, 0]},
            "objects",
            "must give box_format",
        ),
        (lambda each: each | {"labels": each["labels"][:1]}, "objects", "'labels' has 1 rows"),
        (lambda each: each["boxes"], "objects", "must stay a dict.*output_columns"),
        (
            lambda each: each | {"keypoints": each["keypoints"][:, :1]},
            "objects",
            "flip_pairs names keypoint 1",
        ),
        ([upside_down, T.ToTensor()], BOTH, "a map of its own"),
        ([upside_down, T.SanitizeBoundingBoxes()], BOTH, "a map of its own"),
        ([upside_down, T.Pad(1)], BOTH, "over 'image' alone"),
        (T.RandomApply([odd_only, T.SanitizeBoundingBoxes()]), "objects", "a map of its own"),
    ],
)
def test_what_is_refused(steps, columns, message):
    with pytest.raises(ValueError, match=message):
        samples(scenes().map(steps, columns))


def test_an_instance_map_is_not_left_behind():
    with pytest.raises(fl.DataError, match="Put T.InstanceMap after it"):
        scenes().map(T.InstanceMap()).map(odd_only, "objects")


def test_torchvision_is_not_left_to_skip_the_objects():
    with pytest.raises(TypeError, match="tv_tensors"):
        scenes().map(reference("torchvision.transforms.v2").RandomHorizontalFlip(), BOTH)


@pytest.mark.parametrize(
    ("function", "survives"),
    [
        (odd_only, True),
        (lambda each: {name: values[::-1] for name, values in each.items()}, True),
        (lambda each: each | {"boxes": each["boxes"] + 1}, True),
        (lambda each: each | {"labels": each["labels"] + 1}, False),
        (lambda each: each | {"labels": each["labels"][::-1]}, False),
        (lambda each: each | {"labels": np.minimum(each["labels"], 39), "boxes": each["boxes"] + 1}, False),
        (lambda each: {"boxes": each["boxes"]}, False),
    ],
)
def test_class_names_last_while_labels_keep_their_numbers(function, survives):
    dataset = scenes(broken=[1]).with_classes(NAMES).map(T.RandomHorizontalFlip())
    assert dataset.map(function, "objects").classes == (NAMES if survives else None)
    assert dataset.map(lambda image, each: (image, function(each)), BOTH).classes == (
        NAMES if survives else None
    )


def test_visibility_is_not_forgotten_silently():
    cut = scenes().map(T.CenterCrop(50)).with_columns(other=np.zeros((10, 50, 50, 3), np.uint8))
    sanitize = T.SanitizeBoundingBoxes(min_visibility=0.3)
    with pytest.raises(fl.DataError, match="min_visibility cannot see"):
        cut.map(lambda objects: objects, "objects").map(sanitize)
    cut.map(sanitize).map(lambda objects: objects, "objects").map(sanitize)
    copied = cut.map(fl.keeps_geometry(lambda *both: both), ["image", "other"])
    assert_same(samples(copied.map(sanitize)), samples(cut.map(sanitize)))
