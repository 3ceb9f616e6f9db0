"""`from feedline import transforms as v2`, against the real one."""

import collections
import inspect
import pickle
import re

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, noise, reference, run_python
from support.augmenting import scene
from support.painted import scenes

import feedline as fl
from feedline import transforms as T

torch, v2, tv = map(reference, ["torch", "torchvision.transforms.v2", "torchvision.tv_tensors"])

PICTURE = Image.fromarray(scene(37, 53))
TENSOR = v2.functional.pil_to_tensor(PICTURE)
BOXES = [[2, 3, 20, 30], [25, 10, 45, 28], [48, 1, 52, 5]]


def assert_like(got, expected, atol=1e-5):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_like([*got.values()], [*expected.values()], atol)
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_like(*pair, atol)
    elif isinstance(expected, torch.Tensor):
        assert vars(got) == vars(expected)
        torch.testing.assert_close(got.data, expected.data, atol=atol, rtol=0, check_stride=False)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def both(build, *inputs, atol=1e-5):
    assert_like(build(T)(*inputs), build(v2)(*inputs), atol)


def target(box_format="XYXY", boxes=BOXES):
    masks = torch.zeros(len(boxes), 37, 53, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    corners = tv.BoundingBoxes(
        torch.tensor(boxes).reshape(-1, 4).float(), format="XYXY", canvas_size=(37, 53)
    )
    return {
        "boxes": v2.ConvertBoundingBoxFormat(box_format)(corners),
        "masks": tv.Mask(masks),
        "labels": torch.arange(len(boxes)),
        "image_id": 7,
    }


def finish(m):
    return [m.ToDtype(torch.float32, scale=True), m.Normalize(MEAN, STD), m.ToPureTensor()]


def test_every_class_has_its_arguments_order_and_defaults():
    same = {"p": "prob", "IMAGENET": "imagenet", torch.float32: "float32"}
    for name, cls in inspect.getmembers(v2, inspect.isclass):
        if name in ("InterpolationMode", "AutoAugmentPolicy"):
            assert {m.name: m.value for m in getattr(T, name)} == {m.name: m.value for m in cls}
        elif name not in ("UniformTemporalSubsample", "Lambda", "RandomChoice"):
            ours = inspect.signature(getattr(T, name)).parameters
            for place, each in enumerate(inspect.signature(cls).parameters.values()):
                own = ours[same.get(each.name, each.name)]
                assert each.kind is each.KEYWORD_ONLY or list(ours).index(own.name) == place, name
                default = getattr(each.default, "name", each.default)
                assert (own.default or None) == (same.get(default, default) or None), name


def test_fills_by_type():
    fill = collections.defaultdict(lambda: (1, 2, 3), {tv.Mask: None, tv.BoundingBoxes: 0, tv.Video: 5})
    assert T.Pad(1, fill) == T.Pad(1, {"mask": 0, "others": (1, 2, 3)})


ON_IMAGES = [
    lambda m: m.Compose([m.ToImage(), m.CenterCrop((20, 31)), m.RandomHorizontalFlip(1), *finish(m)]),
    lambda m: m.Compose([m.ToImage(), m.ToDtype(torch.float64), m.Lambda(lambda image: image.flatten())]),
    lambda m: m.Compose([m.ToImage(), m.ToDtype(torch.int16, scale=True), m.Identity()]),
    lambda m: m.Compose([m.ToImage(), m.Pad(2, {tv.Image: (1, 2, 3), "others": 0}), v2.RandomInvert(1)]),
    lambda m: m.Compose([m.ToImage(), m.ToDtype(torch.float32, scale=True), m.ToPILImage()]),
]


@pytest.mark.parametrize("build", ON_IMAGES)
@pytest.mark.parametrize("image", [PICTURE, TENSOR, np.array(PICTURE)], ids=["PIL", "tensor", "array"])
def test_a_call_gives_torchvisions_values_and_types(build, image):
    both(build, image)


@pytest.mark.parametrize("shape", [(4, 9, 11), (3, 4, 2), (7, 9, 11), (2, 3, 9, 11), (2, 2, 1, 9, 11)])
def test_tensors_are_channels_first(shape):
    given = torch.from_numpy(noise(*shape))
    both(lambda m: m.Compose([m.RandomVerticalFlip(1), m.Pad((1, 2))]), given)
    assert T.Identity()(given).data_ptr() != given.data_ptr()


def test_a_batch_shares_its_draws_but_not_its_noise():
    batch = TENSOR.expand(5, -1, -1, -1)
    assert len(T.RandomCrop(9)(batch).unique(dim=0)) == 1
    assert len(T.GaussianNoise()(batch).unique(dim=0)) == 5


def test_what_gave_arrays_still_does():
    assert type(T.ToTensor()(PICTURE)) is type(T.Resize(8)(PICTURE)) is np.ndarray
    assert [*map(type, T.CenterCrop(5)(PICTURE, PICTURE))] == [np.ndarray] * 2


def test_labels_pass_and_other_steps_give_tensors():
    both(lambda m: m.Compose([m.CenterCrop(9), m.PILToTensor()]), PICTURE, 3)
    both(lambda m: m.CenterCrop(9), {"image": TENSOR, "label": torch.tensor(3)})
    both(lambda m: m.FiveCrop(9), TENSOR)
    assert T.TypeCast("int32")(torch.ones(2)).dtype == torch.int32


def test_the_new_steps_match():
    matrix, mean = torch.from_numpy(noise(24, 24) / 255).float(), torch.linspace(0, 1, 24)
    both(lambda m: m.LinearTransformation(matrix, mean), TENSOR[:, :2, :4] / 255)
    both(lambda m: m.RGB(), TENSOR[:1])
    both(lambda m: m.Resize(None, max_size=20), TENSOR, atol=1)
    both(lambda m: m.ToDtype(torch.bfloat16, scale=True), TENSOR, atol=0.004)
    np.testing.assert_array_equal(T.JPEG(17)(PICTURE), v2.JPEG(17)(PICTURE))
    for shape in (0, 3, 9, 11), (1, 9, 11), (3, 9, 11):
        assert T.JPEG(50, bgr=True)(torch.zeros(shape, dtype=torch.uint8)).shape == shape
    assert len({T.JPEG((10, 12))(PICTURE, seed=seed).tobytes() for seed in range(30)}) == 3
    pixel = torch.arange(3, dtype=torch.uint8).reshape(3, 1, 1)
    orders = {tuple(T.RandomChannelPermutation()(pixel, seed=seed).flatten().tolist()) for seed in range(60)}
    assert sorted(map(sorted, orders)) == [[0, 1, 2]] * 6


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("level", [torch.tensor(0.9), torch.tensor(230, dtype=torch.uint8)])
def test_noise_has_torchvisions_distribution(level, clip):
    image = level.expand(3, 101, 103)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = v2.GaussianNoise(-0.05, 0.2, clip)(image)
    got = T.GaussianNoise(-0.05, 0.2, clip)(image, seed=0)
    assert got.dtype == image.dtype
    assert reference("scipy.stats").ks_2samp(got.flatten(), expected.flatten()).pvalue > 1e-3


@pytest.mark.parametrize("box_format", ["XYXY", "CXCYWH"])
@pytest.mark.parametrize("boxes", [BOXES, []])
@pytest.mark.parametrize("image", [PICTURE, tv.Image(TENSOR)], ids=["PIL", "Image"])
def test_targets_follow(box_format, boxes, image):
    def moves(m):
        return [m.RandomHorizontalFlip(1), m.CenterCrop((30, 36)), m.SanitizeBoundingBoxes(), m.Pad(3, 9)]

    def conversions(m):
        dtypes = {tv.Image: torch.float32, tv.Mask: torch.int64, "others": None}
        return [m.ToImage(), m.ConvertBoundingBoxFormat("XYWH"), m.ToDtype(dtypes, True), m.ToPureTensor()]

    both(lambda m: m.Compose(moves(m)), image, target(box_format, boxes))
    both(lambda m: m.Compose(moves(m) + conversions(m)), image, target(box_format, boxes))


def test_a_box_that_leaves_keeps_its_row():
    _, boxes = T.CenterCrop((37, 33))(TENSOR, target()["boxes"])
    assert boxes.tolist() == [[0, 3, 10, 30], [15, 10, 33, 28], [0, 0, 0, 0]]


@pytest.mark.parametrize("seed", range(8))
def test_image_masks_and_boxes_stay_together_in_ssds_recipe(seed):
    given = target(boxes=BOXES[:2])
    image = tv.Image(torch.cat([given["masks"].data * 255, torch.zeros(1, 37, 53, dtype=torch.uint8)]))
    steps = [T.RandomZoomOut({tv.Image: (0, 0, 9), "others": 0}), T.RandomIoUCrop(), T.RandomHorizontalFlip()]
    image, made = T.Compose([*steps, T.SanitizeBoundingBoxes()])(image, given, seed=seed)
    assert torch.equal(image[made["labels"]], made["masks"] * 255)
    last_pixels = made["boxes"].data - torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(reference("torchvision.ops").masks_to_boxes(made["masks"]), last_pixels)


def test_keypoints_follow():
    points = tv.KeyPoints([[[3.0, 4], [20, 30]], [[25, 9], [30, 20]]], canvas_size=(37, 53))
    moves = lambda m: [m.RandomHorizontalFlip(1), m.CenterCrop(31), m.Pad(1)]  # noqa: E731
    for last in "Identity", "ClampKeyPoints", "SanitizeKeyPoints":
        both(lambda m, last=last: m.Compose([*moves(m), getattr(m, last)()]), TENSOR, points)
    image = torch.zeros(1, 37, 53, dtype=torch.uint8)
    image[0, 9, 25] = 255
    image, moved = T.Compose([T.RandomRotation((90, 90), expand=True), T.Resize((159, 111))])(image, points)
    assert np.unravel_index(int(image.argmax()), image.shape[1:])[::-1] == pytest.approx(moved[1, 0].tolist())


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ((TENSOR, {"boxes": torch.ones(2, 4)}), "not 'boxes', which is a plain Tensor"),
        ((PICTURE, torch.ones(2, 4)), "not another input"),
        ((PICTURE, [{"bbox": [1, 2, 3, 4]}]), "not 'bbox'"),
        ((tv.Image(TENSOR), torch.ones(37, 53)), "not another input"),
        ((TENSOR[:, 1:], target()), "must be one size"),
        ((TENSOR, tv.BoundingBoxes([[1.0, 2, 3, 4, 5]], format="XYWHR", canvas_size=(37, 53))), "upright"),
        ((tv.Video(TENSOR[None]),), "do not take a Video"),
    ],
)
def test_nothing_is_left_behind_in_silence(inputs, problem):
    with pytest.raises(fl.DataError, match=problem):
        T.RandomHorizontalFlip()(*inputs)


def test_a_tensor_that_needs_a_gradient_is_refused():
    with pytest.raises(ValueError, match="gradient"):
        T.Normalize(MEAN, STD)(torch.ones(3, 5, 5, requires_grad=True))


def test_mixing_in_a_collate_fn():
    rows = [(torch.full((3, 9, 11), float(label)), label) for label in range(5)]
    mix = T.RandomChoice([T.CutMix(num_classes=5), T.MixUp(num_classes=5)])
    for seed in range(6):
        images, labels = mix(*torch.utils.data.default_collate(rows), seed=seed)
        torch.testing.assert_close(images.mean((1, 2, 3)), labels @ torch.arange(5.0))
        assert (labels > 0).sum() == 10
    batch = {"x": images, "y": {"classes": torch.arange(5)}}
    mixed = T.MixUp(num_classes=5, labels_getter=lambda batch: batch["y"]["classes"])(batch)
    assert mixed["y"]["classes"].shape == (5, 5)
    with pytest.raises(fl.DataError, match="a label for each"):
        mix(images, torch.arange(4))


def test_under_torchs_loader():
    def batch(m):
        steps = m.Compose([m.Resize(16, m.InterpolationMode.BICUBIC), m.ToImage(), *finish(m)])
        photos = reference("torchvision.datasets").FakeData(3, (3, 21, 30), transform=steps)
        return next(iter(torch.utils.data.DataLoader(photos, 3)))

    assert_like(batch(T), batch(v2))


@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize("device", [None, "cpu"])
def test_it_fuses_as_to_tensor_does(place, device):
    photos = fl.from_arrays({"image": [scene(30 + row, 41) for row in range(5)]})
    steps = [T.Pad(2), T.RandomResizedCrop(16), T.RandomApply([T.ColorJitter(0.4)]), T.RandomHorizontalFlip()]
    last = [T.Normalize(MEAN, STD), T.RandomErasing(value="random")]
    image = [T.ToImage(), T.ToDtype(torch.uint8, scale=True)]
    modern = [
        *steps[:place],
        *image,
        *steps[place:],
        T.ToDtype(torch.float32, scale=True),
        *last,
        T.ToPureTensor(),
    ]
    new, old = (
        fl.Loader(photos.map(each), 5, seed=0, workers=0, output="torch", device=device)
        for each in (modern, [*steps, T.ToTensor(), *last])
    )
    assert_like(new.peek(), old.peek())
    for word in "fused:", "batched:":
        assert device or new.explain().count(word) == old.explain().count(word)


def test_a_dict_of_dtypes_casts_a_datasets_masks():
    step = T.ToDtype({tv.Image: torch.float32, tv.Mask: torch.int64, "others": None}, scale=True)
    rows = fl.from_arrays({"image": noise(2, 5, 7, 3), "mask": noise(2, 5, 7)})
    made = rows.with_targets(mask=fl.targets.Mask()).map([T.ToImage(), T.from_json(step.to_json())]).arrays()
    np.testing.assert_array_equal(made["mask"], noise(2, 5, 7).astype(np.int64), strict=True)
    np.testing.assert_allclose(made["image"], noise(2, 5, 7, 3).transpose(0, 3, 1, 2) / 255, 1e-6)
    with pytest.raises(fl.DataError, match="always float32"):
        scenes().map(T.ToDtype({"others": torch.float64}))


def test_a_loader_explains_torchs_arguments():
    rows, ours = fl.from_arrays({"label": [1, 2]}), inspect.signature(fl.Loader).parameters
    for name in inspect.signature(torch.utils.data.DataLoader.__init__).parameters.keys() - {"self", *ours}:
        with pytest.raises(TypeError, match=re.compile(f"{name}: .*feedline.torch", re.DOTALL)):
            fl.Loader(rows, 2, **{name: 1})


def test_an_unpickled_transform_takes_tensors():
    """A spawned worker may never import `feedline.transforms`."""
    done = run_python(f"""
        import pickle, sys, torch
        image = pickle.loads({pickle.dumps(T.CenterCrop(2))!r})(torch.zeros(3, 5, 5))
        print(type(image).__name__, *image.shape, "feedline.transforms" in sys.modules)
    """)
    assert done.stdout.split() == ["Tensor", "3", "2", "2", "False"]
