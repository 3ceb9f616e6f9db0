"""Transforms of torchvision and timm as steps, and the layout of what functions give."""

import collections
import types

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, assert_same, noise, reference

import feedline as fl
from feedline import transforms as T

PIXELS = noise(3, 37, 45, 3)
IMAGES = fl.from_arrays({"image": PIXELS})


def _v2(steps):
    return lambda: steps(reference("torchvision.transforms.v2"), reference("torch"))


ON_PIL = {
    "v1": lambda: reference("torchvision.transforms").Resize((11, 13)),
    "v2": _v2(lambda v2, torch: v2.Resize((11, 13))),
    "v2 flip": _v2(lambda v2, torch: v2.RandomHorizontalFlip(1.0)),
    "v2 recipe": _v2(
        lambda v2, torch: v2.Compose(
            [v2.CenterCrop(20), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        )
    ),
    "weights": lambda: reference("torchvision.models").ResNet18_Weights.DEFAULT.transforms(),
    "timm": lambda: reference("timm.data").create_transform(24),
}


@pytest.mark.parametrize("name", ON_PIL)
def test_a_library_step_gives_what_it_gives_for_a_pil_image(name):
    step = ON_PIL[name]()
    expected = np.stack([np.asarray(step(Image.fromarray(image))) for image in PIXELS])
    assert expected.shape != PIXELS.shape or (expected != PIXELS).any()
    assert_same(IMAGES.map(step).arrays()["image"], expected)


def test_a_library_step_gets_a_tensor_after_to_tensor():
    v2 = reference("torchvision.transforms.v2")
    dataset = IMAGES.map([T.ToTensor(), v2.Normalize(MEAN, STD), v2.CenterCrop(3)])
    expected = IMAGES.map([T.ToTensor(), T.Normalize(MEAN, STD), T.CenterCrop(3)])
    assert dataset.columns["image"].layout == "CHW"
    np.testing.assert_allclose(dataset.arrays()["image"], expected.arrays()["image"], atol=1e-5)


@pytest.mark.parametrize("channels", [2, 4, 13])
def test_a_layout_survives_a_function_that_keeps_the_size(channels):
    bands = noise(3, channels, 9, 11)
    dataset = fl.from_arrays({"image": bands}, layout="CHW").map([np.invert, T.RandomHorizontalFlip(1.0)])
    assert_same(dataset.arrays()["image"], ~bands[..., ::-1])


def test_a_layout_can_be_stated():
    planes = noise(3, 5, 9, 11)
    flip, expected = T.RandomHorizontalFlip(1.0), planes[..., ::-1]
    turned = T.Lambda(lambda image: image.transpose(2, 0, 1), layout="CHW")
    interleaved = fl.from_arrays({"image": planes.transpose(0, 2, 3, 1)}, layout="HWC")
    assert_same(interleaved.map([turned, flip]).arrays()["image"], expected)
    assert_same(fl.from_sequence(list(planes), "image", layout="CHW").map(flip).arrays()["image"], expected)


def test_a_layout_never_varies_by_sample():
    narrow = [noise(3, 9, 11), noise(3, 9, 2)]  # alone, the second would pass for HWC
    dataset = fl.from_sequence(narrow, "image").map(T.RandomHorizontalFlip(1.0))
    assert_same(dataset[1]["image"], narrow[1][..., ::-1])
    with pytest.raises(fl.DataError, match=r"sample 1.*its column is CHW"):
        fl.from_sequence([noise(3, 9, 11), noise(9, 11, 3)], "image")[1]


@pytest.mark.parametrize("mapping", [dict, collections.UserDict, types.MappingProxyType])
def test_any_mapping_gives_columns(mapping):
    named = IMAGES.map(lambda image: mapping({"pixel_values": image}))
    assert np.array_equal(named[0]["pixel_values"], IMAGES[0]["image"])


def test_tensors_from_a_function_reach_torchvision_as_they_are():
    torch, v2, tv = map(reference, ["torch", "torchvision.transforms.v2", "torchvision.tv_tensors"])
    bands = IMAGES.map([lambda image: torch.zeros(5, 20, 24), v2.CenterCrop(10)])
    assert bands[0]["image"].shape == (5, 10, 10)

    def wrapped(image):
        return tv.Image(image.transpose(2, 0, 1)), tv.Mask(image[..., 0])

    pairs = IMAGES.map([wrapped, v2.RandomHorizontalFlip(1)], "image", ["image", "mask"])
    assert_same(pairs.arrays()["mask"], PIXELS[..., ::-1, 0])


def test_users_code_inside_torchvisions_classes_still_gets_arrays():
    v1 = reference("torchvision.transforms")

    class Top(v1.CenterCrop):
        def forward(self, image):
            return image[:5]

    assert_same(IMAGES.map(Top(3)).arrays()["image"], PIXELS[:, :5])
    choice = v1.RandomChoice([v1.Compose([lambda image: image[:5], v1.ToTensor()])])
    assert IMAGES.map(choice)[0]["image"].shape == (3, 5, 45)
