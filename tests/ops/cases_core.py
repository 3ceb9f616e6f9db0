"""Contract cases for decoding, crops, resizes, conversions and erasing."""

import numpy as np
from ops.catalogue import Case
from support import MEAN, STD, noise
from support.jpegs import encoded, scene
from support.shards import picture

from feedline import transforms as T

RGB, GREY, PLANAR = noise(7, 19, 23, 3), noise(7, 19, 23, 1), noise(7, 3, 19, 23)
FLOATS = (PLANAR / 255).astype(np.float32)
RAGGED = [noise(15 + 3 * row % 7, 27 - 2 * row, 3, seed=row) for row in range(7)]
FILES = [picture(0), encoded(scene(41, 67), orientation=6), encoded(scene(70, 33), "grey"), picture(1, "GIF")]


@T.register("contract.roll")
def roll(image, rng):
    image[0] = 0  # a function may edit what it is given
    return image[rng.permutation(len(image))]


TAKE_ANY_IMAGE = [
    T.Pad((1, 2, 3, 4), fill=9),
    T.Pad(3, padding_mode="reflect"),
    T.RandomCrop((13, 8)),
    T.RandomCrop((21, 22), 4, padding_mode="symmetric"),
    T.RandomCrop(24, pad_if_needed=True, padding_mode="edge"),
    T.CenterCrop((10, 26)),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(0.6),
    T.RandomRotate90(),
    T.RandomZoomOut({"image": 9, "mask": 255}, (1.2, 2), 0.8),
    T.RandomResize(7, 30),
    T.RandomShortestSize([8, 16, 30], 33),
    T.ScaleJitter((20, 30)),
    T.KeepsGeometry([T.RandomInvert()]),
    T.ByEpoch({0: [T.RandomHorizontalFlip(), T.Pad(1)], 3: []}),
    T.PadTo((21, 8), multiple=4, fill=9),
    T.Letterbox((12, 31), fill=[114]),
    T.ResizeAndCrop((12, 31)),
    T.ResizeAndCrop((13, 6), "random", "bicubic"),
    T.BatchChoice([T.RandomResizedCrop((7, 9))]),
    T.ToTensor(),
    T.PILToTensor(),
    T.ConvertImageDtype("float16"),
    T.ConvertImageDtype("int16"),
    T.Rescale(1 / 127.5, -1),
    T.Normalize(120, 60),
    T.TypeCast("int32"),
    T.RandomErasing(0.8, value=7),
    T.Cutout((5, 9), fill=3),
    T.Resize(11),
    T.Resize((31, 9), "lanczos"),
    T.RandomResizedCrop((12, 7), interpolation="bicubic"),
    T.RandomResizedCrop(29, interpolation="nearest"),
    T.FiveCrop((6, 9)),
    T.TenCrop(5, vertical_flip=True),
    T.Decode(),
    T.Lambda(roll),
]
INPUTS = [
    (RGB, "HWC"),
    (GREY, "HWC"),
    (GREY[..., 0], "HWC"),
    (RAGGED, "HWC"),
    (PLANAR, "CHW"),
    (FLOATS, "CHW"),
]

CASES = [
    *(Case(op, images, layout) for op in TAKE_ANY_IMAGE for images, layout in INPUTS),
    Case(T.HWC2CHW(), RGB),
    Case(T.HWC2CHW(), GREY[..., 0]),
    Case(T.Normalize(MEAN, STD), FLOATS, "CHW"),
    Case(T.RandomErasing(0.8, value="random"), FLOATS, "CHW"),
    Case(T.Resize((8, 5)), (RGB, GREY)),
    Case(T.ToPIL(), RGB),
    Case(T.ToPIL(), PLANAR, "CHW"),
    Case(T.Decode(), FILES),
    Case(T.Decode("L", apply_exif=False, reduce=16), FILES),
    Case(T.Decode("L"), RGB),
    Case(T.Compose([T.Decode(), T.RandomResizedCrop(9), T.ToTensor(), T.Normalize(MEAN, STD)]), FILES),
]
