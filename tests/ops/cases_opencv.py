"""Contract cases for the transforms and arguments that follow OpenCV and Albumentations."""

import numpy as np
from ops.catalogue import Case
from support import noise

from feedline import transforms as T

RGB, GREY, BANDS, PLANAR = noise(7, 19, 23, 3), noise(7, 19, 23, 1), noise(7, 19, 23, 5), noise(7, 3, 19, 23)
FLOATS = (PLANAR / 255).astype(np.float32)
RAGGED = [noise(15 + 3 * row % 7, 27 - 2 * row, 3, seed=row) for row in range(7)]
# The pinned pixels of a warp are the nearest, since a blend may round either way on another processor.
NEAREST = {"interpolation": "nearest"}

CASES = [
    Case(T.Resize((7, 31), antialias=False), RAGGED),
    Case(T.Resize((7, 9), "area"), RAGGED),
    Case(T.Resize((9, 30), "lanczos", antialias=False), FLOATS, "CHW"),
    Case(T.LongestMaxSize((12, 31), interpolation="nearest-floor"), RAGGED),
    Case(T.SmallestMaxSize(max_size_hw=(9, None)), RAGGED),
    Case(T.RandomScale((0.5, 1.5)), RGB),
    Case(T.RandomSizedCrop((8, 9), (5, 30), 1.3), RAGGED),
    Case(T.Crop((5, 7), left=2), RAGGED),
    Case(T.PadTo(25, (4, 6), padding_mode="reflect", align="random"), RAGGED),
    Case(T.PadTo(multiple=8, align="bottom_right"), RAGGED),
    Case(T.RandomTranspose(), RGB),
    Case(T.RandomRotation(40, padding_mode="symmetric"), RAGGED),
    Case(T.ElasticTransform(90, 2, padding_mode="edge"), FLOATS, "CHW"),
    Case(T.Affine((0.7, 1.2), 30, (-9, 9), (0, 0.2), (-2, 2), padding_mode="reflect", **NEAREST), RAGGED),
    Case(T.Affine((0.5, 2), keep_ratio=True, balanced_scale=True, fill=0.5), FLOATS, "CHW"),
    Case(T.Perspective(**NEAREST), BANDS),
    Case(T.Perspective(keep_size=False, **NEAREST), RGB),
    Case(T.ElasticDistortion(40, 4, **NEAREST), RAGGED),
    Case(T.ElasticDistortion(9, 2, "uniform", same_field=True, approximate=True), FLOATS, "CHW"),
    Case(T.GridDistortion(3, **NEAREST), GREY),
    Case(T.OpticalDistortion(0.5, "fisheye", **NEAREST), RAGGED),
    Case(T.BrightnessContrast(), BANDS),
    Case(T.BrightnessContrast(by_mean=True), FLOATS, "CHW"),
    Case(T.Gamma(), RAGGED),
    Case(T.RGBShift(), PLANAR, "CHW"),
    Case(T.HueSaturationValue(), RAGGED),
    Case(T.ColorJitter(0.3, 0.3, 0.3, 0.2, "opencv"), RAGGED),
    Case(T.CLAHE((1, 90), (2, 3)), GREY),
    Case(T.BoxBlur(), RAGGED),
    Case(T.GaussianBlur(None, (0.5, 2)), FLOATS, "CHW"),
    Case(T.MedianBlur((3, 9)), RAGGED),
    Case(T.MotionBlur(), BANDS),
    Case(T.Sharpen(), FLOATS, "CHW"),
    Case(T.GaussianNoise((-0.1, 0.1), (0, 0.2), per_channel=False), BANDS),
    Case(T.CoarseDropout((0, 5), fill=(1, 2, 3)), RAGGED),
    Case(T.CoarseDropout((1, 3), (2, 40), (1, 4), fill=-1), FLOATS, "CHW"),
    Case(T.RandomSubset([T.RandomInvert(1), T.Gamma(), T.Pad(1)], 2), RGB),
    Case(T.RandomSubset([T.RGBShift(), T.Sharpen()], 3, replace=True), RAGGED),
]
