"""Colour steps on uint8 run one kernel whether or not they are fused, so both are compared with Pillow and NumPy.

Each reference is given the very parameters that were drawn, as the kernel received them.
"""

import colorsys
import platform

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support import noise

import feedline as fl
from feedline import kernels
from feedline import transforms as T
from feedline.kernels.edits import CHANNEL_ORDERS, FILTERS, POLICY_WARPS, Kind

pytestmark = pytest.mark.usefixtures("truncating_pillow")
# Pillow for ARM may fuse a multiply and an add. That moves a few blends by a level, and later edits magnify it.
ALLOWED_OUTLIERS = 0 if platform.machine().lower() in ("x86_64", "amd64") else 0.05


def enhance(enhancer):
    return lambda image, edit: enhancer(image).enhance(edit["amount"])


def rotate_hue(image, edit):
    if image.mode == "L":
        return image
    hue, *rest = image.convert("HSV").split()
    hue = hue.point(lambda level: (level + int(edit["amount"] * 255)) % 256)
    return Image.merge("HSV", (hue, *rest)).convert("RGB")


def jitter_hsv(image, edit):
    pixels = np.asarray(image.convert("RGB")) / 255
    hsv = np.apply_along_axis(lambda pixel: colorsys.rgb_to_hsv(*pixel), 2, pixels)
    hsv[..., 0] = (hsv[..., 0] + edit["amount"]) % 1
    hsv[..., 1:] = (hsv[..., 1:] * edit["matrix"][:2]).clip(0, 1)
    pixels = np.apply_along_axis(lambda pixel: colorsys.hsv_to_rgb(*pixel), 2, hsv)
    return Image.fromarray((pixels * 255).round().astype(np.uint8)).convert(image.mode)


def permute(image, edit):
    if image.mode == "L":
        return image
    return Image.merge("RGB", [image.getchannel(channel) for channel in CHANNEL_ORDERS[int(edit["amount"])]])


def blur(image, edit):
    pixels = np.asarray(image, np.float64)
    for axis, radius in zip((1, 0), edit["radius"], strict=True):
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / edit["amount"]) ** 2)
        padding = [(radius, radius) if index == axis else (0, 0) for index in range(pixels.ndim)]
        padded = np.pad(pixels, padding, "reflect")
        pixels = np.apply_along_axis(np.convolve, axis, padded, weights / weights.sum(), "valid")
    return Image.fromarray(pixels.round().astype(np.uint8))


def warp(image, edit):
    resample = Image.Resampling[FILTERS[edit["filter"]].upper()]
    fill = tuple(int(level) for level in edit["fill"][: len(image.mode)])
    return image.transform(image.size, Image.Transform.AFFINE, edit["matrix"][:6], resample, fillcolor=fill)


REFERENCES = {
    Kind.NOTHING: lambda image, _: image,
    Kind.BRIGHTNESS: enhance(ImageEnhance.Brightness),
    Kind.CONTRAST: enhance(ImageEnhance.Contrast),
    Kind.SATURATION: enhance(ImageEnhance.Color),
    Kind.SHARPNESS: enhance(ImageEnhance.Sharpness),
    Kind.HUE: rotate_hue,
    Kind.HSV: jitter_hsv,
    Kind.PERMUTE: permute,
    Kind.INVERT: lambda image, _: ImageOps.invert(image),
    Kind.POSTERIZE: lambda image, edit: ImageOps.posterize(image, int(edit["amount"])),
    Kind.SOLARIZE: lambda image, edit: ImageOps.solarize(image, edit["amount"]),
    Kind.SOLARIZE_ADD: lambda image, edit: image.point(
        lambda level: level + int(edit["amount"]) * (level < 128)
    ),
    Kind.AUTOCONTRAST: lambda image, _: ImageOps.autocontrast(image),
    Kind.EQUALIZE: lambda image, _: ImageOps.equalize(image),
    Kind.BLUR: blur,
    Kind.WARP: warp,
}


def apply_references(pixels, edits):
    image = Image.fromarray(pixels)
    for edit in edits:
        if edit["kind"] == Kind.FORK:
            original, total = image, edit["amount"] * np.asarray(image, np.float64)
        elif edit["kind"] == Kind.MIX:
            image, total = original, total + edit["amount"] * np.asarray(image, np.float64)
        elif edit["kind"] == Kind.JOIN:
            image = Image.fromarray(total.clip(0, 255).astype(np.uint8))
        else:
            image = REFERENCES[edit["kind"]](image, edit)
    return np.asarray(image)


JITTER = T.ColorJitter(0.5, 0.5, 0.5, 0.3)
# The steps, and by how many levels they may differ. An inexact step comes last, so that nothing magnifies its error.
CASES = {
    "jitter": ([JITTER, T.RandomGrayscale(0.3)], 0),
    "distortion": ([T.RandomPhotometricDistort(), T.RandomAdjustSharpness(2.3), T.RandomInvert()], 0),
    "levels": ([T.RandomAutocontrast(), T.RandomSolarize(150), T.RandomEqualize(), T.RandomPosterize(5)], 0),
    "RandAugment": ([T.RandAugment(3, fill=90), JITTER], 0),
    "timm": ([T.TimmRandAugment("rand-m7-n6-p0.9-mstd0.5", interpolation="nearest")], 0),
    # The kernel sums these two in float32 and the reference in float64, so a tie may round either way.
    "blur": ([JITTER, T.GaussianBlur((5, 9))], 1),
    "AugMix": ([T.AugMix(interpolation="nearest")], 1),
    # The kernel works in sixteenths of a level, and the reference in float64.
    "HSV": ([JITTER, T.RandomHSV(0.5)], 1),
}

COUNT = 12
RGB = noise(COUNT, 37, 53, 3) // 4 * 3 + 20  # short of the full range, so that autocontrast has work to do
INPUTS = {
    "interleaved": (RGB, "HWC"),
    "planar": (RGB, "CHW"),
    "grey": (RGB[..., 0], "HWC"),
    "many sizes": ([image[row:, 2 * row :] for row, image in enumerate(RGB)], "HWC"),
}


@pytest.fixture
def drawn(monkeypatch):
    """For each call of the kernel, its edits, which have a column for each image."""
    calls, run = [], kernels.pixels.run

    def record(arguments, call):
        calls.append(arguments[3].copy())
        run(arguments, call)

    monkeypatch.setattr(kernels.pixels, "run", record)
    return calls


def load(images, layout, steps, fuse):
    """Return one batch, as images of the inputs' own shapes."""
    if layout == "CHW":
        dataset = fl.from_arrays({"image": images.transpose(0, 3, 1, 2).copy()}, layout=layout)
    else:
        dataset = fl.from_arrays({"image": images})
    collate = {"collate": {"image": "list"}} if isinstance(images, list) else {}
    (batch,) = fl.Loader(dataset.map(steps), COUNT, shuffle=False, seed=0, workers=0, fuse=fuse, **collate)
    return [np.moveaxis(image, 0, -1) if layout == "CHW" else image for image in batch["image"]]


@pytest.mark.parametrize(("images", "layout"), INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize(("steps", "tolerance"), CASES.values(), ids=CASES)
def test_fused_and_unfused_equal_the_references(drawn, steps, tolerance, images, layout):
    fused = load(images, layout, steps, fuse=True)
    edits = np.concatenate(drawn, axis=1)  # a batch of many sizes is made in several calls
    expected = [apply_references(image, column) for image, column in zip(images, edits.T, strict=True)]
    for results in fused, load(images, layout, steps, fuse=False):
        for result, reference in zip(results, expected, strict=True):
            assert (result.shape, result.dtype) == (reference.shape, np.uint8)
            errors = np.abs(result.astype(int) - reference)
            assert (errors > tolerance).mean() <= ALLOWED_OUTLIERS
            assert errors.mean() < 0.1 or ALLOWED_OUTLIERS  # the tolerance is for ties, and hides no bias


def test_the_cases_draw_every_kind_of_edit(drawn):
    """The extras are compared with Albumentations."""
    for steps, _ in CASES.values():
        load(RGB, "HWC", steps, fuse=True)
    assert {kind for edits in drawn for kind in edits["kind"].flat} == {
        kind for kind in Kind if kind < Kind.LINEAR
    } - {*POLICY_WARPS}
