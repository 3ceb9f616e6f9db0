"""Arguments are torchvision's, and are checked when a transform is built."""

import inspect
import pickle
from functools import partial

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise, reference
from support.augmenting import torchvision

import feedline as fl
from feedline import transforms as T

SHARED_WITH_TORCHVISION = [
    "CenterCrop",
    "FiveCrop",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "TenCrop",
    "ToTensor",
]


def defaults(transform):
    parameters = inspect.signature(transform).parameters.values()
    return [
        ({"p": "prob"}.get(each.name, each.name), getattr(each.default, "value", each.default))
        for each in parameters
    ]


@pytest.mark.parametrize("name", SHARED_WITH_TORCHVISION)
def test_names_order_and_defaults_are_torchvisions(name):
    ours_alone = {"RandomCrop": [("max_class_share", None)], "CenterCrop": [("round_down", False)]}
    ours_alone |= dict.fromkeys(["Resize", "RandomResizedCrop"], (("mask_interpolation", "nearest"),))
    assert defaults(getattr(T, name)) == [*defaults(getattr(torchvision(), name)), *ours_alone.get(name, [])]


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (partial(T.RandomCrop, "3"), "size"),
        (partial(T.RandomCrop, True), "size"),
        (partial(T.CenterCrop, 3.5), "size"),
        (partial(T.Resize, (3, None)), "size"),
        (partial(T.Resize, 8, 2.0), "interpolation"),
        (partial(T.Pad, "1"), "padding"),
        (partial(T.Pad, 1, "red"), "fill"),
        (partial(T.RandomCrop, 8, pad_if_needed=1), "pad_if_needed"),
        (partial(T.RandomCrop, 8, pading=1), "padding"),
        (partial(T.RandomHorizontalFlip, "0.5"), "prob"),
        (partial(T.RandomHorizontalFlip, True), "prob"),
        (partial(T.RandomHorizontalFlip, p=0.5, prob=0.5), "prob"),
        (partial(T.RandomErasing, scale=0.1), "scale"),
        (partial(T.Normalize, None, 1), "mean"),
        (partial(T.Normalize, 0.5), "std"),
        (partial(T.ConvertImageDtype, "float33"), "dtype"),
        (partial(T.Decode, reduce="yes"), "reduce"),
    ],
)
def test_a_wrong_type(build, argument):
    with pytest.raises(TypeError, match=f"{build.func.__name__}.*{argument}"):
        build()


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (partial(T.RandomCrop, 0), "size"),
        (partial(T.CenterCrop, (1, 2, 3)), "size"),
        (partial(T.Cutout, ()), "size"),
        (partial(T.Resize, 10**9), "size"),
        (partial(T.Resize, 8, "box"), "interpolation"),
        (partial(T.Resize, 8, max_size=8), "max_size"),
        (partial(T.Resize, (8, 8), max_size=9), "max_size"),
        (partial(T.Resize, 8, mask_interpolation="area"), "mask_interpolation"),
        (partial(T.Pad, -1), "padding"),
        (partial(T.Pad, (1, 2, 3)), "padding"),
        (partial(T.Pad, 1, padding_mode="wrap"), "padding_mode"),
        (partial(T.RandomVerticalFlip, 1.5), "prob"),
        (partial(T.RandomVerticalFlip, np.nan), "prob"),
        (partial(T.RandomErasing, scale=(0.5, 0.1)), "scale"),
        (partial(T.RandomErasing, ratio=(0, 1)), "ratio"),
        (partial(T.RandomErasing, value="noise"), "value"),
        (partial(T.RandomResizedCrop, 8, scale=(0, 0)), "scale"),
        (partial(T.Normalize, 0.5, (1, 0, 1)), "std"),
        (partial(T.Normalize, (1, 2), (1, 2, 3)), "mean"),
        (partial(T.Rescale, np.inf, 0), "rescale"),
        (partial(T.ConvertImageDtype, bool), "dtype"),
        (partial(T.Decode, "BGR"), "mode"),
        (partial(T.Decode, reduce=1), "reduce"),
        (partial(T.Decode, reduce=2), "least side"),
    ],
)
def test_a_wrong_value(build, argument):
    with pytest.raises(ValueError, match=f"{build.func.__name__}.*{argument}"):
        build()


def test_lists_tuples_and_numpy_values_are_alike():
    crops = {T.RandomCrop(size, np.int8(2)) for size in ([8, 9], (8, 9), np.array([8, 9]), (np.int64(8), 9))}
    assert crops == {T.RandomCrop((8, 9), 2)}
    assert T.RandomHorizontalFlip(p=np.float32(0.25)) == T.RandomHorizontalFlip(0.25)


def test_torchs_values_are_taken():
    torch = reference("torch")
    assert T.Normalize(torch.tensor([0.5, 0.25]), torch.tensor(2.0)) == T.Normalize((0.5, 0.25), 2)
    assert (
        T.ConvertImageDtype(torch.float16) == T.ConvertImageDtype(np.half) == T.ConvertImageDtype("float16")
    )


@pytest.mark.parametrize("word", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_interpolation_is_a_word_or_a_constant(word):
    constant = Image.Resampling[word.upper()]
    for given in (word.upper(), constant, int(constant), torchvision().InterpolationMode(word)):
        assert T.Resize(8, given) == T.Resize(8, word)


def test_a_transform_keeps_its_own_arguments():
    mean = [0.5, 0.5, 0.5]
    op = T.Normalize(mean, 1)
    mean[0] = 0
    assert op == pickle.loads(pickle.dumps(op)) == T.Normalize((0.5, 0.5, 0.5), 1)


def test_repr_leaves_defaults_out():
    assert repr(T.RandomCrop([8, 9], padding=4, fill=0)) == "RandomCrop(size=(8, 9), padding=4)"


def test_direct_calls_draw_afresh_unless_seeded_and_leave_global_state_alone():
    crop, image, state = T.RandomCrop(2), noise(99, 99, 3), np.random.get_state()
    assert len({crop(image).tobytes() for _ in range(5)}) > 1
    assert len({crop(image, seed=seed).tobytes() for seed in (1, 1, 2, np.int64(2))}) == 2
    assert_same(np.random.get_state(), state)
    with pytest.raises(TypeError, match="seed"):
        crop(image, seed="1")
    with pytest.raises(fl.DataError, match="no input"):
        crop()
