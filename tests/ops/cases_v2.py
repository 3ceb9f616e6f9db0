"""Contract cases for the transforms that only version 2 of torchvision has."""

import numpy as np
from ops.catalogue import Case
from support import MEAN, STD, noise

from feedline import transforms as T

RGB, GREY, PLANAR = noise(7, 19, 23, 3), noise(7, 19, 23, 1), noise(7, 3, 19, 23)
FLOATS = (PLANAR / 255).astype(np.float32)
RAGGED = [noise(15 + 3 * row % 7, 27 - 2 * row, 3, seed=row) for row in range(7)]
EARLY = [T.ToImage(), T.ToDtype("uint8", scale=True), T.RandomApply([T.ColorJitter(0.4), T.Pad(2, 9)])]
LATE = [T.ToDtype("float32", scale=True), T.Normalize(MEAN, STD), T.RandomErasing(value="random")]

CASES = [
    Case(T.Identity(), RGB),
    Case(T.ToPureTensor(), PLANAR, "CHW"),
    Case(T.ToImage(), GREY[..., 0]),
    Case(T.ToDtype("float16", scale=True), RGB),
    Case(T.ToDtype({"image": "int32", "mask": "int64", "others": None}), PLANAR, "CHW"),
    Case(T.ToPILImage("RGB"), FLOATS, "CHW"),
    Case(T.RGB(), GREY),
    Case(T.RandomChannelPermutation(), RGB),
    Case(T.GaussianNoise(), RAGGED),
    Case(T.GaussianNoise(0.1, 0.3, clip=False), FLOATS, "CHW"),
    # Pillow's builds compress differently, so the pinned pixels are flat ones, which only the quality decides.
    Case(T.JPEG((5, 60)), np.tile(GREY[:, :1, :1], (1, 16, 8, 1))),
    Case(T.LinearTransformation(noise(30, 30) / 255, noise(30) / 255), FLOATS[:, :, :2, :5], "CHW"),
    Case(T.Resize(None, max_size=12), RAGGED),
    Case(T.Compose([*EARLY, T.RandomResizedCrop((9, 12)), *LATE, T.ToPureTensor()]), RAGGED),
]
