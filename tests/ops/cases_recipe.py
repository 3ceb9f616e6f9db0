"""Contract cases for colour transforms, warps, policies and mixing."""

import numpy as np
from ops.catalogue import Case
from support import noise

from feedline import transforms as T

RGB, GREY, PLANAR = noise(9, 19, 23, 3), noise(9, 19, 23, 1), noise(9, 3, 19, 23)
FLOATS = (PLANAR / 255).astype(np.float32)
BANDS = noise(9, 19, 23, 10).view("<u2")
LABELS = np.arange(9) % 4

TAKE_FLOATS = [
    T.Grayscale(),
    T.Grayscale(3),
    T.ColorJitter(0.4, (0.5, 1.2), 0.4, 0.1),
    T.RandomGrayscale(0.5),
    T.RandomInvert(),
    T.RandomAutocontrast(),
    T.RandomAdjustSharpness(2),
    T.GaussianBlur((5, 3), (0.5, 2)),
    T.RandomRotation(40, "bilinear", fill=1),
    T.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), (-5, 5, 0, 10), center=(4, 5)),
    T.RandomPerspective(0.6, interpolation="bicubic"),
]
TAKE_BYTES = [
    T.RandomPosterize(3),
    T.RandomSolarize(100),
    T.RandomEqualize(),
    T.RandAugment(3, 15, fill=9),
    T.TrivialAugmentWide(interpolation="bilinear"),
    T.AutoAugment("cifar10"),
    T.AugMix(),
    T.TimmRandAugment("rand-m9-mstd0.5-inc1"),
    T.Views([[T.RandomCrop(8), T.RandomInvert()], T.RandomCrop(8)]),
]

CASES = [
    *(Case(op, RGB) for op in TAKE_FLOATS + TAKE_BYTES),
    *(Case(op, FLOATS, "CHW") for op in TAKE_FLOATS),
    Case(T.RandomRotation((90, 90), expand=True), RGB, has_one_outcome=True),
    Case(T.RandomRotation(50, expand=True), RGB),
    Case(T.RandAugment(), GREY),
    Case(T.RandAugment(), PLANAR, "CHW"),
    *(Case(T.RandomPhotometricDistort(), *inputs) for inputs in [(RGB,), (GREY,), (FLOATS, "CHW")]),
    Case(T.ElasticTransform(30, 2), RGB),
    Case(T.ElasticTransform((40, 10), (3, 1), "bicubic", 1), FLOATS, "CHW"),
    Case(T.ElasticTransform(interpolation="nearest", fill=(1, 2, 3, 4, 5)), BANDS),
    Case(T.RandomAffine(30, interpolation="bilinear", fill=(1, 2, 3, 4, 5)), BANDS),
    Case(T.RandomResizedCrop((11, 7), interpolation="lanczos"), BANDS),
    Case(T.GaussianBlur(5), BANDS),
    Case(T.MixUp(num_classes=4, label_smoothing=0.1), (FLOATS, LABELS), "CHW", across_batch=True),
    Case(T.CutMix(num_classes=4, prob=0.9), (RGB, LABELS), across_batch=True),
]
