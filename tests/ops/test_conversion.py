"""ToTensor and its family against torchvision."""

import itertools

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, assert_same, noise, reference
from support.augmenting import many, on_pil, on_tensor, theirs

import feedline as fl
from feedline import transforms as T

RGB = noise(17, 23, 3)
PLANAR = RGB.transpose(2, 0, 1)
UNIT = (PLANAR / 255).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["ToTensor", "PILToTensor"])
@pytest.mark.parametrize("image", [RGB, RGB[..., 0], noise(5, 9, 4), noise(9, 5, 2)], ids=np.shape)
def test_to_tensor(name, image):
    op, expected = getattr(T, name)(), on_pil(theirs(name), image)
    assert_same(op(image), expected)
    assert_same(op(Image.fromarray(image)), expected)
    assert_close(many(op, image, 2)[1], expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_to_tensor_scales_only_uint8(dtype):
    assert_same(T.ToTensor()(RGB.astype(dtype)), theirs("ToTensor")(RGB.astype(dtype)).numpy())


def test_a_pil_image_three_pixels_tall_is_not_taken_for_planar():
    assert_same(T.ToTensor()(Image.fromarray(RGB[:3])), on_pil(theirs("ToTensor"), RGB[:3]))


def test_hwc2chw():
    assert_same(T.HWC2CHW()(RGB), PLANAR)
    assert_same(T.HWC2CHW()(RGB[..., 0]), RGB[..., 0])
    with pytest.raises(fl.DataError, match="CHW already"):
        T.Compose([T.ToTensor(), T.HWC2CHW()])(RGB)


DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
TOO_COARSE = {*itertools.product(["float16", "float32"], ["int32", "int64"]), ("float64", "int64")}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, DTYPES)))
def test_convert_image_dtype(source, target):
    torch, op = reference("torch"), T.ConvertImageDtype(target)
    levels = np.arange(256, dtype=np.uint8).reshape(1, 8, 32)
    image = on_tensor(theirs("ConvertImageDtype", getattr(torch, source)), levels)
    if (source, target) in TOO_COARSE:
        with pytest.raises(fl.DataError, match="too coarse"):
            op(image)
        return
    # In float16, torchvision overflows on the way. Its float32 is the reference.
    wider = {"float16": "float32"}
    convert = theirs("ConvertImageDtype", getattr(torch, wider.get(target, target)))
    expected = on_tensor(convert, image.astype(wider.get(source, source)))
    if target == "int16" and image.dtype.kind == "f":  # and here 1.0 becomes 32768, which wraps
        expected[image == 1.0] = 32767
    assert_same(op(image), expected.astype(target))


@pytest.mark.parametrize("image", [UNIT * 1.1, UNIT - 0.1, UNIT * np.nan, PLANAR.astype(np.int16) - 9])
def test_convert_image_dtype_never_wraps(image):
    with pytest.raises(fl.DataError, match="outside 0 to"):
        T.ConvertImageDtype("uint8")(image)


@pytest.mark.parametrize(("mean", "std"), [(MEAN, STD), (0.5, 0.25), ([0.5], STD)])
def test_normalize(mean, std):
    expected = on_tensor(theirs("Normalize", mean, std), UNIT)
    assert_same(T.Normalize(mean, std)(UNIT), expected)
    assert_same(T.Normalize(mean, std)(UNIT.transpose(1, 2, 0)), expected.transpose(1, 2, 0))
    assert_close(many([T.ToTensor(), T.Normalize(mean, std)], RGB, 2)[1], expected)


def test_normalize_does_not_rescale_integers():
    op = T.Normalize(np.multiply(MEAN, 255), np.multiply(STD, 255))
    expected = on_tensor(theirs("Normalize", MEAN, STD), UNIT).transpose(1, 2, 0)
    assert_close(op(RGB), expected)
    assert_close(many(op, RGB, 2)[1], expected)


def test_normalize_follows_the_layout_where_the_shape_cannot_tell():
    cube = noise(3, 3, 3)
    expected = on_pil(theirs("Compose", [theirs("ToTensor"), theirs("Normalize", MEAN, STD)]), cube)
    assert_same(T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])(cube), expected)


def test_normalize_names_mistakes():
    with pytest.raises(fl.DataError, match=r"T\.ToTensor\(\) before it"):
        fl.from_arrays({"image": RGB[None]}).map(T.Normalize(MEAN, STD))
    with pytest.raises(fl.DataError, match="mean has 3 values, but the image is float32 1x17x23"):
        T.Normalize(MEAN, STD)(UNIT[:1])


def test_rescale():
    expected = (RGB / 127.5 - 1).astype(np.float32)
    assert_close(T.Rescale(1 / 127.5, -1)(RGB), expected)
    assert_close(many(T.Rescale(1 / 127.5, -1), RGB, 2)[1], expected)
    with pytest.raises(fl.DataError, match="takes numbers"):
        T.Rescale(1, 0)("text")


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32"])
def test_a_normalize_for_0_to_1_is_refused_on_any_integers(dtype):
    scans = fl.from_arrays({"image": np.full((1, 5, 7, 1), 3000, dtype)})
    with pytest.raises(fl.DataError, match=f"{dtype}.*Rescale"):
        scans.map([T.ToTensor(), T.Normalize(0.5, 0.5)])
    assert scans.map(T.Normalize(1000, 500))[0]["image"].max() == 4
